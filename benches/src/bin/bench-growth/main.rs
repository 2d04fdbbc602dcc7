//! `cargo xtask bench-growth`: the cost of each job at one size and at ten times that size.
//!
//! To add rows, give a module its `ROWS`, and name it in `TOPICS`.

#![forbid(unsafe_code)]

mod command;
mod export;
mod networks;
mod row;
mod steps;
mod training;

use std::process::{Command, ExitCode, Stdio};

use bitgrad_benches::{Result, exit_code};
use clap::Parser;

use row::{Cost, Row};

const TOPICS: &[&[Row]] = &[
    // One on each line, in the table's order.
    steps::ROWS,
    export::ROWS,
    training::ROWS,
    command::ROWS,
];

/// Prints the cost of each job at one size and at ten times that size.
#[derive(Parser)]
struct Options {
    /// Runs only the rows whose name contains one of these.
    names: Vec<String>,
    /// How often each size runs. The lowest cost is shown.
    #[arg(long, default_value = "3")]
    rounds: std::num::NonZeroUsize,
    /// Measures the one named row at this size, in this process.
    #[arg(long)]
    size: Option<usize>,
}

fn rows() -> impl Iterator<Item = &'static Row> {
    TOPICS.iter().copied().flatten()
}

/// In a fresh process, so that no row finds memory or caches that another has left.
fn measure(row: &Row, size: usize) -> Result<Cost> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args([row.name, "--size", &size.to_string()]).stderr(Stdio::inherit());
    let output = command.output()?;
    if !output.status.success() {
        return Err(format!("{:?} failed at size {size}: {}", row.name, output.status).into());
    }
    Cost::decode(String::from_utf8(output.stdout)?.lines().last().unwrap_or_default())
}

fn lowest_cost(row: &Row, size: usize, rounds: usize) -> Result<Cost> {
    let costs: Result<Vec<Cost>> = (0..rounds).map(|_| measure(row, size)).collect();
    Ok(costs?.into_iter().reduce(|a, b| if b < a { b } else { a }).ok_or("there are no rounds")?)
}

fn run(Options { names, rounds, size }: Options) -> Result {
    if let Some(size) = size {
        let row = rows().find(|row| names == [row.name]).ok_or("--size needs a row's full name")?;
        println!("{}", (row.measure)(size)?.encode());
        return Ok(());
    }
    let is_named = |row: &&Row| names.is_empty() || names.iter().any(|it| row.name.contains(it));
    let chosen: Vec<&Row> = rows().filter(is_named).collect();
    let width = chosen.iter().map(|row| row.name.len()).max().ok_or("no row has such a name")?;
    let print = |[name, size, small, large, growth]: [&str; 5]| {
        println!("| {name:width$} | {size:>7} | {small:>9} | {large:>12} | {growth:>6} |");
    };
    print(["Work, and what its size counts", "Size", "Cost", "10x the size", "Growth"]);
    print([&"-".repeat(width), "------:", "--------:", "-----------:", "-----:"]);
    for row in chosen {
        let small = lowest_cost(row, row.size, rounds.get())?;
        let large = lowest_cost(row, 10 * row.size, rounds.get())?;
        let growth = format!("{:.1}x", large.amount() / small.amount());
        print([row.name, &row.size.to_string(), &small.text(), &large.text(), &growth]);
    }
    Ok(())
}

fn main() -> ExitCode {
    exit_code(run(Options::parse()))
}
