//! bitgrad's side of `cargo xtask bench-models`, under the protocol in `xtask/src/bench/worker.rs`.
//!
//! With `--profile`, it answers each request with the time of every node instead, and with `--gpu`
//! it runs the model on the GPU.

#![forbid(unsafe_code)]

#[cfg(feature = "cuda")]
mod gpu;
mod profile;
mod workload;

use std::process::ExitCode;

use bitgrad_benches::{Result, exit_code, median_seconds};
use bitgrad_cpu::{Cpu, Isa};

use workload::{Case, Workload};

fn serve(cpu: Cpu, profiling: bool) -> Result {
    let mut prepared: Option<(Case, Box<dyn Workload>)> = None;
    for line in std::io::stdin().lines() {
        let (case, duration) = Case::requested(&line?)?;
        if case.is_memory() {
            println!("{{\"bitgrad\": {}}}", case.peak_growth(cpu)?);
            continue;
        }
        let mut workload = match prepared.take().filter(|(known, _)| *known == case) {
            Some((_, workload)) => workload,
            None => case.warmed_up(cpu)?,
        };
        if profiling {
            profile::print(&mut *workload, duration)?;
        } else {
            println!("{{\"bitgrad\": {}}}", median_seconds(|| workload.run(), duration)?);
        }
        prepared = Some((case, workload));
    }
    Ok(())
}

fn run() -> Result {
    let threads = std::env::var("BENCH_THREADS").map_or(Ok(1), |count| count.parse())?;
    let cpu = Cpu::best().with_threads(threads);
    rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
    match std::env::args().nth(1).as_deref() {
        None => serve(cpu, false),
        Some("--profile") => serve(cpu, true),
        #[cfg(feature = "cuda")]
        Some("--gpu") => gpu::serve(),
        Some("--list-isas") => {
            let fast = Cpu::all().map(Cpu::isa).filter(|&isa| isa != Isa::Reference);
            fast.for_each(|isa| println!("{}", isa.name()));
            Ok(())
        }
        Some(other) => Err(format!("unknown option {other}").into()),
    }
}

fn main() -> ExitCode {
    exit_code(run())
}
