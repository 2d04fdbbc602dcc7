//! Networks from the real exporters, as `fixtures/onnx/make_cases.py` writes them.

use std::path::Path;

use bitgrad::prelude::*;
use bitgrad::{Import, export_network};
use bitgrad_export::Predict;

use crate::recorded::{Recorded, case, folders, imported};

const TOLERANCE: f64 = 1e-4;

/// What differs, with the sizes as the file leaves them, and then given and packed for any batch.
fn difference(folder: &Path) -> Result<Option<String>> {
    let (recorded, import) = (Recorded::read(folder), Import::new(folder.join("model.onnx")));
    let outputs = recorded.predicted(&imported(&import)?)?;
    if let Some(difference) = recorded.difference(&outputs, TOLERANCE, TOLERANCE) {
        return Ok(Some(difference));
    }
    let sized =
        recorded.inputs.iter().fold(import, |import, x| import.input_shape(&x.shape()[1..]));
    let (model, vars) = imported(&sized)?;
    let mut network: Network = model.network().clone();
    if recorded.facts["fixed_batch"] == true {
        let spec = |x: &Tensor| {
            TensorSpec::new(x.dtype(), Vec::from_iter(x.shape().iter().copied().map(Some)))
        };
        let specs = recorded.inputs_for(&network).iter().map(spec).collect();
        let (open, names) = (model.network(), network.outputs().to_vec());
        network = Network::new_variadic(specs, names, |cx, x| open.call_with_softmax(cx, x));
    }
    let exported = export_network(&network, &vars)?;
    let mut runner = exported.to_model()?.runner(recorded.inputs[0].dim(0))?;
    let outputs = runner.predict(&recorded.inputs_for(model.network()))?;
    if let Some(difference) = recorded.difference(&outputs, TOLERANCE, TOLERANCE) {
        return Ok(Some(format!("once it is packed, {difference}")));
    }
    let summary = exported.summary()?;
    let products = summary.layers().iter().filter(|layer| layer.input_bits().is_some());
    let packed = products.filter(|layer| layer.why_not_packed().is_none()).count();
    Ok((recorded.facts["packed"] != packed)
        .then(|| format!("{packed} products are packed:\n{summary}")))
}

/// The number of cases that were checked.
fn check_all(parent: &Path) -> usize {
    let folders = folders(parent);
    let failure = |folder: &Path| {
        let how = difference(folder).unwrap_or_else(|error| Some(error.to_string()))?;
        Some(format!("{}: {how}", folder.display()))
    };
    let failures: Vec<_> = folders.iter().filter_map(|folder| failure(folder)).collect();
    assert!(
        failures.is_empty(),
        "{} of {} differ:\n{}",
        failures.len(),
        folders.len(),
        failures.join("\n")
    );
    folders.len()
}

#[test]
fn the_fixtures_agree_with_pytorch_and_run_packed() {
    assert_eq!(check_all(&case("")), 29);
}

#[test]
#[ignore = "needs a folder of cases in BITGRAD_ONNX_CASES"]
fn other_cases_agree_with_pytorch_and_run_packed() {
    let folder = std::env::var_os("BITGRAD_ONNX_CASES").expect("BITGRAD_ONNX_CASES names a folder");
    assert!(check_all(folder.as_ref()) > 0, "{folder:?} has no cases");
}
