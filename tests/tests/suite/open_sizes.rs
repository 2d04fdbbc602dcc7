//! One exported model gives eval mode's bits at any size, or refuses the size by name.

use bitgrad::layers::{
    Conv1d, Conv2dTranspose, Cropping, QuantConv2dTranspose, UpSampling, ZeroPadding,
};
use bitgrad::prelude::*;
use bitgrad::quantizers::DoReFa;
use bitgrad::runtime::{DeviceRunner, Model, Values};
use bitgrad::{ErrorKind, Interpolation, Summary, export_network};
use bitgrad_export::Predict;
use bitgrad_tests::support::{assert_error, test_device, values};

pub fn new_vars() -> Vars {
    Vars::new(Device::cpu(), 3)
}

pub fn images(channels: usize) -> TensorSpec {
    TensorSpec::new(DType::F32, [None, None, None, Some(channels)])
}

pub fn sequences(channels: usize) -> TensorSpec {
    TensorSpec::new(DType::F32, [None, None, Some(channels)])
}

pub fn of<'a>(
    spec: TensorSpec,
    body: impl Fn(&Cx, &Tensor) -> Tensor + Send + Sync + 'a,
) -> Network<'a> {
    Network::new([spec], ["y"], move |cx, [x]| [body(cx, x)])
}

pub fn packed(network: &Network, vars: &Vars) -> Model {
    Model::from_bytes(&export_network(network, vars).unwrap().to_bytes()).unwrap()
}

fn eval(network: &Network, vars: &Vars, x: &Tensor) -> Result<Tensor> {
    let mut step = Step::eval(|cx, [x]| [network.forward(cx, x)]);
    Ok(step.run(vars, std::slice::from_ref(x))?[0].clone())
}

fn run(model: &Model, x: &Tensor) -> Result<Tensor> {
    let mut runner = model.with_input_shapes(&[&x.shape()[1..]])?.runner(x.dim(0))?;
    Ok(runner.predict(std::slice::from_ref(x))?.remove(0))
}

fn bits(tensor: &Tensor) -> (Vec<usize>, Vec<u32>) {
    (tensor.shape().into(), values(tensor).into_iter().map(f32::to_bits).collect())
}

#[track_caller]
pub fn assert_equals_eval(network: &Network, vars: &Vars, shapes: &[&[usize]]) -> Model {
    let model = packed(network, vars);
    for (seed, shape) in (0..).zip(shapes) {
        let x = Tensor::random_normal(shape, seed);
        assert_eq!(
            bits(&run(&model, &x).unwrap()),
            bits(&eval(network, vars, &x).unwrap()),
            "{shape:?}"
        );
    }
    model
}

/// How a U-Net makes an upsampled image meet its skip connection.
#[derive(Clone, Copy)]
enum Meeting {
    AsItIs,
    Padded,
    Cropped,
}

fn unet(vars: &mut Vars, meeting: Meeting) -> Network<'static> {
    let mut block = |name: &str, inputs, outputs| {
        let mut scope = vars.scope(name);
        let conv = QuantConv2d::builder(scope.scope("conv"), inputs, outputs, 3);
        Sequential::new()
            .then(conv.padding(Padding::Same).pad_values(1.0).build())
            .then(BatchNorm::new(scope.scope("norm"), outputs))
    };
    let down = [block("down0", 3, 8), block("down1", 8, 8), block("down2", 8, 8)];
    let up = [block("up0", 16, 8), block("up1", 16, 8), block("up2", 16, 8)];
    let grow = QuantConv2dTranspose::builder(vars.scope("grow"), 8, 8, 2).strides(2).build();
    let head = Conv2d::new(vars.scope("head"), 8, 2, 1);
    let network = of(images(3), move |cx, x| {
        let padding = if let Meeting::Cropped = meeting { Padding::Same } else { Padding::Valid };
        let (mut x, mut skips) = (x.clone(), Vec::new());
        for block in &down {
            skips.push(block.forward(cx, &x));
            x = skips[skips.len() - 1].max_pool(2, 2, padding);
        }
        let (nearest, bilinear) = (UpSampling::nearest(2), UpSampling::bilinear(2));
        let growths: [&dyn Layer; 3] = [&grow, &nearest, &bilinear];
        for ((block, growth), skip) in up.iter().zip(growths).zip(skips.iter().rev()) {
            x = growth.forward(cx, &x);
            for axis in [1, 2] {
                x = match meeting {
                    Meeting::AsItIs => x,
                    Meeting::Padded => {
                        let missing = skip.dim(axis) - x.dim(axis);
                        x.pad(axis, missing / 2, missing - missing / 2, 0.0)
                    }
                    Meeting::Cropped => x.slice(axis, ..skip.dim(axis)),
                };
            }
            x = block.forward(cx, &cx.named("join", || Tensor::concat(&[&x, skip], -1)));
        }
        head.forward(cx, &x)
    });
    match meeting {
        Meeting::AsItIs => network,
        _ => network.with_axis_range("height", 8..=4096).with_axis_range("width", 8..=4096),
    }
}

