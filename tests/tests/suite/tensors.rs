//! Bare tensors: making and reading them, their dtypes, their edges, and their misuse.

use bitgrad::prelude::*;
use bitgrad::{ConvOptions, ErrorKind};
use bitgrad_tests::support::{assert_close, assert_error, assert_panics, both_modes, values};

#[test]
fn tensors_are_made_and_read_back() {
    let x = Tensor::new(&[1u8, 2, 3, 4, 5, 250], [2, 3]).unwrap();
    assert_eq!(
        (x.shape(), x.rank(), x.size(), x.dim(-1), x.dtype()),
        (&[2, 3][..], 2, 6, 3, DType::U8)
    );
    assert_eq!(x.to_vec::<i32>(), [1, 2, 3, 4, 5, 250]);
    assert_eq!(x.sum(..).item::<i32>(), 265);
    assert_eq!(values(&Tensor::full([2], 2.5)), [2.5; 2]);
    assert_eq!(values(&(Tensor::zeros([2]) + Tensor::ones([]))), [1.0; 2]);
    assert_eq!(Tensor::arange(3).to_vec::<i32>(), [0, 1, 2]);
    assert_error(Tensor::new(&[1.0f32; 5], [2, 3]), &["5 values", "[2, 3]"]);
    assert_error(Tensor::new(&[1.0f32], [1; 9]), &["8"]);
    assert!(Tensor::new::<f32>(&[], [usize::MAX, usize::MAX, 2]).is_err());
}

#[test]
fn floats_widen_and_numbers_take_the_tensors_type() {
    let of = |dtype| Tensor::from([1.0, 2.0]).cast(dtype);
    assert_eq!((of(DType::F16) * 0.1).dtype(), DType::F16);
    assert_eq!((of(DType::F16) + of(DType::BF16)).dtype(), DType::F32);
    assert_eq!((of(DType::F32) + of(DType::F64)).dtype(), DType::F64);
    assert_eq!((of(DType::I32) * 2).dtype(), DType::I32);
    assert_eq!(of(DType::I32).mean(..).item::<f32>(), 1.5);
    assert_eq!(of(DType::F16).matmul(&of(DType::F16)).dtype(), DType::F16);
}

#[test]
fn half_precision_rounds_to_even_but_sums_in_f32() {
    assert_eq!(
        values(&Tensor::from([2049.0, 2051.0, 7e4]).cast(DType::F16)),
        [2048.0, 2052.0, f32::INFINITY]
    );
    assert_eq!(values(&Tensor::from([257.0, 259.0]).cast(DType::BF16)), [256.0, 260.0]);
    assert_eq!(Tensor::ones([4096]).cast(DType::BF16).sum(..).item::<f32>(), 4096.0);
    assert_eq!(Tensor::full([1000], 6e4).cast(DType::F16).mean(..).item::<f32>(), 6e4);
    let bits = Tensor::ones([2051]).cast(DType::Bit);
    assert_eq!(bits.matmul(&bits).item::<f32>(), 2051.0);
}

#[test]
fn special_values_come_through() {
    let (inf, nan) = (f32::INFINITY, f32::NAN);
    assert_eq!(
        values(&Tensor::from([-0.001, 0.0, -0.0, 0.001]).cast(DType::Bit)),
        [-1., 1., 1., 1.]
    );
    assert_eq!(
        Tensor::from([3e9, -inf, nan]).cast(DType::I32).to_vec::<i32>(),
        [i32::MAX, i32::MIN, 0]
    );
    assert_eq!(values(&Tensor::from([-inf, -200.0, 200.0, inf]).sigmoid()), [0., 0., 1., 1.]);
    assert_eq!(values(&Tensor::from([-200.0, 200.0]).softplus()), [0., 200.]);
    assert_eq!(values(&Tensor::from([0.0, -inf]).softmax(0)), [1., 0.]);
    assert_eq!(values(&Tensor::from([0.0, 4.0]).pow(0.5)), [0., 2.]);
    for (x, exponent) in [(1e10f64, 0.1), (2.0, -1.0 / 3.0), (-1.0, 16_777_217.0)] {
        let power = Tensor::new(&[x], []).unwrap().pow(exponent).item::<f64>();
        assert!((power / x.powf(exponent) - 1.0).abs() < 1e-14, "{x} to {exponent} is not {power}");
    }
    assert_eq!(values(&Tensor::from([1.0, inf, nan]).is_finite()), [1., 0., 0.]);
    assert_eq!(Tensor::from([i32::MIN, 0, i32::MAX]).min(..).item::<i32>(), i32::MIN);
    let with_nan = Tensor::from([1.0, nan, 2.0]);
    for result in
        [with_nan.max(..), with_nan.min(..), with_nan.relu().sum(..), with_nan.clamp(0, 1).sum(..)]
    {
        assert!(result.item::<f32>().is_nan());
    }
}

