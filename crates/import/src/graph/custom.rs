//! A layer that brings its own code.

use std::sync::Arc;

use bitgrad_autograd::{Cx, Device, Error, ErrorKind, Role, Tensor, Var, Vars};
use bitgrad_layers::quantizers::Quantizer;

type Function = Arc<dyn Fn(&Cx, &LayerCall) -> Tensor + Send + Sync>;

/// Its last operand is the mask of the first, or a scalar for none.
#[derive(Clone)]
pub(crate) struct Custom {
    pub weights: Vec<(String, Role)>,
    pub function: Function,
}

/// One call of a custom layer.
pub struct LayerCall<'a> {
    pub(crate) cx: &'a Cx,
    pub(crate) inputs: &'a [Tensor],
    pub(crate) mask: Option<Tensor>,
    pub(crate) vars: &'a [(String, Var)],
    pub(crate) is_training: bool,
}

impl LayerCall<'_> {
    /// The first of [`inputs`](Self::inputs).
    pub fn input(&self) -> &Tensor {
        &self.inputs[0]
    }

    /// The tensors in the call's first argument. Integers arrive as floats.
    pub fn inputs(&self) -> &[Tensor] {
        self.inputs
    }

    /// The mask that Keras carries along with the first input: true where a step counts.
    pub fn mask(&self) -> Option<&Tensor> {
        self.mask.as_ref()
    }

    /// The value of a weight. A name that the layer has not declared fails the step.
    #[track_caller]
    pub fn weight(&self, name: &str) -> Tensor {
        match self.vars.iter().find(|(own, _)| own == name) {
            Some((_, var)) => self.cx.read(var),
            None => {
                let message = format!("the layer has not declared a weight {name:?}");
                self.cx.fail(Error::new(ErrorKind::Usage, message))
            }
        }
    }

    /// Keras's `training`. Unlike [`Cx::is_training`], it heeds a call with `training=False`.
    pub fn is_training(&self) -> bool {
        self.is_training
    }
}

/// The names and roles of the variables that a quantizer makes.
pub(crate) fn quantizer_variables(quantizer: &dyn Quantizer) -> Vec<(String, Role)> {
    let variables = quantizer.variables(Vars::new(Device::cpu(), 0).scope(""), 1);
    variables.iter().map(|var| (var.path().into(), var.role())).collect()
}
