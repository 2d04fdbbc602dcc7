//! Ops that select among their operands' elements, in the layout that those have.

use bitgrad_autograd::{Result, Tensor};
use bitgrad_layers::layers::Merge;

use super::size::Size;
use super::view::{Kind, View};
use super::writer::Writer;
use crate::graph::{
    Binary, Border, Coordinates, Filter, Length, Math, Movement, Op, Resize, Rules, Target,
};
use crate::limits::{damaged, unsupported};

impl Writer {
    /// Broadcasts it against a shape.
    pub fn expand(&self, x: &View, shape: &[Size]) -> Result<View> {
        let x = x.with_rank(shape.len());
        let wanted = [vec![Size::ONE; x.rank() - shape.len()], shape.into()].concat();
        let size = |(own, wanted): (&Size, &Size)| match (own.known(), wanted.known()) {
            (_, Some(1)) => Ok(Some(own.clone())),
            (Some(1), None | Some(0..)) | (None, Some(0..)) => Ok(Some(wanted.clone())),
            (Some(_), None) => Ok(Some(own.clone())),
            _ if own == wanted => Ok(Some(own.clone())),
            (None, None) => Ok(None),
            _ => {
                let (own, shape) = (Size::list(&x.shape), Size::list(shape));
                Err(damaged(format!("the shapes {own} and {shape} do not broadcast")))
            }
        };
        let sizes = x.shape.iter().zip(&wanted).map(size).collect::<Result<Vec<_>>>()?;
        let grows = |&axis: &usize| sizes[axis].as_ref() != Some(&x.shape[axis]);
        if !(0..x.rank()).any(|axis| grows(&axis)) {
            return Ok(x);
        }
        let x = self.arranged(&x, &x.order_with((0..x.rank()).filter(grows)))?;
        let mut operands = vec![x.value];
        let mut lengths = vec![Length::Fixed(1); usize::from(x.is_batched)];
        for &axis in &x.order {
            lengths.push(self.length(&wanted[axis], &mut operands)?);
        }
        let value = self.call(Movement::Expand(lengths), &operands);
        Ok(self.view(value, x.kind, sizes, x.order, x.is_batched))
    }

    /// By Python's rules. `step` is not 0.
    pub fn slice(&self, x: &View, axis: usize, bounds: [&Size; 2], step: i64) -> Result<View> {
        let limited = |number: i64| number.clamp(-i64::from(i32::MAX), i32::MAX.into());
        let [start, stop] = bounds.map(|at| at.known().map_or(at.clone(), |at| limited(at).into()));
        let step = limited(step);
        let reaches_end = stop == x.shape[axis] || stop.known() == Some(i32::MAX.into());
        if step == 1 && start.known() == Some(0) && reaches_end {
            return Ok(x.clone());
        }
        let (x, position) = self.along(x, axis)?;
        let len = match (x.shape[axis].known(), start.known(), stop.known()) {
            (Some(len), Some(start), Some(stop)) => Some(slice_len(len, start, stop, step).into()),
            _ => None,
        };
        let mut operands = vec![x.value];
        let (start, stop) =
            (self.length(&start, &mut operands)?, self.length(&stop, &mut operands)?);
        let value = self.moved(Movement::Slice { axis: position, start, stop, step }, &operands)?;
        Ok(self.resized(&x, value, axis, len))
    }

    /// Without so many cells at each end of an axis. A negative number counts as 0.
    pub fn crop(&self, x: &View, axis: usize, [before, after]: [i64; 2]) -> Result<View> {
        let stop = if after > 0 { -after } else { i64::MAX };
        self.slice(x, axis, [&before.max(0).into(), &stop.into()], 1)
    }

