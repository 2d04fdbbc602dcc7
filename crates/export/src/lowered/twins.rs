//! Pairs each node of the first trace with its twin in every other.
//!
//! An op that would change nothing is often left out, such as padding by 0. The first trace is the
//! longest, and such a node of it may have no twin.

use std::collections::HashMap;

use bitgrad_autograd::internal::{Source, Trace};
use bitgrad_ir::{Graph, Node, Op, Program, Type, Value};

/// One node in one trace.
pub(super) struct Twin {
    pub op: Op,
    /// `None` for a constant of an op that this trace leaves out.
    pub operands: Vec<Option<Value>>,
    pub results: Vec<Type>,
}

/// Walks one trace beside the first.
pub(super) struct Follower<'a> {
    first: &'a Graph,
    own: &'a Graph,
    /// For each value of the first trace, its twin. A constant has none: equal ones are one value, and
    /// so the uses of one may have different twins.
    values: Vec<Option<Value>>,
    is_constant: Vec<bool>,
    next: usize,
}

impl<'a> Follower<'a> {
    pub fn new(first: &'a Trace, own: &'a Trace) -> Self {
        let inputs = |trace: &'a Trace| trace.graph.inputs().iter().copied().zip(&trace.sources);
        let (mut fed, mut vars) = (Vec::new(), HashMap::new());
        let mut is_constant = vec![false; own.graph.value_count()];
        for (value, source) in inputs(own) {
            match source {
                Source::Batch(_) => fed.push(value),
                Source::Var(var) => drop(vars.insert(var.path(), value)),
                Source::Constant(_) | Source::Host(_) => is_constant[value.index()] = true,
            }
        }
        let (mut values, mut fed) = (vec![None; first.graph.value_count()], fed.into_iter());
        for (value, source) in inputs(first) {
            values[value.index()] = match source {
                Source::Batch(_) => fed.next(),
                Source::Var(var) => vars.get(var.path()).copied(),
                Source::Constant(_) | Source::Host(_) => None,
            };
        }
        Self { first: &first.graph, own: &own.graph, values, is_constant, next: 0 }
    }

    /// The twin of the first trace's next node, unless the two traces part here.
    pub fn follow(&mut self, node: &Node) -> Option<Twin> {
        let Some(twin) = self.pending().filter(|twin| self.are_twins(node, twin)) else {
            return self.left_out(node);
        };
        self.next += 1;
        for (first, &own) in node.results.iter().zip(&twin.results) {
            self.values[first.index()] = Some(own);
        }
        let operands = twin.operands.iter().copied().map(Some).collect();
        Some(Twin { op: twin.op.clone(), operands, results: self.own.types_of(&twin.results) })
    }

    /// The node that is to be paired next.
    pub fn pending(&self) -> Option<&'a Node> {
        self.own.nodes().get(self.next)
    }

    /// Whether a value of this trace can stand for one of the first.
    pub fn matches(&self, first: Value, own: Value) -> bool {
        self.values[first.index()].map_or(self.is_constant[own.index()], |twin| twin == own)
    }

    fn are_twins(&self, first: &Node, own: &Node) -> bool {
        let [a, b] = [(self.first, first), (self.own, own)].map(|(graph, node)| {
            let axis = match node.op {
                Op::Pad { axis, .. } | Op::Slice { axis, .. } => Some(axis),
                _ => None,
            };
            let result = graph.type_of(node.results[0]);
            let counts = [node.operands.len(), node.results.len(), result.shape.rank()];
            (node.op.name(), axis, result.dtype, counts)
        });
        a == b && first.operands.iter().zip(&own.operands).all(|(&a, &b)| self.matches(a, b))
    }

    /// The form of the op that changes nothing, if it has one.
    fn left_out(&mut self, node: &Node) -> Option<Twin> {
        let operand = self.values[node.operands.first()?.index()]?;
        let ty @ Type { shape, .. } = self.own.type_of(operand);
        let op = match node.op {
            _ if self.first.type_of(node.results[0]).shape.rank() != shape.rank() => return None,
            Op::Pad { axis, .. } => Op::Pad { axis, start: 0, step: 1, size: shape[axis] },
            Op::Slice { axis, .. } => Op::Slice { axis, start: 0, step: 1, len: shape[axis] },
            Op::Reshape(_) => Op::Reshape(shape),
            Op::Map { ref program, .. } if *program == Program::copy() => {
                Op::Map { shape, program: Program::copy() }
            }
            _ => return None,
        };
        self.values[node.results[0].index()] = Some(operand);
        let operands = node.operands.iter().map(|operand| self.values[operand.index()]).collect();
        Some(Twin { op, operands, results: vec![ty] })
    }
}
