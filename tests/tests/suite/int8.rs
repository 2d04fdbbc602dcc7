//! `Exported::to_int8`, against arithmetic and against the float model.

use std::slice::from_ref;

use bitgrad::layers::Conv2dTranspose;
use bitgrad::prelude::*;
use bitgrad::runtime::DeviceRunner;
use bitgrad::zoo::Architecture;
use bitgrad::{ErrorKind, Exported, Int8Options, Int8Report, export_network};
use bitgrad_export::Predict;
use bitgrad_runtime::internal::executable;
use bitgrad_tests::support::{assert_close, assert_error, values};

fn vars() -> Vars {
    Vars::new(Device::cpu(), 0)
}

fn convert(float: &Exported, samples: &Tensor) -> Result<(Exported, Int8Report)> {
    float.to_int8([Ok(vec![samples.clone()])], &Int8Options::new())
}

fn run(packed: &Exported, x: &Tensor) -> Result<Tensor> {
    Ok(packed.to_model()?.runner(x.dim(0))?.predict(from_ref(x))?.swap_remove(0))
}

fn relative_error(got: &Tensor, wanted: &Tensor) -> f64 {
    let squares = |x: Tensor| (&x * &x).sum(..).item::<f64>();
    (squares(got - wanted) / squares(wanted.clone())).sqrt()
}

fn dense(weights: &Tensor) -> Result<Exported> {
    let (mut vars, inputs) = (vars(), weights.dim(0));
    let layer = Dense::builder(vars.scope("dense"), inputs, weights.dim(1)).kernel_value(weights);
    export(layer.use_bias(false).build(), &vars, [inputs])
}

fn two_layers() -> Result<Exported> {
    let mut vars = vars();
    let net = Sequential::new()
        .then(Dense::new(vars.scope("net/first"), 6, 40))
        .then(Activation::Relu)
        .then(Dense::new(vars.scope("net/second"), 40, 3));
    export(&net, &vars, [6])
}

#[test]
fn it_rounds_inputs_and_each_channels_weights_to_their_own_steps() -> Result<()> {
    // The channels' steps are 1, 1/1024 and nothing.
    let weights = Tensor::from([[127.0, 0.3, 0.0], [-2.4, 127.0, 0.0]]);
    let float = dense(&(weights * Tensor::from([1.0, 1.0 / 1024.0, 1.0])))?;
    // The input's step is 1/2, and its zero point 55.
    let samples = Tensor::from([[-27.5, 100.0], [0.3, 1.2]]);
    let (packed, report) = convert(&float, &samples)?;
    let x = Tensor::from([[0.3, 1.2], [-1.3, 0.0], [1000.0, -1000.0]]);
    let rounded = [[0.5, 1.0], [-1.5, 0.0], [100.0, -27.5]];
    let wanted = rounded.map(|[a, b]| [127.0 * a - 2.0 * b, 127.0 / 1024.0 * b, 0.0]);
    assert_close(&run(&packed, &x)?, wanted.as_flattened(), 0.0);

    let error = relative_error(&run(&packed, &samples)?, &run(&float, &samples)?);
    assert!(error > 0.001 && (report.layers()[0].error().unwrap() / error - 1.0).abs() < 1e-4);
    assert!((report.output_errors().next().unwrap().1 / error - 1.0).abs() < 1e-4, "{report}");
    assert_eq!(report.samples(), 2);
    Ok(())
}

