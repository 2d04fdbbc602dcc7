//! Making the train and test steps of a model and its loss.

use std::collections::HashSet;
use std::panic::Location;
use std::sync::Arc;

use bitgrad_autograd::internal::{
    called_from, check_inputs, leave_untrained, params_to_train, weighing_as,
};
use bitgrad_autograd::{Cx, Error, ErrorKind, Eval, Result, Step, Tensor, Var};
use bitgrad_layers::{Layer, Network};

use crate::optimizers::Optimizer;

/// A metric's name, and what reports it under that name, given an output and a target.
pub type Measure<'a> = (String, Arc<dyn Fn(&Cx, &str, &Tensor, &Tensor) + Send + Sync + 'a>);

type Caller = &'static Location<'static>;
type Forward<'a> = dyn Fn(&Cx, &[Tensor]) -> Result<Scored> + Send + Sync + 'a;

/// A model and its loss, as one function of a batch.
#[derive(Clone)]
pub struct Objective<'a>(Arc<Forward<'a>>);

struct Scored {
    loss: Tensor,
    outputs: Vec<Tensor>,
    targets: Vec<Tensor>,
}

impl<'a> Objective<'a> {
    pub fn of_layer(
        model: impl Layer + 'a,
        loss: impl Fn(&Tensor, &Tensor) -> Tensor + Send + Sync + 'a,
    ) -> Self {
        Self(Arc::new(move |cx, batch| {
            let (inputs, [target]) = split(batch, 1)?;
            let output = model.forward(cx, &inputs[0]);
            let loss = loss(&output, target);
            Ok(Scored { loss, outputs: vec![output], targets: vec![target.clone()] })
        }))
    }

    pub fn of_network<const O: usize, const T: usize>(
        network: Network<'a>,
        loss: impl Fn(&Cx, &[Tensor; O], &[Tensor; T]) -> Tensor + Send + Sync + 'a,
    ) -> Self {
        Self(Arc::new(move |cx, batch| {
            let (inputs, targets) = split(batch, network.inputs().len())?;
            check_inputs(network.inputs(), inputs)?;
            let outputs: [Tensor; O] = network.call(cx, inputs).try_into().map_err(|_| {
                let names = network.outputs();
                let message = format!("the loss takes {O} outputs, but the network has {names:?}");
                Error::new(ErrorKind::Usage, message)
            })?;
            let loss = loss(cx, &outputs, targets);
            Ok(Scored { loss, outputs: outputs.into(), targets: targets.to_vec() })
        }))
    }

    pub fn train_step(
        &self,
        measures: &[Measure<'a>],
        optimizer: Arc<dyn Optimizer + 'a>,
        untrained: Vec<Var>,
        caller: Caller,
    ) -> Step<'a> {
        Step::new_variadic(self.body(measures, "fit", caller, move |cx, loss| {
            optimizer.update(cx, &cx.gradients(loss, optimizer.params()));
            leave_untrained(cx, &untrained);
            if let Err(error) = check_trained(&params_to_train(cx, loss), optimizer.params()) {
                cx.fail(error);
            }
        }))
    }

    pub fn test_step(&self, measures: &[Measure<'a>], caller: Caller) -> Step<'a, Eval> {
        Step::eval_variadic(self.body(measures, "evaluate", caller, |_, _| ()))
    }

    /// What the library itself does runs under `name`, so that its errors point at the `caller`.
    /// The user's own ops keep their lines.
    fn body<F: Fn(&Cx, &Tensor) + Send + Sync + 'a>(
        &self,
        measures: &[Measure<'a>],
        name: &'static str,
        caller: Caller,
        learn: F,
    ) -> impl Fn(&Cx, &[Tensor]) -> Vec<Tensor> + Send + Sync + use<'a, F> {
        let (forward, measures) = (self.0.clone(), measures.to_vec());
        move |cx, batch| {
            called_from(cx, caller, || {
                match forward(cx, batch).and_then(|scored| scored.report(cx, &measures)) {
                    Ok(loss) => cx.named(name, || learn(cx, &loss)),
                    Err(error) => drop(cx.named(name, || cx.fail(error))),
                }
            });
            Vec::new()
        }
    }
}

impl Scored {
    /// Reports the metrics, and returns the loss.
    fn report(self, cx: &Cx, measures: &[Measure<'_>]) -> Result<Tensor> {
        cx.metric("loss", &weighing_as(&self.loss + cx.penalties(), &self.loss));
        for (position, (name, measure)) in measures.iter().enumerate() {
            if name == "loss" || measures[..position].iter().any(|(earlier, _)| earlier == name) {
                let message = format!("there are two metrics called `{name}`");
                return Err(Error::new(ErrorKind::Usage, message));
            }
            let ([output], [target]) = (&self.outputs[..], &self.targets[..]) else {
                let message = format!(
                    "the metric `{name}` takes one output and one target; \
                     with more, call `cx.metric` in the loss"
                );
                return Err(Error::new(ErrorKind::Usage, message));
            };
            measure(cx, name, output, target);
        }
        Ok(self.loss)
    }
}

/// A layer that was left out of the parameters would keep its first values without a word.
fn check_trained(due: &[Var], trained: &[Var]) -> Result<()> {
    let trained: HashSet<&str> = trained.iter().map(Var::path).collect();
    let Some(forgotten) = due.iter().find(|param| !trained.contains(param.path())) else {
        return Ok(());
    };
    let message = format!(
        "the model uses `{}`, which is not among the optimizer's parameters; add it to them, or \
         to keep it as it is, wrap its layer in `Frozen` or give it to `Trainer::untrained`",
        forgotten.path()
    );
    Err(Error::new(ErrorKind::Usage, message))
}

fn split<const T: usize>(batch: &[Tensor], inputs: usize) -> Result<(&[Tensor], &[Tensor; T])> {
    batch.split_last_chunk().filter(|(first, _)| first.len() == inputs).ok_or_else(|| {
        let message = format!(
            "a batch must have {} tensors ({inputs} for the model, then {T} for the loss), but has {}",
            inputs + T,
            batch.len()
        );
        Error::new(ErrorKind::Shape, message)
    })
}
