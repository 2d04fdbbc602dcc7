//! Products of integer codes are exact, whatever their widths, zero points and depth.

use bitgrad::layers::*;
use bitgrad::prelude::*;
use bitgrad::quantizers::{AbsMax, AbsMean, DoReFa, Lsq, Quantized, Quantizer, SteTern};
use bitgrad::{ConvOptions, DType::*, Summary, grad};
use bitgrad_tests::support::{assert_error, test_device, values};

/// Rounds to the codes of a type, and adds an offset.
#[derive(Clone, Copy, Debug)]
struct Levels(DType, f32);

impl Quantizer for Levels {
    fn bits(&self) -> u32 {
        self.0.bits() as u32
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        let codes = match self.0 {
            Bit => Quantized::signs(x, x),
            dtype => Quantized::integers(self.bits(), &x.round().cast(dtype), x),
        };
        codes.with_offset(self.1)
    }

    fn constraint(&self) -> Option<Constraint> {
        None
    }
}

/// The same values, as floats that the float kernels multiply.
#[derive(Clone, Copy, Debug)]
struct AsFloats(Levels);

impl Quantizer for AsFloats {
    fn bits(&self) -> u32 {
        32
    }

    fn quantize(&self, cx: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        Quantized::floats(32, &self.0.quantize(cx, x, &[]).values())
    }
}

/// What eager and compiled steps and both kinds of runner agree on.
fn everywhere(net: &impl Layer, vars: &Vars, x: &Tensor) -> (Vec<f32>, Summary) {
    let [eager, compiled] = [true, false].map(|eager| {
        let mut step = Step::eval(|cx, [x]| [net.forward(cx, x)]).eager(eager);
        values(&step.run(vars, std::slice::from_ref(x)).unwrap()[0])
    });
    assert_eq!(eager, compiled);
    let exported = export(net, vars, &x.shape()[1..]).unwrap();
    let model = exported.to_model().unwrap();
    for runner in [model.runner(x.dim(0)), model.compact_runner(x.dim(0))] {
        assert_eq!(runner.unwrap().run(&values(x)).unwrap(), eager);
    }
    (eager, exported.summary().unwrap())
}

const KINDS: [&[usize]; 7] = [
    &[2, 3, 17],
    &[2, 4, 6],
    &[1, 3, 4, 5],
    &[1, 2, 3, 2, 3],
    &[1, 3, 3, 9],
    &[1, 2, 3, 3],
    &[2, 5, 3],
];

fn product<Q: Quantizer>(scope: Scope, kind: usize, [input, weights]: [Q; 2]) -> Box<dyn Layer> {
    macro_rules! with {
        ($builder:expr $(, $role:ident)?) => {
            Box::new(with!(@ $builder $(, $role)?).input_quantizer(input).use_bias(false).build())
        };
        (@ $builder:expr) => { $builder.kernel_quantizer(weights) };
        (@ $builder:expr, $role:ident) => { $builder.$role(weights) };
    }
    use Padding::{Causal, Same};
    match kind {
        0 => with!(QuantDense::builder(scope, 17, 33)),
        1 => with!(QuantConv1d::builder(scope, 6, 4, 3).padding(Causal).groups(2).pad_values(1.0)),
        2 => with!(QuantConv2d::builder(scope, 5, 9, 3).padding(Same).strides([1, 2])),
        3 => with!(QuantConv3d::builder(scope, 3, 2, 2).padding(Same).pad_values(-0.25)),
        4 => with!(
            QuantDepthwiseConv2d::builder(scope, 9, 3).padding(Same).depth_multiplier(2),
            depthwise_quantizer
        ),
        5 => with!(QuantConv2dTranspose::builder(scope, 3, 5, 3).strides(2)),
        _ => with!(QuantLocallyConnected1d::builder(scope, 5, 3, 4, 2)),
    }
}

/// Spread a little past both ends of a type's codes.
fn spread(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    let (low, high) = dtype.codes().unwrap().into_inner();
    let margin = 1 + (high - low) / 8;
    Tensor::random_uniform(shape, seed) * (high - low + 2 * margin) + (low - margin)
}

