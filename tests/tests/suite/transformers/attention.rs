//! The op and the layer.

use allocation_counter::measure;
use bitgrad::layers::{MultiHeadAttention, Rotary};
use bitgrad::prelude::*;
use bitgrad::{AttentionOptions, grad, try_ops};
use bitgrad_tests::support::{assert_error, both_modes, test_device};

use super::{assert_agrees, recorded};

#[test]
fn two_derivatives_are_those_of_pytorch() {
    let want = recorded("attention.safetensors");
    let options =
        AttentionOptions::default().causal(true).mask(&want["padding"].reshape([2, 1, 1, 7]));
    let operands = ["q", "k", "v"].map(|name| &want[name]);
    assert_agrees(&want["q"].attention(&want["k"], &want["v"], &options), &want["y"], "y");

    let first = |[q, k, v]: [&Tensor; 3]| {
        grad(|[q, k, v]| q.attention(k, v, &options).square().sum(..), [q, k, v]).1
    };
    let squares =
        |all: [Tensor; 3]| all.iter().fold(Tensor::from(0.0), |sum, x| sum + x.square().sum(..));
    let (_, second) = grad(|[q, k, v]| squares(first([q, k, v])), operands);
    for ((first, second), name) in first(operands).iter().zip(&second).zip(["q", "k", "v"]) {
        assert_agrees(first, &want[&format!("d{name}")], name);
        assert_agrees(second, &want[&format!("dd{name}")], name);
    }
}

#[test]
fn the_layer_attends_to_a_padded_source_as_pytorch_does() -> Result<()> {
    let (want, mut vars) = (recorded("attention.safetensors"), Vars::new(test_device(), 0));
    let layer = MultiHeadAttention::builder(vars.scope("layer"), 8, 2, 4).source_width(5).build();
    for param in vars.params("layer") {
        vars.set(&param, &want[param.path()])?;
    }
    let step = Step::eval(|cx, [x, source, mask]| [layer.call(cx, x, source, Some(mask))]);
    for mut step in both_modes(&step) {
        let got = step.run(&vars, &["x", "source", "padding"].map(|name| want[name].clone()))?;
        assert_agrees(&got[0], &want["attended"], "the result");
    }
    Ok(())
}

#[test]
fn a_training_step_takes_memory_in_proportion_to_the_length() {
    let peak = |length: usize, eager: bool| {
        // Allocations are counted for this thread, so the kernels must run on it.
        let mut vars = Vars::new(Device::cpu().threads(1), 0);
        let layer = MultiHeadAttention::builder(vars.scope("layer"), 4, 1, 4);
        let (layer, params) =
            (layer.causal(true).rotary(Rotary::new(1e4)).build(), vars.params(""));
        let step = Step::new(|cx, [x, mask]| {
            [cx.gradients(&layer.call(cx, x, x, Some(mask)).sum(..), &params).global_norm()]
        });
        let batch =
            [Tensor::random_normal([1, length, 4], 0), Tensor::ones([1, length]).cast(DType::Bool)];
        measure(|| drop(step.eager(eager).run(&mut vars, &batch).unwrap())).bytes_max
    };
    for eager in [true, false] {
        // One bit for each score would be more.
        let bytes = peak(8192, eager);
        assert!(bytes < 8192 * 8192 / 8, "{bytes} bytes");
    }
}

#[test]
fn scores_that_overflow_are_not_hidden_by_a_sign() {
    let step = Step::eval(|_, [x]| {
        let large = x * 1e3;
        [large.attention(&large, x, &AttentionOptions::default()).cast(DType::Bit)]
    });
    for mut step in both_modes(&step) {
        let x = Tensor::full([1, 2, 1, 4], 1e17);
        assert_error(step.run(&Vars::new(test_device(), 0), &[x]), &["`attention`", "NaN"]);
    }
}

#[test]
fn mistakes_are_named() {
    let (x, options) = (Tensor::ones([1, 2, 4, 6]), AttentionOptions::default);
    let attend =
        |keys: &Tensor, options: AttentionOptions| try_ops(|| x.attention(keys, keys, &options));
    assert_error(attend(&Tensor::ones([1, 2, 3, 6]), options()), &["4 heads", "3 of keys"]);
    assert_error(attend(&Tensor::ones([2, 6]), options()), &["[batch, S, groups, D]", "[2, 6]"]);
    assert_error(attend(&x, options().mask(&Tensor::ones([2, 2]))), &["the mask is f32"]);
    let mask = Tensor::ones([3, 2]).cast(DType::Bool);
    assert_error(attend(&x, options().mask(&mask)), &["the mask [1, 1, 3, 2]"]);
    assert_error(attend(&x, options().past(&x, &x, &Tensor::from(3))), &["3", "0..3"]);
    let cached = options().past(&x, &x, &Tensor::from(1));
    assert_error(
        try_ops(|| grad(|[q]| q.attention(&x, &x, &cached).sum(..), [&x])),
        &["cache", "gradient"],
    );

    let mut vars = Vars::new(Device::cpu(), 0);
    MultiHeadAttention::builder(vars.scope("layer"), 8, 2, 3).rotary(Rotary::new(1e4)).build();
    assert_error(vars.check(), &["layer", "even head width"]);
}
