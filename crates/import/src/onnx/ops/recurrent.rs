//! `RNN`, `GRU` and `LSTM`: a loop for each direction, with the inputs' product in front of it.

use bitgrad_autograd::Result;
use bitgrad_layers::layers::Activation::{self, Relu, Sigmoid, Tanh};

use super::elementwise::comparison;
use super::indexing::at_position;
use crate::graph::{Binary, Math};
use crate::layout::{Kind, Size, View};
use crate::limits::damaged;
use crate::onnx::node::{Node, Operand};

/// The positions of the optional inputs.
const BIASES: usize = 3;
const LENGTHS: usize = 4;
const FIRST_STATES: usize = 5;
const PEEPHOLES: usize = 7;

pub(super) fn recurrent(node: &Node) -> Result<Vec<Operand>> {
    let (w, x, kernels) = (node.writer, node.floats(0)?, [node.weights(1)?, node.weights(2)?]);
    let (gates, states) = match node.op() {
        "LSTM" => (4, 2),
        "GRU" => (3, 1),
        _ => (1, 1),
    };
    let reversals = match node.text("direction") {
        "bidirectional" => &[false, true][..],
        direction => &[direction == "reverse"],
    };
    let units = kernels[1].known(2).unwrap_or(0);
    let leading = [reversals.len().into(), (gates * units).into()];
    if x.rank() != 3
        || units == 0
        || kernels.iter().any(|k| k.rank() != 3 || k.shape[..2] != leading)
    {
        return Err(damaged(format!("its weights do not fit the input {}", Size::list(&x.shape))));
    }
    // Here the batch comes first, as it does in `layout` 1. This goes there, and back.
    let relaid = |x: &View| match x.rank() {
        3 if node.flag("layout", false) => Ok(x.clone()),
        3 => w.transpose(x, &[1, 0, 2]),
        _ => Err(damaged("a first state does not have 3 axes")),
    };
    let x = relaid(&x)?;
    let steps_left = node.optional(LENGTHS)?.map(|lengths| steps_left(node, &x, &lengths));
    let steps_left = steps_left.transpose()?;
    let run = |(direction, &reverse): (usize, &bool)| {
        let cell = Cell::new(node, &kernels, direction, units)?;
        let first = |at: usize| match node.operand(FIRST_STATES + at) {
            Some(_) => at_position(w, &relaid(&node.floats(FIRST_STATES + at)?)?, 1, direction),
            None => w.expand(&w.float(0.0), &[x.shape[0].clone(), units.into()]),
        };
        let firsts = (0..states).map(first).collect::<Result<Vec<_>>>()?;
        let sequences = [cell.sums(0, &x, 0..gates)?].into_iter().chain(steps_left.clone());
        let open = w.open_loop(&firsts, &sequences.collect::<Vec<_>>(), 1)?;
        let mut results = cell.step(&open.positions[0], &open.states)?;
        results.push(results[0].clone());
        // Behind a sample's end, its states stay and its outputs are 0.
        if let Some(left) = open.positions.get(1) {
            let (zero, now) = (w.float(0.0), open.states.iter());
            let counts = comparison(w, Binary::Greater, left, &zero)?;
            for (result, otherwise) in results.iter_mut().zip(now.chain([&zero])) {
                *result = w.zip(Math::Select, &[&counts, result, otherwise], Kind::Float)?;
            }
        }
        w.close_loop(open, &results, reverse)
    };
    let runs = reversals.iter().enumerate().map(run).collect::<Result<Vec<_>>>()?;
    let joined = |at: usize, axis: usize| {
        let parts = runs.iter().map(|run| w.unsqueeze(&run[at], &[axis]));
        w.concat(&parts.collect::<Result<Vec<_>>>()?, axis)
    };
    let order = if node.flag("layout", false) { [0, 1, 2, 3] } else { [1, 2, 0, 3] };
    let steps = w.transpose(&joined(states, 2)?, &order);
    let last = (0..states).map(|at| relaid(&joined(at, 1)?));
    [steps].into_iter().chain(last).map(|result| result.map(Operand::from)).collect()
}

/// `[batch, time, 1]`: how many steps each sample still has.
fn steps_left(node: &Node, x: &View, lengths: &View) -> Result<View> {
    if lengths.kind != Kind::INDEX || lengths.rank() != 1 {
        return Err(damaged("`sequence_lens` must have an integer for each sample"));
    }
    let w = node.writer;
    let left =
        w.subtract(&w.along_axis(lengths, 0, 3)?, &w.along_axis(&w.iota(&x.shape[1])?, 1, 3)?)?;
    w.expand(&w.cast(&left, Kind::Float), &[x.shape[0].clone(), x.shape[1].clone(), Size::ONE])
}

