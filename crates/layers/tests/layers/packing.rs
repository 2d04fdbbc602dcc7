//! Which products reach the engine as codes by codes, and what the graph says of their widths.

use std::sync::Arc;

use bitgrad_autograd::internal::{self, Codes, Execution, Quantization};
use bitgrad_autograd::{DType, Padding, Precision, Step, Tensor, Vars};
use bitgrad_ir::{Node, Product};
use bitgrad_layers::layers::*;
use bitgrad_layers::quantizers::*;
use bitgrad_layers::{Layer, internal::Factors};

use crate::support::{assert_error, backward_step, fresh, predict, set, tensor};
use crate::table::cases;

/// For each product of a layer: how it is quantized, whether its op multiplies codes by codes, and its
/// multiply-accumulates.
pub fn products(layer: &dyn Layer, vars: &Vars, x: &Tensor) -> Vec<(Factors, bool, u64)> {
    let step = Step::eval(|cx, [x]| [layer.forward(cx, x)]);
    let pass = internal::pass(&step, vars, std::slice::from_ref(x), Execution::Captured).unwrap();
    let trace = pass.trace.unwrap();
    let described = |node: &Node| {
        let factors = Factors::of(&trace, node.tag as usize)?;
        let product = Product::of_node(&trace.graph, node).unwrap();
        let is_packed = product.dtypes().iter().all(|dtype| dtype.is_code());
        assert_eq!(factors.why_not_packed(product.dtypes()).is_none(), is_packed, "{factors:?}");
        for (factor, dtype) in [factors.input, factors.weights].iter().zip(product.dtypes()) {
            assert_eq!(factor.codes == Codes::Signs && !factor.dequantized, dtype == DType::Bit);
        }
        Some((factors, is_packed, product.macs()))
    };
    trace.graph.nodes().iter().filter_map(described).collect()
}

#[test]
fn codes_by_codes_are_packed_unless_a_scale_varies_within_a_sum() {
    for case in cases(|words| words.len() == 3) {
        let [layer, input, weights] = case.name.split(' ').collect::<Vec<_>>()[..] else {
            unreachable!()
        };
        let has_codes = |name| !["none", "noop"].contains(&name);
        let is_depthwise = layer.starts_with("depthwise") || layer.starts_with("separable");
        let scales_input_channels = (input == "magnitude" && !is_depthwise)
            || (["magnitude", "xnor"].contains(&weights) && layer.starts_with("transposed"));
        let products = products(&*case.layer, &case.vars, &case.x);
        let expected = has_codes(input) && has_codes(weights) && !scales_input_channels;
        assert_eq!(products[0].1, expected, "{}", case.name);
        assert_eq!(
            products.len(),
            1 + usize::from(layer.starts_with("separable")),
            "{}",
            case.name
        );
    }
}

#[test]
fn products_have_the_true_macs() {
    for case in cases(|words| words[1..] == ["sign", "sign"]) {
        let expected: &[u64] = match case.name.split(' ').next().unwrap() {
            "dense" => &[6 * 5 * 4],
            "conv2d_grouped" => &[2 * 16 * 6 * (9 * 2)],
            "depthwise" => &[2 * 6 * 6 * 9],
            "separable1d" => &[2 * 4 * 6 * 3, 2 * 4 * 4 * 6],
            "transposed2d" => &[2 * 6 * 3 * (9 * 4)],
            "local2d" => &[2 * 6 * 3 * 12],
            _ => continue,
        };
        let macs: Vec<u64> =
            products(&*case.layer, &case.vars, &case.x).iter().map(|&(.., macs)| macs).collect();
        assert_eq!(macs, expected, "{}", case.name);
    }
}

#[test]
fn the_graph_has_each_factors_width_scale_and_zero_point() {
    let mut vars = fresh();
    let conv =
        QuantConv1d::builder(vars.scope("conv"), 2, 3, 3).padding(Padding::Same).pad_values(1.0);
    let conv =
        conv.input_quantizer(DoReFa::activations(3)).kernel_quantizer(SteHeaviside::default());
    let [(factors, ..)] = products(&conv.build(), &vars, &Tensor::ones([1, 4, 2]))[..] else {
        panic!("a correction for the zero point was taken for a product");
    };
    let input = Quantization { scale: 1.0 / 7.0, ..Quantization::new(3, Codes::Integers) };
    let weights =
        Quantization { scale: 0.5, zero_point: -1.0, ..Quantization::new(1, Codes::Signs) };
    assert_eq!(factors, Factors { input, weights });
}

