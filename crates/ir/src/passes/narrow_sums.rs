//! Stores the sums of a binary product in 16 bits, where that is exact and maps are all that read them.
//!
//! BatchNorm needs its input twice, so in training the sums cannot stay in an epilogue. They are small
//! whole numbers, which `f16` holds exactly. Each reader widens them, and repeats a ReLU that was the
//! product's epilogue.

use alloc::vec;
use alloc::vec::Vec;

use crate::{DType, Graph, Instruction, Node, Op, Output, Product, Program, Type, Value};

/// Smaller sums stay in the second-level caches, where converting costs more than it saves.
const MIN_BYTES: usize = 2 << 20;

/// `f16` holds every whole number up to this, and every even one up to twice as much.
const EXACT: usize = 2048;

/// A longer epilogue is not worth repeating.
const MAX_INSTRUCTIONS: usize = 1;

/// Leaves a small map in front of each reader, for `fuse_maps` to join. Returns whether it left any.
///
/// If `epilogues_can_sum`, a map that alone reads the sums will be their epilogue, and none is stored.
pub(super) fn narrow_sums(graph: &mut Graph, epilogues_can_sum: bool) -> bool {
    let origins = find_origins(graph, epilogues_can_sum);
    if origins.iter().all(Option::is_none) {
        return false;
    }
    let nodes = core::mem::take(&mut graph.nodes);
    for node in &nodes {
        let mut node = node.clone();
        let origin = node.results.first().and_then(|result| origins[result.index()]);
        if origin.is_some() {
            graph.types[node.results[0].index()].dtype = DType::F16;
            if let Op::Conv { epilogue, .. } = &mut node.op {
                *epilogue = Some(Program::single(Instruction::Cast(DType::F16, 0)));
                node.operands.truncate(2);
            }
        } else {
            for operand in &mut node.operands {
                if let Some(origin) = origins[operand.index()] {
                    *operand = widen(graph, &nodes[origin], *operand, node.tag);
                }
            }
        }
        graph.nodes.push(node);
    }
    true
}

/// For each value that will be narrow, the position of its product. Such a value is a product's
/// result, or a reshape or a slice of one.
fn find_origins(graph: &Graph, epilogues_can_sum: bool) -> Vec<Option<usize>> {
    let uses = graph.use_counts();
    let mut origins = vec![None; graph.value_count()];
    let mut is_refused = vec![false; graph.nodes.len()];
    for (position, node) in graph.nodes.iter().enumerate() {
        for &operand in &node.operands {
            let Some(origin): Option<usize> = origins[operand.index()] else { continue };
            let (ty, whole) =
                (graph.type_of(operand), graph.type_of(graph.nodes[origin].results[0]));
            match &node.op {
                Op::Reshape(_) | Op::Slice { .. } => {
                    origins[node.results[0].index()] = Some(origin)
                }
                Op::Map { shape, program }
                    if *shape == ty.shape && !program.uses_f64(&graph.types_of(&node.operands)) =>
                {
                    let Node { op, results, .. } = &graph.nodes[origin];
                    is_refused[origin] |= epilogues_can_sum
                        && op.can_lead_map()
                        && results[0] == operand
                        && uses[operand.index()] == 1;
                }
                // Any other reader needs a pass of its own, which only a sample is worth.
                _ => is_refused[origin] |= 8 * ty.bytes() > whole.bytes(),
            }
        }
        if suits(graph, node) {
            origins[node.results[0].index()] = Some(position);
        }
    }
    for origin in graph.outputs.iter().filter_map(|output| origins[output.index()]) {
        is_refused[origin] = true;
    }
    origins.iter().map(|origin| origin.filter(|&origin| !is_refused[origin])).collect()
}

fn suits(graph: &Graph, node: &Node) -> bool {
    let (Op::Conv { .. }, Some(product)) = (&node.op, Product::of_node(graph, node)) else {
        return false;
    };
    let result = graph.type_of(node.results[0]);
    let is_repeatable = |program: &Program| {
        let is_single = |ty: &Type| ty.shape.rank() == 0;
        program.instructions.len() <= MAX_INSTRUCTIONS
            && node.results.len() == 1
            && graph.types_of(&node.operands[2..]).iter().all(is_single)
    };
    fits_f16(&product)
        && result.dtype == DType::F32
        && result.bytes() >= MIN_BYTES
        && product.epilogue.is_none_or(is_repeatable)
}

/// Whether `f16` holds every sum that a forward product can have.
pub(super) fn fits_f16(product: &Product) -> bool {
    // An even number of signs has an even sum, and so has the padding in their place.
    let most = if product.dims.group_channels()[0].is_multiple_of(2) { 2 * EXACT } else { EXACT };
    product.dtypes() == [DType::Bit; 2] && product.dims.depth() <= most
}

/// Appends the map that gives what `halves` held before it was narrow.
fn widen(graph: &mut Graph, product: &Node, halves: Value, tag: u32) -> Value {
    let Op::Conv { epilogue, .. } = &product.op else { unreachable!("an origin is a convolution") };
    let own = epilogue.clone().unwrap_or_else(Program::copy);
    // The cast comes first, and takes the place of the sums.
    let name = |register: usize| match register {
        0 => own.inputs,
        _ => register + usize::from(register >= own.inputs),
    };
    let mut instructions = vec![Instruction::Cast(DType::F32, 0)];
    instructions.extend(own.instructions.iter().map(|instruction| instruction.renamed(name)));
    let outputs = vec![Output::Store(name(own.outputs[0].register()))];
    let shape = graph.type_of(halves).shape;
    let op = Op::Map { shape, program: Program { inputs: own.inputs, instructions, outputs } };
    let result = graph.define(Type { dtype: DType::F32, shape });
    let operands = [&[halves], &product.operands[2..]].concat();
    graph.nodes.push(Node { op, operands, results: vec![result], tag });
    result
}