#[test]
fn one_unet_runs_at_three_sizes_and_names_one_that_does_not_fit() {
    let mut vars = new_vars();
    let network = unet(&mut vars, Meeting::AsItIs);
    let model =
        assert_equals_eval(&network, &vars, &[&[1, 8, 8, 3], &[2, 24, 56, 3], &[1, 72, 40, 3]]);
    assert_eq!(model.open_axes().collect::<Vec<_>>(), ["height", "width"]);

    let misfit = model.with_sizes(&[("height", 24), ("width", 30)]);
    assert_eq!(misfit.as_ref().unwrap_err().kind(), ErrorKind::Shape);
    assert_error(misfit, &["\"width\" 30", "\"width\" must be a multiple of 8"]);
    assert_error(
        model.with_sizes(&[("height", 0), ("width", 8)]),
        &["\"height\" must be at least 8"],
    );
    assert_error(model.with_sizes(&[("height", 1 << 40), ("width", 1 << 40)]), &["too large"]);
    assert_error(model.with_sizes(&[("height", 8)]), &["\"width\"", "with_sizes"]);
    assert_error(model.with_sizes(&[("depth", 8)]), &["no open axis \"depth\"", "\"height\""]);
    assert_error(model.runner(1), &["\"height\", \"width\" open"]);
    assert_error(model.with_input_shapes(&[&[8, 8, 4]]), &["\"input\"", "4 where it must have 3"]);
}

#[test]
fn a_unet_that_pads_or_crops_its_skips_runs_at_odd_sizes() {
    for meeting in [Meeting::Padded, Meeting::Cropped] {
        let mut vars = new_vars();
        let shapes: [&[usize]; 4] =
            [&[1, 16, 8, 3], &[2, 9, 23, 3], &[1, 29, 18, 3], &[1, 12, 35, 3]];
        assert_equals_eval(&unet(&mut vars, meeting), &vars, &shapes);
    }
}

#[test]
fn ports_have_their_sizes_once_the_axes_do() {
    let mut vars = new_vars();
    let conv = Conv2d::builder(vars.scope("conv"), 3, 4, 3).strides([2, 1]).build();
    let spec = images(3).named_axis(2, "columns");
    let model = packed(&Network::from_layer(conv, spec), &vars);
    let (input, output) = (&model.inputs()[0], &model.outputs()[0]);
    assert_eq!((input.shape(), output.shape()), (&[0, 0, 3][..], &[0, 0, 4][..]));
    assert_eq!([0, 1, 2].map(|at| input.axis_name(at)), [Some("height"), Some("columns"), None]);

    let sized = model.with_sizes(&[("columns", 9), ("height", 12)]).unwrap();
    assert_eq!(sized.outputs()[0].shape(), [5, 7, 4]);
    let wider = sized.with_sizes(&[("columns", 10)]).unwrap();
    assert_eq!(
        (wider.axis_size("height"), wider.inputs()[0].shape()),
        (Some(12), &[12, 10, 3][..])
    );
    assert_error(wider.with_sizes(&[("height", 2)]), &["\"height\" 2", "conv", "does not fit"]);

    let summary = Summary::of(&sized).unwrap();
    assert_eq!(summary.layers()[0].output_shape(), [5, 7, 4]);
    assert_eq!(summary.total().macs()[&32], 5 * 7 * 4 * 27);
    assert!(summary.to_string().contains("height 12, columns 9"), "{summary}");
}

