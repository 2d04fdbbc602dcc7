//! Computes a layer without weights from constants.

use bitgrad_autograd::internal::{self, Execution, Extents};
use bitgrad_autograd::{Device, Result, Step, Tensor, Vars};

use super::layer;
use crate::graph::Layer;
use crate::limits::Budget;

/// The result is paid for before it is made.
pub(crate) fn evaluate(layer: &Layer, operands: &[Tensor], budget: &Budget) -> Result<Tensor> {
    let mut vars = Vars::new(Device::cpu(), 0);
    let function = layer::build(vars.scope("constant"), layer, &[]).function;
    let step =
        Step::eval_variadic(|cx, operands| vec![cx.named(&layer.path, || function(cx, operands))]);
    let run = |execution| Ok(internal::pass(&step, &vars, operands, execution)?.results.remove(0));
    let traced: Result<Tensor> = run(Execution::Captured);
    budget.spend((traced?.elements() as u64).saturating_mul(4), "a computed constant")?;
    run(Execution::Eager)
}
