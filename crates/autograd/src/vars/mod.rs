//! The one store of everything that changes between steps.

mod initializer;
mod rows;
mod rules;
mod scope;
mod shared;
mod var;

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use bitgrad_cpu::{Buffer, nan};

pub use initializer::{Distribution, Fan, Initializer};
pub use rules::{Constraint, Regularizer};
pub use scope::{Scope, VarBuilder};
pub use shared::{Arrangement, Shared, share};
pub use var::{Role, Var, is_under};

use crate::ranks::Replica;
use crate::step::is_within;
use crate::storage::{Bytes, Storage};
use crate::tensor::Content;
use crate::{DType, Device, Error, ErrorKind, Result, Tensor};

/// The variables that every store starts with, in this order.
#[derive(Clone, Copy)]
pub(crate) enum BuiltIn {
    /// Two words of seed, and two that count the steps that have drawn.
    RandomKey,
    /// The dynamic loss scale; 0 until a step has used it.
    LossScale,
    /// Steps since the loss scale last changed.
    GoodSteps,
}

/// Parameters, BatchNorm statistics, optimizer state, the random key and the loss scale.
///
/// Layers and optimizers hold only [`Var`] handles into it. A clone is a cheap snapshot that the
/// same handles fit.
///
/// Constructors do not return errors. A mistake in one, such as a path used twice, is kept here,
/// and [`Vars::check`] and every step return it.
///
/// ```
/// # use bitgrad_autograd::*;
/// let mut vars = Vars::new(Device::best(), 42);
/// let bias = vars.scope("net").var("bias", [3]).initializer(Initializer::Ones).param();
/// assert_eq!(bias.path(), "net/bias");
/// assert_eq!(vars.get(&bias)?.to_vec::<f32>(), [1.0; 3]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Vars {
    device: Device,
    seed: u64,
    entries: Vec<(Var, Tensor)>,
    positions: HashMap<Arc<str>, usize>,
    /// The paths at which a layer is about to get a handle that reads a shared variable.
    promised: HashMap<String, Shared>,
    error: Option<Error>,
    /// The positions of the variables that hold NaN, and of the parameters that are not moderate.
    doubtful: BTreeSet<usize>,
    /// Those of the tables whose every row is known to meet their constraint.
    constrained: BTreeSet<usize>,
    /// Whether floats are held, and steps compute, in `f64`: for finite differences.
    pub(crate) wide: bool,
    pub(crate) replica: Option<Replica>,
    /// How many epochs `fit` has begun on these variables, so that the next gets a new order.
    pub(crate) epochs_begun: usize,
}

impl Vars {
    /// An empty store. The seed decides initial values and every random draw of a step.
    pub fn new(device: Device, seed: u64) -> Self {
        let (entries, positions) = Default::default();
        let mut vars = Self {
            device,
            seed,
            entries,
            positions,
            promised: HashMap::new(),
            error: None,
            doubtful: BTreeSet::new(),
            constrained: BTreeSet::new(),
            wide: false,
            replica: None,
            epochs_begun: 0,
        };
        let mut scope = vars.scope("bitgrad");
        let key = Tensor::from([seed as i32, (seed >> 32) as i32, 0, 0]);
        scope.var("random_key", [4]).value(&key).build(Role::Counter);
        scope.var("loss_scale", []).value(&Tensor::from(0.0)).build(Role::Counter);
        scope.counter("good_steps");
        vars
    }

    /// Where the variables live and steps run.
    pub fn device(&self) -> Device {
        self.device
    }

    /// A snapshot on another device, which the same handles fit. If that device is full,
    /// [`Vars::check`] and every step return the error.
    #[must_use]
    pub fn to_device(&self, device: Device) -> Self {
        let mut moved = Self { device, ..self.clone() };
        for (var, value) in &mut moved.entries {
            *value = placed(value, var.role(), device).unwrap_or_else(|error| {
                moved.error.get_or_insert(error);
                value.clone()
            });
        }
        moved
    }

