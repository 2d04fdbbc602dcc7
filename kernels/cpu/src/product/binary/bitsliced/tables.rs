//! Turns the input under four tiles into tables, and the parities that the tables leave out.
//!
//! Each stage is a loop of its own: in one loop, the chain of dependencies would leave the
//! processor's vector units half idle.

use core::arch::x86_64::*;
use core::ops::Range;

use bitgrad_ir::WORD_BITS;
use bytemuck::{cast, cast_slice};

use super::lookup::{Lookup, Parities, opaque};
use super::tiling::Tile;
use super::{ConvProblem, FIELDS, PerField};
use crate::scratch::Carver;

const VECTOR_BYTES: usize = size_of::<__m512i>();
const VECTOR_WORDS: usize = VECTOR_BYTES / size_of::<u32>();

/// The tables of the input under four tiles, line after line.
pub(super) struct Tables<'a, Table> {
    problem: &'a ConvProblem,
    /// The positions of a line.
    width: usize,
    /// For each position, a table for each group of channels.
    tables: &'a mut [Table],
    /// For each position, twice the number of its groups that have odd parity.
    parities: &'a mut [PerField],
    /// One line of each tile's input, with its padding.
    padded: &'a mut [u32],
    /// The input of [`Lookup::make_tables`]. Channels behind a pixel's last stay 0.
    channels: &'a mut [u8],
    group_parities: &'a mut [Parities],
}

/// What [`build`] is to add to the tables.
pub(super) struct Lines<'a> {
    pub x: &'a [u32],
    pub tiles: &'a [Tile; FIELDS],
    pub lines: Range<usize>,
}

