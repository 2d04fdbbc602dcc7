//! `cargo xtask bench-growth`.

use crate::{Result, shell};

#[derive(clap::Args)]
pub struct Options {
    /// Runs only the rows whose name contains one of these, such as "compiled".
    names: Vec<String>,
}

pub fn run(options: &Options) -> Result {
    shell::run(shell::cargo().args(["build", "--release", "--package", "bitgrad-cli"]))?;
    let mut cargo = shell::cargo();
    cargo.args(["run", "--release", "--package", "bitgrad-benches", "--bin", "bench-growth", "--"]);
    shell::run(cargo.args(&options.names))
}
