//! Elementwise ops, reductions and products.

use bitgrad_autograd::{Keep, Tensor};
use bitgrad_layers::layers::{Activation, Merge};

use super::Op;
use crate::layers::{broadcast, function, merge, softmax};
use crate::leaf::Leaf;

pub(super) fn leaf(op: &mut Op, name: &str) -> Option<Leaf> {
    let unary = |function: fn(&Tensor) -> Tensor| Leaf::unary(move |_, x| function(x));
    Some(match name {
        "add" => binary(op, "y", |x, y| x + y),
        "subtract" => binary(op, "y", |x, y| x - y),
        "multiply" => binary(op, "y", |x, y| x * y),
        "truediv" | "divide" | "realdiv" => binary(op, "y", |x, y| x / y),
        "maximum" => binary(op, "y", |x, y| x.maximum(y)).selecting(),
        "minimum" => binary(op, "y", |x, y| x.minimum(y)).selecting(),
        "squared_difference" => binary(op, "y", |x, y| (x - y).square()),
        "bias_add" => {
            op.options.only("data_format", "NHWC");
            binary(op, "bias", |x, bias| x + bias)
        }
        "add_n" => merge(Merge::Add),
        "pow" => {
            let exponent = op.options.require("y");
            Leaf::unary(move |_, x| x.pow(exponent))
        }
        "clip_by_value" => {
            op.tensor("clip_value_min");
            op.tensor("clip_value_max");
            Leaf::variadic(3..=3, |_, inputs| inputs[0].clamp(&inputs[1], &inputs[2]))
        }
        "identity" | "convert_to_tensor" | "cast" => {
            let floats = ["float32", "float16", "bfloat16", "float64"].map(|name| (name, ()));
            op.options.choice("dtype", &floats);
            unary(Tensor::clone).selecting()
        }
        "stop_gradient" => unary(Tensor::detach).selecting(),
        "negative" => unary(|x| -x),
        "abs" => unary(Tensor::abs),
        "square" => unary(Tensor::square),
        "sqrt" => unary(Tensor::sqrt),
        "rsqrt" => unary(|x| 1.0 / x.sqrt()),
        "reciprocal" => unary(|x| 1.0 / x),
        "log" => unary(Tensor::log),
        "round" => unary(Tensor::round),
        "floor" => unary(Tensor::floor),
        "ceil" => unary(Tensor::ceil),
        "sign" => unary(|x| x.greater(0.0).cast(x.dtype()) - x.less(0.0).cast(x.dtype())),
        "leaky_relu" => Leaf::layer(Activation::LeakyRelu(op.options.get("alpha").unwrap_or(0.2))),
        "softmax" => softmax(op.options.get("axis").unwrap_or(-1)),
        "log_softmax" => {
            let axis: i32 = op.options.get("axis").unwrap_or(-1);
            Leaf::unary(move |_, x| x.log_softmax(axis))
        }
        "reduce_mean" => reduction(op, |x, axes| x.mean(axes)),
        "reduce_sum" => reduction(op, |x, axes| x.sum(axes)),
        "reduce_max" => reduction(op, |x, axes| x.max(axes)).selecting(),
        "reduce_min" => reduction(op, |x, axes| x.min(axes)).selecting(),
        "l2_normalize" => {
            let (axes, epsilon) =
                (op.options.list("axis"), op.options.get::<f32>("epsilon").unwrap_or(1e-12));
            Leaf::unary(move |_, x| {
                x / x.square().sum(Keep(or_all(&axes, x))).maximum(epsilon).sqrt()
            })
        }
        "matmul" => {
            op.tensor("b");
            let flips = ["transpose_a", "transpose_b"].map(|key| op.options.flag(key, false));
            Leaf::variadic(2..=2, move |_, inputs| {
                let operand = |at: usize| {
                    if flips[at] { inputs[at].transpose(-1, -2) } else { inputs[at].clone() }
                };
                operand(0).matmul(&operand(1))
            })
        }
        name => {
            op.options.only("approximate", false);
            op.options.only("beta", 1);
            return function(name);
        }
    })
}

fn binary(op: &mut Op, second: &str, function: fn(&Tensor, &Tensor) -> Tensor) -> Leaf {
    op.tensor(second);
    Leaf::variadic(2..=2, move |_, inputs| function(&broadcast(&inputs[0], &inputs[1]), &inputs[1]))
}

fn reduction(op: &mut Op, reduce: fn(&Tensor, Keep<&[i32]>) -> Tensor) -> Leaf {
    let (axes, keep) = (op.options.list("axis"), op.options.flag("keepdims", false));
    Leaf::unary(move |_, x| {
        let axes = or_all(&axes, x);
        let kept = reduce(x, Keep(&axes));
        if keep { kept } else { super::shape::without_axes(&kept, &axes) }
    })
}

fn or_all(axes: &Option<Vec<i32>>, x: &Tensor) -> Vec<i32> {
    axes.clone().unwrap_or_else(|| (0..x.rank() as i32).collect())
}
