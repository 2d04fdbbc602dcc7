//! Gives a view's value the order of axes that an op needs.

use std::rc::Rc;

use bitgrad_autograd::{DType, Result, Tensor};

use super::size::Size;
use super::view::{Kind, View};
use super::writer::{Origin, Writer};
use crate::graph::{Graph, Index, Length, Movement, Output, Value};
use crate::limits::{damaged, unsupported};

impl Writer {
    /// The graph of these outputs, each with its name and its dtype, in the file's layout.
    pub fn finish(self, outputs: &[(&str, View, DType)]) -> Result<Graph> {
        let output = |(name, x, dtype): &(&str, View, DType)| {
            self.set_path(name);
            let is_per_sample = self.batch().is_some();
            if is_per_sample && x.known(0) != Some(1) {
                return Err(unsupported(format!("the output {name:?} has no batch axis")));
            }
            let order: Vec<_> = (usize::from(is_per_sample)..x.rank()).collect();
            let value = self.arranged(&self.batched(x)?, &order)?.value;
            Ok(Output {
                name: (*name).into(),
                value: self.converted(value, x.kind.dtype(), *dtype),
            })
        };
        let outputs = outputs.iter().map(output).collect::<Result<_>>()?;
        self.into_graph(outputs)
    }

    /// Its elements, in the file's layout, if it follows from constants.
    pub fn tensor(&self, x: &View) -> Result<Option<Tensor>> {
        self.is_constant(x).then(|| self.scanned(self.plain(x)?.value)).transpose()
    }

    /// Its element, if it is a constant with one.
    pub fn number(&self, x: &View) -> Result<Option<f64>> {
        let is_number = x.is_scalar() && self.is_constant(x);
        is_number.then(|| Ok(self.evaluated(x.value)?.item())).transpose()
    }

    /// The `count` integers of a view, unless they follow from the inputs' elements.
    pub fn sizes(&self, x: &View, count: usize) -> Result<Option<Vec<Size>>> {
        let x = self.plain(x)?;
        let value = self.converted(x.value, x.kind.dtype(), DType::I32);
        Ok(match self.origin(value) {
            Origin::Constants => {
                let numbers = self.evaluated(value)?.to_vec::<i32>();
                Some(numbers.into_iter().map(|number| i64::from(number).into()).collect())
            }
            Origin::Sizes => {
                let all = self.call(Movement::Reshape(vec![None]), &[value]);
                let element = |at| self.call(Movement::Index(vec![Index::At(at)]), &[all]);
                Some((0..count as i64).map(element).map(Size::symbol).collect())
            }
            Origin::Data => None,
        })
    }

    /// With all its axes, in the file's order.
    pub(super) fn plain(&self, x: &View) -> Result<View> {
        self.arranged(x, &(0..x.rank()).collect::<Vec<_>>())
    }

    /// With these axes in this order, and each in the file's order.
    pub(super) fn arranged(&self, x: &View, order: &[usize]) -> Result<View> {
        self.reordered(&self.shuffled(x, None)?, order)
    }

    /// With these axes in this order. It keeps its shuffle.
    pub(super) fn reordered(&self, x: &View, order: &[usize]) -> Result<View> {
        if x.order == order {
            return Ok(x.clone());
        }
        let is_lost =
            |axis: &usize| !order.contains(axis) && x.known(*axis).is_some_and(|n| n != 1);
        if let Some(axis) = x.order.iter().copied().find(is_lost) {
            return Err(damaged(format!("axis {axis} of {} must be 1", Size::list(&x.shape))));
        }
        let batch = x.is_batched.then_some(Some(0));
        // An axis of size 1 is dropped and made anew, so that moving it alone is a reshape.
        let source = |&axis: &usize| x.position(axis).filter(|_| !x.shape[axis].is_one());
        let axes: Vec<_> = batch.into_iter().chain(order.iter().map(source)).collect();
        let earlier = self.facts(x.value, |facts| {
            facts.arranged.iter().find(|(own, _)| *own == axes).map(|&(_, value)| value)
        });
        let value = match earlier {
            Some(value) => value,
            None => {
                let value = self.moved(Movement::Arrange(axes.clone()), &[x.value])?;
                self.facts(x.value, |facts| facts.arranged.push((axes, value)));
                value
            }
        };
        Ok(View { value, order: order.into(), ..x.clone() })
    }

