//! ReActNet's recipe on Fashion-MNIST. A float teacher learns the labels. A student learns the
//! teacher's outputs, first with binary activations, and then with binary weights too.
//!
//! Each epoch reports on a validation split, by which to choose settings. The test set is used once.
//!
//! ```sh
//! cargo run --release -p bitgrad --example two_stage -- --data /usr/share/datasets/fashion-mnist
//! ```

#[expect(dead_code, reason = "it has a `main` of its own")]
#[path = "fashion_mnist.rs"]
mod fashion_mnist;

use std::path::PathBuf;

use bitgrad::callbacks::each_epoch;
use bitgrad::losses::{cross_entropy_smoothed, distillation};
use bitgrad::prelude::*;
use bitgrad::schedules::Linear;
use bitgrad::{data, recompute_batch_norm};
use clap::Parser;

/// Trains a binary network on Fashion-MNIST in two stages, from a float teacher.
#[derive(Parser)]
struct Options {
    /// A folder with the four IDX files, gzipped or not. The default is a bundled sample.
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/data/fashion-mnist"))]
    data: PathBuf,
    /// Epochs of the float teacher.
    #[arg(long, default_value_t = 18)]
    teacher_epochs: usize,
    /// Epochs with binary activations and float weights.
    #[arg(long, default_value_t = 3)]
    activation_epochs: usize,
    /// Epochs with both binary.
    #[arg(long, default_value_t = 24)]
    weight_epochs: usize,
    /// Images in each step.
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u16).range(2..))]
    batch_size: u16,
    /// Where the packed model is saved.
    #[arg(long, default_value_os_t = std::env::temp_dir().join("two_stage.bnn"))]
    output: PathBuf,
}

/// What the student's convolutions multiply their binary inputs by.
#[derive(Clone, Copy)]
enum Weights {
    Float,
    Binary,
}

fn batch_norm(scope: Scope, channels: usize) -> BatchNorm {
    BatchNorm::builder(scope, channels).momentum(0.9).build()
}

fn float_conv(mut scope: Scope, inputs: usize, outputs: usize, size: usize) -> Sequential {
    let conv = Conv2d::builder(scope.scope("conv"), inputs, outputs, size);
    let conv = conv.padding(Padding::Same).use_bias(false).build();
    Sequential::new().then(conv).then(batch_norm(scope.scope("norm"), outputs))
}

/// Two float convolutions, each with a ReLU.
fn float_stage(mut scope: Scope, inputs: usize, outputs: usize) -> Sequential {
    Sequential::new()
        .then(float_conv(scope.scope(0), inputs, outputs, 3).then(Activation::Relu))
        .then(float_conv(scope.scope(1), outputs, outputs, 3).then(Activation::Relu))
}

/// A 1x1 float convolution, and four blocks of `x + BatchNorm(ReLU(convolution(sign(x))))`.
fn binary_stage(mut scope: Scope, inputs: usize, outputs: usize, weights: Weights) -> Sequential {
    let mut stage = float_conv(scope.scope("widen"), inputs, outputs, 1);
    for index in 0..4 {
        let mut block = scope.scope(index);
        let conv = QuantConv2d::builder(block.scope("conv"), outputs, outputs, 3)
            .padding(Padding::Same)
            .pad_values(1.0)
            .use_bias(false);
        let conv = match weights {
            // Decay keeps the weights small, so that their signs can still flip in the next stage.
            Weights::Float => conv.kernel_quantizer(None).kernel_regularizer(Regularizer::l2(5e-6)),
            Weights::Binary => conv,
        };
        let body = Sequential::new().then(conv.build()).then(Activation::Relu);
        stage.push(Residual::new(body.then(batch_norm(block.scope("norm"), outputs))));
    }
    stage.then(Activation::Relu)
}

/// From pixels to 14x14 features. A binary network keeps its stem in float, so the student takes
/// the teacher's as it is.
fn stem(scope: Scope) -> Sequential {
    Sequential::new()
        .then(Lambda::new(|_, pixels| pixels.cast(DType::F32) / 127.5 - 1.0))
        .then(float_stage(scope, 1, 32))
        .then(MaxPool2d::new(2))
}

/// From the stem's features to logits.
fn body(mut scope: Scope, stage: impl Fn(Scope, usize, usize) -> Sequential) -> Sequential {
    stage(scope.scope("stage1"), 32, 64)
        .then(MaxPool2d::new(2))
        .then(stage(scope.scope("stage2"), 64, 128))
        .then(GlobalAveragePool2d::new())
        .then(Dense::new(scope.scope("head"), 128, 10))
}

