//! LSQ and BitNet's quantizers against what `record_torch.py` recorded, and how LSQ starts.

use bitgrad_autograd::{DType, Padding, Scope, Tensor};
use bitgrad_layers::Layer;
use bitgrad_layers::layers::*;
use bitgrad_layers::quantizers::{AbsMax, AbsMean, Lsq};
use serde_json::{Map, Value, from_value};

use crate::packing::products;
use crate::support::{assert_error, backward, backward_step, fresh, get, pattern, predict, tensor};

fn layer(scope: Scope<'_>, name: &str, kernel: &Tensor) -> Box<dyn Layer> {
    let (x, w) = (Lsq::activations, |bits| Lsq::weights(bits).per_channel());
    macro_rules! with {
        ($builder:expr, $input:expr, $weights:expr) => {
            with!($builder.kernel_value(kernel).kernel_quantizer($weights), $input)
        };
        ($builder:expr, $input:expr) => {
            Box::new($builder.input_quantizer($input).use_bias(false).build())
        };
    }
    match name {
        "dense" => with!(QuantDense::builder(scope, 5, 4), x(2), Lsq::weights(3)),
        "one bit" => with!(QuantDense::builder(scope, 5, 4), x(1), w(1)),
        "conv" => with!(
            QuantConv1d::builder(scope, 3, 2, 3).padding(Padding::Same),
            x(8).signed(true),
            w(8)
        ),
        "depthwise" => {
            let builder = QuantDepthwiseConv2d::builder(scope, 3, 2).depth_multiplier(2);
            with!(builder.depthwise_value(kernel).depthwise_quantizer(w(4)), x(5).per_channel())
        }
        "transposed" => with!(QuantConv2dTranspose::builder(scope, 3, 2, 2).strides(2), x(4), w(2)),
        "bitnet" => with!(QuantDense::builder(scope, 5, 4), AbsMax, AbsMean),
        _ => panic!("unknown layer {name}"),
    }
}

#[test]
fn outputs_gradients_and_first_steps_are_pytorchs() {
    let cases: Map<String, Value> =
        serde_json::from_str(include_str!("../fixtures/torch.json")).unwrap();
    for ((name, recorded), eager) in cases.iter().flat_map(|case| [(case, true), (case, false)]) {
        let [input, kernel]: [Vec<usize>; 2] = from_value(recorded["shapes"].clone()).unwrap();
        let (mut vars, x) = (fresh(), pattern(&input, 0));
        let layer = layer(vars.scope("layer"), name, &pattern(&kernel, 1));
        assert!(products(&*layer, &vars, &x)[0].1, "{name} does not multiply codes");
        let steps: Vec<_> =
            vars.params("").into_iter().filter(|var| var.path().ends_with("step")).collect();
        let mut step =
            backward_step(&*layer, &mut vars, &x, |shape| pattern(shape, 10)).eager(eager);
        let mut got = step.run(&mut vars, &[]).unwrap().into_outputs();
        got.extend(steps.iter().map(|step| vars.get(step).unwrap().clone()));
        let keys: &[&str] = match steps.len() {
            0 => &["output", "kernel", "input"],
            _ => &[
                "output",
                "input step gradient",
                "kernel step gradient",
                "kernel",
                "input",
                "input step",
                "kernel step",
            ],
        };
        assert_eq!(got.len(), keys.len());
        for (got, key) in got.iter().zip(keys) {
            let (got, want): (Vec<f32>, Vec<f32>) =
                (got.to_vec(), from_value(recorded[key].clone()).unwrap());
            let limit = 4e-6 * want.iter().fold(1.0, |largest: f32, x| largest.max(x.abs()));
            let is_close = got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= limit);
            assert!(is_close && got.len() == want.len(), "{name}, {key}: {got:?} is not {want:?}");
        }
    }
}

#[test]
fn a_step_is_set_by_the_first_batch_that_is_not_all_zeros() {
    let mut vars = fresh();
    let layer = Quantize::new(vars.scope("q"), 2, Lsq::activations(2).signed(true));
    let mut step =
        backward_step(&layer, &mut vars, &Tensor::zeros([1, 2]), |shape| Tensor::ones(shape));
    for (x, expected) in [([0.0, 0.0], 0.0), ([1.0, -2.0], 3.0), ([8.0, 8.0], 3.0)] {
        crate::support::set(&mut vars, "x", &x);
        let outcome = step.run(&mut vars, &[]).unwrap();
        assert!(
            outcome
                .outputs()
                .iter()
                .all(|y| y.is_finite().cast(DType::F32).min(..).item::<f32>() == 1.0)
        );
        assert_eq!(get(&vars, "q/step"), [expected]);
    }
}

#[test]
fn a_given_step_is_kept() {
    let mut vars = fresh();
    let layer = Quantize::new(vars.scope("q"), 4, Lsq::weights(3).initial_step(0.5));
    let x = tensor(&[-9.0, -0.75, 0.3, 9.0], [1, 4]);
    assert_eq!(backward(&layer, &mut vars, &x)[0], [-2.0, -1.0, 0.5, 1.5]);
    assert_eq!(get(&vars, "q/step"), [0.5]);
}

#[test]
fn impossible_settings_are_refused() {
    for lsq in [
        Lsq::weights(9),
        Lsq::weights(4).initial_step(-1.0),
        Lsq::weights(4).initial_step(f32::NAN),
    ] {
        let mut vars = fresh();
        let layer = Quantize::new(vars.scope("q"), 1, lsq);
        assert_error(predict(&layer, &vars, &Tensor::ones([1, 1])), &["1 to 8 bits"]);
    }
}
