//! Matrix products and convolutions, with a family of kernels for each pair of operand types.

pub(crate) mod binary;
pub(crate) mod float;
pub(crate) mod float_binary;
