//! A part of an operand as it is stored, and the two ways of moving it: widening and transposing.

use core::ops::Range;

use bitgrad_ir::{DType, Type, WORD_BITS};

use super::microkernel::{MAX_LANES, Microkernels, Vector};

/// Rows and columns of an operand of `F32`, `F16`, `BF16` or codes. They lie within `bytes`.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    bytes: &'a [u8],
    dtype: DType,
    row_bytes: usize,
    rows: usize,
    first_column: usize,
    columns: usize,
}

/// Puts the element `(i, j)` at `i * row_step + j / panel * panel_step + j % panel`.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    pub row_step: usize,
    pub panel_step: usize,
}

impl<'a> Matrix<'a> {
    /// All axes but the last are rows.
    pub fn new(ty: &Type, bytes: &'a [u8]) -> Self {
        let alignment = if ty.is_packed() { WORD_BITS } else { ty.dtype.bits() } / 8;
        assert!(bytes.len() == ty.bytes() && bytes.as_ptr().addr().is_multiple_of(alignment));
        let (rows, columns) = (ty.shape.rows(), ty.shape.columns());
        Self { bytes, dtype: ty.dtype, row_bytes: ty.row_bytes(), rows, first_column: 0, columns }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// `count` rows, at least one, from `first` and `step` apart.
    #[inline]
    pub fn rows_by(self, first: usize, step: usize, count: usize) -> Self {
        assert!(count > 0 && first + (count - 1) * step < self.rows);
        let bytes = &self.bytes[first * self.row_bytes..];
        let step = if count == 1 { 1 } else { step };
        Self { bytes, row_bytes: self.row_bytes * step, rows: count, ..self }
    }

    #[inline]
    pub fn rows(self, rows: Range<usize>) -> Self {
        self.rows_by(rows.start, 1, rows.len())
    }

    #[inline]
    pub fn skip_rows(self, count: usize) -> Self {
        self.rows(count..self.rows)
    }

    #[inline]
    pub fn columns(self, columns: Range<usize>) -> Self {
        assert!(columns.start < columns.end && columns.end <= self.columns);
        Self { first_column: self.first_column + columns.start, columns: columns.len(), ..self }
    }

    /// For `F32`, the elements from the first on, and the distance between rows.
    #[inline]
    pub fn in_place(&self) -> Option<(&'a [f32], usize)> {
        let values = || &bytemuck::cast_slice(self.bytes)[self.first_column..];
        (self.dtype == DType::F32).then(|| (values(), self.row_bytes / size_of::<f32>()))
    }

    /// Its elements, if they are `F32` and lie in rows of `width` with nothing between them.
    pub fn as_one_run(&self, width: usize) -> Option<&'a [f32]> {
        let (values, step) = self.in_place()?;
        (step == width && self.columns == width).then_some(values)
    }

    /// Like [`Matrix::in_place`], but other types are widened into `spare`.
    pub fn floats(&self, kernels: Microkernels, spare: &'a mut [f32]) -> (&'a [f32], usize) {
        self.in_place().unwrap_or_else(|| {
            self.copy(kernels, spare, self.columns);
            (spare, self.columns)
        })
    }

    /// Widens to rows that are `step` apart. It may overwrite up to a vector behind each row.
    #[inline]
    pub fn copy(&self, kernels: Microkernels, to: &mut [f32], step: usize) {
        let is_one_run = step == self.columns
            && self.dtype.bits() >= 8
            && self.row_bytes * 8 == self.columns * self.dtype.bits();
        let run = Self { rows: 1, columns: self.rows * self.columns, ..*self };
        let placement = Placement { row_step: step, panel_step: kernels.nr() };
        kernels.widen(if is_one_run { &run } else { self }, to, placement);
    }
}

/// Reads a few vectors of integer codes from each row of a matrix in turn.
pub(super) struct Rows<'a> {
    matrix: Matrix<'a>,
    /// As a constant. It need only have the codes' width, unless that is 4.
    dtype: DType,
    sign: u32,
    /// Where the next row starts.
    start: usize,
}

impl<'a> Rows<'a> {
    #[inline(always)]
    pub fn new(matrix: Matrix<'a>, dtype: DType) -> Self {
        let is_signed = if dtype.bits() == 4 { dtype } else { matrix.dtype }.is_signed();
        let sign = u32::from(is_signed) << (dtype.bits() - 1);
        Self { matrix, dtype, sign, start: 0 }
    }

