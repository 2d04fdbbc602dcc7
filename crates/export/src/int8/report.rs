//! The error that int8 adds to each layer, and to the model's outputs.

use std::fmt;
use std::slice::Chunks;

use bitgrad_autograd::{DType, Result};
use bitgrad_ir::{Graph, Printable};
use tabled::builder::Builder;
use tabled::settings::{Padding, Style};

use super::layers::Layers;
use super::probe::{Probe, Source};
use super::rewrite::{Rewritten, side_by_side};
use super::samples::Samples;
use super::scales::Quantized;

/// What [`Exported::to_int8`](crate::Exported::to_int8) did. It prints as a table.
///
/// An *error* is the root mean square of the difference from the float result, as a share of that
/// of the float result itself. It is measured on up to 256 of the samples, spread evenly over them.
/// Where the median sample's own error is larger, it is that.
#[derive(Clone, Debug)]
pub struct Int8Report {
    layers: Vec<Int8Layer>,
    outputs: Vec<(String, f64)>,
    samples: usize,
}

/// One of the float layers of a model.
#[derive(Clone, Debug)]
pub struct Int8Layer {
    name: String,
    outcome: Result<f64, &'static str>,
    outliers: usize,
}

impl Int8Report {
    /// Each layer that had float weights, in the order of the model.
    pub fn layers(&self) -> &[Int8Layer] {
        &self.layers
    }

    /// The name of each `f32` output, and its error from all the layers together.
    pub fn output_errors(&self) -> impl Iterator<Item = (&str, f64)> {
        self.outputs.iter().map(|(name, error)| (&**name, *error))
    }

    /// How many samples the scales come from.
    pub fn samples(&self) -> usize {
        self.samples
    }
}

impl Int8Layer {
    /// Its name in the summary.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The error of its product alone, on the float model's input to it: the largest, if it is called
    /// many times. `None` if it stays in float.
    pub fn error(&self) -> Option<f64> {
        self.outcome.ok()
    }

    /// How many samples lie so far above the rest that its range leaves them out. They saturate, and
    /// count in its error.
    pub fn outliers(&self) -> usize {
        self.outliers
    }

    /// Why it stays in float, if it does.
    pub fn why_float(&self) -> Option<&str> {
        self.outcome.err()
    }
}

impl fmt::Display for Int8Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.layers.is_empty() {
            return f.write_str("The model has no float layers, so nothing has changed");
        }
        let percent = |error: f64| format!("{:.2}%", 100.0 * error);
        let mut rows = vec![["Float layer".to_string(), "Error in int8".to_string()]];
        rows.extend(self.layers.iter().map(|Int8Layer { name, outcome, outliers }| {
            let outcome = match (outcome, outliers) {
                (Err(why), _) => format!("stays in float: {why}"),
                (Ok(error), 0) => percent(*error),
                (Ok(error), 1) => format!("{}, with 1 outlier that saturates", percent(*error)),
                (Ok(error), _) => {
                    format!("{}, with {outliers} outliers that saturate", percent(*error))
                }
            };
            [Printable(name).to_string(), outcome]
        }));
        let mut table = Builder::from_iter(rows).build();
        table.with(Style::empty()).with(Padding::new(0, 2, 0, 0));
        table.to_string().lines().try_for_each(|line| writeln!(f, "{}", line.trim_end()))?;
        for (name, error) in self.output_errors() {
            writeln!(f, "Error of the output {name:?}: {}", percent(error))?;
        }
        write!(
            f,
            "Calibrated on {} sample{}",
            self.samples,
            if self.samples == 1 { "" } else { "s" }
        )
    }
}

/// For each sample, the sums of squares of the float result and of the difference from it.
#[derive(Clone, Default)]
struct Deviation(Vec<(f64, f64)>);

impl Deviation {
    fn add(&mut self, wanted: Chunks<f32>, got: Chunks<f32>) {
        for (wanted, got) in wanted.zip(got) {
            let (mut signal, mut noise) = (0.0, 0.0);
            // An output may hold infinities by design, as masked logits do.
            for (&wanted, &got) in wanted.iter().zip(got).filter(|(wanted, _)| wanted.is_finite()) {
                signal += f64::from(wanted).powi(2);
                noise += (f64::from(got) - f64::from(wanted)).powi(2);
            }
            self.0.push((signal, noise));
        }
    }

    /// Large samples that ruin the others also outweigh them in a sum, but not in a median.
    fn error(&self) -> f64 {
        let share =
            |(signal, noise): (f64, f64)| if noise == 0.0 { 0.0 } else { (noise / signal).sqrt() };
        let overall = share(self.0.iter().fold((0.0, 0.0), |sum, it| (sum.0 + it.0, sum.1 + it.1)));
        let mut each: Vec<f64> =
            self.0.iter().filter(|it| it.0 > 0.0).map(|&it| share(it)).collect();
        each.sort_by(f64::total_cmp);
        let median = each.get(each.len().saturating_sub(1) / 2).copied();
        median.filter(|&median| median > overall).unwrap_or(overall)
    }
}

pub(super) fn measure(
    source: &Source,
    layers: &Layers,
    quantized: &[Quantized],
    rewritten: &Rewritten,
    samples: &Samples,
) -> Result<Int8Report> {
    let Rewritten { graph, added } = side_by_side(source, layers, quantized)?;
    let mut probe = Probe::new(source, graph, &added)?;
    let mut calls: Vec<_> =
        layers.chosen().map(|layer| vec![Deviation::default(); layer.nodes.len()]).collect();
    for batch in samples.kept() {
        let results = probe.run(batch)?;
        for (call, pair) in calls.iter_mut().flatten().zip(results.chunks(2)) {
            call.add(pair[0].clone(), pair[1].clone());
        }
    }
    drop(probe);
    let worst = |calls: &[Deviation]| calls.iter().map(Deviation::error).max_by(f64::total_cmp);
    let mut chosen = calls.iter().zip(quantized);
    let layers = layers.0.iter().map(|layer| {
        let own = layer.why_float.is_none().then(|| chosen.next()).flatten();
        let error = own.and_then(|(calls, _)| worst(calls)).unwrap_or_default();
        Int8Layer {
            name: layer.name.clone(),
            outcome: layer.why_float.map_or(Ok(error), Err),
            outliers: own.map_or(0, |(_, quantized)| quantized.outliers),
        }
    });

    let mut float = Probe::new(source, with_float_outputs(&source.graph), &[])?;
    let mut int8 = Probe::new(source, with_float_outputs(&rewritten.graph), &rewritten.added)?;
    let ports = source.model.outputs().iter().filter(|port| port.dtype() == DType::F32);
    let mut outputs: Vec<_> = ports.map(|port| (port.name(), Deviation::default())).collect();
    for batch in samples.kept() {
        let pairs = float.run(batch)?.into_iter().zip(int8.run(batch)?);
        outputs.iter_mut().zip(pairs).for_each(|((_, sum), (wanted, got))| sum.add(wanted, got));
    }
    Ok(Int8Report {
        layers: layers.collect(),
        outputs: outputs.into_iter().map(|(name, sum)| (name.into(), sum.error())).collect(),
        samples: samples.count(),
    })
}

fn with_float_outputs(all: &Graph) -> Graph {
    let mut graph = all.clone();
    graph.truncate_outputs(0);
    let floats = all.outputs().iter().filter(|&&output| all.type_of(output).dtype == DType::F32);
    floats.for_each(|&output| graph.output(output));
    graph
}
