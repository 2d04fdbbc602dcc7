//! One team of patches by one block of channels.

use core::array::from_fn;
use core::ops::Range;

use super::Convolution;
use super::patches::{Indices, Link, OUTSIDE, Patches, Team};
use super::sink::Sink;
use crate::map::Epilogue;
use crate::product::float_binary::floats::Floats;
use crate::product::float_binary::tile::{DEPTH, LANES, Line, Tables};
use crate::product::tasks::{block, unravel};
use crate::scratch::Carver;

/// The most channels that go to the sink at once.
const WRITE_CHANNELS: usize = 256;

pub(super) struct Task<'a> {
    conv: &'a Convolution,
    floats: Floats<'a>,
    signs: &'a [u64],
    sink: &'a Sink<'a>,
    team: &'a Team<'a>,
    group: usize,
    /// Among all target channels.
    channels: Range<usize>,
    /// The rows of the patches that have been given sums so far.
    opened: usize,
    /// For each lane, the rows of the result that are written next and not yet prefetched.
    due: [Range<usize>; LANES],
    tables: &'a mut Tables,
    terms: &'a mut [Line; DEPTH],
    widened: &'a mut [Line],
    /// A ring of the rows that are still being added to.
    sums: &'a mut [Line],
    /// Takes sums to the sink.
    outgoing: &'a mut [Line],
    scratch: &'a mut [u8],
}

/// A source position: its links along each axis, and its row of the operand in each lane.
struct Source<'a> {
    links: [&'a [Link]; 3],
    rows: Indices,
}

/// The lines of sums for one row of a patch, laid out `[position, channel]`.
fn row_lines(patches: &Patches) -> usize {
    patches.spans[2].size * patches.channels
}

/// One thread's scratch.
pub(super) struct Room<'a> {
    tables: &'a mut [Tables],
    terms: &'a mut [[Line; DEPTH]],
    widened: &'a mut [Line],
    sums: &'a mut [Line],
    outgoing: &'a mut [Line],
    epilogue: &'a mut [u8],
}

impl<'a> Room<'a> {
    pub fn new(
        Convolution { patches, epilogue, .. }: &Convolution,
        carver: &mut Carver<'a>,
    ) -> Self {
        Self {
            tables: carver.take(1),
            terms: carver.take(1),
            widened: carver.take(DEPTH),
            sums: carver.take(patches.open_rows() * row_lines(patches)),
            outgoing: carver.take(patches.spans[2].size * patches.channels.min(WRITE_CHANNELS)),
            epilogue: carver.take(epilogue.as_ref().map_or(0, Epilogue::scratch_bytes)),
        }
    }
}

