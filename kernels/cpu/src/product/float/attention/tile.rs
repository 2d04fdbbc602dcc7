//! What both passes do with a tile: find its rows, pack its keys, multiply, and mask.

use core::ops::Range;

use bitgrad_ir::{Attention, Unary, WORD_BITS};

use crate::Cpu;
use crate::prefetch::CACHE_LINE;
use crate::product::float::macrokernel::{LaneAxis, Left, MR, Macrokernel, Right, SharedSums};
use crate::product::float::microkernel::{MAX_LANES, Microkernels};
use crate::scalar::math;
use crate::scratch::Carver;

/// The most rows of a tile. A row is one head of one query.
pub(super) const ROWS: usize = 8 * MR;
/// The keys of a tile: a multiple of every panel's width.
pub(super) const KEYS: usize = 64;

/// One row of a tile.
pub(super) type Scores = [f32; KEYS];

/// `0, step, 2 * step` and so on.
const fn offsets<const N: usize>(step: usize) -> [usize; N] {
    let (mut offsets, mut at) = ([0; N], 0);
    while at < N {
        offsets[at] = at * step;
        at += 1;
    }
    offsets
}

/// Where a tile's rows start, and where its columns lie within one.
pub(super) static TILE_ROWS: [usize; ROWS] = offsets(KEYS);
pub(super) static TILE_COLUMNS: [usize; KEYS] = offsets(1);

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub cpu: Cpu,
    pub dims: Attention,
    kernels: Microkernels,
}

/// Up to [`ROWS`] of the rows that share one head of keys. They are counted query by query.
pub(super) struct Rows {
    pub sequence: usize,
    pub group: usize,
    pub range: Range<usize>,
}

/// The keys or the values of one head: those of the cache, and then this run's.
#[derive(Clone, Copy)]
pub(super) struct Sequence<'a> {
    parts: [&'a [f32]; 2],
    past: usize,
    step: usize,
    width: usize,
}

impl Tiling {
    pub fn new(cpu: Cpu, dims: Attention) -> Self {
        Self { cpu, dims, kernels: Microkernels::new(cpu) }
    }

    /// The rows that share one head of keys.
    pub fn rows_per_group(&self) -> usize {
        self.dims.queries * self.dims.heads_per_group()
    }

    /// With no more threads than these tasks are worth.
    pub fn for_tasks(self, tasks: usize) -> Self {
        Self { cpu: self.cpu.for_tasks(tasks), ..self }
    }

    /// A rough count of the vectors that a run multiplies, behind `past` keys.
    pub fn work(&self, past: usize) -> usize {
        let Attention { batch, queries, heads, keys, key_width, .. } = self.dims;
        (batch * queries * heads * key_width).saturating_mul(past + keys) / MAX_LANES
    }

    /// Each row's query and head.
    pub fn queries(&self, rows: &Rows) -> impl Iterator<Item = (usize, usize)> + use<> {
        let heads = self.dims.heads_per_group();
        let (first, mut next) =
            (rows.group * heads, (rows.range.start / heads, rows.range.start % heads));
        rows.range.clone().map(move |_| {
            let (query, head) = next;
            next = if head + 1 == heads { (query + 1, 0) } else { (query, head + 1) };
            (query, first + head)
        })
    }

    /// Where the rows start in an array that has `width` elements for each query and head.
    pub fn starts(&self, rows: &Rows, width: usize) -> [usize; ROWS] {
        let (Attention { queries, heads, .. }, mut starts) = (self.dims, [0; ROWS]);
        for (start, (query, head)) in starts.iter_mut().zip(self.queries(rows)) {
            *start = ((rows.sequence * queries + query) * heads + head) * width;
        }
        starts
    }