#[test]
fn random_stacks_of_windows_agree_with_eval_mode_at_every_length() {
    let mut accepted = 0;
    for seed in 0..12 {
        let (mut rng, mut vars, mut net) =
            (fastrand::Rng::with_seed(seed), new_vars(), Sequential::new());
        for layer in 0..4 {
            let (size, stride) = (rng.usize(1..5), rng.usize(1..4));
            let padding = [Padding::Valid, Padding::Same, Padding::Causal][rng.usize(..3)];
            let conv =
                Conv1d::builder(vars.scope(format!("conv{layer}")), 2, 2, size).padding(padding);
            net = match rng.u8(..7) {
                0 | 1 => net.then(conv.strides(stride).build()),
                2 => net.then(conv.dilation_rate(stride).build()),
                3 => net.then(Lambda::new(move |_, x| x.average_pool(size, stride, padding))),
                4 => net.then(UpSampling::bilinear(stride)).then(Cropping::new([(size - 1, 1)])),
                5 => net.then(ZeroPadding::new([(size, stride)])),
                _ => net.then(Lambda::new(move |_, x| x.slice_by(1, size - 1.., stride + 1))),
            };
        }
        let network = Network::from_layer(net, sequences(2));
        let model = packed(&network, &vars);
        for length in (1..40).chain(250..262) {
            let x = Tensor::random_normal([2, length, 2], seed);
            match (run(&model, &x), eval(&network, &vars, &x)) {
                (Ok(got), Ok(wanted)) => {
                    assert_eq!(bits(&got), bits(&wanted), "seed {seed}, {length}")
                }
                (Ok(_), Err(error)) => panic!("seed {seed} runs at {length}, despite {error}"),
                // A strided slice of one position is another op.
                (Err(error), wanted) => {
                    assert!(wanted.is_err() || length < 40, "seed {seed}, {length}: {error}");
                    continue;
                }
            }
            accepted += 1;
        }
    }
    assert!(accepted > 12 * 35, "{accepted}");
}

#[test]
fn counts_positions_and_margins_follow_the_size() {
    let vars = new_vars();
    let bodies: [fn(&Tensor) -> Tensor; 11] = [
        |x| x.mean([1, 2]),
        |x| x - x.variance(Keep([1])),
        |x| x.flip(2),
        |x| x.flatten(1).softmax(1),
        |x| x * Tensor::arange(x.dim(2)).cast(DType::F32).sin().unsqueeze(1),
        |x| x.pad_replicate(1, 2, 3).pad_reflect(2, 0, 1),
        |x| x.pad(1, 0, x.dim(1).next_multiple_of(12) - x.dim(1), 1.0),
        |x| x.slice(1, x.dim(1) / 4..x.dim(1) / 4 + x.dim(1).div_ceil(2)),
        |x| x.at(2, x.dim(2) - 1) + Tensor::ones([x.dim(0), x.dim(1), 3]),
        |x| x.resize([2 * x.dim(1), x.dim(2)], Interpolation::Nearest),
        |x| x.resize([3 * x.dim(1) + 1, 2 * x.dim(2)], Interpolation::Bilinear),
    ];
    for body in bodies {
        let shapes: [&[usize]; 4] =
            [&[1, 1, 2, 3], &[2, 5, 2, 3], &[3, 14, 9, 3], &[1, 27, 300, 3]];
        let network = of(images(3), move |_, x| body(x));
        let network = network.with_axis_range("height", 1..=512).with_axis_range("width", 2..=512);
        assert_equals_eval(&network, &vars, &shapes);
    }
}

#[test]
fn any_diagonal_of_a_triangle_follows_the_size() {
    let network = of(sequences(2), |_, x| x.matmul(&x.transpose(1, 2)).tril(3).triu(-5));
    assert_equals_eval(&network, &new_vars(), &[&[1, 1, 2], &[2, 4, 2], &[1, 30, 2]]);
}

#[test]
fn any_image_is_blended_to_a_fixed_size() {
    let network = of(images(3), |_, x| x.resize([12, 10], Interpolation::Bilinear));
    // Each axis grows, stays or shrinks.
    let shapes: [&[usize]; 5] =
        [&[1, 1, 1, 3], &[2, 5, 47, 3], &[1, 40, 3, 3], &[1, 12, 31, 3], &[1, 300, 200, 3]];
    assert_equals_eval(&network, &new_vars(), &shapes);
}

