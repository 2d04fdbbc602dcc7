//! Trains a residual binary network on Fashion-MNIST, packs it, and tests the packed model.
//!
//! ```sh
//! cargo run --release -p bitgrad --example fashion_mnist
//! cargo run --release -p bitgrad --example fashion_mnist -- --data /usr/share/datasets/fashion-mnist --epochs 5
//! cargo run --release -p bitgrad --example fashion_mnist -- --int8
//! ```

use std::path::{Path, PathBuf};

use bitgrad::data::{self, Batches};
use bitgrad::prelude::*;
use bitgrad::runtime::Model;
use bitgrad::{Error, ErrorKind, Int8Options};
use clap::Parser;

/// Trains a binary network on Fashion-MNIST.
#[derive(Parser)]
pub struct Options {
    /// A folder with the four IDX files, gzipped or not. The default is a bundled sample.
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/data/fashion-mnist"))]
    pub data: PathBuf,
    /// Passes over the training images.
    #[arg(long, default_value_t = 6)]
    pub epochs: usize,
    /// Where the packed model is saved.
    #[arg(long, default_value_os_t = std::env::temp_dir().join("fashion_mnist.bnn"))]
    pub output: PathBuf,
    /// Also saves the model with its float layers in int8, beside the other, and tests it.
    #[arg(long)]
    pub int8: bool,
}

fn batch_norm(scope: Scope, channels: usize) -> BatchNorm {
    BatchNorm::builder(scope, channels).momentum(0.9).build()
}

/// Four blocks of `x + BatchNorm(ReLU(binary convolution(x)))`.
fn binary_stage(mut scope: Scope, channels: usize) -> Sequential {
    let mut stage = Sequential::new();
    for index in 0..4 {
        let mut block = scope.scope(index);
        let conv = QuantConv2d::builder(block.scope("conv"), channels, channels, 3)
            .padding(Padding::Same)
            .pad_values(1.0)
            .use_bias(false)
            .build();
        let norm = batch_norm(block.scope("norm"), channels);
        stage.push(Residual::new(Sequential::new().then(conv).then(Activation::Relu).then(norm)));
    }
    stage
}

/// From pixels to the logits of ten classes.
pub fn network(mut net: Scope) -> Sequential {
    Sequential::new()
        .then(Lambda::new(|_, pixels| pixels.cast(DType::F32) / 127.5 - 1.0))
        .then(
            Conv2d::builder(net.scope("stem"), 1, 64, 3)
                .padding(Padding::Same)
                .use_bias(false)
                .build(),
        )
        .then(MaxPool2d::new(2))
        .then(batch_norm(net.scope("stem_norm"), 64))
        .then(binary_stage(net.scope("stage1"), 64))
        .then(Activation::Relu)
        .then(MaxPool2d::new(2))
        .then(Conv2d::builder(net.scope("widen"), 64, 128, 1).use_bias(false).build())
        .then(batch_norm(net.scope("widen_norm"), 128))
        .then(binary_stage(net.scope("stage2"), 128))
        .then(Activation::Relu)
        .then(GlobalAveragePool2d::new())
        .then(Dense::new(net.scope("head"), 128, 10))
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (train, test) = data::mnist(&options.data)?;
    println!("{} training and {} test images", train.len(), test.len());
    let (batches, test_batches) = (train.shuffled(0).batches(128), test.batches(250));

    let mut vars = Vars::new(Device::best(), 42);
    let net = network(vars.scope("net"));
    let params = vars.params("net");
    let steps = options.epochs * batches.len();
    let adam = Adam::new(&mut vars, &params, Cosine::new(1e-2, steps as u64));
    Trainer::new(&net, cross_entropy, &adam)
        .metric("accuracy", accuracy)
        .validation(&test_batches)
        .fit(&mut vars, &batches, options.epochs)?;
    pack_and_test(&net, &vars, &test_batches, &options.output)?;
    if options.int8 {
        let output = options.output.with_extension("int8.bnn");
        test_int8(&net, &vars, &train.shuffled(1).take(500).batches(100), &test_batches, &output)?;
    }
    Ok(())
}

/// Saves the model with int8 in its float layers, calibrated on `samples`, and prints its accuracy.
pub fn test_int8(
    net: &Sequential,
    vars: &Vars,
    samples: &Batches,
    test: &Batches,
    output: &Path,
) -> Result<()> {
    let samples = samples.into_iter().map(|batch| Ok(vec![batch?[0].cast(DType::F32)]));
    let (packed, report) = export(net, vars, [28, 28, 1])?.to_int8(samples, &Int8Options::new())?;
    packed.save(output)?;
    let model = Model::load(output)?;
    println!("{report}");
    println!("saved {} ({} KiB)", output.display(), model.as_bytes().len() / 1024);

    let mut correct = 0.0;
    for batch in test {
        let batch = batch?;
        let (pixels, labels) = (&batch[0], &batch[1]);
        let mut runner = model.runner(pixels.dim(0))?;
        let logits = Tensor::new(runner.run(&pixels.to_vec::<f32>())?, [pixels.dim(0), 10])?;
        correct += logits.argmax(-1).equal(labels).sum(..).item::<f64>();
    }
    println!("int8 test accuracy: {:.2}%", 100.0 * correct / test.samples() as f64);
    Ok(())
}

/// Saves the packed model, checks it against eval mode, and prints its accuracy.
pub fn pack_and_test(net: &Sequential, vars: &Vars, test: &Batches, output: &Path) -> Result<()> {
    // The runtime has the CPU's bits. A GPU adds floats in another order.
    let vars = &vars.to_device(Device::cpu());
    export(net, vars, [28, 28, 1])?.save(output)?;
    let model = Model::load(output)?;
    println!("saved {} ({} KiB)", output.display(), model.as_bytes().len() / 1024);

    let mut eval = Step::eval(|cx, [pixels, _labels]| [net.forward(cx, pixels)]);
    let mut correct = 0.0;
    for batch in test {
        let batch = batch?;
        let (pixels, labels) = (&batch[0], &batch[1]);
        let mut runner = model.runner(pixels.dim(0))?;
        let packed = runner.run(&pixels.to_vec::<f32>())?;
        let logits = &eval.run(vars, &batch)?[0];
        if !packed
            .iter()
            .map(|logit| logit.to_bits())
            .eq(logits.to_vec().into_iter().map(f32::to_bits))
        {
            return Err(Error::new(ErrorKind::Mismatch, "the packed logits are not eval mode's"));
        }
        let packed = Tensor::new(packed, logits.shape())?;
        correct += packed.argmax(-1).equal(labels).sum(..).item::<f64>();
    }
    println!("the packed logits equal eval mode's, bit for bit");
    println!("packed test accuracy: {:.2}%", 100.0 * correct / test.samples() as f64);
    Ok(())
}
