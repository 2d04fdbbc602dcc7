//! Which ops share a row of a summary.

use bitgrad::prelude::*;

#[test]
fn the_ops_of_a_layer_without_a_path_are_one_row() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 0);
    let net = Sequential::new()
        .then(Lambda::new(|_, x| x * 2.0 - 1.0))
        .then(Conv2d::new(vars.scope("conv"), 1, 2, 1))
        .then(Activation::Gelu)
        .then(MaxPool2d::new(2))
        .then(Lambda::new(|_, x| (x.abs() + 1.0).log().sqrt().flatten(1)))
        .then(Dense::builder(vars.scope("dense"), 8, 3).activation(Activation::Gelu).build());
    let summary = export(&net, &vars, [4, 4, 1])?.summary()?;
    let rows = summary.layers().iter().map(|row| (row.name(), row.output_shape()));
    let expected: [(&str, &[usize]); 6] = [
        ("mul, sub", &[4, 4, 1]),
        ("conv", &[4, 4, 2]),
        ("Gelu", &[4, 4, 2]),
        ("max_pool", &[2, 2, 2]),
        ("abs, add, ..", &[8]),
        ("dense", &[3]),
    ];
    assert_eq!(rows.collect::<Vec<_>>(), expected, "{summary}");
    Ok(())
}
