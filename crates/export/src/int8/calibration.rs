//! Finds the range of each layer's input.

use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor};
use bitgrad_runtime::Values;

use super::histogram::Histogram;
use super::layers::{FloatLayer, Layers};
use super::probe::{Probe, Source};
use super::rewrite::cast;
use super::samples::{Batch, Samples};
use super::scales::Quantized;

/// One for each chosen layer.
pub(super) fn calibrate(
    source: &Source,
    layers: &Layers,
    batches: &mut dyn Iterator<Item = Result<Vec<Tensor>>>,
    samples: &mut Samples,
) -> Result<Vec<Quantized>> {
    let layers: Vec<&FloatLayer> = layers.chosen().collect();
    let (mut graph, mut owners) = (source.graph.clone(), Vec::new());
    graph.truncate_outputs(0);
    for (index, layer) in layers.iter().enumerate() {
        for node in layer.nodes.iter().map(|&node| &source.graph.nodes()[node]) {
            if graph.type_of(node.operands[0]).dtype.is_float() {
                let input = cast(&mut graph, node.operands[0], DType::F32, node.tag)?;
                graph.output(input);
                owners.push(index);
            }
        }
    }
    let (mut probe, mut runner) =
        (Probe::new(source, graph, &[])?, source.model.runner(source.batch)?);
    let mut histograms: Vec<Option<Histogram>> = layers.iter().map(|_| None).collect();
    let mut observe = |batch: &Batch| {
        runner.reset();
        // A NaN that a sign hides leaves no trace in a range, but a runner refuses it.
        let ports = source.model.inputs().iter().zip(&batch.inputs);
        let inputs = ports.map(|(port, bytes)| Values::from_bytes(port.dtype(), bytes));
        runner.run_values(&inputs.collect::<Result<Vec<_>>>()?)?;
        for (samples, &owner) in probe.run(batch)?.into_iter().zip(&owners) {
            let has_each_sample = samples.len() == batch.samples;
            for (row, values) in samples.enumerate() {
                if let Some(odd) = values.iter().find(|value| !value.is_finite()) {
                    let message = format!("{odd} reaches the layer {:?}", layers[owner].name);
                    let error = Error::new(ErrorKind::NonFinite, message);
                    return Err(if has_each_sample { error.in_sample(row) } else { error });
                }
                histograms[owner].get_or_insert_default().add(values);
            }
        }
        Ok(())
    };
    samples.read(source, batches, &mut |batch, first| {
        observe(batch).map_err(|error| {
            let error = error.context("calibrating");
            error.sample().into_iter().fold(error, |error, row| error.in_sample(first + row))
        })
    })?;
    let seen = layers.iter().zip(histograms);
    seen.map(|(layer, input)| Quantized::new(source, layer, input.as_ref())).collect()
}
