//! Callbacks, readers and checkpoints.

use bitgrad::data::Npy;
use bitgrad::prelude::*;
use bitgrad_benches::Result;

use crate::networks::store;
use crate::row::{Cost, Row};

pub const ROWS: &[Row] = &[
    Row { name: "Early stopping, epochs", size: 10_000, measure: early_stopping },
    Row {
        name: "Shuffled .npy in C order, rows",
        size: 15_000,
        measure: |rows| npy(rows, "False"),
    },
    Row {
        name: "Shuffled .npy in Fortran order, rows",
        size: 15_000,
        measure: |rows| npy(rows, "True"),
    },
    Row { name: "Memory of saving with Adam, MiB of weights", size: 25, measure: saving },
    Row { name: "Memory of restoring with Adam, MiB of weights", size: 25, measure: restoring },
];

/// Each epoch is one empty step, and the patience never runs out.
fn early_stopping(epochs: usize) -> Result<Cost> {
    let step = Step::new(|cx, [x]| {
        cx.metric("loss", x);
        []
    });
    let batches = Data::from_tensors([Tensor::ones([1])])?.batches(1);
    let stopping = EarlyStopping::new(Monitor::min("loss"), epochs);
    let mut trainer = Trainer::from_steps(step, None).progress_bar(false).callback(stopping);
    let mut vars = store();
    Cost::time(|| Ok(trainer.fit(&mut vars, &batches, epochs).map(drop)?))
}

/// Opening a table of 100 `f32` columns, and its first epoch.
///
/// Both sizes keep a Fortran file's copy in memory. From 168,000 rows on it is a file, whose rows
/// cost what those of a C-order file do.
fn npy(rows: usize, fortran: &str) -> Result<Cost> {
    let header =
        format!("{{'descr': '<f4', 'fortran_order': {fortran}, 'shape': ({rows}, 100)}}\n");
    let (len, values) = ((header.len() as u16).to_le_bytes(), vec![1; rows * 400]);
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, [&b"\x93NUMPY\x01\x00"[..], &len, header.as_bytes(), &values].concat())?;
    Cost::time(|| {
        let batches = Data::new(Npy::open(&file)?).shuffled(0).batches(128);
        Ok(batches.epoch(0).try_for_each(|batch| batch.map(drop))?)
    })
}

/// Weights of 1 MiB each, and Adam's two slots for them.
fn with_adam(mebibytes: usize) -> Vars {
    let mut vars = store();
    let weight =
        |index| vars.scope("net").var(index, [1 << 18]).initializer(Initializer::Ones).param();
    let params: Vec<Var> = (0..mebibytes).map(weight).collect();
    Adam::new(&mut vars, &params, 1e-3);
    vars
}

fn saving(mebibytes: usize) -> Result<Cost> {
    let (vars, file) = (with_adam(mebibytes), tempfile::NamedTempFile::new()?);
    Cost::memory(|| Ok(Checkpoint::new(&vars)?.save(&file)?))
}

fn restoring(mebibytes: usize) -> Result<Cost> {
    let (mut vars, file) = (with_adam(mebibytes), tempfile::NamedTempFile::new()?);
    Checkpoint::new(&vars)?.save(&file)?;
    Cost::memory(|| Ok(Checkpoint::load(&file)?.restore(&mut vars)?))
}
