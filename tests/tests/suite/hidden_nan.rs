//! A bit cannot hold NaN. Wherever Larq would give NaN, we must give an error or NaN, and a
//! model that masks its NaNs must give what it gives on the cleaned input.

use bitgrad::prelude::*;
use bitgrad::quantizers::{DoReFa, Quantizer, SteHeaviside, SteTern};
use bitgrad::runtime::DeviceRunner;
use bitgrad::{ErrorKind, Network, TensorSpec, export_network};
use bitgrad_tests::support::{both_modes, state, test_device, values};

const ROWS: usize = 6;
const COLUMNS: usize = 8;

/// Fixed features, with `odd` at each `(row, column)`.
fn features(odd: f32, places: &[(usize, usize)]) -> Tensor {
    let mut x = values(&Tensor::random_normal([ROWS, COLUMNS], 3));
    places.iter().for_each(|(row, column)| x[row * COLUMNS + column] = odd);
    Tensor::new(&x, [ROWS, COLUMNS]).unwrap()
}

/// With no float path from its input to its output.
fn binary_net(vars: &mut Vars) -> impl Layer + use<> {
    Sequential::new()
        .then(Dense::new(vars.scope("net/stem"), COLUMNS, 32))
        .then(BatchNorm::new(vars.scope("net/norm"), 32))
        .then(QuantDense::new(vars.scope("net/binary"), 32, 32))
        .then(QuantDense::new(vars.scope("net/head"), 32, 3))
}

/// What `model` gives for `x` in an eager step, a compiled one, and each kind of runner.
fn everywhere(
    vars: &Vars,
    model: impl Fn(&Cx, &Tensor) -> Tensor + Send + Sync,
    x: &Tensor,
) -> Vec<Result<Vec<f32>>> {
    let spec = TensorSpec::batch_of(DType::F32, [COLUMNS]).named("features");
    let network = Network::new([spec.clone()], ["out"], |cx, [x]| [model(cx, x)]);
    let step = Step::eval(|cx, [x]| [model(cx, x)]).signature([spec]);
    let batch = [x.clone()];
    let mut results: Vec<_> =
        both_modes(&step).map(|mut step| Ok(values(&step.run(vars, &batch)?[0]))).into();
    let packed = export_network(&network, vars).unwrap().to_model().unwrap();
    for mut runner in [packed.runner(ROWS).unwrap(), packed.compact_runner(ROWS).unwrap()] {
        results.push(runner.run(&values(x)).map(<[f32]>::to_vec));
    }
    results.push(DeviceRunner::new(&packed, vars.device()).run(&batch).map(|out| values(&out[0])));
    results
}

#[track_caller]
fn assert_refused(results: Vec<Result<Vec<f32>>>, sample: usize) {
    assert_blamed(results, "features", sample);
}

#[track_caller]
fn assert_blamed(results: Vec<Result<Vec<f32>>>, culprit: &str, sample: usize) {
    for result in results {
        let error = result.unwrap_err();
        assert_eq!((error.kind(), error.sample()), (ErrorKind::NonFinite, Some(sample)), "{error}");
        let text = error.to_string();
        assert!(text.contains(culprit) && text.contains(&format!("sample {sample}")), "{text}");
    }
}

#[track_caller]
fn assert_same(results: Vec<Result<Vec<f32>>>, wanted: Vec<Result<Vec<f32>>>) {
    for (result, wanted) in results.into_iter().zip(wanted) {
        assert_eq!(result.unwrap(), wanted.unwrap());
    }
}

