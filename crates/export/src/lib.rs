//! Lowers a model to a packed `.bnn` file, and summarizes it.
//!
//! This crate is internal to bitgrad and has no stable API. Depend on `bitgrad`.

#![forbid(unsafe_code)]

mod axes;
mod capture;
mod constants;
mod data;
mod describe;
mod device_runner;
mod device_state;
mod exported;
mod frames;
mod int8;
mod layers;
mod lowered;
#[cfg(feature = "onnx")]
mod onnx;
mod predict;
mod probing;
mod products;
mod rows;
mod summary;

pub use device_runner::{DeviceRunner, step_of};
pub use exported::{Exported, export, export_network, export_streaming, save_file};
pub use int8::{Int8Layer, Int8Options, Int8Report};
#[cfg(feature = "onnx")]
pub use onnx::{OnnxFile, OnnxOps, export_onnx};
pub use predict::Predict;
pub use summary::{LayerSummary, Summary};
