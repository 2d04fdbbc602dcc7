//! Quantizers with variables, in layers that do not train them.

use std::slice::from_ref;

use bitgrad::layers::{QuantSeparableConv1d, Quantize};
use bitgrad::prelude::*;
use bitgrad::quantizers::{Lsq, RSign};
use bitgrad_tests::support::{assert_error, test_device, values};

fn predict(layer: &impl Layer, vars: &Vars, x: &Tensor, eager: bool) -> Result<Vec<f32>> {
    let mut step = Step::eval(|cx, [x]| [layer.forward(cx, x)]).eager(eager);
    Ok(values(&step.run(vars, from_ref(x))?[0]))
}

fn run_in_training(layer: &impl Layer, vars: &mut Vars, x: &Tensor) -> Result<Vec<f32>> {
    Ok(values(&Step::new(|cx, [x]| [layer.forward(cx, x)]).run(vars, from_ref(x))?[0]))
}

#[test]
fn activations_without_a_step_are_refused_wherever_none_can_be_learned() -> Result<()> {
    let (x, words) = (Tensor::full([1, 2], 100.0), ["`Lsq` has no step", "initial_step"]);
    for lsq in [Lsq::activations(8), Lsq::activations(4).per_channel()] {
        let mut vars = Vars::new(test_device(), 0);
        let mut dense = |name, trainable| {
            let builder = QuantDense::builder(vars.scope(name), 2, 3);
            builder.input_quantizer(lsq).trainable(trainable).build()
        };
        let (free, fixed) = (dense("free", true), dense("fixed", false));
        assert_error(predict(&free, &vars, &x, true), &words);
        assert_error(predict(&free, &vars, &x, false), &words);
        assert_error(export(&free, &vars, [2]), &words);
        assert_error(run_in_training(&Frozen::new(free.clone()), &mut vars, &x), &words);
        assert_error(run_in_training(&fixed, &mut vars, &x), &words);

        let trained = run_in_training(&free, &mut vars, &x)?;
        assert_eq!(predict(&free, &vars, &x, false)?, trained);
        export(&free, &vars, [2])?;
    }
    Ok(())
}

#[test]
fn a_channel_that_was_dead_in_training_has_the_largest_step() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let layer = Quantize::new(vars.scope("q"), 3, Lsq::activations(2).signed(true).per_channel());
    // With a greatest code of 1, a step is twice the mean magnitude.
    run_in_training(&layer, &mut vars, &Tensor::from([[50.0, 0.0, 5.0]]))?;
    assert_eq!(predict(&layer, &vars, &Tensor::full([1, 3], 90.0), false)?, [100.0, 100.0, 10.0]);
    Ok(())
}

#[test]
fn a_layer_that_is_not_trainable_changes_none_of_its_variables() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let layer = QuantSeparableConv1d::builder(vars.scope("fixed"), 2, 3, 2)
        .input_quantizer(RSign::default())
        .depthwise_quantizer(Lsq::weights(4))
        .pointwise_quantizer(Lsq::weights(4).per_channel())
        .trainable(false)
        .build();
    assert_eq!(vars.params(""), []);
    let all = |vars: &Vars| vars.iter().map(|(_, value)| value.to_vec()).collect::<Vec<Vec<f64>>>();
    let (before, x) = (all(&vars), Tensor::random_normal([2, 5, 2], 1));
    assert_eq!(run_in_training(&layer, &mut vars, &x)?, predict(&layer, &vars, &x, false)?);
    assert_eq!(all(&vars), before);
    Ok(())
}

/// As 0.1.0 wrote them, when a fixed layer's threshold was a parameter.
#[test]
fn a_checkpoint_whose_optimizer_trained_a_fixed_threshold_resumes() -> Result<()> {
    let session = |trainable| {
        let mut vars = Vars::new(test_device(), 0);
        let first = QuantDense::builder(vars.scope("a"), 4, 4).input_quantizer(RSign::default());
        let net = Sequential::new().then(first.trainable(trainable).build());
        let net = net.then(Dense::new(vars.scope("b"), 4, 2));
        let params = [vars.params("a/input_quantizer"), vars.params("b")].concat();
        let optimizer = Adam::new(&mut vars, &params, 0.1).accumulate(&mut vars, 2);
        let step = Step::new(move |cx, [x]| {
            optimizer.update(cx, &cx.gradients(&net.forward(cx, x).square().mean(..), &params));
            []
        });
        (vars, step)
    };
    let get = |vars: &Vars, path| vars.get(&vars.find(path).unwrap()).unwrap().to_vec::<f32>();
    let batch = [Tensor::random_normal([8, 4], 1)];
    let ((mut old, mut old_step), (mut new, mut new_step)) = (session(true), session(false));
    for _ in 0..3 {
        old_step.run(&mut old, &batch)?;
    }
    Checkpoint::new(&old)?.restore(&mut new)?;
    let threshold = get(&old, "a/input_quantizer/threshold");

    // This step ends an accumulation, and Adam's update depends on its count.
    old_step.run(&mut old, &batch)?;
    new_step.run(&mut new, &batch)?;
    assert_eq!(get(&new, "b/kernel"), get(&old, "b/kernel"));
    assert_eq!(get(&new, "a/input_quantizer/threshold"), threshold);
    assert_ne!(get(&old, "a/input_quantizer/threshold"), threshold);
    Ok(())
}
