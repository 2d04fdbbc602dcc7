use core::fmt;
use core::ops::Deref;

use crate::{DType, TypeError, WORD_BITS};

/// The most axes that a tensor can have.
pub const MAX_RANK: usize = 8;

/// Far below `isize::MAX`, so that no byte count or offset of a valid shape can overflow.
const MAX_ELEMENTS: usize = if usize::BITS >= 64 { usize::MAX >> 20 } else { usize::MAX >> 5 };

/// An axis among `rank`, counted from the front. A negative one counts from the end.
pub fn resolve_axis(axis: impl Into<i64>, rank: usize) -> crate::Result<usize> {
    let axis = axis.into();
    let from_front = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis });
    from_front.ok().filter(|&axis| axis < rank).ok_or_else(|| {
        crate::Error::new(
            crate::ErrorKind::Shape,
            format_args!("there is no axis {axis} among {rank}"),
        )
    })
}

/// The sizes of a tensor's axes. Any product of them fits a `usize` with room to spare.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Shape {
    dims: [usize; MAX_RANK],
    rank: u8,
}

impl Shape {
    /// The shape with no axes and one element.
    pub const SCALAR: Self = Self { dims: [0; MAX_RANK], rank: 0 };

    /// Checks the rank and the element count.
    pub fn new(dims: &[usize]) -> Result<Self, TypeError> {
        require!(Shape: dims.len() <= MAX_RANK, "{dims:?} has more than {MAX_RANK} axes");
        let span = dims.iter().try_fold(1usize, |span, &dim| span.checked_mul(dim.max(1)));
        require!(Shape: span.is_some_and(|span| span <= MAX_ELEMENTS), "{dims:?} is too large");
        let mut shape = Self { dims: [0; MAX_RANK], rank: dims.len() as u8 };
        shape.dims[..dims.len()].copy_from_slice(dims);
        Ok(shape)
    }

    /// The shape with these runs of axes, one after another.
    pub fn join(parts: &[&[usize]]) -> Result<Self, TypeError> {
        Self::new(&parts.concat())
    }

    /// This shape with another size on one axis.
    pub fn with(&self, axis: usize, size: usize) -> Result<Self, TypeError> {
        require!(Shape: axis < self.rank(), "{self} has no axis {axis}");
        Self::join(&[&self[..axis], &[size], &self[axis + 1..]])
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.rank.into()
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.iter().product()
    }

    /// The size of the last axis; 1 for a scalar.
    pub fn columns(&self) -> usize {
        self.last().copied().unwrap_or(1)
    }

    /// The product of all axes but the last.
    pub fn rows(&self) -> usize {
        self[..self.rank().saturating_sub(1)].iter().product()
    }

    /// The one of `shapes` that all of them broadcast to: that of an elementwise op's result.
    pub fn common(shapes: impl Iterator<Item = Self> + Clone) -> Option<Self> {
        shapes.clone().find(|target| shapes.clone().all(|shape| shape.broadcasts_to(target)))
    }

    /// Whether repeating along missing leading axes and axes of size 1 can give `target`.
    pub fn broadcasts_to(&self, target: &Self) -> bool {
        self.rank <= target.rank
            && self
                .iter()
                .rev()
                .zip(target.iter().rev())
                .all(|(&from, &to)| from == to || from == 1)
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.dims[..self.rank()]
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &**self)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// All that is known of a value before it is computed. Values are contiguous and row-major.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Type {
    /// The element type.
    pub dtype: DType,
    /// The sizes of the axes.
    pub shape: Shape,
}

impl Type {
    /// Checks the shape.
    pub fn new(dtype: DType, dims: &[usize]) -> Result<Self, TypeError> {
        Ok(Self { dtype, shape: Shape::new(dims)? })
    }

    /// Whether several elements share a byte; see [`WORD_BITS`].
    pub fn is_packed(&self) -> bool {
        self.dtype.bits() < 8
    }

    /// Whether its rows are packed, and end inside a word.
    pub fn has_spare_bits(&self) -> bool {
        self.is_packed() && !(self.shape.columns() * self.dtype.bits()).is_multiple_of(WORD_BITS)
    }

    /// The bytes from one row (a run along the last axis) to the next.
    pub fn row_bytes(&self) -> usize {
        if self.is_packed() {
            (self.shape.columns() * self.dtype.bits()).div_ceil(WORD_BITS) * (WORD_BITS / 8)
        } else {
            self.shape.columns() * (self.dtype.bits() / 8)
        }
    }

    /// The bytes that a value of this type takes.
    pub fn bytes(&self) -> usize {
        self.shape.rows() * self.row_bytes()
    }

    /// One element of a value whose dtype has [codes](DType::codes).
    #[inline]
    pub fn code_at(&self, bytes: &[u8], row: usize, column: usize) -> i32 {
        let bit = column * self.dtype.bits();
        self.dtype.decode(u32::from(bytes[row * self.row_bytes() + bit / 8]) >> (bit % 8))
    }
}

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
