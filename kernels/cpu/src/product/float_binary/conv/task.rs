//! One lane group of tiles by one block of channels.

use core::array::from_fn;
use core::ops::Range;

use super::LutConv;
use super::output::Destination;
use super::tiling::{Indices, LaneGroup, Link, OUTSIDE, Tiling};
use crate::map::Epilogue;
use crate::product::float_binary::floats::Floats;
use crate::product::float_binary::microkernel::{KC, LANES, Line, Tables};
use crate::product::tasks::{block, unravel};
use crate::scratch::Carver;

/// The most channels that go to the destination at once.
const WRITE_CHANNELS: usize = 256;

pub(super) struct ConvTask<'a> {
    conv: &'a LutConv,
    floats: Floats<'a>,
    signs: &'a [u64],
    destination: &'a Destination<'a>,
    lane_group: &'a LaneGroup<'a>,
    group: usize,
    /// Among all target channels.
    channels: Range<usize>,
    /// The rows of the tiles that have been given sums so far.
    opened: usize,
    /// For each lane, the rows of the result that are written next and not yet prefetched.
    due: [Range<usize>; LANES],
    tables: &'a mut Tables,
    terms: &'a mut [Line; KC],
    widened: &'a mut [Line],
    /// A ring of the rows that are still being added to.
    sums: &'a mut [Line],
    /// Takes sums to the destination.
    outgoing: &'a mut [Line],
    scratch: &'a mut [u8],
}

/// A source position: its links along each axis, and its row of the operand in each lane.
struct SourcePosition<'a> {
    links: [&'a [Link]; 3],
    rows: Indices,
}

/// The lines of sums for one row of a tile, laid out `[position, channel]`.
fn row_lines(tiling: &Tiling) -> usize {
    tiling.spans[2].size * tiling.channels
}

/// One thread's scratch.
pub(super) struct ConvScratch<'a> {
    tables: &'a mut [Tables],
    terms: &'a mut [[Line; KC]],
    widened: &'a mut [Line],
    sums: &'a mut [Line],
    outgoing: &'a mut [Line],
    epilogue: &'a mut [u8],
}

impl<'a> ConvScratch<'a> {
    pub fn new(LutConv { tiling, epilogue, .. }: &LutConv, carver: &mut Carver<'a>) -> Self {
        Self {
            tables: carver.take(1),
            terms: carver.take(1),
            widened: carver.take(KC),
            sums: carver.take(tiling.open_rows() * row_lines(tiling)),
            outgoing: carver.take(tiling.spans[2].size * tiling.channels.min(WRITE_CHANNELS)),
            epilogue: carver.take(epilogue.as_ref().map_or(0, Epilogue::scratch_bytes)),
        }
    }
}

