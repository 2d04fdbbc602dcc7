//! Programs that use `f64`, which the machine's lanes of 32 bits cannot hold.
//!
//! Each register is a block of `f64`, which holds any element exactly, and each instruction is one
//! loop over its block. Column sums add row by row, as the reference's do.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;
use core::slice::{from_raw_parts, from_raw_parts_mut};

use bitgrad_ir::{
    Binary, DType, Instruction, MAX_OPERANDS, MAX_REGISTERS, Op, Output, Program, Register, Type,
    WORD_BITS,
};
use bytemuck::{cast_slice, cast_slice_mut};

use super::layout::Layout;
use crate::elements::{self, Run, Shared};
use crate::parallel::TASK_ELEMENTS;
use crate::routine::{Choice, Request, Routine};
use crate::scalar::{self, element, math};
use crate::simd::{Lanes, Vectorized, name_on};
use crate::{Cpu, Fault};

/// The most elements in a block. It is whole words of bits, so that no two tasks share one.
const BLOCK: usize = 512;

type Block = [f64; BLOCK];

pub(crate) fn choose(request: &Request) -> Choice {
    let Op::Map { shape, program } = request.op else { return Ok(None) };
    if shape.elements() == 0 || !program.uses_f64(request.operands) {
        return Ok(None);
    }
    let (dtypes, columns) = (program.register_dtypes(request.operands)?, shape.columns());
    let is_f64_sum = |output: &Output| dtypes[output.register()] == DType::F64;
    if !program.outputs.iter().filter(|it| matches!(it, Output::ColumnSum(_))).all(is_f64_sum) {
        return Ok(None);
    }
    let threads = if program.has_sums() { 1 } else { shape.elements().div_ceil(TASK_ELEMENTS) };
    Ok(Some(Box::new(DoubleMap {
        cpu: request.cpu.for_tasks(threads),
        program: program.clone(),
        blocks: dtypes.iter().map(|&dtype| Type::new(dtype, &[BLOCK])).collect::<Result<_, _>>()?,
        layouts: request.operands.iter().map(|ty| Layout::broadcast(ty, shape, columns)).collect(),
        in_place: request.in_place.into(),
        rows: shape.rows(),
        columns,
    })))
}

struct DoubleMap {
    cpu: Cpu,
    program: Program,
    /// For each register, a block of its own type.
    blocks: Vec<Type>,
    layouts: Vec<Layout>,
    in_place: Vec<Option<usize>>,
    rows: usize,
    columns: usize,
}

/// Some whole rows, or a part of one.
struct Area {
    rows: Range<usize>,
    columns: Range<usize>,
}

impl DoubleMap {
    fn block_rows(&self) -> usize {
        (BLOCK / self.columns).max(1)
    }

    fn row_parts(&self) -> usize {
        self.columns.div_ceil(BLOCK)
    }

    fn area(&self, block: usize) -> Area {
        let (row, column) =
            (block / self.row_parts() * self.block_rows(), block % self.row_parts() * BLOCK);
        Area {
            rows: row..self.rows.min(row + self.block_rows()),
            columns: column..self.columns.min(column + BLOCK),
        }
    }

    /// Calls `visit` with each run of a buffer's elements in the area, where it starts in the block,
    /// and its length.
    #[inline(always)]
    fn runs(
        &self,
        buffer: Shared,
        layout: &Layout,
        area: &Area,
        mut visit: impl FnMut(Run, usize, usize),
    ) {
        let (width, step) = (area.columns.len(), layout.column_step);
        let run = |row| {
            let first = layout.locate(row).0 + area.columns.start * step;
            Run { buffer: buffer.start(), first, step }
        };
        if layout.is_single() || layout.is_dense(self.columns) {
            return visit(run(area.rows.start), 0, area.rows.len() * width);
        }
        area.rows.clone().enumerate().for_each(|(line, row)| visit(run(row), line * width, width));
    }
}