struct Split {
    train: Batches,
    validation: Batches,
}

impl Split {
    fn fit(&self, stage: &str, trainer: Trainer, vars: &mut Vars, epochs: usize) -> Result<()> {
        let print = each_epoch(|run| {
            let history = run.history();
            println!("{stage}, epoch {}: {}", history.len(), history.epochs()[history.len() - 1]);
            Ok(())
        });
        let mut trainer = trainer.validation(&self.validation).callback(print);
        trainer.fit(vars, &self.train, epochs).map(drop)
    }

    fn steps(&self, epochs: usize) -> u64 {
        (epochs * self.train.len()) as u64
    }
}

fn train_teacher(data: &Split, epochs: usize) -> Result<Checkpoint> {
    let mut vars = Vars::new(Device::best(), 42);
    let teacher = stem(vars.scope("teacher/stem")).then(body(vars.scope("teacher"), float_stage));
    let params = vars.params("teacher");
    let rate = Linear::new(5e-3, 0.0, data.steps(epochs));
    let adam = AdamW::new(&mut vars, &params, rate).weight_decay(0.1);
    let loss = |logits: &Tensor, labels: &Tensor| cross_entropy_smoothed(logits, labels, 0.05);
    let trainer = Trainer::new(&teacher, loss, adam).metric("accuracy", accuracy);
    data.fit("teacher", trainer, &mut vars, epochs)?;
    Checkpoint::new(&vars)
}

/// One stage of the student, which starts from all the networks that `earlier` has.
fn distil(
    data: &Split,
    earlier: &Checkpoint,
    weights: Weights,
    epochs: usize,
) -> Result<(Sequential, Vars)> {
    let mut vars = Vars::new(Device::best(), 42);
    let stem = stem(vars.scope("teacher/stem"));
    let stem = Lambda::new(move |cx, images| cx.frozen(|cx| stem.forward(cx, images)));
    let teacher = body(vars.scope("teacher"), float_stage);
    // Its variables have the same paths with either kind of weights.
    let student = body(vars.scope("student"), |scope, inputs, outputs| {
        binary_stage(scope, inputs, outputs, weights)
    });
    // The random key brings the count of epochs, so that each stage sees new orders and crops.
    earlier.restore_part(&mut vars, "bitgrad")?;
    earlier.restore_part(&mut vars, "teacher")?;
    let (stage, rate) = match weights {
        Weights::Float => ("binary activations", 5e-3),
        Weights::Binary => {
            earlier.restore_part(&mut vars, "student")?;
            ("binary weights", 5e-3)
        }
    };
    let params = vars.params("student");
    let adam = Adam::new(&mut vars, &params, Linear::new(rate, 0.0, data.steps(epochs)));

    let learn = Step::new(|cx, [images, _labels]| {
        let features = stem.forward(cx, images);
        let targets = cx.frozen(|cx| teacher.forward(cx, &features));
        let loss = distillation(&student.forward(cx, &features), &targets, 2.0);
        adam.update(cx, &cx.gradients(&loss, &params));
        cx.metric("loss", &loss);
        []
    });
    let examine = Step::eval(|cx, [images, labels]| {
        cx.metric("accuracy", &accuracy(&student.forward(cx, &stem.forward(cx, images)), labels));
        []
    });
    data.fit(stage, Trainer::from_steps(learn, examine), &mut vars, epochs)?;
    Ok((Sequential::new().then(stem).then(student), vars))
}

/// The fully binary student. A twelfth of `images` is held out for validation.
fn train(images: &Data, options: &Options) -> Result<(Sequential, Vars)> {
    let (validation, train) = images.shuffled(0).split(images.len() / 12);
    println!("{} training and {} validation images", train.len(), validation.len());
    let size = options.batch_size.into();
    let augmented =
        train.random_crop([28, 28], 1, 0).random_flip(0).random_erase(0.25, 0.02..=0.2, 0);
    let data = Split { train: augmented.batches(size), validation: validation.batches(250) };

    let taught = train_teacher(&data, options.teacher_epochs)?;
    let (_, vars) = distil(&data, &taught, Weights::Float, options.activation_epochs)?;
    let (net, mut vars) =
        distil(&data, &Checkpoint::new(&vars)?, Weights::Binary, options.weight_epochs)?;
    // The moving statistics are those of the last few batches alone.
    recompute_batch_norm(&net, &mut vars, &augmented.take(10_000).batches(size))?;
    Ok((net, vars))
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (images, test) = data::mnist(&options.data)?;
    let (net, vars) = train(&images, &options)?;
    fashion_mnist::pack_and_test(&net, &vars, &test.batches(250), &options.output)
}
