//! Finds a NaN that a sign or an integer would hide.
//!
//! Neither can hold NaN, so the kernels take it as +1 or 0. To test every value would slow them, so
//! callers only look for the ways in which a NaN can arise: they scan the inputs for values that are
//! not moderate, and read the outputs of [`bitgrad_ir::passes::probe_for_nan`]. If either raises a
//! doubt, [`find_hidden_nan`] settles it.

mod scan;
mod search;

pub use scan::{MODERATE, first_non_finite_sample, has_nan, is_finite, is_within};
pub use search::{Culprit, HiddenNan, find_hidden_nan};
