//! What the tests in `tests/suite` share.

pub mod distributed;
#[cfg(feature = "cuda")]
pub mod gpu_plans;
#[cfg(doctest)]
mod manuals;
pub mod parity;
pub mod support;
pub mod training;
