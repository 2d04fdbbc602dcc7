use bitgrad::prelude::*;
use bitgrad::{custom_vjp, grad};

use crate::parity::{Case, between, normal, signs, tensor};

/// Every kink and tie of these ops is among the values, and half precision holds each exactly.
/// There are enough to fill two of the widest vectors and leave a tail.
fn quarters() -> Vec<f64> {
    (-18..=18).map(|quarter| f64::from(quarter) / 4.0).collect()
}

fn unary(name: &str, op: fn(&Tensor) -> Tensor, oracle: fn(f64) -> f64) -> Case {
    unary_where(name, op, oracle, |_| true)
}

fn unary_where(
    name: &str,
    op: fn(&Tensor) -> Tensor,
    oracle: fn(f64) -> f64,
    domain: fn(&f64) -> bool,
) -> Case {
    let x: Vec<f64> = quarters().into_iter().filter(domain).collect();
    let y: Vec<f64> = x.iter().copied().map(oracle).collect();
    Case::op(name, move |[x]| op(x)).gives([tensor([x.len()], &x)], tensor([y.len()], &y))
}

/// Angles of every size, side by side in one vector. Finite differences cannot follow them.
fn of_large_angles(name: &str, op: fn(&Tensor) -> Tensor, oracle: fn(f64) -> f64) -> Case {
    let angles: Vec<f32> = (0..79).map(|power| (-3f32).powi(power)).collect();
    let y: Vec<f64> = angles.iter().map(|&angle| oracle(angle.into())).collect();
    let (x, y) = (tensor([79], &[1.0; 79]), tensor([79], &y));
    // They are no input, which half precision would round.
    Case::op(name, move |[x]| op(&(x.detach().cast(DType::F32) * tensor([79], &angles))))
        .gives([x], y)
        .without_gradient()
}

/// Each form of broadcasting, with the smaller operand on either side.
fn binary(name: &str, op: fn(&Tensor, &Tensor) -> Tensor, oracle: fn(f64, f64) -> f64) -> Case {
    const FULL: [usize; 3] = [2, 3, 37];
    // Coprime periods make many ties, and no value is 0.
    let value = |at: usize, period: usize| (at % period) as f64 - 2.5;
    let operand = |shape: &[usize], period: usize| {
        tensor(shape, &(0..shape.iter().product()).map(|at| value(at, period)).collect::<Vec<_>>())
    };
    let source = |shape: &[usize], at: usize| {
        let place = [at / (FULL[1] * FULL[2]), at / FULL[2] % FULL[1], at % FULL[2]];
        let axes = shape.iter().zip(&place[3 - shape.len()..]);
        axes.fold(0, |flat, (size, position)| flat * size + position % size)
    };
    let forms: [(&[usize], &[usize]); 5] =
        [(&FULL, &FULL), (&FULL, &[37]), (&[2, 3, 1], &FULL), (&FULL, &[3, 1]), (&[], &FULL)];
    forms.into_iter().fold(Case::op(name, move |[a, b]| op(a, b)), |case, (a, b)| {
        let element = |at| oracle(value(source(a, at), 7), value(source(b, at), 5));
        let expected: Vec<f64> = (0..FULL.iter().product()).map(element).collect();
        case.gives([operand(a, 7), operand(b, 5)], tensor(FULL, &expected))
    })
}

fn bools(values: [i32; 4]) -> Tensor {
    Tensor::from(values).cast(DType::Bool)
}

