//! Comparing an imported model with what the file's own engine gave.

use std::path::Path;

use bitgrad::prelude::*;
use bitgrad::{Error, ErrorKind, Import, export_network};
use bitgrad_export::Predict;

use super::imported;
use crate::importing::arrays;

const TOLERANCE: f32 = 1e-4;

/// Runs the folder's model eagerly, compiled and packed. For each output, gives the number of
/// elements that are one step away. Floats must agree to the tolerance.
pub fn check(folder: &Path) -> Result<Vec<usize>> {
    let (inputs, want) = (arrays(folder, "input")?, arrays(folder, "output")?);
    let import = Import::new(folder.join("model.tflite"));
    let import = inputs.iter().fold(import, |import, x| import.input_shape(&x.shape()[1..]));
    let (model, vars) = imported(&import)?;
    let network = model.network();
    let inputs: Vec<_> =
        inputs.iter().zip(network.inputs()).map(|(x, spec)| x.cast(spec.dtype())).collect();
    let steps = arrays(folder, "steps")?.first().map_or(vec![0.0; want.len()], Tensor::to_vec);

    let mut runs = Vec::new();
    for eager in [true, false] {
        let mut step = Step::eval_variadic(|cx, x| network.call_with_softmax(cx, x)).eager(eager);
        runs.push(step.run(&vars, &inputs)?.into_outputs());
    }
    let packed = export_network(network, &vars)?.to_model()?;
    runs.push(packed.runner(inputs[0].dim(0))?.predict(&inputs)?);
    let mut misses = vec![0; want.len()];
    for got in runs {
        assert_eq!(got.len(), want.len(), "{folder:?}");
        for (at, got) in got.iter().enumerate() {
            let missed = compare(got, &want[at], steps[at]);
            misses[at] =
                misses[at].max(missed.map_err(|error| error.context(format!("output {at}")))?);
        }
    }
    Ok(misses)
}

fn compare(got: &Tensor, want: &Tensor, step: f32) -> Result<usize> {
    let differs = |message| Err(Error::new(ErrorKind::Mismatch, message));
    if got.shape() != want.shape() {
        return differs(format!("it is {:?}, not {:?}", got.shape(), want.shape()));
    }
    let want = want.to_vec::<f32>();
    let rounding = TOLERANCE * want.iter().fold(0.01, |most: f32, x| most.max(x.abs()));
    let errors: Vec<_> =
        got.to_vec::<f32>().iter().zip(&want).map(|(a, b)| (a - b).abs()).collect();
    let (worst, allowed) = (errors.iter().copied().max_by(f32::total_cmp), step + rounding);
    match worst.filter(|worst| worst.is_nan() || *worst > allowed) {
        Some(worst) => differs(format!("it is off by {worst}, and may be by {allowed}")),
        None => Ok(errors.iter().filter(|&&error| error > rounding).count()),
    }
}
