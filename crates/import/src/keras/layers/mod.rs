//! Keras's and Larq's layers, by the class names that files have.

mod activation;
mod embedding;
mod noise;
mod norm;
mod product;
mod quantizer;
mod rules;
mod shape;

use std::rc::Rc;

pub(crate) use activation::function;
pub(crate) use product::fit_channels;

use super::options::Options;
use super::tree::Part;
use crate::graph::Op;

/// `None` if the class is unknown.
pub(crate) fn layer(options: &mut Options) -> Option<Rc<Part>> {
    let class = options.class.clone();
    // `Conv2DTranspose` is a `ConvTranspose` of rank 2.
    let (family, rank) = (1..=3)
        .find_map(|rank| {
            class.split_once(&format!("{rank}D")).map(|(a, b)| (format!("{a}{b}"), rank))
        })
        .unwrap_or((class, 0));
    let op = match (family.as_str(), rank) {
        ("Lambda", 0) => {
            options.refuse_whole(
                "a Lambda is Python code, which is never run; replace it with layers or \
                 TensorFlow ops",
            );
            return Some(options.chain([]));
        }
        ("Identity" | "Layer", 0) => return Some(options.chain([])),
        ("Activation", 0) => return Some(activation::under_key(options)),
        ("TimeDistributed", 0) => return Some(shape::time_distributed(options)),
        ("BatchNormalization" | "BatchNormalizationV1" | "SyncBatchNormalization", 0) => {
            norm::batch_norm(options)
        }
        ("LayerNormalization", 0) => norm::layer_norm(options),
        ("Normalization", 0) => norm::normalization(options),
        ("Rescaling", 0) => norm::rescaling(options),
        ("Embedding", 0) => embedding::embedding(options),
        ("ActivityRegularization", 0) => Op::Penalty(rules::l1_l2(options)),
        (family, rank) => {
            let op = activation::layer(options)
                .or_else(|| noise::layer(options, family, rank))
                .or_else(|| shape::layer(options, family, rank));
            match op {
                Some(op) => op,
                None => {
                    return product::layer(options, family, rank)
                        .or_else(|| activation::quantizer(options));
                }
            }
        }
    };
    Some(options.leaf(op))
}
