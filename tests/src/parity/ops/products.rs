use bitgrad::prelude::*;
use bitgrad::{ConvOptions, grad};

use super::one_to_six;
use crate::parity::{Case, normal, signs, tensor};

fn pair(x: &[usize], w: &[usize]) -> [Tensor; 2] {
    [normal(x, 1), normal(w, 2)]
}

/// Four rows: floats, and packed signs on either side or both. Each gives `expected` for operands
/// that are all +1 or -1.
fn of_any_operands(
    name: &str,
    op: impl Fn(&Tensor, &Tensor) -> Tensor + Clone + Send + Sync + 'static,
    samples: impl Fn(Case) -> Case,
) -> Vec<Case> {
    let kinds = [
        ("floats", [0, 0]),
        ("bits by floats", [1, 0]),
        ("floats by bits", [0, 1]),
        ("bits", [1, 1]),
    ];
    let row = |(kind, packed): (&str, [u8; 2])| {
        let op = op.clone();
        let operand =
            move |x: &Tensor, side: usize| if packed[side] == 1 { signs(x) } else { x.clone() };
        samples(Case::op(format!("{name}, of {kind}"), move |[x, w]| {
            op(&operand(x, 0), &operand(w, 1))
        }))
    };
    kinds.map(row).into()
}

fn conv(name: &str, options: ConvOptions, samples: impl Fn(Case) -> Case) -> Vec<Case> {
    of_any_operands(name, move |x, w| x.conv(w, &options), samples)
}

/// The gradient of a function's gradient, which reaches the rules of the backward ops.
fn second_order(name: &str, op: fn(&Tensor, &Tensor) -> Tensor) -> Case {
    Case::op(name, move |[x, w]| {
        let (_, [dx, dw]) = grad(|[x, w]| op(x, w).tanh().sum(..), [x, w]);
        Tensor::concat(&[dx.flatten(0), dw.flatten(0)], 0)
    })
}

