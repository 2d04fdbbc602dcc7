//! Packs binary weights: a `u64` of signs for each K block, tap and target.

use bitgrad_ir::{ConvDims, WORD_BITS};

use super::tiling::Direction;
use crate::Cpu;
use crate::parallel::Disjoint;
use crate::product::float_binary::microkernel::{KC, LutKernels};
use crate::product::tasks::{block, unravel};

/// The target channels that one task packs.
const BLOCK: usize = 256;

/// The layout `[k_block, tap, target channel]`. A K block covers 64 source channels of the target's
/// group.
pub(super) struct SignPacking {
    direction: Direction,
    groups: usize,
    taps: usize,
    /// The channels of one group.
    pub sources: usize,
    pub targets: usize,
}

impl SignPacking {
    pub fn new(dims: &ConvDims, direction: Direction) -> Self {
        let [sources, targets] = direction.order(dims.in_channels, dims.out_channels);
        let groups = dims.groups;
        Self {
            direction,
            groups,
            taps: dims.taps(),
            sources: sources / groups,
            targets: targets / groups,
        }
    }

    pub fn k_blocks(&self) -> usize {
        self.sources.div_ceil(KC)
    }

    pub fn len(&self) -> usize {
        self.start(self.k_blocks(), 0)
    }

    /// Where the signs of the first target channel lie.
    pub fn start(&self, k_block: usize, tap: usize) -> usize {
        (k_block * self.taps + tap) * self.groups * self.targets
    }

    pub fn pack(&self, cpu: Cpu, weights: &[u8], signs: &mut [u64]) {
        let (words, signs) = (bytemuck::cast_slice::<u8, u32>(weights), Disjoint::new(signs));
        let (kernels, blocks) = (LutKernels::new(cpu), self.targets.div_ceil(BLOCK));
        cpu.for_each(self.taps * self.groups * blocks, &mut [], &|task, _| {
            let [tap, group, index] = unravel(task, [self.taps, self.groups, blocks]);
            let targets = block(index, BLOCK, self.targets);
            for k_block in 0..self.k_blocks() {
                let start = self.start(k_block, tap) + group * self.targets + targets.start;
                // SAFETY: each task has its own tap, or its own target channels.
                let signs = unsafe { signs.part(start..start + targets.len()) };
                let at = PackingStart { tap, group, k_block, target: targets.start };
                match self.direction {
                    Direction::Forward => self.transpose(kernels, words, at, signs),
                    Direction::Backward => self.gather(words, at, signs),
                }
            }
        });
    }

    /// Forward, the stored bits run along the targets.
    fn transpose(&self, kernels: LutKernels, words: &[u32], at: PackingStart, signs: &mut [u64]) {
        let row_words = (self.groups * self.targets).div_ceil(WORD_BITS);
        let sources = block(at.k_block, KC, self.sources);
        let words = &words[(at.tap * self.sources + sources.start) * row_words..];
        let first_word = (at.group * self.targets + at.target) / WORD_BITS;
        let (mut rows, mut columns) = ([0; KC], [0; WORD_BITS]);
        for (word, signs) in (first_word..).zip(signs.chunks_mut(WORD_BITS)) {
            for (source, row) in rows[..sources.len()].iter_mut().enumerate() {
                *row = words[source * row_words + word];
            }
            kernels.transpose_signs(&rows, &mut columns);
            signs.copy_from_slice(&columns[..signs.len()]);
        }
    }

    /// Backward, they run along the sources already.
    fn gather(&self, words: &[u32], at: PackingStart, signs: &mut [u64]) {
        let row_words = (self.groups * self.sources).div_ceil(WORD_BITS);
        let sources = block(at.k_block, KC, self.sources);
        let low = (at.group * self.sources + sources.start) / WORD_BITS;
        // Signs past the last source meet zeros, so a lone word may stand in both halves.
        let high = low + usize::from(sources.len() > WORD_BITS);
        let rows = words[(at.tap * self.targets + at.target) * row_words..].chunks_exact(row_words);
        for (signs, row) in signs.iter_mut().zip(rows) {
            *signs = u64::from(row[low]) | u64::from(row[high]) << WORD_BITS;
        }
    }
}

#[derive(Clone, Copy)]
struct PackingStart {
    tap: usize,
    group: usize,
    k_block: usize,
    target: usize,
}
