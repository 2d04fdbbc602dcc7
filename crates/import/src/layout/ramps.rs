//! Gathers that only spell out a reshape.
//!
//! `mask[arange(batch)[:, None], arange(length)]` is the mask itself. As a gather along the batch it
//! would seem to mix the samples, and the model could be packed for one batch size alone.

use bitgrad_autograd::Result;
use bitgrad_layers::layers::Merge;

use super::size::Size;
use super::view::View;
use super::writer::{Origin, Writer};
use crate::graph::{Binary, Length, Math, Movement, Op, Value};

/// How many ops are looked through.
const MAX_DEPTH: usize = 10;

/// Integers that start at 0, and rise by a stride along each axis that has a length here.
type Ramp = Vec<Option<Slope>>;

#[derive(Clone)]
struct Slope {
    len: Size,
    stride: Size,
}

impl Writer {
    /// The result of a gather, if its positions count up from 0 in row-major order.
    pub(super) fn gather_in_order(&self, x: &View, axis: usize, at: &View) -> Result<Option<View>> {
        let Some(ramp) = self.ramp_of(at) else { return Ok(None) };
        let (mut lengths, mut total) = (vec![Size::ONE; at.rank()], Size::ONE);
        for own in (0..at.rank()).rev() {
            let slope = at.position(own).and_then(|position| ramp[position].clone());
            let Some(Slope { len, stride }) = slope else { continue };
            let Some(next) = total.times(&len).filter(|_| stride == total) else { return Ok(None) };
            (lengths[own], total) = (len, next);
        }
        let around = |middle: &[Size]| [&x.shape[..axis], middle, &x.shape[axis + 1..]].concat();
        let taken = self.slice(x, axis, [&0i64.into(), &total], 1)?;
        self.expand(&self.reshape(&taken, &around(&lengths))?, &around(&at.shape)).map(Some)
    }

    /// Whether its elements are known to count up from 0.
    pub(super) fn is_ramp(&self, x: &View) -> bool {
        self.ramp_of(x).is_some()
    }

    fn ramp_of(&self, x: &View) -> Option<Ramp> {
        let is_plain = !x.is_batched && x.shuffle.is_none() && !self.is_constant(x);
        is_plain.then(|| self.ramp(x.value, MAX_DEPTH))?.filter(|ramp| ramp.len() == x.order.len())
    }

    fn ramp(&self, value: Value, depth: usize) -> Option<Ramp> {
        if self.origin(value) == Origin::Constants {
            return self.constant_ramp(value);
        }
        let (op, operands) = self.producer(value)?;
        let ramp = |value| self.ramp(value, depth.checked_sub(1)?);
        match op {
            Op::Math(Math::Iota) => Some(vec![Some(Slope {
                len: self.size_of(operands[0], depth)?,
                stride: Size::ONE,
            })]),
            Op::Movement(Movement::Expand(_)) => ramp(operands[0]),
            Op::Movement(Movement::Arrange(axes)) => {
                let own = ramp(operands[0])?;
                Some(axes.iter().map(|&axis| own.get(axis?)?.clone()).collect())
            }
            Op::Movement(Movement::Slice {
                axis,
                start: Length::Fixed(start),
                stop: Length::Fixed(stop),
                step: 1,
            }) if stop == start + 1 => ramp(self.stacked_part(operands[0], axis, start)?),
            Op::Math(Math::Binary(Binary::Add)) => sum(ramp(operands[0])?, ramp(operands[1])?),
            Op::Math(Math::Binary(Binary::Multiply)) => {
                let (factor, other) = (0..2)
                    .find_map(|at| Some((self.size_of(operands[1 - at], depth)?, operands[at])))?;
                let mut scaled = ramp(other)?;
                for slope in scaled.iter_mut().flatten() {
                    slope.stride = slope.stride.times(&factor)?;
                }
                Some(scaled)
            }
            _ => None,
        }
    }

    /// Zeros, or `0, 1, 2..` along one axis.
    fn constant_ramp(&self, value: Value) -> Option<Ramp> {
        let tensor = self.scanned(value).ok()?;
        let (numbers, len) = (tensor.as_slice::<i32>().ok()?, tensor.size());
        if numbers.iter().all(|&number| number == 0) {
            return Some(vec![None; tensor.rank()]);
        }
        let slope =
            |&size: &usize| (size == len).then(|| Slope { len: len.into(), stride: Size::ONE });
        let counts_up = tensor.shape().contains(&len) && numbers.iter().copied().eq(0..len as i32);
        counts_up.then(|| tensor.shape().iter().map(slope).collect())
    }

    /// One part of a concatenation along an axis that all its parts have only just been given.
    fn stacked_part(&self, value: Value, axis: usize, at: i64) -> Option<Value> {
        let (Op::Math(Math::Merge(Merge::Concatenate(joined))), parts) = self.producer(value)?
        else {
            return None;
        };
        let is_single = |&part: &Value| matches!(self.producer(part), Some((Op::Movement(Movement::Arrange(axes)), _)) if axes[axis].is_none());
        let is_stack = joined == axis as i32 && parts.iter().all(is_single);
        parts.get(usize::try_from(at).ok().filter(|_| is_stack)?).copied()
    }

    /// The size that a scalar holds, if it is a product of the sizes of axes.
    fn size_of(&self, value: Value, depth: usize) -> Option<Size> {
        if self.origin(value) == Origin::Constants {
            let scalar = self.evaluated(value).ok().filter(|tensor| tensor.rank() == 0)?;
            return usize::try_from(*scalar.as_slice::<i32>().ok()?.first()?).ok().map(Size::from);
        }
        let part = |value| self.size_of(value, depth.checked_sub(1)?);
        match self.producer(value)? {
            _ if self.is_length(&Size::symbol(value)) => Some(Size::symbol(value)),
            (Op::Math(Math::Binary(Binary::Multiply)), parts) => {
                part(parts[0])?.times(&part(parts[1])?)
            }
            _ => None,
        }
    }
}

/// Of two that broadcast, unless both rise along one axis.
fn sum(a: Ramp, b: Ramp) -> Option<Ramp> {
    let (mut longer, shorter) = if a.len() < b.len() { (b, a) } else { (a, b) };
    for (own, other) in longer.iter_mut().rev().zip(shorter.into_iter().rev()) {
        if other.is_some() && std::mem::replace(own, other).is_some() {
            return None;
        }
    }
    Some(longer)
}
