//! The native part of the Python package. `bitgrad/_native.pyi` has its types, and the modules beside
//! that prepare its arguments.

#![forbid(unsafe_code)]

mod arrays;
mod calls;
mod network;
mod objective;
mod optimizers;
mod packed;

use std::ffi::OsString;
use std::path::PathBuf;

use bitgrad::runtime::Model;
use bitgrad::{Device, Error, Import, Vars};
use bitgrad_import::{Format, compile_config};
use pyo3::prelude::*;

use crate::calls::on_threads;
use crate::network::{Means, Network, Stepper};
use crate::packed::Packed;

const MAX_BYTES: u64 = 4 << 30;

/// A model of either kind.
#[derive(IntoPyObject)]
enum Loaded {
    Packed(Packed),
    Network(Network),
}

#[pyfunction]
fn load(
    py: Python,
    path: PathBuf,
    weights: Option<PathBuf>,
    input_shapes: Vec<Vec<usize>>,
    output_layers: Vec<String>,
    seed: u64,
) -> PyResult<Loaded> {
    on_threads(py, None, || {
        let has_settings =
            weights.is_some() || !input_shapes.is_empty() || !output_layers.is_empty();
        let format = Format::of(&path).map_err(|error| Error::io(&path, error))?;
        if !has_settings && format.is_none() {
            return Ok(Loaded::Packed(Packed::new(Model::load(&path)?)));
        }
        // A pipe can be read only once, and a model that is cut short is not the one that was compiled.
        let may_be_compiled = format == Some(Format::Keras)
            && (path.is_file() || path.is_dir())
            && output_layers.is_empty();
        let import = Import::new(&path).max_bytes(MAX_BYTES);
        let import = weights.into_iter().fold(import, Import::weights);
        let import = input_shapes.into_iter().fold(import, Import::input_shape);
        let import = output_layers.into_iter().fold(import, Import::output_layer);
        let mut vars = Vars::new(Device::cpu(), seed);
        let imported = import.read(&mut vars)?;
        let compiled = if may_be_compiled { compile_config(&path, MAX_BYTES)? } else { None };
        Ok(Loaded::Network(Network::new(imported, vars, compiled)))
    })
}

/// Runs the `bitgrad` command, and returns its status.
#[pyfunction]
fn command(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| bitgrad_cli::run(arguments))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(load, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_class::<Means>()?;
    module.add_class::<Network>()?;
    module.add_class::<Packed>()?;
    module.add_class::<Stepper>()
}
