//! Rounds a product's factor to half precision before a max pool and not after, so that halves move.
//!
//! Rounding keeps the order, so the maximum is the same number. Only a zero may get another sign,
//! which no product shows, since its sums start from +0.

use alloc::vec;

use crate::{Binary, DType, Graph, Instruction, Node, Op, Pooling, Program, Type, Value};

pub(super) fn narrow_early(graph: &mut Graph) {
    let (uses, producers) = (graph.use_counts(), graph.producers());
    // The uses to which the sign of a zero is nothing: as a factor, and in the `x - x` of a probe for NaN.
    let mut blind_uses = vec![0; graph.value_count()];
    for Node { op, operands, .. } in &graph.nodes {
        let is_probe = matches!(op, Op::Map { program, .. } if program.inputs == 1
            && program.instructions.first() == Some(&Instruction::Binary(Binary::Sub, 0, 0))
            && program.instructions[1..].iter().all(|it| it.operands().all(|read| read > 0))
            && program.outputs.iter().all(|output| output.register() > 0));
        let blind = if op.is_product() { 2 } else { usize::from(is_probe) };
        operands[..blind].iter().for_each(|operand| blind_uses[operand.index()] += 1);
    }
    for position in 0..graph.nodes.len() {
        let cast = graph.nodes[position].clone();
        let Op::Map { shape, program } = cast.op else { continue };
        let (pooled, rounded) = (cast.operands.first(), cast.results[0]);
        let dtype = graph.type_of(rounded).dtype;
        let rounds = matches!(dtype, DType::F16 | DType::BF16)
            && program == Program::single(Instruction::Cast(dtype, 0))
            && blind_uses[rounded.index()] == uses[rounded.index()];
        let is_own = |&&value: &&Value| {
            uses[value.index()] == 1 && graph.type_of(value) == Type { dtype: DType::F32, shape }
        };
        let source = pooled.filter(is_own).filter(|_| rounds).and_then(|it| producers[it.index()]);
        let is_max_pool =
            |&source: &usize| matches!(graph.nodes[source].op, Op::Pool(Pooling::Max, _));
        let Some(source) = source.filter(is_max_pool) else { continue };

        let pool = graph.nodes[source].clone();
        let shape = graph.type_of(pool.operands[0]).shape;
        let halves = vec![graph.define(Type { dtype, shape })];
        let op = Op::Map { shape, program };
        graph.nodes[source] =
            Node { op, operands: pool.operands, results: halves.clone(), tag: cast.tag };
        graph.nodes[position] =
            Node { op: pool.op, operands: halves, results: cast.results, tag: pool.tag };
    }
}
