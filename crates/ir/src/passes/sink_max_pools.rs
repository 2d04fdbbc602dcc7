//! Moves a max pool behind the BatchNorm and the sign that follow it. The passes then take the
//! signs in the product's epilogue, and its sums never lie in memory as floats.
//!
//! Adding a finite number, or multiplying by a positive one, keeps the order of floats however it
//! rounds, and makes no NaN. So the sign of the maximum is the maximum of the signs, to the bit.

use alloc::vec;
use alloc::vec::Vec;

use crate::{Binary, DType, Graph, Instruction, Node, Op, Pooling, TypeError, Value};

/// `constants` has the bytes of each of the graph's inputs, where they are known.
pub fn sink_max_pools(old: &Graph, constants: &[Option<&[u8]>]) -> Result<Graph, TypeError> {
    let mut known = vec![None; old.value_count()];
    old.inputs.iter().zip(constants).for_each(|(input, &bytes)| known[input.index()] = bytes);
    let leads_to_sign = values_that_rise_to_a_sign(old, &known);
    // For each value whose pool has been put off, that pool's window and tag.
    let mut waiting = vec![None; old.value_count()];
    old.rewritten(&mut |graph, node, mut operands| {
        let (mut op, result) = (node.op.clone(), node.results[0].index());
        match (&mut op, waiting[node.operands[0].index()]) {
            (Op::Pool(Pooling::Max, window), _) if leads_to_sign[result] => {
                waiting[result] = Some((*window, node.tag));
                return Ok(operands);
            }
            (Op::Map { shape, .. }, pool @ Some(_)) if leads_to_sign[result] => {
                (*shape, waiting[result]) = (graph.type_of(operands[0]).shape, pool);
            }
            (_, Some((window, tag))) => {
                operands = graph.push(Op::Pool(Pooling::Max, window), &operands, tag)?;
            }
            (_, None) => {}
        }
        graph.push(op, &operands, node.tag)
    })
}

/// Marks the values whose only use is to have their sign taken, after ops that keep the order.
fn values_that_rise_to_a_sign(graph: &Graph, known: &[Option<&[u8]>]) -> Vec<bool> {
    let (uses, mut marks) = (graph.use_counts(), vec![false; graph.value_count()]);
    let each_channel = |value: Value, holds: fn(f32) -> bool| {
        let (ty, bytes) = (graph.type_of(value), known[value.index()]);
        let holds =
            |bytes: &[u8]| bytes.as_chunks().0.iter().all(|&x| holds(f32::from_le_bytes(x)));
        ty.dtype == DType::F32 && ty.shape.rows() == 1 && bytes.is_some_and(holds)
    };
    for Node { op, operands, results, .. } in graph.nodes().iter().rev() {
        let Op::Map { shape, program } = op else { continue };
        let rises = match program.instructions[..] {
            [Instruction::Cast(DType::Bit, 0)] => true,
            [Instruction::Binary(Binary::Add | Binary::Sub, 0, 1)] => {
                marks[results[0].index()] && each_channel(operands[1], f32::is_finite)
            }
            [Instruction::Binary(Binary::Mul | Binary::Div, 0, 1)] => {
                marks[results[0].index()] && each_channel(operands[1], |x| x.is_finite() && x > 0.0)
            }
            _ => false,
        };
        let x = operands[0];
        marks[x.index()] = rises && uses[x.index()] == 1 && graph.type_of(x).shape == *shape;
    }
    marks
}
