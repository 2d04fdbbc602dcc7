//! Running a model on any number of samples.

use std::iter;
use std::panic::Location;
use std::sync::{Arc, Mutex, PoisonError};

use bitgrad_autograd::internal::called_from;
use bitgrad_autograd::{
    Cx, DType, Error, ErrorKind, Eval, Precision, Result, Step, Tensor, TensorSpec, Vars, try_ops,
};
use bitgrad_data::internal::{is_by_length, is_shuffled, sent_to};
use bitgrad_data::{Batches, Data};
use bitgrad_layers::internal::{final_activation, final_softmax, mark_probabilities};
use bitgrad_layers::{Layer, Network};

/// A layer's output for each row of `x`, in eval mode. A classifier gives logits, unless it
/// [ends in a softmax](Layer::ends_in_softmax), as most imported models do.
///
/// For several inputs or outputs, or repeated calls, see [`Predictor`].
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::layers::*, bitgrad_train::predict};
/// let mut vars = Vars::new(Device::best(), 0);
/// let dense = Dense::new(vars.scope("dense"), 3, 2);
/// let x = Tensor::zeros([1, 3]);
/// assert_eq!(predict(&dense, &vars, &x)?.to_vec::<f32>(), [0.0, 0.0]);
/// assert_eq!(predict(WithSoftmax::new(&dense), &vars, &x)?.to_vec::<f32>(), [0.5, 0.5]);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// As for [`Predictor::run`].
#[track_caller]
pub fn predict(model: impl Layer, vars: &Vars, x: &Tensor) -> Result<Tensor> {
    Ok(Predictor::new(model).run(vars, std::slice::from_ref(x))?.swap_remove(0))
}

/// Runs a model in eval mode, a batch at a time, and keeps it compiled between calls.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_layers::Network, bitgrad_train::Predictor};
/// let input = TensorSpec::batch_of(DType::F32, [2]);
/// let network = Network::new([input], ["class"], |_, [x]| [x * 2.0]).with_softmax("class");
/// let vars = Vars::new(Device::best(), 0);
/// let outputs = Predictor::for_network(&network).run(&vars, &[Tensor::ones([300, 2])])?;
/// assert_eq!(outputs[0].to_vec::<f32>(), [0.5; 600]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Predictor<'a> {
    step: Step<'a, Eval>,
    inputs: usize,
    batch_size: usize,
    /// The softmax or sigmoid that each output ends in, so that a loss on it is refused.
    activations: Arc<Mutex<Vec<Option<&'static str>>>>,
}

impl<'a> Predictor<'a> {
    /// For a layer. If it [ends in a softmax](Layer::ends_in_softmax), that is applied.
    #[track_caller]
    pub fn new(model: impl Layer + 'a) -> Self {
        Self::with(1, move |cx, inputs| {
            let output = model.forward(cx, &inputs[0]);
            vec![if model.ends_in_softmax() { final_softmax(cx, &output) } else { output }]
        })
    }

    /// For a network. Outputs that it [marks](Network::with_softmax) become probabilities.
    #[track_caller]
    pub fn for_network(network: &Network<'a>) -> Self {
        let (specs, network): (Vec<TensorSpec>, _) = (network.inputs().to_vec(), network.clone());
        let mut predictor =
            Self::with(specs.len(), move |cx, inputs| network.call_with_softmax(cx, inputs));
        predictor.step = predictor.step.signature(specs);
        predictor
    }

    /// How many rows [`run`](Self::run) takes at a time. The default is 128.
    #[must_use]
    pub fn batch_size(self, rows: usize) -> Self {
        Self { batch_size: rows, ..self }
    }