    /// There is a part, and the first has this axis.
    pub fn concat(&self, parts: &[View], axis: usize) -> Result<View> {
        // PyTorch writes an empty tensor of any rank as one of shape `[0]`.
        let is_empty = |x: &View| x.known(axis) == Some(0) || x.shape == [Size::from(0i64)];
        let kept: Vec<_> = parts.iter().filter(|x| !is_empty(x)).cloned().collect();
        let [first, _, ..] = &kept[..] else {
            return Ok(kept.first().unwrap_or(&parts[0]).clone());
        };
        let mut shape = first.shape.clone();
        for x in &kept {
            let differs =
                |at| x.known(at).zip(shape[at].known()).is_some_and(|(a, b)| a as i64 != b);
            if x.rank() != shape.len() || (0..x.rank()).any(|at| at != axis && differs(at)) {
                let (first, other) = (Size::list(&first.shape), Size::list(&x.shape));
                return Err(damaged(format!("cannot join {first} and {other} along axis {axis}")));
            }
            let known = shape.iter_mut().zip(&x.shape).filter(|(_, own)| own.known().is_some());
            known.for_each(|(size, own)| *size = own.clone());
        }
        let len = kept.iter().try_fold(0i64, |len, x| len.checked_add(x.shape[axis].known()?));
        let needed = (0..shape.len()).filter(|&at| at == axis || !shape[at].is_one());
        let order = kept[self.lead(&kept)].order_with(needed);
        let is_batched = kept.iter().any(|x| x.is_batched);
        let arranged = |x: &View| {
            let x = self.arranged(x, &order)?;
            if is_batched { self.batched(&x) } else { Ok(x) }
        };
        let kept = kept.iter().map(arranged).collect::<Result<Vec<_>>>()?;
        let position = kept[0].position(axis).expect("it was put in") as i32;
        let values: Vec<_> = kept.iter().map(|x| x.value).collect();
        let value = self.call(Math::Merge(Merge::Concatenate(position)), &values);
        Ok(self.resized(&View { shape, ..kept[0].clone() }, value, axis, len.map(Size::from)))
    }

    /// `borders` has the cells before and after each axis. `fill` is a number, or its own cells.
    pub fn pad(
        &self,
        x: &View,
        borders: &[(usize, usize)],
        fill: std::result::Result<f32, Border>,
    ) -> Result<View> {
        let padded = || (0..x.rank()).filter(|&axis| borders[axis] != (0, 0));
        if padded().next().is_none() {
            return Ok(x.clone());
        }
        let x = self.arranged(x, &x.order_with(padded()))?;
        let size = |(size, &(before, after)): (&Size, _)| match before + after {
            0 => Some(size.clone()),
            added => size.known().map(|size| size.saturating_add(added as i64).into()),
        };
        let shape = x.shape.iter().zip(borders).map(size).collect();
        let batch = x.is_batched.then_some((0, 0));
        let borders = batch.into_iter().chain(x.order.iter().map(|&axis| borders[axis])).collect();
        let op = match fill {
            Ok(value) => Movement::Pad { borders, value },
            Err(border) => Movement::Extend { borders, border },
        };
        Ok(self.view(self.call(op, &[x.value]), x.kind, shape, x.order, x.is_batched))
    }

    /// To a length, or by a factor.
    pub fn resize(
        &self,
        x: &View,
        axis: usize,
        target: std::result::Result<&Size, f32>,
        (coordinates, filter): (Coordinates, Filter),
    ) -> Result<View> {
        let (x, position) = self.along(x, axis)?;
        let mut operands = vec![x.value];
        let (target, len) = match target {
            Ok(len) => (Target::Length(self.length(len, &mut operands)?), Some(len.clone())),
            Err(factor) => {
                let len = x.known(axis).map(|old| ((old as f32 * factor) as usize).into());
                (Target::Factor(factor), len)
            }
        };
        let resize = Resize { axis: position, target, coordinates, filter };
        Ok(self.resized(&x, self.call(Math::Resize(resize), &operands), axis, len))
    }

