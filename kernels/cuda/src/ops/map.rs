//! Elementwise programs, and their column sums.

use bitgrad_ir::{Output, Program, Shape, Type};

use super::program::Code;
use super::{Request, reduce};
use crate::launch::{RUN, THREADS};
use crate::{Launch, Routine, Slot, Source};

const MAP: &str = include_str!("../../cu/map.cu");

/// Enough to fill any GPU. It is not the GPU's own number, so that sums depend on shapes alone.
const SUMMING_BLOCKS: usize = 1024;

pub(super) fn map(shape: Shape, program: &Program, request: &Request) -> Routine {
    if program.has_sums() {
        return with_sums(shape, program, request);
    }
    let (shape, inputs) = flattened(shape, request).unwrap_or((shape, request.operands.to_vec()));
    let code = Code::map(program, shape, &inputs);
    // Left to choose, the assembler spills some of so many results to fit one more block.
    let kernel = if program.outputs.len() > 8 { "Map<Program, 1>" } else { "Map<Program, 0>" };
    let source = code.define_in(Source::new("map", &[MAP], kernel));
    let (rows, columns) = (shape.rows(), shape.columns());
    code.pass_to(Launch::for_runs(source, rows, columns).runs(rows, columns)).into()
}

/// The op as one long row, if nothing in it depends on where rows end.
fn flattened(shape: Shape, request: &Request) -> Option<(Shape, Vec<Type>)> {
    let flat = |ty: &Type| {
        let elements = ty.shape.elements();
        let fits = elements == 1 || (elements == shape.elements() && !ty.has_spare_bits());
        Type::new(ty.dtype, &[elements]).ok().filter(|_| fits)
    };
    let results: Vec<Type> = request.results.iter().map(flat).collect::<Option<_>>()?;
    Some((results[0].shape, request.operands.iter().map(flat).collect::<Option<_>>()?))
}

fn with_sums(shape: Shape, program: &Program, request: &Request) -> Routine {
    let (rows, columns) = (shape.rows(), shape.columns());
    let width = columns.div_ceil(RUN).clamp(1, THREADS / RUN);
    let (height, tiles) = (THREADS / width, columns.div_ceil(width * RUN));
    let most_slabs = SUMMING_BLOCKS.div_ceil(tiles.max(1));
    let slab_rows = rows.div_ceil(most_slabs).next_multiple_of(height).max(4 * height);
    let slabs = rows.div_ceil(slab_rows).max(1);

    let mut routine = Routine::default();
    let mut code = Code::map(program, shape, request.operands);
    let sums =
        || (0..).zip(&program.outputs).filter(|(_, output)| matches!(output, Output::ColumnSum(_)));
    for (index, _) in sums().filter(|_| slabs > 1) {
        code.outputs[index] = routine.temporary(slabs * request.results[index].bytes());
    }
    let widest = sums().map(|(index, _)| request.results[index].dtype.bits() / 8).max();
    let source = code.define_in(Source::new("map_with_sums", &[MAP], "MapWithSums<Program>"));
    let launch = Launch::new(source, [slabs * tiles, 1, 1])
        .shared(THREADS * RUN * widest.unwrap_or(0))
        .numbers([rows, slab_rows])
        .divisors([tiles, width])
        .numbers([height]);
    routine.push(code.pass_to(launch));
    for (index, _) in sums().filter(|_| slabs > 1) {
        let (dtype, from) = (request.results[index].dtype, code.outputs[index]);
        reduce::sum_slabs(&mut routine, dtype, [slabs, columns], from, Slot::Result(index));
    }
    routine
}
