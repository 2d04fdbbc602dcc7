//! `grad` and `custom_vjp`, against derivatives worked out by hand.

use bitgrad::prelude::*;
use bitgrad::{custom_vjp, grad};
use bitgrad_tests::support::{
    assert_close, assert_error, assert_panics, both_modes, slope, values,
};

fn doubled_backwards(x: &Tensor) -> Tensor {
    custom_vjp([x], |[x]| (x.square(), [x.clone()]), |dy, [x]| [dy * x * 4.0])
}

#[test]
fn shared_inputs_add_up_and_unused_ones_get_zeros() {
    let (a, b) = (Tensor::from([1.0, 2.0]), Tensor::from(3.0));
    let (y, [da, db, unused]) = grad(|[a, b, _]| (a * b + a * a).sum(..), [&a, &b, &a]);
    assert_eq!(
        [y, da, db, unused].map(|x| values(&x)),
        [vec![14.], vec![5., 7.], vec![3.], vec![0.; 2]]
    );
    let (_, [of_constant]) = grad(|_| Tensor::from(1.0), [&a]);
    assert_eq!(values(&of_constant), [0.0; 2]);
}

#[test]
fn a_gradient_has_the_type_of_its_input() {
    for dtype in [DType::F16, DType::BF16, DType::F64] {
        let dx = slope(|x| x * Tensor::from([2.0, 3.0]), &Tensor::from(1.0).cast(dtype));
        assert_eq!((dx.dtype(), values(&dx)), (dtype, vec![5.0]));
    }
}

#[test]
fn kinks_and_ties_follow_the_documented_conventions() {
    let x = Tensor::from([-1.0, 0.0, 1.0, 1.0]);
    assert_eq!(values(&slope(Tensor::abs, &x)), [-1., 0., 1., 1.]);
    assert_eq!(values(&slope(Tensor::relu, &x)), [0., 0., 1., 1.]);
    assert_eq!(values(&slope(|x| x.maximum(0.0), &x)), [0., 1., 1., 1.]);
    assert_eq!(values(&slope(|x| x.minimum(0.0), &x)), [1., 1., 0., 0.]);
    assert_eq!(values(&slope(|x| x.clamp(0.0, 1.0), &x)), [0., 1., 1., 1.]);
    assert_eq!(values(&slope(|x| x.max(..), &x)), [0., 0., 0.5, 0.5]);
    assert_eq!(values(&slope(Tensor::sigmoid, &0.0.into())), [0.25]);
    assert_eq!(values(&slope(Tensor::softplus, &0.0.into())), [0.5]);
}

#[test]
fn saturated_functions_keep_finite_gradients() {
    let x = Tensor::from([-200.0, 200.0]);
    assert_eq!(values(&slope(Tensor::sigmoid, &x)), [0., 0.]);
    assert_eq!(values(&slope(Tensor::softplus, &x)), [0., 1.]);
    assert_eq!(values(&slope(|x| x.logsumexp(0), &x)), [0., 1.]);
}

#[test]
fn a_fractional_power_above_one_has_slope_zero_at_zero() {
    assert_close(&slope(|x| x.pow(1.5), &Tensor::from([0.0, 4.0])), &[0.0, 3.0], 1e-6);
}

#[test]
fn nested_calls_give_higher_derivatives() {
    let first = |x: &Tensor| slope(|x| x.pow(4.0), x);
    let second = |x: &Tensor| slope(first, x);
    let x = Tensor::from([2.0, -1.0]);
    assert_eq!(
        [first(&x), second(&x), slope(second, &x)].map(|y| values(&y)),
        [[32., -4.], [48., 12.], [48., -24.]]
    );
}

#[test]
fn an_inner_call_does_not_confuse_its_input_with_the_outer_one() {
    // d/dx (x * d/dy (x + y)) = 1, and d/dx (d/dy (x * y²) at y = x) = 4x.
    assert_eq!(values(&slope(|x| x * slope(|y| x + y, x), &3.0.into())), [1.0]);
    assert_eq!(values(&slope(|x| slope(|y| x * y.square(), x), &3.0.into())), [12.0]);
}

