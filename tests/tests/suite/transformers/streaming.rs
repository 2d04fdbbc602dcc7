//! The key-value cache, and the example that writes text through it.

#[expect(dead_code, reason = "its `main` is not called")]
#[path = "../../../../crates/bitgrad/examples/bitnet_text.rs"]
mod bitnet_text;

use allocation_counter::measure;
use bitgrad::export_streaming;
use bitgrad::layers::{MultiHeadAttention, Rotary};
use bitgrad::prelude::*;
use bitgrad::runtime::{DeviceRunner, Model, Runner};
use bitgrad_tests::support::{assert_error, test_device, values};

use super::{assert_agrees, edited, expected, fixture, import, imported, logits};

fn streaming(import: &bitgrad::Import) -> Result<Model> {
    let (model, vars) = imported(import)?;
    export_streaming(model.network(), &vars)?.into_model()
}

fn runner(model: &Model, batch: usize, length: usize) -> Result<Runner> {
    model.with_sizes(&[("length", length)])?.runner(batch)
}

/// The outputs for `[batch, length]` tokens, in runs of these lengths.
fn in_runs(model: &Model, tokens: &Tensor, lengths: &[usize]) -> Result<Tensor> {
    let (batch, mut outputs) = (tokens.dim(0), Vec::new());
    let mut before = runner(model, batch, 1)?;
    for part in tokens.split(1, lengths) {
        let mut now = runner(model, batch, part.dim(1))?;
        now.swap_state(&mut before)?;
        let output = now.run(&part.to_vec::<i32>())?;
        outputs.push(Tensor::new(output, [batch, part.dim(1), output.len() / part.size()])?);
        before = now;
    }
    Ok(Tensor::concat(&outputs, 1))
}

#[test]
fn a_prompt_and_single_tokens_give_the_logits_of_transformers() -> Result<()> {
    for case in ["sharded", "llama"] {
        let (want, model) = (expected(case), streaming(&import(case))?);
        assert_agrees(&in_runs(&model, &want["tokens"], &[5, 1, 1, 2])?, &want["logits"], case);

        let mut runner = DeviceRunner::new(&model, test_device());
        let run = |part: Tensor| Ok(runner.run(&[part])?.swap_remove(0));
        let parts =
            want["tokens"].split(1, [7, 1, 1]).into_iter().map(run).collect::<Result<Vec<_>>>()?;
        assert_agrees(&Tensor::concat(&parts, 1), &want["logits"], case);
    }
    Ok(())
}

#[test]
fn the_blocks_give_the_same_bits_however_a_sequence_is_cut() -> Result<()> {
    let import = import("tied").output_layer("model.norm").cache_capacity(150);
    let tokens = (Tensor::random_uniform([2, 150], 0) * 24.0).cast(DType::I32);
    let streamed = in_runs(&streaming(&import)?, &tokens, &[1, 62, 1, 1, 70, 15])?;
    assert!(test_device().is_gpu() || values(&streamed) == values(&logits(&import, &tokens)?));
    Ok(())
}

#[test]
fn a_bad_token_or_a_full_cache_is_named_and_leaves_the_state() -> Result<()> {
    let model = streaming(&import("tied").cache_capacity(5))?;
    let (mut pairs, mut single) = (runner(&model, 1, 2)?, runner(&model, 1, 1)?);
    pairs.run(&[3, 1])?;
    let before = pairs.save_state();
    assert_error(pairs.run(&[4, 24]), &["embed_tokens", "24", "0..24"]);
    assert_error(pairs.run(&[-1, 4]), &["embed_tokens", "-1"]);
    assert!(pairs.save_state() == before);

    let counted = measure(|| assert!(pairs.run(&[4, 1]).is_ok()));
    assert_eq!(counted.count_total, 0);
    let before = pairs.save_state();
    assert_error(pairs.run(&[5, 9]), &["layers/0/self_attn/keys", "full", "5"]);
    assert!(pairs.save_state() == before);

    pairs.swap_state(&mut single)?;
    let whole = logits(&import("tied"), &Tensor::from([[3, 1, 4, 1, 5]]))?;
    assert_agrees(&Tensor::new(single.run(&[5])?, [1, 24])?, &whole.at(1, 4), "the last logits");
    Ok(())
}