#[test]
fn logsumexp_of_infinities_is_infinite() {
    let x = Tensor::from([[f32::NEG_INFINITY; 2], [f32::INFINITY, 0.0]]);
    assert_eq!(values(&x.logsumexp(1)), [f32::NEG_INFINITY, f32::INFINITY]);
}

#[test]
fn softplus_keeps_its_small_values() {
    let tails = [-10.0f32, -20.0, -60.0];
    let expected = Tensor::from(tails.map(|x| x.exp().ln_1p()));
    assert_close(&(Tensor::from(tails).softplus() / expected), &[1.0; 3], 1e-6);
}

#[test]
fn powers_that_are_not_finite_end() {
    let x = Tensor::from([0.5, 2.0]);
    assert_eq!(values(&x.pow(f32::INFINITY)), [0.0, f32::INFINITY]);
    assert!(values(&x.pow(f32::NAN)).iter().all(|y| y.is_nan()));
}

#[test]
fn empty_tensors_pass_through_ops() {
    let (empty, options) = (Tensor::zeros([0, 3]), ConvOptions::default());
    assert_eq!(values(&empty.sum(0)), [0.0; 3]);
    assert_eq!(empty.mean(1).shape(), [0]);
    assert_eq!(empty.softmax(1).shape(), [0, 3]);
    assert_eq!(empty.flip(0).shape(), [0, 3]);
    assert_eq!(values(&empty.transpose(0, 1).matmul(&empty)), [0.0; 9]);
    assert_eq!(values(&Tensor::concat(&[empty.clone(), Tensor::ones([1, 3])], 0)), [1.0; 3]);
    assert_eq!(
        Tensor::zeros([0, 4, 3]).conv(&Tensor::ones([2, 3, 5]), &options).shape(),
        [0, 3, 5]
    );
    assert_eq!(Tensor::ones([3]).slice(0, 3..).shape(), [0]);
}