#[test]
fn one_bit_values_of_different_quantizers_are_still_refused_once_joined() {
    let mut vars = fresh();
    let both = Branches::new(Merge::Concatenate(-1))
        .branch(Quantize::new(vars.scope("sign"), 2, SteSign::default()))
        .branch(Quantize::new(vars.scope("step"), 2, SteHeaviside::default()));
    let dense = QuantDense::builder(vars.scope("dense"), 4, 3).input_quantizer(None).build();
    let net = Sequential::new().then(both).then(dense);
    assert_error(predict(&net, &vars, &Tensor::ones([1, 2])), &["would not run packed"]);
}

#[test]
fn weights_declared_to_be_signs_run_packed() {
    for (quantizer, is_packed, sum) in [(NoOp::signs(), true, 2.0), (NoOp::new(1), false, 1.25)] {
        let mut vars = fresh();
        let dense =
            QuantDense::builder(vars.scope("dense"), 2, 1).kernel_quantizer(quantizer).build();
        set(&mut vars, "dense/kernel", &[0.25, -1.0]);
        let x = tensor(&[3.0, -3.0], [1, 2]);
        assert!(dense.kernel().is_binary());
        assert_eq!(products(&dense, &vars, &x)[0].1, is_packed);
        assert_eq!(predict(&dense, &vars, &x).unwrap().item::<f32>(), sum);
    }
}

#[test]
fn one_bit_values_of_a_lone_quantizer_are_not_multiplied_as_floats_unasked() {
    let x = Tensor::random_normal([2, 2, 2, 4], 0);
    let net = |vars: &mut Vars, bits: u32, rate: Option<f32>, input: Option<Arc<dyn Quantizer>>| {
        let mut net = Sequential::new()
            .then(Quantize::new(vars.scope("quantize"), 4, DoReFa::activations(bits)))
            .then(MaxPool2d::new(2))
            .then(Flatten::new());
        rate.into_iter().for_each(|rate| net.push(Dropout::new(rate)));
        net.then(QuantDense::builder(vars.scope("dense"), 4, 3).input_quantizer(input).build())
    };
    let runs = |bits, rate, input| {
        let mut vars = fresh();
        let net = net(&mut vars, bits, rate, input);
        let mut training = backward_step(&net, &mut vars, &x, |shape| Tensor::ones(shape));
        [training.run(&mut vars, &[]).map(drop), predict(&net, &vars, &x).map(drop)]
    };
    for refused in runs(1, None, None) {
        assert_error(refused, &["would not run packed", "`input_quantizer`", "in `dense`"]);
    }
    let floats: Arc<dyn Quantizer> = Arc::new(NoOp::new(1));
    for accepted in [runs(1, None, Some(floats)), runs(2, None, None), runs(1, Some(0.5), None)] {
        accepted.into_iter().for_each(Result::unwrap);
    }
}

#[test]
fn integer_sums_are_not_rounded_to_half_precision() {
    const ODD: usize = 2049;
    let mut vars = fresh();
    let ones = Tensor::ones([1, 1, ODD, 1]);
    let binary = QuantConv2d::builder(vars.scope("binary"), ODD, 1, 1).kernel_value(&ones).build();
    let ternary = QuantConv2d::builder(vars.scope("ternary"), ODD, 1, 1)
        .input_quantizer(SteTern::default())
        .kernel_value(&ones)
        .build();
    let norm = BatchNorm::builder(vars.scope("norm"), 1).epsilon(0.0).build();
    set(&mut vars, "norm/moving_mean", &[2048.0]);
    let rest = Sequential::new()
        .then(Activation::Relu)
        .then(MaxPool2d::new(2).padding(Padding::Same))
        .then(norm);
    for (conv, precision) in
        [(&binary, Precision::F16), (&binary, Precision::BF16), (&ternary, Precision::BF16)]
    {
        let mut step =
            Step::eval(|cx, [x]| [rest.forward(cx, &conv.forward(cx, x))]).precision(precision);
        let y = step.run(&vars, &[Tensor::ones([1, 1, 1, ODD])]).unwrap()[0].clone();
        assert_eq!((y.item::<f32>(), y.dtype().bits()), (1.0, 16));
    }
}