impl Routine for DoubleMap {
    fn name(&self) -> &'static str {
        name_on!(self.cpu, "f64 map")
    }

    fn scratch_bytes(&self) -> usize {
        self.cpu.scratch_for_threads((1 + self.blocks.len()) * size_of::<Block>())
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let [mut inputs, mut outputs] = [[Shared::reading(&[]); MAX_OPERANDS]; 2];
        for ((place, result), output) in outputs.iter_mut().zip(results).zip(&self.program.outputs)
        {
            if let Output::ColumnSum(_) = output {
                result.fill(0);
            }
            *place = Shared::writing(result);
        }
        for ((place, operand), result) in inputs.iter_mut().zip(operands).zip(&self.in_place) {
            *place = result.map_or(Shared::reading(operand), |result| outputs[result]);
        }
        let blocks = self.rows.div_ceil(self.block_rows()) * self.row_parts();
        let per_task = TASK_ELEMENTS / BLOCK;
        let cpu = self.cpu.for_elements(2 * self.rows * self.columns * operands.len());
        cpu.for_each(blocks.div_ceil(per_task), scratch, &|task, scratch| {
            let blocks = task * per_task..blocks.min((task + 1) * per_task);
            let scratch = cast_slice_mut(scratch).as_chunks_mut().0;
            cpu.vectorized(Task { map: self, inputs: &inputs, outputs: &outputs, blocks, scratch });
        });
        Ok(())
    }
}

/// Its buffers fit the request, and no other task has its blocks or runs beside one with sums.
struct Task<'a> {
    map: &'a DoubleMap,
    inputs: &'a [Shared<'a>],
    outputs: &'a [Shared<'a>],
    blocks: Range<usize>,
    /// A stage for elements of other types, and then the registers.
    scratch: &'a mut [Block],
}

impl Vectorized for Task<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        let (map, program) = (self.map, &self.map.program);
        let (stage, registers) = self.scratch.split_first_mut().expect("there is a stage");
        // Where each register's elements lie: in its own block, or in an operand or a result.
        let mut places = [core::ptr::null_mut::<f64>(); MAX_REGISTERS];
        places.iter_mut().zip(registers).for_each(|(place, block)| *place = block.as_mut_ptr());
        let is_apart = map.in_place.iter().all(Option::is_none);
        let is_direct = |register: Register| is_apart && map.blocks[register].dtype == DType::F64;
        for block in self.blocks.clone() {
            let area = map.area(block);
            let len = area.rows.len() * area.columns.len();
            let first = area.rows.start * map.columns + area.columns.start;
            let within = |buffer: Shared| buffer.start().cast::<f64>().wrapping_add(first);
            for (input, layout) in map.layouts.iter().enumerate() {
                if is_direct(input) && layout.is_dense(map.columns) {
                    places[input] = within(self.inputs[input]);
                    continue;
                }
                // One element is spread once, over a whole block.
                if layout.is_single() && block > self.blocks.start {
                    continue;
                }
                let (ty, len) = (&map.blocks[input], if layout.is_single() { BLOCK } else { len });
                let is_wide = ty.dtype == DType::F64;
                let target = if is_wide { places[input] } else { stage.as_mut_ptr() }.cast();
                map.runs(self.inputs[input], layout, &area, |from, at, run| {
                    let run = if layout.is_single() { len } else { run };
                    // SAFETY: the run lies in the operand, and the area fits a block.
                    unsafe { elements::copy(layout.bits, from, Run::dense(target, at), run) }
                });
                // SAFETY: that is the input's own block.
                widen(ty, cast_slice(stage), unsafe { from_raw_parts_mut(places[input], len) });
            }
            for (output, &buffer) in program.outputs.iter().zip(self.outputs) {
                match *output {
                    Output::Store(register)
                        if register >= program.inputs && is_direct(register) =>
                    {
                        places[register] = within(buffer);
                    }
                    _ => {}
                }
            }
            // SAFETY: a place holds the area, and only its own instruction writes there.
            let read = |register: Register| unsafe { from_raw_parts(places[register], len) };
            for (target, &instruction) in (program.inputs..).zip(&program.instructions) {
                // SAFETY: no other register has that place, and an instruction reads earlier ones.
                let results = unsafe { from_raw_parts_mut(places[target], len) };
                execute(instruction, map.blocks[target].dtype, read, results);
            }
            for (output, &buffer) in program.outputs.iter().zip(self.outputs) {
                let (ty, values) = (&map.blocks[output.register()], read(output.register()));
                if let Output::ColumnSum(_) = output {
                    let (start, width) = (buffer.start().cast::<f64>(), area.columns.len());
                    // SAFETY: the result has an `f64` for each column, and this is the only thread.
                    let sums = unsafe { from_raw_parts_mut(start.add(area.columns.start), width) };
                    for row in values.chunks_exact(width) {
                        sums.iter_mut().zip(row).for_each(|(sum, term)| *sum += term);
                    }
                    continue;
                }
                if values.as_ptr() == within(buffer).cast_const() && is_direct(output.register()) {
                    continue;
                }
                narrow(ty, values, cast_slice_mut(stage));
                let source = if ty.dtype == DType::F64 { values } else { &stage[..] };
                let (source, bits) = (source.as_ptr().cast_mut().cast(), ty.dtype.bits());
                let ends_row = ty.is_packed() && area.columns.end == map.columns;
                map.runs(buffer, &Layout::full(bits, map.columns), &area, |to, at, len| {
                    // SAFETY: the run is this task's, with the rest of the word that ends its row.
                    unsafe {
                        elements::copy(bits, Run::dense(source, at), to, len);
                        if ends_row {
                            elements::clear_spare_bits(bits, to.buffer, to.first + len);
                        }
                    }
                });
            }
        }
    }
}

