//! The loops. A task stages a region, and then makes its tiles of sums: NC columns, MC rows at a time.

use alloc::vec::Vec;
use core::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::depthwise;
use super::in_place::InPlace;
use super::microkernel::{Job, Line, MR, Microkernels, NR, Terms};
use super::packing::Packing;
use super::problem::Problem;
use super::staging::Staging;
use super::widened::Widened;
use crate::map::BoundEpilogue;
use crate::product::Sums;
use crate::product::tasks::block;
use crate::product::tiled::Tiled;
use crate::scratch::Carver;
use crate::simd::name_on;
use crate::{Buffer, Cpu, Fault, SharedBuffer};

/// The sums that go to the epilogue at once: a third of a first-level cache.
const TILE_SUMS: usize = 4096;

/// NC is a multiple of this, which is the widest microkernel's width.
const COLUMN_UNIT: usize = 4 * NR;

/// MC is a multiple of this, so that the epilogue can fold narrow rows into whole vectors.
const ROW_UNIT: usize = 2 * MR;

/// Shallow weights come in wider blocks, up to this size, so that results are written in long runs.
const SHALLOW_BYTES: usize = 16 << 10;

/// What it costs to finish one sum, in MACs.
const SUM_COST: u64 = 64;

/// A few microseconds, in MACs: less is not worth another thread.
const THREAD_COST: u64 = 2 << 20;

/// Spare tasks even out threads that start late.
const TASKS_PER_THREAD: usize = 4;

/// Threads share out columns before regions get smaller than this, as each reads all its weights.
const LEAST_ROWS: usize = 10 * MR;

/// Takes the rows, the columns and the sums of a finished tile, the distance between its rows, and
/// scratch. The columns start on a multiple of 32, and end on one or at the last column.
pub(super) type TileSink<'a> =
    dyn Fn(Range<usize>, Range<usize>, &mut [i32], usize, &mut [u8]) + Sync + 'a;

#[derive(Clone, Copy, Default)]
pub(super) struct SinkNeeds {
    pub scratch_bytes: usize,
    /// Whether it wants the bits of each sum as an `f32`. Converting in registers saves a pass.
    pub takes_floats: bool,
}

enum Method {
    Dot(Microkernels, Packing),
    /// With the bytes from a window's first cell to each tap's.
    Depthwise(Vec<usize>),
}

pub(super) struct IntegerGemm {
    /// With no more threads than the work is worth.
    cpu: Cpu,
    problem: Problem,
    staging: Staging,
    method: Method,
    widened: Option<Widened>,
    /// [`Staging::rows`], in bytes.
    rows: Vec<usize>,
    constant: Option<SharedBuffer>,
    /// Takes the place of packing them.
    in_place: Option<InPlace>,
    /// MC and NC.
    tile: [usize; 2],
    /// The spare columns on each side of a tile, for the panels of groups that straddle its edges.
    margin: usize,
    task_columns: usize,
    sink: SinkNeeds,
}

/// One thread's scratch.
struct ThreadScratch<'a> {
    staged: &'a mut [u8],
    cell_sums: &'a mut [i32],
    row_offsets: &'a mut [i32],
    sums: &'a mut [i32],
    panel: &'a mut [Line],
    in_place: &'a mut [Line],
    sink: &'a mut [u8],
    /// Whose `row_offsets` they are.
    group: Option<usize>,
}

