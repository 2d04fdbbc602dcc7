//! Capturing, compiling and running a training step.

use bitgrad::prelude::*;
use bitgrad_benches::Result;

use crate::networks::{self, IMAGE, store};
use crate::row::{Cost, Row};

pub const ROWS: &[Row] = &[
    Row {
        name: "First compiled step, binary residual blocks",
        size: 100,
        measure: |blocks| Cost::time(residual_blocks(blocks)),
    },
    Row {
        name: "Memory of that step, binary residual blocks",
        size: 100,
        measure: |blocks| Cost::memory(residual_blocks(blocks)),
    },
    Row {
        name: "First compiled step, variables",
        size: 200,
        measure: |count| Cost::time(variables(count)),
    },
    Row {
        name: "First compiled step, steps of a recurrent network",
        size: 100,
        measure: |steps| Cost::time(recurrence(steps)),
    },
    Row {
        name: "Eager gradient of `x.at(1, t)` for each t, steps",
        size: 100,
        measure: |steps| Cost::time(gradient_of_parts(steps, true, |x, t| x.at(1, t))),
    },
    Row {
        name: "The same in a first compiled step, steps",
        size: 100,
        measure: |steps| Cost::time(gradient_of_parts(steps, false, |x, t| x.at(1, t))),
    },
    Row {
        name: "Eager gradient of a `gather` for each t, steps",
        size: 100,
        measure: |steps| {
            let pair = |x: &Tensor, t: usize| x.gather(1, &Tensor::from([t as i32, t as i32 / 2]));
            Cost::time(gradient_of_parts(steps, true, pair))
        },
    },
];

/// One step of Adam on all parameters.
fn train(
    mut vars: Vars,
    input: Tensor,
    loss: impl Fn(&Cx, &Tensor) -> Tensor + Send + Sync + 'static,
) -> impl FnOnce() -> Result {
    let params = vars.params("");
    let adam = Adam::new(&mut vars, &params, 1e-3);
    let mut step = Step::new(move |cx, [x]| {
        let loss = loss(cx, x);
        adam.update(cx, &cx.gradients(&loss, &params));
        [loss]
    });
    move || Ok(step.run(&mut vars, &[input]).map(drop)?)
}

fn residual_blocks(blocks: usize) -> impl FnOnce() -> Result {
    let mut vars = store();
    let net = networks::residual(&mut vars, blocks);
    let images = Tensor::random_normal([&[2], &IMAGE[..]].concat(), 1);
    train(vars, images, move |cx, x| net.forward(cx, x).mean(..))
}

/// Many small variables, which a loss adds up.
fn variables(count: usize) -> impl FnOnce() -> Result {
    let mut vars = store();
    let weights: Vec<Var> =
        (0..count).map(|index| vars.scope("net").var(index, [16]).param()).collect();
    train(vars, Tensor::ones([16]), move |cx, x| {
        let terms = weights.iter().map(|weight| (cx.read(weight) * x).sum(..));
        terms.reduce(|sum, term| sum + term).expect("there are variables")
    })
}

fn recurrence(steps: usize) -> impl FnOnce() -> Result {
    let mut vars = store();
    let net = networks::recurrent(&mut vars);
    let sequences = Tensor::random_normal([8, steps, networks::FEATURES], 1);
    train(vars, sequences, move |cx, x| net.forward(cx, x).mean(..))
}

fn gradient_of_parts(
    steps: usize,
    eager: bool,
    part: fn(&Tensor, usize) -> Tensor,
) -> impl FnOnce() -> Result {
    let step = Step::eval(move |_, [x]| {
        let total = |[x]: &[Tensor; 1]| {
            let terms = (0..steps).map(|t| part(x, t).square().sum(..));
            terms.reduce(|sum, term| sum + term).expect("there are steps")
        };
        bitgrad::grad(total, [x]).1
    });
    let sequences = Tensor::random_normal([32, steps, 128], 1);
    move || Ok(step.eager(eager).run(&store(), &[sequences]).map(drop)?)
}
