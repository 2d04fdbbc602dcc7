//! Keras's and Larq's layers, by the class names that files have.

mod activation;
mod attention;
mod embedding;
mod noise;
mod norm;
mod product;
mod quantizer;
mod recurrent;
mod rules;
mod shape;
mod supplied;

use std::rc::Rc;

use bitgrad_layers::layers::Merge;

pub(crate) use activation::function;
pub(crate) use product::fit_channels;
pub(crate) use supplied::{layer as supplied, why_unknown};

use super::options::Options;
use super::tree::{Masks, Part};
use crate::graph::{Math, Movement, Op, Pooling};

/// `None` if the class is unknown.
pub(crate) fn layer(options: &mut Options) -> Option<Rc<Part>> {
    let class = options.class.clone();
    // `Conv2DTranspose` is a `ConvTranspose` of rank 2.
    let (family, rank) = (1..=3)
        .find_map(|rank| {
            class.split_once(&format!("{rank}D")).map(|(a, b)| (format!("{a}{b}"), rank))
        })
        .unwrap_or((class, 0));
    let (masks, op) = match (family.as_str(), rank) {
        // Its `call` returns the very tensor, with the mask that is on it.
        ("Layer", 0) => return Some(options.chain([])),
        ("Identity", 0) => return Some(options.masked(Masks::Drops, options.chain([]))),
        ("Activation", 0) => {
            let activation = activation::under_key(options);
            return Some(options.masked(Masks::Keeps, activation));
        }
        ("TimeDistributed", 0) => return Some(shape::time_distributed(options)),
        ("SimpleRNN" | "GRU" | "LSTM" | "RNN", 0) => return recurrent::layer(options),
        ("Bidirectional", 0) => return Some(recurrent::bidirectional(options)),
        ("MultiHeadAttention", 0) => return Some(attention::multi_head(options)),
        ("Masking", 0) => {
            let masks = Masks::OfSteps { padding: options.get("mask_value").unwrap_or(0.0) };
            (Some(masks), Movement::Identity.into())
        }
        ("BatchNormalization" | "BatchNormalizationV1" | "SyncBatchNormalization", 0) => {
            (Some(Masks::Weighs), norm::batch_norm(options))
        }
        ("LayerNormalization", 0) => (Some(Masks::Keeps), norm::layer_norm(options)),
        ("Normalization", 0) => (None, norm::normalization(options)),
        ("Rescaling", 0) => (None, norm::rescaling(options)),
        ("Embedding", 0) => {
            let masks = options.flag("mask_zero", false).then_some(Masks::OfTokens);
            (masks, embedding::embedding(options))
        }
        ("ActivityRegularization", 0) => (Some(Masks::Keeps), Op::Penalty(rules::l1_l2(options))),
        (family, rank) => {
            let op = activation::layer(options)
                .or_else(|| noise::layer(options, family, rank))
                .or_else(|| shape::layer(options, family, rank));
            match op {
                Some(op) => (masks_of(options, &op), op),
                None => {
                    return product::layer(options, family, rank)
                        .or_else(|| quantizer::layer(options))
                        .or_else(|| supplied::augmentation(options));
                }
            }
        }
    };
    let leaf = options.leaf(op);
    Some(masks.into_iter().fold(leaf, |leaf, masks| options.masked(masks, leaf)))
}

/// For an activation, noise, or a layer that pools, rearranges or merges.
fn masks_of(options: &mut Options, op: &Op) -> Option<Masks> {
    Some(match *op {
        Op::Math(Math::Softmax(_)) => {
            Masks::Hides { by_selection: options.flag("robust_masking", false) }
        }
        Op::Math(Math::Merge(Merge::Concatenate(axis))) => Masks::Concatenates(axis),
        Op::Math(Math::Merge(_)) => Masks::Joins,
        Op::Math(Math::GlobalPool { pooling: Pooling::Average, rank: 1, keepdims }) => {
            Masks::Averages { keepdims }
        }
        Op::Math(Math::Activation(_) | Math::Relu { .. } | Math::Threshold(_))
        | Op::PRelu(_)
        | Op::Noise(_) => Masks::Keeps,
        _ => return None,
    })
}
