//! Which values are known to be quantized.
//!
//! The result of a quantizer that stands alone is followed through whatever only selects among its
//! elements: max pools, reshapes, concatenations.

use bitgrad_autograd::DType;
use bitgrad_autograd::internal::{Codes, Quantization};
use bitgrad_layers::internal::Effect;
use bitgrad_layers::layers::Merge;

use super::requantize::Requantize;
use crate::graph::{Binary, Filter, Graph, Math, Movement, Op, Pooling, Reduction, Resize};

/// For each value that is known to be quantized, the quantizer that gives its codes back.
pub(super) fn quantized_values(graph: &Graph) -> Vec<Option<Requantize>> {
    let flows: Vec<Flow> = graph.layers.iter().map(|layer| Flow::of(&layer.op)).collect();
    let mut known = vec![None; graph.inputs.len() + graph.nodes.len()];
    for (value, call) in graph.calls() {
        let count = if has_one_source(graph.op(call)) { 1 } else { usize::MAX };
        let sources = call.operands.iter().take(count);
        let operands: Vec<_> = sources.map(|&operand| known[operand]).collect();
        known[value] = flows[call.layer].result(common(&operands));
    }
    known
}

/// Whether its further operands are only lengths or positions, or only take a gradient.
fn has_one_source(op: &Op) -> bool {
    use Movement::{Expand, Gather, ReshapeAs, ReshapeTo, Slice, TakeAlong};
    matches!(
        op,
        Op::Math(Math::Resize(_) | Math::Binary(Binary::StraightThrough))
            | Op::Movement(
                ReshapeAs | ReshapeTo(_) | Expand(_) | Slice { .. } | Gather(_) | TakeAlong(_)
            )
    )
}

/// What holds for all of them.
pub(super) fn common(all: &[Option<Requantize>]) -> Option<Requantize> {
    let quantization = Quantization::common(all.iter().map(|known| Some((*known)?.quantization)))?;
    let only_in_inference = all.iter().flatten().any(|known| known.only_in_inference);
    let dtype = all.first()?.as_ref()?.dtype;
    let is_alike = all.iter().flatten().all(|known| known.dtype == dtype);
    let dtype = if is_alike { dtype } else { DType::F32 };
    (quantization.codes != Codes::Floats).then_some(Requantize {
        quantization,
        dtype,
        only_in_inference,
    })
}

/// What an op does to the quantization of its operands.
#[derive(Clone, Copy)]
enum Flow {
    Mixes,
    Quantizes(Quantization, DType),
    Selects,
    Pads(f32),
    DisturbsTraining,
}

impl Flow {
    fn of(op: &Op) -> Self {
        match op {
            Op::Quantize(quantizer) => match Effect::of(quantizer) {
                Effect::Identity => Self::Selects,
                Effect::Quantizes(quantization, dtype) => {
                    Self::Quantizes(quantization.dequantized(), dtype)
                }
                Effect::Unknown => Self::Mixes,
            },
            Op::Adopt(_) => Self::Selects,
            Op::Noise(_) => Self::DisturbsTraining,
            Op::Movement(Movement::ZeroPad(_)) => Self::Pads(0.0),
            Op::Movement(Movement::Pad { value, .. }) => Self::Pads(*value),
            // Its second operand gives only sizes.
            Op::Movement(Movement::UnfoldTime) => Self::Mixes,
            Op::Movement(_)
            | Op::Math(
                Math::Binary(Binary::Maximum | Binary::Minimum | Binary::StraightThrough)
                | Math::Merge(Merge::Maximum | Merge::Minimum | Merge::Concatenate(_))
                | Math::Reduce { reduction: Reduction::Max | Reduction::Min, .. }
                | Math::Resize(Resize { filter: Filter::Nearest(_), .. })
                | Math::Pool { pooling: Pooling::Max, .. }
                | Math::PaddedPool { pooling: Pooling::Max, .. }
                | Math::GlobalPool { pooling: Pooling::Max, .. },
            ) => Self::Selects,
            _ => Self::Mixes,
        }
    }

    fn result(self, operands: Option<Requantize>) -> Option<Requantize> {
        match (self, operands) {
            (Self::Quantizes(quantization, dtype), _) => {
                Some(Requantize { quantization, dtype, only_in_inference: false })
            }
            (Self::Mixes, _) | (_, None) => None,
            (Self::Selects, known) => known,
            (Self::Pads(value), known) => known.filter(|known| has(known.quantization, value)),
            (Self::DisturbsTraining, Some(known)) => {
                Some(Requantize { only_in_inference: true, ..known })
            }
        }
    }
}

/// Whether a code is known to stand for `value`. The range of integer codes is not recorded, so
/// only 1, and the 0 of unscaled codes, count.
fn has(Quantization { codes, zero_point, scale, .. }: Quantization, value: f32) -> bool {
    let is_value = |code: f64| ((code - zero_point) * scale) as f32 == value;
    match codes {
        Codes::Signs => is_value(-1.0) || is_value(1.0),
        Codes::Integers => {
            let is_in_range = value == 1.0 || value == 0.0 && scale == 1.0;
            is_in_range && is_value((f64::from(value) / scale + zero_point).round())
        }
        Codes::Floats => false,
    }
}
