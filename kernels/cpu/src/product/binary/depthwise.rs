//! The method for depthwise convolution, and for other groups too narrow to fill a word.
//!
//! A patch is laid out like the weights themselves: for each term, one bit for each output column.
//! One XOR then serves 32 columns, whichever groups they belong to.

use bitgrad_ir::WORD_BITS;
use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::bits::{low_bits, read, sum_columns, words_of};
use super::method::{Method, SumRow, SumType};
use super::problem::ConvProblem;
use crate::Cpu;
use crate::product::vectorized;
use crate::simd::name_on;

/// About how many times longer a MAC takes here than in the other methods.
pub(super) const MAC_COST: u64 = 16;

/// Wider groups are quicker one at a time.
const MAX_GROUP_INPUTS: usize = 8;

pub(super) struct Depthwise {
    cpu: Cpu,
    depth: usize,
    words: usize,
}

impl Depthwise {
    pub(super) fn suits(problem: &ConvProblem) -> bool {
        let ConvProblem { groups, group_inputs, columns, .. } = *problem;
        groups > 1 && group_inputs <= MAX_GROUP_INPUTS && columns / groups < WORD_BITS
    }

    pub(super) fn new(cpu: Cpu, problem: &ConvProblem) -> Self {
        Self { cpu, depth: problem.depth(), words: problem.columns.div_ceil(WORD_BITS) }
    }
}

impl Method for Depthwise {
    fn name(&self) -> &'static str {
        name_on!(self.cpu, "packed depthwise")
    }

    fn sum_type(&self) -> SumType {
        SumType::F32
    }

    fn patch_words(&self) -> usize {
        self.depth * self.words
    }

    fn panel_bytes(&self) -> usize {
        self.depth * size_of::<u32>()
    }

    fn pack(&self, column: &[u32], panel: &mut [u8]) {
        cast_slice_mut(panel)[..self.depth].copy_from_slice(column);
    }

    fn multiply(
        &self,
        patches: &[u32],
        _: &mut [u8],
        word: usize,
        panels: &[&[u8]],
        sums: &mut [SumRow],
    ) {
        let Self { cpu, depth, words } = *self;
        vectorized(
            cpu,
            #[inline(always)]
            || {
                for (place, panel) in panels.iter().enumerate() {
                    let weights: &[u32] = &cast_slice(panel)[..depth];
                    for (sums, patch) in sums.iter_mut().zip(patches.chunks_exact(depth * words)) {
                        let patch = &patch[word + place..];
                        sums.as_chunks_mut::<WORD_BITS>().0[place] =
                            cast(sum_columns(depth, |k| patch[k * words] ^ weights[k]));
                    }
                }
            },
        );
    }
}

/// Rewrites each input row as one run of words for each input of a group, in which every output
/// column finds that input of its own group.
pub(super) struct Expansion {
    problem: ConvProblem,
}

impl Expansion {
    /// The rows that one task expands.
    const ROWS: usize = 64;

    /// `None` for a plain depthwise convolution, whose input has that form already.
    pub(super) fn new(problem: &ConvProblem) -> Option<Self> {
        let is_plain = problem.group_inputs == 1 && problem.columns == problem.groups;
        (!is_plain).then_some(Self { problem: *problem })
    }

    pub(super) fn bytes(&self) -> usize {
        self.problem.input_rows().saturating_mul(self.row_words() * size_of::<u32>())
    }

    fn row_words(&self) -> usize {
        self.problem.group_inputs * self.problem.columns.div_ceil(WORD_BITS)
    }

    pub(super) fn run(&self, cpu: Cpu, x: &[u32], expanded: &mut [u32]) {
        let (x_words, row_words) = (x.len() / self.problem.input_rows(), self.row_words());
        cpu.for_chunks(expanded, Self::ROWS * row_words, &|start, part| {
            let x = &x[start / row_words * x_words..];
            for (to, from) in part.chunks_mut(row_words).zip(x.chunks(x_words)) {
                self.expand_row(from, to);
            }
        });
    }

    fn expand_row(&self, from: &[u32], to: &mut [u32]) {
        let ConvProblem { groups, group_inputs, columns, .. } = self.problem;
        let (group_columns, words) = (columns / groups, columns.div_ceil(WORD_BITS));
        let (mut group, mut group_end) = (0, group_columns);
        for (word, (first, len)) in words_of(columns).enumerate() {
            let (mut runs, mut start) = ([0; MAX_GROUP_INPUTS], first);
            while start < first + len {
                let end = group_end.min(first + len);
                let lanes = low_bits(end - start) << (start - first);
                let inputs = read(from, group * group_inputs, group_inputs);
                for (input, run) in runs.iter_mut().enumerate() {
                    *run |= if inputs & 1 << input == 0 { 0 } else { lanes };
                }
                if end == group_end {
                    (group, group_end) = (group + 1, group_end + group_columns);
                }
                start = end;
            }
            for (input, &run) in runs[..group_inputs].iter().enumerate() {
                to[input * words + word] = run;
            }
        }
    }
}