#[test]
fn a_nan_that_reaches_a_sign_names_its_input_and_sample() {
    let mut vars = Vars::new(test_device(), 0);
    let net = binary_net(&mut vars);
    let forward = |cx: &Cx, x: &Tensor| net.forward(cx, x);
    assert_refused(everywhere(&vars, forward, &features(f32::NAN, &[(4, 1), (5, 0)])), 4);
    // Infinities of both signs meet in the stem's sums.
    let row: Vec<_> = (0..COLUMNS).map(|column| (2, column)).collect();
    assert_refused(everywhere(&vars, forward, &features(f32::INFINITY, &row)), 2);
    let class = |cx: &Cx, x: &Tensor| net.forward(cx, x).argmax(1).cast(DType::F32);
    assert_refused(everywhere(&vars, class, &features(f32::NAN, &[(3, 7)])), 3);
}

#[test]
fn a_nan_that_the_model_makes_names_its_op_and_sample() {
    let mut vars = Vars::new(test_device(), 0);
    let net = binary_net(&mut vars);
    let row = |row: usize| (0..COLUMNS).map(|column| (row, column)).collect::<Vec<_>>();
    let positive = |odd, at| {
        let x = features(odd, &row(at));
        x.equal(odd).select(&x, x.abs() + 0.5)
    };
    let run = |prepare: fn(&Tensor) -> Tensor, x: &Tensor| {
        everywhere(&vars, |cx, x| net.forward(cx, &prepare(x)), x)
    };
    let shares = |x: &Tensor| x / x.sum(1).unsqueeze(1);
    assert_blamed(run(shares, &positive(0.0, 3)), "`div`", 3);
    assert_blamed(run(Tensor::log, &positive(-1.0, 1)), "`log`", 1);
    assert_blamed(run(Tensor::sqrt, &positive(-1.0, 5)), "`sqrt`", 5);
    // These make infinities, which meet with both signs in the stem's sums.
    assert_blamed(run(Tensor::log, &positive(0.0, 2)), "`log`", 2);
    assert_blamed(run(Tensor::exp, &positive(100.0, 4)), "`exp`", 4);
    assert_blamed(run(|x| x * 1e3, &positive(f32::MIN, 0)), "`mul`", 0);

    let masked_log = |x: &Tensor| x.greater(0.0).select(x.log(), 0.0);
    assert_same(run(masked_log, &positive(-1.0, 1)), run(Tensor::log, &positive(1.0, 1)));
}

#[test]
fn an_input_beyond_half_precision_is_not_hidden() {
    let mut vars = Vars::new(test_device(), 0);
    let net = binary_net(&mut vars);
    let row: Vec<_> = (0..COLUMNS).map(|column| (2, column)).collect();
    let step = Step::eval(|cx, [x]| [net.forward(cx, x)]).precision(Precision::F16);
    for mut step in both_modes(&step) {
        assert_eq!(step.run(&vars, &[features(1e5, &row)]).unwrap_err().sample(), Some(2));
    }
}

#[test]
fn an_infinity_from_a_mask_or_an_overflow_is_followed() {
    let mut vars = Vars::new(test_device(), 0);
    let net = binary_net(&mut vars);
    let signs = QuantDense::new(vars.scope("signs"), COLUMNS, 4);
    let row = |odd| features(odd, &(0..COLUMNS).map(|column| (2, column)).collect::<Vec<_>>());
    let run = |prepare: fn(&Tensor) -> Tensor, odd| {
        everywhere(&vars, |cx, x| net.forward(cx, &prepare(x)), &row(odd))
    };
    assert_blamed(run(|x| x.equal(9.0).select(f32::NEG_INFINITY, x), 9.0), "a constant", 2);
    assert_blamed(run(|x| x.square().square(), 1e10), "`mul`", 2);
    assert_blamed(run(|x| 1.0 / x, 1e-40), "`div`", 2);

    let masked = |fill: f32| {
        let model = |cx: &Cx, x: &Tensor| signs.forward(cx, &(x.equal(0.0).select(fill, x) * x));
        everywhere(&vars, model, &row(0.0))
    };
    assert_blamed(masked(f32::NEG_INFINITY), "a constant", 2);
    let filled = |fill: f32| {
        everywhere(&vars, |cx, x| signs.forward(cx, &x.equal(0.0).select(fill, x)), &row(0.0))
    };
    assert_same(filled(f32::NEG_INFINITY), filled(-1.0));
}

