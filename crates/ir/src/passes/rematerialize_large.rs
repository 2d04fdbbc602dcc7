//! Rematerialization: computes a large value again rather than keep it long, where that is cheap.
//!
//! The tape does so for the sums of binary products. This covers the float stem, whose activations
//! are the largest, and wait through the whole network for their backward pass.

use alloc::vec;
use alloc::vec::Vec;

use crate::{Graph, Node, Op, Value};

/// A wait is long if this many products run during it.
const LONG_WAIT: usize = 8;

/// A convolution with no more terms in each sum costs little more than writing its result.
const CHEAP_DEPTH: usize = 32;

/// The most nodes that run again for one value.
const MAX_NODES: usize = 8;

/// A value is kept in another's place only if it is this many times smaller.
const SMALLER: usize = 4;

pub(super) fn rematerialize_large(graph: &mut Graph, large_bytes: usize) {
    let mut last_uses = vec![0; graph.value_count()];
    for (position, node) in graph.nodes.iter().enumerate() {
        node.operands.iter().for_each(|operand| last_uses[operand.index()] = position);
    }
    let producers = graph.producers();
    let nodes = core::mem::take(&mut graph.nodes);
    let copies = vec![None; graph.value_count()];
    let mut pass = Pass { graph, nodes: &nodes, producers, last_uses, copies, products: 0 };
    for (position, node) in nodes.iter().enumerate() {
        for &operand in &node.operands {
            let (bytes, mut again) = (pass.graph.type_of(operand).bytes(), Vec::new());
            if bytes >= large_bytes && pass.trace(operand, bytes, position, &mut again, 0) {
                for source in again {
                    let types = pass.graph.types_of(&nodes[source].results);
                    let results = types.into_iter().map(|ty| pass.graph.define(ty)).collect();
                    pass.emit(&nodes[source], results);
                }
            }
        }
        pass.emit(node, node.results.clone());
        pass.products += usize::from(node.op.is_product());
    }
}

struct Pass<'a> {
    graph: &'a mut Graph,
    /// As they were. Positions, and the tables below, refer to these.
    nodes: &'a [Node],
    producers: Vec<Option<usize>>,
    last_uses: Vec<usize>,
    /// Each value's latest copy, and the count of products when that was last written or read.
    copies: Vec<Option<(Value, usize)>>,
    products: usize,
}

impl Pass<'_> {
    fn emit(&mut self, node: &Node, results: Vec<Value>) {
        let mut operands = node.operands.clone();
        for operand in &mut operands {
            if let Some((copy, touched)) = &mut self.copies[operand.index()] {
                (*operand, *touched) = (*copy, self.products);
            }
        }
        for (original, &copy) in node.results.iter().zip(&results) {
            self.copies[original.index()] = Some((copy, self.products));
        }
        self.graph.nodes.push(Node { op: node.op.clone(), operands, results, tag: node.tag });
    }

    /// Appends the nodes that give a long-waiting `value` back at `position`, from what is at hand
    /// or far smaller than `bytes`. Returns whether there are such.
    fn trace(
        &self,
        value: Value,
        bytes: usize,
        position: usize,
        again: &mut Vec<usize>,
        depth: usize,
    ) -> bool {
        let (Some(source), Some((_, touched))) =
            (self.producers[value.index()], self.copies[value.index()])
        else {
            return true;
        };
        if self.products - touched < LONG_WAIT
            || self.graph.type_of(value).bytes() <= bytes / SMALLER
            || again.contains(&source)
        {
            return true;
        }
        let (node, known) = (&self.nodes[source], again.len());
        let is_at_hand = |&operand: &Value| {
            self.trace(operand, bytes, position, again, depth + 1)
                || self.last_uses[operand.index()] >= position
        };
        if depth < MAX_NODES
            && self.is_cheap(node)
            && node.operands.iter().all(is_at_hand)
            && again.len() < MAX_NODES
        {
            again.push(source);
            return true;
        }
        again.truncate(known);
        false
    }

    fn is_cheap(&self, node: &Node) -> bool {
        match &node.op {
            Op::Map { program, .. } => !program.has_sums(),
            Op::Conv { .. } => self.graph.type_of(node.operands[1]).shape.rows() <= CHEAP_DEPTH,
            _ => self.graph.is_view(node),
        }
    }
}