    /// See [`Step::precision`]. Half-precision outputs are returned as `f32`.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { step: self.step.precision(precision), ..self }
    }

    /// See [`Step::eager`].
    #[must_use]
    pub fn eager(self, eager: bool) -> Self {
        Self { step: self.step.eager(eager), ..self }
    }

    /// The model's outputs, each with one row for each row of the inputs.
    ///
    /// # Errors
    /// If the inputs do not fit the model or each other, an output has other rows, or the
    /// device fails or has too little memory.
    #[track_caller]
    pub fn run(&mut self, vars: &Vars, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        if inputs.len() != self.inputs {
            return Err(self.wrong_count(inputs.len()));
        }
        if self.batch_size == 0 {
            return Err(Error::new(ErrorKind::Usage, "the batch size must be at least 1"));
        }
        // A dataset lives on the host, so tensors that are on a GPU are cut up there.
        let rows =
            |input: &Tensor| input.shape().first().copied().filter(|_| input.device().is_gpu());
        if let Some(all) = inputs.first().and_then(rows).filter(|&all| all > 0)
            && inputs.iter().all(|input| rows(input) == Some(all))
        {
            let size = self.batch_size.min(all);
            let batch = |start| {
                let rows = start..all.min(start + size);
                try_ops(|| inputs.iter().map(|input| input.slice(0, rows.clone())).collect())
            };
            return self.run_all(vars, (0..all).step_by(size).map(batch));
        }
        self.run_batches(vars, &Data::from_tensors(inputs.to_vec())?.batches(self.batch_size))
    }

    /// [`run`](Self::run) on data that streams. What follows the inputs in a batch, such as labels,
    /// is ignored.
    ///
    /// # Errors
    /// As for `run`, if a batch cannot be fetched, or if the data is shuffled: nothing would say
    /// which sample a row belongs to. See [`Data::unshuffled`].
    #[track_caller]
    pub fn run_batches(&mut self, vars: &Vars, batches: &Batches) -> Result<Vec<Tensor>> {
        if batches.is_empty() {
            return Err(Error::new(ErrorKind::Usage, "there is not one sample to predict"));
        }
        if is_shuffled(batches) {
            let message = "the data is shuffled, so its predictions would not line up with its \
                           samples; predict, and read the labels, on `data.unshuffled()`";
            return Err(Error::new(ErrorKind::Usage, message));
        }
        if is_by_length(batches) {
            let message = "the batches are sorted by length, so their predictions would not line \
                           up with the samples; predict without `by_length`";
            return Err(Error::new(ErrorKind::Usage, message));
        }
        self.run_all(vars, sent_to(batches, vars.device()).epoch(0))
    }

    #[track_caller]
    fn run_all(
        &mut self,
        vars: &Vars,
        batches: impl Iterator<Item = Result<Vec<Tensor>>>,
    ) -> Result<Vec<Tensor>> {
        let mut parts: Vec<Vec<Tensor>> = Vec::new();
        let mut rows = 0;
        for batch in batches {
            let outputs = self.run_batch(vars, &batch?).map_err(|error| match error.sample() {
                Some(row) => error.in_sample(rows + row),
                None => error,
            })?;
            rows += outputs.first().and_then(|output| output.shape().first()).unwrap_or(&0);
            parts.resize_with(outputs.len(), Vec::new);
            parts.iter_mut().zip(outputs).for_each(|(parts, output)| parts.push(output));
        }
        let activations = self.activations.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let outputs = parts.iter().zip(activations.into_iter().chain(iter::repeat(None)));
        outputs
            .map(|(parts, activation)| Ok(mark_probabilities(join(parts)?, activation)))
            .collect()
    }

    #[track_caller]
    fn with(
        inputs: usize,
        model: impl Fn(&Cx, &[Tensor]) -> Vec<Tensor> + Send + Sync + 'a,
    ) -> Self {
        let caller = Location::caller();
        let activations = Arc::<Mutex<_>>::default();
        let traced = activations.clone();
        let step = Step::eval_variadic(move |cx, inputs| {
            let outputs = called_from(cx, caller, || model(cx, inputs));
            *traced.lock().unwrap_or_else(PoisonError::into_inner) =
                outputs.iter().map(final_activation).collect();
            outputs.into_iter().map(widened).collect()
        });
        Self { step, inputs, batch_size: 128, activations }
    }

    #[track_caller]
    fn run_batch(&mut self, vars: &Vars, batch: &[Tensor]) -> Result<Vec<Tensor>> {
        let inputs = batch.get(..self.inputs).ok_or_else(|| self.wrong_count(batch.len()))?;
        let outputs = self.step.run(vars, inputs)?.into_outputs();
        let rows = batch.first().and_then(|first| first.shape().first());
        if let Some(output) = outputs.iter().find(|output| output.shape().first() != rows) {
            let message = format!(
                "an output must have a row for each sample, but a batch of {} gave {:?}",
                rows.unwrap_or(&0),
                output.shape()
            );
            return Err(Error::new(ErrorKind::Shape, message));
        }
        Ok(outputs)
    }

    fn wrong_count(&self, given: usize) -> Error {
        let message = format!("the model takes {} input tensors, but got {given}", self.inputs);
        Error::new(ErrorKind::Shape, message)
    }
}

fn widened(output: Tensor) -> Tensor {
    if matches!(output.dtype(), DType::F16 | DType::BF16) {
        output.cast(DType::F32)
    } else {
        output
    }
}

fn join(parts: &[Tensor]) -> Result<Tensor> {
    let row = |part: &Tensor| TensorSpec::batch_of(part.dtype(), &part.shape()[1..]);
    match parts.iter().find(|part| row(part) != row(&parts[0])) {
        None => try_ops(|| Tensor::concat(parts, 0)),
        Some(other) => {
            let (first, other) = (row(&parts[0]), row(other));
            let message = format!("an output is {first} for one batch, but {other} for another");
            Err(Error::new(ErrorKind::Shape, message))
        }
    }
}