#[test]
fn an_inner_call_on_a_constant_can_use_an_outer_tensor() {
    // d/dx (d/dy (x² y²) at y = 5) = 20 x.
    let inner = |x: &Tensor| slope(|y| (x * y).square(), &5.0.into());
    assert_eq!(values(&slope(inner, &3.0.into())), [60.0]);
    for mut step in both_modes(&Step::eval(|_, [x]| [inner(x), slope(inner, x)])) {
        let outcome = step.run(&Vars::new(Device::cpu(), 0), &[3.0.into()]).unwrap();
        assert_eq!([values(&outcome[0]), values(&outcome[1])], [[90.0], [60.0]]);
    }
}

#[test]
fn a_gradient_penalty_trains_inside_a_step() {
    let mut vars = Vars::new(Device::cpu(), 0);
    let w = vars.scope("net").var("w", []).initializer(Initializer::Constant(3.0)).param();
    // The slope of w x² is 2 w x; the slope of its square in w is 8 w x².
    let step = Step::new(|cx, [x]| {
        let penalty = slope(|x| cx.read(&w) * x.square(), x).square();
        [cx.gradients(&penalty, std::slice::from_ref(&w)).get(&w).unwrap().clone()]
    });
    for mut step in both_modes(&step) {
        assert_eq!(values(&step.run(&mut vars, &[2.0.into()]).unwrap()[0]), [96.0]);
    }
}

#[test]
fn results_of_grad_have_no_history_afterwards() {
    let x = Tensor::from(3.0);
    let (y, [dx]) = grad(|[x]| x.square(), [&x]);
    assert_eq!(values(&slope(|x| x * &y + &dx, &x)), [9.0]);
}

#[test]
fn a_custom_rule_replaces_the_derivative() {
    let x = Tensor::from([1.0, 3.0]);
    assert_eq!(values(&doubled_backwards(&x)), [1.0, 9.0]);
    assert_eq!(values(&slope(|x| doubled_backwards(x) + x, &x)), [5.0, 13.0]);
    let swapped = |[a, b]: &[Tensor; 2]| {
        custom_vjp([a, b], |[a, b]| (a * b, [a.clone(), b.clone()]), |dy, [a, b]| [dy * a, dy * b])
    };
    let (_, gradients) = grad(swapped, [&2.0.into(), &5.0.into()]);
    assert_eq!(gradients.map(|x| x.item::<f32>()), [2.0, 5.0]);
}

#[test]
fn a_custom_rule_that_would_lose_a_gradient_is_refused() {
    let x = Tensor::from([1.0, 3.0]);
    let leaky = |x: &Tensor| custom_vjp([x], |[own]| (own * x, []), |dy, []| [dy.clone()]);
    assert_panics("not among the inputs", || slope(leaky, &x));
    let misshapen = |x: &Tensor| custom_vjp([x], |[x]| (x * 2.0, []), |dy, []| [dy.sum(..)]);
    assert_panics("does not fit", || slope(misshapen, &x));
    for mut step in both_modes(&Step::eval(|_, [x]| [slope(misshapen, x)])) {
        assert_error(
            step.run(&Vars::new(Device::cpu(), 0), std::slice::from_ref(&x)),
            &["does not fit"],
        );
    }
}

#[test]
fn grad_needs_floats_and_a_single_value() {
    assert_panics("i32[] has no gradient", || grad(|[x]| x.cast(DType::F32), [&1.into()]));
    assert_panics("take its mean or sum", || grad(|[x]| x * 2.0, [&Tensor::ones([2])]));
    assert_panics("has no gradient", || grad(|[x]| x.argmax(0), [&Tensor::ones([2])]));
    for mut step in both_modes(&Step::eval(|_, [x]| [grad(|[x]| x * 2.0, [x]).0])) {
        let result = step.run(&Vars::new(Device::cpu(), 0), &[Tensor::ones([2])]);
        assert_error(result, &["mean or sum", file!()]);
    }
}
