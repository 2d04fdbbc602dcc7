//! A few rows of `f32` times the transpose of a matrix in half precision, as in the head of a language
//! model that writes one token. The time goes into reading that matrix, so it is read once, and
//! widened in registers.

use alloc::boxed::Box;

use bitgrad_ir::{DType, Product, ProductKind};
use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::macrokernel::{MR_EDGE, SharedSums};
use crate::parallel::TASK_ELEMENTS;
use crate::prefetch::prefetch;
use crate::routine::Routine;
use crate::simd::{LANES, Lanes, Vectorized, name_on};
use crate::{Cpu, Fault};

/// How many vectors ahead the matrix is asked for: a page, where the hardware stops by itself.
const AHEAD: usize = 64;

pub(super) fn choose(cpu: Cpu, product: &Product) -> Option<Box<dyn Routine>> {
    let ([left, right], [rows, columns, depth]) = (product.dtypes(), product.gemm());
    let applies = product.kind == ProductKind::InputGrad
        && product.dims.is_pointwise()
        && product.dims.groups == 1
        && left == DType::F32
        && matches!(right, DType::F16 | DType::BF16)
        && rows <= MR_EDGE
        && depth.is_multiple_of(LANES)
        && cpu.has_vector_registers();
    let routine = HalfRows { cpu, is_f16: right == DType::F16, columns, vectors: depth / LANES };
    applies.then(|| Box::new(routine) as _)
}

struct HalfRows {
    cpu: Cpu,
    is_f16: bool,
    columns: usize,
    /// Those of one sum.
    vectors: usize,
}

impl Routine for HalfRows {
    fn name(&self) -> &'static str {
        name_on!(self.cpu, "float dot")
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        _: &mut [u8],
    ) -> Result<(), Fault> {
        let (left, right): (_, &[[u16; LANES]]) =
            (cast_slice(operands[0]), cast_slice(operands[1]));
        let (sums, each) =
            (SharedSums::new(cast_slice_mut(results[0])), TASK_ELEMENTS.div_ceil(self.vectors));
        let cpu = self.cpu.for_elements(right.len() * LANES);
        cpu.for_each(self.columns.div_ceil(each), &mut [], &|task, _| {
            let columns = task * each..self.columns.min((task + 1) * each);
            let right = &right[columns.start * self.vectors..columns.end * self.vectors];
            cpu.vectorized(Task { routine: self, left, right, first: columns.start, sums });
        });
        Ok(())
    }
}

struct Task<'a> {
    routine: &'a HalfRows,
    left: &'a [[u32; LANES]],
    /// The rows for the columns from `first` on, which no other task has.
    right: &'a [[u16; LANES]],
    first: usize,
    sums: SharedSums<'a>,
}

impl Vectorized for Task<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let HalfRows { is_f16, columns, vectors, .. } = *self.routine;
        let own = self.right.len() / vectors;
        for turn in 0..own {
            // The two halves take turns, since memory serves two streams faster than one.
            let index = turn / 2 + turn % 2 * own.div_ceil(2);
            let (column, right) = (self.first + index, &self.right[index * vectors..][..vectors]);
            for (row, left) in self.left.chunks_exact(vectors).enumerate() {
                let mut sum = V::splat(0);
                for (&left, right) in left.iter().zip(right) {
                    prefetch(core::ptr::from_ref(right).wrapping_add(AHEAD), 1);
                    let right = if is_f16 { V::from_f16(*right) } else { V::from_bf16(*right) };
                    sum = sum.add(V::from_array(left).mul(right));
                }
                let mut lanes: [f32; LANES] = cast(sum.to_array());
                for half in [16, 8, 4, 2, 1] {
                    for lane in 0..half {
                        lanes[lane] += lanes[lane + half];
                    }
                }
                let at = row * columns + column;
                // SAFETY: the column is this task's.
                let sum = unsafe { self.sums.part(at..at + 1) };
                sum[0] = lanes[0];
            }
        }
    }
}