impl ConvTask<'_> {
    /// # Safety
    /// Concurrent calls on one destination have different indices.
    pub unsafe fn run(
        conv: &LutConv,
        index: usize,
        floats: Floats,
        signs: &[u64],
        destination: &Destination,
        scratch: &mut [u8],
    ) {
        let (tiling, targets) = (&conv.tiling, conv.weights.targets);
        let [lane_group, group, channels] = unravel(index, conv.task_counts());
        let channels = block(channels, tiling.channels, targets);
        let own = ConvScratch::new(conv, &mut Carver::new(scratch));
        let mut task = ConvTask {
            conv,
            floats,
            signs,
            destination,
            lane_group: &tiling.lane_group(lane_group),
            group,
            channels: group * targets + channels.start..group * targets + channels.end,
            opened: 0,
            due: from_fn(|_| 0..0),
            tables: &mut own.tables[0],
            terms: &mut own.terms[0],
            widened: own.widened,
            sums: own.sums,
            outgoing: own.outgoing,
            scratch: own.epilogue,
        };
        task.add_sources();
        let rows = tiling.spans[0].size * tiling.spans[1].size;
        task.open(rows);
        (rows - tiling.open_rows()..rows).for_each(|row| task.write(row));
    }

    /// Each source waits until the next is known, which is prefetched meanwhile.
    fn add_sources(&mut self) {
        let (lane_group, links) = (self.lane_group, &self.conv.links);
        let mut waiting = None;
        for z in lane_group.sources(0, &links[0]) {
            let planes = lane_group.extend(&lane_group.images(), 0, z[0].source);
            for y in lane_group.sources(1, &links[1]) {
                let lines = lane_group.extend(&planes, 1, y[0].source);
                for x in lane_group.sources(2, &links[2]) {
                    let rows = lane_group.extend(&lines, 2, x[0].source);
                    if rows.iter().any(|&row| row != OUTSIDE)
                        && let Some(source) =
                            waiting.replace(SourcePosition { links: [z, y, x], rows })
                    {
                        self.add_source(&source, &rows);
                    }
                }
            }
        }
        if let Some(source) = waiting {
            self.add_source(&source, &[OUTSIDE; LANES]);
        }
    }

    /// Adds a source position to the target of each of its taps.
    fn add_source(&mut self, SourcePosition { links, rows }: &SourcePosition, next: &Indices) {
        let LutConv { kernels, weights, tiling, .. } = self.conv;
        let ([_, height, width], open_rows) = (&tiling.spans, tiling.open_rows());
        let [z, y, _] = links.map(|links| links[links.len() - 1].target);
        self.open(z * height.size + y + 1);
        let portion = LANES.div_ceil(links.iter().map(|links| links.len()).product());

        for k_block in 0..weights.k_blocks() {
            let channels = block(k_block, KC, weights.sources);
            self.stage(rows, &channels);
            // Adding zeros changes no bit. A pool's gradient has them wherever no window reaches.
            if self.terms.iter().all(|line| line.iter().fold(0, |any, x| any | x.to_bits()) == 0) {
                continue;
            }
            let (next, first) =
                if channels.end < weights.sources { (rows, channels.end) } else { (next, 0) };
            let mut lanes = 0..LANES;
            for sweep in kernels.sweeps(channels.len()) {
                kernels.tabulate(self.terms, sweep, self.tables);
                for (z, y) in links[0].iter().flat_map(|z| links[1].iter().map(move |y| (z, y))) {
                    let row = (z.target * height.size + y.target) % open_rows;
                    for x in links[2] {
                        for lane in lanes.by_ref().take(portion) {
                            self.prefetch(lane, next[lane], first);
                        }
                        let tap = (z.tap * height.axis.size + y.tap) * width.axis.size + x.tap;
                        let signs =
                            &self.signs[weights.start(k_block, tap)..][self.channels.clone()];
                        let sums =
                            &mut self.sums[(row * width.size + x.target) * tiling.channels..];
                        kernels.accumulate(self.tables, sweep, signs, sums);
                    }
                }
            }
        }
    }

    /// Where a source channel of the group lies in a row of the operand.
    fn start(&self, row: usize, channel: usize) -> usize {
        (row * self.conv.groups + self.group) * self.conv.weights.sources + channel
    }

    /// Asks for a lane's next K block and, once for each source, for a place that it will write.
    fn prefetch(&mut self, lane: usize, row: usize, channel: usize) {
        if row != OUTSIDE {
            self.floats.prefetch(self.start(row, channel), KC.min(self.conv.weights.sources));
        }
        if channel == 0
            && let Some(row) = self.due[lane].next()
        {
            self.destination.prefetch(row, &self.channels);
        }
    }

    /// Fills the terms with these channels of each lane's row, and then zeros.
    fn stage(&mut self, rows: &Indices, channels: &Range<usize>) {
        let (parts, widened) = (channels.len().div_ceil(LANES), core::mem::take(&mut self.widened));
        let mut floats: [&[Line]; LANES] = [&[[0.0; LANES]; KC / LANES]; LANES];
        for ((floats, &row), spare) in
            floats.iter_mut().zip(rows).zip(widened.chunks_exact_mut(parts))
        {
            if row != OUTSIDE {
                *floats = self.floats.lines(self.start(row, channels.start), channels.len(), spare);
            }
        }
        let (terms, rest) = self.terms.split_at_mut(parts * LANES);
        self.conv.kernels.rows_to_lanes(&floats, terms);
        rest.fill([0.0; LANES]);
        self.widened = widened;
    }

    /// Gives sums to the rows below `end`, each in the place of a finished row.
    fn open(&mut self, end: usize) {
        let (open_rows, lines) = (self.conv.tiling.open_rows(), row_lines(&self.conv.tiling));
        while self.opened < end {
            if let Some(finished) = self.opened.checked_sub(open_rows) {
                self.write(finished);
            }
            self.sums[self.opened % open_rows * lines..][..lines].fill([0.0; LANES]);
            self.opened += 1;
            for (lane, rows) in self.lane_group.target_rows(self.opened.saturating_sub(open_rows)) {
                self.due[lane] = rows;
            }
        }
    }

    /// Turns a row of the tiles back into rows of channels, and hands those to the destination.
    fn write(&mut self, row: usize) {
        let LutConv { kernels, tiling, .. } = self.conv;
        let sums = &self.sums[row % tiling.open_rows() * row_lines(tiling)..];
        let positions = self.lane_group.extent[2];
        for first in self.channels.clone().step_by(WRITE_CHANNELS) {
            let columns = first..self.channels.end.min(first + WRITE_CHANNELS);
            let parts = columns.len().div_ceil(LANES);
            for x in 0..positions {
                let sums = &sums[x * tiling.channels + first - self.channels.start..];
                kernels.lanes_to_rows(
                    &sums[..parts * LANES],
                    &mut self.outgoing[x * parts..],
                    positions * parts,
                );
            }
            for (lane, rows) in self.lane_group.target_rows(row) {
                let sums = &self.outgoing[lane * positions * parts..];
                // SAFETY: tiles do not overlap, and neither do blocks of channels.
                unsafe {
                    self.destination.write(*kernels, rows, columns.clone(), sums, self.scratch)
                };
            }
        }
    }
}
