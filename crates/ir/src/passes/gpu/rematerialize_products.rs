//! Keeps what a convolution gives to BatchNorm out of a GPU's memory.
//!
//! BatchNorm reads its input for its column sums, and again when those are known, both forward and
//! backward. A shallow product is quicker to run for each of these passes, with the pass as its
//! epilogue, than to store and read. The sums of a deeper binary product are stored as `f16`. Either
//! way, each pass repeats the maps in between, such as a ReLU and its mask.

use alloc::vec;
use alloc::vec::Vec;

use super::GpuCosts;
use crate::passes::narrow_sums::fits_f16;
use crate::{DType, Graph, Instruction, Node, Op, Output, Product, Program, Type, Value};

/// The most maps in a row that are repeated behind a product.
const MAX_MAPS: usize = 4;

/// A repeated product runs at most this many nodes before its first reader.
const MAX_LEAD: usize = 32;

/// It works on maps that are not fused yet.
pub(super) fn rematerialize_products(graph: &mut Graph, costs: &GpuCosts) {
    let (sweeps, live_bytes) = (sweeps(graph), live_bytes(graph));
    let (origins, producers) = (origins(graph, &sweeps, costs), graph.producers());
    let nodes = core::mem::take(&mut graph.nodes);
    let (copies, halves) = (vec![None; graph.value_count()], vec![None; nodes.len()]);
    let before = vec![Vec::new(); nodes.len()];
    let mut pass = Pass {
        graph,
        nodes: &nodes,
        sweeps,
        live_bytes,
        origins,
        producers,
        copies,
        halves,
        before,
    };
    let mut rewritten = nodes.clone();
    for (position, node) in rewritten.iter_mut().enumerate() {
        for operand in &mut node.operands {
            if pass.has_source_for(*operand, position, costs) {
                *operand = pass.copy(*operand, position);
            }
        }
    }
    for (node, before) in rewritten.into_iter().zip(pass.before) {
        graph.nodes.extend(before.into_iter().chain([node]));
    }
}

/// For each node, the position at which its sweep starts. The largest maps of a sweep can be one pass
/// over memory. The next starts at a product, or where a column sum of one of those maps is read.
fn sweeps(graph: &Graph) -> Vec<usize> {
    let (mut summed_in, mut start, mut largest) = (vec![None; graph.value_count()], 0, 0);
    let sweep = |(position, node): (usize, &Node)| {
        let waits = node.operands.iter().any(|operand| summed_in[operand.index()] == Some(start));
        if node.op.is_product() {
            (start, largest) = (position, graph.type_of(node.results[0]).shape.elements());
        } else if waits {
            (start, largest) = (position, 0);
        }
        if let Op::Map { shape, program } = &node.op
            && shape.elements() >= largest
        {
            largest = shape.elements();
            for (output, result) in program.outputs.iter().zip(&node.results) {
                summed_in[result.index()] = matches!(output, Output::ColumnSum(_)).then_some(start);
            }
        }
        start
    };
    graph.nodes.iter().enumerate().map(sweep).collect()
}

/// For each node, the bytes of the earlier nodes' results that it or a later one reads.
fn live_bytes(graph: &Graph) -> Vec<u128> {
    let (mut is_read, mut live) = (vec![false; graph.value_count()], 0);
    graph.inputs.iter().for_each(|input| is_read[input.index()] = true);
    let mut all = vec![0; graph.nodes.len()];
    for (node, own) in graph.nodes.iter().zip(&mut all).rev() {
        for &result in node.results.iter().filter(|result| is_read[result.index()]) {
            live -= graph.type_of(result).bytes() as u128;
        }
        for &operand in &node.operands {
            if !core::mem::replace(&mut is_read[operand.index()], true) {
                live += graph.type_of(operand).bytes() as u128;
            }
        }
        *own = live;
    }
    all
}

/// How a value follows from a product alone, within the product's sweep.
#[derive(Clone, Copy)]
struct Origin {
    product: usize,
    maps: usize,
    /// Whether something other than a map of its shape reads it, so that it is stored in any case.
    is_stored: bool,
}

