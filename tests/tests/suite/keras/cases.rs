use std::fs;
use std::path::Path;

use bitgrad::export_network;
use bitgrad::keras::{self, Import};
use bitgrad::prelude::*;
use bitgrad_tests::support::assert_error;

use super::recorded::{check_each, check_outputs, forms, forms_with_json};
use super::{case, fixtures, imported};
use crate::importing::arrays;

/// The number of files that were checked.
fn check_all(cases: &Path) -> usize {
    let mut results = Vec::new();
    for folder in fs::read_dir(cases).unwrap().map(|entry| entry.unwrap().path()) {
        let h5 = Import::new(folder.join("model.h5"));
        for import in forms(&folder) {
            results.push((check_each(&folder, &import, &h5), import));
        }
        for import in forms_with_json(&folder) {
            results.push((check_outputs(&folder, &import).map(drop), import));
        }
    }
    let failure = |(result, import): &(Result<()>, _)| {
        Some(format!("{import:?}: {}", result.as_ref().err()?))
    };
    let failures: Vec<_> = results.iter().filter_map(failure).collect();
    assert!(
        failures.is_empty(),
        "{} of {} differ:\n{}",
        failures.len(),
        results.len(),
        failures.join("\n")
    );
    results.len()
}

#[test]
fn the_fixtures_agree_with_larq() {
    assert_eq!(check_all(&case("")), 54);
}

#[test]
fn the_files_of_each_version_agree_with_it() {
    assert_eq!(check_all(&fixtures().join("versions")), 17);
}

#[test]
#[ignore = "needs a folder of cases in BITGRAD_LARQ_CASES"]
fn other_cases_agree_with_larq() {
    let folder = std::env::var_os("BITGRAD_LARQ_CASES").expect("BITGRAD_LARQ_CASES names a folder");
    let count = check_all(folder.as_ref());
    assert!(count > 0, "{folder:?} has no cases");
    println!("{count} files agree");
}

/// For each Quant layer of a case: the width of its input, and whether it runs packed.
fn products(name: &str) -> Vec<(u32, bool)> {
    let (model, vars) = imported(&Import::new(case(name).join("model.h5"))).unwrap();
    let summary = export_network(model.network(), &vars).unwrap().summary().unwrap();
    let products = summary.layers().iter().filter(|layer| layer.name().starts_with("quant_"));
    products.map(|layer| (layer.input_bits().unwrap(), layer.why_not_packed().is_none())).collect()
}

#[test]
fn a_lone_quantizer_packs_the_products_behind_it() {
    assert_eq!(
        products("lone_quantizers"),
        [(1, true), (1, true), (1, true), (2, true), (1, true)]
    );
}

#[test]
fn zeros_around_signs_leave_a_convolution_packed() {
    assert_eq!(products("padded_signs")[..4], [(1, true), (1, true), (1, true), (32, false)]);
}

#[test]
fn inputs_outputs_and_weights_keep_their_names() {
    let (model, _) =
        imported(&Import::new(case("shared_layers/model.keras")).scope("old")).unwrap();
    let inputs: Vec<_> = model.network().inputs().iter().map(|spec| spec.name().unwrap()).collect();
    assert_eq!(inputs, ["extra", "photo"]);
    assert_eq!(model.network().outputs(), ["classes", "side"]);
    let weight = model
        .weights()
        .iter()
        .find(|weight| weight.var().path() == "old/model/dense/bias")
        .unwrap();
    assert_eq!((weight.layer(), weight.name()), ("dense", "dense/bias:0"));
}

#[test]
fn an_imported_model_trains_further_within_its_constraints() {
    let (model, mut vars) = imported(&Import::new(case("nested_sequential/model.h5"))).unwrap();
    let [x, labels] =
        ["input", "labels"].map(|stem| arrays(&case("nested_sequential"), stem).unwrap().remove(0));
    let (net, params) = (model.network(), model.params());
    let adam = Adam::new(&mut vars, &params, 0.02);
    let mut step = Step::new(|cx, [x, y]| {
        let loss = cross_entropy(&net.forward(cx, x), y);
        adam.update(cx, &cx.gradients(&loss, &params));
        [loss]
    });
    let batch = [x, labels];
    let losses: Vec<f32> =
        (0..40).map(|_| step.run(&mut vars, &batch).unwrap()[0].item()).collect();
    assert!(losses[39] < losses[0] / 2.0, "{losses:?}");
    // The file's kernels reach 1.15.
    let kernel = params.iter().find(|param| param.is_binary()).unwrap();
    assert_eq!(vars.get(kernel).unwrap().abs().max(..).item::<f32>(), 1.0);
}

#[test]
fn a_file_of_weights_is_listed_but_is_no_model() {
    let path = case("fine_tuning/weights.h5");
    assert_error(imported(&Import::new(&path)), &["weights.h5", "weights only", "model.save"]);
    let layers = keras::Import::new(&path).read_weights().unwrap();
    let (model, vars) = imported(&Import::new(case("fine_tuning/model.keras"))).unwrap();
    let last = layers.iter().rfind(|layer| !layer.weights().is_empty()).unwrap();
    let [(kernel, value), (bias, _)] = last.weights() else { panic!("{last:?}") };
    assert_eq!([last.name(), kernel, bias], ["dense_1", "dense_1/kernel:0", "dense_1/bias:0"]);
    assert_eq!(
        value.to_vec::<f32>(),
        vars.get(&vars.find("dense_1/kernel").unwrap()).unwrap().to_vec::<f32>()
    );
    assert_eq!(
        layers.iter().map(|layer| layer.weights().len()).sum::<usize>(),
        model.weights().len()
    );
}

#[test]
fn a_failed_import_leaves_the_variables_alone() {
    let mut vars = Vars::new(Device::cpu(), 0);
    vars.scope("dense").var("bias", [1]).param();
    let count = vars.iter().len();
    assert_error(
        keras::import(case("dense/model.h5"), &mut vars),
        &["dense/bias", "`Import::scope`"],
    );
    assert_eq!((vars.iter().len(), vars.check().is_ok()), (count, true));
    Import::new(case("dense/model.h5")).scope("other").read(&mut vars).unwrap();
}
