//! The optimizers that `bitgrad/optimizers.py` describes.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use bitgrad::optimizers::{Adam, AdamW, Bop, CaseOptimizer, Optimizer, RmsProp, Sgd};
use bitgrad::schedules::Schedule;
use bitgrad::{Error, ErrorKind, Result, Var, Vars};

/// A class's name, and the names of the hyperparameters that are in use.
pub type OptimizerSpec = (String, Vec<String>);

/// The values for the coming step, in the order of their names. Python works them out, so that no
/// schedule needs the GIL inside a step.
#[derive(Clone)]
pub struct Hyperparameters(Arc<[AtomicU32]>);

impl Hyperparameters {
    pub fn set(&self, values: &[f32]) {
        self.0.iter().zip(values).for_each(|(cell, value)| cell.store(value.to_bits(), Relaxed));
    }

    fn schedule(&self, position: usize) -> impl Schedule + use<> {
        let cells = self.0.clone();
        move |_: u64| f32::from_bits(cells[position].load(Relaxed))
    }
}

/// Bop takes the binary weights, and another optimizer beside it the rest.
pub fn build(
    specs: &[OptimizerSpec],
    vars: &mut Vars,
    params: &[Var],
) -> Result<(Arc<dyn Optimizer>, Hyperparameters)> {
    let misuse = |message| Err(Error::new(ErrorKind::Usage, message));
    let has_bop = specs.iter().any(|(class, _)| class == "Bop");
    let (binary, others): (Vec<_>, Vec<_>) =
        params.iter().cloned().partition(|it| has_bop && it.is_binary());
    if params.is_empty() {
        return misuse("the model has no weights to train");
    } else if has_bop && binary.is_empty() {
        return misuse("Bop trains binary weights, and the model has none");
    }
    let count = specs.iter().map(|(_, names)| names.len()).sum();
    let hyperparameters = Hyperparameters((0..count).map(|_| AtomicU32::new(0)).collect());
    let (mut all, mut first) = (CaseOptimizer::new(vars, params), 0);
    for (class, names) in specs {
        let find = |name: &str| names.iter().position(|own| own == name);
        let optional = |name: &str| find(name).map(|at| hyperparameters.schedule(first + at));
        let params = if class == "Bop" { &binary } else { &others };
        if !params.is_empty() {
            all = all.case(one(class, &optional, vars, params).ok_or_else(|| {
                Error::new(ErrorKind::Usage, format!("{class} with {names:?} is no optimizer"))
            })?);
        }
        first += names.len();
    }
    vars.check()?;
    Ok((Arc::new(all), hyperparameters))
}

fn one<S: Schedule>(
    class: &str,
    get: &dyn Fn(&str) -> Option<S>,
    vars: &mut Vars,
    params: &[Var],
) -> Option<Box<dyn Optimizer>> {
    let rate = get("learning_rate");
    let mut optimizer: Box<dyn Optimizer> = match class {
        "Adam" => {
            let adam = Adam::new(vars, params, rate?).epsilon(get("epsilon")?);
            Box::new(adam.beta_1(get("beta_1")?).beta_2(get("beta_2")?))
        }
        "AdamW" => {
            let adam = AdamW::new(vars, params, rate?).epsilon(get("epsilon")?);
            let adam = adam.beta_1(get("beta_1")?).beta_2(get("beta_2")?);
            Box::new(adam.weight_decay(get("weight_decay")?))
        }
        "SGD" => Box::new(match (Sgd::new(vars, params, rate?), get("momentum")) {
            (sgd, Some(momentum)) if get("nesterov").is_some() => sgd.nesterov(vars, momentum),
            (sgd, Some(momentum)) => sgd.momentum(vars, momentum),
            (sgd, None) => sgd,
        }),
        "RMSprop" => {
            let plain = RmsProp::new(vars, params, rate?).rho(get("rho")?).epsilon(get("epsilon")?);
            let own = if get("centered").is_some() { plain.centered(vars) } else { plain };
            Box::new(get("momentum").into_iter().fold(own, |own, it| own.momentum(vars, it)))
        }
        "Bop" => Box::new(Bop::new(vars, params).threshold(get("threshold")?).gamma(get("gamma")?)),
        _ => return None,
    };
    if let Some(limit) = get("clipvalue") {
        optimizer = Box::new(optimizer.clip_value(limit));
    }
    if let Some(limit) = get("clipnorm") {
        optimizer = Box::new(optimizer.clip_norm(limit));
    }
    if let Some(limit) = get("global_clipnorm") {
        optimizer = Box::new(optimizer.clip_global_norm(limit));
    }
    Some(optimizer)
}