#[test]
fn an_overflow_within_a_model_in_half_precision_is_not_hidden() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let sums = Dense::builder(vars.scope("sums"), COLUMNS, COLUMNS);
    let sums = sums.kernel_initializer(Initializer::Ones).build();
    let net = Sequential::new().then(sums).then(binary_net(&mut vars));
    // `f16` holds each of these, but not their sum.
    let batch = [features(2e4, &(0..COLUMNS).map(|column| (2, column)).collect::<Vec<_>>())];
    for mut step in
        both_modes(&Step::eval(|cx, [x]| [net.forward(cx, x)]).precision(Precision::F16))
    {
        assert_eq!(step.run(&vars, &batch).unwrap_err().sample(), Some(2));
    }
    let model = export(&net, &vars, [COLUMNS])?.to_model()?;
    let mut runner = DeviceRunner::new(&model, vars.device()).precision(Precision::F16);
    assert_eq!(runner.run(&batch).unwrap_err().sample(), Some(2));
    Ok(())
}

#[test]
fn a_weights_nan_is_named_until_it_is_replaced() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let net = binary_net(&mut vars);
    let kernel = vars.find("net/binary/kernel").unwrap();
    let (clean, x) = (vars.get(&kernel)?.clone(), [features(0.0, &[])]);
    let dirty = clean.greater(0.0).select(f32::NAN, &clean);
    for mut step in both_modes(&Step::eval(|cx, [x]| [net.forward(cx, x)])) {
        step.run(&vars, &x)?;
        vars.set(&kernel, &dirty)?;
        let error = step.run(&vars, &x).unwrap_err();
        assert!(error.to_string().contains("`net/binary/kernel` holds"), "{error}");
        assert_eq!(export(&net, &vars, [COLUMNS]).unwrap_err().kind(), ErrorKind::NonFinite);
        vars.set(&kernel, &clean)?;
        step.run(&vars, &x)?;
    }
    Ok(())
}

#[test]
fn infinite_weights_that_cancel_are_named() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let net = binary_net(&mut vars);
    let kernel = vars.find("net/stem/kernel").unwrap();
    vars.set(&kernel, &vars.get(&kernel)?.full_like(f32::INFINITY))?;
    for mut step in both_modes(&Step::eval(|cx, [x]| [net.forward(cx, x)])) {
        let error = step.run(&vars, &[features(0.0, &[])]).unwrap_err();
        assert!(error.to_string().contains("`net/stem/kernel` holds"), "{error}");
    }
    Ok(())
}

#[test]
fn overflows_that_cancel_right_in_front_of_a_sign_are_named() {
    let mut vars = Vars::new(test_device(), 0);
    let net = QuantDense::new(vars.scope("net"), COLUMNS, 4);
    let model =
        |cx: &Cx, x: &Tensor| net.forward(cx, &(x.square().square() - (x + 1.0).square().square()));
    assert_blamed(everywhere(&vars, model, &features(1e10, &[(3, 2)])), "`mul`", 3);
}

#[test]
fn an_infinity_has_a_sign() {
    let mut vars = Vars::new(test_device(), 0);
    let net = QuantDense::new(vars.scope("net"), COLUMNS, 4);
    let run = |odd| everywhere(&vars, |cx, x| net.forward(cx, x), &features(odd, &[(1, 1)]));
    assert_same(run(f32::NEG_INFINITY), run(-1.0));
}

