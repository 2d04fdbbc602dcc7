//! Writes scans out step by step, for those who follow values from op to op.

use alloc::vec;
use alloc::vec::Vec;

use crate::{Graph, HAS_SCANS, MAX_OPERANDS, Node, Op, Origin, Scan, Shape, TypeError, Value};

/// Where an op stands in a graph that may have scans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    /// The position of the graph's node.
    pub node: usize,
    /// For an op of that node's body, the position in the sequence and that among the body's nodes.
    pub inside: Option<(usize, usize)>,
}

impl Site {
    /// The op, and its origin if it is part of a body that knows it.
    pub fn op(self, graph: &Graph) -> (&Op, Option<&Origin>) {
        match (&graph.nodes[self.node].op, self.inside) {
            (Op::Scan(scan), Some((_, node))) if HAS_SCANS => {
                let Node { op, tag, .. } = &scan.body.nodes[node];
                (op, scan.origin(*tag))
            }
            (op, _) => (op, None),
        }
    }
}

/// The graph without scans, and the site of each of its nodes.
pub fn unroll_scans(old: &Graph) -> Result<(Graph, Vec<Site>), TypeError> {
    let (mut sites, mut site) = (Vec::new(), Site { node: 0, inside: None });
    let graph = old.rewritten(&mut |graph, node, operands| {
        let results = match &node.op {
            Op::Scan(scan) if HAS_SCANS => {
                unroll(graph, scan, operands, node.tag, &mut sites, site)
            }
            op => graph.push(op.clone(), &operands, node.tag),
        };
        sites.resize(graph.nodes.len(), site);
        site.node += 1;
        results
    })?;
    Ok((graph, sites))
}

fn unroll(
    graph: &mut Graph,
    scan: &Scan,
    mut operands: Vec<Value>,
    tag: u32,
    sites: &mut Vec<Site>,
    site: Site,
) -> Result<Vec<Value>, TypeError> {
    let Scan { body, layout, .. } = scan;
    let length = scan.length(&graph.types_of(&operands));
    let mut stacks = vec![vec![operands[0]; length]; layout.stacked.len()];
    let mut renamed = vec![operands[0]; body.value_count()];
    for start in scan.positions(length) {
        body.inputs.iter().zip(&operands).for_each(|(input, &it)| renamed[input.index()] = it);
        for (&input, &axis) in body.inputs[layout.carried..].iter().zip(&layout.sequences) {
            let value = &mut renamed[input.index()];
            let slice = graph.push(Op::Slice { axis, start, step: 1, len: 1 }, &[*value], tag)?;
            *value = reshape(graph, slice[0], body.type_of(input).shape, tag)?;
        }
        sites.resize(graph.nodes.len(), site);
        for (position, node) in body.nodes.iter().enumerate() {
            let operands: Vec<_> = node.operands.iter().map(|it| renamed[it.index()]).collect();
            let results = graph.push(node.op.clone(), &operands, tag)?;
            node.results.iter().zip(results).for_each(|(old, new)| renamed[old.index()] = new);
            sites.push(Site { inside: Some((start, position)), ..site });
        }
        let (states, stacked) = body.outputs.split_at(layout.carried);
        operands.iter_mut().zip(states).for_each(|(state, next)| *state = renamed[next.index()]);
        for ((stack, &output), &axis) in stacks.iter_mut().zip(stacked).zip(&layout.stacked) {
            let shape = body.type_of(output).stacked(axis, 1)?.shape;
            stack[start] = reshape(graph, renamed[output.index()], shape, tag)?;
        }
    }
    operands.truncate(layout.carried);
    for (stack, &axis) in stacks.into_iter().zip(&layout.stacked) {
        operands.push(concat(graph, stack, axis, tag)?);
    }
    Ok(operands)
}

pub(super) fn reshape(
    graph: &mut Graph,
    value: Value,
    shape: Shape,
    tag: u32,
) -> Result<Value, TypeError> {
    Ok(graph.push(Op::Reshape(shape), &[value], tag)?[0])
}

/// Joins any number of parts but none.
pub(super) fn concat(
    graph: &mut Graph,
    mut parts: Vec<Value>,
    axis: usize,
    tag: u32,
) -> Result<Value, TypeError> {
    while parts.len() > 1 {
        for few in core::mem::take(&mut parts).chunks(MAX_OPERANDS) {
            parts.push(graph.push(Op::Concat(axis), few, tag)?[0]);
        }
    }
    Ok(parts[0])
}