#[test]
fn every_layer_multiplies_codes_with_any_zero_points_as_it_would_their_values() {
    let pairs = [
        [Levels(U8, -131.0), Levels(I8, 0.0)],
        [Levels(I8, 7.0), Levels(U8, -128.0)],
        [Levels(U2, 0.0), Levels(Bit, 0.0)],
        [Levels(Bit, 1.0), Levels(I4, 0.5)],
        [Levels(Ternary, 0.0), Levels(Ternary, 0.0)],
        [Levels(I4, 0.5), Levels(U2, -1.5)],
        [Levels(U4, 20.0), Levels(I2, 0.25)],
    ];
    for (kind, shape) in KINDS.into_iter().enumerate() {
        for pair in pairs {
            let mut vars = Vars::new(test_device(), 0);
            let exact = product(vars.scope("exact"), kind, pair);
            let floats = product(vars.scope("floats"), kind, pair.map(AsFloats));
            for kernel in vars.params("") {
                vars.set(&kernel, &spread(pair[1].0, kernel.shape(), 1)).unwrap();
            }
            let x = spread(pair[0].0, shape, 2);
            let (got, summary) = everywhere(&exact, &vars, &x);
            // So few terms, of sixteenths, are exact in `f32` too.
            let mut step = Step::eval(|cx, [x]| [floats.forward(cx, x)]).eager(true);
            assert_eq!(got, values(&step.run(&vars, &[x]).unwrap()[0]), "layer {kind}, {pair:?}");
            let row = &summary.layers()[0];
            assert_eq!((row.why_not_packed(), row.input_bits()), (None, Some(pair[0].bits())));
        }
    }
}

#[test]
fn deep_sums_of_extreme_codes_are_rounded_once() {
    // The raw sums pass 2^24, and the last two pass 2^31. Each has one odd term out.
    for (depth, [input, weights], x, w) in [
        (2_001, [Levels(U8, -254.0), Levels(I8, 0.0)], 255.0, 127.0),
        (2_001, [Levels(I8, 0.5), Levels(U8, -254.5)], -128.0, 255.0),
        (65_793, [Levels(U8, 0.0), Levels(I8, 0.0)], 255.0, -128.0),
        (70_001, [Levels(U8, 0.0), Levels(I8, 0.0)], 255.0, -128.0),
        (70_001, [Levels(U8, -254.0), Levels(U8, -250.0)], 255.0, 255.0),
    ] {
        let mut vars = Vars::new(test_device(), 0);
        let kernel = Tensor::full([depth - 1, 2], w).pad(0, 1, 0, 3.0);
        let dense = QuantDense::builder(vars.scope("d"), depth, 2).kernel_value(&kernel);
        let dense = dense.input_quantizer(input).kernel_quantizer(weights).use_bias(false).build();
        let (got, summary) = everywhere(&dense, &vars, &Tensor::full([1, depth], x));
        let term = |w: f32| f64::from(x + input.1) * f64::from(w + weights.1);
        assert_eq!(got, [(term(w) * (depth - 1) as f64 + term(3.0)) as f32; 2], "{depth}");
        assert_eq!(summary.total().macs(), &[(8, 2 * depth as u64)].into());
    }
}

#[test]
fn deep_sums_are_cut_within_each_group_and_a_window_too_long_for_that_stays_exact() {
    const DEPTH: usize = 33_100;
    let (pair, sum) = ([Levels(U8, 0.0); 2], |x: f64| (x * 255.0 * DEPTH as f64) as f32);
    let mut vars = Vars::new(test_device(), 0);
    let mut conv = |path: &str, channels: usize, groups: usize, taps: usize| {
        let builder = QuantConv1d::builder(vars.scope(path), channels, groups, taps).groups(groups);
        let builder = builder.kernel_initializer(Initializer::Constant(255.0)).use_bias(false);
        builder.input_quantizer(pair[0]).kernel_quantizer(pair[1]).build()
    };
    let (grouped, long) = (conv("grouped", 2 * DEPTH, 2, 1), conv("long", 1, 1, DEPTH));
    let x = Tensor::full([1, 1, DEPTH], 255.0).pad(2, 0, DEPTH, 7.0);
    assert_eq!(everywhere(&grouped, &vars, &x).0, [sum(255.0), sum(7.0)]);
    assert_eq!(everywhere(&long, &vars, &Tensor::full([1, DEPTH, 1], 255.0)).0, [sum(255.0)]);
}

