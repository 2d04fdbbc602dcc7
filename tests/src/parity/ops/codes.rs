//! Products of integer codes.

use bitgrad::DType::{Bit, F32, I2, I4, I8, Ternary, U2, U4, U8};
use bitgrad::prelude::*;
use bitgrad::quantizers::Quantized;
use bitgrad::{ConvOptions, custom_vjp};

use crate::parity::{Case, normal, tensor};

/// Each type is on each side, and beside floats.
const PAIRS: [[DType; 2]; 10] = [
    [U8, I8],
    [I8, U8],
    [I8, Ternary],
    [Ternary, Ternary],
    [U2, Bit],
    [Bit, I2],
    [U4, I4],
    [I4, U2],
    [F32, U4],
    [I2, F32],
];

fn limits(dtype: DType) -> [f64; 2] {
    dtype.codes().map_or([-2.0, 2.0], |codes| [*codes.start(), *codes.end()].map(f64::from))
}

/// Codes with a straight-through gradient. From ±2 on, which normal values reach, they are extreme.
fn codes(x: &Tensor, dtype: DType) -> Tensor {
    if dtype == F32 {
        return x.clone();
    }
    let [low, high] = limits(dtype);
    let levels = x.cast(F32) * ((high - low) / 4.0) + (high + low) / 2.0;
    custom_vjp([x], |_| (levels.detach().round().cast(dtype), []), |dy, []| [dy.clone()])
        .with_surrogate(|| x.clone())
}

fn row(
    name: &str,
    [a, b]: [DType; 2],
    op: impl Fn(&Tensor, &Tensor) -> Tensor + Send + Sync + 'static,
) -> Case {
    Case::op(format!("{name}, of {a} by {b}"), move |[x, w]| op(&codes(x, a), &codes(w, b)))
}

fn pair(x: &[usize], w: &[usize]) -> [Tensor; 2] {
    [normal(x, 1), normal(w, 2)]
}

/// Every kind of product, on pairs of narrow types.
pub fn products_of_codes() -> Vec<Case> {
    let rows = |dtypes @ [a, b]: [DType; 2]| {
        let ([_, greatest], [least, other_greatest]) = (limits(a), limits(b));
        // The extreme of the weights that has the larger magnitude.
        let (weight, extreme) =
            if -least >= other_greatest { (-2.0, least) } else { (2.0, other_greatest) };
        let fill = if a == F32 { 0.0 } else { greatest as f32 };
        let padded = ConvOptions::default().padding(Padding::Same).pad_values(fill);
        let (in_groups, strided) = (padded.clone().groups(3), ConvOptions::default().strides(2));
        [
            row("matmul", dtypes, Tensor::matmul)
                .gives(
                    [Tensor::full([1, 2], 2.0), Tensor::full([2, 1], weight)],
                    tensor([1, 1], &[2.0 * greatest * extreme]),
                )
                .on(pair(&[3, 65], &[65, 17]))
                .on(pair(&[2, 3, 17], &[2, 17, 9]))
                .on_large(pair(&[67, 257], &[257, 129])),
            row("conv", dtypes, move |x, w| x.conv(w, &padded))
                .on(pair(&[1, 3, 2, 15], &[3, 2, 15, 33]))
                .on_large(pair(&[2, 9, 10, 63], &[3, 3, 63, 31])),
            row("conv in groups", dtypes, move |x, w| x.conv(w, &in_groups))
                .on(pair(&[1, 4, 3], &[3, 1, 3]))
                .on(pair(&[1, 3, 15], &[2, 5, 9])),
            row("conv_transpose", dtypes, move |x, w| x.conv_transpose(w, 5, &strided))
                .on(pair(&[2, 2, 17], &[3, 7, 17])),
        ]
    };
    const DEEP: usize = (1 << 16) + 257;
    let others = [
        row("matmul of the longest sums", [U8, I8], Tensor::matmul)
            .gives([Tensor::full([1, 1], 2.0), Tensor::full([1, 1], -2.0)], [[-32_640.0]])
            .on_large([Tensor::full([2, DEEP], 2.0), Tensor::full([DEEP, 3], -2.0)])
            .on_large(pair(&[2, DEEP + 99], &[DEEP + 99, 3])),
        row("matmul of batches", [Bit, Bit], Tensor::matmul).on(pair(&[2, 3, 33], &[2, 33, 31])),
        Case::op("matmul of codes with zero points", |[a, b]| {
            let side = |x: &Tensor, dtype, offset| {
                let codes = codes(x, dtype);
                Quantized::integers(8, &codes, &codes.cast(F32))
                    .with_offset(offset)
                    .scaled(1.0 / 64.0)
            };
            side(a, U8, -130.0).matmul(&side(b, I8, 0.5))
        })
        .on(pair(&[2, 2, 200], &[2, 200, 3])),
    ];
    PAIRS.into_iter().flat_map(rows).chain(others).collect()
}
