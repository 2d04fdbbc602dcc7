//! Making variables.

use std::fmt;
use std::sync::Arc;

use bitgrad_ir::{Origin, Shape, Type};

use super::var::{Declaration, ToCodes};
use crate::{
    Constraint, Cx, DType, Error, ErrorKind, Initializer, Regularizer, Result, Role, Tensor, Var,
    Vars,
};

/// A path in a [`Vars`], below which a layer or optimizer makes its variables.
#[derive(Debug)]
pub struct Scope<'v> {
    vars: &'v mut Vars,
    path: String,
    /// If not, what would be a parameter at or below it is state.
    pub(crate) trainable: bool,
}

impl<'v> Scope<'v> {
    pub(super) fn new(vars: &'v mut Vars, path: String) -> Self {
        Self { vars, path, trainable: true }
    }

    /// The scope one level down.
    pub fn scope(&mut self, name: impl fmt::Display) -> Scope<'_> {
        Scope { path: self.join(name), vars: self.vars, trainable: self.trainable }
    }

    /// Its path, which errors use as the layer's name.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Starts an `f32` variable, all zeros unless the builder says otherwise.
    pub fn var(&mut self, name: impl fmt::Display, shape: impl AsRef<[usize]>) -> VarBuilder<'_> {
        VarBuilder {
            path: self.join(name),
            vars: self.vars,
            shape: shape.as_ref().to_vec(),
            start: Start::Drawn(Initializer::Zeros),
            constraint: None,
            regularizer: None,
            quantized: None,
            trainable: self.trainable,
        }
    }

    /// An `i32` that starts at 0, for [`Cx::tick`] and [`Cx::scheduled`].
    #[track_caller]
    pub fn counter(&mut self, name: impl fmt::Display) -> Var {
        self.var(name, []).value(&Tensor::from(0)).build(Role::Counter)
    }

    /// Reports a mistake in a constructor's arguments. [`Vars::check`] and every step return it.
    #[track_caller]
    pub fn fail(&mut self, error: Error) {
        let origin = Origin { layer: Some(self.path.as_str().into()), ..Origin::here() };
        self.vars.error.get_or_insert(origin.blame(error));
    }

    fn join(&self, name: impl fmt::Display) -> String {
        if self.path.is_empty() { name.to_string() } else { format!("{}/{name}", self.path) }
    }
}

pub(super) enum Start {
    Drawn(Initializer),
    Given(Tensor),
}

/// The settings of a new variable. [`param`](Self::param), [`state`](Self::state) or
/// [`slot`](Self::slot) makes it.
#[must_use = "the variable is made by `param`, `state` or `slot`"]
pub struct VarBuilder<'v> {
    pub(super) vars: &'v mut Vars,
    pub(super) path: String,
    pub(super) shape: Vec<usize>,
    pub(super) start: Start,
    pub(super) constraint: Option<Constraint>,
    pub(super) regularizer: Option<Regularizer>,
    pub(super) quantized: Option<(u32, ToCodes)>,
    pub(super) trainable: bool,
}

impl VarBuilder<'_> {
    /// Draws its first value. The draw depends on the store's seed and the variable's path alone.
    pub fn initializer(self, initializer: Initializer) -> Self {
        Self { start: Start::Drawn(initializer), ..self }
    }

    /// Gives its first value, an `f32` or `i32` tensor of its shape.
    pub fn value(self, value: &Tensor) -> Self {
        Self { start: Start::Given(value.clone()), ..self }
    }

    /// Is applied to each value that a step writes.
    pub fn constraint(self, constraint: impl Into<Option<Constraint>>) -> Self {
        Self { constraint: constraint.into(), ..self }
    }

    /// Is added to the loss by [`Cx::gradients`].
    pub fn regularizer(self, regularizer: impl Into<Option<Regularizer>>) -> Self {
        Self { regularizer: regularizer.into(), ..self }
    }

    /// Declares it the latent form of a weight of so many bits. `codes` gives the quantized
    /// values without their scale; an element whose code changes has flipped.
    pub fn quantized(
        self,
        bits: u32,
        codes: impl Fn(&Cx, &Tensor) -> Tensor + Send + Sync + 'static,
    ) -> Self {
        Self { quantized: Some((bits, Arc::new(codes))), ..self }
    }

    /// Makes a [`Role::Param`], or a [`Role::State`] for a quantizer whose layer is not trainable.
    #[track_caller]
    pub fn param(self) -> Var {
        let role = if self.trainable { Role::Param } else { Role::State };
        self.build(role)
    }

    /// Makes a [`Role::State`].
    #[track_caller]
    pub fn state(self) -> Var {
        self.build(Role::State)
    }

    /// Makes a [`Role::Slot`].
    #[track_caller]
    pub fn slot(self) -> Var {
        self.build(Role::Slot)
    }

    #[track_caller]
    pub(super) fn build(self, role: Role) -> Var {
        if let Some(shared) = self.vars.promised.remove(&self.path) {
            return self.reading(shared, role);
        }
        let origin = Origin::here();
        let mut is_doubtful = false;
        let value = self.first_value(role).and_then(|value| {
            is_doubtful = super::is_doubtful(&value, role);
            super::placed(&value, role, self.vars.device)
        });
        let value = value.unwrap_or_else(|error| {
            self.vars
                .error
                .get_or_insert(origin.blame(error.context(format_args!("`{}`", self.path))));
            Tensor::from(0.0)
        });
        let Self { vars, path, constraint, regularizer, quantized, shape, .. } = self;
        let ty = Type { shape: Shape::new(&shape).unwrap_or(Shape::SCALAR), ..value.ty };
        let (position, path) = (vars.entries.len(), Arc::<str>::from(path));
        vars.positions.entry(path.clone()).or_insert(position);
        let var = Var(Arc::new(Declaration {
            position,
            path,
            ty,
            role,
            constraint,
            regularizer,
            quantized,
            source: None,
        }));
        vars.doubtful.extend(is_doubtful.then_some(position));
        vars.entries.push((var.clone(), value.running_on(vars.device)));
        var
    }

    pub(crate) fn first_value(&self, role: Role) -> Result<Tensor> {
        if self.vars.positions.contains_key(self.path.as_str()) {
            return Err(Error::new(
                ErrorKind::Usage,
                "this path is taken; give each layer its own scope",
            ));
        }
        let shape = Shape::new(&self.shape)?;
        let value = match &self.start {
            Start::Given(value) => value.stored()?,
            Start::Drawn(initializer) => {
                initializer.draw_for(&self.path, &shape, self.vars.seed)?
            }
        };
        if value.ty.shape != shape {
            return Err(Error::new(
                ErrorKind::Shape,
                format!("the value {} does not fit {shape}", value.ty.shape),
            ));
        }
        match value.dtype() {
            DType::F32 => Ok(value),
            DType::I32 if role != Role::Param => Ok(value),
            other => Err(Error::new(
                ErrorKind::DType,
                format!("a variable of this kind cannot be {other}; cast it to f32"),
            )),
        }
    }
}

impl fmt::Debug for VarBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "VarBuilder({}: {:?})", self.path, self.shape)
    }
}
