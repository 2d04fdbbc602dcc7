//! Hugging Face folders of `BitNetForCausalLM` and `LlamaForCausalLM`, as transformers computes them.

mod checkpoint;
mod config;
mod decoder;
mod fields;
mod linear;
mod rope;
mod ternary;

use std::path::Path;

use bitgrad_autograd::Result;

use self::checkpoint::Checkpoint;
use self::config::Config;
use crate::graph::Graph;
use crate::limits::Limits;

/// `Import` has a setter for each setting. With `None`, the folder decides.
pub(crate) fn read(
    folder: &Path,
    latent_weights: Option<bool>,
    cache_capacity: Option<usize>,
    limits: Limits,
) -> Result<Graph> {
    let mut config = Config::of(&checkpoint::read_json(folder, "config.json")?)
        .map_err(|error| error.context("config.json"))?;
    config.cache_capacity = cache_capacity.unwrap_or(config.cache_capacity);
    let is_latent = latent_weights.unwrap_or_else(|| !config.is_packed());
    decoder::graph(&config, Checkpoint::open(folder, limits)?, is_latent, limits)
}