    /// With its last axis in the order of `wanted`.
    pub(super) fn shuffled(&self, x: &View, wanted: Option<&Rc<[i32]>>) -> Result<View> {
        let shuffle = wanted.cloned();
        let last = x.rank().checked_sub(1).filter(|&last| !x.shape[last].is_one());
        let Some(axis) = last.and_then(|last| x.position(last)).filter(|_| x.shuffle != shuffle)
        else {
            return Ok(View { shuffle, ..x.clone() });
        };
        let len = wanted.or(x.shuffle.as_ref()).map_or(0, |shuffle| shuffle.len());
        if x.known(x.rank() - 1).is_some_and(|own| own != len) {
            return Err(damaged(format!("{} does not have {len} columns", Size::list(&x.shape))));
        }
        self.spend(len)?;
        // Where the value now has each of the file's positions.
        let mut places: Vec<i32> = (0..len as i32).collect();
        for (place, &position) in x.shuffle.iter().flat_map(|own| own.iter()).enumerate() {
            places[position as usize] = place as i32;
        }
        if let Some(wanted) = wanted {
            places = wanted.iter().map(|&position| places[position as usize]).collect();
        }
        let places = self.constant(Tensor::from_vec(places, [len])?, Kind::INDEX, None);
        let value = self.moved(Movement::Gather(axis), &[x.value, places.value])?;
        Ok(View { value, shuffle, ..x.clone() })
    }

    /// With one of the file's axes in its value, and the position that it has there.
    pub(super) fn along(&self, x: &View, axis: usize) -> Result<(View, usize)> {
        let x = self.arranged(x, &x.order_with([axis]))?;
        let position = x.position(axis).expect("it was put in");
        Ok((x, position))
    }

    /// With these axes last, behind at least one other. It has more axes than those.
    pub(super) fn ending_in(&self, x: &View, axes: &[usize]) -> Result<View> {
        let mut order: Vec<_> = x.order.iter().copied().filter(|at| !axes.contains(at)).collect();
        if order.is_empty() && !x.is_batched {
            order.extend((0..x.rank()).find(|at| !axes.contains(at)));
        }
        self.reordered(x, &[&order, axes].concat())
    }

    /// With a copy for each sample, if the file is a function of one.
    pub(super) fn batched(&self, x: &View) -> Result<View> {
        let Some(batch) = self.batch().filter(|_| !x.is_batched) else { return Ok(x.clone()) };
        let axes = [None].into_iter().chain((0..x.order.len()).map(Some)).collect();
        let mut operands = vec![self.call(Movement::Arrange(axes), &[x.value])];
        let mut lengths = vec![self.length(batch, &mut operands)?];
        lengths.resize(x.order.len() + 1, Length::Fixed(1));
        let value = self.call(Movement::Expand(lengths), &operands);
        Ok(View { value, is_batched: true, ..x.clone() })
    }

    /// Moves elements. Those of a constant keep their name, and their latent values.
    pub(super) fn moved(&self, op: Movement, operands: &[Value]) -> Result<Value> {
        let applied = |first: Value| {
            let operands = [&[first], &operands[1..]].concat();
            let value = self.call(op.clone(), &operands);
            if self.origin(value) == Origin::Constants {
                let name = self.facts(first, |facts| facts.name.clone());
                let moved = Some(Rc::new((op.clone(), operands)));
                self.facts(value, |facts| (facts.name, facts.moved) = (name, moved));
            }
            value
        };
        let value = applied(operands[0]);
        if self.origin(value) != Origin::Constants {
            return Ok(value);
        }
        let mut quantized = self.facts(operands[0], |facts| facts.quantized.clone());
        if let Some((latent, quantizer)) = &mut quantized {
            for parameter in quantizer.tensors() {
                let shape = self.evaluated(*latent)?.shape().to_vec();
                let aligned = if matches!(op, Movement::Arrange(_)) {
                    let missing = vec![1; shape.len().saturating_sub(parameter.rank())];
                    parameter.reshape([&missing, parameter.shape()].concat())
                } else {
                    self.spend(shape.iter().product())?;
                    parameter.broadcast_to(shape)
                };
                *parameter =
                    self.evaluated(applied(self.constant(aligned, Kind::Float, None).value))?;
            }
            *latent = applied(*latent);
        }
        self.facts(value, |facts| facts.quantized = quantized);
        Ok(value)
    }
}
