//! Layers that are random in training, and do nothing otherwise.

use crate::graph::{Noise, Op};
use crate::keras::options::Options;

pub(super) fn layer(options: &mut Options, family: &str, rank: usize) -> Option<Op> {
    Some(Op::Noise(match (family, rank) {
        ("Dropout", 0) | ("SpatialDropout", 1..) => {
            options.only("noise_shape", ());
            options.channels_last();
            Noise::Dropout { rate: options.require("rate"), whole_channels: rank > 0 }
        }
        ("GaussianNoise", 0) => Noise::Additive { stddev: options.require("stddev") },
        ("GaussianDropout", 0) => {
            let rate: f32 = options.require("rate");
            Noise::Multiplicative { stddev: (rate / (1.0 - rate)).sqrt() }
        }
        _ => return None,
    }))
}