    /// One head of keys or values that are `width` long, behind `past` of those in `cache`.
    pub fn sequence<'a>(
        &self,
        [sequence, group]: [usize; 2],
        [cache, new]: [&'a [f32]; 2],
        past: usize,
        width: usize,
    ) -> Sequence<'a> {
        let Attention { groups, keys, capacity, .. } = self.dims;
        let start = |length: usize| (sequence * length * groups + group) * width;
        let cache = capacity.map_or(cache, |capacity| &cache[start(capacity)..]);
        Sequence { parts: [cache, &new[start(keys)..]], past, step: groups * width, width }
    }

    /// `0, 1, 2` and so on, along a key or a value.
    pub fn take_terms<'a>(&self, carver: &mut Carver<'a>) -> &'a [usize] {
        let terms = carver.take(self.dims.key_width.max(self.dims.value_width));
        terms.iter_mut().enumerate().for_each(|(at, term)| *term = at);
        terms
    }

    /// Room for a tile's keys, values or rows of this width, in either orientation.
    pub fn take_panels<'a>(&self, carver: &mut Carver<'a>, width: usize) -> &'a mut [f32] {
        carver.take((width.next_multiple_of(MAX_LANES) + 1).saturating_mul(KEYS))
    }

    /// A right factor with a column for each of these keys.
    pub fn as_columns<'a>(
        &self,
        from: Sequence,
        keys: Range<usize>,
        panels: &'a mut [f32],
    ) -> Right<'a> {
        let panel = self.kernels.nr();
        let (panel_step, mut done) = (from.width * panel, 0);
        while done < keys.len() {
            let (values, count) = from.run(keys.start + done..keys.end);
            let count = count.min(panel - done % panel);
            let to = &mut panels[done / panel * panel_step + done % panel..];
            self.kernels.transpose(values, from.step, [count, from.width], to);
            done += count;
        }
        Right { values: panels, row_step: panel, panel_step }
    }

    /// A right factor with a row for each of these keys, for a product of so many rows.
    pub fn as_rows<'a>(
        &self,
        from: Sequence<'a>,
        keys: Range<usize>,
        rows: usize,
        panels: &'a mut [f32],
    ) -> Right<'a> {
        let (values, count) = from.run(keys.clone());
        // A copy pays only if several register tiles read it.
        if rows <= 2 * MR && count == keys.len() && from.width.is_multiple_of(self.kernels.lanes())
        {
            return Right { values, row_step: from.step, panel_step: self.kernels.nr() };
        }
        self.gathered(keys.map(|key| from.run(key..key + 1).0), from.width, panels)
    }

    /// A right factor of the first `width` elements of each of these.
    pub fn gathered<'a, 'r>(
        &self,
        rows: impl Iterator<Item = &'r [f32]>,
        width: usize,
        panels: &'a mut [f32],
    ) -> Right<'a> {
        let row_step = width.next_multiple_of(self.kernels.lanes());
        for (to, row) in panels.chunks_exact_mut(row_step).zip(rows) {
            to[..width].copy_from_slice(&row[..width]);
        }
        Right { values: panels, row_step, panel_step: self.kernels.nr() }
    }

    /// Fills the first `keys` columns of a tile with the products of the rows that start at
    /// `starts` and the columns of `right`.
    pub fn multiply(
        &self,
        (values, starts, terms): (&[f32], &[usize], &[usize]),
        right: Right,
        keys: usize,
        tile: &mut [Scores],
    ) {
        let block = Macrokernel {
            lanes: LaneAxis::Columns,
            left: Left { values, rows: starts, steps: terms },
            right,
            sums: SharedSums::new(tile.as_flattened_mut()),
            sum_rows: &TILE_ROWS[..starts.len()],
            columns: keys,
            accumulate: false,
        };
        // SAFETY: `starts` and `take_terms` give ascending offsets, and the tile is borrowed.
        unsafe { block.run(self.kernels) }
    }

    /// Adds a product to the rows of `sums` that start at `starts` and are `width` long.
    ///
    /// # Safety
    /// All offsets ascend, and no other thread uses those rows.
    pub unsafe fn accumulate(
        &self,
        left: Left,
        right: Right,
        (sums, starts, width): (SharedSums, &[usize], usize),
    ) {
        let (lanes, sum_rows) = (LaneAxis::Columns, starts);
        let block =
            Macrokernel { lanes, left, right, sums, sum_rows, columns: width, accumulate: true };
        // SAFETY: the caller's promise.
        unsafe { block.run(self.kernels) }
    }

    /// Sets to minus infinity each score that its row does not see. The tile starts at `first_key`.
    #[inline(always)]
    pub fn hide(
        &self,
        rows: &Rows,
        [first_key, past]: [usize; 2],
        mask: &[u32],
        tile: &mut [Scores],
    ) {
        let row_words = self.dims.keys.div_ceil(WORD_BITS);
        for (scores, (query, head)) in tile.iter_mut().zip(self.queries(rows)) {
            let count = self.dims.seen_by(query, past).end.saturating_sub(first_key);
            let mut seen = if count < KEYS { (1 << count) - 1 } else { u64::MAX };
            if let Some(row) = self.dims.mask_row([rows.sequence, head, query]) {
                let words = &mask[row * row_words..][first_key / WORD_BITS..row_words];
                seen &= u64::from(words[0]) | words.get(1).map_or(0, |&it| u64::from(it) << 32);
            }
            if seen == u64::MAX {
                continue;
            }
            let words = [seen as u32, (seen >> 32) as u32];
            for (scores, word) in scores.as_chunks_mut::<WORD_BITS>().0.iter_mut().zip(words) {
                for (bit, score) in scores.iter_mut().enumerate() {
                    *score = if word & (1 << bit) != 0 { *score } else { f32::NEG_INFINITY };
                }
            }
        }
    }
}

