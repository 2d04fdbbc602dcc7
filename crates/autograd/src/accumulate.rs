//! Adds up the shares of one gradient.
//!
//! The gradient of a slice or a gather is zero nearly everywhere. Expanding each would make a loop
//! over `x.at(1, t)` cost the whole of `x` at every step. So such shares stay sparse until they
//! have as many elements as `x`, and then one `ScatterAdd` expands them all. A table's rows
//! need never be expanded.

use std::collections::BTreeMap;

use bitgrad_ir::{Op, Type};

use crate::Tensor;
use crate::apply::apply;
use crate::rows::Rows;

/// So many sparse shares, or one that fills a part this large, are quicker to expand one by one.
const FEW: usize = 4;

/// What one use of a tensor adds to its gradient.
pub(crate) enum Share {
    Dense(Tensor),
    Sparse(Box<Sparse>),
}

/// Values at some of the `size` positions along an axis, and zeros elsewhere.
pub(crate) struct Sparse {
    pub values: Tensor,
    pub axis: usize,
    pub size: usize,
    pub positions: Positions,
}

pub(crate) enum Positions {
    /// As in `Op::Slice`.
    Strided { start: usize, step: usize },
    /// As in `Op::Gather`.
    Listed { indices: Tensor, batch: usize },
}

impl From<Tensor> for Share {
    fn from(tensor: Tensor) -> Self {
        Self::Dense(tensor)
    }
}

impl From<Sparse> for Share {
    fn from(sparse: Sparse) -> Self {
        Self::Sparse(Box::new(sparse))
    }
}

impl Share {
    pub fn to_dense(&self) -> Tensor {
        let &Sparse { ref values, axis, size, ref positions } = match self {
            Self::Dense(tensor) => return tensor.clone(),
            Self::Sparse(sparse) => &**sparse,
        };
        match *positions {
            Positions::Strided { start, step } => {
                apply(Op::Pad { axis, start, step, size }, &[values, &values.scalar_like(0.0)])
            }
            Positions::Listed { ref indices, batch } => {
                apply(Op::ScatterAdd { axis, batch, size }, &[&values.widened(), indices])
            }
        }
    }
}

impl Sparse {
    /// Whether it is the gradient of a lookup in a table.
    fn is_of_rows(&self) -> bool {
        matches!(self.positions, Positions::Listed { .. })
            && self.axis == 0
            && self.values.elements() > 0
    }

    /// How many leading axes have positions of their own, and the positions as one list behind them.
    fn flat_indices(&self) -> (usize, Tensor) {
        match self.positions {
            Positions::Strided { start, step } => {
                let len = self.values.dims()[self.axis];
                let indices: Vec<i32> = (0..len).map(|at| (start + at * step) as i32).collect();
                (0, Tensor::new(&indices, [len]).expect("the lengths agree"))
            }
            Positions::Listed { ref indices, batch } => {
                let (shared, own) = indices.dims().split_at(batch);
                (batch, indices.reshape([shared, &[own.iter().product()]].concat()))
            }
        }
    }
}

/// The gradient of one tensor, so far.
pub(crate) struct Accumulator {
    /// The gradient's. That of bits is whichever float type reaches them first.
    ty: Type,
    total: Option<Tensor>,
    sparse_shares: usize,
    waiting: Vec<Sparse>,
    waiting_elements: usize,
}

impl Accumulator {
    pub fn new(ty: Type) -> Self {
        Self { ty, total: None, sparse_shares: 0, waiting: Vec::new(), waiting_elements: 0 }
    }

    pub fn add(&mut self, share: Share) {
        self.sparse_shares += usize::from(matches!(share, Share::Sparse(_)));
        let elements = self.ty.shape.elements();
        match share {
            Share::Sparse(sparse)
                if (self.sparse_shares > FEW || sparse.is_of_rows())
                    && FEW * sparse.values.elements() < elements
                    && i32::try_from(sparse.size).is_ok() =>
            {
                self.waiting_elements += sparse.values.elements();
                self.waiting.push(*sparse);
                if self.waiting_elements >= elements {
                    self.expand_waiting();
                }
            }
            _ => self.add_dense(&share.to_dense()),
        }
    }

    /// The whole gradient, if it is that of a few rows. Nothing may be added afterwards.
    pub fn take_rows(&mut self) -> Option<Rows> {
        let are_few = FEW * self.waiting_elements < self.ty.shape.elements();
        if self.total.is_some() || !are_few || !self.waiting.iter().all(Sparse::is_of_rows) {
            return None;
        }
        let joined = self.join_waiting().pop()?;
        let values = joined.values.cast(self.ty.dtype);
        Some(Rows::merged(&joined.flat_indices().1, &values, joined.size))
    }

    pub fn finish(mut self) -> Tensor {
        self.expand_waiting();
        self.total.expect("an accumulator is made for a share")
    }

    fn add_dense(&mut self, share: &Tensor) {
        if !self.ty.dtype.is_float() {
            self.ty.dtype = share.dtype();
        }
        let share = share.cast(self.ty.dtype);
        self.total = Some(match self.total.take() {
            Some(earlier) => earlier + share,
            None => share,
        });
    }

    fn expand_waiting(&mut self) {
        for joined in self.join_waiting() {
            self.add_dense(&Share::from(joined).to_dense());
        }
    }

    /// The waiting shares, as one for each axis and number of leading axes.
    fn join_waiting(&mut self) -> Vec<Sparse> {
        let shape = self.ty.shape;
        let mut alike: BTreeMap<(usize, usize), [Vec<Tensor>; 2]> = BTreeMap::new();
        for sparse in std::mem::take(&mut self.waiting) {
            let (axis, (batch, list)) = (sparse.axis, sparse.flat_indices());
            let [values, indices] = alike.entry((axis, batch)).or_default();
            let flat = [&shape[..axis], &list.dims()[batch..], &shape[axis + 1..]].concat();
            values.push(sparse.values.reshape(flat));
            indices.push(list);
        }
        self.waiting_elements = 0;
        let join = |((axis, batch), [values, indices]): ((usize, usize), [Vec<Tensor>; 2])| {
            let positions = Positions::Listed { indices: Tensor::concat(&indices, batch), batch };
            Sparse { values: Tensor::concat(&values, axis), axis, size: shape[axis], positions }
        };
        alike.into_iter().map(join).collect()
    }
}