impl Task<'_> {
    /// # Safety
    /// Concurrent calls on one sink have different indices.
    pub unsafe fn run(
        conv: &Convolution,
        index: usize,
        floats: Floats,
        signs: &[u64],
        sink: &Sink,
        scratch: &mut [u8],
    ) {
        let (patches, targets) = (&conv.patches, conv.weights.targets);
        let [team, group, channels] = unravel(index, conv.task_counts());
        let channels = block(channels, patches.channels, targets);
        let room = Room::new(conv, &mut Carver::new(scratch));
        let mut task = Task {
            conv,
            floats,
            signs,
            sink,
            team: &patches.team(team),
            group,
            channels: group * targets + channels.start..group * targets + channels.end,
            opened: 0,
            due: from_fn(|_| 0..0),
            tables: &mut room.tables[0],
            terms: &mut room.terms[0],
            widened: room.widened,
            sums: room.sums,
            outgoing: room.outgoing,
            scratch: room.epilogue,
        };
        task.add_sources();
        let rows = patches.spans[0].size * patches.spans[1].size;
        task.open(rows);
        (rows - patches.open_rows()..rows).for_each(|row| task.write(row));
    }

    /// Each source waits until the next is known, which is prefetched meanwhile.
    fn add_sources(&mut self) {
        let (team, links) = (self.team, &self.conv.links);
        let mut waiting = None;
        for z in team.sources(0, &links[0]) {
            let planes = team.extend(&team.images(), 0, z[0].source);
            for y in team.sources(1, &links[1]) {
                let lines = team.extend(&planes, 1, y[0].source);
                for x in team.sources(2, &links[2]) {
                    let rows = team.extend(&lines, 2, x[0].source);
                    if rows.iter().any(|&row| row != OUTSIDE)
                        && let Some(source) = waiting.replace(Source { links: [z, y, x], rows })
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
    fn add_source(&mut self, Source { links, rows }: &Source, next: &Indices) {
        let Convolution { tile, weights, patches, .. } = self.conv;
        let ([_, height, width], open_rows) = (&patches.spans, patches.open_rows());
        let [z, y, _] = links.map(|links| links[links.len() - 1].target);
        self.open(z * height.size + y + 1);
        let portion = LANES.div_ceil(links.iter().map(|links| links.len()).product());

        for pass in 0..weights.passes() {
            let channels = block(pass, DEPTH, weights.sources);
            self.stage(rows, &channels);
            let (next, first) =
                if channels.end < weights.sources { (rows, channels.end) } else { (next, 0) };
            let mut lanes = 0..LANES;
            for sweep in tile.sweeps(channels.len()) {
                tile.tabulate(self.terms, sweep, self.tables);
                for (z, y) in links[0].iter().flat_map(|z| links[1].iter().map(move |y| (z, y))) {
                    let row = (z.target * height.size + y.target) % open_rows;
                    for x in links[2] {
                        for lane in lanes.by_ref().take(portion) {
                            self.prefetch(lane, next[lane], first);
                        }
                        let tap = (z.tap * height.axis.size + y.tap) * width.axis.size + x.tap;
                        let signs = &self.signs[weights.start(pass, tap)..][self.channels.clone()];
                        let sums =
                            &mut self.sums[(row * width.size + x.target) * patches.channels..];
                        tile.accumulate(self.tables, sweep, signs, sums);
                    }
                }
            }
        }
    }

    /// Where a source channel of the group lies in a row of the operand.
    fn start(&self, row: usize, channel: usize) -> usize {
        (row * self.conv.groups + self.group) * self.conv.weights.sources + channel
    }

    /// Asks for a lane's next pass and, once for each source, for a place that it will write.
    fn prefetch(&mut self, lane: usize, row: usize, channel: usize) {
        if row != OUTSIDE {
            self.floats.prefetch(self.start(row, channel), DEPTH.min(self.conv.weights.sources));
        }
        if channel == 0
            && let Some(row) = self.due[lane].next()
        {
            self.sink.prefetch(row, &self.channels);
        }
    }

    /// Fills the terms with these channels of each lane's row, and then zeros.
    fn stage(&mut self, rows: &Indices, channels: &Range<usize>) {
        let (parts, widened) = (channels.len().div_ceil(LANES), core::mem::take(&mut self.widened));
        let mut floats: [&[Line]; LANES] = [&[[0.0; LANES]; DEPTH / LANES]; LANES];
        for ((floats, &row), spare) in
            floats.iter_mut().zip(rows).zip(widened.chunks_exact_mut(parts))
        {
            if row != OUTSIDE {
                *floats = self.floats.lines(self.start(row, channels.start), channels.len(), spare);
            }
        }
        let (terms, rest) = self.terms.split_at_mut(parts * LANES);
        self.conv.tile.rows_to_lanes(&floats, terms);
        rest.fill([0.0; LANES]);
        self.widened = widened;
    }

    /// Gives sums to the rows below `end`, each in the place of a finished row.
    fn open(&mut self, end: usize) {
        let (open_rows, lines) = (self.conv.patches.open_rows(), row_lines(&self.conv.patches));
        while self.opened < end {
            if let Some(finished) = self.opened.checked_sub(open_rows) {
                self.write(finished);
            }
            self.sums[self.opened % open_rows * lines..][..lines].fill([0.0; LANES]);
            self.opened += 1;
            for (lane, rows) in self.team.target_rows(self.opened.saturating_sub(open_rows)) {
                self.due[lane] = rows;
            }
        }
    }

    /// Turns a row of the patches back into rows of channels, and hands those to the sink.
    fn write(&mut self, row: usize) {
        let Convolution { tile, patches, .. } = self.conv;
        let sums = &self.sums[row % patches.open_rows() * row_lines(patches)..];
        let positions = self.team.extent[2];
        for first in self.channels.clone().step_by(WRITE_CHANNELS) {
            let columns = first..self.channels.end.min(first + WRITE_CHANNELS);
            let parts = columns.len().div_ceil(LANES);
            for x in 0..positions {
                let sums = &sums[x * patches.channels + first - self.channels.start..];
                tile.lanes_to_rows(
                    &sums[..parts * LANES],
                    &mut self.outgoing[x * parts..],
                    positions * parts,
                );
            }
            for (lane, rows) in self.team.target_rows(row) {
                let sums = &self.outgoing[lane * positions * parts..];
                // SAFETY: patches do not overlap, and neither do blocks of channels.
                unsafe { self.sink.write(*tile, rows, columns.clone(), sums, self.scratch) };
            }
        }
    }
}
