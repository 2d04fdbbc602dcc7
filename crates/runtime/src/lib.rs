//! Runs the packed `.bnn` models that `bitgrad` exports.
//!
//! A [`Model`] is loaded once and shared. Each thread makes a [`Runner`], which holds the
//! memory for its runs. Results equal those of the model in eval mode, bit for bit.
//!
//! ```no_run
//! # fn main() -> Result<(), bitgrad_runtime::Error> {
//! let model = bitgrad_runtime::Model::load("fashion.bnn")?;
//! let mut runner = model.runner(1)?;
//! let logits: &[f32] = runner.run(&[0.0f32; 28 * 28])?;
//! # Ok(()) }
//! ```
//!
//! Without the default `std` feature the crate is `no_std + alloc`.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

#[macro_use]
mod error;
mod compiled;
mod cost;
mod element;
mod folded;
mod format;
mod limits;
mod model;
mod nan_guard;
mod runner;

pub use bitgrad_ir::{DType, Error, ErrorKind, Result};
pub use element::{Element, Values};
pub use limits::Limits;
pub use model::{Model, Port};
pub use runner::{Outputs, Runner};

/// What the exporter and the benchmarks build on. It is not part of the stable API.
#[doc(hidden)]
pub mod internal {
    use bitgrad_cpu::Buffer;
    use bitgrad_ir::passes;

    pub use crate::folded::Constants;
    pub use crate::format::*;
    use crate::{Error, Model, Runner, compiled};

    /// All that a model's file says, apart from its constants' values.
    pub fn description(model: &Model) -> &Description {
        &model.0.description
    }

    /// The graph with a node for each of the file's, and a value for each of its numbers.
    pub fn plain_graph(
        model: &Model,
        batch: usize,
    ) -> Result<(bitgrad_ir::Graph, Constants), Error> {
        let graph = compiled::checked_graph(model, batch)?;
        let memory = &mut model.0.limits.memory(compiled::samples(model, batch));
        let constants = Constants::new(model, &graph, bitgrad_cpu::Cpu::best(), memory)?;
        Ok((graph, constants))
    }

    /// The graph that a runner optimizes and plans, with `precision` as the type of its float
    /// factors. Its inputs are the model's, and then the constants.
    pub fn folded_graph(
        model: &Model,
        batch: usize,
        precision: crate::DType,
    ) -> Result<(bitgrad_ir::Graph, Constants), Error> {
        model.check_batch(batch)?;
        let fold = || {
            let plain = compiled::checked_graph(model, batch)?;
            let mut graph = passes::lower_precision(&plain, precision, model.inputs().len())?;
            let memory = &mut model.0.limits.memory(compiled::samples(model, batch));
            let cpu = bitgrad_cpu::Cpu::best();
            let mut constants = Constants::new(model, &graph, cpu, memory)?;
            constants.fold(model, &mut graph, cpu, memory)?;
            Ok((graph, constants))
        };
        fold().map_err(crate::error::blame_the_file)
    }

    /// What the smallest runner and its caller hold, if that is within the model's limits.
    pub fn bytes_to_run(model: &Model) -> Result<u64, Error> {
        let batch = model.fixed_batch_size().unwrap_or(1);
        let compiled = compiled::Compiled::new(model, batch, bitgrad_cpu::Cpu::best());
        let executable = compiled.map_err(crate::error::blame_the_file)?.executable;
        Ok(crate::cost::of_running(&executable, model.inputs().len()))
    }

    /// Runs once on one input per port, whose lengths the caller has checked, and gives the outputs.
    pub fn run_on_bytes<'a>(
        runner: &'a mut Runner,
        inputs: &[&[u8]],
    ) -> Result<&'a [Buffer], Error> {
        runner.execute(|port| inputs[port])?;
        Ok(&runner.outputs[..runner.model.outputs().len()])
    }

    /// A runner on a given instruction set.
    pub fn runner_on(model: &Model, batch: usize, cpu: bitgrad_cpu::Cpu) -> Result<Runner, Error> {
        Runner::new(model, batch, cpu)
    }

    /// What a runner executes. A node's tag is the position of its layer in the description.
    pub fn executable(runner: &Runner) -> &bitgrad_cpu::Executable {
        &runner.compiled.executable
    }

    /// Runs once on one input per port, adding each node's time to `times`.
    #[cfg(feature = "std")]
    pub fn run_timed(
        runner: &mut Runner,
        inputs: &[&[u8]],
        times: &mut [core::time::Duration],
    ) -> Result<(), Error> {
        let Runner { model, compiled, outputs, workspace, .. } = runner;
        let input = |position| compiled.input(model, position, |port| inputs[port]);
        compiled
            .executable
            .run_timed(&input, outputs, workspace, times)
            .map_err(|fault| fault.fault.into())
    }
}
