use std::fs;
use std::path::Path;

use bitgrad::data::Npy;
use bitgrad::prelude::*;
use bitgrad::{Import, export_network};
use bitgrad_tests::support::assert_error;

use super::recorded::check;
use super::{cases, file, imported};
use crate::importing::arrays;

/// The number of cases that were checked.
fn check_all(cases: &Path) -> usize {
    let folders = fs::read_dir(cases).unwrap().map(|entry| entry.unwrap().path());
    let is_case = |folder: &_| {
        ["model.tflite", "output.npy"].iter().all(|name| Path::join(folder, name).exists())
    };
    let mut folders: Vec<_> = folders.filter(|folder| is_case(folder.as_path())).collect();
    folders.sort();
    let failure = |folder: &Path| match check(folder) {
        Ok(misses) => {
            println!("{}: one step off in {misses:?} elements", folder.display());
            None
        }
        Err(error) => Some(format!("{folder:?}: {error}")),
    };
    let failures: Vec<_> = folders.iter().filter_map(|folder| failure(folder)).collect();
    assert!(failures.is_empty(), "of {}, these differ:\n{}", folders.len(), failures.join("\n"));
    folders.len()
}

#[test]
fn the_fixtures_agree_with_their_engines() {
    assert_eq!(check_all(&cases()), 37);
}

#[test]
#[ignore = "needs a folder of cases in BITGRAD_TFLITE_CASES"]
fn other_cases_agree_with_their_engines() {
    let folder = std::env::var_os("BITGRAD_TFLITE_CASES").expect("it names a folder");
    assert!(check_all(folder.as_ref()) > 0, "{folder:?} has no cases");
}

#[test]
fn integer_ops_round_exactly_as_the_reference_does() {
    for case in ["gates-int8", "decoder-int8_ports", "dilated-int8_ports", "aware-int8"] {
        let misses = check(&cases().join(case)).unwrap();
        assert!(misses.iter().all(|&count| count == 0), "{case}: {misses:?}");
    }
}

/// For each product: the widths of its input and its weights, and whether it runs packed.
fn products(case: &str) -> Vec<(u32, u32, bool)> {
    let (model, vars) = imported(&Import::new(file(case))).unwrap();
    let summary = export_network(model.network(), &vars).unwrap().summary().unwrap();
    let products = summary.layers().iter().filter(|layer| !layer.macs().is_empty());
    let widths = |layer: &bitgrad::LayerSummary| {
        let weights = *layer.weights().keys().next().unwrap();
        (layer.input_bits().unwrap_or(32), weights, layer.why_not_packed().is_none())
    };
    products.map(widths).collect()
}

#[test]
fn binary_products_run_packed_from_either_converter() {
    for case in ["packed-lce", "packed-lce_int8", "packed-open"] {
        assert_eq!(products(case), [(1, 1, true); 5], "{case}");
    }
    for case in
        ["residual-lce", "residual-before_0_4", "engine_0_1", "engine_0_3", "residual-float"]
    {
        assert_eq!(products(case)[1..3], [(1, 1, true); 2], "{case}");
    }
    assert_eq!(
        products("few_bits-float"),
        [(2, 2, true), (1, 1, true), (2, 2, true), (1, 1, true)]
    );
}

#[test]
fn products_of_eight_bits_run_packed() {
    for case in ["mobile-int8", "mobile-uint8", "mobile-uint8_ports"] {
        assert_eq!(products(case), [(8, 8, true); 6], "{case}");
    }
    assert_eq!(products("wide-dynamic"), [(8, 8, true); 4]);
    assert_eq!(products("decoder-int8_ports"), [(8, 8, true); 2]);
}

#[test]
fn inputs_and_outputs_keep_their_names_and_types() {
    let ports = |case| {
        let (model, vars) = imported(&Import::new(file(case))).unwrap();
        let model = export_network(model.network(), &vars).unwrap().to_model().unwrap();
        [&model.inputs()[0], &model.outputs()[0]]
            .map(|port| format!("{} {}", port.name(), port.dtype()))
    };
    assert_eq!(ports("mobile-int8_ports"), ["input_1 i8", "softmax i8"]);
    // It has no signature.
    assert_eq!(ports("mobile-uint8"), ["input_1 u8", "Identity u8"]);
}

#[test]
fn a_file_whose_ops_mix_samples_takes_only_its_own_batch() {
    let batch =
        |case| imported(&Import::new(file(case))).unwrap().0.network().inputs()[0].shape()[0];
    assert_eq!([batch("one_sample-float"), batch("shapes-float")], [Some(1), None]);
}

#[test]
fn all_that_is_refused_is_named_in_one_error() {
    let words = ["TOPK_V2", "CUMSUM", "FlexTan", "recurrent", "`output_layer`", "ONNX"];
    assert_error(imported(&Import::new(file("refused-flex"))), &words);
    assert_error(imported(&Import::new(file("mobile-int16"))), &["CONV_2D", "2 more", "int16"]);
}

#[test]
fn a_model_can_end_in_front_of_what_is_refused() {
    let ending_at = |layer| imported(&Import::new(file("refused-flex")).output_layer(layer));
    assert_error(ending_at("absent"), &["no layer `absent`", "model/tf.math.abs/Abs"]);
    let (model, vars) = ending_at("model/tf.math.abs/Abs").unwrap();
    let mut step = Step::eval(|cx, [x]| [model.network().forward(cx, x)]);
    let y = step.run(&vars, &[Tensor::full([2, 5, 3], -2.0)]).unwrap();
    assert_eq!(y[0].to_vec::<f32>(), [2.0; 30]);
}

#[test]
fn gradients_are_those_of_keras_also_at_corners() -> Result<()> {
    let folder = cases().with_file_name("gradients");
    let (model, mut vars) = imported(&Import::new(folder.join("model.tflite")))?;
    let params = model.params();
    let mut step = Step::new(|cx, [x]| {
        let gradients = cx.gradients(&model.network().forward(cx, x).square().mean(..), &params);
        let flat = |param| gradients.get(param).map(|it| it.reshape([it.size()])).unwrap();
        [Tensor::concat(&params.iter().map(flat).collect::<Vec<_>>(), 0)]
    });
    let read = |name| Npy::open(folder.join(name))?.read();
    let (got, wanted) = (step.run(&mut vars, &[read("input.npy")?])?, read("gradients.npy")?);
    assert_eq!(got[0].shape(), wanted.shape());
    let error = (&got[0] - &wanted).abs().max(..) / wanted.abs().max(..);
    assert!(error.item::<f32>() < 1e-4, "{error}");
    Ok(())
}

#[test]
fn a_binary_model_trains_further() {
    let (model, mut vars) = imported(&Import::new(file("residual-lce"))).unwrap();
    let (net, params) = (model.network(), model.params());
    assert_eq!(params.iter().filter(|param| param.is_binary()).count(), 2);
    let x = arrays(&cases().join("residual-lce"), "input").unwrap().remove(0);
    let (batch, adam) = ([x, Tensor::from([4, 0])], Adam::new(&mut vars, &params, 0.01));
    let mut step = Step::new(|cx, [x, y]| {
        let loss = cross_entropy(&net.forward(cx, x), y);
        adam.update(cx, &cx.gradients(&loss, &params));
        [loss]
    });
    let losses: Vec<f32> =
        (0..20).map(|_| step.run(&mut vars, &batch).unwrap()[0].item()).collect();
    assert!(losses[19] < losses[0] / 2.0, "{losses:?}");
}
