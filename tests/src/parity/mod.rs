//! The parity suite: tables of cases, and the checks that each of them goes through.
//!
//! To cover a new op, layer, quantizer, loss or optimizer, add one row to its table.

mod attention;
mod case;
mod checks;
pub mod graphs;
mod layers;
mod ops;
mod packed;
mod sequences;
mod training;

use std::sync::LazyLock;

pub use case::{Case, Sample, between, normal, positions, signs, tensor};
pub use checks::{Check, applied_ops};
pub(crate) use checks::{PRECISIONS, in_pool};
pub use ops::{Function, Record, functions, recorded_tensor};
pub use packed::packed_samples;

/// Every table, with its heading.
pub static TABLES: LazyLock<Vec<(&str, Vec<Case>)>> = LazyLock::new(|| {
    vec![
        ("elementwise ops", ops::elementwise()),
        ("reductions", ops::reductions()),
        ("shapes and indexing", ops::movement()),
        ("products and pools", ops::products()),
        ("products of codes", ops::products_of_codes()),
        ("ops beside PyTorch", ops::recorded()),
        ("attention", attention::ops()),
        ("layers", layers::layers()),
        ("layers of transformers", attention::layers()),
        ("scans and recurrent layers", sequences::sequences()),
        ("activations", layers::activations()),
        ("quantizers", layers::quantizers()),
        ("losses and metrics", training::losses()),
        ("optimizers", training::optimizers()),
    ]
});
