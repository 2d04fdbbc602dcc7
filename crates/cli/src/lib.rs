//! The `bitgrad` command, one module for each subcommand. The Python package runs it too.
//!
//! This crate is internal to bitgrad and has no stable API. Depend on `bitgrad`.

#![forbid(unsafe_code)]

mod batch;
mod bench;
mod engine;
#[cfg(feature = "onnx")]
mod export;
mod files;
mod generation;
mod grad;
mod import;
mod inputs;
mod limits;
mod loss;
mod model;
mod options;
mod run;
mod summary;

use std::error::Error as _;
use std::ffi::OsString;
use std::io;

use bitgrad_autograd::internal::Origin;
use clap::Parser;

/// Import, summarize, run and time binarized neural networks.
///
/// MODEL is a packed .bnn file, or a Keras 2, ONNX, TFLite or Hugging Face model.
#[derive(Parser)]
#[command(name = "bitgrad", version)]
enum Command {
    /// Packs a model into a .bnn file.
    Import(import::Options),
    /// Writes a model as an ONNX file.
    #[cfg(feature = "onnx")]
    Export(export::Options),
    /// Prints a model's layers, sizes, work and kernels.
    Summary(summary::Options),
    /// Predicts for a .npy file, a CSV file or images.
    Run(run::Options),
    /// Saves the loss, gradients and moving statistics of one training pass.
    Grad(grad::Options),
    /// Times prediction, or a whole Adam step.
    Bench(bench::Options),
}

/// Runs a command line, whose first word is the program, and returns its exit status.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let outcome = match Command::parse_from(arguments) {
        Command::Import(options) => import::run(&options),
        #[cfg(feature = "onnx")]
        Command::Export(options) => export::run(&options),
        Command::Summary(options) => summary::run(&options),
        Command::Run(options) => run::run(&options),
        Command::Grad(options) => grad::run(&options),
        Command::Bench(options) => bench::run(&options),
    };
    let Err(error) = outcome else { return 0 };
    // A reader such as `head` has seen enough.
    let cause = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    if cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe) {
        return 0;
    }
    eprintln!("error: {}", options::as_flags(&Origin::forget_line(error), &limits::SETTINGS));
    1
}
