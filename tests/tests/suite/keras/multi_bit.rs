//! Ternary and k-bit layers: in a file that holds them as floats, and imported.

use bitgrad::keras::Import;
use bitgrad::prelude::*;
use bitgrad::runtime::Model;
use bitgrad::{Summary, export_network};

use super::recorded::agree;
use super::{case, imported};
use crate::importing::arrays;

const CASE: &str = "multi_bit_quantizers";

/// What release 0.1 imported the case as: `f32` weights behind palettes.
const PALETTES: &[u8] = include_bytes!("../../../fixtures/models/palettes.bnn");

#[test]
fn a_file_of_palettes_gives_larqs_results() -> Result<()> {
    let (x, want) = (&arrays(&case(CASE), "input")?[0], &arrays(&case(CASE), "output")?[0]);
    let model = Model::from_bytes(PALETTES)?;
    for runner in [model.runner(x.dim(0)), model.compact_runner(x.dim(0))] {
        agree("the output", &Tensor::new(runner?.run(&x.to_vec::<f32>())?, want.shape())?, want)?;
    }
    Ok(())
}

#[test]
fn imported_layers_multiply_codes_at_the_widths_that_the_old_file_only_declares() -> Result<()> {
    let (model, vars) = imported(&Import::new(case(CASE).join("model.h5")))?;
    let new = export_network(model.network(), &vars)?.summary()?;
    let old = Summary::of(&Model::from_bytes(PALETTES)?)?;
    assert_eq!(new.total().macs(), old.total().macs());
    assert_eq!([1, 2].map(|bits| new.total().weights()[&bits]), [315, 1196]);
    for layer in new.layers() {
        assert_eq!(layer.why_not_packed(), None);
        assert!(
            !layer.kernels().iter().any(|name| name.contains("float") || *name == "reference"),
            "{new}"
        );
    }
    Ok(())
}
