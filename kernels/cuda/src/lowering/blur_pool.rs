//! Finds a max pool and its blur, or their two gradients, among neighbouring nodes.

use bitgrad_ir::{Graph, Instruction, Node, Op, Pooling, Product, Program};

use super::{Follower, Task, with_epilogue};
use crate::ops::{plan_blur_pool, plan_blur_pool_grad};

/// One task for the nodes from `first` on, and how many it takes.
pub(super) fn blur_pool(
    architecture: u32,
    graph: &Graph,
    first: usize,
    uses: &[usize],
) -> Option<(Task, usize)> {
    forward(architecture, graph, first, uses).or_else(|| backward(architecture, graph, first, uses))
}

/// Whether a node's first result is the first operand of another, and of nothing else.
fn feeds(node: &Node, reader: &Node, uses: &[usize]) -> bool {
    reader.operands.first() == Some(&node.results[0]) && uses[node.results[0].index()] == 1
}

fn forward(
    architecture: u32,
    graph: &Graph,
    first: usize,
    uses: &[usize],
) -> Option<(Task, usize)> {
    let [pool, blur] = graph.nodes()[first..].first_chunk()?;
    let (Op::Pool(Pooling::Max | Pooling::MaxWithTap, window), Op::Conv { .. }) =
        (&pool.op, &blur.op)
    else {
        return None;
    };
    let (x, taps) = (pool.operands[0], &pool.results[1..]);
    // Taps that no later node reads would get no place.
    let can_join = feeds(pool, blur, uses)
        && taps.iter().all(|taps| uses[taps.index()] > 0 && !blur.operands.contains(taps))
        && with_epilogue(architecture, graph, first + 1, uses).is_none();
    let pool = can_join.then_some((window, graph.type_of(x), !taps.is_empty()))?;
    let routine = plan_blur_pool(architecture, pool, &blur.op, &graph.types_of(&blur.operands))?;
    let (operands, results) =
        ([&[x], &blur.operands[1..]].concat(), [&blur.results, taps].concat());
    Some((Task { node: first, operands, results, routine }, 2))
}

/// The input gradient, perhaps a cast of it, the pool's gradient, and perhaps a map of that.
fn backward(
    architecture: u32,
    graph: &Graph,
    first: usize,
    uses: &[usize],
) -> Option<(Task, usize)> {
    let [blur, next] = graph.nodes()[first..].first_chunk()?;
    let Op::ConvInputGrad { input, .. } = blur.op else { return None };
    let program = Program::single(Instruction::Cast(graph.type_of(next.results[0]).dtype, 0));
    let last = first + 1 + usize::from(next.op == Op::Map { shape: input, program });
    let nodes = graph.nodes().get(first..=last)?;
    let (pool, product) = (&nodes[last - first], Product::of_node(graph, blur)?);
    if !nodes.windows(2).all(|pair| feeds(&pair[0], &pair[1], uses)) {
        return None;
    }
    let follower = Follower::of(graph, last, uses);
    let others = follower.as_ref().map_or(&[][..], |it| &it.others);
    let [own_types, other_types] = [&pool.operands, others].map(|values| graph.types_of(values));
    let map = follower.as_ref().map(|it| (&it.program, &other_types[..]));
    let routine = plan_blur_pool_grad(architecture, &product, &pool.op, &own_types, map)?;
    let operands = [&blur.operands, others, &pool.operands[1..]].concat();
    let count = nodes.len() + usize::from(follower.is_some());
    let results = follower.map_or_else(|| pool.results.clone(), |it| it.results);
    Some((Task { node: first, operands, results, routine }, count))
}
