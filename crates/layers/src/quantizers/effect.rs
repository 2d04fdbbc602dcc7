//! What a quantizer does, found by tracing it, so that no table of quantizers has to repeat it.

use std::sync::{Arc, OnceLock};

use bitgrad_autograd::internal::{self, Codes, Execution, Quantization};
use bitgrad_autograd::{DType, Device, Step, Tensor, Vars};
use bitgrad_ir::{Node, Op};

use super::{Attached, Quantized, Quantizer};

/// What is known of a quantizer's results before a step runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// They are its inputs.
    Identity,
    /// They are signs or integers with these parameters and codes of this type, and no other scale.
    Quantizes(Quantization, DType),
    /// They are floats, or their scale is a tensor.
    Unknown,
}

impl Effect {
    /// Traces `quantizer` on one element.
    pub fn of(quantizer: &Arc<dyn Quantizer>) -> Self {
        let (mut vars, effect) = (Vars::new(Device::cpu(), 0), OnceLock::new());
        let attached = Attached::new(vars.scope("quantizer"), quantizer.clone(), 1);
        let step = Step::eval(|cx, [x]| {
            effect.get_or_init(|| Self::seen(x, &attached.quantize(cx, x)));
            []
        });
        let traced = internal::pass(&step, &vars, &[Tensor::zeros([1, 1])], Execution::Captured);
        traced.ok().and(effect.get().copied()).unwrap_or(Self::Unknown)
    }

    fn seen(x: &Tensor, quantized: &Quantized) -> Self {
        match quantized.quantization.codes {
            _ if quantized.tensor_scale.is_some() => Self::Unknown,
            Codes::Signs | Codes::Integers => {
                Self::Quantizes(quantized.quantization, quantized.codes.dtype())
            }
            Codes::Floats if internal::symbol(&quantized.values()) == internal::symbol(x) => {
                Self::Identity
            }
            Codes::Floats => Self::Unknown,
        }
    }
}

/// Whether what a quantizer makes of each row of a matrix follows from that row alone, and from no
/// variable.
pub(crate) fn works_row_by_row(quantizer: &Arc<dyn Quantizer>) -> bool {
    let mut vars = Vars::new(Device::cpu(), 0);
    let attached = Attached::new(vars.scope("quantizer"), quantizer.clone(), 2);
    let step = Step::eval(|cx, [x]| [attached.quantize(cx, x).values()]);
    let traced = internal::pass(&step, &vars, &[Tensor::zeros([3, 2])], Execution::Captured);
    let keeps_rows = |node: &Node| match &node.op {
        Op::Map { program, .. } => !program.has_sums(),
        Op::Reduce { start, .. } => *start > 0,
        Op::Reshape(shape) => shape.first() == Some(&3),
        _ => false,
    };
    let trace = traced.ok().and_then(|finished| finished.trace);
    vars.iter().all(|(var, _)| !var.is_under("quantizer"))
        && trace.is_some_and(|trace| trace.graph.nodes().iter().all(keeps_rows))
}
