//! `cargo xtask gpu-counts`.

use crate::{Result, shell};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Options {
    /// The report's own, which `--help` lists.
    #[arg(allow_hyphen_values = true)]
    options: Vec<String>,
}

pub fn run(Options { options }: &Options) -> Result {
    let mut command = shell::cargo();
    command.args(["run", "--quiet", "--package", "bitgrad-tests", "--features", "cuda"]).args([
        "--bin",
        "gpu_counts",
        "--",
    ]);
    shell::run(command.args(options))
}
