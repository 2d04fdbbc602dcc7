//! Optimizers, `fit`, checkpoints and parity checks.
//!
//! This crate is internal to bitgrad and has no stable API. Depend on `bitgrad`.

#![forbid(unsafe_code)]

pub mod callbacks;
mod checkpoint;
mod fit;
mod history;
pub mod optimizers;
pub mod parity;
mod predict;
mod pytorch;
mod recompute;

pub use bitgrad_layers::schedules;
pub use checkpoint::Checkpoint;
pub use fit::{Trainer, evaluate};
pub use history::History;
pub use predict::{Predictor, predict};
pub use pytorch::TorchWeights;
pub use recompute::{recompute_batch_norm, recompute_network_batch_norm};
