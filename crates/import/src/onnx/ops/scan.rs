//! `Scan`, but for its body, which the walk visits.

use bitgrad_autograd::Result;
use bitgrad_onnx::GraphProto;

use super::reductions::reversed;
use crate::layout::{OpenLoop, View, Writer};
use crate::limits::{damaged, unsupported};
use crate::onnx::node::Node;

pub(crate) struct Scan {
    open: OpenLoop,
    /// The loop has one axis and one direction. A tensor that has others is turned to fit.
    common: Way,
    outputs: Vec<(i64, bool)>,
}

/// An axis, and whether it is gone through backwards.
type Way = (usize, bool);

impl Scan {
    pub fn open(node: &Node, body: &GraphProto) -> Result<Self> {
        if node.opset < 9 {
            return Err(unsupported("before opset 9, it is not supported"));
        }
        let (w, inputs) = (node.writer, node.all()?);
        let count = usize::try_from(node.int("num_scan_inputs", 0)).ok().filter(|&count| count > 0);
        let states = count.and_then(|count| inputs.len().checked_sub(count));
        let fits = |&states: &usize| {
            body.input.len() == inputs.len()
                && (states.max(node.proto.output.len())..).contains(&body.output.len())
        };
        let states = states.filter(fits).ok_or_else(|| damaged("its body does not fit it"))?;
        let (states, sequences) = inputs.split_at(states);
        let outputs = ways(node, "output", body.output.len() - states.len())?;
        let own = sequences.iter().zip(ways(node, "input", sequences.len())?);
        let own = own.map(|(x, (axis, is_backward))| Ok((x.axis(axis)?, is_backward)));
        let own = own.collect::<Result<Vec<Way>>>()?;
        let mut axes = own.iter().map(|way| way.0 as i64).chain(outputs.iter().map(|way| way.0));
        let common =
            (if axes.all(|axis| axis == own[0].0 as i64) { own[0].0 } else { 0 }, own[0].1);
        let sequences = sequences.iter().zip(own).map(|(x, way)| turned(w, x, way, common));
        let open = w.open_loop(states, &sequences.collect::<Result<Vec<_>>>()?, common.0)?;
        Ok(Self { open, common, outputs })
    }

    /// What the body takes.
    pub fn stand_ins(&self) -> impl Iterator<Item = &View> {
        self.open.states.iter().chain(&self.open.positions)
    }

    /// Its results, given those of the body.
    pub fn close(self, w: &Writer, results: &[View]) -> Result<Vec<View>> {
        let states = self.open.states.len();
        let mut results = w.close_loop(self.open, results, self.common.1)?;
        for (x, (axis, is_backward)) in results[states..].iter_mut().zip(self.outputs) {
            *x = turned(w, x, self.common, (x.axis(axis)?, is_backward))?;
        }
        Ok(results)
    }
}

/// The axis and the direction of each of `count` tensors on one side.
fn ways(node: &Node, side: &str, count: usize) -> Result<Vec<(i64, bool)>> {
    let list = |what: &str| {
        let name = format!("scan_{side}_{what}");
        match node.ints(&name) {
            None => Ok(vec![0; count]),
            Some(list) if list.len() == count => Ok(list.to_vec()),
            Some(_) => Err(damaged(format!("`{name}` must have {count} values"))),
        }
    };
    Ok(list("axes")?.into_iter().zip(list("directions")?.into_iter().map(|it| it != 0)).collect())
}

fn turned(w: &Writer, x: &View, from: Way, to: Way) -> Result<View> {
    let mut axes: Vec<_> = (0..x.rank()).filter(|&axis| axis != from.0).collect();
    axes.insert(to.0, from.0);
    let moved = w.transpose(x, &axes)?;
    if from.1 == to.1 { Ok(moved) } else { reversed(w, &moved, to.0) }
}
