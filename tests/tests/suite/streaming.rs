//! A stream gives the whole sequence's results, however it is cut, and its state is the runner's.

use bitgrad::layers::{Conv1d, QuantConv1d, QuantGru, QuantLstm, UpSampling};
use bitgrad::prelude::*;
use bitgrad::quantizers::{DoReFa, SteTern};
use bitgrad::runtime::{DeviceRunner, Model, Runner};
use bitgrad::{ErrorKind, export_streaming};
use bitgrad_export::Predict;
use bitgrad_tests::support::{assert_close, assert_error, test_device, values};

fn new_vars() -> Vars {
    Vars::new(Device::cpu(), 5)
}

fn of<'a>(
    channels: usize,
    body: impl Fn(&Cx, &Tensor) -> Tensor + Send + Sync + 'a,
) -> Network<'a> {
    let spec = TensorSpec::new(DType::F32, [None, None, Some(channels)]);
    Network::new([spec], ["y"], move |cx, [x]| [body(cx, x)])
}

fn packed(network: &Network, vars: &Vars) -> Model {
    Model::from_bytes(&export_streaming(network, vars).unwrap().to_bytes()).unwrap()
}

fn whole(network: &Network, vars: &Vars, x: &Tensor) -> Tensor {
    let mut step = Step::eval(|cx, [x]| [network.forward(cx, x)]);
    step.run(vars, std::slice::from_ref(x)).unwrap()[0].clone()
}

fn runner(model: &Model, batch: usize, length: usize) -> Runner {
    model.with_sizes(&[("length", length)]).unwrap().runner(batch).unwrap()
}

/// Each chunk has its own runner, which takes the state from the one before.
fn in_chunks(
    model: &Model,
    x: &Tensor,
    lengths: &[usize],
    make: fn(&Model, usize) -> Result<Runner>,
) -> Tensor {
    let (mut last, mut parts, mut start) = (None::<Runner>, Vec::new(), 0);
    for &length in lengths {
        let mut runner = make(&model.with_sizes(&[("length", length)]).unwrap(), x.dim(0)).unwrap();
        last.iter_mut().for_each(|last| runner.swap_state(last).unwrap());
        parts.extend(runner.predict(&[x.slice(1, start..start + length)]).unwrap());
        (last, start) = (Some(runner), start + length);
    }
    Tensor::concat(&parts, 1)
}

/// Each kind of padding that a causal convolution of codes can have.
fn binary_stack(vars: &mut Vars) -> Network<'static> {
    macro_rules! conv {
        ($name:literal, $inputs:literal, $size:literal) => {
            QuantConv1d::builder(vars.scope($name), $inputs, 35, $size).padding(Padding::Causal)
        };
    }
    let net = Sequential::new()
        .then(conv!("zeros", 3, 3).build())
        .then(conv!("ones", 35, 2).pad_values(1.0).dilation_rate(4).build())
        .then(Residual::new(conv!("halves", 35, 4).pad_values(0.5).build()))
        .then(conv!("ternary", 35, 3).input_quantizer(SteTern::new(0.05)).build())
        .then(
            conv!("offsets", 35, 2)
                .input_quantizer(DoReFa::activations(2))
                .kernel_quantizer(DoReFa::weights(2))
                .build(),
        )
        .then(QuantDense::new(vars.scope("head"), 35, 4));
    of(3, move |cx, x| net.forward(cx, x))
}

#[test]
fn causal_convolutions_of_codes_stream_to_the_same_bits() {
    let mut vars = new_vars();
    let mut layers: Vec<Box<dyn Layer>> = Vec::new();
    for (index, pad) in [0.0, 1.0, 0.5].into_iter().enumerate() {
        let conv = QuantConv1d::builder(vars.scope(format!("bits{index}")), 3, 35, 3);
        layers.push(Box::new(
            conv.padding(Padding::Causal).dilation_rate(1 + index).pad_values(pad).build(),
        ));
    }
    let wide = QuantConv1d::builder(vars.scope("wide"), 3, 35, 2)
        .padding(Padding::Causal)
        .pad_values(0.25);
    layers.push(Box::new(
        wide.input_quantizer(DoReFa::activations(2)).kernel_quantizer(DoReFa::weights(2)).build(),
    ));
    let stack =
        QuantConv1d::builder(vars.scope("deep"), 140, 4, 5).padding(Padding::Causal).build();
    let network = of(3, |cx, x| {
        let wide = Tensor::concat(
            &layers.iter().map(|layer| layer.forward(cx, x)).collect::<Vec<_>>(),
            -1,
        );
        Tensor::concat(&[stack.forward(cx, &wide), wide], -1)
    });
    let (model, x) = (packed(&network, &vars), Tensor::random_normal([2, 14, 3], 1));
    let wanted = values(&whole(&network, &vars, &x));
    for lengths in [&[1; 14][..], &[14], &[3, 1, 8, 2]] {
        assert_eq!(values(&in_chunks(&model, &x, lengths, Model::runner)), wanted, "{lengths:?}");
    }
    assert_eq!(values(&in_chunks(&model, &x, &[1, 6, 7], Model::compact_runner)), wanted);
}

