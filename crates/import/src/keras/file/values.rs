use bitgrad_autograd::{Error, ErrorKind, Result, Tensor};

use crate::limits::damaged;

/// A weight's values, as a tensor.
pub(super) fn tensor(values: &[f32], shape: &[usize]) -> Result<Tensor> {
    // A sign would take it for +1, and the model would run as if nothing were wrong.
    if values.iter().any(|value| value.is_nan()) {
        return Err(Error::new(ErrorKind::NonFinite, "it holds NaN"));
    }
    Tensor::new(values, shape).map_err(damaged)
}
