//! Lays binary weights out: a `u64` of signs for each pass, tap and target.

use bitgrad_ir::{ConvDims, WORD_BITS};

use super::patches::Direction;
use crate::Cpu;
use crate::parallel::Disjoint;
use crate::product::float_binary::tile::{DEPTH, Tile};
use crate::product::tasks::{block, unravel};

/// The target channels that one task lays out.
const BLOCK: usize = 256;

/// The layout `[pass, tap, target channel]`. A pass covers 64 source channels of the target's group.
pub(super) struct Weights {
    direction: Direction,
    groups: usize,
    taps: usize,
    /// The channels of one group.
    pub sources: usize,
    pub targets: usize,
}

impl Weights {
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

    pub fn passes(&self) -> usize {
        self.sources.div_ceil(DEPTH)
    }

    pub fn len(&self) -> usize {
        self.start(self.passes(), 0)
    }

    /// Where the signs of the first target channel lie.
    pub fn start(&self, pass: usize, tap: usize) -> usize {
        (pass * self.taps + tap) * self.groups * self.targets
    }

    pub fn lay_out(&self, cpu: Cpu, weights: &[u8], signs: &mut [u64]) {
        let (words, signs) = (bytemuck::cast_slice::<u8, u32>(weights), Disjoint::new(signs));
        let (tile, blocks) = (Tile::new(cpu), self.targets.div_ceil(BLOCK));
        cpu.for_each(self.taps * self.groups * blocks, &mut [], &|task, _| {
            let [tap, group, index] = unravel(task, [self.taps, self.groups, blocks]);
            let targets = block(index, BLOCK, self.targets);
            for pass in 0..self.passes() {
                let start = self.start(pass, tap) + group * self.targets + targets.start;
                // SAFETY: each task has its own tap, or its own target channels.
                let signs = unsafe { signs.part(start..start + targets.len()) };
                let at = Position { tap, group, pass, target: targets.start };
                match self.direction {
                    Direction::Forward => self.transpose(tile, words, at, signs),
                    Direction::Backward => self.gather(words, at, signs),
                }
            }
        });
    }

    /// Forward, the stored bits run along the targets.
    fn transpose(&self, tile: Tile, words: &[u32], at: Position, signs: &mut [u64]) {
        let row_words = (self.groups * self.targets).div_ceil(WORD_BITS);
        let sources = block(at.pass, DEPTH, self.sources);
        let words = &words[(at.tap * self.sources + sources.start) * row_words..];
        let first_word = (at.group * self.targets + at.target) / WORD_BITS;
        let (mut rows, mut columns) = ([0; DEPTH], [0; WORD_BITS]);
        for (word, signs) in (first_word..).zip(signs.chunks_mut(WORD_BITS)) {
            for (source, row) in rows[..sources.len()].iter_mut().enumerate() {
                *row = words[source * row_words + word];
            }
            tile.transpose_signs(&rows, &mut columns);
            signs.copy_from_slice(&columns[..signs.len()]);
        }
    }

    /// Backward, they run along the sources already.
    fn gather(&self, words: &[u32], at: Position, signs: &mut [u64]) {
        let row_words = (self.groups * self.sources).div_ceil(WORD_BITS);
        let sources = block(at.pass, DEPTH, self.sources);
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
struct Position {
    tap: usize,
    group: usize,
    pass: usize,
    target: usize,
}
