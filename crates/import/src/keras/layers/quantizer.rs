//! Larq's quantizers, saved as objects or as names.

use std::rc::Rc;
use std::sync::Arc;

use bitgrad_autograd::{Cx, DType, Keep, Tensor};
use bitgrad_layers::quantizers::*;

use crate::graph::{Op, quantizer_variables};
use crate::keras::options::Options;
use crate::keras::tree::{Masks, Part, Place};

/// The quantizer that a layer has under `key`. If it has variables, `pieces` gains the piece that
/// gives them the file's values.
pub(super) fn under_key(
    options: &mut Options,
    key: &str,
    pieces: &mut Vec<Rc<Part>>,
) -> Option<Arc<dyn Quantizer>> {
    let layer = options.place.clone();
    options.object(key, |inner| {
        let quantizer = quantizer(inner, key == "input_quantizer")?;
        let place = layer.inner(&inner.place.name, key);
        let (path, trainable) = (format!("{}/{key}", layer.path), inner.place.trainable);
        let place = Place { name: layer.name, path, trainable, ..place };
        pieces.extend(adoption(inner, place, &*quantizer));
        Some(quantizer)
    })
}

/// A quantizer that stands alone.
pub(super) fn layer(options: &mut Options) -> Option<Rc<Part>> {
    let quantizer = quantizer(options, true)?;
    let adoption = adoption(options, options.place.clone(), &*quantizer);
    let leaf = options.leaf(Op::Quantize(quantizer));
    Some(match adoption {
        Some(adoption) => options.chain([leaf, adoption]),
        // `NoOp` returns the very tensor, with the mask that is on it.
        None if options.class.starts_with("NoOp") => options.masked(Masks::Keeps, leaf),
        None => leaf,
    })
}

fn adoption(options: &mut Options, place: Place, quantizer: &dyn Quantizer) -> Option<Rc<Part>> {
    let variables = quantizer_variables(quantizer);
    if variables.is_empty() {
        options.refuse_saved_variables("make them in `Quantizer::variables`");
        return None;
    }
    Some(options.leaf_at(place, Op::Adopt(variables)))
}

/// One-bit DoReFa in its `weights` mode gives -1 up to about 6e-8 times the largest value of the
/// whole batch, which would tie an exported model to one batch size. Outside training, each sample
/// is taken as a batch of its own.
#[derive(Debug)]
struct DoReFaSign;

impl Quantizer for DoReFaSign {
    fn bits(&self) -> u32 {
        1
    }

    fn quantize(&self, cx: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        let exact = DoReFa::weights(1).quantize(cx, x, &[]);
        if cx.is_training() {
            return exact;
        }
        let squashed = x.detach().cast(DType::F32).tanh();
        let peak = squashed.abs().max(Keep((1..x.rank()).collect::<Vec<_>>()));
        // A sample of zeros gives NaN, and so -1, as in Larq.
        Quantized::signs(&(squashed / (peak * 2.0) + 0.5).greater(0.5), &exact.values())
    }
}

fn quantizer(options: &mut Options, of_activations: bool) -> Option<Arc<dyn Quantizer>> {
    if let Some(supplied) = options.supplied(|custom| &custom.quantizers) {
        return Some(supplied.unwrap_or_else(|| Arc::new(NoOp::new(1))));
    }
    let clip = |options: &mut Options| options.nullable("clip_value", 1.0);
    Some(match options.class.as_str() {
        "SteSign" | "ste_sign" => Arc::new(SteSign::new(clip(options))),
        "ApproxSign" | "approx_sign" => Arc::new(ApproxSign),
        "SwishSign" | "swish_sign" => Arc::new(SwishSign::new(options.get("beta").unwrap_or(5.0))),
        "SteHeaviside" | "ste_heaviside" => Arc::new(SteHeaviside::new(clip(options))),
        "MagnitudeAwareSign" | "magnitude_aware_sign" => {
            Arc::new(MagnitudeAwareSign::new(clip(options)))
        }
        "xnor_weight_scale" => Arc::new(XnorWeightScale),
        "magnitude_aware_sign_unclipped" => Arc::new(UnclippedMagnitudeAwareSign),
        "NoOp" | "NoOpQuantizer" => Arc::new(NoOp::new(bits(options, "precision", 1))),
        "SteTern" | "ste_tern" => {
            let fixed = SteTern::new(options.get("threshold_value").unwrap_or(0.05));
            let by_mean = options.flag("ternary_weight_networks", false);
            let ternary = if by_mean { SteTern::ternary_weight_networks() } else { fixed };
            Arc::new(ternary.clip_value(clip(options)))
        }
        "DoReFa" | "DoReFaQuantizer" | "dorefa_quantizer" => {
            let bits = bits(options, "k_bit", 2);
            match options.choice("mode", &[("activations", false), ("weights", true)]) {
                true if bits == 1 && of_activations => Arc::new(DoReFaSign),
                true => Arc::new(DoReFa::weights(bits)),
                false => Arc::new(DoReFa::activations(bits)),
            }
        }
        _ => return None,
    })
}

fn bits(options: &mut Options, key: &str, default: u32) -> u32 {
    let bits = options.get(key).unwrap_or(default);
    if !(1..=32).contains(&bits) {
        options.refuse_value(key, &bits.into());
    }
    bits
}
