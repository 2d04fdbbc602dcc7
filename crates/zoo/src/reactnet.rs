use bitgrad_layers::layers::RPRelu;
use bitgrad_layers::quantizers::{ApproxSign, MagnitudeAwareSign};

use crate::stack::Stack;
use crate::window::{same, valid};

/// MobileNet V1's widths and strides.
const BLOCKS: [(usize, usize); 13] = [
    (64, 1),
    (128, 2),
    (128, 1),
    (256, 2),
    (256, 1),
    (512, 2),
    (512, 1),
    (512, 1),
    (512, 1),
    (512, 1),
    (512, 1),
    (1024, 2),
    (1024, 1),
];

pub(crate) fn reactnet_a<'a, 'v>(x: Stack<'a, 'v>, classes: Option<usize>) -> Stack<'a, 'v> {
    let x =
        x.quantizers(ApproxSign, MagnitudeAwareSign::default()).with_thresholds().norms(0.9, 1e-5);
    let mut x = x.conv("stem/conv", 32, same(3).strides(2)).norm("stem/norm");
    for (number, (width, stride)) in (1..).zip(BLOCKS) {
        let (block, inputs) = (x.branch(format_args!("block{number}")), x.channels());
        let body = block
            .branch("spatial")
            .quant_conv("conv", inputs, same(3).strides(stride))
            .norm("norm");
        let mut shortcut = block.branch("shortcut");
        if stride > 1 {
            shortcut = shortcut.average_pool(same(stride).strides(stride));
        }
        let block = block.residual(body, shortcut).named("spatial/activation", RPRelu::new);

        // The paper widens by joining two copies of this block, which is one with a doubled shortcut.
        let body = block.branch("pointwise").quant_conv("conv", width, valid(1)).norm("norm");
        let mut shortcut = block.branch("shortcut");
        if width > inputs {
            shortcut = shortcut.concatenate(block.branch("copy"));
        }
        x = x.chain(block.residual(body, shortcut).named("pointwise/activation", RPRelu::new));
    }
    x.classifier(classes)
}
