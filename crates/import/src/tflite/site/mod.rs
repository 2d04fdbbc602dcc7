//! One operator of a file, as it is written into the graph.

mod batch;
mod draft;
mod folding;
mod operands;
mod operator;
mod results;

pub(super) use draft::{Blocks, Draft};
pub(super) use operator::Site;
pub(super) use results::{Clamp, fused_activation, quantizer_of_steps};
