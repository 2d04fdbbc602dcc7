//! The loop nest: blocks of rows, then groups, then strips of columns.

use alloc::boxed::Box;
use core::ops::Range;

use bitgrad_ir::WORD_BITS;
use bytemuck::cast_slice_mut;

use super::bits::vectorized;
use super::geometry::Geometry;
use super::in_place::InPlace;
use super::lanes::{self, Expansion, Lanes};
use super::method::{self, Method, ROW_UNIT, STRIP, Sums};
use super::patches::{RowSet, Source, gather};
use super::split::Split;
use super::weights::WeightLayout;
use crate::scratch::Carver;
use crate::{Buffer, Cpu, Fault};

/// Takes the rows, the columns and the sums of a finished tile, and scratch. The columns start on
/// a word, and end on one or at the last column.
pub(super) type Sink<'a> = dyn Fn(Range<usize>, Range<usize>, &[Sums], &mut [u8]) + Sync + 'a;

/// The weights as they were given, and as they were repacked.
type Weights<'a> = (&'a [u32], &'a [u8]);

/// A convolution of bits with bits, whose sums go to a [`Sink`].
pub(super) struct Product {
    geometry: Geometry,
    method: Box<dyn Method>,
    input: InputLayout,
    weights: WeightLayout,
    constant: Option<Buffer>,
    split: Split,
    sink_bytes: usize,
}

/// The input as patches are gathered from it.
struct InputLayout {
    expansion: Option<Expansion>,
    groups: usize,
    group_bits: usize,
}

/// One thread's scratch.
struct Workspace<'a> {
    patches: &'a mut [u32],
    padded: &'a mut [RowSet],
    sums: &'a mut [Sums],
    /// The finished columns of a word that the next group completes.
    pending: &'a mut [[f32; WORD_BITS]],
    method: &'a mut [u8],
    sink: &'a mut [u8],
}

impl Product {
    pub(super) fn new(
        cpu: Cpu,
        geometry: Geometry,
        constant: Option<&[u32]>,
        sink_bytes: usize,
    ) -> Result<Self, Fault> {
        let Geometry { groups, group_inputs, columns, .. } = geometry;
        let depth = geometry.depth();
        let (method, input, cost): (Box<dyn Method>, _, _) = if Lanes::suits(&geometry) {
            let group_bits = group_inputs * columns.next_multiple_of(WORD_BITS);
            let input = InputLayout { expansion: Expansion::new(&geometry), groups: 1, group_bits };
            (Box::new(Lanes::new(cpu, &geometry)), input, lanes::MAC_COST)
        } else {
            let input = InputLayout { expansion: None, groups, group_bits: group_inputs };
            if cpu.is_compact() {
                (Box::new(InPlace::new(&geometry)), input, lanes::MAC_COST)
            } else {
                (method::for_patches(cpu, geometry.rows(), depth), input, 1)
            }
        };
        let split = Split::new(cpu, &geometry, method.patch_words(), cost * depth as u64);
        let weights = WeightLayout::new(&geometry, &*method);
        let repack = |constant| {
            let mut packed = Buffer::zeroed(weights.bytes())?;
            let cpu = cpu.with_threads(1);
            let mut scratch = Buffer::zeroed(cpu.scratch_for_threads(weights.scratch_bytes()))?;
            weights.repack(cpu, &*method, constant, &mut packed, &mut scratch);
            Ok::<_, Fault>(packed)
        };
        let constant = constant.map(repack).transpose()?;
        Ok(Self { geometry, method, input, weights, constant, split, sink_bytes })
    }

