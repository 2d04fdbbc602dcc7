//! The descendants of AlexNet.

use bitgrad_autograd::Regularizer;
use bitgrad_layers::layers::{Activation, Reshape};
use bitgrad_layers::quantizers::{DoReFa, SteSign, UnclippedMagnitudeAwareSign, XnorWeightScale};

use crate::stack::Stack;
use crate::window::{Window, same, valid};

const POOL: Window = valid(3).strides(2);

pub(crate) fn binary_alexnet<'a, 'v>(x: Stack<'a, 'v>, classes: Option<usize>) -> Stack<'a, 'v> {
    let x = x.norms(0.9, 1e-3).without_gamma();
    let x = x.quant_conv_with("conv1", 64, same(11).strides(4), |conv| conv.input_quantizer(None));
    let x = x.max_pool(POOL).norm("norm1");
    let x = x.quant_conv("conv2", 192, same(5)).max_pool(POOL).norm("norm2");
    let x = x.quant_conv("conv3", 384, same(3)).norm("norm3");
    let x = x.quant_conv("conv4", 384, same(3)).norm("norm4");
    let x = x.quant_conv("conv5", 256, same(3)).max_pool(POOL).norm("norm5");
    let Some(classes) = classes else { return x };
    let x = x.flatten();
    let pixel = Reshape::new([1, 1, x.channels()]);
    let x = x.then(pixel).quant_conv("top/conv1", 4096, valid(1)).norm("top/norm1");
    let x = x.quant_conv("top/conv2", 4096, valid(1)).norm("top/norm2");
    x.quant_conv("top/logits", classes, valid(1)).norm("top/norm3").flatten()
}

pub(crate) fn xnor_net<'a, 'v>(x: Stack<'a, 'v>, classes: Option<usize>) -> Stack<'a, 'v> {
    let x = x.quantizers(SteSign::default(), XnorWeightScale).regularizer(Regularizer::l2(5e-7));
    let x = x.norms(0.9, 1e-5).without_gamma().conv("conv1", 96, same(11).strides(4));
    let x = x.norm("conv1_norm").relu().max_pool(POOL).norms(0.9, 1e-4).norm("norm1");
    let x = x.quant_conv("conv2", 256, same(5)).max_pool(POOL).norm("norm2");
    let x = x.quant_conv("conv3", 384, same(3)).norm("norm3");
    let x = x.quant_conv("conv4", 384, same(3)).norm("norm4");
    let x = x.quant_conv("conv5", 256, same(3)).max_pool(POOL).norm("norm5");
    let x = x.quant_conv("conv6", 4096, valid(6)).norm("norm6");
    let Some(classes) = classes else { return x };
    let x = x.quant_conv("top/conv", 4096, valid(1)).norms(0.9, 1e-3).norm("top/norm");
    x.relu().flatten().dense("top/logits", classes, false)
}

pub(crate) fn dorefa_net<'a, 'v>(x: Stack<'a, 'v>, classes: Option<usize>) -> Stack<'a, 'v> {
    let x = x.quantizers(DoReFa::activations(2), UnclippedMagnitudeAwareSign).least_input(0.0);
    let x = x.norms(0.9, 1e-4).without_gamma();
    let x = x.conv_with("conv1", 96, valid(12).strides(4), |conv| conv.use_bias(true));
    let x = x.quant_conv("conv2", 256, same(5)).norm("norm2").max_pool(same(3).strides(2));
    let x = x.quant_conv("conv3", 384, same(3)).norm("norm3").max_pool(same(3).strides(2));
    let x = x.quant_conv("conv4", 384, same(3)).norm("norm4");
    let x = x.quant_conv("conv5", 256, same(3)).norm("norm5").max_pool(POOL);
    let Some(classes) = classes else { return x };
    let x = x.flatten().quant_dense("top/dense1", 4096).norm("top/norm1");
    let x = x.quant_dense("top/dense2", 4096).norm("top/norm2");
    x.then(Activation::Clamp(0.0, 1.0)).dense("top/logits", classes, true)
}
