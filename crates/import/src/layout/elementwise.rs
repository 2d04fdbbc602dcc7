//! Ops that take their operands in whatever layout they have.

use bitgrad_autograd::Result;

use super::size::Size;
use super::view::{Kind, View};
use super::writer::Writer;
use crate::graph::{Binary, Math, Op, Reduction, Value};
use crate::limits::damaged;

/// Operands that broadcast as the file's do, and the layout of their result.
pub(super) struct Aligned {
    pub values: Vec<Value>,
    /// The operand whose layout the result has.
    lead: View,
    shape: Vec<Option<Size>>,
}

impl Writer {
    pub fn map(&self, op: impl Into<Op>, x: &View) -> View {
        x.with_value(self.call(op, &[x.value]))
    }

    pub fn cast(&self, x: &View, kind: Kind) -> View {
        x.with_value(self.converted(x.value, x.kind.dtype(), kind.dtype())).with_kind(kind)
    }

    /// An op on operands that broadcast, as in NumPy.
    pub fn zip(&self, op: Math, operands: &[&View], kind: Kind) -> Result<View> {
        let aligned = self.aligned(operands)?;
        Ok(self.result(self.call(op, &aligned.values), &aligned, kind))
    }

    /// One whose result is of the first operand's kind.
    pub fn binary(&self, function: Binary, a: &View, b: &View) -> Result<View> {
        self.zip(Math::Binary(function), &[a, b], a.kind)
    }

    pub fn reduce(&self, reduction: Reduction, x: &View, axes: &[usize]) -> Result<View> {
        let x = self.shuffled(x, None)?;
        let positions: Vec<_> =
            axes.iter().filter_map(|&axis| Some(x.position(axis)? as i32)).collect();
        if positions.is_empty() {
            return Ok(x);
        }
        let op = Math::Reduce { reduction, axes: Some(positions), keepdims: false };
        Ok(reduced(self.map(op, &x), axes))
    }

    /// An op along one axis, which keeps its size. `op` gets its position, counted from the end.
    pub fn scan(&self, op: impl Fn(i32) -> Math, x: &View, axis: usize) -> Result<View> {
        let (x, position) = self.along(x, axis)?;
        let rank = x.order.len() + usize::from(x.is_batched);
        Ok(self.map(op(position as i32 - rank as i32), &x))
    }

    /// The axis stays, with size 1.
    pub fn arg_max(&self, x: &View, axis: usize, smallest: bool) -> Result<View> {
        let positions = self.scan(|axis| Math::ArgMax { axis, smallest }, x, axis)?;
        Ok(reduced(positions, &[axis]).with_kind(Kind::INDEX))
    }

    /// In the layout of the operand that is dearest to rearrange.
    fn aligned(&self, operands: &[&View]) -> Result<Aligned> {
        self.aligned_with(self.lead(operands.iter().copied()), operands)
    }

    /// In the layout of the operand at `first`.
    pub(super) fn aligned_with(&self, first: usize, operands: &[&View]) -> Result<Aligned> {
        let rank = operands.iter().map(|x| x.rank()).max().unwrap_or(0);
        let operands: Vec<_> = operands.iter().map(|x| x.with_rank(rank)).collect();
        let shape = (0..rank).map(|axis| common(&operands, axis)).collect::<Result<Vec<_>>>()?;
        let is_one = |size: &Option<Size>| size.as_ref().is_some_and(Size::is_one);
        let order = operands[first].order_with((0..rank).filter(|&axis| !is_one(&shape[axis])));
        let is_batched = operands.iter().any(|x| x.is_batched);
        let shuffle = operands[first].shuffle.clone();
        // An open axis may be 1, which cannot be shuffled.
        let shuffle = shuffle.filter(|_| operands.iter().all(|x| x.known(rank - 1).is_some()));
        let value = |(at, x): (usize, &View)| {
            // Tensors broadcast over leading axes by themselves, so a bias stays a vector.
            let is_whole = at == first || x.is_batched;
            let leading = order.iter().take_while(|&&axis| !is_whole && x.shape[axis].is_one());
            let x = self.shuffled(x, shuffle.as_ref())?;
            Ok(self.reordered(&x, &order[leading.count()..])?.value)
        };
        let values = operands.iter().enumerate().map(value).collect::<Result<_>>()?;
        let lead = View { order, is_batched, shuffle, ..operands[first].clone() };
        Ok(Aligned { values, lead, shape })
    }

    pub(super) fn result(&self, value: Value, aligned: &Aligned, kind: Kind) -> View {
        let View { order, is_batched, shuffle, .. } = aligned.lead.clone();
        View { shuffle, ..self.view(value, kind, aligned.shape.clone(), order, is_batched) }
    }

    /// The operand that is dearest to rearrange. Of equals, one that has left the file's order did
    /// so for a convolution, and another is likely to follow.
    pub(super) fn lead<'a>(&self, operands: impl IntoIterator<Item = &'a View>) -> usize {
        let operands: Vec<_> = operands.into_iter().collect();
        let weight = |&at: &usize| {
            let x = &operands[at];
            let axes = x.shape.iter().filter(|size| !size.is_one()).count();
            (axes > 0, self.origin(x.value), axes, !x.order.is_sorted())
        };
        (0..operands.len()).rev().max_by_key(weight).expect("there is an operand")
    }
}

/// The size to which an axis broadcasts, unless that is known only when the model is traced.
pub(super) fn common(operands: &[View], axis: usize) -> Result<Option<Size>> {
    let sizes = || operands.iter().map(|x| &x.shape[axis]).filter(|size| !size.is_one());
    let mut known = sizes().filter(|size| size.known().is_some());
    match (known.next(), sizes().next()) {
        (Some(first), _) if known.all(|size| size == first) => Ok(Some(first.clone())),
        (Some(_), _) => {
            let shapes: Vec<_> = operands.iter().map(|x| Size::list(&x.shape)).collect();
            Err(damaged(format!("the shapes {} do not broadcast", shapes.join(" and "))))
        }
        (None, Some(first)) => Ok(sizes().all(|size| size == first).then(|| first.clone())),
        (None, None) => Ok(Some(Size::ONE)),
    }
}

/// The view of a value that has lost these axes.
pub(super) fn reduced(mut x: View, axes: &[usize]) -> View {
    x.order.retain(|axis| !axes.contains(axis));
    axes.iter().for_each(|&axis| x.shape[axis] = Size::ONE);
    x
}
