//! The one implementation behind the recurrent layers.
//!
//! The input's products are taken for all steps at once, and a scan does the rest. Each gate has
//! products of its own, so no step slices anything, and its activation runs in their epilogue.

mod bidirectional;
mod builder;
pub(crate) mod cell;
mod masking;
pub(crate) mod settings;
mod sums;
mod types;

use std::sync::Arc;

use bitgrad_autograd::internal::{self, Extents, scan_many};
use bitgrad_autograd::{Cx, DType, Error, ErrorKind, Result, Tensor, Var};

pub use bidirectional::Bidirectional;
pub use builder::RecurrentBuilder;
pub use masking::Masking;
use settings::RecurrentSettings;
use sums::{RecurrentProduct, StepSums};
pub use types::*;

use super::product::stage::Stage;
use crate::Layer;
use crate::floats::{floats, wide};
use crate::quantizers::Attached;

/// Any of the recurrent layers, each of which converts into it.
#[derive(Clone, Debug)]
pub struct Recurrent(Arc<Parts>);

#[derive(Clone, Debug)]
struct Parts {
    path: String,
    settings: RecurrentSettings,
    input_quantizer: Option<Attached>,
    state_quantizer: Option<Attached>,
    kernel: Stage,
    recurrent_kernel: Stage,
    bias: Option<Var>,
}

/// What a recurrent layer gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RecurrentOutput {
    /// `[batch, units]` from the last step, or `[batch, time, units]` with `return_sequences`.
    pub output: Tensor,
    /// The last `h`, and an LSTM's last `c`, each `[batch, units]`.
    pub states: Vec<Tensor>,
}

/// How one call runs.
#[derive(Clone, Copy)]
struct Course {
    is_backward: bool,
    zeroes_masked_outputs: bool,
}

impl Recurrent {
    /// Runs it on `[batch, time, inputs]`.
    ///
    /// `mask` is `[batch, time]`, and true or nonzero where a step counts. Any other step keeps the
    /// states, whatever its input holds. `initial` has the first states, or is empty for zeros.
    #[track_caller]
    pub fn call(
        &self,
        cx: &Cx,
        x: &Tensor,
        mask: Option<&Tensor>,
        initial: &[Tensor],
    ) -> RecurrentOutput {
        let RecurrentSettings { go_backwards, zero_output_for_mask, return_sequences, .. } =
            self.0.settings;
        let course =
            Course { is_backward: go_backwards, zeroes_masked_outputs: zero_output_for_mask };
        let mut result = self.run(cx, x, mask, initial, course);
        if go_backwards && return_sequences {
            result.output = cx.named(&self.0.path, || result.output.flip(1));
        }
        result
    }

    /// Its sequence is in the order of the input, whichever way it runs.
    #[track_caller]
    fn run(
        &self,
        cx: &Cx,
        x: &Tensor,
        mask: Option<&Tensor>,
        initial: &[Tensor],
        course: Course,
    ) -> RecurrentOutput {
        cx.named(&self.0.path, || {
            self.0.run(cx, x, mask, initial, course).unwrap_or_else(|error| {
                let (failed, names) = (cx.fail(error), self.0.settings.cell.state_names());
                RecurrentOutput { states: vec![failed.clone(); names.len()], output: failed }
            })
        })
    }
}

/// The same variables without dropout, for Keras's calls with `training=False`.
pub fn without_dropout(layer: &Recurrent) -> Recurrent {
    let mut parts = Parts::clone(&layer.0);
    (parts.settings.dropout, parts.settings.recurrent_dropout) = (0.0, 0.0);
    Recurrent(Arc::new(parts))
}

impl Layer for Recurrent {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        self.call(cx, x, None, &[]).output
    }
}