#[test]
fn every_kind_of_float_product_stays_close_at_its_borders_too() -> Result<()> {
    let mut vars = vars();
    let same = Padding::Same;
    let layers: [Box<dyn Layer>; 5] = [
        Box::new(Conv2d::builder(vars.scope("a"), 4, 10, 3).padding(same).strides(2).build()),
        Box::new(Conv2d::builder(vars.scope("b"), 4, 6, 3).padding(same).groups(2).build()),
        Box::new(Conv2dTranspose::builder(vars.scope("c"), 4, 5, 3).strides(2).build()),
        Box::new(Dense::new(vars.scope("d"), 4, 7)),
        Box::new(Sequential::new().then(Flatten::new()).then(Dense::new(vars.scope("e"), 100, 7))),
    ];
    // Far from symmetric, so that padding with anything but the zero point would show.
    let x = Tensor::random_normal([3, 5, 5, 4], 1) - 1.5;
    for layer in &layers {
        let float = export(layer, &vars, [5, 5, 4])?;
        let (packed, report) = convert(&float, &x)?;
        let got = run(&packed, &x)?;
        let error = relative_error(&got, &run(&float, &x)?);
        assert!(error > 0.0 && error < 0.015, "{report}");
        let model = packed.to_model()?;
        assert_eq!(values(&model.compact_runner(3)?.predict(from_ref(&x))?[0]), values(&got));
        assert_eq!(
            values(&DeviceRunner::new(&model, Device::cpu()).run(from_ref(&x))?[0]),
            values(&got)
        );
        let total = packed.summary()?.total();
        assert_eq!(total.macs().keys().collect::<Vec<_>>(), [&8], "{report}");
    }
    Ok(())
}

#[test]
fn an_input_of_signs_is_multiplied_as_it_is() -> Result<()> {
    let weights = Tensor::from([[127.0], [-2.4], [8.0]]);
    let layer = Lambda::new(move |_, x| x.cast(DType::Bit).matmul(&weights));
    let x = Tensor::from([[1.0, -3.0, -0.5]]);
    let float = export(layer, &vars(), [3])?;
    assert_close(&run(&convert(&float, &x)?.0, &x)?, &[121.0], 0.0);
    Ok(())
}

#[test]
fn requantization_runs_in_the_epilogue_of_the_layer_before() -> Result<()> {
    let mut vars = vars();
    let net = Sequential::new()
        .then(Conv2d::new(vars.scope("conv"), 3, 32, 3))
        .then(BatchNorm::new(vars.scope("norm"), 32))
        .then(Activation::Relu)
        .then(Flatten::new())
        .then(Dense::new(vars.scope("dense"), 4 * 32, 5));
    let samples = Tensor::random_normal([4, 4, 4, 3], 1);
    let runner = convert(&export(&net, &vars, [4, 4, 3])?, &samples)?.0.to_model()?.runner(2)?;
    let graph = executable(&runner).plan().graph();
    let nodes = graph.nodes().iter().filter(|node| !graph.is_view(node));
    let results: Vec<_> = nodes.map(|node| graph.type_of(node.results[0]).dtype).collect();
    assert_eq!(results, [DType::U8, DType::U8, DType::F32], "{graph}");
    Ok(())
}

#[test]
fn single_layers_stay_in_float() -> Result<()> {
    let (float, x) = (two_layers()?, Tensor::random_normal([8, 6], 1));
    let keeping = |name| float.to_int8([Ok(vec![x.clone()])], &Int8Options::new().keep_float(name));
    let (packed, report) = keeping("net/first")?;
    let outcomes: Vec<_> =
        report.layers().iter().map(|it| (it.name(), it.error().is_some())).collect();
    assert_eq!(outcomes, [("net/first", false), ("net/second", true)]);
    assert!(report.to_string().contains("stays in float"), "{report}");
    let total = packed.summary()?.total();
    assert_eq!([total.macs()[&32], total.macs()[&8]], [6 * 40, 40 * 3]);
    assert_eq!(values(&run(&keeping("net")?.0, &x)?), values(&run(&float, &x)?));
    assert_error(keeping("net/fir"), &["\"net/fir\"", "net/first", "net/second"]);
    Ok(())
}

#[test]
fn a_layer_that_is_called_many_times_has_one_row_and_one_copy_of_its_weights() -> Result<()> {
    let mut vars = vars();
    let cell = Dense::new(vars.scope("cell"), 64, 64);
    // The first call sees only zeros, as that of a recurrent layer does.
    let net = Lambda::new(move |cx, x| {
        (0..4).fold(x * 0.0, |state, _| (cell.forward(cx, &state) + x).tanh())
    });
    let (packed, report) = convert(&export(net, &vars, [64])?, &Tensor::random_normal([4, 64], 1))?;
    assert_eq!(report.layers().len(), 1);
    assert!(
        packed.to_bytes().len() < 2 * 64 * 64
            && report.output_errors().all(|(_, error)| error < 0.02)
    );
    Ok(())
}

