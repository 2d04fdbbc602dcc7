//! Post-training quantization of a packed model's float layers to int8.
//!
//! One pass over the samples makes a histogram of each layer's input. The layers are then
//! rewritten as products of codes, and a few samples that were kept measure what that costs.

mod calibration;
mod file;
mod histogram;
mod layers;
mod probe;
mod report;
mod rewrite;
mod samples;
mod scales;

use bitgrad_autograd::internal::check_inputs;
use bitgrad_autograd::{Result, Tensor};
use bitgrad_runtime::Model;
use bitgrad_runtime::internal::{Description, at_example_sizes, initial_state, plain_graph};

use self::layers::Layers;
use self::probe::Source;
pub use self::report::{Int8Layer, Int8Report};
use self::samples::Samples;
use crate::data::Data;
use crate::predict::{signature, sized_for};

/// The settings of [`Exported::to_int8`](crate::Exported::to_int8).
#[derive(Clone, Debug, Default)]
pub struct Int8Options {
    keep_float: Vec<String>,
}

impl Int8Options {
    /// Every float layer becomes int8 that can gain by it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Leaves a layer in float, by its name in the summary. The name of a scope stands for all the
    /// layers within it.
    #[must_use]
    pub fn keep_float(mut self, layer: impl Into<String>) -> Self {
        self.keep_float.push(layer.into());
        self
    }
}

/// The description and the data of the new file. `data` is that of the model's own.
pub(crate) fn convert(
    model: &Model,
    data: &Data,
    batches: &mut dyn Iterator<Item = Result<Vec<Tensor>>>,
    options: &Int8Options,
) -> Result<(Description, Data, Int8Report)> {
    let mut batches = batches.peekable();
    // Open axes get the sizes of the first batch. One that does not fit is refused as it is read.
    let first = batches.peek().and_then(|first| first.as_ref().ok()?.get(..model.inputs().len()));
    let model = &match first.filter(|first| check_inputs(&signature(model, None), first).is_ok()) {
        Some(first) => sized_for(model, first)?,
        None => at_example_sizes(model)?,
    };
    // One sample at a time takes the least memory, and suits batches of any size.
    let batch = model.fixed_batch_size().unwrap_or(1);
    let (graph, constants) = plain_graph(model, batch)?;
    let state = if model.has_state() { initial_state(model, batch)?.buffers } else { Vec::new() };
    let source = Source { model, batch, graph, constants, state };
    let layers = Layers::find(&source, &options.keep_float)?;
    let mut samples = Samples::new(&source);
    let quantized = calibration::calibrate(&source, &layers, &mut batches, &mut samples)?;
    let rewritten = rewrite::replace(&source, &layers, &quantized)?;
    let report = report::measure(&source, &layers, &quantized, &rewritten, &samples)?;
    let (description, data) = file::describe(&source, data, &layers, &rewritten)?;
    Ok((description, data, report))
}
