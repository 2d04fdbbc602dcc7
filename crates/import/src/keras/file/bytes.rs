use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use bitgrad_autograd::Result;

use crate::limits::{Budget, damaged};

/// Parsed, JSON takes many times its size. A model of a thousand layers has about one MiB.
pub(super) const JSON_WEIGHT: u64 = 32;
/// Two bytes of an empty message become a whole struct, in a list with room to grow.
pub(super) const PROTOBUF_WEIGHT: u64 = 64;

/// One of the files in a folder, each of whose bytes will take `weight` in memory.
pub(super) fn read_part(path: &Path, weight: u64, budget: &Budget) -> Result<Vec<u8>> {
    let read = || -> Result<_> {
        let (file, len) = open_part(path)?;
        budget.spend(len.saturating_mul(weight), "once parsed, it")?;
        let mut bytes = Vec::new();
        file.take(len).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    read().map_err(|error| error.context(name(path)))
}

/// The file and its length. To open a pipe in its place would never return.
pub(super) fn open_part(path: &Path) -> Result<(File, u64)> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(damaged("it is no plain file"));
    }
    Ok((File::open(path)?, metadata.len()))
}

pub(super) fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}