    /// The axes of `positions` take this one's place. A negative position counts from the end.
    pub fn gather(&self, x: &View, axis: usize, positions: &View) -> Result<View> {
        if x.is_batched && positions.is_batched {
            return Err(unsupported("each sample would gather from itself"));
        }
        if self.follows_data(x)
            && let Some(taken) = self.gather_in_order(x, axis, positions)?
        {
            return Ok(taken);
        }
        let positions =
            self.shuffled(&self.counted_from_start(positions, &x.shape[axis])?, None)?;
        let x = if positions.is_batched {
            let others = x.order.iter().copied().filter(|&own| own != axis);
            self.arranged(x, &[axis].into_iter().chain(others).collect::<Vec<_>>())?
        } else {
            self.along(x, axis)?.0
        };
        let is_table = x.kind == Kind::Float && x.order == [0, 1] && axis == 0;
        let is_stored = self.facts(x.value, |facts| facts.name.is_some());
        let value = match x.known(0).zip(x.known(1)) {
            Some(shape) if is_table && is_stored && !self.is_constant(&positions) => {
                let op = Op::Embedding { shape: shape.into(), rules: Rules::default() };
                self.call_layer(op, vec![(x.value, self.evaluated(x.value)?)], &[positions.value])
            }
            _ => {
                let position = x.position(axis).expect("it was put in");
                self.moved(Movement::Gather(position), &[x.value, positions.value])?
            }
        };
        let shape = [&x.shape[..axis], &positions.shape, &x.shape[axis + 1..]].concat();
        let axes = |&own: &usize| match own.cmp(&axis) {
            std::cmp::Ordering::Less => vec![own],
            std::cmp::Ordering::Equal => positions.order.iter().map(|at| at + axis).collect(),
            std::cmp::Ordering::Greater => vec![own + positions.rank() - 1],
        };
        let (order, is_batched) =
            (x.order.iter().flat_map(axes).collect(), x.is_batched || positions.is_batched);
        Ok(View { value, shape, order, is_batched, ..x })
    }

    /// `positions` has the rank of `x`, and its sizes on the other axes.
    pub fn take_along(&self, x: &View, axis: usize, positions: &View) -> Result<View> {
        let positions = self.counted_from_start(positions, &x.shape[axis])?;
        let is_batched = x.is_batched || positions.is_batched;
        let plain = |x: &View| self.plain(&if is_batched { self.batched(x)? } else { x.clone() });
        let (x, positions) = (plain(x)?, plain(&positions)?);
        let op = Movement::TakeAlong(axis + usize::from(is_batched));
        Ok(positions.with_value(self.call(op, &[x.value, positions.value])).with_kind(x.kind))
    }

    /// The integers from 0 up to `len`.
    pub fn iota(&self, len: &Size) -> Result<View> {
        if let Some(len) = len.known() {
            let len = len.clamp(0, i32::MAX.into()) as usize;
            self.spend(len)?;
            return Ok(self.constant(Tensor::arange(len), Kind::INDEX, None));
        }
        let value = self.call(Math::Iota, &[self.scalar(len)?.value]);
        Ok(self.view(value, Kind::INDEX, vec![None], vec![0], false))
    }

    /// Positions along an axis of this length, with the negative ones counted from its end.
    pub fn counted_from_start(&self, positions: &View, len: &Size) -> Result<View> {
        let positions = self.cast(positions, Kind::INDEX);
        let is_negative = |tensor: Tensor| tensor.to_vec::<i32>().into_iter().any(i32::is_negative);
        if self.is_ramp(&positions) || !self.tensor(&positions)?.is_none_or(is_negative) {
            return Ok(positions);
        }
        let counts_back =
            self.zip(Math::Binary(Binary::Less), &[&positions, &self.integer(0)], Kind::Bool)?;
        let wrapped = self.binary(Binary::Add, &positions, &self.scalar(len)?)?;
        self.zip(Math::Select, &[&counts_back, &wrapped, &positions], Kind::INDEX)
    }

    /// A value that is laid out as `x`, but for the length of one axis.
    fn resized(&self, x: &View, value: usize, axis: usize, len: Option<Size>) -> View {
        let mut shape: Vec<_> = x.shape.iter().cloned().map(Some).collect();
        shape[axis] = len;
        self.view(value, x.kind, shape, x.order.clone(), x.is_batched)
    }
}

fn slice_len(len: i64, start: i64, stop: i64, step: i64) -> i64 {
    let shift = i64::from(step < 0);
    let inside = |at: i64| (if at < 0 { at + len } else { at }).clamp(-shift, len - shift);
    let span = (inside(stop) - inside(start)) * step.signum();
    (span.max(0) + step.abs() - 1) / step.abs()
}
