//! The padding that a model's output asks a loss to leave out.
//!
//! No op reads a mask or passes it on. Each only notes that it has dropped one, so that a loss that
//! would count the padding is an error.

use std::sync::Arc;

use crate::{Error, ErrorKind, Result, Tensor};

#[derive(Clone)]
pub(crate) enum Mask {
    /// It has the tensor's first axes, and is 0 for padding.
    Own(Arc<Tensor>),
    /// The tensor follows from one that had a mask.
    Dropped,
}

/// Asks losses and metrics of `tensor` to leave out the places where `mask` is 0.
pub fn with_mask(tensor: Tensor, mask: Tensor) -> Tensor {
    Tensor { mask: Some(Mask::Own(mask.into())), ..tensor }
}

/// The inverse of [`with_mask`], for a caller that will apply the mask.
pub fn split_mask(tensor: &Tensor) -> (Tensor, Option<Tensor>) {
    match &tensor.mask {
        Some(Mask::Own(mask)) => (Tensor { mask: None, ..tensor.clone() }, Some((**mask).clone())),
        Some(Mask::Dropped) | None => (tensor.clone(), None),
    }
}

/// For a loss or a metric.
pub(crate) fn check_mask_is_applied(value: &Tensor) -> Result<()> {
    if value.mask.is_none() {
        return Ok(());
    }
    let message = "the imported model masks its output, but this would count the padding; give the \
                   output as it is to one of the library's losses or metrics, or take it with its \
                   mask from `Imported::call_with_masks`";
    Err(Error::new(ErrorKind::Usage, message))
}
