//! Finds the codes of a kernel that a converter has left as floats.
//!
//! It has run the quantizer, and may have folded BatchNorm into the result. So each output channel
//! is small whole numbers times a scale of its own.

use bitgrad_autograd::{DType, Tensor};
use bitgrad_layers::internal::LayerKind;

use super::quantizers::quantizes_input;
use crate::graph::{Encoder, FixedQuantizer, Graph, Op, Rounding, Scale};

/// With fewer terms in a sum, floats may be of one magnitude by chance.
const LEAST_DEPTH: usize = 4;

/// A kernel of signs always gets its quantizer, and one of more levels if its input has one too.
pub(super) fn find_kernel_codes(graph: &mut Graph) {
    for layer in &mut graph.layers {
        let Op::Product(settings) = &mut layer.op else { continue };
        let (kind, outputs, kernel) =
            (settings.shape.kind, settings.shape.outputs, &layer.weights[0].1);
        let is_plain = settings.kernel.quantizer.is_none() && kernel.dtype() == DType::F32;
        if !is_plain || kind == LayerKind::Local || outputs == 0 || kernel.size() < outputs {
            continue;
        }
        let kernel =
            if kind == LayerKind::Transposed { kernel.transpose(-2, -1) } else { kernel.clone() };
        let Ok(values) = kernel.as_slice::<f32>() else { continue };
        let channels = Channels { values, count: outputs };
        let quantizer = match quantizes_input(settings) {
            true => channels.as_signs().or_else(|| channels.as_integers()),
            false if values.len() / outputs >= LEAST_DEPTH => channels.as_signs(),
            false => None,
        };
        settings.kernel.quantizer = quantizer.map(FixedQuantizer::for_kernel);
    }
}

/// A kernel with its output channels last.
struct Channels<'a> {
    values: &'a [f32],
    count: usize,
}

impl Channels<'_> {
    fn channel(&self, at: usize) -> impl Iterator<Item = f32> {
        self.values[at..].iter().step_by(self.count).copied()
    }

    fn as_signs(&self) -> Option<FixedQuantizer> {
        let scales: Vec<f32> = self.values[..self.count].iter().map(|x| x.abs()).collect();
        let has_scales = |row: &[f32]| row.iter().zip(&scales).all(|(x, &scale)| x.abs() == scale);
        // A filter that only averages is no binary layer.
        let is_binary =
            self.values.chunks(self.count).all(has_scales) && self.values.iter().any(|&x| x < 0.0);
        is_binary.then(|| FixedQuantizer::signs(scale_of(scales)))
    }

    fn as_integers(&self) -> Option<FixedQuantizer> {
        let steps = (0..self.count).map(|at| self.step(at)).collect::<Option<Vec<f32>>>()?;
        let codes =
            self.values.iter().zip(steps.iter().cycle()).map(|(x, step)| (x / step).round());
        let span = |(low, high, all_odd): (i32, i32, bool), code: f32| {
            (low.min(code as i32), high.max(code as i32), all_odd && code % 2.0 != 0.0)
        };
        let (low, high, all_odd) = codes.fold((-1, 1, true), span);
        if !all_odd {
            let quantizer =
                FixedQuantizer::linear(scale_of(steps), 0, [low, high], Rounding::TiesToEven);
            return (low >= -128 && high <= 127).then_some(quantizer);
        }
        // An even number of levels around 0, as DoReFa has, takes a bit less with a zero point.
        let (levels, step) = (high.max(-low), scale_of(steps.iter().map(|x| x * 2.0).collect()));
        let (before, rounding) = (levels as f32 / 2.0, Rounding::TiesToEven);
        let encoder =
            Encoder::Round { step: step.clone(), before, rounding, after: 0, low: 0, high: levels };
        Some(FixedQuantizer {
            encoder,
            zero_point: before.into(),
            scale: step,
            slope: None,
            takes_tanh: false,
        })
    }

    /// The largest step of which a channel has only multiples, up to 255 of them.
    fn step(&self, at: usize) -> Option<f32> {
        let largest = self.channel(at).fold(0.0, |largest: f32, x| largest.max(x.abs()));
        let divides = |step: &f32| {
            let is_multiple = |x: f32| ((x / step).round() * step - x).abs() <= 5e-7 * largest;
            self.channel(at).all(is_multiple)
        };
        let largest = if largest == 0.0 { 1.0 } else { largest };
        (1..=255u8).map(|levels| largest / f32::from(levels)).find(divides)
    }
}

fn scale_of(scales: Vec<f32>) -> Scale {
    match scales[..] {
        [first, ..] if first > 0.0 && scales.iter().all(|&x| x == first) => Scale::Number(first),
        _ => Scale::Tensor(Tensor::new(&scales, [scales.len()]).expect("the shape is its length")),
    }
}