/// From the stage to a register, unless they are `f64` and went there directly.
#[inline(always)]
fn widen(ty: &Type, stage: &[u8], values: &mut [f64]) {
    match ty.dtype {
        DType::F64 => {}
        DType::F32 => {
            values.iter_mut().zip(cast_slice::<_, f32>(stage)).for_each(|(y, &x)| *y = x.into());
        }
        DType::Bool => {
            for (values, &word) in values.chunks_mut(WORD_BITS).zip(cast_slice::<_, u32>(stage)) {
                for (bit, value) in (0u32..).zip(values) {
                    *value = f64::from((word >> bit & 1).cast_signed());
                }
            }
        }
        _ => values.iter_mut().enumerate().for_each(|(at, y)| *y = element::read(ty, stage, at)),
    }
}

/// The inverse of [`widen`].
#[inline(always)]
fn narrow(ty: &Type, values: &[f64], stage: &mut [u8]) {
    match ty.dtype {
        DType::F64 => {}
        DType::F32 => {
            for (y, &x) in cast_slice_mut::<_, f32>(stage).iter_mut().zip(values) {
                *y = x as f32;
            }
        }
        DType::Bool => {
            for (word, values) in cast_slice_mut(stage).iter_mut().zip(values.chunks(WORD_BITS)) {
                let mut bits = 0u32;
                for (bit, &value) in (0u32..).zip(values) {
                    bits |= u32::from(value != 0.0) << bit;
                }
                *word = bits;
            }
        }
        _ => values.iter().enumerate().for_each(|(at, &x)| element::write(ty, stage, at, x)),
    }
}

/// [`scalar::evaluate`] on a block, with the common cases as loops that become vector code.
#[inline(always)]
fn execute<'a>(
    instruction: Instruction,
    dtype: DType,
    read: impl Fn(Register) -> &'a [f64],
    results: &mut [f64],
) {
    macro_rules! each {
        (|$($name:ident),+| $value:expr) => {{
            $(let $name = &read($name)[..results.len()];)+
            for at in 0..results.len() {
                $(let $name = $name[at];)+
                results[at] = $value;
            }
        }};
    }
    let truth = |is_true: bool| if is_true { 1.0 } else { 0.0 };
    match (instruction, dtype) {
        (Instruction::Unary(f, a), DType::F64) => math::of_doubles(f, read(a), results),
        (Instruction::Binary(Binary::Add, a, b), DType::F64) => each!(|a, b| a + b),
        (Instruction::Binary(Binary::Sub, a, b), DType::F64) => each!(|a, b| a - b),
        (Instruction::Binary(Binary::Mul, a, b), DType::F64) => each!(|a, b| a * b),
        (Instruction::Binary(Binary::Div, a, b), DType::F64) => each!(|a, b| a / b),
        (Instruction::Binary(Binary::Max, a, b), _) => {
            each!(|a, b| if a > b || a.is_nan() { a } else { b });
        }
        (Instruction::Binary(Binary::Min, a, b), _) => {
            each!(|a, b| if a < b || a.is_nan() { a } else { b });
        }
        (Instruction::Binary(Binary::Eq, a, b), _) => each!(|a, b| truth(a == b)),
        (Instruction::Binary(Binary::Ne, a, b), _) => each!(|a, b| truth(a != b)),
        (Instruction::Binary(Binary::Lt, a, b), _) => each!(|a, b| truth(a < b)),
        (Instruction::Binary(Binary::Le, a, b), _) => each!(|a, b| truth(a <= b)),
        (Instruction::Select(c, a, b), _) => each!(|c, a, b| if c != 0.0 { a } else { b }),
        (Instruction::Cast(_, a), DType::F64) => each!(|a| a),
        (Instruction::Cast(_, a), DType::F32) => each!(|a| f64::from(a as f32)),
        _ => {
            for (at, result) in results.iter_mut().enumerate() {
                *result = scalar::evaluate(instruction, dtype, |register| read(register)[at]);
            }
        }
    }
}
