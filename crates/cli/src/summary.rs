//! `bitgrad summary`.

use std::io::{self, Write};
use std::path::PathBuf;

use bitgrad::runtime::{Model, Port};
use bitgrad::{Device, LayerSummary, Result, Summary};
use serde_json::{Value, json};

use crate::limits::LimitFlags;
use crate::model::AnyModel;
use crate::options::ImportFlags;

#[derive(clap::Args)]
pub struct Options {
    /// A .bnn file, or a model to import.
    model: PathBuf,
    #[command(flatten)]
    import: ImportFlags,
    /// Prints JSON instead of a table.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    limits: LimitFlags,
}

pub fn run(options: &Options) -> Result<()> {
    let (import, limits) = (&options.import, options.limits.get());
    let model = match AnyModel::open(&options.model, import, Device::cpu(), limits)? {
        AnyModel::Packed(model) => model,
        AnyModel::Unpacked(unpacked) => unpacked.into_packed(1)?.0,
    };
    let summary = Summary::of(&model)?;
    let text =
        if options.json { format!("{:#}", as_json(&model, &summary)) } else { summary.to_string() };
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn as_json(model: &Model, summary: &Summary) -> Value {
    let ports = |ports: &[Port]| {
        let is_open = model.open_axes().any(|axis| model.axis_size(axis).is_none());
        let size = |&size: &usize| (size > 0 || !is_open).then_some(size);
        let port = |port: &Port| json!({"name": port.name(), "dtype": port.dtype().to_string(), "shape": port.shape().iter().map(size).collect::<Value>()});
        ports.iter().map(port).collect::<Value>()
    };
    let counts = |layer: &LayerSummary| {
        json!({
            "parameters": layer.parameters(),
            "trainable": layer.trainable(),
            "weights": layer.weights(),
            "bytes": layer.bytes(),
            "macs": layer.macs(),
        })
    };
    let row = |layer: &LayerSummary| {
        let mut row = counts(layer);
        row["name"] = json!(layer.name());
        row["output_shape"] = json!(layer.output_shape());
        row["input_bits"] = json!(layer.input_bits());
        row["kernels"] = json!(layer.kernels());
        row["why_not_packed"] = json!(layer.why_not_packed());
        row
    };
    json!({
        "inputs": ports(model.inputs()),
        "outputs": ports(model.outputs()),
        "open_sizes": summary.axis_sizes().iter().cloned().collect::<Value>(),
        "has_state": model.has_state(),
        "metadata": model.metadata().collect::<Value>(),
        "layers": summary.layers().iter().map(row).collect::<Value>(),
        "total": counts(&summary.total()),
        "file_bytes": summary.file_bytes(),
    })
}
