//! Capturing, compiling and running a training step.

use bitgrad::prelude::*;
use bitgrad_benches::Result;

use crate::row::{Cost, Row};

pub const ROWS: &[Row] = &[
    Row {
        name: "First compiled step, variables",
        size: 200,
        measure: |count| Cost::time(variables(count)),
    },
    Row {
        name: "Memory of that step, variables",
        size: 200,
        measure: |count| Cost::memory(variables(count)),
    },
];

/// Adam on many small variables, which a loss adds up.
fn variables(count: usize) -> impl FnOnce() -> Result {
    let mut vars = Vars::new(Device::cpu().threads(1), 0);
    let weights: Vec<Var> = (0..count)
        .map(|index| vars.scope("net").var(index, [16]).initializer(Initializer::Ones).param())
        .collect();
    let params = vars.params("net");
    let adam = Adam::new(&mut vars, &params, 1e-3);
    let mut step = Step::new(move |cx, [x]| {
        let terms = weights.iter().map(|weight| (cx.read(weight) * x).sum(..));
        let loss = terms.reduce(|sum, term| sum + term).expect("there are variables");
        adam.update(cx, &cx.gradients(&loss, &params));
        [loss]
    });
    move || Ok(step.run(&mut vars, &[Tensor::ones([16])]).map(drop)?)
}
