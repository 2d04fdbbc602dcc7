//! Larq's quantizers, saved as objects or as names.

use std::sync::Arc;

use bitgrad_autograd::{Cx, DType, Keep, Tensor};
use bitgrad_layers::quantizers::*;

use crate::config::Options;
use crate::levels::{Flow, Grid};

#[derive(Clone)]
pub(super) struct Saved {
    pub quantizer: Arc<dyn Quantizer>,
    pub flow: Flow,
}

impl Saved {
    pub fn is_no_op(&self) -> bool {
        matches!(self.flow, Flow::Selects)
    }

    /// Weights that Bop has trained are ±1 under a `NoOp`, and can run packed.
    pub fn for_kernel(&self, kernel: &Tensor) -> Arc<dyn Quantizer> {
        let is_signs = || kernel.to_vec::<f32>().iter().all(|weight| weight.abs() == 1.0);
        if self.is_no_op() && self.quantizer.bits() == 1 && is_signs() {
            return Arc::new(NoOp::signs());
        }
        self.quantizer.clone()
    }
}

/// For activations, not kernels.
pub(super) fn of_activations(options: &mut Options) -> Option<Saved> {
    let saved = quantizer(options)?;
    let is_dorefa = options.class.to_lowercase().starts_with("dorefa");
    Some(match saved.flow {
        Flow::Quantizes(Grid::Signs) if is_dorefa => {
            Saved { quantizer: Arc::new(DoReFaSign), ..saved }
        }
        _ => saved,
    })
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

pub(super) fn quantizer(options: &mut Options) -> Option<Saved> {
    fn saved(quantizer: impl Quantizer, flow: Flow) -> Saved {
        Saved { quantizer: Arc::new(quantizer), flow }
    }
    let clip = |options: &mut Options| options.nullable("clip_value", 1.0);
    let signs = Flow::Quantizes(Grid::Signs);
    Some(match options.class.as_str() {
        "SteSign" | "ste_sign" => saved(SteSign::new(clip(options)), signs),
        "ApproxSign" | "approx_sign" => saved(ApproxSign, signs),
        "SwishSign" | "swish_sign" => {
            saved(SwishSign::new(options.get("beta").unwrap_or(5.0)), signs)
        }
        "SteHeaviside" | "ste_heaviside" => {
            saved(SteHeaviside::new(clip(options)), Flow::Quantizes(Grid::ZeroOrOne))
        }
        "MagnitudeAwareSign" | "magnitude_aware_sign" => {
            saved(MagnitudeAwareSign::new(clip(options)), Flow::Mixes)
        }
        "xnor_weight_scale" => saved(XnorWeightScale, Flow::Mixes),
        "magnitude_aware_sign_unclipped" => saved(UnclippedMagnitudeAwareSign, Flow::Mixes),
        "NoOp" | "NoOpQuantizer" => saved(NoOp::new(bits(options, "precision", 1)), Flow::Selects),
        "SteTern" | "ste_tern" => {
            let fixed = SteTern::new(options.get("threshold_value").unwrap_or(0.05));
            let by_mean = options.flag("ternary_weight_networks", false);
            let ternary = if by_mean { SteTern::ternary_weight_networks() } else { fixed };
            saved(
                ternary.clip_value(clip(options)),
                Flow::Quantizes(Grid::Steps { bits: 2, steps: 1.0 }),
            )
        }
        "DoReFa" | "DoReFaQuantizer" | "dorefa_quantizer" => {
            let bits = bits(options, "k_bit", 2);
            let for_weights = options.choice("mode", &[("activations", false), ("weights", true)]);
            let grid = match (bits, for_weights) {
                (1, true) => Grid::Signs,
                (1, false) => Grid::ZeroOrOne,
                _ => Grid::Steps { bits, steps: f64::from(bits).exp2() - 1.0 },
            };
            let mode = if for_weights { DoReFa::weights } else { DoReFa::activations };
            saved(mode(bits), Flow::Quantizes(grid))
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
