//! The forms in which an op can give its result.

use std::sync::Arc;

use bitgrad_autograd::{DType, Result, Tensor};
use bitgrad_layers::layers::Activation;

use super::draft::Slot;
use super::operator::Site;
use crate::graph::{Binary, FixedQuantizer, Math, Movement, Op, Rounding, Scale, Value};
use crate::limits::unsupported;
use crate::tflite::file::{Affine, Id};
use crate::tflite::integer::{Multiplier, Rescale};

/// What a result is clamped to. An activation that is fused into an op is no more than that.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Clamp(pub f32, pub f32);

impl Clamp {
    pub const NONE: Self = Self(f32::NEG_INFINITY, f32::INFINITY);
    pub const RELU: Self = Self(0.0, f32::INFINITY);

    /// The least and the greatest step of a quantized result.
    pub fn steps(self, Affine { scale, zero_point, limits }: Affine) -> [i32; 2] {
        let [low, high] = limits.map(|code| code - zero_point);
        [self.0, self.1].map(|limit| ((limit / scale).round() as i32).clamp(low, high))
    }
}

pub(crate) fn fused_activation(code: i64) -> Result<Clamp> {
    match code {
        0 => Ok(Clamp::NONE),
        1 => Ok(Clamp::RELU),
        2 => Ok(Clamp(-1.0, 1.0)),
        3 => Ok(Clamp(0.0, 6.0)),
        _ => Err(unsupported("only a ReLU or a clamp can be fused into it")),
    }
}

/// Turns steps into codes, and says that each stands for `scale`.
pub(crate) fn quantizer_of_steps(affine: Affine, scale: Scale) -> FixedQuantizer {
    let (zero_point, limits) = (affine.zero_point, affine.limits);
    let of_steps =
        FixedQuantizer::linear(Scale::Number(1.0), zero_point, limits, Rounding::TiesToEven);
    FixedQuantizer { scale, ..of_steps }
}

impl Site<'_, '_> {
    /// Gives an output as the graph holds it.
    fn set_at(&mut self, id: Id, value: Value) {
        self.draft.slots[id] =
            Some(if self.has_data { Slot::Data(value) } else { Slot::Size(value) });
    }

    pub fn set(&mut self, value: Value) -> Result<()> {
        self.set_at(self.output(), value);
        Ok(())
    }

    pub fn set_constant(&mut self, tensor: Tensor) -> Result<()> {
        let output = self.output();
        self.draft.slots[output] = Some(Slot::Constant(tensor));
        Ok(())
    }

    /// Gives sizes, which do not depend on their operand's values.
    pub fn set_sizes(&mut self, value: Value) -> Result<()> {
        self.has_data = false;
        self.set(value)
    }

    /// Gives packed bits, as floats that have their signs.
    pub fn set_bits(&mut self, value: Value) -> Result<()> {
        if !self.has_data {
            return self.set(value);
        }
        let output = self.output();
        self.draft.slots[output] = Some(Slot::Bits(value));
        Ok(())
    }

    /// Gives a result that is made of the elements of `source`. TFLite copies their codes.
    pub fn set_copied(&mut self, id: Id, source: Id, value: Value) {
        let zero_point = |id| self.info(id).affine().map_or(0, |affine| affine.zero_point);
        let shift = zero_point(source) - zero_point(id);
        let value = self.with_number(value, Binary::Add, shift as f32);
        self.set_at(id, value);
    }

    /// Gives the elements of the first operand, moved.
    pub fn moved(&mut self, op: Movement) -> Result<()> {
        let input = self.input(0)?;
        let x = self.held(input)?;
        let y = self.call(op, &[x]);
        self.set_copied(self.output(), input, y);
        Ok(())
    }

    /// Gives what the result stands for.
    pub fn set_real(&mut self, value: Value, clamp: Clamp) -> Result<()> {
        let value = self.as_result(value, clamp);
        self.set(value)
    }

    /// From what a value stands for to the form of the result.
    pub fn as_result(&mut self, value: Value, clamp: Clamp) -> Value {
        let output = self.info(self.output());
        match output.affine() {
            Some(affine) => {
                let levels = self.with_number(value, Binary::Divide, affine.scale);
                self.rounded(levels, Rounding::TiesAway, clamp.steps(affine))
            }
            // Some ops of the graph compute in floats.
            None if !output.element.dtype().is_float() => {
                let value = self.clamped(value, clamp);
                self.call(Math::Cast(output.element.dtype()), &[value])
            }
            None => self.clamped(value, clamp),
        }
    }

    /// The nearest whole number from the first limit to the second.
    pub fn rounded(&mut self, levels: Value, rounding: Rounding, steps: [i32; 2]) -> Value {
        if steps[1] - steps[0] < 2 {
            let whole = self.rounded(levels, rounding, [steps[0] - 1, steps[1] + 1]);
            return self.clamped(whole, Clamp(steps[0] as f32, steps[1] as f32));
        }
        let quantizer = FixedQuantizer::linear(Scale::Number(1.0), 0, steps, rounding);
        self.call(Op::Quantize(Arc::new(quantizer)), &[levels])
    }

    /// Applies a weighted mean to codes, and rounds its ties away from code 0.
    pub fn mean_of_codes(
        &mut self,
        steps: Value,
        [input, result]: [Affine; 2],
        clamp: Clamp,
        mean: impl FnOnce(&mut Self, Value) -> Value,
    ) -> Value {
        let codes = self.with_number(steps, Binary::Add, input.zero_point as f32);
        let means = mean(self, codes);
        // The mean is a float, which may have missed a tie in the last place.
        let means = self.with_number(means, Binary::Multiply, 1.0 + 4.0 * f32::EPSILON);
        let limits = clamp.steps(result).map(|steps| steps + result.zero_point);
        let codes = self.rounded(means, Rounding::TiesToEven, limits);
        self.with_number(codes, Binary::Add, -result.zero_point as f32)
    }

    /// Whole numbers times one multiplier, or one for each channel, within these steps.
    pub fn rescaled(&mut self, x: Value, multipliers: &[Multiplier], steps: [i32; 2]) -> Value {
        self.call(Op::Quantize(Arc::new(Rescale::new(multipliers, steps))), &[x])
    }

    pub fn clamped(&mut self, value: Value, clamp: Clamp) -> Value {
        let activation = match clamp {
            Clamp::NONE => return value,
            Clamp::RELU => Activation::Relu,
            Clamp(0.0, 6.0) => Activation::Relu6,
            Clamp(low, high) => Activation::Clamp(low, high),
        };
        self.call(Math::Activation(activation), &[value])
    }

    /// Puts stand-ins in the outputs, so that the ops behind can still be judged.
    pub fn give_up(&mut self) {
        for &id in &self.operator.outputs {
            self.draft.slots[id] = Some(match self.info(id).element.dtype() {
                DType::I32 if self.operator.name.starts_with("Lce") => Slot::Bits(0),
                DType::I32 => Slot::Size(0),
                _ => Slot::Data(0),
            });
        }
    }
}
