//! The lookup-table method: a byte shuffle gives the counts of two patches at once.
//!
//! A *step* is one nibble of depth. Two patches' nibbles select one of 256 tables, and a byte
//! shuffle indexes it with one nibble of weights for each column. The table holds
//! `half(a, w) = (popcount(a ^ w) + odd(a) - odd(w)) / 2`, which is 0, 1 or 2, for each patch in
//! its own nibble. The parities come back as one term for each row and one for each column:
//!
//! `sum = (depth - 2 Σ odd(w)) + 2 Σ odd(a) - 4 Σ half(a, w)`

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "aarch64")]
mod neon;

use bitgrad_ir::WORD_BITS;
use bytemuck::{cast_slice, cast_slice_mut, from_bytes};

use super::bits::{Spread, stack, sum_columns};
use super::method::{Method, SumRow, SumType};
use crate::Cpu;
use crate::product::vectorized;
use crate::scratch::Carver;
#[cfg(target_arch = "x86_64")]
use avx2 as isa;
#[cfg(target_arch = "aarch64")]
use neon as isa;

const STEP_BITS: usize = 4;

/// The steps whose halves a nibble can add up.
const ROUND_STEPS: usize = 7;

/// KC, in rounds: as many as a byte can add up the halves of. Two panels of that depth also stay in L1.
const KC_ROUNDS: usize = 18;

/// Up to this depth, the halves of all steps fit an `i16`.
const MAX_DEPTH: usize = i16::MAX as usize / 2 * STEP_BITS;

/// Patches are turned into offsets this many words at a time.
const PATCH_UNIT: usize = 8;

/// The weights of one panel for one round.
type Round = [Spread; ROUND_STEPS];

/// The byte offset of a step's table in [`TABLES`].
type Offset = u16;

/// The offsets for [`PATCH_UNIT`] words.
type Offsets = [Offset; PATCH_UNIT * WORD_BITS / STEP_BITS];

/// For each patch of a pair and each panel, the summed halves: those of a [`Spread`]'s even bytes,
/// then those of its odd bytes.
type HalfCounts = [[[[u16; 16]; 2]; 2]; 2];

/// What a panel starts with.
pub(super) type ColumnTerms = [f32; WORD_BITS];

#[repr(align(64))]
struct Tables([[u8; 16]; 256]);

/// Table `a + 16 * b` holds `half(a, w) + 16 * half(b, w)` at `w`.
static TABLES: Tables = {
    const fn half(a: usize, w: usize) -> u8 {
        (((a ^ w).count_ones() + a.count_ones() % 2 - w.count_ones() % 2) / 2) as u8
    }
    let (mut tables, mut entry) = ([[0; 16]; 256], 0);
    while entry < 256 * 16 {
        let (pair, w) = (entry / 16, entry % 16);
        tables[pair][w] = half(pair % 16, w) + 16 * half(pair / 16, w);
        entry += 1;
    }
    Tables(tables)
};

/// Whether a nibble has an odd number of bits set.
pub(super) const IS_ODD: [u8; 16] = [0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0];

/// Two patches, and the place for their offsets.
type Pair<'a> = ([&'a [[u32; PATCH_UNIT]]; 2], &'a mut [Offsets]);

/// A block along K: up to [`KC_ROUNDS`] rounds, for every pair of patches.
struct KBlock<'a> {
    /// From the first pair's first step of this block.
    offsets: &'a [Offset],
    /// The offsets from one pair to the next.
    stride: usize,
    /// One or two, equally long.
    panels: &'a [&'a [Round]],
    /// Whether the halves start here, rather than being added to.
    is_first: bool,
    /// Where each panel of the next block starts, for prefetching. It need not exist.
    #[cfg(target_arch = "x86_64")]
    next: [*const Round; 2],
}

/// An instruction set gives three functions:
///
/// - `select` writes the offsets of each [`Pair`], and the term of each of its rows;
/// - `count` adds a [`KBlock`] to the [`HalfCounts`] of each pair;
/// - `finish` turns one panel's halves and the two kinds of term into 32 sums for each row.
pub(super) struct LookupTable {
    cpu: Cpu,
    rounds: usize,
}

/// The scratch for a block of patches.
struct BlockScratch<'a> {
    offsets: &'a mut [Offsets],
    row_terms: &'a mut [[f32; 2]],
    halves: &'a mut [HalfCounts],
}

/// The rounds from `end` on, or else the two panels that follow these.
#[cfg(target_arch = "x86_64")]
fn starts_after(panels: [&[Round]; 2], end: usize) -> [*const Round; 2] {
    let stride = panels[1].as_ptr().addr() - panels[0].as_ptr().addr();
    let distance = if end < panels[0].len() { end * size_of::<Round>() } else { 2 * stride };
    panels.map(|panel| panel.as_ptr().wrapping_byte_add(distance))
}

