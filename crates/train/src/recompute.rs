//! Measuring BatchNorm's statistics anew, for weights that have stopped moving.

use std::collections::HashMap;
use std::panic::Location;
use std::sync::{Arc, Mutex, PoisonError};

use bitgrad_autograd::internal::{StatisticsObserver, called_from, observing_statistics};
use bitgrad_autograd::{Cx, DType, Error, ErrorKind, Result, Step, Tensor, Var, Vars};
use bitgrad_data::Batches;
use bitgrad_data::internal::{in_dataset, sent_to};
use bitgrad_layers::{Layer, Network};

/// Sets the moving statistics of each [`BatchNorm`](bitgrad_layers::layers::BatchNorm) in a model to
/// the mean and variance of its input over all of `batches`. Moving ones lag behind the weights,
/// which matters most where signs flip, and do not fit averaged weights at all.
///
/// Give it shuffled training data, in batches as large as in training: each layer passes on what it
/// has normalized by the batch. Dropout is off, frozen layers stay as they are, and what follows
/// the input in a batch is ignored. Each rank of a job does all the work by itself.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_data::Data, bitgrad_layers::layers::*, bitgrad_train::*};
/// let mut vars = Vars::new(Device::best(), 0);
/// let norm = BatchNorm::new(vars.scope("norm"), 1);
/// let data = Data::from_tensors([Tensor::from([[1.0], [1.0], [5.0], [5.0]])])?;
/// recompute_batch_norm(&norm, &mut vars, &data.batches(2))?;
/// assert_eq!(vars.get(&vars.find("norm/moving_variance").unwrap())?.item::<f32>(), 4.0);
/// # Ok::<(), Error>(())
/// ```
///
/// # Errors
/// If there are no batches, one cannot be fetched or fails the model, or a statistic is not finite.
/// `vars` is then as it was.
#[track_caller]
pub fn recompute_batch_norm(model: impl Layer, vars: &mut Vars, batches: &Batches) -> Result<()> {
    recompute(1, |cx, inputs| drop(model.forward(cx, &inputs[0])), vars, batches)
}

/// [`recompute_batch_norm`], for batches that start with a network's inputs.
///
/// # Errors
/// As there.
#[track_caller]
pub fn recompute_network_batch_norm(
    network: &Network<'_>,
    vars: &mut Vars,
    batches: &Batches,
) -> Result<()> {
    recompute(network.inputs().len(), |cx, inputs| drop(network.call(cx, inputs)), vars, batches)
}

/// By the variables for the mean and the variance.
type Measured = Arc<Mutex<HashMap<[Var; 2], Moments>>>;

#[track_caller]
fn recompute(
    inputs: usize,
    forward: impl Fn(&Cx, &[Tensor]) + Send + Sync,
    vars: &mut Vars,
    batches: &Batches,
) -> Result<()> {
    if batches.is_empty() {
        return Err(Error::new(ErrorKind::Usage, "there is not one batch to take statistics of"));
    }
    let (measured, caller) = (Measured::default(), Location::caller());
    let mut step = Step::eval_variadic(|cx, inputs| {
        observing_statistics(cx, observer(&measured), |cx| {
            called_from(cx, caller, || forward(cx, inputs));
        });
        Vec::new()
    });
    for (index, batch) in sent_to(batches, vars.device()).epoch(0).enumerate() {
        let ran = batch.and_then(|batch| {
            let given = batch.get(..inputs).ok_or_else(|| {
                let message = format!("the model takes {inputs} tensors, but got {}", batch.len());
                Error::new(ErrorKind::Shape, message)
            })?;
            step.run(vars, given).map_err(|error| in_dataset(batches, 0, index, error))
        });
        ran.map_err(|error| error.context(format_args!("batch {}", index + 1)))?;
    }

    let mut measured =
        Vec::from_iter(measured.lock().unwrap_or_else(PoisonError::into_inner).drain());
    measured.sort_by(|([a, _], _), ([b, _], _)| a.path().cmp(b.path()));
    let mut recomputed = vars.clone();
    for (statistics, Moments { mean, variance, .. }) in measured {
        for (var, values) in statistics.iter().zip([mean, variance]) {
            let values: Vec<f32> = values.into_iter().map(|value| value as f32).collect();
            if !values.iter().all(|value| value.is_finite()) {
                let message = format!("the new value of `{}` is not finite", var.path());
                return Err(Error::new(ErrorKind::NonFinite, message));
            }
            recomputed.set(var, &Tensor::new(&values, var.shape())?)?;
        }
    }
    *vars = recomputed;
    Ok(())
}

fn observer(measured: &Measured) -> StatisticsObserver {
    let measured = measured.clone();
    Arc::new(move |cx, statistics, values, rows| {
        let (measured, statistics) = (measured.clone(), statistics.map(Var::clone));
        if rows == 0 {
            return;
        }
        cx.inspect(&Tensor::stack(&values, 0).cast(DType::F32), move |values| {
            let values = values.to_vec::<f32>();
            let (mean, variance) = values.split_at(values.len() / 2);
            let mut measured = measured.lock().unwrap_or_else(PoisonError::into_inner);
            measured.entry(statistics.clone()).or_default().add(rows as f64, mean, variance);
        });
    })
}

/// Each channel's mean and variance over the rows so far.
#[derive(Default)]
struct Moments {
    rows: f64,
    mean: Vec<f64>,
    variance: Vec<f64>,
}

impl Moments {
    /// The variance of all rows takes in the distance between the two means.
    fn add(&mut self, rows: f64, mean: &[f32], variance: &[f32]) {
        self.rows += rows;
        self.mean.resize(mean.len(), 0.0);
        self.variance.resize(mean.len(), 0.0);
        let share = rows / self.rows;
        let own = self.mean.iter_mut().zip(&mut self.variance);
        for ((own_mean, own_variance), (&mean, &variance)) in own.zip(mean.iter().zip(variance)) {
            let gap = f64::from(mean) - *own_mean;
            *own_mean += share * gap;
            *own_variance =
                (1.0 - share) * (*own_variance + share * gap * gap) + share * f64::from(variance);
        }
    }
}
