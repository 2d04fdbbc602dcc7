//! What the benchmarks share.

#![forbid(unsafe_code)]

/// A benchmark ends on any error, and prints it.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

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
