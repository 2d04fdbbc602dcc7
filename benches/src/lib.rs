//! What the benchmarks share.

#![forbid(unsafe_code)]

use std::process::ExitCode;
use std::time::{Duration, Instant};

/// A benchmark ends on any error, and prints it.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// What `main` returns.
pub fn exit_code(result: Result) -> ExitCode {
    result
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Answers each line of the input with one figure, under the protocol in `xtask/src/bench/worker.rs`.
pub fn serve(mut answer: impl FnMut(&str) -> Result<f64>) -> Result {
    let threads = std::env::var("BENCH_THREADS").map_or(Ok(1), |count| count.parse())?;
    rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
    for request in std::io::stdin().lines() {
        println!("{{\"bitgrad\": {}}}", answer(&request?)?);
    }
    Ok(())
}

/// The median time of as many runs as fit the duration, and at least one.
pub fn median_seconds(mut run: impl FnMut() -> Result, duration: Duration) -> Result<f64> {
    let (begun, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || begun.elapsed() < duration {
        let start = Instant::now();
        run()?;
        times.push(start.elapsed());
    }
    Ok(median(times))
}

/// In seconds. There is at least one time.
pub fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]).as_secs_f64() / 2.0
}

/// How many bytes resident memory rises during `work`, from where it stands before.
pub fn peak_rise(work: impl FnOnce() -> Result) -> Result<u64> {
    // This sets the peak back to the present size; see proc_pid_clear_refs(5).
    std::fs::write("/proc/self/clear_refs", "5")
        .map_err(|error| format!("measuring memory needs Linux's /proc: {error}"))?;
    let start = status_bytes("VmRSS:")?;
    work()?;
    Ok(status_bytes("VmHWM:")?.saturating_sub(start))
}

fn status_bytes(field: &str) -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kibibytes = status.split_whitespace().skip_while(|&word| word != field).nth(1);
    Ok(kibibytes.ok_or(format!("the process has no {field}"))?.parse::<u64>()? * 1024)
}