#[test]
fn outliers_saturate_and_ruin_no_other_sample() -> Result<()> {
    let float = two_layers()?;
    let spike = |size: f32| Tensor::full([1, 1], size).pad(1, 2, 3, 0.0);
    for (count, outliers) in [
        (20, vec![Tensor::full([1, 6], -9999.0)]),
        (5, vec![spike(1e30)]),
        (300, vec![spike(100.0)]),
        (300, vec![spike(1e4), spike(-1e6), Tensor::random_normal([1, 6], 2) * 255.0]),
    ] {
        let ordinary = Tensor::random_normal([count, 6], 1);
        let samples = Tensor::concat(&[&outliers[..], from_ref(&ordinary)].concat(), 0);
        let (packed, report) = convert(&float, &samples)?;
        let error = relative_error(&run(&packed, &ordinary)?, &run(&float, &ordinary)?);
        assert!(error < 0.03, "{error}\n{report}");
        assert_eq!(report.layers()[0].outliers(), outliers.len(), "{report}");
        assert!(report.to_string().contains("saturate"), "{report}");
    }
    Ok(())
}

#[test]
fn nothing_is_clipped_from_pixels_or_from_loud_samples_among_quiet_ones() -> Result<()> {
    let float = dense(&Tensor::from([[127.0]]))?;
    let dim = (Tensor::random_uniform([2000, 1], 1) * 200.0).round().pad(0, 0, 1, 255.0);
    let quiet = Tensor::full([90, 1], 1e-4).pad(0, 0, 10, 255.0);
    for samples in [dim, quiet] {
        let (packed, x) = (convert(&float, &samples)?.0, Tensor::from([[1.0], [255.0]]));
        assert_close(&run(&packed, &x)?, &[127.0, 127.0 * 255.0], 0.0);
    }
    Ok(())
}

#[test]
fn large_values_do_not_hide_what_they_cost_the_small_ones() -> Result<()> {
    // These are too many for outliers. The steps are near 40, so that every ordinary value becomes 0.
    let ordinary = Tensor::random_normal([20, 6], 1);
    let samples = Tensor::concat(&[ordinary.clone(), Tensor::full([5, 6], -9999.0)], 0);
    let (_, report) = convert(&two_layers()?, &samples)?;
    assert_eq!(report.layers()[0].error(), Some(1.0), "{report}");
    assert_eq!(report.output_errors().next().unwrap().1, 1.0, "{report}");

    let mut vars = vars();
    let shared = Dense::new(vars.scope("shared"), 6, 3);
    let net =
        Lambda::new(move |cx, x| shared.forward(cx, x) + shared.forward(cx, &(x * 2e3)) / 2e3);
    let (_, report) = convert(&export(net, &vars, [6])?, &ordinary)?;
    assert_eq!(report.layers()[0].error(), Some(1.0), "{report}");
    Ok(())
}

#[test]
fn samples_that_give_no_range_are_errors() -> Result<()> {
    let float = two_layers()?;
    for odd in [f32::NAN, f32::INFINITY] {
        let batch = |last: f32| Ok(vec![Tensor::from([[1.0; 6], [1.0, 1.0, 1.0, 1.0, 1.0, last]])]);
        let error = float.to_int8([batch(2.0), batch(odd)], &Int8Options::new()).unwrap_err();
        assert_eq!((error.kind(), error.sample()), (ErrorKind::NonFinite, Some(3)), "{error}");
        assert!(error.to_string().contains("net/first"), "{error}");
    }
    assert_error(convert(&float, &Tensor::zeros([4, 6])), &["net/first", "only zeros"]);
    assert_error(convert(&float, &Tensor::zeros([0, 6])), &["no samples"]);
    assert_eq!(convert(&float, &Tensor::ones([4, 5])).unwrap_err().kind(), ErrorKind::Shape);
    assert_eq!(
        float.to_int8([Ok(vec![])], &Int8Options::new()).unwrap_err().kind(),
        ErrorKind::Shape
    );
    Ok(())
}

