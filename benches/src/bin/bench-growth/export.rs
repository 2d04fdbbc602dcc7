//! Exporting a model, and preparing it to run.

use bitgrad::prelude::*;
use bitgrad::runtime::{Limits, Model};
use bitgrad_benches::Result;

use crate::networks::{self, FEATURES, IMAGE, store};
use crate::row::{Cost, Row};

pub const ROWS: &[Row] = &[
    Row {
        name: "Export, binary residual blocks",
        size: 100,
        measure: |blocks| {
            let mut vars = store();
            let net = networks::residual(&mut vars, blocks);
            Cost::time(|| Ok(export(&net, &vars, IMAGE).map(drop)?))
        },
    },
    Row {
        name: "Loading and making a runner, binary residual blocks",
        size: 100,
        measure: |blocks| {
            let mut vars = store();
            let file = export(networks::residual(&mut vars, blocks), &vars, IMAGE)?.to_bytes();
            Cost::time(|| make_runner(&file))
        },
    },
    Row {
        name: "Export, steps of a recurrent network",
        size: 100,
        measure: |steps| {
            let mut vars = store();
            let net = networks::recurrent(&mut vars);
            Cost::time(|| Ok(export(&net, &vars, [steps, FEATURES]).map(drop)?))
        },
    },
    Row {
        name: "Size of the file, calls of one binary layer",
        size: 1,
        measure: |calls| Ok(Cost::Bytes(repeated_layer(calls)?.len() as f64)),
    },
];

fn make_runner(file: &[u8]) -> Result {
    Ok(Model::from_bytes_within(file, Limits::default().max_ops(usize::MAX))?
        .runner(1)
        .map(drop)?)
}

fn repeated_layer(calls: usize) -> Result<Vec<u8>> {
    let mut vars = store();
    let layer = QuantDense::builder(vars.scope("shared"), 4096, 4096).build();
    let net = Lambda::new(|cx, x| (0..calls).fold(x.clone(), |x, _| layer.forward(cx, &x)));
    Ok(export(net, &vars, [4096])?.to_bytes())
}
