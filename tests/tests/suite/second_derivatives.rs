//! Gradients of gradients, and derivatives along a direction.

use bitgrad::layers::LayerNorm;
use bitgrad::prelude::*;
use bitgrad::quantizers::{
    AbsMax, AbsMean, ApproxSign, DoReFa, Lsq, MagnitudeAwareSign, Quantizer, SteTern, SwishSign,
};
use bitgrad::{Gradients, custom_vjp, hvp, jvp, try_ops};
use bitgrad_autograd::internal::{self, Execution};
use bitgrad_tests::parity::{functions, normal};
use bitgrad_tests::support::{assert_close, assert_error, both_modes, slope, values};

fn critic(
    mut scope: Scope,
    input: impl Quantizer + 'static,
    kernel: impl Quantizer + 'static,
) -> Sequential {
    Sequential::new()
        .then(Conv2d::new(scope.scope("stem"), 2, 3, 2))
        .then(BatchNorm::new(scope.scope("first"), 3))
        .then(
            QuantConv2d::builder(scope.scope("binary"), 3, 4, 2)
                .input_quantizer(input)
                .kernel_quantizer(kernel)
                .build(),
        )
        .then(MaxPool2d::new(2))
        .then(BatchNorm::new(scope.scope("second"), 4))
        .then(Flatten::new())
        .then(LayerNorm::new(scope.scope("norm"), 4))
        .then(Activation::Tanh)
        .then(Dense::builder(scope.scope("head"), 4, 1).use_bias(false).build())
}

/// WGAN-GP's: the slope at each sample should have length 1.
fn penalty(cx: &Cx, net: &impl Layer, x: &Tensor) -> Tensor {
    (slope(|x| net.forward(cx, x), x).cast(DType::F32).flatten(1).norm(1) - 1.0).square().mean(..)
}

fn listed(gradients: &Gradients) -> Vec<Tensor> {
    gradients.iter().map(|(_, gradient)| gradient.clone()).collect()
}

#[test]
fn penalties_on_gradients_agree_with_finite_differences() -> Result<()> {
    let critics: [fn(Scope) -> Sequential; 7] = [
        |scope| critic(scope, SteSign::default(), SteSign::default()),
        |scope| critic(scope, ApproxSign, MagnitudeAwareSign::default()),
        |scope| critic(scope, SwishSign::new(2.0), SwishSign::new(2.0)),
        |scope| critic(scope, SteTern::default(), ApproxSign),
        |scope| critic(scope, DoReFa::activations(2), DoReFa::weights(2)),
        |scope| critic(scope, Lsq::activations(4), Lsq::weights(4)),
        |scope| critic(scope, AbsMax, AbsMean),
    ];
    for build in critics {
        let mut vars = Vars::new(Device::cpu(), 1);
        let (net, batch) = (build(vars.scope("net")), [normal([4, 4, 4, 2], 2)]);
        let params = vars.params("net");
        let of_inputs =
            Step::new_variadic(|cx, x| listed(&cx.gradients(&penalty(cx, &net, &x[0]), &params)));
        let of_params = Step::new_variadic(|cx, x| {
            let gradients = cx.gradients(&net.forward(cx, &x[0]).square().mean(..), &params);
            listed(&cx.gradients(&gradients.global_norm(), &params))
        });
        for step in [of_inputs, of_params] {
            step.check_gradients(&vars, &batch)?;
            step.check_graph_matches_eager(&vars, &batch)?;
        }
    }
    Ok(())
}

#[test]
fn a_gradient_penalty_trains_a_binary_network() -> Result<()> {
    for precision in [Precision::F32, Precision::F16] {
        let mut vars = Vars::new(Device::cpu(), 1);
        let (net, batch) =
            (critic(vars.scope("net"), ApproxSign, SteSign::default()), [normal([16, 4, 4, 2], 2)]);
        let params = vars.params("net");
        let adam = Adam::new(&mut vars, &params, 1e-2);
        let step = Step::new(|cx, [x]| {
            let loss = penalty(cx, &net, x);
            adam.update(cx, &cx.gradients(&loss, &params));
            [loss]
        });
        let mut step = step.precision(precision);
        let mut run = || Ok::<_, bitgrad::Error>(step.run(&mut vars, &batch)?[0].item::<f32>());
        let losses = (0..200).map(|_| run()).collect::<Result<Vec<_>>>()?;
        assert!(losses[199] < losses[0] / 4.0, "{losses:?}");
    }
    Ok(())
}

#[test]
fn a_steps_gradients_have_gradients_unless_they_are_detached() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 0);
    let params = [vars.scope("net").var("w", []).initializer(Initializer::Constant(2.0)).param()];
    // With g = 3 w² x, the slope of w g is 9 w² x. With g held still it is g.
    type Use = fn(&Cx, Tensor, &Tensor) -> Tensor;
    let uses: [(Use, f32); 3] = [
        (|_, w, g| w * g, 180.0),
        (|_, w, g| w * g.detach(), 60.0),
        (
            |cx, w, g| {
                cx.add_penalty(&(&w * g));
                w
            },
            181.0,
        ),
    ];
    for (second_loss, expected) in uses {
        let step = Step::new_variadic(|cx, x| {
            let w = cx.read(&params[0]);
            let first = listed(&cx.gradients(&(w.pow(3.0) * &x[0]), &params));
            listed(&cx.gradients(&second_loss(cx, w, &first[0]), &params))
        });
        for mut step in both_modes(&step.loss_scale(LossScale::fixed(8.0))) {
            assert_eq!(values(&step.run(&mut vars, &[5.0.into()])?[0]), [expected]);
        }
    }
    Ok(())
}

