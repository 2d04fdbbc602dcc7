//! Elementwise ops, reductions and products.

use bitgrad_layers::layers::{Activation, Merge};

use super::arguments::Arguments;
use crate::graph::{Binary, Math, Reduction, Unary};
use crate::keras::layers::function;

pub(super) fn op(arguments: &mut Arguments, name: &str) -> Option<Math> {
    let options = &mut *arguments.options;
    Some(match name {
        "add" => binary(arguments, "y", Binary::Add),
        "subtract" => binary(arguments, "y", Binary::Subtract),
        "multiply" => binary(arguments, "y", Binary::Multiply),
        "truediv" | "divide" | "realdiv" => binary(arguments, "y", Binary::Divide),
        "maximum" => binary(arguments, "y", Binary::Maximum),
        "minimum" => binary(arguments, "y", Binary::Minimum),
        "squared_difference" => binary(arguments, "y", Binary::SquaredDifference),
        "bias_add" => {
            options.only("data_format", "NHWC");
            binary(arguments, "bias", Binary::Add)
        }
        "add_n" => Math::Merge(Merge::Add),
        "concat" => Math::Merge(Merge::Concatenate(options.require("axis"))),
        "pow" => Math::Pow(options.require("y")),
        "clip_by_value" => {
            arguments.tensor("clip_value_min");
            arguments.tensor("clip_value_max");
            Math::Clamp
        }
        "negative" => Math::Unary(Unary::Negate),
        "abs" => Math::Unary(Unary::Abs),
        "square" => Math::Unary(Unary::Square),
        "sqrt" => Math::Unary(Unary::Sqrt),
        "rsqrt" => Math::Unary(Unary::Rsqrt),
        "reciprocal" => Math::Unary(Unary::Reciprocal),
        "log" => Math::Unary(Unary::Log),
        "round" => Math::Unary(Unary::Round),
        "floor" => Math::Unary(Unary::Floor),
        "ceil" => Math::Unary(Unary::Ceil),
        "sign" => Math::Unary(Unary::Sign),
        "leaky_relu" => {
            Math::Activation(Activation::LeakyRelu(options.get("alpha").unwrap_or(0.2)))
        }
        "softmax" => Math::Softmax(options.get("axis").unwrap_or(-1)),
        "log_softmax" => Math::LogSoftmax(options.get("axis").unwrap_or(-1)),
        "reduce_mean" => reduce(arguments, Reduction::Mean),
        "reduce_sum" => reduce(arguments, Reduction::Sum),
        "reduce_max" => reduce(arguments, Reduction::Max),
        "reduce_min" => reduce(arguments, Reduction::Min),
        "l2_normalize" => Math::L2Normalize {
            axes: options.list("axis"),
            epsilon: options.get("epsilon").unwrap_or(1e-12),
        },
        "matmul" => {
            arguments.tensor("b");
            let keys = ["transpose_a", "transpose_b"];
            Math::Matmul { transposed: keys.map(|key| arguments.options.flag(key, false)) }
        }
        name => {
            options.only("approximate", false);
            options.only("beta", 1);
            return function(name);
        }
    })
}

fn binary(arguments: &mut Arguments, second: &str, function: Binary) -> Math {
    arguments.tensor(second);
    Math::Binary(function)
}

fn reduce(Arguments { options, .. }: &mut Arguments, reduction: Reduction) -> Math {
    Math::Reduce {
        reduction,
        axes: options.list("axis"),
        keepdims: options.flag("keepdims", false),
    }
}
