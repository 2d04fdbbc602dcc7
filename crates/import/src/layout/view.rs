//! A file's tensor, and where the graph has its elements.

use std::rc::Rc;

use bitgrad_autograd::{DType, Result};

use super::size::Size;
use crate::graph::Value;
use crate::limits::damaged;

/// What the elements are, as far as it matters to their arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Float,
    Bool,
    /// The least and the greatest of its type.
    Integer([i32; 2]),
}

impl Kind {
    pub const INDEX: Self = Self::Integer([i32::MIN, i32::MAX]);

    /// The type of the graph's value. Codes of up to 16 bits are floats, as quantizers give them.
    pub fn dtype(self) -> DType {
        match self {
            Self::Float | Self::Integer([_, ..=0xffff]) => DType::F32,
            Self::Integer(_) => DType::I32,
            Self::Bool => DType::Bool,
        }
    }
}

#[derive(Clone, PartialEq)]
pub(crate) struct View {
    pub(super) value: Value,
    pub kind: Kind,
    /// As the file sees it.
    pub shape: Vec<Size>,
    /// The file's axes in the order in which the value has them. Those left out have size 1.
    pub(super) order: Vec<usize>,
    /// Whether the value has the batch in front of those.
    pub(super) is_batched: bool,
    /// For each position along the last axis, the file's position that it holds. An image is
    /// flattened as it lies, and the weights that meet it are shuffled to match.
    pub(super) shuffle: Option<Rc<[i32]>>,
}

impl View {
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// An axis that may count from the end.
    pub fn axis(&self, axis: i64) -> Result<usize> {
        Self::axis_among(axis, self.rank())
    }

    pub fn axis_among(axis: i64, rank: usize) -> Result<usize> {
        let resolved = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis });
        let inside = resolved.ok().filter(|&axis| axis < rank);
        inside.ok_or_else(|| damaged(format!("there is no axis {axis} among {rank}")))
    }

    /// The size of an axis, if it is known.
    pub fn known(&self, axis: usize) -> Option<usize> {
        usize::try_from(self.shape.get(axis)?.known()?).ok()
    }

    /// Whether it is known to have one element.
    pub fn is_scalar(&self) -> bool {
        self.shape.iter().all(Size::is_one)
    }

    /// Where the value has one of the file's axes.
    pub(super) fn position(&self, axis: usize) -> Option<usize> {
        Some(self.order.iter().position(|&own| own == axis)? + usize::from(self.is_batched))
    }

    /// Its order, with these axes too. A missing one goes in front of the first that follows it.
    pub(super) fn order_with(&self, axes: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut order = self.order.clone();
        for axis in axes {
            if !order.contains(&axis) {
                order.insert(order.iter().position(|&own| own > axis).unwrap_or(order.len()), axis);
            }
        }
        order
    }

    /// With axes of size 1 in front, up to this rank.
    pub fn with_rank(&self, rank: usize) -> Self {
        let added = rank.saturating_sub(self.rank());
        let shape = [vec![Size::ONE; added], self.shape.clone()].concat();
        Self { shape, order: self.order.iter().map(|axis| axis + added).collect(), ..self.clone() }
    }

    /// The same value, read as another kind with the same dtype.
    pub fn with_kind(&self, kind: Kind) -> Self {
        Self { kind, ..self.clone() }
    }

    /// Another value of this shape and layout.
    pub(super) fn with_value(&self, value: Value) -> Self {
        Self { value, ..self.clone() }
    }
}