#[test]
fn a_plain_step_does_not_tape_its_backward_pass() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 1);
    let (net, batch) =
        (critic(vars.scope("net"), ApproxSign, SteSign::default()), [normal([4, 4, 4, 2], 2)]);
    let params = vars.params("net");
    let saved = |passes: usize| {
        let step = Step::new(|cx, [x]| {
            let loss = net.forward(cx, x).sum(..);
            (0..passes).for_each(|_| drop(cx.gradients(&loss, &params).global_norm()));
            []
        });
        internal::pass(&step, &vars, &batch, Execution::Eager).map(|pass| pass.saved_bytes)
    };
    assert_eq!(saved(0)?, saved(2)?);
    Ok(())
}

#[test]
fn a_custom_rule_is_differentiated_through_what_it_kept() {
    // It claims the slope 5 x², whose own slopes are 10 x and 10.
    let cube = |x: &Tensor| {
        custom_vjp([x], |[x]| (x.pow(3.0), [x.square()]), |dy, [square]| [dy * square * 5.0])
    };
    let second = |x: &Tensor| slope(|x| slope(cube, x), x);
    let x = Tensor::from([1.0, 3.0]);
    assert_eq!([second(&x), slope(second, &x)].map(|y| values(&y)), [[10., 30.], [10., 10.]]);

    let leaky = |outer: &Tensor| {
        slope(|x| custom_vjp([x], |[x]| (x * outer, []), |dy, []| [dy.clone()]), outer)
    };
    assert_error(try_ops(|| slope(leaky, &x)), &["not among the inputs"]);
}

#[test]
fn new_functions_have_second_derivatives() -> Result<()> {
    for function in functions().iter().filter(|it| !it.records()[0].gradients.is_empty()) {
        let inputs = &function.records()[0].inputs;
        let slopes = |[x, last]: &[Tensor; 2]| {
            let mut all = inputs.clone();
            all[inputs.len() - 1] = last.clone();
            slope(|x| (function.apply)(&[std::slice::from_ref(x), &all[1..]].concat()).square(), x)
        };
        bitgrad::parity::check_gradients(slopes, [&inputs[0], &inputs[inputs.len() - 1]])
            .map_err(|error| error.context(function.name()))?;
    }
    // The slope of 3 x² at 0, and that of y x^(y - 1) in y at y = 0, which is 1 / x.
    let power = |x: &Tensor, y: &Tensor| slope(|x| x.pow(y), x);
    assert_eq!(values(&slope(|x| power(x, &3.0.into()), &0.0.into())), [0.0]);
    assert_eq!(values(&slope(|y| power(&4.0.into(), y), &0.0.into())), [0.25]);
    Ok(())
}

#[test]
fn products_with_the_jacobian_and_the_hessian_are_those_worked_out_by_hand() -> Result<()> {
    let products = |[a, b, u, v]: &[Tensor; 4]| {
        // a b² moves by b² u + 2 a b v. Its sum has the gradient (b², 2 a b).
        let (y, change) = jvp(|[a, b]| a * b.square(), [a, b], [u, v]);
        let (sum, [of_a, of_b]) = hvp(|[a, b]| (a * b.square()).sum(..), [a, b], [u, v]);
        // The slope of the change in b is 2 b u + 2 a v.
        let nested = slope(|b| jvp(|[a, b]| a * b.square(), [a, b], [u, v]).1, b);
        let constant = jvp(|_| Tensor::ones([3]), [a], [u]).1;
        [y, change, sum, of_a, of_b, nested, constant]
    };
    let batch = [[1.0, 2.0], [3.0, -1.0], [0.5, 1.0], [2.0, 4.0]].map(Tensor::from);
    let expected: [&[f32]; 7] =
        [&[9., 2.], &[16.5, -15.], &[11.], &[12., -8.], &[7., 14.], &[7., 14.], &[0.; 3]];
    assert_eq!(products(&batch).map(|x| values(&x)), expected);
    for mut step in both_modes(&Step::eval(|_, batch| products(batch))) {
        let outcome = step.run(&Vars::new(Device::cpu(), 0), &batch)?;
        assert_eq!(outcome.outputs().iter().map(values).collect::<Vec<_>>(), expected);
    }
    let [a, ..] = &batch;
    assert_error(
        try_ops(|| jvp(|[x]| x.clone(), [a], [&1.0.into()])),
        &["tangent f32[] does not fit"],
    );
    assert_error(try_ops(|| jvp(|[x]| x.argmax(0), [a], [a])), &["i32[] has no gradient"]);
    assert_error(try_ops(|| hvp(|[x]| x.clone(), [a], [a])), &["mean or sum"]);
    Ok(())
}

#[test]
fn a_jacobian_product_through_layers_is_the_difference_quotient() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 1);
    let net = Sequential::new()
        .then(Conv2d::new(vars.scope("conv"), 2, 3, 2))
        .then(BatchNorm::new(vars.scope("norm"), 3))
        .then(AveragePool2d::new(2))
        .then(Activation::Softmax);
    let mut step = Step::new(|cx, [x, v]| {
        let at = |step: f32| net.forward(cx, &(x + v * step));
        [jvp(|[x]| net.forward(cx, x), [x], [v]).1, (at(0.01) - at(-0.01)) / 0.02]
    });
    let outcome = step.run(&mut vars, &[normal([2, 5, 5, 2], 0), normal([2, 5, 5, 2], 1)])?;
    assert_close(&outcome[0], &values(&outcome[1]), 1e-4);
    Ok(())
}