impl<'a, Table: bytemuck::Pod> Tables<'a, Table> {
    /// Each stage has room to run over by a vector.
    pub fn carve<L: Lookup<Table = Table>>(
        carver: &mut Carver<'a>,
        problem: &'a ConvProblem,
        [height, width]: [usize; 2],
    ) -> Self {
        let (line_groups, words) =
            (width * L::groups(problem), problem.group_inputs.div_ceil(WORD_BITS));
        Self {
            problem,
            width,
            tables: carver.take(height * line_groups + L::UNIT_GROUPS),
            parities: carver.take(height * width + VECTOR_WORDS / FIELDS),
            padded: carver.take(FIELDS * (width * words + 1).next_multiple_of(VECTOR_WORDS)),
            channels: carver.take_zeros(line_groups * L::BITS + VECTOR_BYTES),
            group_parities: carver.take(line_groups.div_ceil(L::UNIT_GROUPS) + 1),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        cast_slice(self.tables)
    }

    /// From the window that starts at input position `first` on, the sum of each one's parities.
    #[target_feature(enable = "avx512f")]
    pub fn sum_windows(&self, first: usize, taps: &[u32], sums: &mut [[PerField; 4]]) {
        let parities = &self.parities[first..][..4 * sums.len() + taps[taps.len() - 1] as usize];
        for (place, sums) in sums.iter_mut().enumerate() {
            let mut sum = _mm512_setzero_si512();
            for &tap in taps {
                // SAFETY: no tap lies behind the last, to which `parities` was cut.
                let own = unsafe {
                    parities
                        .as_ptr()
                        .add(4 * place + tap as usize)
                        .cast::<__m512i>()
                        .read_unaligned()
                };
                sum = _mm512_add_epi32(sum, own);
            }
            *sums = cast(sum);
        }
    }
}

/// Writes the tables and the parities of some lines, and may spoil those of the next.
///
/// # Safety
/// The processor has `L`'s instructions, and the tables were carved for `L`.
#[inline(always)]
pub(super) unsafe fn build<L: Lookup>(own: &mut Tables<L::Table>, lines: &Lines) {
    let (problem, width, groups) = (own.problem, own.width, L::groups(own.problem));
    let (units, line_words) =
        ((width * groups).div_ceil(L::UNIT_GROUPS), own.padded.len() / FIELDS);
    for line in lines.lines.clone() {
        // SAFETY: the caller's promise. `carve` left room for every vector that is read or written.
        unsafe {
            for (field, tile) in lines.tiles.iter().enumerate() {
                pad_line(
                    problem,
                    lines.x,
                    tile,
                    line,
                    &mut own.padded[field * line_words..][..line_words],
                );
            }
            interleave(own.padded, problem.group_inputs, width, own.channels, groups * L::BITS);
            let tables = own.tables[line * width * groups..][..units * L::UNIT_GROUPS].as_mut_ptr();
            for (unit, parities) in own.group_parities[..units].iter_mut().enumerate() {
                let channels = own.channels.as_ptr().add(unit * L::UNIT_GROUPS * L::BITS);
                let tables = tables.add(unit * L::UNIT_GROUPS);
                *parities = L::make_tables(channels.cast::<__m512i>().read_unaligned(), tables);
            }
            let lanes = groups * (8 / L::UNIT_GROUPS);
            sum_groups(
                cast_slice(own.group_parities),
                lanes,
                &mut own.parities[line * width..][..width],
            );
        }
    }
}

/// Copies one line of the input under a tile, with +1 in the padding.
#[inline]
#[target_feature(enable = "avx512f")]
fn pad_line(problem: &ConvProblem, x: &[u32], tile: &Tile, line: usize, padded: &mut [u32]) {
    let [_, vertical, horizontal] = &problem.axes;
    let words = problem.group_inputs.div_ceil(WORD_BITS);
    let (y, len) = (vertical.position(tile.y, 0) + line.cast_signed(), horizontal.input * words);
    let input = match y.cast_unsigned() < vertical.input && tile.image < problem.batch {
        true => &x[(tile.image * vertical.input + y.cast_unsigned()) * len..][..len],
        false => &x[..0],
    };
    let mut start = horizontal.position(tile.x, 0) * words.cast_signed();
    for vector in padded.as_chunks_mut::<VECTOR_WORDS>().0 {
        let below = |word: isize| (1_u32 << (word - start).clamp(0, VECTOR_WORDS as isize)) - 1;
        let inside = (below(input.len().cast_signed()) & !below(0)) as u16;
        // SAFETY: only words of `input` are read.
        *vector = cast(unsafe {
            _mm512_maskz_loadu_epi32(inside, input.as_ptr().wrapping_offset(start).cast())
        });
        start += VECTOR_WORDS.cast_signed();
    }
}

/// Writes a byte for each channel of `width` positions, with each pixel's bit in its field.
/// Positions lie `stride` apart, and the 63 bytes behind one's channels may be cleared.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn interleave(padded: &[u32], channels: usize, width: usize, bytes: &mut [u8], stride: usize) {
    let (words, line_words) = (channels.div_ceil(WORD_BITS), padded.len() / FIELDS);
    assert!(
        width * words < line_words && (width - 1) * stride + channels + VECTOR_BYTES <= bytes.len()
    );
    // From the last vector of a pixel back, so that what it clears of the next is written later.
    for first in (0..channels).step_by(VECTOR_BYTES).rev() {
        let present = u64::MAX >> VECTOR_BYTES.saturating_sub(channels - first);
        let one = |field: usize| opaque(_mm512_maskz_set1_epi8(present, 1 << (2 * field)));
        let ones = [one(0), one(1), one(2), one(3)];
        for position in 0..width {
            // SAFETY: both lengths were checked above.
            unsafe {
                let pixel = padded.as_ptr().add(position * words + first / WORD_BITS);
                let mut vector = _mm512_setzero_si512();
                for (field, one) in ones.into_iter().enumerate() {
                    let bits = pixel.add(field * line_words).cast::<u64>().read_unaligned();
                    vector = _mm512_mask_add_epi8(vector, bits, vector, one);
                }
                bytes
                    .as_mut_ptr()
                    .add(position * stride + first)
                    .cast::<__m512i>()
                    .write_unaligned(vector);
            }
        }
    }
}

/// Adds up each position's `lanes` of the [`Parities`], and doubles the counts.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
fn sum_groups(parities: &[u64], lanes: usize, totals: &mut [PerField]) {
    assert!(totals.len() * lanes <= parities.len());
    let (whole, present) = ((lanes - 1) / 8, u8::MAX >> (lanes.wrapping_neg() % 8));
    for (position, total) in totals.iter_mut().enumerate() {
        // SAFETY: only the position's own lanes are read.
        let shares = unsafe {
            let first = parities.as_ptr().add(position * lanes).cast::<__m512i>();
            let mut shares = _mm512_maskz_loadu_epi64(present, first.add(whole).cast());
            for vector in 0..whole {
                shares = _mm512_add_epi16(shares, first.add(vector).read_unaligned());
                // Keeps so short a loop from being unrolled.
                core::arch::asm!("", options(nomem, nostack, preserves_flags));
            }
            shares
        };
        let [a, b]: [__m256i; 2] = cast(_mm512_srlv_epi16(shares, cast([[0_u16, 2, 4, 6]; 8])));
        let [a, b]: [__m128i; 2] = cast(_mm256_add_epi16(a, b));
        let counts = _mm_add_epi16(a, b);
        let counts =
            _mm_add_epi16(_mm_unpacklo_epi16(counts, counts), _mm_unpackhi_epi16(counts, counts));
        *total = cast(_mm_add_epi16(counts, counts));
    }
}