    pub(super) fn name(&self) -> &'static str {
        self.method.name()
    }

    pub(super) fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    pub(super) fn scratch_bytes(&self) -> usize {
        let repacking = if self.constant.is_some() { 0 } else { self.weights.scratch_bytes() };
        let own = Carver::measure(|carver| self.workspace(carver)).max(repacking);
        Carver::measure(|carver| self.shared(carver))
            .saturating_add(self.split.cpu.scratch_for_threads(own))
    }

    /// The repacked weights, and the expanded input.
    fn shared<'a>(&self, carver: &mut Carver<'a>) -> [&'a mut [u8]; 2] {
        [
            carver.take(if self.constant.is_some() { 0 } else { self.weights.bytes() }),
            carver.take(self.input.expansion.as_ref().map_or(0, Expansion::bytes)),
        ]
    }

    fn workspace<'a>(&self, carver: &mut Carver<'a>) -> Workspace<'a> {
        let rows = self.split.block_rows();
        Workspace {
            patches: carver.take(rows * self.method.patch_words()),
            padded: carver.take(self.weights.corrected_taps),
            sums: carver.take(rows),
            pending: carver.take(if self.input.groups > 1 { rows } else { 0 }),
            method: carver.take(self.method.scratch_bytes(rows)),
            sink: carver.take(self.sink_bytes),
        }
    }

    /// Hands every sum to `sink` once. Constant `weights` are not read.
    pub(super) fn run(&self, x: &[u32], weights: &[u32], scratch: &mut [u8], sink: &Sink) {
        let (cpu, mut carver) = (self.split.cpu, Carver::new(scratch));
        let ([packed, expanded], scratch) = (self.shared(&mut carver), carver.rest());
        let packed: &[u8] = self.constant.as_deref().unwrap_or_else(|| {
            self.weights.repack(cpu, &*self.method, weights, packed, scratch);
            packed
        });
        let x = self.input.expansion.as_ref().map_or(x, |expansion| {
            let expanded = cast_slice_mut(expanded);
            expansion.run(cpu, x, expanded);
            expanded
        });
        cpu.for_each(self.split.tasks(), scratch, &|task, scratch| {
            let space = self.workspace(&mut Carver::new(scratch));
            self.block(x, (weights, packed), task, space, sink);
        });
    }

    fn block(&self, x: &[u32], weights: Weights, task: usize, space: Workspace, sink: &Sink) {
        let (rows, columns) = self.split.block(task);
        let InputLayout { groups, group_bits: bits, .. } = self.input;
        let (stride, group_columns) = (self.method.patch_words(), self.geometry.columns / groups);
        let patches = &mut space.patches[..rows.len().next_multiple_of(ROW_UNIT) * stride];
        let sums = &mut space.sums[..rows.len()];
        let row_words = (groups * bits).div_ceil(WORD_BITS);

        for group in columns.start / group_columns..columns.end.div_ceil(group_columns) {
            let source = Source { words: x, row_words, first_bit: group * bits, bits };
            let target = (&mut *patches, stride);
            gather(self.split.cpu, &self.geometry, &source, rows.clone(), target, space.padded);
            self.method.prepare(patches, space.method);

            let mut start = columns.start.max(group * group_columns);
            let group_end = columns.end.min((group + 1) * group_columns);
            while start < group_end {
                let first = start / WORD_BITS * WORD_BITS;
                let end = group_end.min(first + STRIP);
                let words = start / WORD_BITS..end.div_ceil(WORD_BITS);
                self.strip(patches, space.padded, weights, words, space.method, sums);

                // A word that groups share is multiplied for each, and each keeps its own columns.
                let whole = if end == columns.end { end } else { end / WORD_BITS * WORD_BITS };
                if first < start || whole < end {
                    for (sums, pending) in sums.iter_mut().zip(&mut *space.pending) {
                        sums[..start - first].copy_from_slice(&pending[..start - first]);
                        pending[..end - whole].copy_from_slice(&sums[whole - first..end - first]);
                    }
                }
                if first < whole {
                    sink(rows.clone(), first..whole, sums, space.sink);
                }
                start = end;
            }
        }
    }

    fn strip(
        &self,
        patches: &[u32],
        padded: &[RowSet],
        (weights, packed): Weights,
        words: Range<usize>,
        scratch: &mut [u8],
        sums: &mut [Sums],
    ) {
        let panels =
            [words.start, words.end - 1].map(|word| self.weights.panel(weights, packed, word));
        self.method.multiply(patches, scratch, words.start, &panels[..words.len()], sums);
        vectorized(
            self.split.cpu,
            #[inline(always)]
            || {
                for (place, word) in words.enumerate() {
                    self.weights.correct(packed, word, padded, (sums, place));
                }
            },
        );
    }
}
