//! Whole programs, written as a user would write them. The manual links to them.

mod distillation;
mod fine_tuning;
mod segmentation;
mod sensor_windows;

use bitgrad::prelude::*;
use bitgrad_runtime::Model;

/// Asserts that a `.bnn` file gives the bits that `net` predicts, a sample at a time.
fn assert_runtime_agrees(file: &[u8], net: impl Layer, vars: &Vars, x: &Tensor) -> Result<()> {
    let mut runner = Model::from_bytes(file)?.runner(1)?;
    let predicted = predict(net, vars, x)?;
    let bits = |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
    for row in 0..x.dim(0) {
        let embedded = runner.run(&x.at(0, row).to_vec::<f32>())?;
        assert_eq!(bits(embedded), bits(&predicted.at(0, row).to_vec()), "sample {row}");
    }
    Ok(())
}
