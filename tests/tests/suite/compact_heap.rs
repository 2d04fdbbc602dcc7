//! A compact runner of exported layers gives eval mode's results, and leaves their weights in the file.

use bitgrad::prelude::*;
use bitgrad::quantizers::{AbsMax, AbsMean, DoReFa, Lsq, NoOp, SteSign, SteTern};
use bitgrad::runtime::Model;
use bitgrad::{Exported, Int8Options};
use bitgrad_tests::support::values;

/// The model's description, its plan, scratch, and the ones that a zero point is multiplied by.
const OVERHEAD: usize = 40 << 10;

/// Runs on `x`, and demands a heap that leaves no room for a wider copy of the weights.
fn check(name: &str, packed: &Exported, x: &Tensor) {
    let file = packed.to_bytes();
    let words: &mut [u32] = vec![0; file.len().div_ceil(4)].leak();
    let bytes = &mut bytemuck::cast_slice_mut(words)[..file.len()];
    bytes.copy_from_slice(&file);
    let (bytes, x): (&'static [u8], _) = (bytes, values(x));
    let wanted = packed.to_model().unwrap().runner(1).unwrap().run(&x).unwrap().to_vec();
    let largest = wanted.iter().fold(0.0f32, |largest, y| largest.max(y.abs()));
    let heap = allocation_counter::measure(|| {
        let mut runner = Model::from_static(bytes).unwrap().compact_runner(1).unwrap();
        let mut pairs = runner.run(&x).unwrap().iter().zip(&wanted);
        assert!(pairs.all(|(got, wanted)| (got - wanted).abs() <= 1e-5 * largest), "{name}");
    });
    let activations = size_of::<f32>() * (x.len() + 2 * wanted.len());
    assert!(heap.bytes_max as usize <= activations + OVERHEAD, "{name}: {heap:?}");
}

macro_rules! for_each_width {
    ($builder:expr, $shape:expr) => {
        let x = Tensor::random_normal([&[1], &$shape[..]].concat(), 1);
        for_each_width!(@ $builder, $shape, x:
            (SteSign::default(), SteSign::default())
            (SteTern::default(), SteTern::default())
            (DoReFa::activations(2), SteSign::default())
            (DoReFa::activations(2), DoReFa::weights(2))
            (DoReFa::activations(1), DoReFa::weights(3))
            (DoReFa::activations(4), DoReFa::weights(4))
            (DoReFa::activations(8), Lsq::weights(8).per_channel())
            (NoOp::new(32), SteSign::default())
            (NoOp::new(32), AbsMean)
            (NoOp::new(32), DoReFa::weights(4))
            (NoOp::new(32), NoOp::new(32))
        );
    };
    (@ $builder:expr, $shape:expr, $x:ident: $(($input:expr, $kernel:expr))+) => {$(
        let mut vars = Vars::new(Device::cpu(), 0);
        let layer = $builder(vars.scope("layer")).input_quantizer($input).kernel_quantizer($kernel);
        let layer = layer.build();
        check(stringify!($input, $kernel), &export(layer, &vars, $shape).unwrap(), &$x);
    )+};
}

#[test]
fn of_a_dense_layer() {
    for_each_width!(|scope| QuantDense::builder(scope, 784, 301), [784]);
}

#[test]
fn of_a_padded_convolution() {
    for_each_width!(
        |scope| QuantConv2d::builder(scope, 90, 301, 3).padding(Padding::Same),
        [3, 3, 90]
    );
}

#[test]
fn of_a_bitnet_layer_and_of_an_int8_one() {
    let (mut vars, x) = (Vars::new(Device::cpu(), 0), Tensor::random_normal([1, 784], 1));
    let layer = QuantDense::builder(vars.scope("bitnet"), 784, 301);
    let layer = layer.input_quantizer(AbsMax).kernel_quantizer(AbsMean);
    check("BitNet", &export(layer.build(), &vars, [784]).unwrap(), &x);
    let float = export(Dense::new(vars.scope("float"), 784, 301), &vars, [784]).unwrap();
    check("int8", &float.to_int8([Ok(vec![x.clone()])], &Int8Options::new()).unwrap().0, &x);
}
