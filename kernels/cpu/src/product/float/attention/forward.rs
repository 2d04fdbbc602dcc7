//! The forward pass. A task takes one tile of rows along all the keys that they see.

use bitgrad_ir::Attention;
use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};

use super::tile::{self, KEYS, ROWS, Rows, Scores, TILE_COLUMNS, TILE_ROWS, Tiling};
use crate::Fault;
use crate::product::float::macrokernel::{Left, SharedSums};
use crate::product::vectorized;
use crate::routine::Routine;
use crate::scratch::Carver;
use crate::simd::name_on;

pub(super) struct Forward {
    tiling: Tiling,
    /// The tiles of rows for each head of keys.
    tiles: usize,
}

struct Scratch<'a> {
    terms: &'a [usize],
    panels: &'a mut [f32],
    scores: &'a mut [Scores],
}

/// The operands, of which the caches and the mask may be empty, and the results.
struct Buffers<'a> {
    queries: &'a [f32],
    keys: [&'a [f32]; 2],
    values: [&'a [f32]; 2],
    past: usize,
    mask: &'a [u32],
    result: SharedSums<'a>,
    statistics: SharedSums<'a>,
}

impl Forward {
    pub fn new(tiling: Tiling) -> Self {
        let tiles = tiling.rows_per_group().div_ceil(ROWS);
        Self { tiling: tiling.for_tasks(tiling.dims.batch * tiling.dims.groups * tiles), tiles }
    }

    fn carve<'a>(&self, carver: &mut Carver<'a>) -> Scratch<'a> {
        let (tiling, Attention { key_width, value_width, .. }) = (&self.tiling, self.tiling.dims);
        Scratch {
            terms: tiling.take_terms(carver),
            panels: tiling.take_panels(carver, key_width.max(value_width)),
            scores: carver.take(tiling.rows_per_group().min(ROWS)),
        }
    }

    /// # Safety
    /// No other thread has these rows.
    #[inline(always)]
    unsafe fn attend(&self, buffers: &Buffers, rows: &Rows, scratch: Scratch) {
        let (tiling, Attention { key_width, value_width, .. }) = (&self.tiling, self.tiling.dims);
        let (head, count, past) = ([rows.sequence, rows.group], rows.range.len(), buffers.past);
        let keys = tiling.sequence(head, buffers.keys, past, key_width);
        let values = tiling.sequence(head, buffers.values, past, value_width);
        let starts = [key_width, value_width, 2].map(|width| tiling.starts(rows, width));
        let [queries, results, statistics] = starts.each_ref().map(|starts| &starts[..count]);
        // SAFETY: the caller's promise. One such slice lives at a time.
        let result =
            |row: usize| unsafe { buffers.result.part(results[row]..results[row] + value_width) };
        (0..count).for_each(|row| result(row).fill(0.0));

        let scores = &mut scratch.scores[..count];
        let (mut peaks, mut totals) = ([f32::NEG_INFINITY; ROWS], [0.0; ROWS]);
        let last_query = (rows.range.end - 1) / tiling.dims.heads_per_group();
        let end = tiling.dims.seen_by(last_query, past).end;
        for first in (0..end).step_by(KEYS) {
            let range = first..end.min(first + KEYS);
            keys.fetch(range.clone());
            values.fetch(range.clone());
            let columns = tiling.as_columns(keys, range.clone(), scratch.panels);
            let left = (buffers.queries, queries, &scratch.terms[..key_width]);
            tiling.multiply(left, columns, range.len(), scores);
            tiling.hide(rows, [first, past], buffers.mask, scores);

            // What the sums so far shrink by, now that a score may have passed the peak.
            let mut decays = [0.0; KEYS];
            for ((scores, peak), decay) in scores.iter_mut().zip(&mut peaks).zip(&mut decays) {
                let greater = |a: f32, b: f32| if a > b { a } else { b };
                let before = core::mem::replace(peak, greater(tile::fold(scores, greater), *peak));
                *decay = before - offset(*peak);
                tile::exponentiate(scores, offset(*peak));
            }
            tile::exponentiate(&mut decays, 0.0);
            for (row, (scores, &decay)) in scores.iter().zip(&decays).enumerate() {
                totals[row] = totals[row] * decay + tile::fold(scores, |a, b| a + b);
                if first > 0 && decay != 1.0 {
                    for sum in result(row) {
                        *sum *= decay;
                    }
                }
            }

            let steps = &TILE_COLUMNS[..range.len()];
            let weights = Left { values: scores.as_flattened(), rows: &TILE_ROWS[..count], steps };
            let values = tiling.as_rows(values, range, count, scratch.panels);
            // SAFETY: the offsets ascend, and the caller's promise.
            unsafe { tiling.accumulate(weights, values, (buffers.result, results, value_width)) };
        }

        for (row, &start) in statistics.iter().enumerate() {
            let divisor = if totals[row] == 0.0 { 1.0 } else { totals[row] };
            for sum in result(row) {
                *sum /= divisor;
            }
            // SAFETY: the caller's promise.
            let statistics = unsafe { buffers.statistics.part(start..start + 2) };
            statistics.copy_from_slice(&[offset(peaks[row]), totals[row]]);
        }
    }
}

/// What is taken from a row's scores. Before it has seen a key, its peak would make them NaN.
#[inline(always)]
fn offset(peak: f32) -> f32 {
    if peak == f32::NEG_INFINITY { 0.0 } else { peak }
}

impl Routine for Forward {
    fn name(&self) -> &'static str {
        name_on!(self.tiling.cpu, "attention")
    }

    fn scratch_bytes(&self) -> usize {
        self.tiling.cpu.scratch_for_threads(Carver::measure(|carver| self.carve(carver)))
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let (Tiling { cpu, dims, .. }, tiles) = (self.tiling, self.tiles);
        let [result, statistics] = results else { return Err(Fault::BadBuffer) };
        let mut buffers = Buffers {
            queries: cast_slice(operands[0]),
            keys: [&[], cast_slice(operands[1])],
            values: [&[], cast_slice(operands[2])],
            past: 0,
            mask: dims.mask_steps.map_or(&[], |_| cast_slice(operands[3])),
            result: SharedSums::new(cast_slice_mut(result)),
            statistics: SharedSums::new(cast_slice_mut(statistics)),
        };
        if let Some(capacity) = dims.capacity {
            (buffers.keys[0], buffers.values[0]) =
                (cast_slice(operands[3]), cast_slice(operands[4]));
            buffers.past = Fault::check_length(pod_read_unaligned(operands[5]), capacity)?;
        }
        let team = cpu.for_elements(self.tiling.work(buffers.past));
        team.for_each(dims.batch * dims.groups * tiles, scratch, &|task, scratch| {
            let (head, first) = (task / tiles, task % tiles * ROWS);
            let range = first..self.tiling.rows_per_group().min(first + ROWS);
            let rows = Rows { sequence: head / dims.groups, group: head % dims.groups, range };
            let scratch = self.carve(&mut Carver::new(scratch));
            vectorized(
                cpu,
                #[inline(always)]
                // SAFETY: each task has rows of its own.
                || unsafe { self.attend(&buffers, &rows, scratch) },
            );
        });
        Ok(())
    }
}
