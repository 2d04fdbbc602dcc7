#[expect(dead_code, reason = "its `main` is not called here")]
#[path = "../../../../crates/bitgrad/examples/pytorch_resnet18.rs"]
mod example;

use bitgrad::TorchWeights;
use bitgrad::data::write_safetensors;
use bitgrad::layers::{Conv2dTranspose, DepthwiseConv2d, Embedding, GroupNorm, LayerNorm, PRelu};
use bitgrad_tests::support::{assert_error, state, test_device, values};

use super::*;

/// The network of `small_network` in `record.py`.
fn small() -> (Sequential, Vars) {
    let mut vars = Vars::new(test_device(), 0);
    let mut net = vars.scope("net");
    let depthwise = DepthwiseConv2d::builder(net.scope("body/3"), 4, 3).depth_multiplier(2);
    let depthwise = depthwise.symmetric_padding([1, 0]).build();
    let layers = Sequential::new()
        .then(Conv2d::builder(net.scope("body/0"), 3, 4, 3).strides(2).symmetric_padding(1).build())
        .then(BatchNorm::builder(net.scope("body/1"), 4).epsilon(1e-5).build())
        .then(PRelu::new(net.scope("body/2"), [1, 1, 4]))
        .then(depthwise)
        .then(GroupNorm::builder(net.scope("body/4"), 8, 2).epsilon(1e-5).build())
        .then(Conv2d::builder(net.scope("body/5"), 8, 6, [1, 2]).groups(2).use_bias(false).build())
        .then(Conv2dTranspose::builder(net.scope("body/6"), 6, 2, 2).strides(2).build())
        .then(Flatten::new())
        .then(Dense::new(net.scope("top/dense"), 48, 5))
        .then(LayerNorm::builder(net.scope("top/1"), 5).epsilon(1e-5).build());
    (layers, vars)
}

fn body() -> TorchWeights {
    TorchWeights::new(fixture("small.safetensors")).rename("features", "body")
}

fn whole() -> TorchWeights {
    body().rename("head", "top").rename("top.0", "top/dense")
}

#[test]
fn a_layer_of_each_layout_gives_pytorchs_output() -> Result<()> {
    let (case, (net, mut vars)) = (recorded("small_network"), small());
    whole().after_flatten("head.0", 2).load(&mut vars, "net")?;
    assert_recorded("y", &predict(net, &vars, &floats(&case["x"]))?, &case["y"]);
    Ok(())
}

#[test]
fn an_embedding_keeps_a_row_for_each_token() -> Result<()> {
    let (folder, mut vars) = (tempfile::tempdir()?, Vars::new(test_device(), 0));
    let embedding = Embedding::new(vars.scope("net/words"), 2, 2);
    let file = folder.path().join("table.safetensors");
    write_safetensors(&file, [("words.weight", &Tensor::from([[1.0, 2.0], [3.0, 4.0]]))])?;
    TorchWeights::new(file).load(&mut vars, "net")?;
    assert_eq!(values(&predict(embedding, &vars, &Tensor::from([[1]]))?), [3.0, 4.0]);
    Ok(())
}

#[test]
fn a_part_loads_and_the_rest_keeps_its_values() -> Result<()> {
    let (_, fresh) = small();
    let [mut all, mut part, mut nested] = [(); 3].map(|()| fresh.clone());
    whole().load(&mut all, "net")?;
    body().skip("head").keep("top").load(&mut part, "net")?;
    body().skip("head").rename("body", "").load(&mut nested, "net/body/")?;
    for (var, value) in part.iter() {
        let source = if var.is_under("net/body") { &all } else { &fresh };
        assert_eq!(values(value), values(source.get(var)?), "{var:?}");
    }
    assert!(state(&nested) == state(&part) && state(&part) != state(&fresh));
    Ok(())
}

#[test]
fn half_precision_is_widened_and_a_variables_own_name_is_copied() -> Result<()> {
    let (folder, mut vars) = (tempfile::tempdir()?, Vars::new(test_device(), 0));
    let (path, table) =
        (folder.path().join("own.safetensors"), Tensor::from([[1.0, 2.0], [3.0, 4.0]]));
    write_safetensors(&path, [("a.a.weight", &table.cast(DType::BF16))])?;
    let own = vars.scope("b/b").var("weight", [2, 2]).param();
    TorchWeights::new(&path).rename("a", "b").load(&mut vars, "")?;
    assert_eq!(values(vars.get(&own)?), values(&table));
    Ok(())
}

#[test]
fn whatever_does_not_match_is_named_and_changes_nothing() {
    let (_, mut vars) = small();
    let before = state(&vars);
    let cases: [(TorchWeights, &[&str]); 10] = [
        (body(), &["small.safetensors", "`head.0.bias`", "`net/top/1/beta`", "6 more"]),
        (body().skip("head"), &["`net/top/1/beta` has no tensor"]),
        (whole().keep("top"), &["`head.0.bias` has no variable"]),
        (whole().rename("body.5", "body.6"), &["both go to `net/body/6/kernel`"]),
        (whole().rename("1", "x").rename("4", "1"), &["`net/body/1/moving_mean` has no tensor"]),
        (whole().rename("bod", "body"), &["no tensor matches `bod`"]),
        (whole().skip("fc"), &["no tensor matches `fc`"]),
        (whole().keep("fc"), &["no variable matches `fc`"]),
        (whole().after_flatten("head.0", 5), &["[5, 48]", "5 channels"]),
        (
            whole().rename("0", "x").rename("6", "0").rename("x", "6"),
            &["`features.0.bias` is [4]", "`net/body/6/bias` of [2]"],
        ),
    ];
    for (weights, words) in cases {
        assert_error(weights.load(&mut vars, "net"), words);
    }
    assert_error(whole().load(&mut vars, "model"), &["no variable matches `model`"]);
    assert!(state(&vars) == before);
}

#[test]
#[ignore = "needs BITGRAD_RESNET18, the weights of timm/resnet18.a1_in1k; CI sets it"]
fn a_pretrained_resnet18_gives_pytorchs_logits() -> Result<()> {
    let weights = std::env::var_os("BITGRAD_RESNET18").expect("BITGRAD_RESNET18 is set");
    let (net, vars) = example::pretrained(weights.as_ref())?;
    let pixel = |index: i32| {
        let (y, x, channel) = (index / 3 / 224, index / 3 % 224, index % 3);
        ((x * x + 3 * y * y + 5 * x * y * channel) / 64 % 256 - 128) as f32 / 64.0
    };
    let (image, expected) = (Vec::from_iter((0..224 * 224 * 3).map(pixel)), recorded("resnet18"));
    let logits = predict(&net, &vars, &Tensor::new(&image, [1, 224, 224, 3])?)?;
    assert_recorded("eval mode", &logits, &expected);
    let mut runner = export(&net, &vars, [224, 224, 3])?.to_model()?.runner(1)?;
    assert_recorded("the runtime", &Tensor::new(runner.run(&image)?, [1, 1000])?, &expected);
    Ok(())
}
