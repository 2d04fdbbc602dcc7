//! Loops. Whatever passes into or out of a step has the file's layout.

use std::rc::Rc;

use bitgrad_autograd::Result;

use super::size::Size;
use super::view::View;
use super::writer::Writer;
use crate::graph::{Op, Scan};
use crate::limits::{damaged, unsupported};

/// A loop whose step is being written.
pub(crate) struct OpenLoop {
    pub states: Vec<View>,
    /// One position of each sequence.
    pub positions: Vec<View>,
    axis: usize,
    len: Size,
    _token: Rc<()>,
}

impl Writer {
    /// There is a sequence, and each has this axis.
    pub fn open_loop(&self, states: &[View], sequences: &[View], axis: usize) -> Result<OpenLoop> {
        if Rc::strong_count(&self.open_loops) > 1 {
            return Err(unsupported("a loop within a loop is not supported"));
        }
        let (states, sequences) = (self.ports(states)?, self.ports(sequences)?);
        let position = |x: &View| {
            let op = Op::Scan(Scan::Position(axis + usize::from(x.is_batched)));
            let shape = [&x.shape[..axis], &x.shape[axis + 1..]].concat();
            View { order: (0..shape.len()).collect(), shape, ..self.map(op, x) }
        };
        Ok(OpenLoop {
            states: states.iter().map(|x| self.map(Op::Scan(Scan::State), x)).collect(),
            positions: sequences.iter().map(position).collect(),
            axis,
            len: sequences[0].shape[axis].clone(),
            _token: self.open_loops.clone(),
        })
    }

    /// Takes the next states and a step's outputs, and gives the last states and the stacked outputs.
    pub fn close_loop(&self, open: OpenLoop, results: &[View], reverse: bool) -> Result<Vec<View>> {
        let (OpenLoop { states, positions, axis, len, .. }, results) = (open, self.ports(results)?);
        let (next, outputs) = results.split_at(states.len());
        let is_alike =
            |(now, next): (&View, &View)| (now.kind, now.rank()) == (next.kind, next.rank());
        if !states.iter().zip(next).all(is_alike) || outputs.iter().any(|x| x.rank() < axis) {
            return Err(damaged("the results of its step do not fit its states or its axes"));
        }
        let op = Scan::Loop {
            states: states.len(),
            sequences: positions.len(),
            axis: axis + usize::from(self.batch().is_some()),
            reverse,
        };
        let operands: Vec<_> =
            states.iter().chain(&positions).chain(&results).map(|x| x.value).collect();
        let all = self.call(Op::Scan(op), &operands);
        let stacked = outputs.iter().map(|x| {
            let shape = [&x.shape[..axis], std::slice::from_ref(&len), &x.shape[axis..]].concat();
            View { order: (0..shape.len()).collect(), shape, ..x.clone() }
        });
        let result =
            |(at, x): (usize, View)| x.with_value(self.call(Op::Scan(Scan::Result(at)), &[all]));
        Ok(states.into_iter().chain(stacked).enumerate().map(result).collect())
    }

    fn ports(&self, all: &[View]) -> Result<Vec<View>> {
        all.iter().map(|x| self.plain(&self.batched(x)?)).collect()
    }
}
