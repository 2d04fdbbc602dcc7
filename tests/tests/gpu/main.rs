//! The facade on a GPU. Every test here fails without one, unless it is emulated.

mod compiler;
#[cfg(feature = "emulator")]
mod emulated;
mod odd_values;
mod packed;
mod parity;
mod passes;
mod scan;
mod training;

use bitgrad::prelude::*;

fn gpu() -> Device {
    Device::cuda(0).unwrap_or_else(|error| panic!("there is no usable GPU: {error}"))
}

/// A float stem, two residual binary blocks and a float head, for 8x8 images and 3 classes.
fn residual_net(device: Device) -> (Vars, Sequential) {
    let mut vars = Vars::new(device, 5);
    let mut net = vars.scope("net");
    let mut model = Sequential::new()
        .then(Conv2d::builder(net.scope("stem"), 3, 32, 3).padding(Padding::Same).build())
        .then(MaxPool2d::new(2));
    for index in 0..2 {
        let mut block = net.scope(index);
        let conv = QuantConv2d::builder(block.scope("conv"), 32, 32, 3)
            .padding(Padding::Same)
            .use_bias(false)
            .build();
        let norm = BatchNorm::builder(block.scope("norm"), 32).build();
        model.push(Residual::new(Sequential::new().then(conv).then(Activation::Relu).then(norm)));
    }
    let model = model.then(GlobalAveragePool2d::new()).then(Dense::new(net.scope("head"), 32, 3));
    (vars, model)
}

fn batch(rows: usize, seed: u64) -> [Tensor; 2] {
    let labels = (Tensor::random_uniform([rows], seed) * 3.0).cast(DType::I32);
    [Tensor::random_normal([rows, 8, 8, 3], seed), labels]
}

fn training_step(vars: &mut Vars, model: Sequential) -> Step<'static> {
    let params = vars.params("net");
    let adam = Adam::new(vars, &params, Cosine::new(1e-2, 100));
    Step::new(move |cx, [x, y]| {
        let loss = cross_entropy(&model.forward(cx, x), y);
        adam.update(cx, &cx.gradients(&loss, &params));
        cx.metric("loss", &loss);
        [loss]
    })
}