#[test]
fn no_quantizer_hides_a_nan() {
    fn dense(vars: &mut Vars, path: &str, quantizer: impl Quantizer + 'static) -> QuantDense {
        QuantDense::builder(vars.scope(path), COLUMNS, 4).input_quantizer(quantizer).build()
    }
    let mut vars = Vars::new(test_device(), 0);
    let x = features(f32::NAN, &[(2, 5)]);
    let step = dense(&mut vars, "step", SteHeaviside::default());
    let others = [
        dense(&mut vars, "level", DoReFa::activations(1)),
        dense(&mut vars, "ternary", SteTern::default()),
        dense(&mut vars, "two_bits", DoReFa::activations(2)),
        dense(&mut vars, "three_bits", DoReFa::activations(3)),
        dense(&mut vars, "learned", bitgrad::quantizers::Lsq::activations(8).initial_step(0.1)),
        dense(&mut vars, "learned_bit", bitgrad::quantizers::Lsq::activations(1).initial_step(1.0)),
        dense(&mut vars, "tokens", bitgrad::quantizers::AbsMax),
    ];
    for net in [step].into_iter().chain(others) {
        assert_refused(everywhere(&vars, |cx, x| net.forward(cx, x), &x), 2);
    }
}

#[test]
fn a_model_may_mask_its_nans_before_or_after_its_signs() {
    let mut vars = Vars::new(test_device(), 0);
    let net = binary_net(&mut vars);
    let [dirty, clean] = [f32::NAN, 0.0].map(|odd| features(odd, &[(1, 0), (4, 0)]));

    let before = |cx: &Cx, x: &Tensor| net.forward(cx, &x.equal(x).select(x, 0.0));
    assert_same(everywhere(&vars, before, &dirty), everywhere(&vars, before, &clean));

    let after = |cx: &Cx, x: &Tensor| {
        let is_present = x.slice(1, 0..1).abs().greater(0.0);
        is_present.select(net.forward(cx, x), -7.0)
    };
    assert_same(everywhere(&vars, after, &dirty), everywhere(&vars, after, &clean));
    assert_refused(everywhere(&vars, after, &features(f32::NAN, &[(1, 0), (3, 2)])), 3);

    let first_column_unread = |cx: &Cx, x: &Tensor| {
        net.forward(cx, &Tensor::concat(&[x.slice(1, 1..2), x.slice(1, 1..)], 1))
    };
    let run = |x: &Tensor| everywhere(&vars, first_column_unread, x);
    assert_same(run(&dirty), run(&clean));
    assert_refused(run(&features(f32::NAN, &[(1, 0), (5, 2)])), 5);
}

#[test]
fn a_training_step_refuses_a_hidden_nan_and_trains_on_a_masked_one() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let net = Sequential::new()
        .then(QuantDense::new(vars.scope("net/binary"), COLUMNS, 32))
        .then(Dense::new(vars.scope("net/head"), 32, 3));
    let params = vars.params("net");
    let sgd = Sgd::new(&mut vars, &params, 0.1);
    let step = |masks: bool| {
        let (net, params, sgd) = (&net, &params, &sgd);
        Step::new(move |cx, [x, labels]| {
            let x = if masks { x.equal(x).select(x, 0.0) } else { x.clone() };
            let loss = cross_entropy(&net.forward(cx, &x), labels);
            sgd.update(cx, &cx.gradients(&loss, params));
            [loss]
        })
    };
    let batch = |odd| [features(odd, &[(5, 3)]), Tensor::from([0, 1, 2, 0, 1, 2])];
    for mut step in both_modes(&step(false)) {
        let before = state(&vars);
        let error = step.run(&mut vars, &batch(f32::NAN)).unwrap_err();
        assert!(error.to_string().contains("input 0") && error.sample() == Some(5), "{error}");
        assert_eq!(state(&vars), before);
    }
    for mut step in both_modes(&step(true)) {
        let [mut dirty, mut clean] = [vars.clone(), vars.clone()];
        step.run(&mut dirty, &batch(f32::NAN))?;
        step.run(&mut clean, &batch(0.0))?;
        assert_eq!(state(&dirty), state(&clean));
        assert_ne!(state(&dirty), state(&vars));
    }
    Ok(())
}

