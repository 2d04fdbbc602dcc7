//! What the tape keeps for the backward pass of quantized layers.

use bitgrad::prelude::*;
use bitgrad::quantizers::{DoReFa, Quantizer, SteTern};
use bitgrad_autograd::internal::{Execution, pass};
use bitgrad_tests::support::test_device;

/// The bytes saved for each element of the input, in bits, for a stack of `depth` blocks.
fn bits_saved(depth: usize, execution: fn() -> Execution, block: fn(Scope) -> Sequential) -> f64 {
    let saved = |batch: usize| {
        let mut vars = Vars::new(test_device(), 0);
        let shift = vars.scope("shift").var("value", []).param();
        let net =
            (0..depth).fold(Sequential::new(), |net, index| net.then(block(vars.scope(index))));
        let params = vars.params("");
        let step = Step::new(|cx, [x]| {
            let loss = net.forward(cx, &(x + cx.read(&shift))).sum(..);
            [cx.gradients(&loss, &params).global_norm()]
        });
        pass(&step, &vars, &[Tensor::random_normal([batch, 4, 4, 32], 1)], execution())
            .unwrap()
            .saved_bytes
    };
    // The difference leaves out weights and statistics, which do not grow with the batch.
    (saved(3) - saved(2)) as f64 * 8.0 / (4 * 4 * 32 * depth) as f64
}

fn conv(scope: &mut Scope) -> QuantConv2d {
    QuantConv2d::builder(scope.scope("conv"), 32, 32, 3).padding(Padding::Same).build()
}

#[test]
fn a_binary_block_saves_two_bits_for_each_activation() {
    let blocks: [fn(Scope) -> Sequential; 3] = [
        |mut scope| {
            Sequential::new().then(conv(&mut scope)).then(BatchNorm::new(scope.scope("bn"), 32))
        },
        |mut scope| {
            let pool = MaxPool2d::new(2).strides(1).padding(Padding::Same);
            Sequential::new()
                .then(conv(&mut scope))
                .then(pool)
                .then(BatchNorm::new(scope.scope("bn"), 32))
        },
        |mut scope| {
            let body = Sequential::new().then(conv(&mut scope)).then(Activation::Relu);
            Sequential::new().then(Residual::new(body.then(BatchNorm::new(scope.scope("bn"), 32))))
        },
    ];
    for block in blocks {
        assert_eq!(bits_saved(3, || Execution::Eager, block), 2.0);
        assert_eq!(bits_saved(3, || Execution::Captured, block), 2.0);
    }
}

#[test]
fn a_multi_bit_block_saves_its_codes_and_one_bit() {
    fn block(mut scope: Scope, input: impl Quantizer, kernel: impl Quantizer) -> Sequential {
        let conv = QuantConv2d::builder(scope.scope("conv"), 32, 32, 3).padding(Padding::Same);
        let conv = conv.input_quantizer(input).kernel_quantizer(kernel).build();
        Sequential::new().then(conv).then(BatchNorm::new(scope.scope("bn"), 32))
    }
    type Block = fn(Scope) -> Sequential;
    let blocks: [(Block, f64); 3] = [
        (|scope| block(scope, SteTern::default(), SteTern::default()), 3.0),
        (|scope| block(scope, DoReFa::activations(4), SteSign::default()), 5.0),
        // The weights' zero point takes one float for each position's 32 channels.
        (|scope| block(scope, DoReFa::activations(8), DoReFa::weights(4)), 10.0),
    ];
    for (block, bits) in blocks {
        assert_eq!(bits_saved(3, || Execution::Eager, block), bits);
        assert_eq!(bits_saved(3, || Execution::Captured, block), bits);
    }
}
