//! Makes a run fail at the sizes that the model's runners refuse for being outside an axis's range.
//!
//! ONNX has no assertion. So each limit indexes a table of one zero by how far the size is beyond
//! it, in a node that is named for the limit. Each output then has these zeros taken off, which
//! changes no bit and keeps the nodes from being dropped.

use bitgrad_onnx::DataType;
use bitgrad_runtime::internal::{OpenAxis, Size};

use super::builder::Builder;
use super::sizes::Symbols;

/// A float zero that cannot be computed outside the ranges, if any of them has a limit.
pub(super) fn zero_within(
    builder: &Builder,
    symbols: &Symbols,
    axes: &[OpenAxis],
) -> Option<String> {
    let mut zeros = Vec::new();
    for (&OpenAxis { ref name, least, most, multiple, .. }, symbol) in axes.iter().zip(1..) {
        let size = Size::Open(symbol);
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

/// The same output, once `zero` has been computed.
pub(super) fn behind(builder: &Builder, zero: &str, output: &str, element: DataType) -> String {
    if element == DataType::Float {
        return builder.op("Sub", &[output, zero]);
    }
    // Bytes have no arithmetic.
    let [output, zero] = [output, zero].map(|it| builder.cast(it, DataType::Int32));
    builder.cast(&builder.op("Sub", &[&output, &zero]), element)
}
