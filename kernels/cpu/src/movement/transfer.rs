//! Copies a box of elements between two strided views.

use alloc::vec::Vec;

use bitgrad_ir::{MAX_RANK, Type, WORD_BITS};

use crate::Cpu;
use crate::elements::{self, Run, Shared, row_pitch};
use crate::parallel::TASK_ELEMENTS;
use crate::product::binary::transpose;

/// Where the positions of a box lie in a buffer, in elements. By default, all at its start.
#[derive(Clone, Copy, Default)]
pub(super) struct View {
    pub first: usize,
    pub steps: [usize; MAX_RANK],
}

impl View {
    pub(super) fn of(ty: &Type) -> Self {
        let (mut view, mut step) = (Self::default(), 1);
        for (axis, &size) in ty.shape.iter().enumerate().rev() {
            view.steps[axis] = step;
            step *= if axis + 1 == ty.shape.rank() { row_pitch(ty) } else { size };
        }
        view
    }

    pub(super) fn sliced(mut self, axis: usize, start: usize, step: usize) -> Self {
        self.first += start * self.steps[axis];
        self.steps[axis] *= step;
        self
    }

    pub(super) fn permuted(self, order: &[usize]) -> Self {
        let mut view = self;
        view.steps.iter_mut().zip(order).for_each(|(step, &axis)| *step = self.steps[axis]);
        view
    }
}

/// An axis of the box, and its step in the source and in the target.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    from: usize,
    to: usize,
}

impl Axis {
    const UNIT: Self = Self { size: 1, from: 0, to: 0 };
}

/// The box is cut into tiles of some `rows` by some `columns`.
pub(super) struct Transfer {
    operand: usize,
    bits: usize,
    first: (usize, usize),
    outer: Vec<Axis>,
    rows: Axis,
    columns: Axis,
    tile_rows: usize,
    tile_columns: usize,
}

impl Transfer {
    pub(super) fn new(operand: usize, bits: usize, sizes: &[usize], from: View, to: View) -> Self {
        let mut outer: Vec<Axis> = Vec::new();
        for (axis, &size) in sizes.iter().enumerate().filter(|(_, size)| **size > 1) {
            let (from, to) = (from.steps[axis], to.steps[axis]);
            let merged = outer.pop_if(|last| (last.from, last.to) == (size * from, size * to));
            outer.push(Axis { size: size * merged.map_or(1, |last| last.size), from, to });
        }
        let columns = outer.pop().unwrap_or(Axis::UNIT);
        // Where the source runs along another axis, a square tile uses all of each cache line.
        let (rows, tile_rows, tile_columns) = match outer.iter().position(|axis| axis.from == 1) {
            Some(axis) => (outer.remove(axis), WORD_BITS, WORD_BITS),
            None => (
                outer.pop().unwrap_or(Axis::UNIT),
                TASK_ELEMENTS.div_ceil(columns.size),
                TASK_ELEMENTS,
            ),
        };
        let (tile_rows, tile_columns) = (tile_rows.min(rows.size), tile_columns.min(columns.size));
        let first = (from.first, to.first);
        Self { operand, bits, first, outer, rows, columns, tile_rows, tile_columns }
    }

