//! Which layer has which builder methods. `api/` cannot list that, so losing one fails to compile here.
//!
//! One method stands for all that share its bound, which `api/` does list.

use bitgrad_autograd::Initializer;
use bitgrad_layers::layers::*;
use bitgrad_layers::quantizers::SteSign;

macro_rules! builders_take {
    ($($float:ty, $quantized:ty: $($method:ident($argument:expr)).+;)+) => {$(
        const _: fn(LayerBuilder<'_, $float>) -> $float =
            |builder| builder$(.$method($argument))+.build();
        const _: fn(LayerBuilder<'_, $quantized>) -> $quantized =
            |builder| builder$(.$method($argument))+.input_quantizer(SteSign::default()).build();
    )+};
}

const ANY: Initializer = Initializer::GlorotUniform;

const _: fn(RecurrentBuilder<'_, Gru>) -> Gru =
    |builder| builder.recurrent_activation(Activation::Sigmoid).reset_after(true).build();
const _: fn(RecurrentBuilder<'_, QuantGru>) -> QuantGru = |builder| {
    builder
        .recurrent_activation(Activation::Sigmoid)
        .reset_after(true)
        .state_quantizer(None)
        .build()
};
const _: fn(RecurrentBuilder<'_, Lstm>) -> Lstm =
    |builder| builder.recurrent_activation(Activation::Sigmoid).unit_forget_bias(true).build();
const _: fn(RecurrentBuilder<'_, QuantLstm>) -> QuantLstm = |builder| {
    builder
        .recurrent_activation(Activation::Sigmoid)
        .unit_forget_bias(true)
        .state_quantizer(None)
        .build()
};
const _: fn(RecurrentBuilder<'_, QuantSimpleRnn>) -> QuantSimpleRnn =
    |builder| builder.state_quantizer(None).build();

builders_take! {
    Dense, QuantDense: kernel_initializer(ANY);
    Conv1d, QuantConv1d:
        kernel_initializer(ANY).strides(1).dilation_rate(1).pad_values(1.0).groups(1);
    Conv2d, QuantConv2d:
        kernel_initializer(ANY).strides(1).dilation_rate(1).pad_values(1.0).groups(1);
    Conv3d, QuantConv3d:
        kernel_initializer(ANY).strides(1).dilation_rate(1).pad_values(1.0).groups(1);
    DepthwiseConv2d, QuantDepthwiseConv2d:
        depth_multiplier(1).strides(1).dilation_rate(1).pad_values(1.0);
    SeparableConv1d, QuantSeparableConv1d:
        depth_multiplier(1).pointwise_initializer(ANY).strides(1).dilation_rate(1).pad_values(1.0);
    SeparableConv2d, QuantSeparableConv2d:
        depth_multiplier(1).pointwise_initializer(ANY).strides(1).dilation_rate(1).pad_values(1.0);
    Conv2dTranspose, QuantConv2dTranspose:
        kernel_initializer(ANY).strides(1).dilation_rate(1).output_padding(0);
    Conv3dTranspose, QuantConv3dTranspose:
        kernel_initializer(ANY).strides(1).dilation_rate(1).output_padding(0);
    LocallyConnected1d, QuantLocallyConnected1d: kernel_initializer(ANY).strides(1);
    LocallyConnected2d, QuantLocallyConnected2d: kernel_initializer(ANY).strides(1);
}
