//! Elementwise programs.

use bitgrad_ir::{Program, Shape, Type};

use super::program::Code;
use super::{Request, sums};
use crate::{Launch, Routine, Source};

const MAP: &str = include_str!("../../cu/map.cu");

pub(super) fn map(shape: Shape, program: &Program, request: &Request) -> Routine {
    if program.has_sums() {
        return sums::map(shape, program, request);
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
