//! Tensors, automatic differentiation, variables, and steps that run eagerly or compiled.
//!
//! This crate is internal to bitgrad and has no stable API. Depend on `bitgrad`.

#![forbid(unsafe_code)]

mod accumulate;
mod ambient;
mod apply;
mod audit;
mod cx;
mod device;
mod directional;
mod fusion;
mod grad;
pub mod internal;
mod layer_norm;
mod mask;
mod norm;
mod quantization;
mod random;
mod ranks;
mod rematerialize;
mod rows;
mod rules;
mod scan;
mod session;
mod size_reads;
mod step;
mod storage;
mod tape;
mod tensor;
mod vars;

pub use ambient::try_ops;
pub use bitgrad_ir::{DType, Error, ErrorKind, Result};
pub use cx::{Cache, Cx, Gradients, State};
pub use device::Device;
pub use directional::{hvp, jvp};
pub use grad::{custom_vjp, grad};
pub use ranks::Ranks;
pub use scan::{scan, scan_reversed};
pub use step::{
    ConfusionMatrix, Eval, LossScale, Metrics, Outcome, Precision, Step, TensorSpec, Train,
};
pub use tensor::{
    AttentionOptions, Axes, Axis, ConvOptions, Element, Interpolation, Keep, Operand, Padding,
    PerAxis, Tensor,
};
pub use vars::{
    Constraint, Distribution, Fan, Initializer, Regularizer, Role, Scope, Var, VarBuilder, Vars,
};
