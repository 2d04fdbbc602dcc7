//! TFLite's integer arithmetic, in floats.
//!
//! Its reference kernels round twice, in fixed point, and so miss the nearest code about once in a
//! few hundred values. Each miss moves the sums behind it, and after some layers a network that
//! rounds properly is several steps away. So these quantizers round as the reference does.

mod hard_swish;
mod multiplier;
mod rescale;
mod sum;

pub(super) use hard_swish::HardSwish;
pub(super) use multiplier::Multiplier;
pub(super) use rescale::Rescale;
pub(super) use sum::weights_of_sum;