#[test]
fn a_strided_stream_takes_whole_strides() {
    let mut vars = new_vars();
    let net = Sequential::new()
        .then(Conv1d::builder(vars.scope("a"), 2, 4, 5).padding(Padding::Causal).strides(3).build())
        .then(Conv1d::builder(vars.scope("b"), 4, 4, 2).padding(Padding::Causal).strides(2).build())
        .then(UpSampling::nearest(2));
    let network = of(2, |cx, x| net.forward(cx, x));
    let (model, x) = (packed(&network, &vars), Tensor::random_normal([1, 24, 2], 1));
    let streamed = in_chunks(&model, &x, &[6, 12, 6], Model::runner);
    assert_close(&streamed, &values(&whole(&network, &vars, &x)), 1e-5);
    assert_error(model.with_sizes(&[("length", 4)]), &["\"length\" must be a multiple of 6"]);
}

const CAPACITY: usize = 6;

/// For tokens below 4: each one's row of a table, plus its position, plus all rows before its chunk.
fn with_a_cache() -> Network<'static> {
    Network::new([TensorSpec::new(DType::I32, [None, None])], ["y"], |cx, [tokens]| {
        let table = Tensor::from([[1.0, 0.0], [0.0, 10.0], [100.0, 0.0], [0.0, 1000.0]]);
        let rows = cx.named("table", || table.gather(0, tokens)).transpose(1, 2).unsqueeze(-1);
        cx.named("memory", || {
            let cache = cx.cache("rows", DType::F32, [tokens.dim(0), 2, CAPACITY, 1], 2).unwrap();
            let positions = (Tensor::arange(tokens.dim(1)) + cache.length()).unsqueeze(-1);
            let y =
                (&rows + cache.past().sum(Keep([2])) + positions * 0.5).squeeze(-1).transpose(1, 2);
            cx.append(cache, &rows);
            [y]
        })
    })
}

#[test]
fn a_full_cache_or_a_token_out_of_range_is_named_and_changes_nothing() {
    let model = packed(&with_a_cache(), &new_vars());
    let (mut prompt, mut step) = (runner(&model, 1, 4), runner(&model, 1, 1));
    assert_eq!(prompt.run(&[0, 1, 2, 0]).unwrap(), [1.0, 0.0, 0.5, 10.5, 101.0, 1.0, 2.5, 1.5]);
    let before = prompt.save_state();
    assert_error(prompt.run(&[0; 4]), &["\"memory/rows\" is full", "4 of 6", "add 4"]);
    assert_eq!(prompt.save_state(), before);

    step.swap_state(&mut prompt).unwrap();
    assert_error(step.run(&[4]), &["table", "4 is out of the range 0..4"]);
    assert_eq!(step.save_state(), before);
    assert_eq!(step.run(&[3]).unwrap(), [104.0, 1012.0]);
    assert_eq!(step.run(&[0]).unwrap(), [105.5, 1012.5]);
    assert_eq!(step.run(&[0]).unwrap_err().kind(), ErrorKind::OutOfRange);

    step.restore_state(&before).unwrap();
    assert_eq!(step.run(&[1]).unwrap(), [104.0, 22.0]);
    step.reset();
    assert_eq!(step.run(&[1]).unwrap(), [0.0, 10.0]);
}

