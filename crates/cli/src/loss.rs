//! The loss that suits a classifier's last activation.

use bitgrad::Imported;
use bitgrad::losses::{binary_cross_entropy, cross_entropy, soft_cross_entropy};
use bitgrad::{Cx, DType, Result, Step, Tensor};
use bitgrad_autograd::internal::with_mask;
use bitgrad_layers::internal::final_activation;

use crate::model::Unpacked;
use crate::options::misuse;

/// Keras keeps a probability this far from 0 and 1 where it cannot reach the logit.
const EPSILON: f32 = 1e-7;

/// What a model of one output ends in.
#[derive(Clone, Copy)]
pub enum Head {
    Logits,
    Softmax,
    Sigmoid,
}

impl Head {
    pub fn of(unpacked: &Unpacked, input: &Tensor) -> Result<Self> {
        let network = unpacked.network();
        if network.has_softmax(&network.outputs()[0]) {
            return Ok(Self::Softmax);
        }
        // The result needs none of the model's ops, so they are only traced.
        let mut probe = Step::eval_variadic(|cx, inputs| {
            let activation = final_activation(&network.call(cx, inputs)[0]);
            vec![Tensor::from(["softmax", "sigmoid"].map(|it| i32::from(activation == Some(it))))]
        });
        Ok(match probe.run(&unpacked.vars, std::slice::from_ref(input))?[0].to_vec::<i32>()[..] {
            [1, _] => Self::Softmax,
            [_, 1] => Self::Sigmoid,
            _ => Self::Logits,
        })
    }

    /// The logits, with the output's mask, and the output as Keras gives it.
    pub fn forward(self, cx: &Cx, imported: &Imported, inputs: &[Tensor]) -> [Tensor; 2] {
        let (last, mask) = imported.call_with_masks(cx, inputs).swap_remove(0);
        // The logits are out of reach behind a `Flatten`, or within a `TimeDistributed`.
        let kept = final_activation(&last).map(|_| last.clamp(EPSILON, 1.0 - EPSILON));
        let [logits, output] = match (self, kept) {
            (Self::Logits, _) => [last.clone(), last],
            (Self::Softmax, None) => [last.clone(), last.softmax(-1)],
            (Self::Softmax, Some(kept)) => [kept.log(), last],
            (Self::Sigmoid, None) => [last.clone(), last.sigmoid()],
            (Self::Sigmoid, Some(kept)) => [kept.log() - (1.0 - &kept).log(), last],
        };
        [mask.into_iter().fold(logits, with_mask), output]
    }

    /// `labels` are class numbers, or probabilities for each logit. `are_probabilities` says whether
    /// all lie from 0 to 1, which a step cannot read off its batch.
    pub fn loss(self, logits: &Tensor, labels: &Tensor, are_probabilities: bool) -> Result<Tensor> {
        let shape = logits.shape();
        let (&units, rows) = shape.split_last().unwrap_or((&1, &[]));
        let one_a_row = labels.shape() == rows || labels.shape() == [rows, &[1]].concat();
        let are_classes = labels.dtype() == DType::I32;
        let one_a_logit = labels.shape() == shape || one_a_row && units == 1;
        Ok(match self {
            _ if one_a_logit && !are_probabilities => {
                return Err(misuse("a label for each output must be from 0 to 1"));
            }
            Self::Sigmoid if one_a_logit => binary_cross_entropy(logits, &labels.reshape(shape)),
            Self::Sigmoid if one_a_row && are_classes => {
                binary_cross_entropy(logits, &labels.reshape(rows).one_hot(units))
            }
            Self::Logits | Self::Softmax if one_a_logit => soft_cross_entropy(logits, labels),
            Self::Logits | Self::Softmax if are_classes => cross_entropy(logits, labels),
            _ => {
                return Err(misuse(format_args!(
                    "expected whole class numbers of the shape {rows:?}, or rows of the output's \
                     shape {shape:?}"
                )));
            }
        })
    }
}