impl Parts {
    fn run(
        &self,
        cx: &Cx,
        x: &Tensor,
        mask: Option<&Tensor>,
        initial: &[Tensor],
        Course { is_backward, zeroes_masked_outputs }: Course,
    ) -> Result<RecurrentOutput> {
        let RecurrentSettings { cell, units, return_sequences, mask_value, .. } = self.settings;
        self.check(x, mask, initial)?;
        let mask = mask.map(|mask| internal::constant(cx, mask).cast(DType::Bool));
        let own_mask = mask_value.map(|value| Masking::new(value).mask(x));
        let mask = mask.into_iter().chain(own_mask).reduce(|a, b| a & b).map(|it| it.unsqueeze(-1));

        // States stay in `f32`, where a slow gate's small changes are not rounded away.
        let as_state = |state: &Tensor| wide(&floats(cx, &internal::constant(cx, state)));
        let zeros = as_state(&0.0.into()).broadcast_to([x.extent(0), units]);
        let mut names = cell.state_names().to_vec();
        let mut first: Vec<Tensor> = initial.iter().map(as_state).collect();
        first.resize(names.len(), zeros.clone());
        // A masked step repeats the last output. That is `h`, unless `h` began as something else.
        let carries_output = mask.is_some()
            && if zeroes_masked_outputs { !return_sequences } else { !initial.is_empty() };
        if carries_output {
            names.push("output");
            first.push(zeros);
        }

        let mut sequences = self.input_sums(cx, x, mask.as_ref())?;
        let recurrent = RecurrentProduct::new(self, cx, &sequences);
        sequences.extend(mask);
        // A stream cannot run backward, so export refuses a scan that has taken up no state.
        let ports = names.iter().zip(&first).filter(|_| !is_backward);
        let ports: Vec<_> = ports.map(|(name, first)| cx.state(name, first)).collect();
        first.iter_mut().zip(&ports).for_each(|(first, port)| *first = port.value().clone());
        let step = &mut |states: &[Tensor], inputs: &[Tensor]| {
            let sums = StepSums { inputs, recurrent: &recurrent };
            let mut next = cell.step(cx, self.settings.activations(), states, &sums);
            let mut output = next[0].clone();
            if let Some(counts) = inputs.get(cell.gates()) {
                let held = if carries_output { &states[next.len()] } else { &states[0] };
                next.iter_mut().zip(states).for_each(|(new, old)| *new = counts.select(&*new, old));
                output = match (zeroes_masked_outputs, carries_output) {
                    (true, _) => counts.select(&output, 0.0),
                    (false, true) => counts.select(&output, held),
                    (false, false) => next[0].clone(),
                };
            }
            next.extend(carries_output.then(|| output.clone()));
            (next, Vec::from_iter(return_sequences.then_some(output)))
        };
        let (mut states, mut stacks) = scan_many(1, is_backward, &first, &sequences, step)?;
        ports.into_iter().zip(&states).for_each(|(port, last)| cx.carry(port, last));

        let carried = if carries_output { states.pop() } else { None };
        let output = stacks.pop().or(carried).as_ref().unwrap_or(&states[0]).cast(cx.dtype());
        if let Some(regularizer) = &self.settings.activity_regularizer {
            cx.add_penalty(&(regularizer.apply(&output) / x.extent(0).max(1) as f64));
        }
        Ok(RecurrentOutput {
            output,
            states: states.iter().map(|it| it.cast(cx.dtype())).collect(),
        })
    }

    fn check(&self, x: &Tensor, mask: Option<&Tensor>, initial: &[Tensor]) -> Result<()> {
        let RecurrentSettings { cell, inputs, units, .. } = self.settings;
        let refuse = |message: String| Err(Error::new(ErrorKind::Shape, message));
        let (&[batch, time @ (1..), _], true) = (x.dims(), x.dims().last() == Some(&inputs)) else {
            let shape = x.dims();
            return refuse(format!(
                "expected an input of shape [batch, time, {inputs}] with a step or more, but got {shape:?}"
            ));
        };
        if let Some(shape) = mask.map(Tensor::dims).filter(|shape| *shape != [batch, time]) {
            return refuse(format!(
                "expected a mask of shape [{batch}, {time}], but got {shape:?}"
            ));
        }
        let (count, shapes) = (cell.state_names().len(), initial.iter().map(Tensor::dims));
        if !initial.is_empty() && !shapes.clone().eq(vec![[batch, units]; count]) {
            let shapes: Vec<_> = shapes.collect();
            return refuse(format!(
                "expected {count} initial states of shape [{batch}, {units}], but got {shapes:?}"
            ));
        }
        Ok(())
    }
}