    /// Spare lanes get any codes.
    ///
    /// # Safety
    /// The processor has `V`, and there is another row. Several vectors must be whole, and start on
    /// a byte.
    #[inline(always)]
    pub unsafe fn next<V: Vector, const VECTORS: usize>(&mut self) -> [V; VECTORS] {
        let Self { matrix: Matrix { bytes, first_column, columns, .. }, sign, start, .. } = *self;
        let (bits, len) = (self.dtype.bits(), V::LANES * self.dtype.bits() / 8);
        let first = first_column * bits;
        self.start += self.matrix.row_bytes;
        // SAFETY: the caller vouches for the columns, and what lies past them is checked here.
        unsafe {
            let row = bytes.as_ptr().add(start);
            if VECTORS == 1 && (!first.is_multiple_of(8) || start + first / 8 + len > bytes.len()) {
                return [V::from_fields(gather_fields(row, bits, first, columns), 0, bits, sign);
                    _];
            }
            let mut vectors = [V::splat(0.0); VECTORS];
            for (index, vector) in vectors.iter_mut().enumerate() {
                let (from, offset) = (row.add(first / 8), index * len);
                // Vectors share a word, which is the least that can be broadcast as it is loaded.
                *vector = if len < 4 && (VECTORS * len).is_multiple_of(4) {
                    let word = u32::from_le(from.cast::<u32>().add(offset / 4).read_unaligned());
                    V::from_fields(word.into(), offset % 4 * 8, bits, sign)
                } else {
                    load_fields(from.add(offset), bits, sign)
                };
            }
            vectors
        }
    }
}

/// Converts to `f32` and stores whole vectors, in ascending order. Spare lanes get zeros.
///
/// # Safety
/// The processor has `V`.
#[inline(always)]
pub(super) unsafe fn widen<V: Vector>(from: &Matrix, to: &mut [f32], placement: Placement) {
    let (panel, last) = (V::NR_VECTORS * V::LANES, from.columns.next_multiple_of(V::LANES) - 1);
    let corner = last / panel * placement.panel_step + last % panel;
    assert!(placement.panel_step >= panel);
    assert!((from.rows - 1) * placement.row_step + corner < to.len());
    // SAFETY: the last vector fits, so all do. Each arm is compiled for its own type.
    unsafe {
        match from.dtype {
            DType::F16 => widen_rows::<V>(from, DType::F16, to, placement),
            DType::BF16 => widen_rows::<V>(from, DType::BF16, to, placement),
            DType::Bit => widen_rows::<V>(from, DType::Bit, to, placement),
            DType::F32 => widen_rows::<V>(from, DType::F32, to, placement),
            dtype => {
                assert!(dtype.is_narrow_integer());
                match dtype.bits() {
                    2 => widen_rows::<V>(from, DType::U2, to, placement),
                    4 => widen_rows::<V>(from, DType::U4, to, placement),
                    _ => widen_rows::<V>(from, DType::U8, to, placement),
                }
            }
        }
    }
}

/// An unsigned `dtype` stands for every integer type of its width.
#[inline(always)]
unsafe fn widen_rows<V: Vector>(from: &Matrix, dtype: DType, to: &mut [f32], placement: Placement) {
    let Matrix { bytes, row_bytes, rows, first_column, columns, .. } = *from;
    let (panel, end) = (V::NR_VECTORS * V::LANES, first_column + columns);
    let sign = u32::from(from.dtype.is_signed()) << (dtype.bits() - 1);
    let (mut row, mut start) = (bytes.as_ptr(), to.as_mut_ptr());
    for _ in 0..rows {
        let (mut column, mut to) = (first_column, start);
        // SAFETY: a matrix lies within its bytes, and `widen` has checked the target.
        unsafe {
            while column + panel <= end {
                for v in 0..V::NR_VECTORS {
                    load::<V>(row, dtype, sign, column + v * V::LANES, V::LANES)
                        .store(to.add(v * V::LANES));
                }
                (column, to) = (column + panel, to.wrapping_add(placement.panel_step));
            }
            while column < end {
                load::<V>(row, dtype, sign, column, V::LANES.min(end - column)).store(to);
                (column, to) = (column + V::LANES, to.add(V::LANES));
            }
        }
        (row, start) = (row.wrapping_add(row_bytes), start.wrapping_add(placement.row_step));
    }
}

