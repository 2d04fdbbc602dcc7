//! `RNN`, `GRU` and `LSTM`: a loop for each direction, with the inputs' product in front of it.

use bitgrad_autograd::Result;
use bitgrad_layers::layers::Activation::{self, Relu, Sigmoid, Tanh};

use crate::graph::Math;
use crate::layout::{Size, View, Writer};
use crate::limits::{damaged, unsupported};
use crate::onnx::node::{Node, Operand};

/// The positions of the optional inputs.
const BIASES: usize = 3;
const LENGTHS: usize = 4;
const FIRST_STATES: usize = 5;
const PEEPHOLES: usize = 7;

pub(super) fn recurrent(node: &Node) -> Result<Vec<Operand>> {
    if node.operand(LENGTHS).or(node.operand(PEEPHOLES)).is_some() {
        return Err(unsupported("`sequence_lens` and peepholes are not supported"));
    }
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
    let run = |(direction, &reverse): (usize, &bool)| {
        let cell = Cell::new(node, &kernels, direction, units)?;
        let first = |at: usize| match node.operand(FIRST_STATES + at) {
            Some(_) => at_position(w, &relaid(&node.floats(FIRST_STATES + at)?)?, 1, direction),
            None => w.expand(&w.float(0.0), &[x.shape[0].clone(), units.into()]),
        };
        let firsts = (0..states).map(first).collect::<Result<Vec<_>>>()?;
        let open = w.open_loop(&firsts, &[cell.sums(0, &x, 0..gates)?], 1)?;
        let mut results = cell.step(&open.positions[0], &open.states)?;
        results.push(results[0].clone());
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

/// One direction.
struct Cell<'a> {
    node: &'a Node<'a>,
    /// For the inputs, and for the state. Each has a row for each unit of each gate.
    kernels: [View; 2],
    /// Those of both kernels, end to end.
    biases: Option<View>,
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
        let biases = node.operand(BIASES).map(|_| node.floats(BIASES)).transpose()?;
        let len = kernels[0].known(1).map(|rows| 2 * rows);
        if biases.as_ref().is_some_and(|all| all.rank() != 2 || all.known(1) != len) {
            return Err(damaged("its biases do not fit its weights"));
        }
        let (kernels, biases) =
            ([own(&kernels[0])?, own(&kernels[1])?], biases.as_ref().map(own).transpose()?);
        Ok(Self { node, kernels, biases, direction, units })
    }

    /// The next states, given the sums of one step's inputs.
    fn step(&self, inputs: &View, states: &[View]) -> Result<Vec<View>> {
        let (w, h) = (self.node.writer, &states[0]);
        let of = |activation: Activation, x: &View| w.map(Math::Activation(activation), x);
        let gate = |sums: &View, at: usize| self.part(sums, 1, at..at + 1);
        match self.node.op() {
            "LSTM" => {
                let sums = w.add(inputs, &self.sums(1, h, 0..4)?)?;
                let [input, output, forget] =
                    [0, 1, 2].map(|at| gate(&sums, at).map(|x| of(Sigmoid, &x)));
                let added = w.multiply(&input?, &of(Tanh, &gate(&sums, 3)?))?;
                let cell = w.add(&w.multiply(&forget?, &states[1])?, &added)?;
                Ok(vec![w.multiply(&output?, &of(Tanh, &cell))?, cell])
            }
            "GRU" => {
                let resets_after = self.node.flag("linear_before_reset", false);
                let own = self.sums(1, h, 0..2 + usize::from(resets_after))?;
                let opened =
                    |at| w.add(&gate(inputs, at)?, &gate(&own, at)?).map(|x| of(Sigmoid, &x));
                let (update, reset) = (opened(0)?, opened(1)?);
                let recalled = match resets_after {
                    true => w.multiply(&reset, &gate(&own, 2)?)?,
                    false => self.sums(1, &w.multiply(&reset, h)?, 2..3)?,
                };
                let new = of(Tanh, &w.add(&gate(inputs, 2)?, &recalled)?);
                Ok(vec![w.add(&new, &w.multiply(&update, &w.subtract(h, &new)?)?)?])
            }
            _ => {
                let named = self
                    .node
                    .attribute("activations")
                    .and_then(|all| all.strings.get(self.direction));
                let activation =
                    if named.is_some_and(|name| name == b"Relu") { Relu } else { Tanh };
                Ok(vec![of(activation, &w.add(inputs, &self.sums(1, h, 0..1)?)?)])
            }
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

fn at_position(w: &Writer, x: &View, axis: usize, at: usize) -> Result<View> {
    w.squeeze(&w.slice(x, axis, [&at.into(), &(at + 1).into()], 1)?, &[axis])
}
