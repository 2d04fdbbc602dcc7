//! bitgrad's side of `cargo xtask bench-ops`, under the protocol in `xtask/src/bench/worker.rs`.
//!
//! A request names an op where others name a model. Its kind is `forward` or `gradient` for the
//! time, and `forward-check` or `gradient-check` for a number that the results decide.
//! With `--isa [NAME]`, it prints the instruction set that it would use, or fails if it lacks that one.

#![forbid(unsafe_code)]

mod ops;

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Duration;

use bitgrad_autograd::{Device, Tensor};
use bitgrad_benches::{Result, exit_code, median_seconds, serve};

/// The sum of magnitudes, with weights that tell positions apart.
fn checksum(results: &[Tensor]) -> f64 {
    let weighted = |(index, value): (usize, f64)| value.abs() * (1 + index % 7) as f64;
    results.iter().flat_map(|result| result.to_vec().into_iter().enumerate().map(weighted)).sum()
}

fn answer(request: &str) -> Result<f64> {
    let [kind, name, _, side, millis] = request.split(' ').collect::<Vec<_>>()[..] else {
        return Err(format!("{request:?} is no request").into());
    };
    let mut run = ops::prepare(name, side.parse()?, kind.starts_with("gradient"))?;
    let results = run()?;
    if kind.ends_with("-check") {
        return Ok(checksum(&results));
    }
    drop(results);
    median_seconds(|| black_box(run()).map(drop), Duration::from_millis(millis.parse()?))
}

fn run() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let device = match &arguments[..] {
        [] => return serve(answer),
        [option] if option == "--isa" => Device::cpu(),
        [option, name] if option == "--isa" => Device::cpu_with(name)?,
        _ => return Err(format!("unknown options {arguments:?}").into()),
    };
    println!("{}", device.to_string().trim_start_matches("cpu (").trim_end_matches(')'));
    Ok(())
}

fn main() -> ExitCode {
    exit_code(run())
}