/// One direction.
struct Cell<'a> {
    node: &'a Node<'a>,
    /// For the inputs, and for the state. Each has a row for each unit of each gate.
    kernels: [View; 2],
    /// Those of both kernels, end to end.
    biases: Option<View>,
    /// An LSTM's weights of the cell for three of its gates, end to end.
    peepholes: Option<View>,
    direction: usize,
    units: usize,
}

impl<'a> Cell<'a> {
    fn new(
        node: &'a Node<'a>,
        kernels: &[View; 2],
        direction: usize,
        units: usize,
    ) -> Result<Self> {
        let own = |x: &View| at_position(node.writer, x, 0, direction);
        let vector = |at: usize, len: Option<usize>| {
            let all = node.operand(at).map(|_| node.floats(at)).transpose()?;
            if all.as_ref().is_some_and(|all| all.rank() != 2 || all.known(1) != len) {
                return Err(damaged(format!("input {at} does not fit its weights")));
            }
            all.as_ref().map(own).transpose()
        };
        let biases = vector(BIASES, kernels[0].known(1).map(|rows| 2 * rows))?;
        let peepholes = vector(PEEPHOLES, Some(3 * units))?;
        let kernels = [own(&kernels[0])?, own(&kernels[1])?];
        Ok(Self { node, kernels, biases, peepholes, direction, units })
    }

    /// The next states, given the sums of one step's inputs.
    fn step(&self, inputs: &View, states: &[View]) -> Result<Vec<View>> {
        let (w, h) = (self.node.writer, &states[0]);
        let of = |place: usize, x: &View| w.map(Math::Activation(self.activation(place)), x);
        let gate = |sums: &View, at: usize| self.part(sums, 1, at..at + 1);
        match self.node.op() {
            "LSTM" => {
                let sums = w.add(inputs, &self.sums(1, h, 0..4)?)?;
                let opened = |at: usize, cell: &View| -> Result<View> {
                    let own = gate(&sums, at)?;
                    let Some(peepholes) = &self.peepholes else { return Ok(of(0, &own)) };
                    let seen = w.multiply(cell, &self.part(peepholes, 0, at..at + 1)?)?;
                    Ok(of(0, &w.add(&own, &seen)?))
                };
                let added = w.multiply(&opened(0, &states[1])?, &of(1, &gate(&sums, 3)?))?;
                let cell = w.add(&w.multiply(&opened(2, &states[1])?, &states[1])?, &added)?;
                Ok(vec![w.multiply(&opened(1, &cell)?, &of(2, &cell))?, cell])
            }
            "GRU" => {
                let resets_after = self.node.flag("linear_before_reset", false);
                let own = self.sums(1, h, 0..2 + usize::from(resets_after))?;
                let opened = |at| w.add(&gate(inputs, at)?, &gate(&own, at)?).map(|x| of(0, &x));
                let (update, reset) = (opened(0)?, opened(1)?);
                let recalled = match resets_after {
                    true => w.multiply(&reset, &gate(&own, 2)?)?,
                    false => self.sums(1, &w.multiply(&reset, h)?, 2..3)?,
                };
                let new = of(1, &w.add(&gate(inputs, 2)?, &recalled)?);
                Ok(vec![w.add(&new, &w.multiply(&update, &w.subtract(h, &new)?)?)?])
            }
            _ => Ok(vec![of(0, &w.add(inputs, &self.sums(1, h, 0..1)?)?)]),
        }
    }

    /// The one at this place among those that `activations` lists for a direction.
    fn activation(&self, place: usize) -> Activation {
        let usual = match self.node.op() {
            "LSTM" => &[Sigmoid, Tanh, Tanh][..],
            "GRU" => &[Sigmoid, Tanh],
            _ => &[Tanh],
        };
        let all = self.node.attribute("activations").map_or(&[][..], |all| &all.strings);
        match all.get(self.direction * usual.len() + place).map(|name| &name[..]) {
            Some(b"Sigmoid") => Sigmoid,
            Some(b"Relu") => Relu,
            Some(_) => Tanh,
            None => usual[place],
        }
    }

    /// The product of `x` with some gates of one kernel, plus their biases.
    fn sums(&self, kernel: usize, x: &View, gates: std::ops::Range<usize>) -> Result<View> {
        let (w, rows) = (self.node.writer, &self.kernels[kernel]);
        let sums = w.matmul(x, &w.swapped(&self.part(rows, 0, gates.clone())?)?)?;
        let Some(biases) = &self.biases else { return Ok(sums) };
        let skipped = kernel * rows.known(0).unwrap_or(0) / self.units;
        w.add(&sums, &self.part(biases, 0, skipped + gates.start..skipped + gates.end)?)
    }

    fn part(&self, x: &View, axis: usize, gates: std::ops::Range<usize>) -> Result<View> {
        let [start, end] = [gates.start, gates.end].map(|gate| Size::from(gate * self.units));
        self.node.writer.slice(x, axis, [&start, &end], 1)
    }
}
