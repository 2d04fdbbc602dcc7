//! The padding that a model's output asks a loss to leave out.
//!
//! No op reads a mask or passes it on. Each only notes that it has dropped one, so that a loss that
//! would count the padding is an error.

use std::num::NonZeroU16;

use crate::{Error, ErrorKind, Result, Tensor};

/// Which of its session's `masks` a tensor has, counted from 1. Every tensor has room for one.
#[derive(Clone, Copy)]
pub(crate) struct Mask(NonZeroU16);

impl Mask {
    /// The tensor follows from one that had a mask.
    pub const DROPPED: Self = Self(NonZeroU16::MAX);
}

/// Asks losses and metrics of a step's `tensor` to leave out the places where `mask`, which has its
/// first axes, is 0.
pub fn with_mask(tensor: Tensor, mask: Tensor) -> Tensor {
    let number = tensor.live_session().and_then(|session| {
        let all = &mut session.state().masks;
        let number = u16::try_from(all.len() + 1).ok().filter(|&number| number < u16::MAX)?;
        all.push(mask);
        NonZeroU16::new(number)
    });
    Tensor { mask: Some(number.map_or(Mask::DROPPED, Mask)), ..tensor }
}

/// The inverse of [`with_mask`], for a caller that will apply the mask.
pub fn split_mask(tensor: &Tensor) -> (Tensor, Option<Tensor>) {
    let mask = tensor.mask.zip(tensor.live_session()).and_then(|(Mask(number), session)| {
        session.state().masks.get(usize::from(number.get()) - 1).cloned()
    });
    (Tensor { mask: tensor.mask.filter(|_| mask.is_none()), ..tensor.clone() }, mask)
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