#[test]
fn no_nan_is_hidden_in_calibration_or_afterwards() -> Result<()> {
    let (mut vars, bad) = (vars(), Tensor::from([[1.0, f32::NAN, 0.0, 0.0, 0.0, 0.0]]));
    let net = Sequential::new().then(QuantDense::new(vars.scope("binary"), 6, 8)).then(Dense::new(
        vars.scope("head"),
        8,
        2,
    ));
    assert_eq!(convert(&export(&net, &vars, [6])?, &bad).unwrap_err().kind(), ErrorKind::NonFinite);
    let (packed, _) = convert(&two_layers()?, &Tensor::random_normal([8, 6], 1))?;
    assert_eq!(run(&packed, &bad).unwrap_err().kind(), ErrorKind::NonFinite);
    Ok(())
}

#[test]
fn the_smallest_and_largest_ranges_get_sound_scales() -> Result<()> {
    let float = dense(&Tensor::from([[0.25], [0.125]]))?;
    for size in [1e-30, 3e38] {
        let x = Tensor::from([[size, -size]]);
        let got = values(&run(&convert(&float, &x)?.0, &x)?)[0];
        assert!((got / size - 0.125).abs() < 0.005, "{got} for {size}");
    }
    let x = Tensor::from([[1e-44, 0.0]]);
    assert!(values(&run(&convert(&float, &x)?.0, &x)?)[0].abs() < 1e-40);
    Ok(())
}

#[test]
fn a_fixed_batch_is_gathered_from_batches_of_any_size() -> Result<()> {
    let mut vars = vars();
    let layer = Dense::new(vars.scope("dense"), 6, 3);
    let network = Network::from_layer(&layer, TensorSpec::new(DType::F32, [Some(4), Some(6)]));
    let float = export_network(&network, &vars)?;
    let batches =
        (0..3).map(|seed| Ok(vec![Tensor::random_normal([3, 6], seed), Tensor::ones([3])]));
    let (packed, report) = float.to_int8(batches, &Int8Options::new())?;
    assert_eq!((report.samples(), packed.to_model()?.fixed_batch_size()), (9, Some(4)));

    // Only the last sample shows the range, however few share its batch.
    let free = export(&layer, &vars, [6])?;
    for count in [1, 3, 6] {
        let x = Tensor::concat(&[Tensor::ones([count - 1, 6]), Tensor::full([1, 6], -1.5)], 0);
        let ((got, report), (wanted, its_report)) = (convert(&float, &x)?, convert(&free, &x)?);
        assert_eq!(report.to_string(), its_report.to_string());
        let x = Tensor::random_normal([4, 6], 1);
        assert_eq!(values(&run(&got, &x)?), values(&run(&wanted, &x)?));
    }
    let last_is_nan = Tensor::ones([5, 6]).pad(0, 0, 1, f32::NAN);
    assert_eq!(convert(&float, &last_is_nan).unwrap_err().sample(), Some(5));
    Ok(())
}

#[test]
fn memory_does_not_grow_with_the_samples() -> Result<()> {
    let (float, batch) = (two_layers()?, Tensor::random_normal([100, 6], 1));
    let peak = |batches: usize| {
        let samples = (0..batches).map(|_| Ok(vec![batch.clone()]));
        let work = || drop(float.to_int8(samples, &Int8Options::new()).unwrap());
        allocation_counter::measure(work).bytes_max
    };
    // Either is more than the 256 samples that are kept.
    let (few, many) = (peak(5), peak(40));
    assert!(many <= few + few / 20, "{few} and {many} bytes");
    Ok(())
}

#[test]
fn quicknet_keeps_its_binary_layers_and_loses_half_its_file() -> Result<()> {
    let mut vars = vars();
    let net = Architecture::QuickNet.build(vars.scope("net"), [32, 32, 3], 1000);
    let float = export(&net, &vars, [32, 32, 3])?;
    let (packed, _) = convert(&float, &Tensor::random_normal([1, 32, 32, 3], 1))?;
    assert_eq!(packed.summary()?.total().macs()[&1], float.summary()?.total().macs()[&1]);
    assert!((packed.to_bytes().len() as f64) < 2.4 * 1024.0 * 1024.0);
    Ok(())
}
