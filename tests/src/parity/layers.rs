//! The tables of layers and quantizers. Their values are held against Larq's by their own crate.

use bitgrad::layers::*;
use bitgrad::prelude::*;
use bitgrad::quantizers::*;

use super::{Case, normal};

fn row<L: Layer + 'static>(name: &str, input: &[usize], build: fn(Scope) -> L) -> Case {
    Case::layer(name, build).on([normal(input, 1)])
}

/// The rows of a float layer and of its quantized twin, with the same settings.
macro_rules! twins {
    ($float:ident $quant:ident $input:expr, ($($argument:expr),+) $($settings:tt)*) => {
        [
            row(stringify!($float), &$input, |s| $float::builder(s, $($argument),+) $($settings)*.build()),
            row(stringify!($quant), &$input, |s| $quant::builder(s, $($argument),+) $($settings)*.build()),
        ]
    };
}

const SEQUENCE: &[usize] = &[2, 5, 3];
const IMAGE: &[usize] = &[2, 5, 4, 3];
const VOLUME: &[usize] = &[2, 3, 4, 3, 2];

/// A residual block of a binarized network, whose backward pass recomputes the sums.
fn block(mut scope: Scope, channels: usize) -> impl Layer + use<> {
    let conv = QuantConv2d::builder(scope.scope("conv"), channels, channels, 3);
    let conv = conv.padding(Padding::Same).pad_values(1.0).use_bias(false).build();
    let pool = MaxPool2d::new(2).strides(1).padding(Padding::Same);
    let norm = BatchNorm::new(scope.scope("norm"), channels);
    Residual::new(Sequential::new().then(conv).then(Activation::Relu).then(pool).then(norm))
}

