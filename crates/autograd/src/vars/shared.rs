//! Tied weights: one variable that several layers read, each in a layout of its own.

use std::sync::Arc;

use bitgrad_ir::{Shape, Type};

use super::scope::{Start, VarBuilder};
use super::var::{Declaration, ToCodes};
use crate::{Cx, Role, Tensor, Var, Vars};

/// Gives a layer's weight from the value of a shared variable.
pub type Arrangement = Arc<dyn Fn(&Cx, &Tensor) -> Tensor + Send + Sync>;

/// A variable that layers share. The first of them makes it, with its own rules.
#[derive(Clone)]
pub struct Shared {
    /// The variable's path.
    pub path: String,
    /// Its first value.
    pub value: Tensor,
    /// Whether the first layer's constraint suits the others too.
    pub is_constrained: bool,
    /// How this layer reads it.
    pub arrangement: Arrangement,
}

/// Has the layer that next asks for a variable at `path` get a handle that reads `shared`.
pub fn share(vars: &mut Vars, path: &str, shared: Shared) {
    vars.promised.insert(path.into(), shared);
}

impl VarBuilder<'_> {
    /// A handle that can only be read, and that the store does not list.
    #[track_caller]
    pub(super) fn reading(self, shared: Shared, role: Role) -> Var {
        let Shared { path, value, is_constrained, arrangement } = shared;
        let (own_path, quantized) = (Arc::from(&*self.path), self.quantized.clone());
        let ty = Type { shape: Shape::new(&self.shape).unwrap_or(Shape::SCALAR), ..value.ty };
        let of_whole = |(bits, codes): (u32, ToCodes)| {
            let arrangement = arrangement.clone();
            (bits, Arc::new(move |cx: &Cx, x: &Tensor| codes(cx, &arrangement(cx, x))) as ToCodes)
        };
        let source = match self.vars.find(&path) {
            Some(source) => source,
            None => VarBuilder {
                path,
                shape: value.dims().into(),
                start: Start::Given(value),
                constraint: self.constraint.filter(|_| is_constrained),
                quantized: self.quantized.map(of_whole),
                ..self
            }
            .build(role),
        };
        Var(Arc::new(Declaration {
            position: source.position(),
            path: own_path,
            ty,
            role,
            constraint: None,
            regularizer: None,
            quantized,
            source: Some((source, arrangement)),
        }))
    }
}
