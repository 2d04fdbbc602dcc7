//! Runs the `Map` that follows a convolution on each tile, so that the sums never reach memory.

use alloc::vec::Vec;

use crate::{Graph, MAX_OPERANDS, Node, Op};

pub(super) fn fuse_epilogues(graph: &mut Graph) {
    let (uses, producers) = (graph.use_counts(), graph.producers());
    let mut nodes: Vec<Option<Node>> = graph.nodes.drain(..).map(Some).collect();
    for position in 0..nodes.len() {
        let Some(Node { op: Op::Map { shape, program }, operands, results, .. }) = &nodes[position]
        else {
            continue;
        };
        if program.has_sums()
            || program.uses_f64(&graph.types_of(operands))
            || operands.len() >= MAX_OPERANDS
        {
            continue;
        }
        let fusable = operands.iter().enumerate().filter_map(|(input, &value)| {
            let source = producers[value.index()]?;
            let product = nodes[source].as_ref()?;
            let Op::Conv { conv, epilogue: None } = product.op else { return None };
            let only_use = uses[value.index()] == 1 && graph.type_of(value).shape == *shape;
            only_use.then_some((source, input, conv, product))
        });
        // The latest product moves the least.
        let Some((source, input, conv, product)) = fusable.max_by_key(|&(source, ..)| source)
        else {
            continue;
        };
        let others = [&operands[..input], &operands[input + 1..]].concat();
        nodes[position] = Some(Node {
            op: Op::Conv { conv, epilogue: Some(program.with_first_input(input)) },
            operands: [product.operands.as_slice(), &others].concat(),
            results: results.clone(),
            tag: product.tag,
        });
        nodes[source] = None;
    }
    graph.nodes = nodes.into_iter().flatten().collect();
}
