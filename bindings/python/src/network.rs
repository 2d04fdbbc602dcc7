//! An imported model with its latent weights, and the steps that train it.

use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use bitgrad::optimizers::Optimizer;
use bitgrad::{
    Checkpoint, Device, Error, ErrorKind, Eval, Imported, Int8Options, Metrics, Step, TensorSpec,
    Vars, export_network, export_streaming,
};
use pyo3::prelude::*;

use crate::arrays::{Lent, Owned, PortSpec, dtype_name, tensors};
use crate::calls::{lock, with_locked};
use crate::objective::Objective;
use crate::optimizers::{self, Hyperparameters, OptimizerSpec};
use crate::packed::Packed;

#[pyclass(frozen, module = "bitgrad._native")]
pub struct Network {
    imported: Arc<Imported>,
    /// The JSON of what Keras's `compile` was given.
    #[pyo3(get)]
    compile_config: Option<String>,
    state: Arc<Mutex<State>>,
    counts: Arc<Counts>,
}

/// Python reads these. It could not keep them itself, since Ctrl-C or another thread can come between
/// a call and the line behind it.
#[derive(Default)]
struct Counts {
    /// Of the weights.
    changes: AtomicU64,
    /// Of the optimizer.
    steps: AtomicU64,
}

struct State {
    vars: Vars,
    /// The variables before any optimizer added its own.
    without_optimizer: Vars,
    optimizer: Option<(Arc<dyn Optimizer>, Hyperparameters)>,
    /// A checkpoint whose optimizer's state waits for the next optimizer.
    restored: Option<Checkpoint>,
}

impl State {
    fn is_optimizers(&self, path: &str) -> bool {
        path.starts_with("optimizer/") && self.without_optimizer.find(path).is_none()
    }

    /// Gives a new optimizer's variables the restored values, and returns its count of steps.
    fn resume(&self, vars: &mut Vars) -> bitgrad::Result<u64> {
        let Some(saved) = &self.restored else { return Ok(0) };
        saved.restore_matching(vars, |path| self.is_optimizers(path)).map_err(|error| {
            error.context(
                "the checkpoint has another optimizer's state; give `fit` that optimizer, or \
                 restore it with `include_optimizer=False`",
            )
        })?;
        let is_count = |path: &str| self.is_optimizers(path) && path.ends_with("/iterations");
        let counts = saved.iter().filter(|(path, _)| is_count(path));
        Ok(counts.map(|(_, count)| count.item::<i32>()).fold(0, i32::max) as u64)
    }
}

impl Network {
    pub fn new(imported: Imported, vars: Vars, compile_config: Option<String>) -> Self {
        let state =
            State { without_optimizer: vars.clone(), vars, optimizer: None, restored: None };
        let (imported, state) = (imported.into(), Arc::new(state.into()));
        Self { imported, compile_config, state, counts: Arc::default() }
    }

    /// The network for inputs of these shapes alone, the batch's axis included.
    fn with_shapes(&self, shapes: &[Vec<usize>]) -> bitgrad::Network<'static> {
        let network = self.imported.network().clone();
        let fixed = |(spec, shape): (&TensorSpec, &Vec<usize>)| {
            let fixed =
                TensorSpec::new(spec.dtype(), Vec::from_iter(shape.iter().copied().map(Some)));
            spec.name().into_iter().fold(fixed, TensorSpec::named)
        };
        let inputs = network.inputs().iter().zip(shapes).map(fixed).collect();
        bitgrad::Network::new_variadic(inputs, network.outputs().to_vec(), move |cx, inputs| {
            network.call_with_softmax(cx, inputs)
        })
    }
}

#[pymethods]
impl Network {
    fn inputs(&self) -> Vec<PortSpec> {
        let spec = |spec: &TensorSpec| {
            (spec.name().unwrap_or("input").into(), dtype_name(spec.dtype()), spec.shape().into())
        };
        self.imported.network().inputs().iter().map(spec).collect()
    }

    fn output_names(&self) -> Vec<String> {
        self.imported.network().outputs().into()
    }