pub fn layers() -> Vec<Case> {
    use Padding::{Causal, Same};
    let products = [
        twins!(Dense QuantDense [3, 33], (33, 17).activation(Activation::Tanh)),
        twins!(Conv1d QuantConv1d SEQUENCE, (3, 4, 2).padding(Causal).dilation_rate(2)),
        twins!(Conv2d QuantConv2d [2, 4, 3, 6], (6, 4, 3).padding(Same).strides(2).groups(2)),
        twins!(Conv3d QuantConv3d VOLUME, (2, 3, 2).padding(Same).pad_values(1.0)),
        twins!(DepthwiseConv2d QuantDepthwiseConv2d IMAGE, (3, 3).padding(Same).depth_multiplier(2)),
        twins!(SeparableConv1d QuantSeparableConv1d SEQUENCE, (3, 4, 2)),
        twins!(SeparableConv2d QuantSeparableConv2d IMAGE, (3, 4, 2).strides(2)),
        twins!(Conv2dTranspose QuantConv2dTranspose IMAGE, (3, 2, 3).strides(2).output_padding(1)),
        twins!(Conv3dTranspose QuantConv3dTranspose VOLUME, (2, 3, 2).padding(Same)),
        twins!(LocallyConnected1d QuantLocallyConnected1d SEQUENCE, (5, 3, 4, 2)),
        twins!(LocallyConnected2d QuantLocallyConnected2d IMAGE, ([5, 4], 3, 2, 2).strides(2)),
    ];
    let others = [
        row("Dense with penalties", &[3, 5], |s| {
            let dense = Dense::builder(s, 5, 4).kernel_regularizer(Regularizer::l1_l2(0.1, 0.2));
            dense.activity_regularizer(Regularizer::l2(0.1)).build()
        }),
        row("QuantDense that is not trainable", &[3, 5], |s| {
            let input = Lsq::activations(4).initial_step(0.25);
            QuantDense::builder(s, 5, 4).input_quantizer(input).trainable(false).build()
        }),
        row("QuantConv2d with symmetric padding", IMAGE, |s| {
            QuantConv2d::builder(s, 3, 2, 3).strides(2).symmetric_padding([1, 2]).build()
        }),
        row("BatchNorm", IMAGE, |s| BatchNorm::new(s, 3)).on([normal([40, 3], 1) + 5.0]),
        row("BatchNorm without scale or centre", IMAGE, |s| {
            BatchNorm::builder(s, 3).scale(false).center(false).build()
        }),
        row("WithSoftmax", IMAGE, |s| WithSoftmax::new(Dense::new(s, 3, 2))),
        row("Frozen", IMAGE, |s| Frozen::new(BatchNorm::builder(s, 3).trainable(false).build())),
        row("LayerNorm", IMAGE, |s| LayerNorm::new(s, [4, 3])),
        row("GroupNorm", &[2, 3, 2, 6], |s| GroupNorm::new(s, 6, 2)),
        row("PRelu", IMAGE, |s| PRelu::new(s, 3)),
        row("RPRelu", IMAGE, |s| RPRelu::new(s, 3)),
        row("Dropout", IMAGE, |_| Dropout::new(0.25)),
        row("Dropout of channels", IMAGE, |_| Dropout::spatial(0.5)),
        row("MaxPool1d", SEQUENCE, |_| MaxPool1d::new(2)),
        row("MaxPool2d", IMAGE, |_| MaxPool2d::new(3).strides(2).padding(Same)),
        row("MaxPool3d", VOLUME, |_| MaxPool3d::new(2).strides(1)),
        row("AveragePool1d", SEQUENCE, |_| AveragePool1d::new(2)),
        row("AveragePool2d", IMAGE, |_| AveragePool2d::new(3).strides(2).padding(Same)),
        row("AveragePool3d", VOLUME, |_| AveragePool3d::new(2).strides(1)),
        row("GlobalMaxPool1d", SEQUENCE, |_| GlobalMaxPool1d::new()),
        row("GlobalMaxPool2d", IMAGE, |_| GlobalMaxPool2d::new().keepdims(true)),
        row("GlobalMaxPool3d", VOLUME, |_| GlobalMaxPool3d::new()),
        row("GlobalAveragePool1d", SEQUENCE, |_| GlobalAveragePool1d::new()),
        row("GlobalAveragePool2d", IMAGE, |_| GlobalAveragePool2d::new().keepdims(true)),
        row("GlobalAveragePool3d", VOLUME, |_| GlobalAveragePool3d::new()),
        row("Flatten", IMAGE, |_| Flatten::new()),
        row("Reshape", IMAGE, |_| Reshape::new([Some(6), None])),
        row("Permute", IMAGE, |_| Permute::new([3, 1, 2])),
        row("ZeroPadding", IMAGE, |_| ZeroPadding::new([(1, 0), (2, 1)])),
        row("Cropping", IMAGE, |_| Cropping::new([(1, 0), (1, 1)])),
        row("UpSampling", IMAGE, |_| UpSampling::nearest([2, 3])),
        row("UpSampling, bilinear", IMAGE, |_| UpSampling::bilinear(2)),
        row("Resizing", IMAGE, |_| Resizing::new([3, 7], bitgrad::Interpolation::Bilinear)),
        row("Quantize", IMAGE, |s| Quantize::new(s, 3, RSign::default())),
        row("Lambda", IMAGE, |_| Lambda::new(|_, x| x * x.sigmoid())),
        row("Network", IMAGE, |s| {
            let dense = Dense::new(s, 3, 2);
            Lambda::new(move |cx, x| {
                let input = TensorSpec::batch_of(x.dtype(), &x.shape()[1..]);
                Network::from_layer(&dense, input).forward(cx, x)
            })
        }),
        row("Residual", &[2, 3, 3, 17], |s| block(s, 17)),
        Case::layer("Sequential", |mut s| {
            Sequential::new().then(block(s.scope("first"), 33)).then(block(s.scope("second"), 33))
        })
        .on([normal([1, 2, 3, 33], 1)])
        .on_large([normal([4, 14, 15, 33], 1)]),
    ];
    use Merge::*;
    let merges =
        [Add, Subtract, Multiply, Average, Maximum, Minimum, Concatenate(-1)].map(|merge| {
            let branches = Branches::new(merge).branch(Activation::Tanh).branch(Activation::Relu);
            Case::layer(format!("Branches {merge:?}"), move |_| branches.clone())
                .on([normal(IMAGE, 1)])
        });
    products.into_iter().flatten().chain(others).chain(merges).collect()
}

