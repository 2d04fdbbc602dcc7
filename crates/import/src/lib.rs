//! Reads Keras 2 and Larq models from `.h5` and `.keras` files.
//!
//! This crate is internal to bitgrad and has no stable API. Depend on `bitgrad`.
//!
//! A file is data from start to end: `file` opens it, `config` turns its JSON into a tree of
//! `layers` and `ops`, `weights` finds each one's tensors, and `program` flattens the tree and runs
//! it.

#![forbid(unsafe_code)]

mod assemble;
mod config;
mod cut;
mod file;
mod import;
mod imported;
mod layers;
mod leaf;
mod levels;
mod margins;
mod ops;
mod program;
mod weights;

use bitgrad_autograd::{Error, ErrorKind};
pub use file::SavedLayer;
pub use import::{Import, import};
pub use imported::{Imported, Weight};

/// The error for a file that is damaged, or is not what it was taken for.
fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Format, cause)
}
