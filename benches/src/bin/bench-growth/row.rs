//! A job whose cost is measured at two sizes.

use std::time::Instant;

use bitgrad_benches::{Result, peak_rise};

pub struct Row {
    /// The work, and then what its size counts: "First compiled step, residual blocks".
    pub name: &'static str,
    /// The smaller size.
    pub size: usize,
    /// Sets up a job of the given size, and measures the part that counts. Each call has a fresh
    /// process to itself.
    pub measure: fn(usize) -> Result<Cost>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Cost {
    Seconds(f64),
    Bytes(f64),
}

impl Cost {
    /// The time that `work` takes.
    pub fn time(work: impl FnOnce() -> Result) -> Result<Self> {
        let start = Instant::now();
        work()?;
        Ok(Self::Seconds(start.elapsed().as_secs_f64()))
    }

    /// How far resident memory rises during `work`.
    pub fn memory(work: impl FnOnce() -> Result) -> Result<Self> {
        Ok(Self::Bytes(peak_rise(work)? as f64))
    }

    pub fn amount(self) -> f64 {
        let (Self::Seconds(amount) | Self::Bytes(amount)) = self;
        amount
    }

    /// To three digits, with its unit.
    pub fn text(self) -> String {
        let (value, unit) = match self {
            Self::Seconds(seconds) => (seconds * 1e3, "ms"),
            Self::Bytes(bytes) => (bytes / f64::from(1 << 20), "MiB"),
        };
        let decimals = (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize;
        format!("{value:.decimals$} {unit}")
    }

    /// As one process tells it to another.
    pub fn encode(self) -> String {
        match self {
            Self::Seconds(seconds) => format!("{seconds} s"),
            Self::Bytes(bytes) => format!("{bytes} B"),
        }
    }

    pub fn decode(line: &str) -> Result<Self> {
        match line.split_once(' ') {
            Some((seconds, "s")) => Ok(Self::Seconds(seconds.parse()?)),
            Some((bytes, "B")) => Ok(Self::Bytes(bytes.parse()?)),
            _ => Err(format!("{line:?} is not a cost").into()),
        }
    }
}