/// Values around every corner of an activation or quantizer, and exactly on them.
fn corners() -> Tensor {
    let exact = Tensor::from([[-6.0, -2.5, -1.0, -0.5, 0.0, 0.5, 1.0, 2.5, 6.0]]);
    Tensor::concat(&[exact, normal([4, 9], 1)], 0)
}

pub fn activations() -> Vec<Case> {
    use Activation::*;
    #[rustfmt::skip]
    let all = [
        Linear, Relu, Relu6, LeakyRelu(0.2), Elu(1.0), Selu, Gelu, Swish, Mish, Sigmoid, HardSigmoid,
        Softmax, Softplus, Softsign, Exponential, Tanh, HardTanh, LeakyTanh(0.2), Clamp(-0.5, 2.5),
    ];
    let row = |function: Activation| {
        Case::layer(format!("Activation {function:?}"), move |_| function).on([corners()])
    };
    all.map(row).into()
}

/// Two rows: by itself, and on both sides of a padded convolution.
fn quantizer(name: &str, quantizer: impl Quantizer + Copy) -> [Case; 2] {
    let conv = move |scope: Scope| {
        let conv = QuantConv1d::builder(scope, 9, 4, 2).padding(Padding::Same);
        conv.input_quantizer(quantizer).kernel_quantizer(quantizer).build()
    };
    [
        Case::layer(name, move |scope| Quantize::new(scope, 9, quantizer)).on([corners()]),
        Case::layer(format!("{name}, in a product"), conv).on([corners().unsqueeze(0)]),
    ]
}

/// On both sides of a convolution.
fn annealed<Q: Quantizer + Clone>(name: &str, make: fn(Scope) -> Q) -> Case {
    let conv = move |mut scope: Scope| {
        let quantizer = make(scope.scope("annealing"));
        let conv = QuantConv1d::builder(scope, 9, 4, 2).padding(Padding::Same);
        conv.input_quantizer(quantizer.clone()).kernel_quantizer(quantizer).build()
    };
    Case::layer(name, conv).on([corners().unsqueeze(0)])
}

pub fn quantizers() -> Vec<Case> {
    let rows = [
        quantizer("SteSign", SteSign::default()),
        quantizer("SteSign, unclipped", SteSign::new(None)),
        quantizer("ApproxSign", ApproxSign),
        quantizer("SwishSign", SwishSign::default()),
        quantizer("SteHeaviside", SteHeaviside::default()),
        quantizer("RSign", RSign::new(ApproxSign)),
        quantizer("MagnitudeAwareSign", MagnitudeAwareSign::default()),
        quantizer("UnclippedMagnitudeAwareSign", UnclippedMagnitudeAwareSign),
        quantizer("XnorWeightScale", XnorWeightScale),
        quantizer("SteTern", SteTern::default()),
        quantizer("SteTern, adaptive", SteTern::ternary_weight_networks()),
        quantizer("DoReFa activations, 1 bit", DoReFa::activations(1)),
        quantizer("DoReFa activations, 2 bits", DoReFa::activations(2)),
        quantizer("DoReFa weights, 1 bit", DoReFa::weights(1)),
        quantizer("DoReFa weights, 3 bits", DoReFa::weights(3)),
        quantizer("DoReFa activations, 8 bits", DoReFa::activations(8)),
        quantizer("Lsq activations, 1 bit", Lsq::activations(1)),
        quantizer("Lsq activations, 5 bits", Lsq::activations(5)),
        quantizer("Lsq weights, per channel", Lsq::weights(4).per_channel()),
        quantizer("AbsMax", AbsMax),
        quantizer("AbsMean", AbsMean),
        quantizer("NoOp", NoOp::new(1)),
        quantizer("NoOp signs", NoOp::signs()),
    ];
    let annealed = [
        annealed("AnnealedSign", |s| AnnealedSign::new(s, |step: u64| 0.5 + step as f32)),
        annealed("Blended", |s| {
            Blended::new(s, RSign::default(), Cosine::new(0.25, 9).ending_at(1.0))
        }),
    ];
    rows.into_iter().flatten().chain(annealed).collect()
}
