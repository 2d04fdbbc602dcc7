//! Loads a pretrained ResNet-18 of timm's or torchvision's, and packs it for the runtime.
//!
//! ```sh
//! hf download timm/resnet18.a1_in1k model.safetensors --local-dir resnet18
//! cargo run --release -p bitgrad --example pytorch_resnet18 -- resnet18/model.safetensors
//! ```

use std::path::{Path, PathBuf};

use bitgrad::TorchWeights;
use bitgrad::layers::ZeroPadding;
use bitgrad::prelude::*;
use clap::Parser;

/// Converts a PyTorch ResNet-18.
#[derive(Parser)]
struct Options {
    /// A `.safetensors` file with its weights.
    weights: PathBuf,
    /// Where the packed model is saved.
    #[arg(long, default_value_os_t = std::env::temp_dir().join("resnet18.bnn"))]
    output: PathBuf,
}

/// `Padding::Same` would give the same sizes, but with a stride it puts the windows elsewhere.
fn conv(scope: Scope, [inputs, outputs]: [usize; 2], size: usize, stride: usize) -> Conv2d {
    let conv = Conv2d::builder(scope, inputs, outputs, size).use_bias(false);
    conv.strides(stride).symmetric_padding(size / 2).build()
}

/// With PyTorch's defaults.
fn norm(scope: Scope, channels: usize) -> BatchNorm {
    BatchNorm::builder(scope, channels).epsilon(1e-5).momentum(0.9).build()
}

fn block(mut scope: Scope, inputs: usize, outputs: usize) -> Sequential {
    let stride = outputs / inputs;
    let body = Sequential::new()
        .then(conv(scope.scope("conv1"), [inputs, outputs], 3, stride))
        .then(norm(scope.scope("bn1"), outputs))
        .then(Activation::Relu)
        .then(conv(scope.scope("conv2"), [outputs, outputs], 3, 1))
        .then(norm(scope.scope("bn2"), outputs));
    let mut shortcut = Sequential::new();
    if stride > 1 {
        shortcut.push(conv(scope.scope("shortcut/conv"), [inputs, outputs], 1, stride));
        shortcut.push(norm(scope.scope("shortcut/norm"), outputs));
    }
    Sequential::new().then(Residual::with_shortcut(body, shortcut)).then(Activation::Relu)
}

/// From standardized RGB images to the logits of ImageNet's classes.
fn resnet18(mut scope: Scope) -> Sequential {
    let mut net = Sequential::new()
        .then(conv(scope.scope("conv1"), [3, 64], 7, 2))
        .then(norm(scope.scope("bn1"), 64))
        .then(Activation::Relu)
        // PyTorch's pool ignores its padding. Behind a ReLU, zeros do as well.
        .then(ZeroPadding::new([(1, 1); 2]))
        .then(MaxPool2d::new(3).strides(2));
    for (layer, widths) in (1..).zip([64, 64, 128, 256, 512].windows(2)) {
        net.push(block(scope.scope(format!("layer{layer}/0")), widths[0], widths[1]));
        net.push(block(scope.scope(format!("layer{layer}/1")), widths[1], widths[1]));
    }
    net.then(GlobalAveragePool2d::new()).then(Dense::new(scope.scope("fc"), 512, 1000))
}

/// The network with a file's weights.
pub fn pretrained(weights: &Path) -> Result<(Sequential, Vars)> {
    let mut vars = Vars::new(Device::best(), 0);
    let net = resnet18(vars.scope("net"));
    TorchWeights::new(weights)
        .rename("downsample.0", "shortcut.conv")
        .rename("downsample.1", "shortcut.norm")
        .load(&mut vars, "net")?;
    Ok((net, vars))
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (net, vars) = pretrained(&options.weights)?;
    export(&net, &vars, [224, 224, 3])?.save(&options.output)?;
    println!("saved {}", options.output.display());
    Ok(())
}
