//! QONNX's quantizers, at the values where definitions differ. Expected values follow its specification.

use bitgrad::export_network;
use bitgrad::prelude::*;
use bitgrad_onnx::AttributeProto;

use crate::made::{Made, int, ints, text};

const QUANT: &str = "qonnx.custom_op.general/Quant";
const BIPOLAR: &str = "onnx.brevitas/BipolarQuant";

fn applied(op: &str, x: &[f32], numbers: &[f32], attributes: &[AttributeProto]) -> Vec<f32> {
    let mut made = Made::taking(&[1, x.len()]);
    let inputs =
        [vec!["x".into()], numbers.iter().map(|&number| made.float(number)).collect()].concat();
    made.node(op, &inputs.iter().map(|name| &**name).collect::<Vec<_>>(), attributes);
    made.predict(&Tensor::new(x, [1, x.len()]).unwrap()).unwrap().to_vec()
}

#[test]
fn each_rounding_mode_rounds_as_specified() {
    let x = [5.5, 2.5, 1.6, 1.1, 1.0, -1.0, -1.1, -1.6, -2.5, -5.5, 0.499_999_97];
    let table = [
        ("ROUND", [6, 2, 2, 1, 1, -1, -1, -2, -2, -6, 0]),
        ("ceil", [6, 3, 2, 2, 1, -1, -1, -1, -2, -5, 1]),
        ("FLOOR", [5, 2, 1, 1, 1, -1, -2, -2, -3, -6, 0]),
        ("UP", [6, 3, 2, 2, 1, -1, -2, -2, -3, -6, 1]),
        ("Down", [5, 2, 1, 1, 1, -1, -1, -1, -2, -5, 0]),
        ("HALF_UP", [6, 3, 2, 1, 1, -1, -1, -2, -3, -6, 0]),
        ("HALF_DOWN", [5, 2, 2, 1, 1, -1, -1, -2, -2, -5, 0]),
    ];
    for (mode, expected) in table {
        let attributes = [int("signed", 1), int("narrow", 0), text("rounding_mode", mode)];
        assert_eq!(
            applied(QUANT, &x, &[1.0, 0.0, 4.0], &attributes),
            expected.map(|code| code as f32),
            "{mode}"
        );
    }
}

#[test]
fn the_limits_follow_the_width_the_sign_and_the_narrow_range() {
    let ends = |bits, signed, narrow| {
        applied(
            QUANT,
            &[-99.0, 0.0, 99.0],
            &[0.5, 0.0, bits],
            &[int("signed", signed), int("narrow", narrow)],
        )
    };
    assert_eq!(ends(3.0, 1, 0), [-2.0, 0.0, 1.5]);
    assert_eq!(ends(2.0, 1, 1), [-0.5, 0.0, 0.5]);
    assert_eq!(ends(3.0, 0, 1), [0.0, 0.0, 3.0]);
    assert_eq!(ends(1.0, 0, 0), [0.0, 0.0, 0.5]);
    assert_eq!(ends(1.0, 1, 0), [-0.5, 0.5, 0.5]);
    assert_eq!(applied(BIPOLAR, &[-1e-30, -0.0, 0.0], &[2.0], &[]), [-2.0, 2.0, 2.0]);
    // The zero point is added before a tie is broken.
    let unsigned = [int("signed", 0), int("narrow", 0)];
    assert_eq!(applied(QUANT, &[0.5, 1.5, -9.0], &[1.0, 1.0, 4.0], &unsigned), [1.0, 1.0, -1.0]);
}

#[test]
fn both_versions_of_trunc_drop_bits() {
    let (op, x) = ("qonnx.custom_op.general/Trunc", [3.4, 3.8, -0.6, 40.0]);
    assert_eq!(applied(op, &x, &[0.5, 0.0, 6.0, 4.0], &[]), [0.5, 1.0, -0.5, 10.0]);
    assert_eq!(applied(op, &x, &[0.5, 0.0, 6.0, 2.0, 4.0], &[]), [2.0, 4.0, -2.0, 14.0]);
}

#[test]
fn thresholds_are_counted_for_each_channel() {
    let mut made = Made::taking(&[1, 2, 1, 3]);
    let table = made.floats(&Tensor::new(&[0.0f32, 1.0, 2.0, -1.0, -1.0, 5.0], [2, 3]).unwrap());
    let settings = [text("out_dtype", "INT2"), int("out_bias", -2)];
    made.node("finn.custom_op.general/MultiThreshold", &["x", &table], &settings);
    let x = Tensor::new(&[-0.1f32, 1.0, 9.0, -1.0, -2.0, 5.0], [1, 2, 1, 3]).unwrap();
    assert_eq!(made.predict(&x).unwrap().to_vec::<f32>(), [-2.0, 0.0, 1.0, 0.0, -2.0, 1.0]);
}

#[test]
fn a_padded_binary_convolution_is_the_one_that_a_layer_gives() {
    let kernel = Tensor::random_normal([3, 3, 32, 8], 0);
    let kernels = |network: &Network, vars: &Vars| {
        let exported = export_network(network, vars).unwrap();
        let summary = exported.summary().unwrap();
        let kernels =
            summary.layers().iter().flat_map(|layer| layer.kernels()).map(|name| name.to_string());
        kernels.collect::<Vec<_>>()
    };
    let mut vars = Vars::new(Device::cpu(), 0);
    let layer =
        QuantConv2d::builder(vars.scope("conv"), 32, 8, 3).padding(Padding::Same).pad_values(1.0);
    let layer = layer.kernel_value(&kernel).use_bias(false).build();
    let network = Network::from_layer(layer, TensorSpec::batch_of(DType::F32, [5, 5, 32]));
    let x = Tensor::random_normal([2, 5, 5, 32], 1);

    for pads_first in [false, true] {
        let mut made = Made::taking(&[0, 5, 5, 32]);
        let (one, pads) = (made.float(1.0), made.integers(&[0, 0, 1, 1, 0, 0, 1, 1]));
        let mut input = made.node("Transpose", &["x"], &[ints("perm", &[0, 3, 1, 2])]);
        for is_pad in [pads_first, !pads_first] {
            input = match is_pad {
                true => made.node("Pad", &[&input, &pads, &one], &[]),
                false => made.node(BIPOLAR, &[&input, &one], &[]),
            };
        }
        let latent = made.floats(&kernel.permute([3, 2, 0, 1]));
        let signs = made.node(BIPOLAR, &[&latent, &one], &[]);
        let sums = made.node("Conv", &[&input, &signs], &[]);
        made.node("Transpose", &[&sums], &[ints("perm", &[0, 2, 3, 1])]);
        let (model, own) = made.imported().unwrap();
        assert_eq!(kernels(model.network(), &own), kernels(&network, &vars));
        assert_eq!(own.get(&model.params()[0]).unwrap().to_vec::<f32>(), kernel.to_vec::<f32>());
        assert_eq!(
            made.predict(&x).unwrap().to_vec::<f32>(),
            predict(&network, &vars, &x).unwrap().to_vec::<f32>()
        );
    }
}
