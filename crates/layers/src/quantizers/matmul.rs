//! The product of two quantized tensors, neither of which is a layer's kernel.

use bitgrad_autograd::internal::{Codes, Extents, matmul_in, matmul_transposed_in};
use bitgrad_autograd::{DType, Error, ErrorKind, Keep, Tensor, internal};

use super::Quantized;
use crate::accumulator::{Accumulator, Factor};
use crate::floats::wide;

impl Quantized {
    /// [`Tensor::matmul`] of the values of two tensors with at least two axes, in at least `f32`.
    ///
    /// The codes are multiplied, and offsets and scales applied to the exact sums. A side whose
    /// scale differs between the terms of a sum takes part as floats.
    ///
    /// ```
    /// # use {bitgrad_autograd::*, bitgrad_layers::quantizers::*};
    /// fn attention_scores(cx: &Cx, queries: &Tensor, keys: &Tensor) -> Tensor {
    ///     let [queries, keys] = [queries, keys].map(|x| SteSign::default().quantize(cx, x, &[]));
    ///     queries.matmul(&keys.transpose(-2, -1))
    /// }
    /// ```
    #[must_use]
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Tensor {
        if self.codes.rank() < 2 || other.codes.rank() < 2 {
            let (a, b) = (self.codes.dims(), other.codes.dims());
            let message =
                format!("matmul: quantized factors need two axes, but are {a:?} and {b:?}");
            return internal::fail(
                &[&self.codes, &other.codes],
                Error::new(ErrorKind::Shape, message),
            );
        }
        self.product(other, false)
    }

    /// With `is_transposed`, `other` is the transpose of the factor, and both are matrices.
    #[track_caller]
    fn product(&self, other: &Self, is_transposed: bool) -> Tensor {
        let (a, b) = (self.as_factor(1), other.as_factor(if is_transposed { 1 } else { 2 }));
        let as_columns =
            |x: Tensor| if is_transposed && x.rank() > 0 { x.reshape([x.elements()]) } else { x };
        let is_wide =
            [&a, &b].iter().any(|side| [side.float, side.codes.dtype()].contains(&DType::F64));
        let float = if is_wide { DType::F64 } else { DType::F32 };
        let factors = [&a, &b].map(|side| Factor::new(&side.codes, side.offset()));
        let depth = a.codes.extent(-1);
        let accumulator = Accumulator::new(factors, depth, float);
        let totals = |side: &Self, axis: i32| accumulator.widened(&side.codes).sum(Keep(axis));
        // The sums of `a + offset` times something, from those of `a` and that thing's totals.
        let with_offset = |sums: Tensor, totals: &dyn Fn() -> Tensor| {
            let terms = (a.offset() != 0.0).then(|| (totals(), a.offset()));
            accumulator.corrected(0, sums, terms.into_iter().collect())
        };

        let [left, right] = [&a, &b].map(|side| side.quantization.mark(side.codes.clone()));
        let sums = match is_transposed {
            true => matmul_transposed_in(&left, &right, accumulator.dtype),
            false => matmul_in(&left, &right, accumulator.dtype),
        };
        let sums =
            with_offset(sums, &|| as_columns(totals(&b, if is_transposed { -1 } else { -2 })));
        let rows = (b.offset() != 0.0).then(|| {
            let rows = totals(&a, -1);
            (with_offset(rows.clone(), &|| rows.full_like(depth as f64)), b.offset())
        });
        let sums = accumulator.finish(accumulator.corrected(1, sums, rows.into_iter().collect()));
        let scaled =
            Self::unquantized(&sums).scaled(a.quantization.scale * b.quantization.scale).values();
        let scales = [a.tensor_scale, b.tensor_scale.map(as_columns)];
        scales.iter().flatten().fold(scaled, |sums, scale| sums * scale)
    }

    /// Itself, or its values if its scale varies along the axis that is this far from the end.
    fn as_factor(&self, summed: usize) -> Self {
        let size =
            |scale: &Tensor| scale.rank().checked_sub(summed).map_or(1, |axis| scale.extent(axis));
        match &self.tensor_scale {
            Some(scale) if size(scale) != 1 => Self::floats(self.bits(), &wide(&self.values())),
            _ if self.quantization.codes == Codes::Floats => {
                Self { codes: wide(&self.codes), ..self.clone() }
            }
            _ => self.clone(),
        }
    }
}

/// [`Quantized::matmul`] of the matrix `x` and the transpose of `table`, which is read as it lies.
#[track_caller]
pub fn quantized_matmul_transposed(x: &Quantized, table: &Quantized) -> Tensor {
    x.product(table, true)
}