/// Only for the large products in whose sweep columns are summed, and not just probed for NaN.
fn origins(graph: &Graph, sweeps: &[usize], costs: &GpuCosts) -> Vec<Option<Origin>> {
    let mut origins: Vec<Option<Origin>> = vec![None; graph.value_count()];
    let mut is_summed = vec![false; graph.nodes.len()];
    for (position, (node, &product)) in graph.nodes.iter().zip(sweeps).enumerate() {
        let map = match &node.op {
            Op::Map { shape, program } if !program.uses_f64(&graph.types_of(&node.operands)) => {
                Some((*shape, program))
            }
            _ => None,
        };
        for &operand in &node.operands {
            if let Some(origin) = &mut origins[operand.index()] {
                origin.is_stored |= map.is_none_or(|it| it.0 != graph.type_of(operand).shape);
            }
        }
        let sums = graph.nodes[product].results[0];
        if matches!(node.op, Op::Conv { epilogue: None, .. })
            && graph.type_of(sums).bytes() >= costs.least_bytes
        {
            origins[sums.index()] = Some(Origin { product: position, maps: 0, is_stored: false });
        }
        let Some((_, program)) = map.filter(|it| it.0 == graph.type_of(sums).shape) else {
            continue;
        };
        is_summed[product] |= *program == Program::column_sum();
        let maps_before = |&operand: &Value| match origins[operand.index()] {
            Some(origin) if origin.product == product => origin.maps + 1,
            _ if graph.type_of(operand).shape.rows() == 1 => 0,
            _ => usize::MAX,
        };
        let maps = node.operands.iter().map(maps_before).max().unwrap_or(0);
        if (1..=MAX_MAPS).contains(&maps) && !program.has_sums() && node.results.len() == 1 {
            origins[node.results[0].index()] = Some(Origin { product, maps, is_stored: false });
        }
    }
    for output in &graph.outputs {
        origins[output.index()].iter_mut().for_each(|origin| origin.is_stored = true);
    }
    origins.iter().map(|origin| origin.filter(|origin| is_summed[origin.product])).collect()
}

struct Pass<'a> {
    graph: &'a mut Graph,
    /// As they were. Positions, and the tables below, refer to these.
    nodes: &'a [Node],
    sweeps: Vec<usize>,
    live_bytes: Vec<u128>,
    origins: Vec<Option<Origin>>,
    producers: Vec<Option<usize>>,
    /// Each value's latest copy, and the sweep that made it.
    copies: Vec<Option<(Value, usize)>>,
    /// Each product's sums as `f16`, once they are asked for.
    halves: Vec<Option<Value>>,
    /// What is inserted in front of each node.
    before: Vec<Vec<Node>>,
}

impl Pass<'_> {
    /// Whether the node at `reader` is better served by a copy of `value`. If so, its sweep now has
    /// the product's sums.
    fn has_source_for(&mut self, value: Value, reader: usize, costs: &GpuCosts) -> bool {
        let sweep = self.sweeps[reader];
        let origin = self.origins[value.index()].filter(|it| !it.is_stored && it.product != sweep);
        let Some(Origin { product: position, .. }) = origin else { return false };
        let node = &self.nodes[position];
        if self.current(node.results[0], sweep).is_some() {
            return true;
        }
        let product = Product::of_node(self.graph, node).expect("an origin is a convolution");
        let ty = self.graph.type_of(value);
        let narrows = fits_f16(&product) && ty.dtype == DType::F32;
        let stored = if narrows { Type { dtype: DType::F16, ..ty } } else { ty };
        let is_cheap = costs.is_cheap(&product, stored.dtype.bits() / 8);
        let sums = if is_cheap && product.factors[0].bytes() <= stored.bytes() {
            // Maps do not fuse across it, so it goes where they would have the least to store.
            let earliest = (sweep + 1).max(reader.saturating_sub(MAX_LEAD)).min(reader);
            let place = (earliest..=reader).rev().min_by_key(|&place| self.live_bytes[place]);
            self.insert(place.unwrap_or(reader), node.op.clone(), &node.operands, node.tag)
        } else if narrows {
            let cast = |dtype| Op::Map {
                shape: ty.shape,
                program: Program::single(Instruction::Cast(dtype, 0)),
            };
            let halves = self.halves[position].unwrap_or_else(|| {
                self.insert(position + 1, cast(DType::F16), &node.results, node.tag)
            });
            self.halves[position] = Some(halves);
            self.insert(reader, cast(DType::F32), &[halves], self.nodes[reader].tag)
        } else {
            return false;
        };
        self.copies[node.results[0].index()] = Some((sums, sweep));
        true
    }

    fn current(&self, value: Value, sweep: usize) -> Option<Value> {
        self.copies[value.index()].filter(|copy| copy.1 == sweep).map(|copy| copy.0)
    }

    /// Repeats the maps from the product's sums to `value`, in the sweep of `reader`.
    fn copy(&mut self, value: Value, reader: usize) -> Value {
        let (sweep, nodes) = (self.sweeps[reader], self.nodes);
        if let Some(copy) = self.current(value, sweep) {
            return copy;
        }
        let product = self.origins[value.index()].map(|origin| origin.product);
        let map = &nodes[self.producers[value.index()].expect("it follows from a product")];
        let operand = |&operand: &Value| match self.origins[operand.index()] {
            Some(origin) if Some(origin.product) == product => self.copy(operand, reader),
            _ => operand,
        };
        let operands: Vec<Value> = map.operands.iter().map(operand).collect();
        let copy = self.insert(reader, map.op.clone(), &operands, map.tag);
        self.copies[value.index()] = Some((copy, sweep));
        copy
    }

    fn insert(&mut self, place: usize, op: Op, operands: &[Value], tag: u32) -> Value {
        let result = self.graph.push(op, operands, tag).expect("its types have passed before")[0];
        self.before[place].append(&mut self.graph.nodes);
        result
    }
}
