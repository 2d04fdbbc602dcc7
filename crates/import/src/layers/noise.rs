//! Layers that are random in training, and do nothing otherwise.

use bitgrad_autograd::{Cx, Tensor};
use bitgrad_layers::layers::Dropout;

use crate::config::Options;
use crate::leaf::{Built, Leaf};
use crate::levels::Flow;

pub(super) fn layer(options: &mut Options, family: &str, rank: usize) -> Option<Leaf> {
    let gaussian = |apply: fn(&Tensor, Tensor) -> Tensor, stddev: f32| {
        Built::function(move |cx: &Cx, inputs: &[Tensor]| match &inputs[0] {
            x if cx.is_training() => {
                apply(x, (cx.random_normal(x.shape()) * stddev).cast(x.dtype()))
            }
            x => x.clone(),
        })
    };
    let built = match (family, rank) {
        ("Dropout", 0) | ("SpatialDropout", 1..) => {
            options.only("noise_shape", ());
            options.channels_last();
            let dropout = if rank == 0 { Dropout::new } else { Dropout::spatial };
            Built::layer(dropout(options.require("rate")))
        }
        ("GaussianNoise", 0) => gaussian(|x, noise| x + noise, options.require("stddev")),
        ("GaussianDropout", 0) => {
            let rate: f32 = options.require("rate");
            gaussian(|x, noise| x * (noise + 1.0), (rate / (1.0 - rate)).sqrt())
        }
        _ => return None,
    };
    let unchanged = Built::function(|_, inputs| inputs[0].clone());
    Some(Leaf::stateless(built.or_in_inference(unchanged)).flow(Flow::DisturbsTraining))
}