#[test]
fn a_tensor_product_of_codes_is_i32_and_never_wraps() {
    const DEPTH: usize = 70_000;
    let row = Tensor::full([1, 1, DEPTH], 255.0).cast(U8);
    let column = |value: f32| Tensor::full([1, DEPTH, 1], value).cast(I8);
    let sums = row.matmul(&column(-101.0));
    assert_eq!((sums.dtype(), sums.item::<i32>()), (I32, -101 * 255 * DEPTH as i32));
    let back =
        row.conv_transpose(&column(-101.0).reshape([1, 1, DEPTH]), 1, &ConvOptions::default());
    assert_eq!(back.item::<i32>(), sums.item::<i32>());
    let mut step = Step::eval(|_, [a, b]| [a.matmul(b)]);
    assert_error(
        step.run(&Vars::new(test_device(), 0), &[row, column(-128.0)]),
        &["overflows i32"],
    );
}

#[test]
fn two_quantized_activations_multiply_as_their_values_do() {
    for pair in [
        [Levels(Bit, 0.0), Levels(Bit, 0.0)],
        [Levels(Bit, 1.0), Levels(Bit, 0.0)],
        [Levels(U8, -100.0), Levels(I8, 3.0)],
        [Levels(U2, -1.5), Levels(Ternary, 0.5)],
    ] {
        let x =
            Tensor::concat(&[0, 1].map(|side| spread(pair[side].0, &[2, 3, 37], side as u64)), 1);
        let sides = move |cx: &Cx, x: &Tensor| {
            let [a, b] = [0, 1]
                .map(|side| pair[side].quantize(cx, &x.slice(1, 3 * side..3 * side + 3), &[]));
            [
                a.scaled(Tensor::from([[1.0], [2.0], [4.0]])),
                b.scaled(Tensor::from([[0.5], [1.0], [-1.0]])).transpose(1, 2),
            ]
        };
        let exact = Lambda::new(move |cx, x| {
            let [a, b] = sides(cx, x);
            a.matmul(&b)
        });
        let vars = Vars::new(test_device(), 0);
        let (got, summary) = everywhere(&exact, &vars, &x);
        assert_eq!(summary.total().macs(), &[(pair[0].bits(), 3 * 3 * 37)].into(), "{summary}");
        assert!(summary.layers().iter().all(|row| row.why_not_packed().is_none()), "{summary}");
        let mut step = Step::eval(|cx, [x]| {
            let of_values = |x: &Tensor| {
                let [a, b] = sides(cx, x);
                a.values().matmul(&b.values())
            };
            let (_, [want]) = grad(|[x]| of_values(x).sum(..), [x]);
            let (_, [got]) = grad(|[x]| exact.forward(cx, x).sum(..), [x]);
            [of_values(x), want, got]
        });
        let outcome = step.run(&vars, &[x]).unwrap();
        assert_eq!(
            (got, values(&outcome[2])),
            (values(&outcome[0]), values(&outcome[1])),
            "{pair:?}"
        );
    }
}

type Function = fn(&Tensor) -> Tensor;

/// Gives whatever its function makes of the input, and claims 4 bits.
#[derive(Debug)]
struct Custom(Function);

impl Quantizer for Custom {
    fn bits(&self) -> u32 {
        4
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        Quantized::integers(4, &self.0(x), x)
    }
}

