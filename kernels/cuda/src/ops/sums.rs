//! Column sums, of a map or of an epilogue: `cu/sums.cu`.

use bitgrad_ir::{DType, Output, Program, Shape, Type};

use super::program::Code;
use super::{Request, names};
use crate::launch::{RUN, THREADS};
use crate::{Launch, Routine, Slot, Source};

pub(super) const SUMS: &str = include_str!("../../cu/sums.cu");

// As in `cu/sums.cu`.
pub(super) const BAND_ROWS: usize = 32;
const BAND_LANES: usize = 8;

/// The slabs that a thread of `AddSlabs` takes.
const THREAD_SLABS: usize = 16;

pub(super) fn map(shape: Shape, program: &Program, request: &Request) -> Routine {
    let code = Code::map(program, shape, request.operands);
    let source = code.define_in(Source::new("map_with_sums", &[], "MapWithSums<Program>"));
    add_slabs(code.pass_to(in_bands(source, shape)).into(), program, shape, request.results)
}

/// A launch whose first argument is the `Bands` of a matrix.
pub(super) fn in_bands(source: Source, shape: Shape) -> Launch {
    let (rows, runs) = (shape.rows(), shape.columns().div_ceil(RUN));
    // A tile is four bands high or more, so that slabs are few, and wider only for want of rows.
    let band_runs = THREADS / BAND_LANES;
    let widest = band_runs / rows.div_ceil(BAND_ROWS).next_power_of_two().min(4);
    let width = runs.next_power_of_two().min(widest);
    let (bands, tiles, warp_runs) = (band_runs / width, runs.div_ceil(width), width.min(4));
    Launch::new(source, [rows.div_ceil(bands * BAND_ROWS).max(1) * tiles, 1, 1])
        .summing([bands * BAND_ROWS, width * RUN])
        .numbers([rows, bands])
        .divisors([tiles, warp_runs, width / warp_runs])
}

/// The routine's last launch leaves a row of each sum for each slab of rows. This adds those up.
pub(super) fn add_slabs(
    mut routine: Routine,
    program: &Program,
    shape: Shape,
    results: &[Type],
) -> Routine {
    let tile = routine.launches.last().and_then(|launch| launch.summed_tile);
    let slabs = tile.map_or(1, |[rows, _]| shape.rows().div_ceil(rows));
    if slabs <= 1 {
        return routine;
    }
    let (summing, columns) = (routine.launches.len() - 1, shape.columns());
    for dtype in [DType::F32, DType::F64] {
        let is_own = |&index: &usize| {
            matches!(program.outputs[index], Output::ColumnSum(_)) && results[index].dtype == dtype
        };
        let sums: Vec<_> = (0..results.len()).filter(is_own).map(Slot::Result).collect();
        if sums.is_empty() {
            continue;
        }
        let place = |routine: &mut Routine, slabs: usize| -> Vec<Slot> {
            let bytes = slabs * columns * dtype.bits() / 8;
            sums.iter()
                .map(|&sum| if slabs == 1 { sum } else { routine.temporary(bytes) })
                .collect()
        };
        let (mut slabs, mut from) = (slabs, place(&mut routine, slabs));
        let partial = |slot| sums.iter().position(|&sum| sum == slot).map_or(slot, |at| from[at]);
        routine.launches[summing] = routine.launches[summing].clone().renamed(partial);

        let kernel = format!("AddSlabs<{}, {}, {THREAD_SLABS}>", names::number(dtype), sums.len());
        while slabs > 1 {
            let (parts, tiles) =
                (slabs.div_ceil(THREADS / RUN * THREAD_SLABS), columns.div_ceil(RUN));
            let (source, to) =
                (Source::new("add_slabs", &[SUMS], &kernel), place(&mut routine, parts));
            let launch = Launch::new(source, [parts * tiles, sums.len(), 1])
                .shared(THREADS * dtype.bits() / 8);
            let launch =
                from.iter().zip(&to).fold(launch, |it, (&from, &to)| it.reads(from).writes(to));
            routine.push(launch.numbers([slabs, columns]).divisors([tiles]));
            (slabs, from) = (parts, to);
        }
    }
    routine
}
