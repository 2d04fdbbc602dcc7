//! Layers, quantizers, losses and metrics.
//!
//! This crate is internal to bitgrad and has no stable API. Depend on `bitgrad`.

#![forbid(unsafe_code)]

mod accumulator;
mod confusion;
mod final_activation;
mod floats;
mod layer;
pub mod layers;
mod loss;
pub mod losses;
pub mod metrics;
mod network;
pub mod quantizers;
pub mod schedules;
mod targets;

pub use layer::Layer;
pub use network::Network;

/// What bitgrad's other crates build on. The facade exports none of it.
pub mod internal {
    pub use crate::final_activation::{final_activation, mark_probabilities};
    pub use crate::floats::{floats, wide};
    pub use crate::layers::attention::heads::Heads;
    pub use crate::layers::checks::check_spatial_rank;
    pub use crate::layers::embedding::{look_up, matmul_transposed};
    pub use crate::layers::product::settings::ProductSettings;
    pub use crate::layers::product::shape::{LayerKind, LayerShape};
    pub use crate::layers::product::traced::Factors;
    pub use crate::layers::recurrent::cell::Cell;
    pub use crate::layers::recurrent::settings::RecurrentSettings;
    pub use crate::layers::recurrent::without_dropout;
    pub use crate::layers::weight::WeightSettings;
    pub use crate::network::{axis_ranges, final_softmax, with_inputs};
    pub use crate::quantizers::effect::Effect;
    pub use crate::quantizers::matmul::quantized_matmul_transposed;
}
