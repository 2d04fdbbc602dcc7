//! Products whose sums run over positions: the weight gradient, and `Matmul` of a transposed left
//! operand.
//!
//! A task owns a block of channels and a block of columns, and adds up one region after another. A
//! small result has too few such blocks, so its regions are dealt out in *shares*, whose sums are
//! then added in order. Regions and shares depend on the shapes alone.

use super::blocking::{Blocking, Threads};
use super::panels::{Cut, Panels};
use super::patches::{Part, Stage};
use super::product::Gemm;
use super::tile::{Block, Left, Sums, TALL};
use crate::product::sums::reduce_splits;
use crate::product::tasks::{block as block_of, unravel};
use crate::routine::Routine;
use crate::scratch::Carver;
use crate::{Cpu, Fault};

const MAX_POSITIONS: usize = 192;
/// Shares are added until there are this many tasks, or until their sums take this many floats.
const MAX_SHARES: usize = 64;
const MAX_SHARE_SUMS: usize = 512 << 10;
/// Threads are not given fewer terms than this.
const MIN_TERMS: usize = 8 * TALL;
/// The sums that one task adds up across the shares.
const MERGED_SUMS: usize = 2048;

pub(super) struct OverPositions {
    product: Gemm,
    threads: Threads,
    blocking: Blocking,
    shares: usize,
    share_regions: usize,
    thread_scratch: usize,
}

impl OverPositions {
    pub fn new(product: Gemm, cpu: Cpu) -> Self {
        let threads = Threads::new(&product, cpu);
        let mut blocking = Blocking::new(&product, |_| MAX_POSITIONS);
        let blocks = |blocking: &Blocking| {
            product.matrices * blocking.channel_blocks(&product) * blocking.column_blocks(&product)
        };
        let shares = (MAX_SHARES / blocks(&blocking)).min(MAX_SHARE_SUMS / result_len(&product));
        let share_regions = blocking.regions.count().div_ceil(shares.max(1)).max(2);
        let shares = blocking.regions.count().div_ceil(share_regions);
        while shares * blocks(&blocking) < threads.tasks() {
            let can_halve = blocking.channels > 1 && blocking.terms() >= 2 * MIN_TERMS;
            let by_columns = !can_halve || blocking.terms() < blocking.columns;
            if !(by_columns && blocking.shrink_columns(&product)) {
                if !can_halve {
                    break;
                }
                blocking.channels = blocking.channels.div_ceil(2);
            }
        }
        let mut routine =
            Self { product, threads, blocking, shares, share_regions, thread_scratch: 0 };
        routine.thread_scratch = Carver::measure(|carver| routine.carve(carver));
        routine
    }

    fn carve<'a>(&self, carver: &mut Carver<'a>) -> (Stage<'a>, Panels<'a>, &'a mut [usize]) {
        let Self { product, blocking, .. } = self;
        (
            Stage::new(product, &blocking.largest(), carver),
            Panels::new(product, [1, blocking.regions.size(), blocking.columns], carver),
            carver.take(blocking.terms()),
        )
    }

    /// The sums of all shares but the first, which goes straight to the result.
    fn carve_shares<'a>(&self, carver: &mut Carver<'a>) -> &'a mut [f32] {
        carver.take((self.shares - 1) * result_len(&self.product))
    }

    fn multiply(
        &self,
        operands: &[&[u8]],
        result: &mut [f32],
        later_shares: &mut [f32],
        scratch: &mut [u8],
    ) {
        let Self { product, blocking, .. } = self;
        let (len, width, phase) = (result.len(), product.columns(), &blocking.phase);
        let (result, later_shares) = (Sums::new(result), Sums::new(later_shares));
        let counts = [
            product.matrices,
            self.shares,
            blocking.column_blocks(product),
            blocking.channel_blocks(product),
        ];
        self.threads.at_hand().for_each(counts.iter().product(), scratch, &|index, scratch| {
            let (mut stage, mut panels, sum_rows) = self.carve(&mut Carver::new(scratch));
            let [matrix, share, columns, channels] = unravel(index, counts);
            let [x, dy] = product.factors(operands, matrix);
            let channels = block_of(channels, blocking.channels, product.group_channels);
            let regions = block_of(share, self.share_regions, blocking.regions.count());
            let sums = if share == 0 { result } else { later_shares.skip((share - 1) * len) };
            let sums = sums.skip(matrix * (len / product.matrices) + channels.start * width);
            let rows = phase.taps.scaled(product.group_channels * width).with_channels(width);
            for columns in product.runs(block_of(columns, blocking.columns, width)) {
                for index in regions.clone() {
                    let region = blocking.regions.get(index, phase.positions());
                    let first = phase.rows.at(region.start).first;
                    let cut = Cut {
                        taps: &[0],
                        depth: first..first + region.len(),
                        columns: columns.clone(),
                    };
                    let part = Part {
                        maps: &phase.maps,
                        region,
                        channels: channels.clone(),
                        columns: columns.clone(),
                    };
                    let sum_rows = &*rows.list(part.term_counts(product), sum_rows);
                    let patches = stage.gather(product, x, &part);
                    let block = Block {
                        lanes: product.lanes,
                        left: Left {
                            values: patches.values,
                            rows: patches.terms,
                            steps: patches.positions,
                        },
                        right: panels.get(product, dy, &cut, sum_rows.len()),
                        sums: sums.skip(columns.start),
                        sum_rows,
                        columns: columns.len(),
                        accumulate: index > regions.start,
                    };
                    // SAFETY: the tables come from grids, and tasks own disjoint sums.
                    unsafe { block.run(product.machine) };
                }
            }
        });
    }
}

fn result_len(product: &Gemm) -> usize {
    product.matrices * product.taps * product.group_channels * product.columns()
}

impl Routine for OverPositions {
    fn name(&self) -> &'static str {
        self.product.name()
    }

    fn scratch_bytes(&self) -> usize {
        Carver::measure(|carver| self.carve_shares(carver))
            + self.threads.scratch(self.thread_scratch)
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let (mut carver, result) = (Carver::new(scratch), bytemuck::cast_slice_mut(results[0]));
        let later_shares = self.carve_shares(&mut carver);
        let scratch = carver.take(self.threads.scratch(self.thread_scratch));
        self.multiply(operands, result, later_shares, scratch);
        reduce_splits(self.threads.at_hand(), MERGED_SUMS, result, later_shares);
        Ok(())
    }
}
