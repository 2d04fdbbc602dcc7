//! How Keras makes, passes on and uses masks. A layer that does not support them drops them.

use bitgrad_autograd::DType;
use bitgrad_layers::layers::Merge;

use super::writer::{Signal, Writer};
use crate::graph::{Binary, HIDDEN_SCORE, Index, Math, Movement, Reduction, Value};
use crate::keras::tree::Masks;

/// What becomes of a layer's inputs, of which there is at least one.
pub(super) enum Prepared {
    /// The layer is called with these.
    Inputs(Vec<Signal>),
    /// This is its result.
    Result(Signal),
}

pub(super) fn prepared(writer: &mut Writer, masks: Masks, inputs: &[Signal]) -> Prepared {
    let (Signal { value: x, mask }, mut inputs) = (inputs[0], inputs.to_vec());
    match (masks, mask) {
        (Masks::Reads { .. }, mask) => inputs.push(writer.operand(mask).into()),
        (Masks::Weighs, Some(mask)) => inputs.push(mask.into()),
        (Masks::Hides { by_selection }, Some(mask)) => {
            inputs[0].value = hidden(writer, x, mask, by_selection);
        }
        (Masks::Averages { keepdims }, Some(mask)) => {
            let weights = writer.apply(Movement::Unsqueeze(-1), [mask]);
            let terms = writer.binary(Binary::Multiply, x, weights);
            let [sum, count] =
                [terms, weights].map(|value| writer.reduce(Reduction::Sum, value, 1, keepdims));
            return Prepared::Result(writer.binary(Binary::Divide, sum, count).into());
        }
        (Masks::OfSteps { padding }, _) => {
            let padding = writer.number(padding);
            let differs = writer.compare(Binary::NotEqual, x, padding);
            let mask = writer.reduce(Reduction::Max, differs, -1, false);
            let weights = writer.apply(Movement::Unsqueeze(-1), [mask]);
            let value = writer.binary(Binary::Multiply, x, weights);
            return Prepared::Result(Signal { value, mask: Some(mask) });
        }
        _ => {}
    }
    Prepared::Inputs(inputs)
}

/// The mask of the layer's first result.
pub(super) fn of_result(writer: &mut Writer, masks: Masks, inputs: &[Signal]) -> Option<Value> {
    let present: Vec<_> = inputs.iter().filter_map(|input| input.mask).collect();
    match masks {
        Masks::Keeps | Masks::Weighs | Masks::Hides { .. } | Masks::Reads { keeps: true } => {
            inputs[0].mask
        }
        Masks::Drops
        | Masks::Reads { keeps: false }
        | Masks::Averages { .. }
        | Masks::OfSteps { .. } => None,
        Masks::OfTokens => {
            let zero = writer.number(0.0);
            Some(writer.compare(Binary::NotEqual, inputs[0].value, zero))
        }
        Masks::Joins | Masks::Concatenates(-1) => all(writer, present),
        Masks::Concatenates(_) if present.is_empty() => None,
        Masks::Concatenates(axis) => {
            let columns: Vec<_> = inputs.iter().map(|&input| column(writer, input)).collect();
            let joined = writer.apply(Math::Merge(Merge::Concatenate(axis)), columns);
            Some(writer.reduce(Reduction::Min, joined, -1, false))
        }
    }
}

/// Where all of these masks hold.
pub(super) fn all(writer: &mut Writer, masks: impl IntoIterator<Item = Value>) -> Option<Value> {
    masks.into_iter().reduce(|all, mask| writer.binary(Binary::Minimum, all, mask))
}

/// For each step of each sample, whether any of a mask's further axes holds.
pub(super) fn any_in_step(writer: &mut Writer, mask: Value) -> Value {
    let ops = [Movement::FoldTime, Movement::Unsqueeze(-1), Movement::Flatten];
    let rows = ops.into_iter().fold(mask, |value, op| writer.apply(op, [value]));
    let any = writer.reduce(Reduction::Max, rows, -1, false);
    writer.apply(Movement::UnfoldTime, [any, mask])
}

/// The mask with an axis of one channel, or ones in its place.
fn column(writer: &mut Writer, Signal { value, mask }: Signal) -> Value {
    let Some(mask) = mask else {
        let first = Index::Range { start: None, stop: Some(1), step: 1 };
        let first = writer.apply(Movement::Index(vec![Index::Ellipsis, first]), [value]);
        return writer.compare(Binary::Equal, first, first);
    };
    writer.apply(Movement::Unsqueeze(-1), [mask])
}

/// Scores to which a softmax gives no weight outside the mask.
fn hidden(writer: &mut Writer, scores: Value, mask: Value, by_selection: bool) -> Value {
    let (is_seen, low) =
        (writer.apply(Math::Cast(DType::Bool), [mask]), writer.number(HIDDEN_SCORE));
    let lowered = if by_selection { low } else { writer.binary(Binary::Add, scores, low) };
    writer.apply(Math::Select, [is_seen, scores, lowered])
}
