//! The forms in which an op can take an operand.

use bitgrad_autograd::{DType, Result, Tensor};
use bitgrad_ir::{MAX_RANK, resolve_axis};

use super::draft::Slot;
use super::folding::fold;
use super::operator::Site;
use crate::graph::{Binary, Index, Length, Math, Movement, Value};
use crate::limits::{damaged, unsupported};
use crate::tflite::constants::dequantized;
use crate::tflite::file::{Affine, Id};

const FIXED_SHAPES: &str = "convert the model with a fixed input shape";

impl Site<'_, '_> {
    pub fn is_data(&self, id: Id) -> bool {
        matches!(self.draft.slots[id], Some(Slot::Data(_) | Slot::Bits(_)))
    }

    pub fn is_constant(&mut self, id: Id) -> Result<bool> {
        Ok(matches!(self.draft.slot(id)?, Slot::Constant(_)))
    }

    /// As the graph holds it: steps, if it is quantized.
    pub fn held(&mut self, id: Id) -> Result<Value> {
        self.draft.held(id)
    }

    /// What it stands for.
    pub fn real(&mut self, id: Id) -> Result<Value> {
        if self.is_constant(id)? {
            let constant = self.real_constant(id)?;
            return Ok(self.literal(constant));
        }
        let (value, affine) = (self.held(id)?, self.info(id).affine());
        Ok(affine.map_or(value, |affine| self.with_number(value, Binary::Multiply, affine.scale)))
    }

    /// Floats that have its signs, whether it is packed or not.
    pub fn signs(&mut self, id: Id) -> Result<Value> {
        match self.draft.slot(id)? {
            Slot::Bits(value) => Ok(value),
            Slot::Size(value) if self.info(id).element.dtype() == DType::I32 => Ok(value),
            _ if self.info(id).element.dtype() == DType::I32 => {
                Err(unsupported("its packed bits do not come from one of the engine's ops"))
            }
            _ if self.info(id).element.dtype() == DType::Bool => {
                let operands = [self.held(id)?, self.literal(1f32), self.literal(-1f32)];
                Ok(self.call(Math::Select, &operands))
            }
            _ => self.held(id),
        }
    }

    /// Its quantization, if it has one scale.
    pub fn affine(&self, id: Id) -> Option<Affine> {
        self.info(id).affine().filter(|_| self.info(id).scales.len() <= 1)
    }

    /// As [`held`](Self::held), for an operand that must be a constant.
    pub fn constant(&mut self, id: Id) -> Result<Tensor> {
        if let Slot::Size(value) = self.draft.slot(id)?
            && let Some(tensor) = fold(&self.draft.graph, value, &self.draft.budget)?
        {
            self.draft.slots[id] = Some(Slot::Constant(tensor));
        }
        match self.draft.slot(id)? {
            Slot::Constant(tensor) => self.spend(tensor.size()).map(|()| tensor),
            Slot::Size(_) => {
                Err(unsupported(format!("a setting follows from sizes; {FIXED_SHAPES}")))
            }
            _ => Err(unsupported("its weights or settings are computed, and must be constants")),
        }
    }

    pub fn real_constant(&mut self, id: Id) -> Result<Tensor> {
        dequantized(self.info(id), &self.constant(id)?)
    }

    /// A constant list, of two numbers for each axis at most.
    pub fn integers(&mut self, id: Id) -> Result<Vec<i32>> {
        let list = self.constant(id)?;
        if list.size() > 2 * MAX_RANK || list.dtype() != DType::I32 {
            return Err(damaged("a setting is not a short list of integers"));
        }
        Ok(list.to_vec())
    }

    /// A constant that names one of so many axes.
    pub fn axis(&mut self, id: Id, rank: usize) -> Result<usize> {
        match self.integers(id)?[..] {
            [axis] => resolve_axis(axis, rank).map_err(damaged),
            _ => Err(damaged("it has not one axis")),
        }
    }

    /// A list of sizes. Those that are computed are added to `operands`.
    pub fn lengths(&mut self, id: Id, operands: &mut Vec<Value>) -> Result<Vec<Length>> {
        let (list, count) = match (self.draft.slot(id)?, &self.info(id).shape[..]) {
            (Slot::Constant(_), _) => {
                return Ok(self
                    .integers(id)?
                    .into_iter()
                    .map(|n| Length::Fixed(n.into()))
                    .collect());
            }
            (Slot::Size(list), &[Some(count @ ..=MAX_RANK)]) => (list, count),
            _ => return Err(unsupported("its shape depends on the inputs' values")),
        };
        let length = |at: usize| {
            operands.push(self.call(Movement::Index(vec![Index::At(at as i64)]), &[list]));
            Length::Operand(operands.len() - 1)
        };
        Ok((0..count).map(length).collect())
    }

    /// As [`held`](Self::held), with the shape of one sample, for an op that must know it. TFLite
    /// itself ignores the shapes that a file lists, so the graph checks them.
    pub fn sized(&mut self, id: Id) -> Result<(Value, Vec<usize>)> {
        let sample = self.sample_shape(id);
        let sample =
            sample.ok_or_else(|| unsupported(format!("its sizes are open; {FIXED_SHAPES}")))?;
        let (value, sizes) = (self.held(id)?, sample.iter().copied().map(Some).collect());
        Ok((self.call(Movement::ReshapeSamples(sizes), &[value]), sample))
    }

    /// All sizes but the first, unless one is open.
    pub fn sample_shape(&self, id: Id) -> Option<Vec<usize>> {
        self.info(id).shape.get(1..)?.iter().copied().collect()
    }
}