#[test]
fn a_users_codes_get_a_narrow_type_only_where_their_ops_prove_that_they_fit() {
    let cases: [(Function, DType); 10] = [
        (|x| x.clamp(-8.0, 7.0).round(), I4),
        (|x| x.round().clamp(0.0, 15.0), U4),
        (|x| (x.clamp(0.0, 1.0) * 15.0).round() * 2.0 - 15.0, I8),
        (|x| x.greater(0.5).cast(F32) - x.less(-0.5).cast(F32), Ternary),
        (|x| x.less(0.0).select(-2.0, 1.0), I2),
        (|x| x.clamp(0.0, 15.6).round(), U8),
        (|x| x.round(), F32),
        (|x| x.clamp(-8.0, 7.0), F32),
        (|x| x.clamp(-8.0, 7.0).round() / 2.0, F32),
        (|x| x.round().clamp(-7.5, 7.0), F32),
    ];
    let x = Tensor::from([-300.0, -7.6, -0.7, 0.0, 0.3, 2.5, 15.7, 300.0]);
    for (function, dtype) in cases {
        let mut step =
            Step::eval(|cx, [x]| [Custom(function).quantize(cx, x, &[]).codes().clone()]);
        let codes = step.run(&Vars::new(test_device(), 0), std::slice::from_ref(&x)).unwrap();
        assert_eq!((codes[0].dtype(), values(&codes[0])), (dtype, values(&function(&x))));
    }
}

#[test]
fn weights_reach_the_product_and_the_file_at_their_width() {
    fn check(quantizer: impl Quantizer, dtype: DType) {
        let (mut vars, bits) = (Vars::new(test_device(), 0), u64::from(quantizer.bits()));
        let dense = QuantDense::builder(vars.scope("d"), 96, 64).kernel_quantizer(quantizer);
        let dense = dense.input_quantizer(None).use_bias(false).build();
        let exported = export(&dense, &vars, [96]).unwrap();
        let summary = exported.summary().unwrap();
        assert_eq!(summary.total().weights()[&(bits as u32)], 96 * 64, "{summary}");
        assert!(summary.file_bytes() < 96 * 64 * bits / 8 + 600, "{summary}");
        let runner = exported.to_model().unwrap().compact_runner(1).unwrap();
        let graph = bitgrad_runtime::internal::executable(&runner).plan().graph();
        let mut products =
            graph.nodes().iter().filter_map(|node| bitgrad_ir::Product::of_node(graph, node));
        assert_eq!(
            products.find(|it| it.sums.shape.columns() == 64).unwrap().dtypes(),
            [F32, dtype]
        );
    }
    check(SteTern::default(), Ternary);
    check(AbsMean, Ternary);
    for (bits, dtype) in [(1, Bit), (2, I2), (3, I4), (4, I4), (6, I8), (8, I8)] {
        check(DoReFa::weights(bits), dtype);
        check(Lsq::weights(bits).per_channel(), dtype);
    }
}

#[test]
fn a_network_of_learned_steps_and_bitnet_layers_trains() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let first = QuantDense::builder(vars.scope("int8"), 8, 32).activation(Activation::Relu);
    let first = first
        .input_quantizer(Lsq::activations(8).signed(true))
        .kernel_quantizer(Lsq::weights(8).per_channel())
        .build();
    let second = QuantDense::builder(vars.scope("narrow"), 32, 32)
        .input_quantizer(Lsq::activations(4))
        .kernel_quantizer(Lsq::weights(2))
        .build();
    let last = QuantDense::builder(vars.scope("bitnet"), 32, 2).input_quantizer(AbsMax);
    let net =
        Sequential::new().then(first).then(second).then(last.kernel_quantizer(AbsMean).build());
    let x = Tensor::random_normal([64, 8], 1);
    let labels = (x.slice(1, 0..1) * x.slice(1, 1..2)).greater(0.0).cast(I32).reshape([64]);
    let params = vars.params("");
    let adam = Adam::new(&mut vars, &params, 0.01);
    let mut step = Step::new(|cx, [x, labels]| {
        let loss = bitgrad::losses::cross_entropy(&net.forward(cx, x), labels);
        adam.update(cx, &cx.gradients(&loss, &params));
        [loss]
    });
    for _ in 0..60 {
        step.run(&mut vars, &[x.clone(), labels.clone()])?;
    }
    let logits = Tensor::new(&everywhere(&net, &vars, &x).0, [64, 2])?;
    assert!(bitgrad::metrics::accuracy(&logits, &labels).item::<f32>() > 0.9);
    Ok(())
}