impl LookupTable {
    /// `None` where another method must do.
    pub(super) fn new(cpu: Cpu, depth: usize) -> Option<Self> {
        let rounds = depth.div_ceil(ROUND_STEPS * STEP_BITS);
        (isa::suits(cpu) && depth <= MAX_DEPTH).then_some(Self { cpu, rounds })
    }

    fn units(&self) -> usize {
        (self.rounds * ROUND_STEPS * STEP_BITS).div_ceil(PATCH_UNIT * WORD_BITS)
    }

    fn prepared<'a>(&self, rows: usize, carver: &mut Carver<'a>) -> BlockScratch<'a> {
        let pairs = rows.div_ceil(2);
        BlockScratch {
            offsets: carver.take(pairs * self.units()),
            row_terms: carver.take(pairs),
            halves: carver.take(pairs),
        }
    }
}

/// Packs a panel: its [`ColumnTerms`], and then a [`Spread`] for each step of `BITS` rows.
pub(super) fn pack<const BITS: usize>(cpu: Cpu, column: &[u32], panel: &mut [u8]) {
    let (terms, steps) = panel.split_at_mut(size_of::<ColumnTerms>());
    let (terms, steps): (&mut [f32], &mut [Spread]) =
        (cast_slice_mut(terms), cast_slice_mut(steps));
    let (whole, rest) = column.as_chunks::<BITS>();
    let parity = |rows: &[u32]| rows.iter().fold(0, |parity, row| parity ^ row);
    vectorized(
        cpu,
        #[inline(always)]
        || {
            for (step, rows) in steps.iter_mut().zip(whole) {
                *step = stack(rows);
            }
            for (index, step) in steps[whole.len()..].iter_mut().enumerate() {
                *step = stack(if index == 0 { rest } else { &[] });
            }
            let steps = whole.len() + 1;
            let signs = sum_columns(steps, |step| {
                whole.get(step).map_or_else(|| parity(rest), |rows| parity(rows))
            });
            for (term, signs) in terms.iter_mut().zip(signs) {
                *term = column.len() as f32 - (steps as f32 - signs);
            }
        },
    );
}

impl Method for LookupTable {
    fn name(&self) -> &'static str {
        isa::NAME
    }

    fn sum_type(&self) -> SumType {
        SumType::F32
    }

    fn patch_words(&self) -> usize {
        self.units() * PATCH_UNIT
    }

    fn panel_bytes(&self) -> usize {
        size_of::<ColumnTerms>() + self.rounds * size_of::<Round>()
    }

    fn pack(&self, column: &[u32], panel: &mut [u8]) {
        pack::<STEP_BITS>(self.cpu, column, &mut panel[..self.panel_bytes()]);
    }

    fn scratch_bytes(&self, rows: usize) -> usize {
        Carver::measure(|carver| self.prepared(rows, carver))
    }

    fn prepare(&self, patches: &[u32], scratch: &mut [u8]) {
        let BlockScratch { offsets, row_terms, .. } =
            self.prepared(patches.len() / self.patch_words(), &mut Carver::new(scratch));
        let units = self.units();
        let pairs = patches.as_chunks().0.chunks_exact(2 * units);
        let pairs = pairs.map(|pair| pair.split_at(units).into());
        // SAFETY: `new` checked the instruction set.
        unsafe { isa::select(pairs.zip(offsets.chunks_exact_mut(units)), row_terms) }
    }

    fn multiply(
        &self,
        _: &[u32],
        scratch: &mut [u8],
        _: usize,
        panels: &[&[u8]],
        sums: &mut [SumRow],
    ) {
        let BlockScratch { offsets, row_terms, halves } =
            self.prepared(sums.len(), &mut Carver::new(scratch));
        let (offsets, row_terms) = (offsets.as_flattened(), row_terms.as_flattened());
        let stride = offsets.len() / halves.len();
        let rounds = [panels[0], panels[panels.len() - 1]].map(|panel| {
            cast_slice::<_, Round>(&panel[size_of::<ColumnTerms>()..self.panel_bytes()])
        });
        let block_rounds = self.rounds.div_ceil(self.rounds.div_ceil(KC_ROUNDS));
        for start in (0..self.rounds).step_by(block_rounds) {
            let end = self.rounds.min(start + block_rounds);
            let block = KBlock {
                offsets: &offsets[start * ROUND_STEPS..],
                stride,
                panels: &rounds.map(|rounds| &rounds[start..end])[..panels.len()],
                is_first: start == 0,
                #[cfg(target_arch = "x86_64")]
                next: starts_after(rounds, end),
            };
            // SAFETY: `new` checked the instruction set, and `prepare` wrote the offsets.
            unsafe { isa::count(&block, halves) }
        }
        for (place, panel) in panels.iter().enumerate() {
            let column_terms = from_bytes(&panel[..size_of::<ColumnTerms>()]);
            // SAFETY: `new` checked the instruction set.
            unsafe { isa::finish(halves, place, row_terms, column_terms, sums) }
        }
    }
}