impl IntegerGemm {
    pub fn new(
        cpu: Cpu,
        problem: Problem,
        constant: Option<&[u8]>,
        sink: SinkNeeds,
    ) -> Result<Self, Fault> {
        let (rows, columns, depth) = (problem.rows(), problem.columns(), problem.depth());
        // Fewer rows than a tile wait for memory instead.
        let sums = rows.max(2 * MR) as u64 * columns.next_multiple_of(NR) as u64;
        let worth = sums.saturating_mul(depth as u64 + SUM_COST) / THREAD_COST;
        let cpu = cpu.with_threads(worth.min(cpu.threads() as u64) as usize);
        let tasks = if cpu.threads() > 1 { cpu.threads() * TASKS_PER_THREAD } else { 1 };

        let is_grouped = problem.groups > 1 && !problem.is_depthwise();
        // Groups take turns with the row offsets, so their region is one tile.
        let region_rows =
            if is_grouped { LEAST_ROWS } else { rows.div_ceil(tasks).max(LEAST_ROWS) };
        let bits = problem.field_bits();
        let (staging, method) = if problem.is_depthwise() {
            let staging = Staging::new(&problem, Terms::U8, region_rows);
            let taps = staging.taps.iter().map(|tap| tap * staging.cell_bytes).collect();
            (staging, Method::Depthwise(taps))
        } else {
            let microkernels = Microkernels::new(cpu, bits);
            let staging = Staging::new(&problem, microkernels.terms, region_rows);
            let packing = Packing::new(&problem, &staging, microkernels.terms);
            (staging, Method::Dot(microkernels, packing))
        };

        let in_place = match (&method, constant) {
            (Method::Dot(microkernels, packing), Some(weights)) => {
                InPlace::new(cpu, &problem, (microkernels, packing), weights, staging.rows.len())
            }
            _ => None,
        };

        let task_columns =
            columns.div_ceil(tasks.div_ceil(staging.regions())).next_multiple_of(COLUMN_UNIT);
        let shallow = (SHALLOW_BYTES * 8 / bits as usize / depth).min(TILE_SUMS / ROW_UNIT);
        let wanted = (TILE_SUMS / staging.rows.len()).max(if is_grouped { 0 } else { shallow });
        let packs_tiles = in_place.as_ref().is_some_and(|it| !it.has_few_rows);
        let nc = if packs_tiles { 1 } else { (wanted / COLUMN_UNIT).max(1) } * COLUMN_UNIT;
        let nc = nc.min(task_columns).min(columns.next_multiple_of(NR));
        let mc = match staging.rows.len() * nc <= TILE_SUMS {
            true => staging.rows.len(),
            false => TILE_SUMS / nc / ROW_UNIT * ROW_UNIT,
        };
        let widened = match &method {
            Method::Dot(microkernels, packing) => Widened::new(microkernels, packing, mc),
            Method::Depthwise(_) => None,
        };
        let mut gemm = Self {
            cpu,
            rows: staging.rows.iter().map(|row| row * staging.cell_bytes).collect(),
            margin: if is_grouped && !problem.outputs.is_multiple_of(NR) { NR } else { 0 },
            problem,
            staging,
            method,
            widened,
            constant: None,
            in_place,
            tile: [mc, nc],
            task_columns,
            sink,
        };
        if let Some(weights) = constant.filter(|_| gemm.in_place.is_none()) {
            let cpu = cpu.with_threads(1);
            let mut packed = Buffer::zeroed(gemm.lines().saturating_mul(size_of::<Line>()))?;
            let mut scratch = Buffer::zeroed(cpu.scratch_for_threads(gemm.packing_bytes()))?;
            gemm.pack(cpu, weights, cast_slice_mut(&mut packed), &mut scratch);
            gemm.constant = Some(packed.shared());
        }
        Ok(gemm)
    }

    pub fn rows(&self) -> usize {
        self.problem.rows()
    }

    /// Those of the packed weights.
    fn lines(&self) -> usize {
        match &self.method {
            Method::Dot(_, packing) => packing.lines(&self.problem),
            Method::Depthwise(_) => depthwise::lines(&self.problem),
        }
    }

    fn packing_bytes(&self) -> usize {
        match &self.method {
            Method::Dot(_, packing) => packing.scratch_bytes(&self.problem),
            Method::Depthwise(_) => 0,
        }
    }

