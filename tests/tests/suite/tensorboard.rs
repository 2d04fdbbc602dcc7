//! The event files of the `TensorBoard` callback.

use std::path::Path;
use std::process::Command;

use bitgrad::History;
use bitgrad::callbacks::TensorBoard;
use bitgrad::prelude::*;
use bitgrad_tests::support::assert_error;
use serde_json::{Value, json};

/// Epochs of 70 batches, in which the metric `x` is the batch's number. It stops after each epoch.
fn run(board: impl Fn() -> TensorBoard, epochs: usize) -> Result<History> {
    let (mut vars, mut history) = (Vars::new(Device::cpu(), 0), History::default());
    let batches = Data::from_tensors([Tensor::arange(70) + 1])?.batches(1);
    for epoch in 1..=epochs {
        let step = Step::new(|cx, [x]| {
            cx.metric("x", x);
            cx.metric(&"größe/".repeat(30), &(x * -0.5));
            []
        });
        let mut trainer = Trainer::from_steps(step, None).callback(board());
        trainer.resume(&mut vars, &batches, epoch, &mut history)?;
    }
    Ok(history)
}

#[test]
fn each_run_adds_a_file_and_a_folder_that_cannot_be_made_is_an_error() -> Result<()> {
    let root = tempfile::tempdir()?;
    let folder = root.path().join("runs/first");
    run(|| TensorBoard::new(&folder), 2)?;
    let files = folder.read_dir()?.collect::<std::io::Result<Vec<_>>>()?;
    assert_eq!(files.len(), 2);
    assert_error(run(|| TensorBoard::new(files[0].path()), 1), &["events.out.tfevents"]);
    assert_error(run(|| TensorBoard::new(&folder).every(0), 1), &["at least 1"]);
    Ok(())
}

#[test]
#[ignore = "needs BITGRAD_TENSORBOARD, a Python that has TensorBoard; CI sets it"]
fn tensorboards_own_reader_finds_every_value() -> Result<()> {
    let folder = tempfile::tempdir()?;
    run(|| TensorBoard::new(folder.path()).every(45), 2)?;
    let python = std::env::var_os("BITGRAD_TENSORBOARD").expect("BITGRAD_TENSORBOARD is set");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/tensorboard/read.py");
    let read = Command::new(python).arg("-B").arg(script).arg(folder.path()).output()?;
    assert!(read.status.success(), "{}", String::from_utf8_lossy(&read.stderr));
    let long = "größe/".repeat(30);
    let expected = json!({
        "x": [[1, 35.5], [2, 35.5]],
        "batch/x": [[45, 45.0], [90, 20.0], [135, 65.0]],
        long.clone(): [[1, -17.75], [2, -17.75]],
        format!("batch/{long}"): [[45, -22.5], [90, -10.0], [135, -32.5]],
    });
    assert_eq!(serde_json::from_slice::<Value>(&read.stdout).unwrap(), expected);
    Ok(())
}
