//! A recurrent layer's two products, gate by gate.

use bitgrad_autograd::internal::{self, Extents, Quantization};
use bitgrad_autograd::{Cx, DType, Result, Tensor};

use super::Parts;
use super::cell::Sums;
use super::settings::RecurrentSettings;
use crate::floats::{floats, wide};
use crate::layers::product::stage::Stage;
use crate::quantizers::{Attached, Quantized};

impl Parts {
    /// For each gate, the input's product and its bias at all steps.
    pub(super) fn input_sums(
        &self,
        cx: &Cx,
        x: &Tensor,
        mask: Option<&Tensor>,
    ) -> Result<Vec<Tensor>> {
        let mut x = internal::constant(cx, x);
        // Padding may hold NaN, which would reach the kernel's gradient. What is quantized holds none.
        if let Some(mask) = mask.filter(|_| x.dtype().is_float() && Quantization::of(&x).is_none())
        {
            x = mask.select(&x, 0.0);
        }
        if let Some(kept) = dropout_mask(cx, self.settings.dropout, &[x.extent(0), 1, x.extent(2)])
        {
            x = floats(cx, &x) * kept;
        }
        let x = self.kernel.input(cx, self.input_quantizer.as_ref(), &x)?;
        Ok(self.gates(cx, &self.kernel, 0).iter().map(|gate| gate.sums(cx, &x)).collect())
    }

    /// A kernel's blocks of columns. `row` is that of the bias which goes with it.
    fn gates(&self, cx: &Cx, kernel: &Stage, row: usize) -> Vec<Gate> {
        let RecurrentSettings { cell, units, .. } = self.settings;
        let bias = self.bias.as_ref().and_then(|bias| match bias.shape().len() {
            2 => Some(cx.read(bias).at(0, row)),
            _ => (row == 0).then(|| cx.read(bias)),
        });
        let (weights, mut stage) = (kernel.weights(cx), kernel.clone());
        stage.shape.outputs = units;
        let gate = |gate: usize| {
            let block = |x: &Tensor| match x.extent(-1) == cell.gates() * units && cell.gates() > 1
            {
                true => x.slice(-1, gate * units..(gate + 1) * units),
                // A scale for the whole kernel.
                false => x.clone(),
            };
            Gate {
                stage: stage.clone(),
                weights: weights.moved(block),
                bias: bias.as_ref().map(block),
            }
        };
        (0..cell.gates()).map(gate).collect()
    }
}

/// One gate's part of a kernel.
struct Gate {
    stage: Stage,
    weights: Quantized,
    bias: Option<Tensor>,
}

impl Gate {
    fn sums(&self, cx: &Cx, x: &Quantized) -> Tensor {
        let sums = wide(&self.stage.multiply(cx, x.clone(), self.weights.clone()).codes);
        self.bias.iter().fold(sums, |sums, bias| sums + bias)
    }
}

/// What a step multiplies its state with.
pub(super) struct RecurrentProduct<'a> {
    cx: &'a Cx,
    quantizer: Option<&'a Attached>,
    dropout: Option<Tensor>,
    gates: Vec<Gate>,
}

impl<'a> RecurrentProduct<'a> {
    pub fn new(parts: &'a Parts, cx: &'a Cx, input_sums: &[Tensor]) -> Self {
        let (settings, quantizer) = (&parts.settings, parts.state_quantizer.as_ref());
        if let Some(quantizer) = quantizer.filter(|it| it.has_variables() && cx.is_training()) {
            // No step can write a variable. So the quantizer sees what each would give if it came first.
            let zeros = vec![input_sums[0].full_like(0.0); settings.cell.state_names().len()];
            let first =
                settings.cell.step(cx, settings.activations(), &zeros, &FirstSums(input_sums));
            let _ = quantizer.quantize(
                cx,
                &first[0].detach().reshape([first[0].elements() / settings.units, settings.units]),
            );
        }
        let shape = [input_sums[0].extent(0), settings.units];
        let dropout = dropout_mask(cx, settings.recurrent_dropout, &shape);
        Self { cx, quantizer, dropout, gates: parts.gates(cx, &parts.recurrent_kernel, 1) }
    }
}

pub(super) struct StepSums<'a> {
    pub inputs: &'a [Tensor],
    pub recurrent: &'a RecurrentProduct<'a>,
}

impl Sums for StepSums<'_> {
    type Operand = Quantized;

    fn of_input(&self, gate: usize) -> &Tensor {
        &self.inputs[gate]
    }

    fn operand(&self, state: &Tensor) -> Quantized {
        let RecurrentProduct { cx, quantizer, dropout, .. } = self.recurrent;
        let state = dropout.iter().fold(state.clone(), |state, kept| state * kept);
        quantizer.map_or_else(|| Quantized::unquantized(&state), |it| it.peek(cx, &state))
    }

    fn of_state(&self, gate: usize, state: &Quantized) -> Tensor {
        self.recurrent.gates[gate].sums(self.recurrent.cx, state)
    }
}

/// The input's sums alone.
struct FirstSums<'a>(&'a [Tensor]);

impl Sums for FirstSums<'_> {
    type Operand = ();

    fn of_input(&self, gate: usize) -> &Tensor {
        &self.0[gate]
    }

    fn operand(&self, _: &Tensor) {}

    fn of_state(&self, _: usize, (): &()) -> Tensor {
        0.0.into()
    }
}

/// The factor for each element, if there is dropout. As in Keras, all steps share it.
fn dropout_mask(cx: &Cx, rate: f32, shape: &[usize]) -> Option<Tensor> {
    let kept = || cx.random_uniform(shape).greater_equal(rate).cast(DType::F32) / (1.0 - rate);
    (cx.is_training() && rate > 0.0).then(kept)
}
