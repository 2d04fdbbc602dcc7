//! `cargo xtask cuda-check`: every test of the CUDA path, with the emulator for a GPU.

use std::process::Command;
use std::{env, fs};

use crate::{Result, shell};

/// The tests that run a second time, through the calls that a real GPU gets.
const THROUGH_THE_DRIVER: [&str; 4] = ["plans::", "training::", "packed::", "table::tiled_layers"];

/// And a third time as under `compute-sanitizer`. The mock, like that, knows only where allocations end.
const WITH_EXACT_ALLOCATIONS: [&str; 3] = ["training::a_failed_step", "packed::", "scan::"];

#[derive(clap::Args)]
pub struct Options {
    /// Runs only the tests whose names contain one of these.
    filters: Vec<String>,
    /// The compute capability to emulate, as in sm_90.
    #[arg(long, default_value_t = 90)]
    architecture: u32,
    /// Runs every row of the parity tables in every precision, and not a sample of them.
    #[arg(long)]
    whole_parity: bool,
}

pub fn run(options: &Options) -> Result {
    let nvrtc = env::var_os("BITGRAD_NVRTC").ok_or(
        "set BITGRAD_NVRTC to the folder that holds libnvrtc.so.13; docs/gpu.md says how to install it",
    )?;
    let nvrtc = std::path::absolute(nvrtc)?;
    let mock_folder = shell::root().join("target/mock-driver");
    let mock = mock_folder.join("libcuda.so");
    fs::create_dir_all(&mock_folder)?;
    shell::run(
        Command::new("g++")
            .args(["-std=c++17", "-shared", "-fPIC", "-Wall", "-Werror", "-isystem"])
            .arg(nvrtc.join("../include"))
            .arg(shell::root().join("kernels/cuda/emulator/mock_driver.cpp"))
            .arg("-o")
            .arg(&mock),
    )?;

    let test = |arguments: &[&str]| {
        let mut command = shell::cargo();
        // With the whole workspace's features, what `cargo test --workspace` has built is used again.
        command
            .args(["test", "--workspace", "--features", "bitgrad-tests/emulator", "--no-fail-fast"])
            .args(arguments)
            .env("BITGRAD_NVRTC", &nvrtc)
            .env("BITGRAD_MOCK_DRIVER", &mock)
            .env("BITGRAD_TEST_GPU", "1")
            .envs(options.whole_parity.then_some(("BITGRAD_WHOLE_PARITY", "1")))
            .env("BITGRAD_CUDA_EMULATE", options.architecture.to_string())
            .env("BITGRAD_CACHE", shell::root().join("target/kernel-cache"));
        command
    };
    let own = ["--test", "device", "--test", "gpu", "--", "--include-ignored"];
    shell::run(test(&own).args(&options.filters))?;
    if !options.filters.is_empty() {
        return Ok(());
    }
    shell::run(&mut test(&["--test", "cli", "--", "cuda::"]))?;
    for (filters, exact) in [(&THROUGH_THE_DRIVER[..], "0"), (&WITH_EXACT_ALLOCATIONS, "1")] {
        // One test at a time, since another's wait would hide a missing one.
        shell::run(
            test(&own)
                .args(filters)
                .arg("--test-threads=1")
                .env("BITGRAD_CUDA_EMULATE", "driver")
                .env("BITGRAD_CUDA_EXACT", exact)
                .env("MOCK_CARD", options.architecture.to_string())
                .env("LD_LIBRARY_PATH", &mock_folder),
        )?;
    }
    Ok(())
}
