//! Prints a network's launches, bytes and tensor-core instructions: `cargo xtask gpu-counts`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::process::ExitCode;

use bitgrad::zoo::Architecture;
use bitgrad_cuda::{Census, CountedLaunch, Counts};
use bitgrad_ir::Type;
use bitgrad_tests::gpu_plans::Workload;
use clap::Parser;

/// Counts what a network asks of a GPU, in inference and in a training step. It needs no GPU.
#[derive(Parser)]
#[command(bin_name = "cargo xtask gpu-counts")]
struct Options {
    /// The compute capability, as in sm_90.
    #[arg(long, default_value_t = 90, value_parser = clap::value_parser!(u32).range(75..))]
    architecture: u32,
    /// A network of the zoo.
    #[arg(long, default_value_t = Workload::QUICKNET.model, value_parser = model)]
    model: Architecture,
    /// How many images.
    #[arg(long, default_value_t = Workload::QUICKNET.batch)]
    batch: usize,
    /// Their height and width.
    #[arg(long, default_value_t = Workload::QUICKNET.side)]
    side: usize,
    /// Lists every launch, with the types that it reads and writes.
    #[arg(long)]
    each: bool,
}

fn model(name: &str) -> Result<Architecture, String> {
    let names = || Architecture::ALL.iter().map(ToString::to_string);
    let position = names().position(|known| known.eq_ignore_ascii_case(name));
    let unknown = || format!("the zoo has {}", names().collect::<Vec<_>>().join(", "));
    position.map(|position| Architecture::ALL[position]).ok_or_else(unknown)
}

fn main() -> ExitCode {
    if let Err(error) = run(&Options::parse()) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(&Options { architecture, model, batch, side, each }: &Options) -> bitgrad::Result<()> {
    let workload = Workload { model, batch, side };
    let runs = [
        ("Inference in f16", workload.inference(architecture)?),
        ("A training step in bf16", workload.training(architecture)?),
    ];
    println!("{model}, {batch} images of {side} by {side}, sm_{architecture}. Nothing has run.");
    for (title, census) in &runs {
        println!("\n{title}, in {} MiB of memory", census.memory_bytes >> 20);
        print_row("", ["launches", "MB read", "MB written", "MB in all", "mma.sync"], "");
        if each {
            census.launches.iter().for_each(print_launch);
        } else {
            print_kinds(census);
        }
        print_row("total", cells(census.total()), "");
        println!("{:<42}{:>12}", "longest chain of launches", census.longest_chain);
    }
    Ok(())
}

/// The kernel, and the op if kernels of that name serve several.
fn kind(launch: &CountedLaunch) -> String {
    let is_product = ["conv", "dense", "matmul"].iter().any(|op| launch.op.starts_with(op));
    let kernel = launch.source.name;
    if is_product { format!("{}: {kernel}", launch.op) } else { kernel.into() }
}

fn print_kinds(census: &Census) {
    let mut kinds: BTreeMap<String, Vec<Counts>> = BTreeMap::new();
    for launch in &census.launches {
        kinds.entry(kind(launch)).or_default().push(launch.counts);
    }
    let mut kinds: Vec<(String, Counts)> =
        kinds.into_iter().map(|(kind, all)| (kind, all.into_iter().sum())).collect();
    kinds.sort_by_key(|(_, counts)| Reverse(counts.bytes()));
    kinds.iter().for_each(|(kind, counts)| print_row(kind, cells(*counts), ""));
}

fn print_launch(launch: &CountedLaunch) {
    let list = |types: &[Type]| types.iter().map(Type::to_string).collect::<Vec<_>>().join(" ");
    let types = format!("  {} -> {}", list(&launch.operands), list(&launch.results));
    print_row(&kind(launch), cells(launch.counts), &types);
}

fn cells(counts: Counts) -> [String; 5] {
    let [read, written, all] = [counts.read, counts.written, counts.bytes()]
        .map(|bytes| format!("{:.1}", bytes as f64 / 1e6));
    [counts.launches.to_string(), read, written, all, counts.matrix_instructions.to_string()]
}

fn print_row(name: &str, cells: [impl AsRef<str>; 5], note: &str) {
    let cells = cells.map(|cell| format!("{:>12}", cell.as_ref())).concat();
    println!("{name:<42}{cells}{note}");
}
