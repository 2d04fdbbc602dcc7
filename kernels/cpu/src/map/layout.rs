//! Finds the elements of a broadcast value by the row and column of the op's shape.

use alloc::vec::Vec;

use bitgrad_ir::{Shape, Type, WORD_BITS};

use crate::elements::row_pitch;

/// Distances are in elements.
pub(super) struct Layout {
    /// The width of an element.
    pub bits: usize,
    /// 1, or 0 if a row repeats one element.
    pub column_step: usize,
    /// Between the rows of a stretch.
    pub row_step: usize,
    /// The size and step of each leading axis, innermost first, if rows are not evenly spaced. A
    /// stretch is a run along the first.
    axes: Vec<(usize, usize)>,
}

impl Layout {
    /// A value with an element for each position, in rows of `columns`.
    pub(super) fn full(bits: usize, columns: usize) -> Self {
        let row_step = if bits < 8 { columns.next_multiple_of(WORD_BITS / bits) } else { columns };
        Self { bits, column_step: 1, row_step, axes: Vec::new() }
    }

    /// `columns` is the shape's own count, unless the value is full or a single element.
    pub(super) fn broadcast(ty: &Type, shape: &Shape, columns: usize) -> Self {
        let (bits, elements) = (ty.dtype.bits(), ty.shape.elements());
        if elements == shape.elements() {
            return Self::full(bits, columns);
        }
        let column_step = usize::from(ty.shape.columns() == columns && elements > 1);
        let mut layout = Self { bits, column_step, row_step: 0, axes: Vec::new() };
        if ty.shape.rows() == 1 {
            return layout;
        }
        let own_sizes = ty.shape.iter().rev().chain(core::iter::repeat(&1));
        let mut pitch = row_pitch(ty);
        for (&size, &own) in shape.iter().rev().zip(own_sizes).skip(1).filter(|(n, _)| **n > 1) {
            let step = if own == 1 { 0 } else { pitch };
            pitch *= own;
            match layout.axes.last_mut() {
                Some((inner, inner_step)) if *inner * *inner_step == step => *inner *= size,
                _ => layout.axes.push((size, step)),
            }
        }
        layout.row_step = layout.axes[0].1;
        if layout.axes.len() == 1 {
            layout.axes.clear();
        }
        layout
    }

    pub(super) fn is_single(&self) -> bool {
        self.column_step == 0 && self.row_step == 0 && self.axes.is_empty()
    }

    /// Whether it has an element for each column, which all rows share.
    pub(super) fn is_row(&self) -> bool {
        self.column_step == 1 && self.row_step == 0 && self.axes.is_empty()
    }

    /// Whether it has an element for each row, which all columns share.
    pub(super) fn is_column(&self) -> bool {
        self.column_step == 0 && self.row_step == 1 && self.axes.is_empty()
    }

    /// Whether its elements follow each other as the positions do.
    pub(super) fn is_dense(&self, columns: usize) -> bool {
        self.column_step == 1 && self.row_step == columns && self.axes.is_empty()
    }

    /// Where a row starts, and how many rows its stretch has from there on.
    #[inline]
    pub(super) fn locate(&self, row: usize) -> (usize, usize) {
        let Some(&(stretch, _)) = self.axes.first() else {
            return (row * self.row_step, usize::MAX);
        };
        let (mut rest, mut start) = (row, 0);
        for &(size, step) in &self.axes {
            (rest, start) = (rest / size, start + rest % size * step);
        }
        (start, stretch - row % stretch)
    }
}
