//! The method that reads the weights where they lie, unpacked, so that they can stay in flash.
//!
//! It counts bit-sliced, with carry-save adders (Harley-Seal), and so needs no popcount instruction.

use core::array::from_fn;

use bitgrad_ir::WORD_BITS;
use bytemuck::{cast, cast_slice};

use super::bits::sum_columns;
use super::method::{Method, SumRow, SumType};
use super::problem::ConvProblem;

/// The terms that go through the adders before one carry comes out.
const ROUND: usize = 8;

pub(super) struct InPlace {
    depth: usize,
    /// In each row of the weights.
    words: usize,
}

impl InPlace {
    pub(super) fn new(problem: &ConvProblem) -> Self {
        Self { depth: problem.depth(), words: problem.columns.div_ceil(WORD_BITS) }
    }

    /// The sums of the 32 columns in the first word of each row of `weights`.
    fn sums(&self, patch: &[u32], weights: &[u32]) -> [i32; WORD_BITS] {
        let Self { depth, words } = *self;
        // The low bits of each column's count of differing signs.
        let (mut ones, mut twos, mut fours) = (0, 0, 0);
        let rounds = depth.div_ceil(ROUND);
        let eights = sum_columns(rounds, |round| {
            let first = round * ROUND;
            let signs = patch[first / WORD_BITS] >> (first % WORD_BITS);
            let differing = |term: usize| {
                let row = weights.get((first + term) * words);
                row.map_or(0, |row| row ^ (signs >> term & 1).wrapping_neg())
            };
            let [a, b, c, d] =
                from_fn(|pair| add(&mut ones, differing(2 * pair), differing(2 * pair + 1)));
            add(&mut fours, add(&mut twos, a, b), add(&mut twos, c, d))
        });
        from_fn(|column| {
            let bit = |word: u32| (word >> column & 1).cast_signed();
            let carries = (rounds as i32 - eights[column] as i32) / 2;
            let count = 8 * carries + 4 * bit(fours) + 2 * bit(twos) + bit(ones);
            depth as i32 - 2 * count
        })
    }
}

/// A full adder in each of 32 columns. Returns the carries.
#[inline(always)]
fn add(sum: &mut u32, a: u32, b: u32) -> u32 {
    let carries = a & b | *sum & (a ^ b);
    *sum ^= a ^ b;
    carries
}

impl Method for InPlace {
    fn name(&self) -> &'static str {
        "portable packed in place"
    }

    fn sum_type(&self) -> SumType {
        SumType::I32
    }

    fn patch_words(&self) -> usize {
        self.depth.div_ceil(WORD_BITS)
    }

    fn panel_bytes(&self) -> usize {
        0
    }

    fn pack(&self, _: &[u32], _: &mut [u8]) {}

    fn multiply(
        &self,
        patches: &[u32],
        _: &mut [u8],
        _: usize,
        panels: &[&[u8]],
        sums: &mut [SumRow],
    ) {
        for (sums, patch) in sums.iter_mut().zip(patches.chunks_exact(self.patch_words())) {
            for (sums, panel) in sums.as_chunks_mut::<WORD_BITS>().0.iter_mut().zip(panels) {
                *sums = cast(self.sums(patch, cast_slice(panel)));
            }
        }
    }
}