    /// The place to make variables whose paths start with `name/`.
    pub fn scope(&mut self, name: impl fmt::Display) -> Scope<'_> {
        Scope::new(self, name.to_string())
    }

    /// The trainable parameters at or below a path, in the order in which they were made.
    /// The empty path gives them all.
    pub fn params(&self, path: &str) -> Vec<Var> {
        let all = self.iter().map(|(var, _)| var);
        all.filter(|var| var.role() == Role::Param && var.is_under(path)).cloned().collect()
    }

    /// The variable with this path.
    pub fn find(&self, path: &str) -> Option<Var> {
        self.positions.get(path).map(|&position| self.entries[position].0.clone())
    }

    /// Every variable and its value, in the order in which they were made.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Var, &Tensor)> {
        self.entries.iter().map(|(var, value)| (var, value))
    }

    /// A variable's value.
    ///
    /// # Errors
    /// If the handle is from another store.
    pub fn get(&self, var: &Var) -> Result<&Tensor> {
        match self.entries.get(var.position()) {
            Some((own, value)) if own == var => Ok(value),
            _ => {
                let message = format!("the variable `{}` belongs to another `Vars`", var.path());
                Err(Error::new(ErrorKind::Usage, message))
            }
        }
    }

    /// Replaces a variable's value. Its constraint is not applied.
    ///
    /// # Errors
    /// If the handle is from another store, the shape or dtype differs, or the device is full.
    pub fn set(&mut self, var: &Var, value: &Tensor) -> Result<()> {
        var.check_fits(self.get(var)?.ty, value.ty)?;
        self.entries[var.position()].1 = placed(&value.stored()?, var.role(), self.device)?;
        self.doubtful.remove(&var.position());
        self.constrained.remove(&var.position());
        self.doubtful.extend(is_doubtful(value, var.role()).then_some(var.position()));
        self.replica.iter_mut().for_each(|replica| replica.agreed = None);
        Ok(())
    }

    /// The first mistake that a constructor made in this store.
    ///
    /// # Errors
    /// If there was one.
    pub fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }

    /// Whether a caller has given any of these variables a value from which NaN may follow.
    pub(crate) fn has_doubtful(&self, variables: &[Var]) -> bool {
        variables.iter().any(|var| self.doubtful.contains(&var.position()))
    }

    pub(crate) fn built_in(&self, which: BuiltIn) -> &[u8] {
        self.entries[which as usize].1.host_bytes().expect("the host holds counters")
    }

    pub(crate) fn set_built_in(&mut self, which: BuiltIn, bytes: &[u8]) {
        let Content::Stored(storage) = &mut self.entries[which as usize].1.content else { return };
        match Bytes::own_buffer(storage) {
            Some(own) => own.copy_from_slice(bytes),
            None => {
                *storage =
                    Bytes::on_host(Buffer::copy_of(bytes).expect("there is memory for a key"))
            }
        }
    }

    /// Makes `result` the variable's value, and leaves the old one there. The next step overwrites
    /// that, unless a snapshot shares it.
    pub(crate) fn swap(&mut self, var: &Var, result: &mut Storage) {
        if let Content::Stored(storage) = &mut self.entries[var.position()].1.content {
            std::mem::swap(storage, result);
            self.doubtful.remove(&var.position());
        }
    }

    pub(crate) fn widened(&self) -> Self {
        let mut wide = Self { wide: true, ..self.clone() };
        for (var, value) in &mut wide.entries {
            if value.dtype().is_float() && var.role() != Role::Counter {
                *value = value.cast(DType::F64);
            }
        }
        wide
    }
}

/// Whether NaN may follow from this value. State may start at an infinity, as a running maximum does.
fn is_doubtful(value: &Tensor, role: Role) -> bool {
    let has_nan = || value.host_bytes().is_ok_and(|bytes| nan::has_nan(value.dtype(), bytes));
    // The first test spares a GPU's tensor the trip to the host.
    !is_within(nan::MODERATE, value, value.device).unwrap_or(false)
        && (role == Role::Param || has_nan())
}

/// Counters stay on the host, which reads them before every step.
fn placed(value: &Tensor, role: Role, device: Device) -> Result<Tensor> {
    let home = if role == Role::Counter { device.host() } else { device };
    Ok(value.moved_to(home)?.running_on(device))
}

impl fmt::Debug for Vars {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter().map(|(var, value)| (var.path(), value.ty))).finish()
    }
}
