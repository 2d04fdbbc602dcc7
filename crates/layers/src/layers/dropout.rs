use bitgrad_autograd::internal::{Extents, Quantization};
use bitgrad_autograd::{Cx, Error, ErrorKind, Tensor};

use crate::Layer;
use crate::final_activation::{final_activation, mark_probabilities};
use crate::floats::floats;

/// In training, sets a random share of the elements to 0, and scales the rest to keep the mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout {
    rate: f32,
    whole_channels: bool,
}

impl Dropout {
    /// Drops this share, which is at least 0 and less than 1.
    pub fn new(rate: f32) -> Self {
        Self { rate, whole_channels: false }
    }

    /// Drops whole channels of each example, as Keras's `SpatialDropout` layers do.
    pub fn spatial(rate: f32) -> Self {
        Self { rate, whole_channels: true }
    }
}

impl Layer for Dropout {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        if !(0.0..1.0).contains(&self.rate) {
            let message =
                format!("Dropout: the rate must be at least 0 and less than 1, not {}", self.rate);
            return cx.fail(Error::new(ErrorKind::Usage, message));
        }
        let x = floats(cx, x);
        if !cx.is_training() || self.rate == 0.0 {
            // What training accepts, eval mode must too.
            return Quantization::unmark(x);
        }
        let mut shape = x.dims().to_vec();
        if let (true, [_, spatial @ .., _]) = (self.whole_channels, &mut shape[..]) {
            spatial.fill(1);
        }
        let is_kept = cx.random_uniform(shape).greater_equal(self.rate);
        let dropped = is_kept.select(&x * (1.0 / (1.0 - self.rate)), 0.0);
        // Scaled past 1, probabilities are no more logits than they are in eval mode.
        mark_probabilities(dropped, final_activation(&x))
    }
}
