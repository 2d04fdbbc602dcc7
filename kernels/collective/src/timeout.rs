//! Ends a job in which a rank waits for ever.
//!
//! MPI's and NCCL's calls block, and cannot be interrupted. So another thread watches the clock, and
//! ends the process. The launcher then ends the other ranks.

use std::ffi::c_int;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{env, thread};

use bitgrad_ir::{Error, ErrorKind, Result};

const VARIABLE: &str = "BITGRAD_RANK_TIMEOUT";
const DEFAULT: Duration = Duration::from_secs(3600);
const TICK: Duration = Duration::from_secs(1);

/// What this rank's threads are waiting for, and since when.
static WAITS: Mutex<Vec<(&str, Instant)>> = Mutex::new(Vec::new());

fn waits() -> MutexGuard<'static, Vec<(&'static str, Instant)>> {
    WAITS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts the thread that watches. Only the first call counts.
pub(crate) fn start_watching() -> Result<()> {
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    let start = || {
        let Some(limit) = limit(env::var(VARIABLE).ok().as_deref())? else { return Ok(()) };
        thread::Builder::new().name("bitgrad-timeout".into()).spawn(move || watch(limit))?;
        Ok(())
    };
    STARTED.get_or_init(start).clone()
}

fn limit(setting: Option<&str>) -> Result<Option<Duration>> {
    match setting.map(str::parse) {
        None => Ok(Some(DEFAULT)),
        Some(Ok(seconds)) => Ok((seconds > 0).then(|| Duration::from_secs(seconds))),
        Some(Err(_)) => {
            let message =
                format!("{VARIABLE} must be a whole number of seconds, or 0 for no limit");
            Err(Error::new(ErrorKind::Usage, message))
        }
    }
}

fn watch(limit: Duration) -> ! {
    // Ticks are counted, so that the time for which a scheduler suspends the job is not.
    let (mut oldest, mut waited) = (None, Duration::ZERO);
    loop {
        thread::sleep(TICK);
        let first = waits().first().copied();
        waited = if first == oldest { waited + TICK } else { Duration::ZERO };
        oldest = first;
        if let Some((what, _)) = oldest.filter(|_| waited >= limit) {
            end_job(format_args!(
                "this rank has waited {} s for {what}; if that is no fault, raise {VARIABLE}",
                limit.as_secs()
            ));
        }
    }
}

/// Runs `wait`, and ends the job if that takes longer than the limit.
pub(crate) fn limited<T>(what: &'static str, wait: impl FnOnce() -> T) -> T {
    struct Entry((&'static str, Instant));

    impl Drop for Entry {
        fn drop(&mut self) {
            waits().retain(|wait| *wait != self.0);
        }
    }

    let entry = Entry((what, Instant::now()));
    waits().push(entry.0);
    wait()
}

/// Ends the process without finalizing MPI, which would wait for the other ranks.
pub(crate) fn end_job(why: impl Display) -> ! {
    unsafe extern "C" {
        safe fn _exit(status: c_int) -> !;
    }
    // The job ends whether or not anyone hears why.
    let _ = writeln!(io::stderr(), "bitgrad: ending the job: {why}");
    _exit(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_in_seconds_and_0_is_none() {
        assert_eq!(limit(None).unwrap(), Some(DEFAULT));
        assert_eq!(limit(Some("90")).unwrap(), Some(Duration::from_secs(90)));
        assert_eq!(limit(Some("0")).unwrap(), None);
        assert!(limit(Some("1h")).unwrap_err().to_string().contains(VARIABLE));
    }
}
