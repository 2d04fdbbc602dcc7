//! The options that convolutions and pools share.

use bitgrad_autograd::{Padding, Result};

use crate::limits::damaged;
use crate::tflite::file::Table;

/// Each has it in its first field.
pub(super) fn padding(options: Table) -> Result<Padding> {
    match options.field::<i8>(0)? {
        0 => Ok(Padding::Same),
        1 => Ok(Padding::Valid),
        other => Err(damaged(format!("there is no padding {other}"))),
    }
}

/// A number for each spatial axis, from these fields. One that is left out is 1.
pub(super) fn sizes(options: Table, fields: &[usize]) -> Result<Vec<usize>> {
    fields.iter().map(|&field| positive(options.get::<i32>(field)?.unwrap_or(1).into())).collect()
}

pub(super) fn positive(size: i64) -> Result<usize> {
    let fits = usize::try_from(size).ok().filter(|&size| (1..=i32::MAX as usize).contains(&size));
    fits.ok_or_else(|| damaged(format!("a size or a stride is {size}")))
}