/// Matrix products, convolutions and pools.
pub fn products() -> Vec<Case> {
    let options = ConvOptions::default;
    let same = move || options().padding(Padding::Same);
    let row = |values: &[i32]| tensor([1, values.len(), 1], values);
    let taps = |values: &[i32]| tensor([values.len(), 1, 1], values);
    let minus_ones_by_ones = || [Tensor::full([1, 4, 4, 1], -1.0), Tensor::ones([3, 3, 1, 1])];
    let image = || tensor([1, 3, 3, 1], &[1, 2, 3, 4, 9, 6, 7, 8, 5]);
    let padded = |name: &str, value: f32, expected: [f32; 4]| {
        conv(name, same().strides(2).pad_values(value), |case| {
            case.gives(minus_ones_by_ones(), tensor([1, 2, 2, 1], &expected))
                .on(pair(&[1, 4, 3, 17], &[3, 3, 17, 18]))
        })
    };

    let binary_too = [
        of_any_operands("matmul", Tensor::matmul, |case| {
            case.gives(
                [[[1.0, -1.0, 1.0]].into(), [[1.0, 1.0], [-1.0, 1.0], [1.0, -1.0]].into()],
                [[3.0, -1.0]],
            )
            .on(pair(&[2, 3, 65], &[65, 33]))
            .on(pair(&[37], &[37, 5]))
            .on(pair(&[5, 37], &[37]))
            .on_large(pair(&[130, 515], &[515, 450]))
        }),
        conv("conv", same(), |case| {
            case.gives(
                [Tensor::ones([1, 3, 3, 1]), Tensor::ones([3, 3, 1, 1])],
                tensor([1, 3, 3, 1], &[4, 6, 4, 6, 9, 6, 4, 6, 4]),
            )
            .on(pair(&[2, 3, 3, 33], &[3, 3, 33, 17]))
            .on(pair(&[1, 3, 2, 3, 3], &[2, 2, 3, 3, 4]))
            .on_large(pair(&[4, 14, 15, 65], &[3, 3, 65, 64]))
        }),
        padded("conv padded with 0", 0.0, [-9.0, -6.0, -6.0, -4.0]),
        padded("conv padded with 1", 1.0, [-9.0, -3.0, -3.0, 1.0]),
        padded("conv padded with -1", -1.0, [-9.0; 4]),
        padded("conv padded with 0.5", 0.5, [-9.0, -4.5, -4.5, -1.5]),
        conv(
            "conv, causal and dilated",
            options().padding(Padding::Causal).dilation_rate(2),
            |case| {
                case.gives([row(&[1, -1, 1, 1]), taps(&[1, 1])], row(&[1, -1, 2, 0]))
                    .on(pair(&[2, 7, 18], &[3, 18, 17]))
            },
        ),
        conv("conv in groups", options().groups(2), |case| {
            case.gives(
                [Tensor::ones([1, 1, 64]), Tensor::ones([1, 32, 2])],
                tensor([1, 1, 2], &[32, 32]),
            )
            .on(pair(&[2, 3, 64], &[2, 32, 64]))
            .on(pair(&[2, 4, 3, 2], &[2, 2, 1, 6]))
        }),
        of_any_operands(
            "conv_transpose",
            move |x, w| x.conv_transpose(w, x.dim(1) * 2 + 1, &options().strides(2)),
            |case| {
                case.gives([row(&[1, -1]), taps(&[1, 1, -1])], row(&[1, 1, -2, -1, 1]))
                    .on(pair(&[2, 2, 2, 33], &[3, 2, 17, 33]))
            },
        ),
    ];
    let floats_only = vec![
        Case::op("matmul of batches", |[a, b]| a.matmul(b))
            .gives(
                [one_to_six().reshape([2, 1, 3]), one_to_six().reshape([2, 3, 1])],
                tensor([2, 1, 1], &[14, 77]),
            )
            .on(pair(&[3, 5, 17], &[3, 17, 19]))
            .on(pair(&[2, 1, 3, 4], &[5, 4, 2]))
            .on(pair(&[3, 4], &[2, 4, 5]))
            .on(pair(&[4], &[2, 4, 5]))
            .on_large(pair(&[5, 67, 70], &[5, 70, 65])),
        Case::op("matmul of vectors", |[a, b]| a.matmul(b))
            .gives([[1.0, 2.0, 3.0].into(), [4.0, 5.0, 6.0].into()], 32.0),
        Case::op("conv with an epilogue", move |[x, w, scale]| {
            (x.conv(w, &same()).relu() * scale + x).tanh()
        })
        .on([normal([2, 3, 3, 17], 1), normal([3, 3, 17, 17], 2) / 8.0, normal([17], 3)]),
        Case::op("conv of bits with an epilogue", move |[x, w, shift]| {
            signs(&(signs(x).conv(&signs(w), &same()) / 16.0 + shift))
        })
        .on([normal([2, 3, 3, 17], 1), normal([3, 3, 17, 33], 2), normal([33], 3)])
        .on_large([
            normal([4, 14, 15, 65], 1),
            normal([3, 3, 65, 64], 2),
            normal([64], 3),
        ]),
        Case::op("max_pool", |[x]| x.max_pool(2, 2, Padding::Same))
            .gives([image()], tensor([1, 2, 2, 1], &[9, 6, 8, 5]))
            .on([normal([2, 5, 4, 37], 1)])
            .on_large([normal([4, 19, 18, 65], 1)]),
        Case::op("max_pool off the tape", |[x]| x.detach().max_pool(2, 2, Padding::Same))
            .gives([image()], tensor([1, 2, 2, 1], &[9, 6, 8, 5]))
            .on([normal([2, 5, 4, 64], 1)])
            .without_gradient(),
        Case::op("max_pool with ties and overlaps", |[x]| x.max_pool(3, 1, Padding::Same))
            .on([normal([2, 5, 4, 19], 1).round()])
            .on([normal([2, 3, 4, 3, 2], 1).round()]),
        Case::op("max_pool of more taps than a byte counts", |[x]| {
            x.max_pool(300, 10, Padding::Valid)
        })
        .on([normal([1, 320, 3], 1)]),
        Case::op("max_pool of bits", |[x]| signs(x).max_pool(2, 1, Padding::Valid))
            .gives([row(&[-1, -1, 1, -1])], row(&[-1, 1, 1]))
            .on([normal([2, 3, 4, 37], 1)]),
        Case::op("average_pool", |[x]| x.average_pool(2, 2, Padding::Same))
            .gives([image()], tensor([1, 2, 2, 1], &[4.0, 4.5, 7.5, 5.0]))
            .on([normal([2, 5, 4, 37], 1)])
            .on_large([normal([4, 19, 18, 65], 1)]),
        second_order("grad of a conv's gradient", |x, w| {
            x.conv(w, &ConvOptions::default().strides(2).padding(Padding::Same))
        })
        .on(pair(&[2, 4, 3, 2], &[2, 2, 2, 3]))
        .without_export(),
        second_order("grad of a matmul's gradient", Tensor::matmul)
            .on(pair(&[2, 3, 4], &[2, 4, 2])),
        second_order("grad of an average_pool's gradient", |x, w| {
            (x * w).average_pool(2, 1, Padding::Same)
        })
        .on(pair(&[2, 4, 3], &[3])),
        second_order("grad of a max_pool's gradient", |x, w| (x * w).max_pool(3, 2, Padding::Same))
            .on(pair(&[2, 4, 3], &[3]))
            .on(pair(&[2, 5, 4, 3], &[3])),
    ];
    binary_too.into_iter().flatten().chain(floats_only).collect()
}
