//! The backward pass, which computes each tile's weights again. A task takes one head of keys with
//! all its queries, so that no two tasks add to one gradient.

use bitgrad_ir::Attention;
use bytemuck::{cast_slice, cast_slice_mut};

use super::tile::{self, KEYS, ROWS, Rows, Scores, TILE_COLUMNS, TILE_ROWS, Tiling};
use crate::Fault;
use crate::product::float::macrokernel::{Left, SharedSums};
use crate::product::vectorized;
use crate::routine::Routine;
use crate::scratch::Carver;
use crate::simd::name_on;

pub(super) struct Backward(Tiling);

struct Scratch<'a> {
    terms: &'a [usize],
    /// For the keys as columns, the values as columns, the keys as rows, and a tile's rows.
    panels: [&'a mut [f32]; 4],
    weights: &'a mut [Scores],
    d_scores: &'a mut [Scores],
}

struct Buffers<'a> {
    /// The queries, keys, values, the result's gradient, the statistics, and `sum(dy * y)`.
    operands: [&'a [f32]; 6],
    mask: &'a [u32],
    /// Those of the queries, keys and values.
    gradients: [SharedSums<'a>; 3],
}

impl Backward {
    pub fn new(tiling: Tiling) -> Self {
        Self(tiling.for_tasks(tiling.dims.batch * tiling.dims.groups))
    }

    fn carve<'a>(&self, carver: &mut Carver<'a>) -> Scratch<'a> {
        let Attention { key_width, value_width, .. } = self.0.dims;
        let widths = [key_width, value_width, key_width, key_width.max(value_width)];
        Scratch {
            terms: self.0.take_terms(carver),
            panels: widths.map(|width| self.0.take_panels(carver, width)),
            weights: carver.take(ROWS),
            d_scores: carver.take(ROWS),
        }
    }

    /// # Safety
    /// No other thread has this sequence and head of keys.
    #[inline(always)]
    unsafe fn pull_back(&self, buffers: &Buffers, head: [usize; 2], scratch: Scratch) {
        let (tiling, dims, [sequence, group]) = (&self.0, self.0.dims, head);
        let Attention { key_width, value_width, .. } = dims;
        let ([q, k, v, dy, statistics, expected], [dq, dk, dv]) =
            (buffers.operands, buffers.gradients);
        let keys = tiling.sequence(head, [&[], k], 0, key_width);
        let values = tiling.sequence(head, [&[], v], 0, value_width);
        let Scratch { terms, panels, weights, d_scores } = scratch;
        let [key_columns, value_columns, key_rows, own_rows] = panels;

        let end = dims.seen_by(dims.queries - 1, 0).end;
        for first in (0..end).step_by(KEYS) {
            let range = first..end.min(first + KEYS);
            let columns = &TILE_COLUMNS[..range.len()];
            let key_columns = tiling.as_columns(keys, range.clone(), key_columns);
            let value_columns = tiling.as_columns(values, range.clone(), value_columns);
            let key_rows = tiling.as_rows(keys, range.clone(), ROWS, key_rows);
            let [key_starts, value_starts] = [key_width, value_width].map(|width| {
                TILE_COLUMNS
                    .map(|key| ((sequence * dims.keys + first + key) * dims.groups + group) * width)
            });

            let first_row = if dims.causal { first * dims.heads_per_group() } else { 0 };
            for start in (first_row..tiling.rows_per_group()).step_by(ROWS) {
                let rows = Rows {
                    sequence,
                    group,
                    range: start..tiling.rows_per_group().min(start + ROWS),
                };
                let count = rows.range.len();
                let starts = [key_width, value_width, 1].map(|width| tiling.starts(&rows, width));
                let [queries, results, indices] = starts.each_ref().map(|starts| &starts[..count]);
                let (weights, d_scores) = (&mut weights[..count], &mut d_scores[..count]);
                tiling.multiply(
                    (q, queries, &terms[..key_width]),
                    key_columns,
                    range.len(),
                    weights,
                );
                let left = (dy, results, &terms[..value_width]);
                tiling.multiply(left, value_columns, range.len(), d_scores);
                tiling.hide(&rows, [first, 0], buffers.mask, weights);
                for ((weights, d_scores), &row) in
                    weights.iter_mut().zip(&mut *d_scores).zip(indices)
                {
                    let (total, expected) = (statistics[2 * row + 1], expected[row]);
                    let share = if total == 0.0 { 0.0 } else { 1.0 / total };
                    tile::exponentiate(weights, statistics[2 * row]);
                    for (weight, d_score) in weights.iter_mut().zip(d_scores) {
                        *weight *= share;
                        *d_score = (*d_score - expected) * *weight;
                    }
                }

                let (weights, d_scores) = (weights.as_flattened(), d_scores.as_flattened());
                let transposed =
                    |values| Left { values, rows: columns, steps: &TILE_ROWS[..count] };
                // SAFETY: the offsets ascend, and the caller's promise.
                unsafe {
                    let left = Left { values: d_scores, rows: &TILE_ROWS[..count], steps: columns };
                    tiling.accumulate(left, key_rows, (dq, queries, key_width));
                    let right =
                        tiling.gathered(queries.iter().map(|&at| &q[at..]), key_width, own_rows);
                    tiling.accumulate(
                        transposed(d_scores),
                        right,
                        (dk, &key_starts[..range.len()], key_width),
                    );
                    let right =
                        tiling.gathered(results.iter().map(|&at| &dy[at..]), value_width, own_rows);
                    tiling.accumulate(
                        transposed(weights),
                        right,
                        (dv, &value_starts[..range.len()], value_width),
                    );
                }
            }
        }
    }
}

impl Routine for Backward {
    fn name(&self) -> &'static str {
        name_on!(self.0.cpu, "attention gradient")
    }

    fn scratch_bytes(&self) -> usize {
        self.0.cpu.scratch_for_threads(Carver::measure(|carver| self.carve(carver)))
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let Tiling { cpu, dims, .. } = self.0;
        results.iter_mut().for_each(|gradient| gradient.fill(0));
        let [dq, dk, dv] = results else { return Err(Fault::BadBuffer) };
        let buffers = Buffers {
            operands: core::array::from_fn(|operand| cast_slice(operands[operand])),
            mask: operands.get(6).map_or(&[], |mask| cast_slice(mask)),
            gradients: [dq, dk, dv].map(|gradient| SharedSums::new(cast_slice_mut(gradient))),
        };
        let team = cpu.for_elements(self.0.work(0));
        team.for_each(dims.batch * dims.groups, scratch, &|task, scratch| {
            let head = [task / dims.groups, task % dims.groups];
            let scratch = self.carve(&mut Carver::new(scratch));
            vectorized(
                cpu,
                #[inline(always)]
                // SAFETY: each task has a head of its own.
                || unsafe { self.pull_back(&buffers, head, scratch) },
            );
        });
        Ok(())
    }
}
