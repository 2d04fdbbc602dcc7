//! Moving averages of weights, and BatchNorm's statistics measured anew.

use bitgrad::prelude::*;
use bitgrad::{recompute_batch_norm, recompute_network_batch_norm};
use bitgrad_tests::support::{assert_close, assert_error, state, test_device, values};

/// Each step adds its input to the weight, which starts at 100. Returns its average after each.
fn averages<O: Optimizer>(
    inputs: &[f32],
    wrap: impl FnOnce(Sgd, &mut Vars) -> bitgrad::optimizers::Averaged<O>,
) -> Result<Tensor> {
    let mut vars = Vars::new(test_device(), 0);
    let w = vars.scope("net").var("w", []).initializer(Initializer::Constant(100.0)).param();
    let optimizer = wrap(Sgd::new(&mut vars, std::slice::from_ref(&w), 1.0), &mut vars);
    let step = Step::new(|cx, [x]| {
        optimizer.update(cx, &cx.gradients(&-(cx.read(&w) * x), optimizer.params()));
        []
    });
    let mut step = step.loss_scale(LossScale::fixed(2.0));
    let mut all = vec![optimizer.averages(&vars)?.get(&w)?.clone()];
    for &x in inputs {
        step.run(&mut vars, &[x.into()])?;
        all.push(optimizer.averages(&vars)?.get(&w)?.clone());
    }
    Ok(Tensor::stack(&all, 0))
}

#[test]
fn an_average_weighs_each_update_by_a_power_of_the_decay() -> Result<()> {
    let third = (0.81 * 101.0 + 0.9 * 103.0 + 107.0) / 2.71;
    let expected = [100.0, 101.0, (0.9 * 101.0 + 103.0) / 1.9, third];
    assert_close(
        &averages(&[1.0, 2.0, 4.0], |sgd, vars| sgd.averaged(vars, 0.9))?,
        &expected,
        2e-5,
    );

    let skipping = averages(&[1.0, f32::MAX, 2.0, 4.0], |sgd, vars| sgd.averaged(vars, 0.9))?;
    assert_close(&skipping, &[100.0, 101.0, 101.0, expected[2], third], 2e-5);

    let late = |step: u64| if step < 2 { 0.0 } else { 0.75 };
    let scheduled = averages(&[1.0, 2.0, 4.0], |sgd, vars| sgd.averaged(vars, late))?;
    assert_close(&scheduled, &[100.0, 101.0, 103.0, 104.0], 0.0);
    assert_error(averages(&[1.0], |sgd, vars| sgd.averaged(vars, 1.0)), &["decay"]);
    Ok(())
}

fn get(vars: &Vars, path: &str) -> Tensor {
    vars.get(&vars.find(path).unwrap()).unwrap().clone()
}

#[test]
fn statistics_are_those_of_all_the_data_without_dropout() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let net = Sequential::new().then(Dropout::new(0.5)).then(BatchNorm::new(vars.scope("norm"), 2));
    // In order, so that most of the variance lies between the batches.
    let rising = Tensor::arange(10).cast(DType::F32).unsqueeze(1);
    let x = Tensor::concat(&[&rising, &(&rising * -2.0 + 1e4)], 1);
    for size in [1, 3, 10] {
        let mut vars = vars.clone();
        recompute_batch_norm(&net, &mut vars, &Data::from_tensors([x.clone()])?.batches(size))?;
        assert_close(&get(&vars, "norm/moving_mean"), &[4.5, 9991.0], 1e-6);
        assert_close(&get(&vars, "norm/moving_variance"), &[8.25, 33.0], 1e-5);
    }
    Ok(())
}

#[test]
fn after_one_batch_eval_mode_gives_what_training_does() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let net = Sequential::new()
        .then(Frozen::new(BatchNorm::new(vars.scope("frozen"), 3)))
        .then(BatchNorm::new(vars.scope("fixed"), 3).in_inference())
        .then(BatchNorm::new(vars.scope("first"), 3))
        .then(QuantConv2d::new(vars.scope("conv"), 3, 4, 2))
        .then(BatchNorm::new(vars.scope("second"), 4));
    let (x, before) = (Tensor::random_normal([6, 4, 4, 3], 0) * 3.0 + 2.0, vars.clone());
    let mut train = Step::new(|cx, [x]| [net.forward(cx, x)]);
    let trained = train.run(&mut vars.clone(), std::slice::from_ref(&x))?;

    let network = Network::from_layer(&net, TensorSpec::batch_of(DType::F32, [4, 4, 3]));
    let batches = Data::from_tensors([x.clone(), Tensor::arange(6)])?.batches(6);
    recompute_network_batch_norm(&network, &mut vars, &batches)?;
    assert_close(&predict(&net, &vars, &x)?, &values(&trained[0]), 1e-6);
    let changed = std::iter::zip(state(&vars), state(&before)).filter(|(now, then)| now != then);
    let expected = ["first", "second"]
        .map(|norm| [0, 1].map(|which| format!("{norm}/moving_{}", ["mean", "variance"][which])));
    assert_eq!(changed.map(|((path, _), _)| path).collect::<Vec<_>>(), expected.concat());
    Ok(())
}

#[test]
fn a_failure_leaves_the_statistics_as_they_were() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let (norm, before) = (BatchNorm::new(vars.scope("norm"), 1), state(&vars));
    let data = Data::from_tensors([Tensor::from([[1.0], [2.0], [1e30], [-1e30]])])?;
    assert_error(
        recompute_batch_norm(&norm, &mut vars, &data.batches(2)),
        &["norm/moving_variance"],
    );
    assert_error(
        recompute_batch_norm(&norm, &mut vars, &data.take(0).batches(2)),
        &["not one batch"],
    );
    assert_eq!(state(&vars), before);
    Ok(())
}
