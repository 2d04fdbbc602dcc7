//! The `bitgrad` command, which `cargo xtask bench-growth` builds beside this program.

use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use bitgrad::data::write_npy;
use bitgrad::prelude::*;
use bitgrad_benches::Result;

use crate::row::{Cost, Row};

pub const ROWS: &[Row] = &[
    Row {
        name: "Memory of `bitgrad run`, images of 1024x1024",
        size: 3,
        measure: |images| peak_of_run(images, 1024),
    },
    Row {
        name: "Memory of `bitgrad run`, rows in each of 32 images 1024 wide",
        size: 100,
        measure: |height| peak_of_run(32, height),
    },
];

/// A float stem and a pool, whose activations are far larger than the image.
fn peak_of_run(images: usize, height: usize) -> Result<Cost> {
    let (folder, shape) = (tempfile::tempdir()?, [height, 1024, 3]);
    let mut vars = Vars::new(Device::cpu(), 0);
    let net = Sequential::new()
        .then(Conv2d::new(vars.scope("stem"), 3, 32, 3))
        .then(GlobalAveragePool2d::new());
    export(&net, &vars, shape)?.save(folder.path().join("model.bnn"))?;
    let image = Tensor::ones(shape).cast(DType::U8).unsqueeze(0);
    write_npy(folder.path().join("images.npy"), (0..images).map(|_| Ok(image.clone())))?;

    let program = env::current_exe()?.with_file_name("bitgrad");
    let mut command = Command::new(&program);
    command.args(["run", "model.bnn", "images.npy"]).current_dir(&folder).stdout(Stdio::null());
    let mut child = command.spawn().map_err(|error| format!("{}: {error}", program.display()))?;
    let mut kibibytes = 0.0;
    loop {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(Cost::Bytes(kibibytes * 1024.0)),
            Some(status) => return Err(format!("bitgrad run failed: {status}").into()),
            None => thread::sleep(Duration::from_millis(1)),
        }
        // A process that has ended has no peak to tell.
        let status = fs::read_to_string(format!("/proc/{}/status", child.id()))?;
        if let Some(peak) = status.split_whitespace().skip_while(|&word| word != "VmHWM:").nth(1) {
            kibibytes = peak.parse()?;
        }
    }
}
