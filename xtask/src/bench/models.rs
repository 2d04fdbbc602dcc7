//! `cargo xtask bench-models`.

use super::figures::Topic;
use super::session::{Effort, Session};
use super::{rows, tables};
use crate::Result;

#[derive(clap::Args)]
pub struct Options {
    /// Runs only the rows whose title contains this text, such as "inference" or "Growth".
    filter: Option<String>,
    /// Runs only this instruction set: portable, avx2, avx512 or neon. May be repeated.
    #[arg(long)]
    isa: Vec<String>,
    /// Also runs Larq, Larq Compute Engine, ONNX Runtime, OpenVINO and PyTorch. The first use
    /// installs them into cached virtual environments.
    #[arg(long)]
    peers: bool,
    /// Prints the time of each node of the graphs instead.
    #[arg(long, conflicts_with_all = ["peers", "json"])]
    profile: bool,
    /// Prints JSON instead of tables.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    effort: Effort,
}

pub fn run(options: &Options) -> Result {
    let mut rows = rows::models();
    rows.retain(|row| !options.profile || row.topic == Topic::Models && !row.is_memory());
    let rows = rows::matching(rows, options.filter.as_deref())?;
    let session = Session::new(&options.isa, options.peers, options.effort)?;
    if options.profile {
        return session.profile(&rows);
    }
    tables::print(&session.run(&rows)?, options.json)
}
