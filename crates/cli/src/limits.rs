//! Flags for the loader's limits.

use bitgrad::runtime::Limits;

/// The names that the loader's errors give them.
pub const SETTINGS: [&str; 4] = ["max_file_bytes", "max_memory", "max_ops", "max_work"];

#[derive(clap::Args)]
pub struct LimitFlags {
    /// The most bytes in the packed model. The default is 16 GiB.
    #[arg(long, value_name = "BYTES", value_parser = amount, help_heading = "Limits")]
    max_file_bytes: Option<u64>,
    /// The most bytes for loading it, and for running each sample. The default is 64 GiB.
    #[arg(long, value_name = "BYTES", value_parser = amount, help_heading = "Limits")]
    max_memory: Option<u64>,
    /// The most ops in it. The default is 1e6.
    #[arg(long, value_name = "N", value_parser = amount, help_heading = "Limits")]
    max_ops: Option<u64>,
    /// The most multiply-accumulates and elements for each sample. The default is 1e15.
    #[arg(long, value_name = "N", value_parser = amount, help_heading = "Limits")]
    max_work: Option<u64>,
}

impl LimitFlags {
    pub fn get(&self) -> Limits {
        let max_ops =
            |limits: Limits, ops: u64| limits.max_ops(ops.try_into().unwrap_or(usize::MAX));
        let limits =
            self.max_file_bytes.into_iter().fold(Limits::default(), Limits::max_file_bytes);
        let limits = self.max_memory.into_iter().fold(limits, Limits::max_memory);
        let limits = self.max_ops.into_iter().fold(limits, max_ops);
        self.max_work.into_iter().fold(limits, Limits::max_work)
    }
}

pub fn amount(text: &str) -> Result<u64, &'static str> {
    let units = [("KiB", 1u64 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30), ("TiB", 1 << 40)];
    let with_unit = |(name, unit)| Some((text.strip_suffix(name)?, unit));
    let (number, unit) = units.into_iter().find_map(with_unit).unwrap_or((text, 1));
    let number = number.trim().parse().ok().filter(|&number: &f64| number >= 0.0);
    Ok((number.ok_or("expected a number, such as 5000, 1e9 or 16GiB")? * unit as f64) as u64)
}
