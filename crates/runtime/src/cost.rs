//! The time and memory that a graph will take, worked out before they are taken.

use bitgrad_cpu::{Cpu, Encoded, Executable, Kernel};
use bitgrad_ir::{
    Attention, Graph, HAS_ATTENTION, HAS_SCANS, Node, Op, Product, ProductKind, Value, Window,
};

use crate::{Error, Limits};

/// No kernel pads a side of its weights to a multiple of more.
const PADDED_CHANNELS: usize = 64;
/// The most that a convolution's tables take for one tap.
const TAP_BYTES: usize = 1024;
/// A pool's tables, for one meeting of a window and a cell.
const CELL_BYTES: usize = 48;

/// Refuses a graph that has too much work, or a single value that is too large.
pub(crate) fn check(graph: &Graph, limits: &Limits, samples: usize) -> Result<(), Error> {
    let mut work = limits.work(samples);
    limits.memory(samples).spend(bytes(graph, graph.outputs()))?;
    for node in graph.nodes() {
        limits.memory(samples).spend(bytes(graph, &node.results))?;
        if HAS_SCANS && let Op::Scan(scan) = &node.op {
            check(scan.body(), limits, samples)?;
        }
        work.spend(positions(graph, node))?;
        work.spend(terms(graph, node))?;
    }
    Ok(())
}

/// An estimate, from above, of the packed weights and the tables that a node's kernel keeps.
pub(crate) fn of_preparing(cpu: Cpu, graph: &Graph, node: &Node) -> u64 {
    let ty = |operand: usize| graph.type_of(node.operands[operand]);
    let result = graph.type_of(node.results[0]).shape;
    let tables = |window: &Window, cells: &[usize], windows: &[usize]| {
        let mut entries = [1; 3];
        let axes = window.axes().iter().zip(cells[1..].iter().zip(&windows[1..]));
        for (entries, (axis, (&cells, &windows))) in entries.iter_mut().rev().zip(axes.rev()) {
            *entries = windows.saturating_mul(axis.size.min(cells)).max(cells);
        }
        let [z, y, x] = entries;
        product([z, y, CELL_BYTES]).saturating_add(product([x, CELL_BYTES]))
    };
    match &node.op {
        _ if Encoded::suits(cpu, graph, node) => 0,
        Op::Scan(_) if !HAS_SCANS => 0,
        Op::Scan(scan) => {
            sum(scan.body().nodes().iter().map(|node| of_preparing(cpu, scan.body(), node)))
        }
        Op::Attention { .. } | Op::AttentionGrad { .. } => 0,
        Op::Pool(_, window) => tables(window, &ty(0).shape, &result),
        Op::PoolGrad { window, input } => tables(window, input, &ty(0).shape),
        Op::Matmul { .. } | Op::Conv { .. } | Op::ConvInputGrad { .. } | Op::ConvWeightGrad(_) => {
            Product::of_node(graph, node).as_ref().map_or(0, of_packing)
        }
        Op::Map { .. } | Op::Reduce { .. } | Op::Gather { .. } | Op::ScatterAdd { .. } => 0,
        Op::Reshape(_) | Op::Permute(_) | Op::Slice { .. } | Op::Pad { .. } | Op::Concat(_) => 0,
        Op::ArgSort { .. } | Op::Moments | Op::Random { .. } | Op::AllReduce(_) | Op::Assert(_) => {
            0
        }
    }
}

/// The right factor as panels, and the tables for each tap.
fn of_packing(Product { dims, factors: [_, weights], sums, .. }: &Product) -> u64 {
    let side =
        |back: usize| weights.shape[weights.shape.rank() - back].next_multiple_of(PADDED_CHANNELS);
    let (columns, depth) = (side(1), side(2));
    // A bit may take two, and each tap has a float for each channel to correct its padding.
    let panels = product([columns, depth, weights.dtype.bits().max(2)]) / 8;
    let tables = product([columns.max(sums.shape.columns()), 4]) + TAP_BYTES as u64;
    panels.saturating_add(tables).saturating_mul(dims.taps() as u64)
}

/// What running one node by itself allocates.
pub(crate) fn of_evaluating(graph: &Graph, node: &Node, kernel: &Kernel) -> u64 {
    sum([bytes(graph, &node.results), kernel.scratch_bytes() as u64, kernel.heap_bytes()])
}

