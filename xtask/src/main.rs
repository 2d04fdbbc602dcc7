//! The project's own commands, one module each.

#![forbid(unsafe_code)]

#[cfg(feature = "api")]
mod api;
mod bench;
mod check_install;
mod cuda_check;
mod cycles;
mod gpu_bundle;
mod gpu_counts;
mod parity;
mod shell;
mod tidy;

use std::process::ExitCode;

use clap::Parser;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Benchmarks and checks for bitgrad's developers.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Lists the public API in api/, and fails if a line of it has disappeared or changed.
    Api(ApiOptions),
    /// Measures how time and memory grow with the size of a job.
    BenchGrowth(bench::growth::Options),
    /// Times the CPU kernels against the f32 FMA peak.
    BenchKernels(bench::kernels::Options),
    /// Times inference and training steps of whole models, and measures peak memory.
    BenchModels(bench::models::Options),
    /// Times common eager ops and their gradients beside PyTorch, for docs/benchmarks-ops.md.
    BenchOps(bench::ops::Options),
    /// Measures all that docs/benchmarks.md shows, peers included, and rewrites its figures.
    BenchPage(bench::page::Options),
    /// Times two one-thread ranks against one. It needs Open MPI.
    BenchRanks,
    /// Times products of narrow integers beside their peers, for docs/kernels/integer.md.
    BenchWidths(bench::widths::Options),
    /// Installs the command and builds a program, from the packages and from a git URL.
    CheckInstall,
    /// Compiles the CUDA kernels with NVRTC and runs them under emulation. It needs no GPU.
    CudaCheck(cuda_check::Options),
    /// Makes a folder that tests and times bitgrad on a machine with a GPU but no Rust.
    GpuBundle(gpu_bundle::Options),
    /// Counts a network's launches, bytes and tensor-core instructions on a GPU. It needs none.
    GpuCounts(gpu_counts::Options),
    /// Checks the arrows between crates, the `unsafe` boundary, and that cargo alone builds it.
    Tidy,
    /// Checks every op, layer, loss and optimizer, and random graphs, and prints a table.
    Parity(parity::Options),
}

#[derive(clap::Args)]
struct ApiOptions {
    /// Writes nothing, and fails if the listing is out of date.
    #[arg(long)]
    check: bool,
}

#[cfg(feature = "api")]
use api::run as api;

/// Starts again with the dependencies that no other task needs.
#[cfg(not(feature = "api"))]
fn api(_: &ApiOptions) -> Result {
    let mut cargo = shell::cargo();
    cargo.args(["run", "--quiet", "--package", "xtask", "--features", "api", "--"]);
    shell::run(cargo.args(std::env::args_os().skip(1)))
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Api(options) => api(&options),
        Task::BenchGrowth(options) => bench::growth::run(&options),
        Task::BenchKernels(options) => bench::kernels::run(&options),
        Task::BenchModels(options) => bench::models::run(&options),
        Task::BenchOps(options) => bench::ops::run(&options),
        Task::BenchPage(options) => bench::page::run(&options),
        Task::BenchRanks => bench::ranks::run(),
        Task::BenchWidths(options) => bench::widths::run(&options),
        Task::CheckInstall => check_install::run(),
        Task::CudaCheck(options) => cuda_check::run(&options),
        Task::GpuBundle(options) => gpu_bundle::run(&options),
        Task::GpuCounts(options) => gpu_counts::run(&options),
        Task::Tidy => tidy::run(),
        Task::Parity(options) => parity::run(&options),
    };
    if let Err(error) = outcome {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