    fn weight_names(&self) -> Vec<&str> {
        self.imported.weights().iter().map(|weight| weight.name()).collect()
    }

    fn changes(&self) -> u64 {
        self.counts.changes.load(SeqCst)
    }

    fn steps(&self) -> u64 {
        self.counts.steps.load(SeqCst)
    }

    fn get_weights<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let weights = with_locked(py, None, &self.state, |state| {
            let weights = self.imported.weights().iter();
            weights.map(|weight| state.vars.get(weight.var()).map(Owned::of_variable)).collect()
        })?;
        Ok(Owned::into_arrays(weights, py))
    }

    /// Sets all of them, or none.
    fn set_weights(&self, py: Python, arrays: Vec<Bound<PyAny>>) -> PyResult<()> {
        let lent = Lent::all(&arrays)?;
        let values = Lent::views(&lent)?;
        with_locked(py, None, &self.state, |state| {
            let mut vars = state.vars.clone();
            for (weight, value) in self.imported.weights().iter().zip(tensors(&values)?) {
                vars.set(weight.var(), &value.cast(state.vars.get(weight.var())?.dtype()))?;
            }
            state.vars = vars;
            self.counts.changes.fetch_add(1, SeqCst);
            Ok(())
        })
    }

    fn save_checkpoint(&self, py: Python, path: PathBuf) -> PyResult<()> {
        with_locked(py, None, &self.state, |state| {
            if state.restored.is_some() {
                let message = "the optimizer's state that was restored would be lost; call `fit` \
                               first, or restore with `include_optimizer=False`";
                return Err(Error::new(ErrorKind::Usage, message));
            }
            Checkpoint::new(&state.vars)?.save(&path)
        })
    }

    /// Sets the model's variables, and drops the optimizer.
    fn restore_checkpoint(
        &self,
        py: Python,
        path: PathBuf,
        include_optimizer: bool,
    ) -> PyResult<()> {
        with_locked(py, None, &self.state, |state| {
            let saved = Checkpoint::load(&path)?;
            let mut vars = state.without_optimizer.to_device(state.vars.device());
            saved.restore_matching(&mut vars, |path| !state.is_optimizers(path))?;
            let has_optimizer = saved.iter().any(|(path, _)| state.is_optimizers(path));
            state.restored = (include_optimizer && has_optimizer).then_some(saved);
            (state.vars, state.optimizer) = (vars, None);
            self.counts.changes.fetch_add(1, SeqCst);
            Ok(())
        })
    }

    /// The packed model, and with calibration batches the report on its int8 layers.
    fn pack(
        &self,
        py: Python,
        shapes: Option<Vec<Vec<usize>>>,
        streaming: bool,
        int8: Option<Vec<Vec<Bound<PyAny>>>>,
        keep_float: Vec<String>,
    ) -> PyResult<(Packed, Option<String>)> {
        let lent: Vec<_> =
            int8.iter().flatten().map(|it| Lent::all(it)).collect::<PyResult<_>>()?;
        let batches: Vec<_> = lent.iter().map(|it| Lent::views(it)).collect::<PyResult<_>>()?;
        let is_int8 = int8.is_some();
        with_locked(py, None, &self.state, |State { vars, .. }| {
            let fixed = shapes.map(|shapes| self.with_shapes(&shapes));
            let network = fixed.as_ref().unwrap_or(self.imported.network());
            let exported =
                if streaming { export_streaming } else { export_network }(network, vars)?;
            if !is_int8 {
                return Ok((Packed::new(exported.into_model()?), None));
            }
            let options = keep_float.iter().fold(Int8Options::new(), Int8Options::keep_float);
            let (exported, report) =
                exported.to_int8(batches.iter().map(|it| tensors(it)), &options)?;
            Ok((Packed::new(exported.into_model()?), Some(report.to_string())))
        })
    }

    /// Moves the variables to the GPU with this number, or else to the best device or the CPU.
    fn set_device(&self, py: Python, is_best: bool, gpu: Option<usize>) -> PyResult<()> {
        with_locked(py, None, &self.state, |state| {
            let other = if is_best { Device::best() } else { Device::cpu() };
            let device = gpu.map_or(Ok(other), Device::cuda)?;
            if state.vars.device() != device {
                state.vars = state.vars.to_device(device);
            }
            Ok(())
        })
    }

    /// Replaces the optimizer, and drops the state of the one before.
    fn set_optimizer(&self, py: Python, specs: Vec<OptimizerSpec>) -> PyResult<()> {
        with_locked(py, None, &self.state, |state| {
            let mut vars = state.without_optimizer.to_device(state.vars.device());
            for (var, _) in state.without_optimizer.iter() {
                vars.set(var, state.vars.get(var)?)?;
            }
            let optimizer = optimizers::build(&specs, &mut vars, &self.imported.params())?;
            self.counts.steps.store(state.resume(&mut vars)?, SeqCst);
            (state.vars, state.optimizer, state.restored) = (vars, Some(optimizer), None);
            Ok(())
        })
    }

    /// `losses` has a name, or `None` for the one that suits it, and a weight for each output.
    fn stepper(
        &self,
        py: Python,
        losses: Vec<(Option<String>, f32)>,
        metrics: Option<Vec<String>>,
        is_training: bool,
    ) -> PyResult<Stepper> {
        with_locked(py, None, &self.state, |state| {
            let objective = Objective::new(self.imported.clone(), &losses, metrics.as_deref())?;
            let step = match state.optimizer.clone().filter(|_| is_training) {
                Some((optimizer, hyperparameters)) => {
                    let step = Step::new_variadic(move |cx, batch| {
                        let loss = objective.report(cx, batch);
                        optimizer.update(cx, &cx.gradients(&loss, optimizer.params()));
                        Vec::new()
                    });
                    AnyStep::Train(step, hyperparameters)
                }
                None if is_training => {
                    return Err(Error::new(ErrorKind::Usage, "there is no optimizer"));
                }
                None => AnyStep::Test(Step::eval_variadic(move |cx, batch| {
                    objective.report(cx, batch);
                    Vec::new()
                })),
            };
            Ok(Stepper {
                step: step.into(),
                state: self.state.clone(),
                counts: self.counts.clone(),
            })
        })
    }
}