#[test]
fn state_is_reset_saved_and_restored() {
    let mut vars = new_vars();
    let model = packed(&binary_stack(&mut vars), &vars);
    let frame = |seed| values(&Tensor::random_normal([1, 1, 3], seed));
    let go_on = |runner: &mut Runner| -> Vec<f32> {
        (0..12).flat_map(|seed| runner.run(&frame(seed)).unwrap().to_vec()).collect()
    };
    let mut first = runner(&model, 1, 1);
    let start = go_on(&mut first);
    let saved = first.save_state();
    assert_error(first.run(&[f32::NAN; 3]), &["NaN"]);
    assert_eq!(first.save_state(), saved);
    assert_eq!(go_on(&mut first.try_clone().unwrap()), start);
    let later = go_on(&mut first);
    assert_ne!(later, start);

    let mut second = model.with_sizes(&[("length", 1)]).unwrap().compact_runner(1).unwrap();
    second.restore_state(&saved).unwrap();
    for at in 0..saved.len() {
        let mut damaged = saved.clone();
        damaged[at] ^= 1;
        assert!(
            second.restore_state(&damaged).is_err() && second.restore_state(&saved[..at]).is_err()
        );
    }
    assert_eq!(go_on(&mut second), later);
    second.reset();
    assert_eq!(go_on(&mut second), start);

    assert_error(runner(&model, 2, 1).restore_state(&saved), &["another batch size"]);
    assert_error(runner(&model, 2, 1).swap_state(&mut first), &["batch size"]);
    let mut other = runner(&packed(&with_a_cache(), &vars), 1, 1);
    assert_error(other.restore_state(&saved), &["another model"]);
    assert_error(other.swap_state(&mut first), &["different models"]);
}

#[test]
fn a_state_may_start_from_a_variable() {
    let mut vars = new_vars();
    let start = vars.scope("net").var("start", [2]).value(&Tensor::from([10.0, 20.0])).param();
    let network = of(2, |cx, x| {
        let total = cx.state("total", &(cx.read(&start) * 2.0).broadcast_to([x.dim(0), 2]));
        let sum = total.value() + x.sum(1);
        cx.carry(total, &sum);
        sum
    });
    let mut runner = runner(&packed(&network, &vars), 1, 1);
    assert_eq!(runner.run(&[1f32, 2.0]).unwrap(), [21.0, 42.0]);
    assert_eq!(runner.run(&[1f32, 2.0]).unwrap(), [22.0, 44.0]);
}

#[test]
fn a_device_runner_streams_and_trades_state_with_a_runner() {
    let mut vars = new_vars();
    let tokens = Tensor::from([[0, 1, 2, 3, 1, 0], [3, 3, 0, 1, 2, 2]]);
    for (network, x) in
        [(binary_stack(&mut vars), Tensor::random_normal([2, 6, 3], 2)), (with_a_cache(), tokens)]
    {
        let (model, chunk) = (packed(&network, &vars), |start, end| [x.slice(1, start..end)]);
        let wanted = values(&in_chunks(&model, &x, &[2, 1, 2, 1], Model::runner));
        let (mut device, mut host) =
            (DeviceRunner::new(&model, test_device()), runner(&model, 2, 2));
        let mut parts = device.run(&chunk(0, 2)).unwrap();
        let mut twin = device.clone();
        assert_error(device.run(&[x.slice(0, ..1).slice(1, ..1)]), &["another batch size"]);
        parts.extend(device.run(&chunk(2, 3)).unwrap());
        assert_eq!(values(&twin.run(&chunk(2, 3)).unwrap()[0]), values(&parts[1]));

        host.restore_state(&device.save_state().unwrap()).unwrap();
        parts.extend(host.predict(&chunk(3, 5)).unwrap());
        device.restore_state(&host.save_state()).unwrap();
        parts.extend(device.run(&chunk(5, 6)).unwrap());
        assert_eq!(values(&Tensor::concat(&parts, 1)), wanted);
        if x.dtype() == DType::I32 {
            assert_error(device.run(&chunk(0, 1)), &["is full"]);
        }
        device.reset();
        assert_eq!(values(&device.run(&chunk(0, 2)).unwrap()[0]), values(&parts[0]));
    }
}