/// The `count` elements of a row from `column` on, in the first lanes. `sign` is the sign bit of a
/// narrow integer, or 0.
#[inline(always)]
unsafe fn load<V: Vector>(
    row: *const u8,
    dtype: DType,
    sign: u32,
    column: usize,
    count: usize,
) -> V {
    let mut lanes = [0u32; MAX_LANES];
    // SAFETY: only the elements named, or the words that hold them, are read.
    unsafe {
        match dtype {
            DType::F16 | DType::BF16 => {
                let (mut halves, mut padded) = (row.cast::<u16>().add(column), [0; MAX_LANES]);
                if count < V::LANES {
                    padded.as_mut_ptr().copy_from_nonoverlapping(halves, count);
                    halves = padded.as_ptr();
                }
                if dtype == DType::F16 {
                    return V::load_f16(halves);
                }
                for (i, lane) in lanes[..V::LANES].iter_mut().enumerate() {
                    *lane = u32::from(*halves.add(i)) << 16;
                }
            }
            DType::Bit => {
                let (word, shift) = (row.cast::<u32>().add(column / WORD_BITS), column % WORD_BITS);
                let mut bits = u32::from_le(*word) >> shift;
                if shift + count > WORD_BITS {
                    bits |= u32::from_le(*word.add(1)) << (WORD_BITS - shift);
                }
                for (i, lane) in lanes[..V::LANES].iter_mut().enumerate() {
                    *lane = if i < count { bits >> i << 31 | 1f32.to_bits() } else { 0 };
                }
            }
            DType::U2 | DType::U4 | DType::U8 => {
                let bits = dtype.bits();
                let (first, len) = (column * bits, V::LANES * bits);
                if count < V::LANES || !(first | len).is_multiple_of(8) {
                    return V::from_fields(gather_fields(row, bits, first, count), 0, bits, sign);
                }
                return load_fields(row.add(first / 8), bits, sign);
            }
            _ if count < V::LANES => return V::load_first(row.cast::<f32>().add(column), count),
            _ => return V::load(row.cast::<f32>().add(column)),
        }
        V::load(lanes.as_ptr().cast())
    }
}

/// A whole vector of fields, which start on a byte.
#[inline(always)]
unsafe fn load_fields<V: Vector>(from: *const u8, bits: usize, sign: u32) -> V {
    let mut bytes = [0; MAX_LANES];
    // SAFETY: the caller vouches for the fields, and the array holds a vector of the widest.
    unsafe {
        bytes.as_mut_ptr().copy_from_nonoverlapping(from, V::LANES * bits / 8);
        V::from_fields(u128::from_le_bytes(bytes), 0, bits, sign)
    }
}

/// The `count` fields from the bit `first` on, in the low bits, and then zeros.
#[inline(never)]
unsafe fn gather_fields(row: *const u8, bits: usize, first: usize, count: usize) -> u128 {
    (0..count).rev().fold(0, |fields, index| {
        let bit = first + index * bits;
        // SAFETY: that byte holds one of the fields.
        let byte = unsafe { *row.add(bit / 8) };
        fields << bits | u128::from(byte >> (bit % 8) & u8::MAX >> (8 - bits))
    })
}

/// Fills one panel: sets `to[j * panel + i]` to `from[i * step + j]`, for up to a panel of rows.
///
/// # Safety
/// The processor has `V`.
#[inline(always)]
pub(super) unsafe fn transpose<V: Vector>(
    from: &[f32],
    step: usize,
    [rows, columns]: [usize; 2],
    to: &mut [f32],
) {
    let panel = V::NR_VECTORS * V::LANES;
    assert!(rows <= panel && (rows - 1) * step + columns <= from.len());
    assert!(columns * panel <= to.len());
    let [square_rows, square_columns] = [rows, columns].map(|len| len - len % V::SQUARE);
    for i in (0..square_rows).step_by(V::SQUARE) {
        for j in (0..square_columns).step_by(V::SQUARE) {
            // SAFETY: the square lies within the bounds asserted above.
            unsafe {
                let to = to.as_mut_ptr().add(j * panel + i);
                V::transpose(from.as_ptr().add(i * step + j), step, to, panel);
            }
        }
    }
    for i in if square_columns == columns { square_rows } else { 0 }..rows {
        for j in if i < square_rows { square_columns } else { 0 }..columns {
            to[j * panel + i] = from[i * step + j];
        }
    }
}
