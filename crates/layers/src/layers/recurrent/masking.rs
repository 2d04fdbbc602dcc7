use bitgrad_autograd::{Cx, DType, Tensor};

use crate::Layer;
use crate::floats::floats;

/// Finds the padding in `[batch, time, channels]`: the steps whose channels all have one value.
///
/// As a layer it sets those steps to 0. No mask travels with a tensor, so give [`mask`](Self::mask) to
/// the layers that need it.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::layers::*};
/// let x = Tensor::from([[1.0, -1.0], [-1.0, -1.0]]).unsqueeze(0);
/// assert_eq!(Masking::new(-1.0).mask(&x).to_vec::<u8>(), [1, 0]);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Masking {
    value: f32,
}

impl Masking {
    /// The value may be NaN. The default is 0.
    pub fn new(mask_value: f32) -> Self {
        Self { value: mask_value }
    }

    /// True for each step that is no padding.
    #[must_use]
    #[track_caller]
    pub fn mask(&self, x: &Tensor) -> Tensor {
        let x = x.detach();
        let differs = if self.value.is_nan() { x.equal(&x) } else { x.not_equal(self.value) };
        differs.cast(DType::F32).sum(-1).greater(0.0)
    }
}

impl Layer for Masking {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        cx.named("Masking", || self.mask(x).unsqueeze(-1).select(floats(cx, x), 0.0))
    }
}
