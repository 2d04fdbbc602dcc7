//! Checks of a layer's input.

use bitgrad_autograd::{Error, ErrorKind, Result};

/// Checks that a batch ends in these sizes.
pub(super) fn check_last_axes(shape: &[usize], last: &[usize]) -> Result<()> {
    if shape.len() > last.len() && shape.ends_with(last) {
        return Ok(());
    }
    let last: Vec<String> = last.iter().map(usize::to_string).collect();
    let message =
        format!("expected an input of shape [batch, .., {}], but got {shape:?}", last.join(", "));
    Err(Error::new(ErrorKind::Shape, message))
}

/// Checks that a batch has this many spatial axes.
pub fn check_spatial_rank(layer: &str, shape: &[usize], rank: usize) -> Result<()> {
    if shape.len() == rank + 2 {
        return Ok(());
    }
    let message = format!(
        "{layer}: expected a batch axis, {rank} spatial axes and a channel axis, but got {shape:?}"
    );
    Err(Error::new(ErrorKind::Shape, message))
}