#[test]
fn borders_of_quantized_convolutions_follow_the_size() {
    let mut vars = new_vars();
    let first = QuantConv2d::builder(vars.scope("a"), 3, 5, 3)
        .padding(Padding::Same)
        .pad_values(0.3)
        .build();
    let second = QuantConv2d::builder(vars.scope("b"), 5, 4, 3).strides(2).padding(Padding::Same);
    let net = Sequential::new()
        .then(first)
        .then(
            second
                .input_quantizer(DoReFa::activations(2))
                .kernel_quantizer(DoReFa::weights(2))
                .build(),
        )
        .then(
            Conv2dTranspose::builder(vars.scope("c"), 4, 2, 3)
                .strides(3)
                .padding(Padding::Same)
                .build(),
        );
    let shapes: [&[usize]; 3] = [&[1, 1, 1, 3], &[2, 7, 10, 3], &[1, 12, 5, 3]];
    assert_equals_eval(&Network::from_layer(net, images(3)), &vars, &shapes);
}

#[test]
fn a_sum_of_bytes_that_only_a_large_size_overflows_is_an_error_there() {
    let network = of(TensorSpec::new(DType::U8, [None, None]), |_, x| x.sum(1));
    let model = packed(&network, &new_vars());
    let total = |length: usize| {
        let mut runner = model.with_sizes(&[("length", length)])?.runner(1)?;
        Ok(runner.run_values(&[Values::new(&vec![255u8; length])])?.get::<i32>("y")?[0])
    };
    assert_eq!(total(1000).unwrap(), 255_000);
    assert_error(total(9_000_000), &["overflows"]);
}

#[test]
fn two_inputs_have_their_own_lengths_unless_the_model_ties_them() {
    let (vars, specs) = (new_vars(), ["a", "b"].map(|name| sequences(2).named(name)));
    let joined = Network::new(specs.clone(), ["y"], |_, [a, b]| [Tensor::concat(&[a, b], 1)]);
    let joined = packed(&joined, &vars);
    assert_eq!(joined.open_axes().collect::<Vec<_>>(), ["a_length", "b_length"]);
    assert_eq!(joined.with_input_shapes(&[&[3, 2], &[4, 2]]).unwrap().outputs()[0].shape(), [7, 2]);

    let added = packed(&Network::new(specs, ["y"], |_, [a, b]| [a + b]), &vars);
    assert_eq!(added.open_axes().collect::<Vec<_>>(), ["length"]);
    assert_error(
        added.with_input_shapes(&[&[3, 2], &[4, 2]]),
        &["\"b\"", "4 where it must have 3"],
    );
}

#[test]
fn an_op_that_cannot_be_left_open_is_refused_by_name() {
    let mut vars = new_vars();
    let head = Sequential::new().then(Flatten::new()).then(Dense::new(vars.scope("head"), 64, 2));
    assert_error(
        export_network(&Network::from_layer(head, sequences(2)), &vars),
        &["head", "at length 128"],
    );

    let refused = |body: fn(&Tensor) -> Tensor, words: &[&str]| {
        let network = of(sequences(2), move |cx, x| cx.named("odd", || body(x)));
        assert_error(export_network(&network, &vars), &[words, &["`odd`", "`length`"]].concat());
    };
    refused(|x| x * (x.dim(1) as f32).sqrt(), &["cannot export `mul`"]);
    refused(|x| if x.dim(1) % 2 == 0 { x.exp() } else { x.tanh() }, &["cannot export `exp`"]);
    refused(|x| x + Tensor::random_normal([x.dim(1), 2], 0), &["cannot export `add`", "arange"]);
    refused(|x| x.cumsum(1), &["cannot export"]);
    refused(|x| x.slice(1, ..x.dim(1).min(140)), &["cannot export `slice`"]);
}

#[test]
fn sizes_at_which_the_model_is_another_are_refused() {
    let network = of(sequences(2), |_, x| if x.dim(1) < 5 { -x } else { x * 2.0 });
    let model = assert_equals_eval(&network, &new_vars(), &[&[1, 5, 2], &[1, 6, 2]]);
    assert_error(model.with_sizes(&[("length", 4)]), &["\"length\" must be at least 5"]);
}

