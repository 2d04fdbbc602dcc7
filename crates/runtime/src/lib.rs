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
//! A model with open axes gets its sizes from [`Model::with_sizes`]. One that was exported for
//! streaming has state, which its [`Runner`] carries from run to run.
//!
//! Without the default `std` feature the crate is `no_std + alloc`.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

#[macro_use]
mod error;
mod carried;
mod compiled;
mod cost;
mod element;
mod folded;
mod format;
mod limits;
mod model;
mod nan_guard;
mod port;
mod runner;
mod sizes;

pub use bitgrad_ir::{DType, Error, ErrorKind, Result};
pub use element::{Element, Values};
pub use limits::Limits;
pub use model::Model;
pub use port::Port;
pub use runner::{Outputs, Runner};

/// Without the `open-sizes` feature, no file with open axes or state is read. A program then links
/// none of the code that this guards.
const HAS_OPEN_SIZES: bool = cfg!(feature = "open-sizes");

/// A list that is empty without that feature, in a form that tells the compiler so.
#[inline(always)]
fn if_open<T>(items: &[T]) -> &[T] {
    if HAS_OPEN_SIZES { items } else { &[] }
}

/// What the exporter and the benchmarks build on. It is not part of the stable API.
#[doc(hidden)]
pub mod internal {
    use alloc::vec::Vec;

    use bitgrad_cpu::Cpu;
    use bitgrad_ir::{Graph, passes};

    pub use crate::carried::{CacheLayout, Carried, Layout, check_saved};
    pub use crate::compiled::Plain;
    use crate::error::blame_the_file;
    pub use crate::folded::Constants;
    pub use crate::format::*;
    use crate::{DType, Error, Limits, Model, Runner, compiled};

    /// All that a model's file says, apart from its constants' values.
    pub fn description(model: &Model) -> &Description {
        &model.loaded.description
    }

    /// Loads a file's bytes, and keeps them where they are.
    pub fn from_vec(bytes: Vec<u8>, limits: Limits) -> Result<Model, Error> {
        Model::from_vec(bytes, limits)
    }

    /// The model as it is if its axes have sizes, and else at those that its file suggests.
    pub fn at_example_sizes(model: &Model) -> Result<Model, Error> {
        model.at_example_sizes()
    }

    /// The value of each of the file's symbols, for a model whose axes have sizes.
    pub fn sizes(model: &Model, batch: usize) -> Result<Sizes, Error> {
        model.sizes(batch)
    }

    /// The graph with a node for each of the file's, and a value for each of its numbers. Its
    /// outputs are the model's, each state's next value, each cache's new rows, and each state's
    /// initial value.
    pub fn plain_graph(model: &Model, batch: usize) -> Result<(Graph, Constants), Error> {
        let Plain { mut graph, constants, initial, .. } =
            Plain::new(model, batch, Cpu::best(), &|_| Ok(()))?;
        initial.into_iter().for_each(|value| graph.output(value));
        Ok((graph, constants))
    }

    /// The graph that a runner optimizes and plans, with `precision` as the type of its float
    /// factors, and the position of each state's initial value among its constants.
    pub fn folded_graph(
        model: &Model,
        batch: usize,
        precision: DType,
    ) -> Result<(Plain, Vec<usize>), Error> {
        model.check_batch(batch)?;
        let lower = |graph: &mut Graph| {
            *graph = passes::lower_precision(graph, precision, description(model).varying())?;
            Ok(())
        };
        let mut plain = Plain::new(model, batch, Cpu::best(), &lower).map_err(blame_the_file)?;
        let initial = plain.fold(model, Cpu::best()).map_err(blame_the_file)?;
        Ok((plain, initial))
    }

    /// The bytes of each state and cache as a stream begins.
    pub fn initial_state(model: &Model, batch: usize) -> Result<Carried, Error> {
        let (plain, initial) = folded_graph(model, batch, DType::F32)?;
        let mut carried = Carried::zeroed(plain.layout, Cpu::best())?;
        carried.reset(initial.iter().filter_map(|&at| plain.constants.get(model, at)));
        Ok(carried)
    }

    /// What the smallest runner and its caller hold, if that is within the model's limits.
    pub fn bytes_to_run(model: &Model) -> Result<u64, Error> {
        let (model, batch) = (model.at_example_sizes()?, model.fixed_batch_size().unwrap_or(1));
        let compiled = compiled::Compiled::new(&model, batch, Cpu::best());
        let executable = compiled.map_err(blame_the_file)?.executable;
        Ok(crate::cost::of_running(&executable, description(&model).varying()))
    }

    /// A runner on a given instruction set.
    pub fn runner_on(model: &Model, batch: usize, cpu: Cpu) -> Result<Runner, Error> {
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
        let ran =
            runner.execute_by(&|port| inputs[port], &mut |executable, input, out, workspace| {
                executable.run_timed(input, out, workspace, times)
            });
        ran.map(drop)
    }
}
