//! Writes a packed model as an ONNX file.
//!
//! Each of the model's plain ops becomes a few ONNX nodes. Codes are floats there, and a value has
//! its channels first for as long as the ops that follow a convolution allow it.

mod builder;
mod elementwise;
mod movement;
mod products;
mod quantizers;
mod ranges;
mod reductions;
mod sequences;
mod sizes;
mod translator;
mod values;

use std::fmt;
use std::path::Path;

use bitgrad_autograd::{DType, Error, ErrorKind, Result, internal};
use bitgrad_cpu::Buffer;
use bitgrad_data::save::{FileFormat, write_atomically};
use bitgrad_onnx::{DataType, GraphProto, Message, ModelProto, StringStringEntryProto};
use bitgrad_runtime::Model;
use bitgrad_runtime::internal::{at_example_sizes, description, plain_graph};

use self::builder::{Builder, value_info};
use self::sizes::Symbols;
use self::translator::Translator;
use self::values::{Layout, Values, port_type};

/// The ops that [`export_onnx`] may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnnxOps {
    /// With QONNX's quantizers, which keep each product's width. Netron, FINN and hls4ml read these.
    #[default]
    Qonnx,
    /// Standard ops alone, which ONNX Runtime runs. Quantized products are then products of floats.
    Standard,
}

/// The bytes of an ONNX file.
#[derive(Clone)]
pub struct OnnxFile(Vec<u8>);

impl OnnxFile {
    /// The bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Writes the file. If that fails, a file that was there stays whole.
    ///
    /// # Errors
    /// If the operating system refuses, or a file at `path` is read-only or is not an ONNX model.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path, FileFormat::Onnx, &self.0)
    }
}

impl fmt::Debug for OnnxFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OnnxFile").field("bytes", &self.0.len()).finish()
    }
}

/// Converts a packed model to ONNX. The file has the model's inputs, outputs and metadata, and leaves
/// open the sizes that the model does, the batch's among them. A run fails outside an axis's
/// [range](Model::axis_range), in a node that is named for the limit.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_export::*, bitgrad_layers::layers::*};
/// let mut vars = Vars::new(Device::best(), 0);
/// let layer = QuantDense::new(vars.scope("dense"), 64, 2);
/// let model = export(&layer, &vars, [64])?.to_model()?;
/// let file = export_onnx(&model, OnnxOps::Qonnx)?;
/// assert!(file.as_bytes().windows(12).any(|word| word == b"BipolarQuant"));
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// If the model carries state or has an op of a backward pass, or if the file would pass the 2 GiB
/// that ONNX allows.
pub fn export_onnx(model: &Model, ops: OnnxOps) -> Result<OnnxFile> {
    let description = description(model);
    if description.varying() > description.inputs.len() {
        return Err(unsupported("it carries state; export it for whole sequences"));
    }
    // Above 1, so that no axis that follows the batch looks as if it could broadcast.
    let batch = model.fixed_batch_size().unwrap_or(2);
    let sized = at_example_sizes(model)?;
    let (graph, constants) = plain_graph(&sized, batch)?;

    let builder = Builder::default();
    let inputs: Vec<_> =
        description.inputs.iter().map(|input| builder.fresh(&input.name)).collect();
    let outputs: Vec<_> = description.outputs.iter().map(|(name, _)| builder.fresh(name)).collect();
    let symbols = Symbols::new(&builder, description, &inputs);
    let values = Values::new(&builder, &graph, ops);
    let (own, rest) = graph.inputs().split_at(inputs.len());
    let (stored, from_sizes) = rest.split_at(description.constants.len());
    for (&value, name) in own.iter().zip(&inputs) {
        values.define(value, name.clone(), port_type(graph.type_of(value).dtype), Layout::Plain);
    }
    for (&value, position) in stored.iter().zip(own.len()..) {
        let bytes = constants.get(&sized, position).expect("it is no input of the model");
        let tensor = internal::from_buffer(graph.type_of(value), Buffer::copy_of(bytes)?);
        values.define_constant(value, tensor);
    }
    for (&value, &size) in from_sizes.iter().zip(&description.size_values) {
        values.define(value, symbols.value(size), DataType::Int64, Layout::Plain);
    }

    let zero = ranges::zero_within(&builder, &symbols, model);
    let translator = Translator::new(&values, &symbols);
    for (node, written) in graph.nodes().iter().zip(&description.nodes) {
        let layer = &description.layers[written.layer].name;
        builder.enter_layer(layer);
        let added = translator.add(node, &written.attributes).and_then(|()| builder.check_size());
        added.map_err(|error| error.context(format_args!("in {layer:?}")))?;
    }
    let dtype = |value| -> DType { graph.type_of(value).dtype };
    for (&value, name) in graph.outputs().iter().zip(&outputs) {
        let element = port_type(dtype(value));
        let mut output = values.get(value, element, Layout::Plain);
        if let Some(zero) = &zero {
            builder.enter_layer("range");
            output = ranges::behind(&builder, zero, &output, element);
        }
        builder.rename(&output, name);
    }
    builder.check_size()?;

    let input = |(at, name): (usize, &String)| {
        let shape = symbols.dimensions(&description.inputs[at].shape);
        value_info(name, port_type(dtype(own[at])), shape)
    };
    let output = |(at, name): (usize, &String)| {
        let shape = symbols.output_dimensions(at, sized.outputs()[at].shape());
        value_info(name, port_type(dtype(graph.outputs()[at])), shape)
    };
    let ports = GraphProto {
        name: "bitgrad".into(),
        input: inputs.iter().enumerate().map(input).collect(),
        output: outputs.iter().enumerate().map(output).collect(),
        ..Default::default()
    };
    let entry = |(key, value): (&str, &str)| StringStringEntryProto {
        key: key.into(),
        value: value.into(),
    };
    let metadata_props = model.metadata().map(entry).collect();
    Ok(OnnxFile(ModelProto { metadata_props, ..builder.finish(ports) }.encode_to_vec()))
}

fn unsupported(why: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the model cannot be written as ONNX: {why}"))
}