#[test]
fn a_table_of_positions_limits_the_length() {
    let mut vars = new_vars();
    let table =
        vars.scope("net").var("table", [20, 2]).value(&Tensor::random_normal([20, 2], 1)).param();
    let network = of(sequences(2), |cx, x| {
        cx.named("positions", || x + cx.read(&table).slice(0, ..x.dim(1)))
    });
    let model = assert_equals_eval(&network, &vars, &[&[2, 1, 2], &[1, 20, 2]]);
    assert_error(model.with_sizes(&[("length", 21)]), &["\"length\" 21", "positions"]);
}

#[test]
fn a_lookup_of_positions_limits_it_too() {
    for rows in [20, 200] {
        let table = Tensor::random_normal([rows, 2], 1);
        let network = of(sequences(2), |_, x| x + table.gather(0, &Tensor::arange(x.dim(1))));
        let model = assert_equals_eval(&network, &new_vars(), &[&[2, 1, 2], &[1, rows, 2]]);
        assert_eq!(model.axis_range("length"), Some(1..=rows));
    }
}

#[test]
fn a_device_runner_takes_each_size_as_it_comes() {
    let mut vars = new_vars();
    let model = packed(&unet(&mut vars, Meeting::Padded), &vars);
    let mut runner = DeviceRunner::new(&model, test_device());
    for shape in [[1, 9, 12, 3], [2, 8, 11, 3]] {
        let x = Tensor::random_normal(shape, 0);
        let (got, wanted) =
            (runner.run(std::slice::from_ref(&x)).unwrap(), run(&model, &x).unwrap());
        assert_eq!(got[0].shape(), wanted.shape());
        bitgrad_tests::support::assert_close(&got[0], &values(&wanted), 1e-3);
    }
    assert_error(runner.run(&[Tensor::zeros([1, 4, 9, 3])]), &["\"height\" 4"]);
}

#[test]
fn int8_keeps_the_sizes_open() {
    let mut vars = new_vars();
    let conv =
        Conv2d::builder(vars.scope("conv"), 3, 8, 3).strides(2).padding(Padding::Same).build();
    let network = of(images(3), |cx, x| conv.forward(cx, &x.relu()).mean([1, 2]));
    let samples = [Ok(vec![Tensor::random_normal([16, 12, 12, 3], 0)])];
    let (int8, _) =
        export_network(&network, &vars).unwrap().to_int8(samples, &Default::default()).unwrap();
    assert_eq!(int8.summary().unwrap().total().macs()[&8], 64 * 64 * 8 * 27);
    for shape in [[1, 5, 8, 3], [2, 20, 7, 3]] {
        let x = Tensor::random_normal(shape, 1);
        let wanted = values(&eval(&network, &vars, &x).unwrap());
        bitgrad_tests::support::assert_close(
            &run(&int8.to_model().unwrap(), &x).unwrap(),
            &wanted,
            0.02,
        );
    }
}

#[test]
fn signed_bytes_go_in_and_come_out_as_they_are() {
    let model =
        packed(&of(TensorSpec::new(DType::I8, [None, None]), |_, x| x.flip(1)), &new_vars());
    let mut runner = model.with_sizes(&[("length", 3)]).unwrap().runner(1).unwrap();
    let outputs = runner.run_values(&[Values::new(&[-128i8, 5, 127])]).unwrap();
    assert_eq!(outputs.get::<i8>("y").unwrap(), [127, 5, -128]);
}

#[test]
fn runners_of_two_sizes_share_their_prepared_weights() {
    let mut vars = new_vars();
    let net = Sequential::new()
        .then(Dense::new(vars.scope("float"), 512, 1024))
        .then(QuantDense::new(vars.scope("binary"), 1024, 16_384));
    let model = packed(&Network::from_layer(net, sequences(512)), &vars);
    let mut runners = Vec::with_capacity(2);
    let [first, second] = [6, 7].map(|length| {
        let make = || model.with_sizes(&[("length", length)]).unwrap().runner(1).unwrap();
        allocation_counter::measure(|| runners.push(make())).bytes_current
    });
    // Each layer has 2 MiB of weights, and the output takes less than half of one.
    assert!(first > 2 << 20 && second < 1 << 20, "{first}, then {second}");
}
