//! Layers that bring their own code.

use std::sync::Arc;

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, Role, Scope, Tensor};

use super::program::Function;
use crate::graph::{Custom, Layer, LayerCall};

/// Its function, and that of a call which is fixed to inference.
pub(super) fn build(mut scope: Scope<'_>, custom: &Custom, layer: &Layer) -> [Function; 2] {
    let var = |((name, role), (_, value)): (&(String, Role), &(String, Tensor))| {
        let var = scope.var(name, value.dims());
        (
            name.clone(),
            if *role == Role::Param && layer.trainable { var.param() } else { var.state() },
        )
    };
    let vars: Arc<[_]> = custom.weights.iter().zip(&layer.weights).map(var).collect();
    [true, false].map(|may_train| -> Function {
        let (function, vars) = (custom.function.clone(), vars.clone());
        Arc::new(move |cx: &Cx, operands: &[Tensor]| {
            let (inputs, mask) = without_mask(operands);
            let is_training = may_train && cx.is_training();
            function(cx, &LayerCall { cx, inputs, mask, vars: &vars, is_training })
        })
    })
}

/// Splits off the last operand, which is a [`mask`].
pub(super) fn without_mask(operands: &[Tensor]) -> (&[Tensor], Option<Tensor>) {
    operands.split_last().map_or((operands, None), |(last, others)| (others, mask(last)))
}

/// As `Bool`. A scalar stands for none.
pub(super) fn mask(operand: &Tensor) -> Option<Tensor> {
    (operand.rank() > 0).then(|| operand.not_equal(0.0))
}