type Misuse = (fn(&Tensor) -> Tensor, ErrorKind, &'static str);

/// Each is applied to `f32[2, 3]`.
fn misuses() -> Vec<Misuse> {
    use ErrorKind::{DType as Type, OutOfRange, Shape};
    fn image(x: &Tensor) -> Tensor {
        x.reshape([1, 2, 3, 1])
    }
    fn conv(x: &Tensor, kernel: [usize; 4], options: ConvOptions) -> Tensor {
        image(x).conv(&Tensor::ones(kernel), &options)
    }
    vec![
        (|x| x.at(1, 0) - x.slice(1, ..1), Shape, "[2] and [2, 1]"),
        (|x| x + Tensor::ones([2]), Shape, "[2, 3] and [2]"),
        (|x| x + x.cast(DType::Bit), Type, "f32 and bit"),
        (|x| x.cast(DType::I32).pad(0, 1, 1, 0.5), Type, "0.5 is not a value of i32"),
        (|x| x.cast(DType::F16).full_like(1e5), Type, "100000 is not a value of f16"),
        (|x| x.floor_divide(2), Type, "takes integers"),
        (|x| x.cast(DType::I32).floor_divide(0), OutOfRange, "divided by 0"),
        (|x| x.cast(DType::I32) + i32::MAX, OutOfRange, "overflows i32"),
        (|x| (x * 1e9).cast(DType::I32).sum(1), OutOfRange, "overflows i32"),
        (|x| x.less(0.0) & x, Type, "take bool"),
        (|x| x.cast(DType::Bit).exp(), Type, "bit"),
        (|x| x & x.less(0.0), Type, "take bool"),
        (|x| x.select(1.0, 0.0), Type, "not bool"),
        (|x| x.sum(2), Shape, "no axis 2"),
        (|x| x.sum([0, -2]), Shape, "twice"),
        (|x| x.softmax(-3), Shape, "no axis -3"),
        (|x| x.slice(0, ..0).max(0), Shape, "no maximum"),
        (|x| x.reshape([4]), Shape, "cannot reshape [2, 3] to [4]"),
        (|x| x.squeeze(0), Shape, "size 1"),
        (|x| x.permute([0]), Shape, "not an order"),
        (|x| x.broadcast_to([3, 3]), Shape, "cannot broadcast"),
        (|x| x.repeat(0, usize::MAX), Shape, "repeat"),
        (|x| x.pad(0, usize::MAX, 1, 0.0), Shape, "pad"),
        (|x| x.slice(1, 2..4), Shape, "2..4"),
        (|x| x.slice_by(1, .., 0), Shape, "by 0"),
        (|x| x.at(0, 2), Shape, "2..3"),
        (|x| x.flip(5), Shape, "no axis 5"),
        (|x| Tensor::concat(&[x, &x.transpose(0, 1)], 0), Shape, "cannot join"),
        (|x| Tensor::stack(&[x, &x.at(0, 0)], 0), Shape, "cannot join"),
        (|x| x.gather(0, &[2].into()), OutOfRange, "2 is out of the range 0..2"),
        (|x| x.gather(0, &[-1].into()), OutOfRange, "-1"),
        (|x| x.gather(0, &[1.0].into()), Type, "indices must be i32"),
        (|x| x.take_along_axis(1, &[0].into()), Shape, "do not fit"),
        (|x| x.scatter_add(0, &[0, 5].into(), 5), OutOfRange, "5"),
        (|x| x.cast(DType::I32).one_hot(1), OutOfRange, "0..1"),
        (|x| x.matmul(x), Shape, "cannot multiply [2, 3] by [2, 3]"),
        (|x| x.sum(..).matmul(x), Shape, "cannot multiply"),
        (|x| x.unsqueeze(1).matmul(&Tensor::ones([3, 3, 1])), Shape, "cannot multiply"),
        (|x| x.conv(&Tensor::ones([1, 3, 1]), &ConvOptions::default()), Shape, "spatial axes"),
        (|x| conv(x, [3, 3, 1, 1], ConvOptions::default()), Shape, "conv"),
        (|x| conv(x, [1, 1, 2, 1], ConvOptions::default()), Shape, "conv"),
        (|x| conv(x, [0, 1, 1, 1], ConvOptions::default().padding(Padding::Causal)), Shape, "conv"),
        (
            |x| conv(x, [1; 4], ConvOptions::default().strides(0).padding(Padding::Same)),
            Shape,
            "conv",
        ),
        (
            |x| {
                conv(
                    x,
                    [2, 2, 1, 1],
                    ConvOptions::default().dilation_rate(usize::MAX).padding(Padding::Same),
                )
            },
            Shape,
            "conv",
        ),
        (|x| conv(x, [1; 4], ConvOptions::default().strides([1; 3])), Shape, "2 spatial axes"),
        (|x| conv(x, [1; 4], ConvOptions::default().groups(0)), Shape, "conv"),
        (
            |x| image(x).conv_transpose(&Tensor::ones([1; 4]), 9, &ConvOptions::default()),
            Shape,
            "[1, 9, 9, 1]",
        ),
        (|x| image(x).max_pool(0, 1, Padding::Same), Shape, "pool"),
        (|x| image(x).average_pool(4, 1, Padding::Valid), Shape, "pool"),
        (|x| x.at(0, 0).max_pool(1, 1, Padding::Valid), Shape, "pool"),
        (|x| x * x.item::<f32>(), Shape, "exactly one element"),
    ]
}

#[test]
fn a_misused_op_panics_outside_a_step() {
    for (misuse, _, words) in misuses() {
        assert_panics(words, || misuse(&Tensor::ones([2, 3])));
    }
}

#[test]
fn a_misused_op_fails_its_step_with_the_callers_line() {
    let vars = Vars::new(Device::cpu(), 0);
    for (misuse, kind, words) in misuses() {
        for mut step in both_modes(&Step::eval(|_, [x]| [misuse(x)])) {
            let error = step.run(&vars, &[Tensor::ones([2, 3])]).unwrap_err();
            assert_eq!(error.kind(), kind, "{error}");
            assert_eq!(error.location().map(|location| location.file()), Some(file!()), "{error}");
            assert_error(Err::<(), _>(error), &[words]);
        }
    }
}

#[test]
fn every_op_on_a_poisoned_tensor_is_harmless_and_the_first_error_stays() {
    let vars = Vars::new(Device::cpu(), 0);
    let step = Step::eval(|cx, [x]| {
        let own = cx.fail(bitgrad::Error::new(ErrorKind::Usage, "the first"));
        for poisoned in [own, x.reshape([5]), x.cast(DType::I32).exp()] {
            assert!(poisoned.to_string().contains("failed"));
            for (misuse, ..) in misuses() {
                misuse(&poisoned).log_softmax(-1).variance(0).argmin(3).one_hot(2).to_vec::<f32>();
            }
        }
        []
    });
    for mut step in both_modes(&step) {
        assert_error(step.run(&vars, &[Tensor::ones([2, 3])]), &["the first"]);
    }
}
