//! The command, run as a user runs it, against outputs that Larq recorded.

mod containers;
mod cuda;
mod grad;
mod int8;
mod limits;
#[cfg(feature = "onnx")]
mod onnx;
#[cfg(unix)]
mod outputs;
mod packing;
mod run;
mod support;
mod transformers;
