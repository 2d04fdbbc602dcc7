//! The one record of how a tensor is quantized.

use std::sync::Arc;

use crate::Tensor;

/// Quantization parameters: each element stands for `(code - zero_point) * scale`.
///
/// A scale that is learned, or found from the data, is a tensor beside this record, and multiplies
/// the same values.
///
/// A tensor that is [marked](Self::mark) with one keeps it through casts and through ops that only
/// select among its elements. A captured graph has those of each product's factors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantization {
    /// The bit width of a code.
    pub bits: u32,
    /// What a code can be.
    pub codes: Codes,
    /// The code that stands for 0.
    pub zero_point: f64,
    /// What a step from one whole number to the next stands for.
    pub scale: f64,
    /// Whether the tensor holds the values, as floats, in place of their codes.
    pub dequantized: bool,
}

/// What the codes of a [`Quantization`] can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codes {
    /// -1 and +1.
    Signs,
    /// Whole numbers.
    Integers,
    /// Anything: the bit width is only declared.
    Floats,
}

impl Quantization {
    /// Of a tensor that is not quantized, in any precision.
    pub const NONE: Self = Self::new(32, Codes::Floats);

    /// Of codes that are their own values.
    pub const fn new(bits: u32, codes: Codes) -> Self {
        Self { bits, codes, zero_point: 0.0, scale: 1.0, dequantized: false }
    }

    /// Of the values that these codes stand for.
    pub fn dequantized(self) -> Self {
        Self { dequantized: true, ..self }
    }

    /// Of values of which only the bit width is known.
    pub fn width_alone(self) -> Self {
        Self::new(self.bits, Codes::Floats).dequantized()
    }

    /// The record that a tensor carries.
    pub fn of(tensor: &Tensor) -> Option<Self> {
        tensor.quantization.as_deref().copied()
    }

    /// The tensor, carrying this record.
    pub fn mark(self, mut tensor: Tensor) -> Tensor {
        tensor.quantization = Some(Arc::new(self));
        tensor
    }

    /// The tensor, carrying none.
    pub fn unmark(mut tensor: Tensor) -> Tensor {
        tensor.quantization = None;
        tensor
    }

    /// What holds for a tensor that has elements of all of these. Of records that differ, only a
    /// bit width that they share is left.
    pub fn common(all: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        let mut all = all.into_iter();
        let first = all.next()??;
        all.try_fold(first, |common, other| match other? {
            other if other == common => Some(common),
            other => (other.bits == common.bits).then(|| common.width_alone()),
        })
    }

    /// Those of a product's two factors, if both carry one.
    pub(crate) fn of_factors(op: &bitgrad_ir::Op, operands: &[&Tensor]) -> Option<[Self; 2]> {
        let [left, right] = operands.first_chunk().filter(|_| op.is_product())?;
        Some([Self::of(left)?, Self::of(right)?])
    }
}
