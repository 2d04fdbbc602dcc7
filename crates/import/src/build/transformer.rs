//! The variables and functions of a language model's layers.

use std::sync::Arc;

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, DType, Scope, Tensor, Var, internal};
use bitgrad_layers::Layer as _;
use bitgrad_layers::internal::{look_up, matmul_transposed, quantized_matmul_transposed};
use bitgrad_layers::layers::RmsNorm;
use bitgrad_layers::quantizers::{AbsMax, AbsMean, Quantized, Quantizer};

use super::program::Function;
use crate::graph::{Kernel, Layer, Linear, Transformer};

pub(super) fn build(mut scope: Scope<'_>, op: Transformer, layer: &Layer) -> Function {
    let mut values = layer.weights.iter().map(|(_, value)| value);
    let mut next = || values.next().expect("a layer has the weights that its op lists");
    match op {
        Transformer::Table => {
            let table = scope.var("weight", next().dims()).value(&layer.weights[0].1).param();
            Arc::new(move |cx, _| cx.read(&table))
        }
        Transformer::LookUp { padding } => Arc::new(move |cx, operands| {
            let (table, tokens) = (internal::constant(cx, &operands[0]), &operands[1]);
            let rows = look_up(&table, tokens).cast(cx.dtype());
            match padding.filter(|_| cx.is_training()) {
                Some(token) => tokens.equal(token as i32).unsqueeze(-1).select(rows.detach(), rows),
                None => rows,
            }
        }),
        Transformer::Logits => Arc::new(|cx, operands| in_floats(cx, &operands[0], &operands[1])),
        Transformer::RmsNorm { epsilon } => {
            let norm = RmsNorm::builder(scope, next().elements()).epsilon(epsilon).build();
            Arc::new(move |cx, operands| norm.forward(cx, &operands[0]))
        }
        Transformer::Linear(linear) => {
            let Linear { kernel, has_bias } = *linear;
            let weight = (!matches!(kernel, Kernel::Packed { .. })).then(|| {
                let value = next();
                let weight = scope.var("weight", value.dims()).value(value);
                match kernel {
                    Kernel::Latent => weight
                        .quantized(2, |cx, latent| ternary(cx, latent).codes().clone())
                        .param(),
                    _ => weight.param(),
                }
            });
            let bias = has_bias.then(|| scope.var("bias", next().dims()).param());
            Arc::new(move |cx, operands| {
                let y = product(cx, &operands[0], &kernel, weight.as_ref());
                bias.iter().fold(y, |y, bias| y + cx.read(bias)).cast(cx.dtype())
            })
        }
        Transformer::Attention(heads) => Arc::new(move |cx, operands| {
            heads.attend(cx, [&operands[0], &operands[1], &operands[2]], None)
        }),
    }
}

fn product(cx: &Cx, x: &Tensor, kernel: &Kernel, weight: Option<&Var>) -> Tensor {
    let weight = || cx.read(weight.expect("only a packed kernel has no weight"));
    let kernel = match kernel {
        Kernel::Float => return in_floats(cx, x, &weight()),
        Kernel::Latent => ternary(cx, &weight()),
        Kernel::Packed { codes, scale } => {
            let codes = internal::constant(cx, codes);
            Quantized::integers(2, &codes, &codes).scaled(Tensor::from(*scale))
        }
    };
    // As one matrix, so that no reshape stands between the sums and their scales.
    let (leading, inputs) = x.dims().split_at(x.rank() - 1);
    let rows = x.reshape([leading.iter().product(), inputs[0]]);
    let y = quantized_matmul_transposed(&AbsMax.quantize(cx, &rows, &[]), &kernel);
    y.reshape([leading, &[y.extent(1)]].concat())
}

fn ternary(cx: &Cx, latent: &Tensor) -> Quantized {
    AbsMean.quantize(cx, latent, &[])
}

/// A table of half precision stays so beside `f32`, where it takes half the memory and the time.
fn in_floats(cx: &Cx, x: &Tensor, table: &Tensor) -> Tensor {
    let (dtype, table) = (cx.dtype(), internal::constant(cx, table));
    let stays = dtype == DType::F32 && matches!(table.dtype(), DType::F16 | DType::BF16);
    matmul_transposed(&x.cast(dtype), &if stays { table } else { table.cast(dtype) })
}
