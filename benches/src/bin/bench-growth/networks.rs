//! Networks whose graphs are long and whose tensors are small.

use bitgrad::prelude::*;

pub const IMAGE: [usize; 3] = [4, 4, 16];
pub const FEATURES: usize = 64;

/// On one thread, so that a row's time is its work.
pub fn store() -> Vars {
    Vars::new(Device::cpu().threads(1), 0)
}

/// Bi-Real blocks on an [`IMAGE`]: a binary convolution, BatchNorm and a shortcut.
pub fn residual(vars: &mut Vars, blocks: usize) -> impl Layer + use<> {
    let channels = IMAGE[2];
    let block = |index| {
        let mut scope = vars.scope(index);
        let conv = QuantConv2d::builder(scope.scope("conv"), channels, channels, 3)
            .padding(Padding::Same)
            .use_bias(false)
            .build();
        (conv, BatchNorm::new(scope.scope("norm"), channels))
    };
    let blocks: Vec<_> = (0..blocks).map(block).collect();
    Lambda::new(move |cx, x| {
        blocks.iter().fold(x.clone(), |x, (conv, norm)| norm.forward(cx, &conv.forward(cx, &x)) + x)
    })
}

/// A binary cell, unrolled over a projection of `[batch, steps, FEATURES]`.
pub fn recurrent(vars: &mut Vars) -> impl Layer + use<> {
    let projection = Dense::new(vars.scope("projection"), FEATURES, FEATURES);
    let cell = QuantDense::builder(vars.scope("cell"), FEATURES, FEATURES).build();
    Lambda::new(move |cx, x| {
        let x = projection.forward(cx, x);
        let step = |state, t| (cell.forward(cx, &state) / FEATURES as f32 + x.at(1, t)).tanh();
        (1..x.dim(1)).fold(x.at(1, 0), step)
    })
}
