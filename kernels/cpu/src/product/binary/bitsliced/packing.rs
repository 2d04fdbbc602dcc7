//! Packs the weights into panels of 64 columns: a vector of indices for each lookup, and then the
//! terms that the tables leave out.

use alloc::vec::Vec;
use core::arch::x86_64::*;
use core::ops::Range;

use bitgrad_ir::{AxisMap, Fill, WORD_BITS};
use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::lookup::{Lookup, opaque};
use super::microkernel::Counts;
use super::schedule::Schedule;
use super::tiling::Tile;
use super::{ConvProblem, FIELDS, NC};

pub(super) struct Packing {
    panels: usize,
    lookups: usize,
    /// The tables take padding for +1. For another fill, each way in which a window can cross the
    /// border has column terms of its own.
    borders: [Borders; 2],
}

/// Along one axis, the ways in which windows overlap the input.
struct Borders {
    /// The taps inside the input, for each way. The first way has them all.
    taps: Vec<Range<usize>>,
    /// The way of each output. Empty if all have the first.
    of_output: Vec<u16>,
}

impl Borders {
    fn new(axis: &AxisMap, fill: Fill) -> Self {
        let mut taps = Vec::from([0..axis.taps; 1].as_slice());
        let outputs = if fill == Fill::PlusOne || !axis.has_padding() { 0 } else { axis.output };
        let way = |output: usize| {
            let inside = axis.taps_inside(output).0;
            let inside = if inside.is_empty() { 0..0 } else { inside };
            taps.iter().position(|known| *known == inside).unwrap_or_else(|| {
                taps.push(inside);
                taps.len() - 1
            }) as u16
        };
        let of_output = (0..outputs).map(way).collect();
        Self { taps, of_output }
    }

    /// A tile may reach past the last output, where any way will do.
    #[inline]
    fn way(&self, output: usize) -> u16 {
        self.of_output.get(output).copied().unwrap_or(0)
    }
}

impl Packing {
    pub fn new(problem: &ConvProblem, schedule: &Schedule) -> Self {
        let borders = [1, 2].map(|axis| Borders::new(&problem.axes[axis], problem.fill));
        Self { panels: problem.columns.div_ceil(NC), lookups: schedule.places.len(), borders }
    }

    fn ways(&self) -> usize {
        self.borders[0].taps.len() * self.borders[1].taps.len()
    }

    pub fn has_borders(&self) -> bool {
        self.ways() > 1
    }

    /// Which column terms each output takes, along line `y` of the tiles.
    pub fn find_borders(&self, tiles: &[Tile; FIELDS], y: usize, line: &mut [[u16; FIELDS]]) {
        let [vertical, horizontal] = &self.borders;
        for (field, tile) in tiles.iter().enumerate() {
            let first = vertical.way(tile.y + y) * horizontal.taps.len() as u16;
            for (x, borders) in (tile.x..).zip(&mut *line) {
                borders[field] = first + horizontal.way(x);
            }
        }
    }

    pub fn panel_bytes(&self) -> usize {
        self.lookups * size_of::<__m512i>() + self.ways() * size_of::<Counts>()
    }

    pub fn bytes(&self) -> usize {
        self.panels.saturating_mul(self.panel_bytes())
    }

    /// A panel's indices and column terms.
    pub fn panel<'a>(&self, packed: &'a [u8], panel: usize) -> (&'a [__m512i], &'a [Counts]) {
        let bytes = &packed[panel * self.panel_bytes()..][..self.panel_bytes()];
        let (indices, terms) = bytes.split_at(self.lookups * size_of::<__m512i>());
        (cast_slice(indices), cast_slice(terms))
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,bmi2")]
    pub fn pack<L: Lookup>(
        &self,
        problem: &ConvProblem,
        schedule: &Schedule,
        weights: &[u32],
        panel: usize,
        bytes: &mut [u8],
    ) {
        let (channels, words) = (problem.group_inputs, problem.columns.div_ceil(WORD_BITS));
        // A last panel of one word has it twice.
        let own_words = [2 * panel, (2 * panel + 1).min(words - 1)];
        let (indices, terms) = bytes.split_at_mut(self.lookups * size_of::<__m512i>());
        let (indices, terms): (&mut [__m512i], &mut [Counts]) =
            (cast_slice_mut(indices), cast_slice_mut(terms));
        let add = |[a, b]: Counts, [c, d]: Counts| [_mm512_add_epi16(a, c), _mm512_add_epi16(b, d)];
        let scaled = |counts: Counts, factor: i16, offset: usize| {
            let [factor, offset] = [factor, offset as i16].map(|x| _mm512_set1_epi16(x));
            counts.map(|count| _mm512_add_epi16(_mm512_mullo_epi16(count, factor), offset))
        };
        let (zero, one) = (_mm512_setzero_si512(), opaque(_mm512_set1_epi8(1)));
        let widen = |bytes| [_mm512_unpacklo_epi8(bytes, zero), _mm512_unpackhi_epi8(bytes, zero)];
        let mut odd = [zero; 2];
        terms.fill([zero; 2]);
        for (tap, places) in schedule.places.chunks_exact(L::groups(problem)).enumerate() {
            let rows = &weights[tap * channels * words..][..channels * words];
            let mut negative = [zero; 2];
            for (&place, rows) in places.iter().zip(rows.chunks(L::BITS * words)) {
                let (mut index, mut count, mut bit) = (zero, zero, one);
                for row in rows.chunks_exact(words) {
                    let row =
                        u64::from(row[own_words[1]]) << WORD_BITS | u64::from(row[own_words[0]]);
                    index = _mm512_mask_add_epi8(index, row, index, bit);
                    count = _mm512_mask_add_epi8(count, row, count, one);
                    bit = _mm512_add_epi8(bit, bit);
                }
                let count = into_lanes(count);
                indices[place as usize] = into_lanes(index);
                negative = add(negative, widen(count));
                odd = add(odd, widen(_mm512_and_si512(count, one)));
            }
            // As +1, the padding has added the sum of the tap's weights.
            let correction = scaled(scaled(negative, -2, channels), problem.fill.value() - 1, 0);
            let (y, x) = (tap / problem.axes[2].taps, tap % problem.axes[2].taps);
            let [vertical, horizontal] = &self.borders;
            let ways =
                vertical.taps.iter().flat_map(|ys| horizontal.taps.iter().map(move |xs| (ys, xs)));
            for (terms, (ys, xs)) in terms.iter_mut().zip(ways) {
                if !ys.contains(&y) || !xs.contains(&x) {
                    *terms = add(*terms, correction);
                }
            }
        }
        terms.iter_mut().for_each(|terms| *terms = add(*terms, scaled(odd, -2, problem.depth())));
    }
}

/// Moves each column's byte to where the microkernel's unpacking takes it to its lane of [`Counts`].
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn into_lanes(columns: __m512i) -> __m512i {
    let quads = [0_u32, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
    let bytes = [[0_u8, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]; 4];
    _mm512_shuffle_epi8(_mm512_permutexvar_epi32(cast(quads), columns), cast(bytes))
}