    fn pack(&self, cpu: Cpu, weights: &[u8], packed: &mut [Line], scratch: &mut [u8]) {
        match &self.method {
            Method::Dot(_, packing) => packing.pack(cpu, &self.problem, weights, packed, scratch),
            Method::Depthwise(_) => depthwise::pack(&self.problem, weights, packed),
        }
    }

    /// What a weight has beyond its field, which each row owes for each of its terms.
    fn weight_offset(&self) -> i32 {
        match &self.method {
            Method::Dot(_, packing) => packing.offset(),
            Method::Depthwise(_) => 0,
        }
    }

    fn stride(&self) -> usize {
        self.tile[1] + 2 * self.margin
    }

    fn shared<'a>(&self, carver: &mut Carver<'a>) -> &'a mut [Line] {
        carver.take(if self.constant.is_some() || self.in_place.is_some() {
            0
        } else {
            self.lines()
        })
    }

    fn thread_scratch<'a>(&self, carver: &mut Carver<'a>) -> ThreadScratch<'a> {
        let has_offsets = usize::from(self.weight_offset() != 0);
        ThreadScratch {
            staged: carver.take(self.staging.bytes()),
            cell_sums: carver.take(has_offsets * self.staging.cells()),
            row_offsets: carver.take_zeros(self.rows.len()),
            sums: carver.take(self.tile[0] * self.stride()),
            panel: carver.take(self.widened.as_ref().map_or(0, Widened::lines)),
            in_place: carver.take(self.in_place.as_ref().map_or(0, |it| it.lines(self.tile))),
            sink: carver.take(self.sink.scratch_bytes),
            group: None,
        }
    }

    /// Hands every sum to `sink` once.
    pub fn for_each_tile(&self, x: &[u8], weights: &[u8], scratch: &mut [u8], sink: &TileSink) {
        let mut carver = Carver::new(scratch);
        let (packed, scratch) = (self.shared(&mut carver), carver.rest());
        if !packed.is_empty() {
            self.pack(self.cpu, weights, packed, scratch);
        }
        let packed: &[Line] = self.constant.as_deref().map_or(packed, cast_slice);
        let (problem, [mc, nc]) = (&self.problem, self.tile);
        let splits = problem.columns().div_ceil(self.task_columns);
        self.cpu.for_each(self.staging.regions() * splits, scratch, &|task, scratch| {
            let own = &mut self.thread_scratch(&mut Carver::new(scratch));
            let region = self.staging.stage(self.cpu, problem, x, task / splits, own.staged);
            let matrix = region.start / (problem.rows() / problem.matrices);
            let packed = &packed[matrix * (packed.len() / problem.matrices)..];
            let all = block(task % splits, self.task_columns, problem.columns());
            for columns in all.clone().step_by(nc).map(|start| start..all.end.min(start + nc)) {
                if let Some(in_place) = self.in_place.as_ref().filter(|it| !it.has_few_rows) {
                    in_place.pack(weights, columns.clone(), own.in_place);
                }
                for rows in (0..region.len().div_ceil(mc)).map(|i| block(i, mc, region.len())) {
                    self.multiply((weights, packed), rows.clone(), columns.clone(), own);
                    let sums = &mut own.sums[self.margin..rows.len() * self.stride()];
                    let rows = region.start + rows.start..region.start + rows.end;
                    sink(rows, columns.clone(), sums, self.stride(), own.sink);
                }
            }
        });
    }

    /// One tile of the staged region.
    fn multiply(
        &self,
        (weights, packed): (&[u8], &[Line]),
        rows: Range<usize>,
        columns: Range<usize>,
        own: &mut ThreadScratch,
    ) {
        let (problem, stride) = (&self.problem, self.stride());
        let job = Job {
            terms: own.staged.as_ptr(),
            rows: &self.rows[rows.clone()],
            words: &[],
            panels: packed.as_ptr(),
            row_offsets: &[],
            to_floats: self.sink.takes_floats,
            short_words: 0,
            sums: own.sums[..rows.len() * stride].as_mut_ptr(),
            stride,
        };
        let (microkernels, packing) = match &self.method {
            Method::Dot(microkernels, packing) => (microkernels, packing),
            Method::Depthwise(taps) => {
                let (first, count) = (columns.start / NR, columns.len().div_ceil(NR));
                let panels =
                    packed[first * (1 + taps.len())..][..count * (1 + taps.len())].as_ptr();
                let job = Job {
                    terms: job.terms.wrapping_add(columns.start),
                    words: taps,
                    panels,
                    ..job
                };
                // SAFETY: the tables stay within the cells and their slack, and a row of the tile
                // has room for whole panels.
                return unsafe { depthwise::multiply(self.cpu, &job, count) };
            }
        };
        let pair = 2 * self.staging.coding.largest() * ((1 << packing.bits) - 1);
        let short_words = usize::from(u16::MAX) / (pair * 8 / packing.bits as usize);
        // A group's last panel runs into the next group's columns, which are written after it.
        for group in columns.start / problem.outputs..columns.end.div_ceil(problem.outputs) {
            let (start, inputs) = (group * problem.outputs, problem.inputs);
            if self.weight_offset() != 0 && own.group.replace(group) != Some(group) {
                let terms = (&*own.staged, group * inputs..(group + 1) * inputs);
                let offset = self.weight_offset();
                self.staging.window_sums(self.cpu, terms, offset, own.cell_sums, own.row_offsets);
            }
            let job = Job { row_offsets: &own.row_offsets[rows.clone()], short_words, ..job };
            if let Some(in_place) = self.in_place.as_ref().filter(|it| it.has_few_rows) {
                let job = (&job, &*own.staged, &mut *own.sums);
                return in_place.multiply(job, weights, columns, own.in_place);
            }
            // Only the first group can start in front of the tile, where the margin takes it.
            let first = columns.start.saturating_sub(start) / NR;
            let count = (columns.end - start).min(problem.outputs).div_ceil(NR) - first;
            let place = self.margin + start + first * NR - columns.start;
            assert!(place + count * NR <= stride);
            let panels = match self.in_place {
                Some(_) => &*own.in_place,
                None => &packed[(group * packing.panels + first) * packing.panel_lines()..],
            };
            let job = Job {
                terms: job.terms.wrapping_add(group * inputs * microkernels.terms.bytes()),
                words: &packing.words,
                panels: panels[..count * packing.panel_lines()].as_ptr(),
                sums: job.sums.wrapping_add(place),
                ..job
            };
            // SAFETY: the tables stay within the cells and their slack. The rest was checked above.
            unsafe {
                match self.widened.as_ref().filter(|_| Widened::pays(rows.len())) {
                    Some(widened) => widened.multiply(&job, count, own.panel),
                    None => microkernels.multiply(&job, count),
                }
            }
        }
    }
}

impl Tiled for IntegerGemm {
    fn name(&self) -> &'static str {
        match &self.method {
            Method::Dot(microkernels, _) => microkernels.name,
            Method::Depthwise(_) => name_on!(self.cpu, "integer depthwise"),
        }
    }

    fn scratch_bytes(&self) -> usize {
        let own = Carver::measure(|carver| self.thread_scratch(carver)).max(self.packing_bytes());
        Carver::measure(|carver| self.shared(carver))
            .saturating_add(self.cpu.scratch_for_threads(own))
    }

    fn run(&self, [x, weights]: [&[u8]; 2], epilogue: BoundEpilogue, scratch: &mut [u8]) {
        self.for_each_tile(x, weights, scratch, &|rows, columns, sums, stride, scratch| {
            let sums =
                if self.sink.takes_floats { Sums::F32(cast_slice(sums)) } else { Sums::I32(sums) };
            // SAFETY: each tile comes once.
            unsafe { epilogue.tile(rows, columns, sums, stride, scratch) }
        });
    }
}