#[test]
fn neither_export_nor_a_runner_copies_the_weights() -> Result<()> {
    const WIDTH: usize = 1024;
    let folder = edited("tied", |config, tensors| {
        config["num_hidden_layers"] = 1.into();
        config["num_key_value_heads"] = config["num_attention_heads"].clone();
        (config["hidden_size"], config["intermediate_size"]) = (WIDTH.into(), WIDTH.into());
        tensors.retain(|name, _| !name.contains("layers.1."));
        for ((name, tensor), seed) in tensors.iter_mut().zip(0..) {
            let mut rng = fastrand::Rng::with_seed(seed);
            *tensor = match tensor.dtype() {
                DType::U8 => {
                    let bytes = (0..WIDTH * WIDTH / 4)
                        .map(|_| rng.u8(..))
                        .map(|it| it & !((it & 0x55) << 1));
                    Tensor::from_vec(bytes.collect(), [WIDTH / 4, WIDTH]).unwrap()
                }
                _ if name.ends_with("norm.weight") => Tensor::ones([WIDTH]),
                _ if name.contains("embed") => Tensor::random_normal([24, WIDTH], seed),
                _ => continue,
            };
        }
    });
    let import = bitgrad::Import::new(folder.path()).output_layer("model.norm");
    let (weights, mut vars) = (7 * WIDTH * WIDTH / 4, Vars::new(Device::cpu(), 0));
    let (imported, mut exported, mut runners) = (import.read(&mut vars)?, None, Vec::new());
    let heap = measure(|| exported = export_streaming(imported.network(), &vars).ok());
    assert!(heap.bytes_current < weights as i64 / 8, "{heap:?}");
    let model = exported.unwrap().into_model()?;
    assert_eq!(model.axis_range("length"), Some(1..=usize::MAX));
    let heap = measure(|| runners.extend([8, 1].map(|length| runner(&model, 1, length))));
    assert!(heap.bytes_current < weights as i64, "{heap:?}");

    // An eager step packs them for each product.
    let tokens = Tensor::from([[3, 1, 4, 1, 5, 9, 2, 6, 5]]);
    let mut whole = Step::eval(|cx, [x]| [imported.network().forward(cx, x)]).eager(true);
    let want = values(&whole.run(&vars, std::slice::from_ref(&tokens))?[0]);
    assert!(values(&in_runs(&model, &tokens, &[8, 1])?) == want);
    Ok(())
}

#[test]
fn positions_go_on_from_run_to_run_and_attention_that_cannot_stream_says_so() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 0);
    let rotary = Network::from_layer(
        Rotary::new(100.0),
        TensorSpec::new(DType::F32, [None, None, Some(1), Some(2)]),
    );
    let mut frames = runner(&export_streaming(&rotary, &vars)?.into_model()?, 1, 1)?;
    for position in [0.0f32, 1.0, 2.0] {
        let turned = Tensor::new(frames.run(&[1.0f32, 0.0])?, [2])?;
        assert_agrees(&turned, &Tensor::from([position.cos(), position.sin()]), "the pair");
    }
    for (name, causal, words) in
        [("ahead", false, "attention"), ("uncached", true, "cache_capacity")]
    {
        let layer = MultiHeadAttention::builder(vars.scope(name), 4, 1, 4).causal(causal).build();
        let network =
            Network::from_layer(layer, TensorSpec::new(DType::F32, [None, None, Some(4)]));
        assert_error(export_streaming(&network, &vars), &[name, words]);
    }
    let cross = MultiHeadAttention::builder(vars.scope("cross"), 4, 1, 4).causal(true);
    let cross = cross.cache_capacity(999).build();
    let frames = TensorSpec::new(DType::F32, [None, None, Some(4)]);
    let network =
        Network::new([frames], ["y"], |cx, [x]| [cross.call(cx, x, &x.repeat(1, 2), None)]);
    assert_error(export_streaming(&network, &vars), &["cross", "a key for each query"]);
    Ok(())
}

/// `losses.txt` is what `benches/peers/torch_bitnet_text.py START 30 1` printed.
#[test]
fn the_example_s_losses_follow_pytorch_s_and_it_writes_past_its_cache() -> Result<()> {
    let recorded = std::fs::read_to_string(fixture("losses.txt"))?;
    let theirs: Vec<f32> =
        recorded.lines().filter_map(|line| line.rsplit(' ').next()?.parse().ok()).collect();
    let (text, mut vars) =
        (bitnet_text::Text::new(&bitnet_text::made_up_text())?, Vars::new(test_device(), 0));
    let (model, mut ours) = (bitnet_text::model(&mut vars, &text), Vec::new());
    bitnet_text::train(&model, &mut vars, &text, 30, |loss| ours.push(loss))?;
    // Weights that round to other codes soon send any two runs apart: a change of 1e-7 in the first
    // weights moves PyTorch's own last losses by 5% either way.
    let is_close = |(ours, theirs): (&f32, &f32)| (ours - theirs).abs() < 1e-3 * theirs;
    assert!(theirs.len() == 30 && ours.iter().zip(&theirs).take(5).all(is_close), "{ours:?}");
    let [ours, theirs] = [ours, theirs].map(|losses| losses[20..].iter().sum::<f32>() / 10.0);
    assert!((ours - theirs).abs() < 0.1 * theirs, "{ours} against {theirs}");

    let network = Network::from_layer(&model, TensorSpec::new(DType::I32, [None, None]));
    let packed = export_streaming(&network, &vars)?.into_model()?;
    let (half, count) = (bitnet_text::CONTEXT / 2, 2 * bitnet_text::CONTEXT);
    let written = bitnet_text::write(&packed, text.tokens[..=half].to_vec(), count)?;
    // Each filling of the cache is one window, on which the network gives all the logits at once.
    let mut whole = Step::eval(|cx, [x]| [model.forward(cx, x)]);
    for (at, draw) in Tensor::random_uniform([count], 0).to_vec().into_iter().enumerate().step_by(9)
    {
        let window = Tensor::new(&written[at - at % half..][..2 * half], [1, 2 * half])?;
        let logits = values(&whole.run(&vars, &[window])?[0].at(1, half + at % half));
        assert_eq!(written[half + 1 + at], bitnet_text::sample(&logits, draw), "character {at}");
    }
    Ok(())
}
