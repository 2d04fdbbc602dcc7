//! Imports models that other frameworks saved.
//!
//! This crate is internal to bitgrad and has no stable API. Depend on `bitgrad`.
//!
//! A file is data from start to end. Its format's reader, such as `keras`, turns it into a `graph`
//! and does nothing else. The `passes` rewrite that graph, and `build` makes variables and a
//! network of it. None of those three knows a format.

#![forbid(unsafe_code)]
#![allow(clippy::disallowed_methods, reason = "only `build` runs in a network")]
// Only readers make graphs, and each is behind a feature.
#![cfg_attr(
    not(all(feature = "keras", feature = "onnx", feature = "tflite", feature = "transformers")),
    allow(dead_code)
)]

#[warn(clippy::disallowed_methods)]
mod build;
mod format;
mod graph;
mod import;
mod imported;
#[cfg(feature = "keras")]
mod keras;
#[cfg(feature = "keras")]
mod keras_settings;
#[cfg(feature = "onnx")]
mod layout;
mod limits;
#[cfg(feature = "onnx")]
mod onnx;
mod passes;
#[cfg(feature = "tflite")]
mod tflite;
#[cfg(feature = "transformers")]
mod transformers;

pub use format::Format;
pub use import::{Import, import};
pub use imported::{Imported, Weight};
#[cfg(feature = "keras")]
pub use {
    graph::LayerCall,
    keras::{Config, CustomLayer, SavedLayer, compile_config},
};
