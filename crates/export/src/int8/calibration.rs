//! Finds the range of each layer's input.

use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor};
use bitgrad_runtime::internal::run_on_bytes;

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
    let mut ranges = vec![None; layers.len()];
    let mut observe = |batch: &Batch| {
        // A NaN that a sign hides leaves no trace in a range, but a runner refuses it.
        run_on_bytes(&mut runner, &batch.iter().map(|input| &**input).collect::<Vec<_>>())?;
        for (values, &owner) in probe.run(batch)?.into_iter().zip(&owners) {
            if let Some(odd) = values.iter().position(|value| !value.is_finite()) {
                let name = &layers[owner].name;
                let message = format!("{} reaches the layer {name:?}", values[odd]);
                let error = Error::new(ErrorKind::NonFinite, message);
                return Err(if source.batch == 1 { error.in_sample(0) } else { error });
            }
            // Zero must have a code, for padding and for what a ReLU gives.
            let [low, high] = ranges[owner].get_or_insert([0.0f32; 2]);
            values.iter().for_each(|&value| (*low, *high) = (low.min(value), high.max(value)));
        }
        Ok(())
    };
    samples.read(source, batches, &mut |batch, first| {
        observe(batch).map_err(|error| {
            let error = error.context("calibrating");
            error.sample().into_iter().fold(error, |error, row| error.in_sample(first + row))
        })
    })?;
    layers.iter().zip(ranges).map(|(layer, range)| Quantized::new(source, layer, range)).collect()
}