#[test]
fn what_would_depend_on_the_chunks_is_refused_by_name() {
    let mut vars = new_vars();
    let same = Conv1d::builder(vars.scope("same"), 2, 2, 3).padding(Padding::Same).build();
    let causal = Conv1d::builder(vars.scope("causal"), 1, 1, 2).padding(Padding::Causal).build();
    let refused = |body: &(dyn Fn(&Cx, &Tensor) -> Tensor + Sync), words: &[&str]| {
        assert_error(export_streaming(&of(2, body), &vars), words);
    };
    refused(&|cx, x| same.forward(cx, x), &["`conv`", "`same`", "from one frame to another"]);
    refused(&|_, x| x.mean(1), &["`sum`", "from one frame to another"]);
    refused(&|_, x| x.softmax(1), &["`max`", "from one frame to another"]);
    refused(&|_, x| x.pad(1, 1, 0, 0.0), &["`pad`", "from one frame to another"]);
    refused(&|_, x| x + Tensor::arange(x.dim(1)).unsqueeze(1), &["counts the frames"]);
    refused(&|_, x| x.transpose(1, 2).flatten(1), &["the output", "several times"]);
    let with_the_last = |cx: &Cx, x: &Tensor| {
        let state = cx.state("last", &Tensor::zeros([x.dim(0), 1, 2]));
        let last = x.slice(1, x.dim(1) - 1..);
        cx.carry(state, &last);
        x + last
    };
    refused(&with_the_last, &["`add`", "from one frame to another"]);
    refused(&|cx, x| x + cx.state("lost", &Tensor::from(0.0)).value(), &["`lost`", "Cx::carry"]);
    let with_each_run = |cx: &Cx, x: &Tensor| {
        let cache = cx.cache("runs", DType::F32, [x.dim(0), 9, 2], 1).unwrap();
        let y = x + cache.past().sum(Keep([1]));
        cx.append(cache, &x.slice(1, ..1));
        y
    };
    refused(&with_each_run, &["`runs`", "rows for each run"]);
    let along_channels = |cx: &Cx, x: &Tensor| {
        causal.forward(cx, &x.reshape([x.dim(0) * x.dim(1), 2, 1])).reshape(x.shape())
    };
    refused(&along_channels, &["causal/tail", "follows the length"]);
    let fixed = Network::from_layer(&causal, TensorSpec::batch_of(DType::F32, [4, 1]));
    assert_error(export_streaming(&fixed, &vars), &["axis 1"]);
}

#[test]
fn int8_keeps_the_state() {
    let mut vars = new_vars();
    let conv = Conv1d::builder(vars.scope("conv"), 4, 8, 3).padding(Padding::Causal).build();
    let network = of(4, |cx, x| conv.forward(cx, x));
    let x = Tensor::random_normal([8, 9, 4], 1);
    let exported = export_streaming(&network, &vars).unwrap();
    let (int8, _) = exported.to_int8([Ok(vec![x.clone()])], &Default::default()).unwrap();
    assert_eq!(int8.summary().unwrap().total().weights()[&8], 3 * 4 * 8);
    let streamed = in_chunks(&int8.to_model().unwrap(), &x, &[1, 5, 3], Model::runner);
    assert_close(&streamed, &values(&whole(&network, &vars, &x)), 0.05);
}

#[test]
fn recurrent_layers_and_convolutions_stream_together() {
    let mut vars = new_vars();
    let conv = QuantConv1d::builder(vars.scope("conv"), 3, 8, 3).padding(Padding::Causal).build();
    let gru = QuantGru::builder(vars.scope("gru"), 8, 33).return_sequences(true).build();
    let lstm = QuantLstm::builder(vars.scope("lstm"), 33, 5).return_sequences(true).build();
    let net = Sequential::new().then(conv).then(gru).then(lstm);
    let network = of(3, |cx, x| net.forward(cx, x));
    let (model, x) = (packed(&network, &vars), Tensor::random_normal([2, 9, 3], 1));
    let wanted = values(&whole(&network, &vars, &x));
    assert_eq!(values(&in_chunks(&model, &x, &[1; 9], Model::runner)), wanted);
    assert_eq!(values(&in_chunks(&model, &x, &[4, 5], Model::compact_runner)), wanted);

    let backward = QuantGru::builder(vars.scope("back"), 3, 4).go_backwards(true).build();
    assert_error(export_streaming(&of(3, |cx, x| backward.forward(cx, x)), &vars), &["back"]);
}