/// Ops that treat each element by itself.
pub fn elementwise() -> Vec<Case> {
    let truth_table = || [bools([0, 0, 1, 1]), bools([0, 1, 0, 1])];
    let integers = || [Tensor::from([7, -7, 5, i32::MIN]), Tensor::from([2, 2, -1, 1])];
    vec![
        unary("neg", |x| -x, |x| -x),
        unary("abs", Tensor::abs, f64::abs),
        unary_where("sqrt", Tensor::sqrt, f64::sqrt, |&x| x > 0.0),
        unary("exp", Tensor::exp, f64::exp),
        unary_where("log", Tensor::log, f64::ln, |&x| x > 0.0),
        unary("tanh", Tensor::tanh, f64::tanh).on_large([normal([257, 301], 1)]),
        unary("sin", Tensor::sin, f64::sin).on_large([normal([257, 301], 1)]),
        unary("cos", Tensor::cos, f64::cos),
        of_large_angles("sin of large angles", Tensor::sin, f64::sin),
        of_large_angles("cos of large angles", Tensor::cos, f64::cos),
        unary("floor", Tensor::floor, f64::floor).without_gradient(),
        unary("ceil", Tensor::ceil, f64::ceil).without_gradient(),
        unary("round", Tensor::round, f64::round_ties_even).without_gradient(),
        unary("square", Tensor::square, |x| x * x),
        unary("pow 5", |x| x.pow(5.0), |x| x.powi(5)),
        unary_where("pow -2", |x| x.pow(-2.0), |x| x.powi(-2), |&x| x != 0.0),
        unary_where("pow 1.5", |x| x.pow(1.5), |x| x.powf(1.5), |&x| x > 0.0),
        unary("pow 0", |x| x.pow(0.0), |_| 1.0).without_gradient(),
        unary("relu", Tensor::relu, |x| x.max(0.0)),
        unary("clamp", |x| x.clamp(-1.0, 2.0), |x| x.clamp(-1.0, 2.0)),
        unary("sigmoid", Tensor::sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
        unary("softplus", Tensor::softplus, |x| x.exp().ln_1p()),
        unary("is_finite", |x| (1.0 / x).is_finite(), |x| f64::from(x != 0.0)).without_gradient(),
        unary("full_like", |x| x.full_like(3.0), |_| 3.0).without_gradient(),
        unary("detach", |x| x * x.detach(), |x| x * x),
        unary("cast to f16", |x| x.cast(DType::F16), |x| x),
        unary("cast to bf16", |x| x.cast(DType::BF16), |x| x),
        unary("cast to f64", |x| x.cast(DType::F64) * 3.0, |x| x * 3.0),
        unary("cast to i32", |x| x.cast(DType::I32), f64::trunc).without_gradient(),
        unary("cast to u8", |x| x.cast(DType::U8), |x| x.trunc().max(0.0)).without_gradient(),
        unary("cast to i8", |x| (x * 64.0).cast(DType::I8), |x| code(x * 64.0, -128, 127))
            .without_gradient(),
        unary("cast to u4", |x| (x * 8.0).cast(DType::U4), |x| code(x * 8.0, 0, 15))
            .without_gradient(),
        unary("cast to i4", |x| (x * 4.0).cast(DType::I4), |x| code(x * 4.0, -8, 7))
            .without_gradient(),
        unary("cast to u2", |x| (x * 2.0).cast(DType::U2), |x| code(x * 2.0, 0, 3))
            .without_gradient(),
        unary("cast to i2", |x| (x * 2.0).cast(DType::I2), |x| code(x * 2.0, -2, 1))
            .without_gradient(),
        unary("cast to ternary", |x| (x * 2.0).cast(DType::Ternary), |x| code(x * 2.0, -1, 1))
            .without_gradient(),
        unary("cast to bool", |x| x.cast(DType::Bool), |x| f64::from(x != 0.0)).without_gradient(),
        unary("cast to bit", |x| x.cast(DType::Bit), f64::signum).without_gradient(),
        unary("with_surrogate", signs, f64::signum).on_large([normal([1031, 65], 1)]),
        unary("custom_vjp", lean_cube, |x| x.powi(3)),
        unary(
            "grad of a gradient",
            |x| grad(|[x]| x.tanh().sum(..), [x]).1[0].clone(),
            |x| 1.0 - x.tanh().powi(2),
        ),
        binary("add", |a, b| a + b, |a, b| a + b),
        binary("sub", |a, b| a - b, |a, b| a - b),
        binary("mul", |a, b| a * b, |a, b| a * b)
            .on_large([normal([9, 130, 67], 1), normal([67], 2)]),
        binary("div", |a, b| a / b, |a, b| a / b),
        binary("maximum", |a, b| a.maximum(b), f64::max),
        binary("minimum", |a, b| a.minimum(b), f64::min),
        binary(
            "select",
            |a, b| a.less(b).select(a * 2.0, b),
            |a, b| if a < b { a * 2.0 } else { b },
        ),
        binary("equal", |a, b| a.equal(b), |a, b| f64::from(a == b)).without_gradient(),
        binary("not_equal", |a, b| a.not_equal(b), |a, b| f64::from(a != b)).without_gradient(),
        binary("less", |a, b| a.less(b), |a, b| f64::from(a < b)).without_gradient(),
        binary("less_equal", |a, b| a.less_equal(b), |a, b| f64::from(a <= b)).without_gradient(),
        binary("greater", |a, b| a.greater(b), |a, b| f64::from(a > b)).without_gradient(),
        binary("greater_equal", |a, b| a.greater_equal(b), |a, b| f64::from(a >= b))
            .without_gradient(),
        Case::op("clamp between tensors", |[x, low, high]| x.clamp(low, high)).on([
            normal([5, 33], 1),
            between([33], -1.0, 0.0),
            between([5, 1], 0.0, 1.0),
        ]),
        Case::op("bitand", |[a, b]| a & b).gives(truth_table(), [0, 0, 0, 1]).without_gradient(),
        Case::op("bitor", |[a, b]| a | b).gives(truth_table(), [0, 1, 1, 1]).without_gradient(),
        Case::op("not", |[a]| !a).gives([bools([0, 1, 1, 0])], [1, 0, 0, 1]).without_gradient(),
        Case::op("add of integers", |[a, b]| a + b)
            .gives(integers(), [9, -5, 4, i32::MIN + 1])
            .without_gradient(),
        Case::op("div of integers", |[a, b]| a / b)
            .gives(integers(), [3.5, -3.5, -5.0, i32::MIN as f32])
            .without_gradient(),
        Case::op("floor_divide", |[a, b]| a.floor_divide(b))
            .gives(integers(), [3, -4, -5, i32::MIN])
            .without_gradient(),
        Case::model("random_uniform", |_| {
            |cx: &Cx, [x]: &[Tensor; 1]| x * cx.random_uniform(x.shape())
        })
        .without_export()
        .on([normal([3, 37], 1)])
        .on_large([normal([257, 301], 1)]),
        Case::model("random_normal", |_| {
            |cx: &Cx, [x]: &[Tensor; 1]| x * cx.random_normal(x.shape())
        })
        .without_export()
        .on([normal([3, 37], 1)]),
    ]
}

fn lean_cube(x: &Tensor) -> Tensor {
    custom_vjp([x], |[x]| (x.pow(3.0), [x.square()]), |dy, [square]| [dy * square * 3.0])
}

fn code(x: f64, low: i32, high: i32) -> f64 {
    (x as i32).clamp(low, high).into()
}