enum AnyStep {
    Train(Step<'static>, Hyperparameters),
    Test(Step<'static, Eval>),
}

/// A training or a test step, which is compiled once for each shape of batch.
#[pyclass(frozen, module = "bitgrad._native")]
pub struct Stepper {
    step: Mutex<AnyStep>,
    state: Arc<Mutex<State>>,
    counts: Arc<Counts>,
}

/// The metrics of an epoch so far.
#[pyclass(frozen, module = "bitgrad._native")]
pub struct Means(Mutex<Metrics>);

#[pymethods]
impl Means {
    #[new]
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn items(&self) -> Vec<(String, f32)> {
        lock(&self.0).iter().map(|(name, mean)| (name.into(), mean)).collect()
    }
}

#[pymethods]
impl Stepper {
    /// Runs one batch with these hyperparameters, and adds its metrics to `means`.
    fn run(
        &self,
        py: Python,
        batch: Vec<Bound<PyAny>>,
        values: Vec<f32>,
        threads: Option<usize>,
        means: &Means,
    ) -> PyResult<()> {
        let lent = Lent::all(&batch)?;
        let batch = Lent::views(&lent)?;
        with_locked(py, threads, &self.state, |State { vars, .. }| {
            let batch = tensors(&batch)?;
            let outcome = match &mut *lock(&self.step) {
                AnyStep::Train(step, hyperparameters) => {
                    hyperparameters.set(&values);
                    let outcome = step.run(vars, &batch)?;
                    self.counts.changes.fetch_add(1, SeqCst);
                    self.counts.steps.fetch_add(1, SeqCst);
                    outcome
                }
                AnyStep::Test(step) => step.run(vars, &batch)?,
            };
            lock(&means.0).merge(outcome.metrics());
            Ok(())
        })
    }
}
