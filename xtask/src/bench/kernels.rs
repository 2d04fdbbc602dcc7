//! `cargo xtask bench-kernels`.

use std::process::Command;

use super::session::{Effort, Session};
use super::{rows, tables};
use crate::{Result, shell};

#[derive(clap::Args)]
pub struct Options {
    /// Runs only the rows whose group and shape contain this text.
    filter: Option<String>,
    /// Runs only this instruction set: portable, avx2, avx512 or neon. May be repeated.
    #[arg(long)]
    isa: Vec<String>,
    /// Threads for each kernel. The peak is always one thread's.
    #[arg(long, default_value_t = 1)]
    threads: usize,
    /// Milliseconds spent timing each row.
    #[arg(long, default_value_t = 300)]
    millis: u64,
    /// Skips the comparison with the reference, which takes longer than the timing.
    #[arg(long)]
    unchecked: bool,
    /// Prints JSON instead of a table.
    #[arg(long)]
    json: bool,
    /// Times only the four packed convolutions, beside Larq Compute Engine, ONNX Runtime,
    /// OpenVINO and PyTorch. The first use installs them into cached virtual environments.
    #[arg(long, conflicts_with_all = ["threads", "unchecked"])]
    peers: bool,
}

pub fn run(options: &Options) -> Result {
    if options.peers {
        let rows = rows::matching(rows::convolutions(), options.filter.as_deref())?;
        let effort = Effort { millis: options.millis, ..Effort::USUAL };
        return tables::print(&Session::new(&options.isa, true, effort)?.run(&rows)?, options.json);
    }
    let mut command = Command::new(shell::benchmark("bench-kernels")?);
    command
        .args(&options.filter)
        .args(options.isa.iter().flat_map(|isa| ["--isa", isa]))
        .args(["--threads", &options.threads.to_string()])
        .args(["--millis", &options.millis.to_string()])
        .args(options.unchecked.then_some("--unchecked"))
        .args(options.json.then_some("--json"));
    shell::run(&mut command)
}