/// What a runner and its caller hold: the workspace, the inputs and the outputs. The first `inputs`
/// of the graph's are the caller's, or the state.
pub(crate) fn of_running(executable: &Executable, inputs: usize) -> u64 {
    let graph = executable.plan().graph();
    let ports = [bytes(graph, &graph.inputs()[..inputs]), bytes(graph, graph.outputs())];
    sum([executable.workspace_bytes() as u64, sum(ports), executable.heap_bytes()])
}

/// The elements that a node reads and writes. A loop may walk the other axes of an empty value.
fn positions(graph: &Graph, node: &Node) -> u64 {
    sum(node.operands.iter().chain(&node.results).map(|&value| span(&graph.type_of(value).shape)))
}

/// The terms of all the sums, or the cells of all the windows.
fn terms(graph: &Graph, node: &Node) -> u64 {
    let shape = |operand: usize| graph.type_of(node.operands[operand]).shape;
    let result = graph.type_of(node.results[0]).shape;
    match &node.op {
        Op::Scan(_) if !HAS_SCANS => 0,
        Op::Scan(scan) => {
            let (body, length) = (scan.body(), scan.length(&graph.types_of(&node.operands)));
            let nodes = body.nodes().iter().flat_map(|it| [positions(body, it), terms(body, it)]);
            let copies = body.outputs().iter().map(|&output| span(&body.type_of(output).shape));
            sum(nodes.chain(copies)).saturating_mul(length as u64)
        }
        Op::Pool(_, window) => span(&result).saturating_mul(window.taps() as u64),
        Op::PoolGrad { window, .. } => span(&shape(0)).saturating_mul(window.taps() as u64),
        Op::Matmul { .. } | Op::Conv { .. } | Op::ConvInputGrad { .. } | Op::ConvWeightGrad(_) => {
            Product::of_node(graph, node).as_ref().map_or(0, terms_of_product)
        }
        Op::ArgSort { count, .. } => span(&shape(0)).saturating_mul((*count).max(1).ilog2().into()),
        Op::Attention { .. } | Op::AttentionGrad { .. } if !HAS_ATTENTION => 0,
        Op::Attention { .. } | Op::AttentionGrad { .. } => {
            let dims = Attention::new(&node.op, &graph.types_of(&node.operands));
            dims.map_or(0, |Attention { batch, queries, heads, keys, capacity, .. }| {
                let (keys, width) = (keys + capacity.unwrap_or(0), shape(0)[3] + result[3]);
                span(&[batch, queries, heads, keys, width])
            })
        }
        // These touch each element once, which `positions` counts.
        Op::Map { .. } | Op::Reduce { .. } | Op::Gather { .. } | Op::ScatterAdd { .. } => 0,
        Op::Reshape(_) | Op::Permute(_) | Op::Slice { .. } | Op::Pad { .. } | Op::Concat(_) => 0,
        Op::Moments | Op::Random { .. } | Op::AllReduce(_) | Op::Assert(_) => 0,
    }
}

/// Unlike [`Product::macs`], it counts an empty axis as 1, and a stride's inserted zeros.
fn terms_of_product(Product { kind, dims, factors: [left, _], sums, .. }: &Product) -> u64 {
    let rows = |dims: &[usize]| span(&dims[..dims.len() - 1]);
    let rows = match kind {
        ProductKind::Forward | ProductKind::Matmul { .. } => rows(&sums.shape),
        ProductKind::InputGrad | ProductKind::WeightGrad => {
            rows(&sums.shape).max(rows(&left.shape))
        }
    };
    rows.saturating_mul(span(&[dims.taps(), dims.group_channels()[0], dims.out_channels]))
}

fn bytes(graph: &Graph, values: &[Value]) -> u64 {
    sum(values.iter().map(|&value| graph.type_of(value).bytes() as u64))
}

fn span(dims: &[usize]) -> u64 {
    product(dims.iter().map(|&dim| dim.max(1)))
}

fn sum(terms: impl IntoIterator<Item = u64>) -> u64 {
    terms.into_iter().fold(0, u64::saturating_add)
}

fn product(factors: impl IntoIterator<Item = usize>) -> u64 {
    factors.into_iter().fold(1, |product, factor| product.saturating_mul(factor as u64))
}
