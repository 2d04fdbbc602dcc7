//! A map and the sums of some of its results' rows, in one pass.
//!
//! A few rows at a time go to the scratch, where the ordinary reduction finds them in the
//! first-level cache. So the sums have the bits of the two ops, and their terms never reach memory.

use alloc::boxed::Box;
use alloc::vec::Vec;

use bitgrad_ir::{ALIGNMENT, DType, Op, Program, Reduction, Shape, Type};
use bytemuck::{cast_slice, cast_slice_mut};

use super::engine::{Engine, Panel, STRIP, Traffic};
use super::layout::Layout;
use crate::parallel::{Disjoint, TASK_ELEMENTS};
use crate::reduce::RowSum;
use crate::routine::Routine;
use crate::simd::name_on;
use crate::{Cpu, Fault, Isa, Kernel};

/// About how many terms wait in the scratch.
const TERMS: usize = 8192;

impl Kernel {
    /// Whether [`Kernel::map_with_row_sums`] takes a map of this shape.
    pub fn sums_rows_of(cpu: Cpu, shape: &Shape) -> bool {
        cpu.isa() != Isa::Reference
            && shape.rows() > 0
            && (STRIP..=TASK_ELEMENTS).contains(&shape.columns())
    }

    /// A map, with each result that `is_summed` replaced by its sum along the last axis.
    ///
    /// # Panics
    /// Unless [`Kernel::sums_rows_of`] the shape, the program has neither `F64` nor a column sum,
    /// and the terms are `F32`.
    pub fn map_with_row_sums(
        cpu: Cpu,
        shape: Shape,
        program: &Program,
        operands: &[Type],
        is_summed: &[bool],
    ) -> Result<Self, Fault> {
        assert!(Self::sums_rows_of(cpu, &shape));
        assert!(!program.uses_f64(operands) && !program.has_sums());
        let mut results = Op::Map { shape, program: program.clone() }.infer(operands)?;
        let summed: Vec<usize> = (0..results.len()).filter(|&output| is_summed[output]).collect();
        let sum = Op::Reduce { kind: Reduction::Sum, start: shape.rank() - 1, end: shape.rank() };
        for &output in &summed {
            assert_eq!(results[output].dtype, DType::F32);
            results[output] = sum.infer(&[results[output]])?[0];
        }
        let (rows, columns, elements) = (shape.rows(), shape.columns(), shape.elements());
        let layouts = operands.iter().map(|ty| Layout::broadcast(ty, &shape, columns));
        let (dtypes, in_place) =
            (program.register_dtypes(operands)?, alloc::vec![None; operands.len()]);
        let engine = Engine::new(
            cpu,
            program,
            &dtypes,
            layouts,
            &in_place,
            [columns, elements],
            Traffic::Reads,
        );
        let routine = RowSums {
            cpu: cpu.for_elements(elements * operands.len()),
            engine,
            sum: RowSum::new(cpu, columns),
            band_rows: TERMS.div_ceil(columns * summed.len().max(1)),
            summed,
            rows,
            columns,
        };
        Ok(Self::of(Box::new(routine), operands, &results))
    }
}

struct RowSums {
    cpu: Cpu,
    engine: Engine,
    sum: RowSum,
    /// The outputs that are summed.
    summed: Vec<usize>,
    rows: usize,
    columns: usize,
    /// The rows of a task.
    band_rows: usize,
}

impl RowSums {
    /// The scratch for one output's terms.
    fn band_bytes(&self) -> usize {
        (self.band_rows * self.columns * size_of::<f32>()).next_multiple_of(ALIGNMENT)
    }
}

impl Routine for RowSums {
    fn name(&self) -> &'static str {
        name_on!(self.cpu, "map and row sums")
    }

    fn scratch_bytes(&self) -> usize {
        let own = self.summed.len() * self.band_bytes() + self.engine.scratch_bytes();
        self.cpu.scratch_for_threads(own)
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let Self { ref engine, ref summed, rows, columns, band_rows, .. } = *self;
        let mut sums = [Disjoint::<f32>::new(&mut []); bitgrad_ir::MAX_OPERANDS];
        for (sums, &output) in sums.iter_mut().zip(summed) {
            *sums = Disjoint::new(cast_slice_mut(core::mem::take(&mut results[output])));
        }
        let buffers = engine.buffers(operands, results);
        self.cpu.for_each(rows.div_ceil(band_rows), scratch, &|band, scratch| {
            let first_row = band * band_rows;
            let lines = band_rows.min(rows - first_row);
            let (terms, scratch) = scratch.split_at_mut(summed.len() * self.band_bytes());
            let (mut buffers, start) = (buffers.clone(), terms.as_mut_ptr());
            for (index, &output) in summed.iter().enumerate() {
                let terms = start.wrapping_add(index * self.band_bytes());
                engine.redirect(&mut buffers, output, first_row, terms.cast());
            }
            let panel = Panel { first_row, fold: 1, lines, columns: 0..columns };
            // SAFETY: the buffers fit the types, the terms fit the scratch, and tasks share no row.
            unsafe { engine.run(&buffers, None, &panel, scratch) };
            for (terms, sums) in terms.chunks_exact(self.band_bytes()).zip(&sums) {
                // SAFETY: tasks share no row.
                self.sum.run(cast_slice(terms), unsafe { sums.part(first_row..first_row + lines) });
            }
        });
        Ok(())
    }
}
