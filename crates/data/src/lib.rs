//! Datasets, batches, augmentation, readers, and the one way in which files are saved.
//!
//! This crate is internal to bitgrad and has no stable API. Depend on `bitgrad`.

#![forbid(unsafe_code)]

mod augment;
mod batches;
mod by_length;
mod cifar;
#[cfg(feature = "csv")]
mod csv;
mod dataset;
mod file;
#[cfg(feature = "idx")]
mod idx;
#[cfg(feature = "images")]
mod images;
pub mod internal;
mod mix;
#[cfg(feature = "npy")]
mod npy;
mod padded;
mod pipeline;
mod random;
mod rows;
mod safetensors;
pub mod save;

pub use self::safetensors::{Safetensors, write_safetensors};
pub use batches::{Batches, Epoch};
pub use cifar::{cifar10, cifar100};
#[cfg(feature = "csv")]
pub use csv::{Csv, CsvRows, Table};
pub use dataset::Dataset;
#[cfg(feature = "idx")]
pub use idx::{Idx, mnist};
#[cfg(feature = "images")]
pub use images::{ImageFolder, Images};
#[cfg(feature = "npy")]
pub use npy::{Npy, write_npy};
pub use padded::Padded;
pub use pipeline::Data;
