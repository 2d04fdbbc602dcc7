use std::collections::HashSet;
use std::sync::Arc;

use bitgrad_autograd::{Cx, Error, ErrorKind, Role, Tensor, Var, Vars};

use crate::schedules::Schedule;

const COUNT: &str = "iterations";

/// What every [`Optimizer`](super::Optimizer) has: parameters, a count of updates, and a place in
/// the `Vars` for its slots.
///
/// A slot's path is `optimizer/NAME/PARAMETER/SLOT`. The count is `iterations`, beside the slots
/// of the parameter whose path sorts first. So checkpoint keys do not depend on the order in which
/// optimizers were made, unless two of one kind share a parameter: the later is then `NAME_1`.
#[derive(Clone, Debug)]
pub struct OptimizerState {
    path: Arc<str>,
    params: Arc<[Var]>,
    iterations: Var,
}

impl OptimizerState {
    /// For an optimizer of the kind `name`. An empty or repeating list, or anything in it that is
    /// not a trainable parameter of `vars`, is a mistake that [`Vars::check`] and steps return.
    #[track_caller]
    pub fn new(vars: &mut Vars, name: &str, params: &[Var]) -> Self {
        let path = free_path(vars, name, params);
        if let Err(error) = check(vars, params) {
            vars.scope(&path).fail(error);
        }
        let iterations = vars.scope(&path).scope(first_path(params)).counter(COUNT);
        Self { path: path.into(), params: params.into(), iterations }
    }

    /// Makes a slot of zeros for each parameter, with its shape.
    #[track_caller]
    pub fn slots(&self, vars: &mut Vars, name: &str) -> Vec<Var> {
        let mut slots = Vec::new();
        for param in self.params() {
            slots.push(vars.scope(&self.path).scope(param.path()).var(name, param.shape()).slot());
        }
        slots
    }

    /// The parameters, in the order in which they were given.
    pub fn params(&self) -> &[Var] {
        &self.params
    }

    /// The `i32` that counts updates. As in Keras, it counts skipped steps too.
    pub fn iterations(&self) -> &Var {
        &self.iterations
    }

    /// The schedule's value for the coming update, as an `f32` scalar.
    #[track_caller]
    pub fn scheduled(&self, cx: &Cx, schedule: impl Schedule) -> Tensor {
        cx.scheduled(&self.iterations, move |step| schedule.at(step))
    }

    /// `optimizer/NAME`.
    pub(super) fn path(&self) -> &str {
        &self.path
    }

    /// Makes a single number that, unlike a counter, stays as it is when a step is skipped.
    #[track_caller]
    pub(super) fn single(&self, vars: &mut Vars, name: &str, first: impl Into<Tensor>) -> Var {
        let path = format!("{}/{}", self.path, first_path(&self.params));
        vars.scope(path).var(name, []).value(&first.into()).slot()
    }
}

/// The parts of `optimizer/OPTIMIZER/PARAM/NAME`.
#[derive(Clone, Copy)]
pub(crate) struct SlotPath<'a> {
    pub optimizer: &'a str,
    pub param: &'a str,
    pub name: &'a str,
}

impl<'a> SlotPath<'a> {
    pub fn of(path: &'a str) -> Option<Self> {
        let (optimizer, rest) = path.strip_prefix("optimizer/")?.split_once('/')?;
        let (param, name) = rest.rsplit_once('/')?;
        Some(Self { optimizer, param, name })
    }

    /// The path of the count of updates, if this parameter is the optimizer's first.
    pub fn of_count(self) -> String {
        format!("optimizer/{}/{}/{COUNT}", self.optimizer, self.param)
    }
}

fn first_path(params: &[Var]) -> &str {
    params.iter().map(Var::path).min().unwrap_or_default()
}

fn free_path(vars: &Vars, name: &str, params: &[Var]) -> String {
    let scopes: HashSet<&str> =
        vars.iter().filter_map(|(var, _)| Some(var.path().rsplit_once('/')?.0)).collect();
    let is_taken = |path: &str| {
        params.iter().any(|param| scopes.contains(format!("{path}/{}", param.path()).as_str()))
    };
    let mut path = format!("optimizer/{name}");
    let mut earlier = 0;
    while is_taken(&path) {
        earlier += 1;
        path = format!("optimizer/{name}_{earlier}");
    }
    path
}

fn check(vars: &Vars, params: &[Var]) -> Result<(), Error> {
    if params.is_empty() {
        let message = "this optimizer has no parameters; check the path given to `Vars::params`";
        return Err(Error::new(ErrorKind::Usage, message));
    }
    let mut seen = HashSet::new();
    for param in params {
        vars.get(param)?;
        let problem = match param.role() {
            Role::Param if !seen.insert(param) => "is among the parameters twice",
            Role::Param => continue,
            _ => "is not a trainable parameter",
        };
        return Err(Error::new(ErrorKind::Usage, format!("`{}` {problem}", param.path())));
    }
    Ok(())
}

/// Moves the average in `slot` towards `sample` by `share` of the gap, and returns its new value.
pub(super) fn update_average(cx: &Cx, slot: &Var, sample: &Tensor, share: &Tensor) -> Tensor {
    let old = cx.read(slot);
    let new = (sample - &old) * share + old;
    cx.write(slot, &new);
    new
}

/// Takes `step` off a parameter.
pub(super) fn descend(cx: &Cx, param: &Var, step: &Tensor) {
    cx.write(param, &(cx.read(param).detach() - step));
}