    /// # Safety
    /// The views lie within the operand and the result, which are naturally aligned.
    pub(super) unsafe fn run(&self, cpu: Cpu, operands: &[&[u8]], result: &mut [u8]) {
        let (source, target) = (Shared::reading(operands[self.operand]), Shared::writing(result));
        let down = self.rows.size.div_ceil(self.tile_rows);
        let across = self.columns.size.div_ceil(self.tile_columns);
        let tiles = self.outer.iter().map(|axis| axis.size).product::<usize>() * down * across;
        let tile_elements = self.tile_rows * self.tile_columns;
        let task_tiles = TASK_ELEMENTS.div_ceil(tile_elements);
        // Two packed tiles may share a word.
        let cpu = if self.bits < 8 { cpu.with_threads(1) } else { cpu };
        cpu.for_elements(tiles * tile_elements).for_each(
            tiles.div_ceil(task_tiles),
            &mut [],
            &|task, _| {
                for tile in task * task_tiles..tiles.min((task + 1) * task_tiles) {
                    let (row, column) =
                        (tile / across % down * self.tile_rows, tile % across * self.tile_columns);
                    let mut from = self.first.0 + row * self.rows.from + column * self.columns.from;
                    let mut to = self.first.1 + row * self.rows.to + column * self.columns.to;
                    let mut rest = tile / across / down;
                    for axis in self.outer.iter().rev() {
                        (from, to) =
                            (from + rest % axis.size * axis.from, to + rest % axis.size * axis.to);
                        rest /= axis.size;
                    }
                    let from = Run { buffer: source.start(), first: from, step: self.columns.from };
                    let to = Run { buffer: target.start(), first: to, step: self.columns.to };
                    let rows = self.tile_rows.min(self.rows.size - row);
                    let columns = self.tile_columns.min(self.columns.size - column);
                    // SAFETY: the tile lies in the box, and no other task has it.
                    unsafe { self.copy_tile(from, to, rows, columns) };
                }
            },
        );
    }

    /// # Safety
    /// As for [`elements::copy`], for each row of the tile whose first row is given.
    unsafe fn copy_tile(&self, from: Run, to: Run, rows: usize, columns: usize) {
        let target_row = |row: usize| Run { first: to.first + row * self.rows.to, ..to };
        if self.bits == 1 && self.rows.from == 1 {
            let mut words = [0; WORD_BITS];
            for (column, word) in words[..columns].iter_mut().enumerate() {
                let from = Run::dense(from.buffer, from.first + column * from.step);
                // SAFETY: that is a column of the tile, which is at most a word tall.
                unsafe { elements::copy(1, from, Run::dense((&raw mut *word).cast(), 0), rows) };
            }
            words = transpose(words);
            for (row, word) in words[..rows].iter_mut().enumerate() {
                let from = Run::dense((&raw mut *word).cast(), 0);
                // SAFETY: that is a row of the tile, which is at most a word wide.
                unsafe { elements::copy(1, from, target_row(row), columns) };
            }
            return;
        }
        #[cfg(feature = "std")]
        if self.rows.from == 1 && to.step == 1 && [rows, columns] == [WORD_BITS; 2] {
            match self.bits {
                // SAFETY: the caller's promise.
                32 => return unsafe { transpose_tile::<u32>(from, to, self.rows.to) },
                // SAFETY: the caller's promise.
                64 => return unsafe { transpose_tile::<u64>(from, to, self.rows.to) },
                _ => {}
            }
        }
        for row in 0..rows {
            let from = Run { first: from.first + row * self.rows.from, ..from };
            // SAFETY: the caller's promise.
            unsafe { elements::copy(self.bits, from, target_row(row), columns) };
        }
    }
}

/// Goes by way of a dense copy, since lines that lie a power of two apart push each other out of
/// the cache.
///
/// # Safety
/// As for [`Transfer::copy_tile`], of a whole square tile whose columns are dense in the source, and
/// whose rows are dense and `pitch` apart in the target.
#[cfg(feature = "std")]
unsafe fn transpose_tile<T: Copy + Default>(from: Run, to: Run, pitch: usize) {
    type Line<T> = [T; WORD_BITS];
    let line =
        |run: Run, at: usize| run.buffer.cast::<T>().wrapping_add(run.first + at).cast::<Line<T>>();
    let mut tile = [[T::default(); WORD_BITS]; WORD_BITS];
    for (column, values) in tile.iter_mut().enumerate() {
        // SAFETY: that is a column of the tile.
        *values = unsafe { line(from, column * from.step).read() };
    }
    for row in 0..WORD_BITS {
        // SAFETY: that is a row of the tile.
        let values = unsafe { &mut *line(to, row * pitch) };
        values.iter_mut().zip(&tile).for_each(|(value, column)| *value = column[row]);
    }
}