#[test]
fn a_nan_is_followed_through_padded_convolutions_in_half_precision() {
    let mut vars = Vars::new(test_device(), 0);
    let binary = QuantConv2d::builder(vars.scope("binary"), 2, 8, 3);
    let net = Sequential::new()
        .then(binary.padding(Padding::Same).pad_values(1.0).build())
        .then(Conv2d::new(vars.scope("float"), 8, 2, 1));
    let mut pixels = vec![0.5; 3 * 4 * 4 * 2];
    pixels[40] = f32::NAN;
    let batch = [Tensor::new(&pixels, [3, 4, 4, 2]).unwrap()];
    for precision in [Precision::F32, Precision::F16] {
        let rows = |rows: std::ops::Range<usize>| {
            let net = &net;
            Step::eval(move |cx, [x]| [net.forward(cx, x).slice(0, rows.clone())])
                .precision(precision)
        };
        assert_eq!(rows(0..3).run(&vars, &batch).unwrap_err().sample(), Some(1));
        assert!(rows(2..3).run(&vars, &batch).is_ok());
    }
}

#[test]
fn predict_evaluate_and_fit_count_samples_as_the_dataset_does() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let net = binary_net(&mut vars);
    let params = vars.params("net");
    let sgd = Sgd::new(&mut vars, &params, 0.1);
    let mut x = values(&Tensor::random_normal([300, COLUMNS], 0));
    x[217 * COLUMNS + 3] = f32::NAN;
    let x = Tensor::new(&x, [300, COLUMNS])?;
    assert_eq!(bitgrad::predict(&net, &vars, &x).unwrap_err().sample(), Some(217));

    let labels = Tensor::zeros([300]).cast(DType::I32);
    let batches = Data::from_tensors([x, labels])?.shuffled(1).batches(50);
    let mut trainer = Trainer::new(&net, cross_entropy, &sgd);
    assert_eq!(trainer.evaluate(&vars, &batches).unwrap_err().sample(), Some(217));
    assert_eq!(trainer.fit(&mut vars, &batches, 1).unwrap_err().sample(), Some(217));
    Ok(())
}

#[test]
fn a_nan_is_not_looked_up_as_id_0_but_may_be_masked() {
    let vars = Vars::new(test_device(), 0);
    let ids = |x: &Tensor| x.abs().minimum(2.0).cast(DType::I32);
    let lookup = |ids: Tensor| Tensor::from([10.0, 20.0, 30.0]).gather(0, &ids);
    let (x, cleaned) = (features(f32::NAN, &[(4, 1)]), features(1.0, &[(4, 1)]));
    assert_refused(everywhere(&vars, |_, x| lookup(ids(x)), &x), 4);

    let wanted = || everywhere(&vars, |_, x| lookup(ids(x)), &cleaned);
    let before = |_: &Cx, x: &Tensor| lookup(ids(&x.is_finite().select(x, 1.0)));
    let after = |_: &Cx, x: &Tensor| lookup(x.is_finite().select(ids(x), 1));
    assert_same(everywhere(&vars, before, &x), wanted());
    assert_same(everywhere(&vars, after, &x), wanted());
}

#[test]
fn no_activation_hides_a_nan() {
    use Activation::*;
    let vars = Vars::new(test_device(), 0);
    let smooth = [
        Gelu,
        Swish,
        Mish,
        Sigmoid,
        Softmax,
        Softplus,
        Softsign,
        Exponential,
        Tanh,
        Elu(1.0),
        Selu,
    ];
    let bent =
        [Relu, Relu6, LeakyRelu(0.1), HardSigmoid, HardTanh, LeakyTanh(0.2), Clamp(0.0, 1.0)];
    for activation in smooth.into_iter().chain(bent) {
        let output = bitgrad::predict(activation, &vars, &Tensor::from([[f32::NAN, 1.0]])).unwrap();
        assert!(values(&output)[0].is_nan(), "{activation:?}");
    }
}
