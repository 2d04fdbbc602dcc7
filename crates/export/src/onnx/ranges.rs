//! Makes a run fail at the sizes that the model's runners refuse for being outside an axis's range,
//! or too small for its ops: where a slice or a pool does not fit, ONNX takes what there is.
//!
//! ONNX has no assertion. So each limit indexes a table of one zero by how far the size is beyond
//! it, in a node that is named for the limit. Each output then has these zeros taken off, which
//! changes no bit and keeps the nodes from being dropped.

use bitgrad_onnx::DataType;
use bitgrad_runtime::Model;
use bitgrad_runtime::internal::{OpenAxis, Size, description};

use super::builder::Builder;
use super::sizes::Symbols;

/// How many sizes of a lone axis are tried for the least that fits. A file may claim any example.
const MOST_SIZES: usize = 1 << 12;
/// Of 2, for the sizes of the other axes.
const GREATEST_POWER: u32 = 12;

/// A float zero that cannot be computed outside the ranges, if any of them has a limit.
pub(super) fn zero_within(builder: &Builder, symbols: &Symbols, model: &Model) -> Option<String> {
    let mut zeros = Vec::new();
    for (axis, symbol) in description(model).axes.iter().zip(1..) {
        let &OpenAxis { ref name, most, multiple, .. } = axis;
        let (size, least) = (Size::Open(symbol), least_size(model, axis));
        let mut require = |what: &str, limit: usize, op: &str, operands: [Size; 2]| {
            builder.enter_layer("range");
            let [left, right] = operands.map(|operand| symbols.get(operand));
            let beyond = builder.op(op, &[&left, &right]);
            let index = builder.op("Max", &[&beyond, &builder.indices([0])]);
            let table = builder.initializer(DataType::Float, &[1], vec![0; 4]);
            builder.enter_layer(&format!("{name}_must_be_{what}_{limit}"));
            zeros.push(builder.op("Gather", &[&table, &index]));
        };
        if least > multiple {
            require("at_least", least, "Sub", [Size::Fixed(least), size]);
        }
        if most > 0 {
            require("at_most", most, "Sub", [size, Size::Fixed(most)]);
        }
        if multiple > 1 {
            require("a_multiple_of", multiple, "Mod", [size, Size::Fixed(multiple)]);
        }
    }
    builder.enter_layer("range");
    zeros.into_iter().reduce(|sum, zero| builder.op("Add", &[&sum, &zero]))
}

/// The first at which the model runs, beside other axes that are as long, shorter or longer.
fn least_size(model: &Model, axis: &OpenAxis) -> usize {
    let axes = &description(model).axes;
    let runs_at = |&size: &usize| {
        let powers = (0..=GREATEST_POWER).map(|exponent| Some(1 << exponent));
        let others = [None, Some(size)].into_iter().chain(powers);
        others.take(if axes.len() == 1 { 1 } else { usize::MAX }).any(|other| {
            let size_of = |own: &OpenAxis| match other {
                _ if own.name == axis.name => size,
                Some(other) => other.max(own.least).next_multiple_of(own.multiple),
                None => own.example,
            };
            let sizes: Vec<_> = axes.iter().map(|own| (&*own.name, size_of(own))).collect();
            model.with_sizes(&sizes).is_ok()
        })
    };
    let sizes = (axis.least..=axis.example).step_by(axis.multiple);
    sizes.take(MOST_SIZES / (axes.len() * axes.len())).find(runs_at).unwrap_or(axis.least)
}

/// The same output, once `zero` has been computed.
pub(super) fn behind(builder: &Builder, zero: &str, output: &str, element: DataType) -> String {
    if element == DataType::Float {
        return builder.op("Sub", &[output, zero]);
    }
    // Bytes have no arithmetic.
    let [output, zero] = [output, zero].map(|it| builder.cast(it, DataType::Int32));
    builder.cast(&builder.op("Sub", &[&output, &zero]), element)
}