impl<'a> Sequence<'a> {
    /// Brings those of these keys that earlier runs left into the processor's caches, so that their
    /// misses overlap. It loads them, since a long burst of prefetches is much slower.
    #[inline]
    pub fn fetch(&self, keys: Range<usize>) {
        for key in keys.start..keys.end.min(self.past) {
            let row = &self.parts[0][key * self.step..][..self.width];
            for at in (0..row.len()).step_by(CACHE_LINE / size_of::<f32>()) {
                // SAFETY: the element is in the row.
                unsafe { row.as_ptr().add(at).read_volatile() };
            }
        }
    }

    /// The elements from the first of these keys on, and how many of them lie there.
    #[inline]
    fn run(&self, keys: Range<usize>) -> (&'a [f32], usize) {
        match keys.start.checked_sub(self.past) {
            Some(new) => (&self.parts[1][new * self.step..], keys.len()),
            None => {
                (&self.parts[0][keys.start * self.step..], keys.end.min(self.past) - keys.start)
            }
        }
    }
}

/// Replaces each score with `exp(score - peak)`.
#[inline(always)]
pub(super) fn exponentiate(scores: &mut Scores, peak: f32) {
    /// Weights below its exponential cannot show in a sum, and subnormal factors are slow.
    const NEGLIGIBLE: f32 = -80.0;
    for score in &mut *scores {
        let distance = *score - peak;
        *score = if distance < NEGLIGIBLE { f32::NEG_INFINITY } else { distance };
    }
    math::of_singles(Unary::Exp, core::slice::from_mut(scores));
}

/// Combines a row as a tree.
#[inline(always)]
pub(super) fn fold(scores: &Scores, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (mut sixteen, mut four) = ([0.0; 16], [0.0; 4]);
    for (at, lane) in sixteen.iter_mut().enumerate() {
        *lane = combine(
            combine(scores[at], scores[at + 16]),
            combine(scores[at + 32], scores[at + 48]),
        );
    }
    // Without it, the compiler sees one scalar expression, and leaves it so.
    let sixteen = core::hint::black_box(sixteen);
    for (at, lane) in four.iter_mut().enumerate() {
        *lane = combine(
            combine(sixteen[at], sixteen[at + 4]),
            combine(sixteen[at + 8], sixteen[at + 12]),
        );
    }
    combine(combine(four[0], four[2]), combine(four[1], four[3]))
}
