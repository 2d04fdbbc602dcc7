//! Attention and its gradient.

use bitgrad_ir::DType::{Bool, F32, F64, I32};
use bitgrad_ir::Op;

use super::SUM_TOLERANCE;
use fastrand::Rng;

use crate::support::{Case, Data, on_reference};

pub fn attention(rng: &mut Rng) -> Vec<Case> {
    let mut cases = Vec::new();
    for (dtype, causal, [batch, queries, keys, heads, groups, d, e], mask) in [
        (F32, false, [2, 3, 37, 2, 2, 5, 34], None),
        (F32, true, [1, 35, 35, 4, 2, 33, 3], None),
        (F32, true, [2, 5, 7, 3, 1, 4, 4], Some([2, 1, 1, 7])),
        (F32, false, [2, 3, 33, 2, 1, 4, 4], Some([1, 2, 3, 33])),
        (F32, true, [1, 0, 2, 2, 1, 4, 4], None),
        (F32, true, [1, 2, 0, 2, 1, 4, 4], None),
        (F64, true, [1, 6, 4, 2, 1, 3, 5], None),
    ] {
        let seed = rng.u64(..);
        let operands = |more: &mut dyn FnMut(&mut Rng) -> Vec<Data>, is_masked: bool| {
            let rng = &mut Rng::with_seed(seed);
            let shapes =
                [[batch, queries, heads, d], [batch, keys, groups, d], [batch, keys, groups, e]];
            let mut operands: Vec<_> =
                shapes.iter().map(|dims| Data::random(rng, dtype, dims)).collect();
            let mask = mask.filter(|_| is_masked).map(|dims| Data::random(rng, Bool, &dims));
            operands.extend(more(rng).into_iter().chain(mask));
            operands
        };
        let tolerance = if dtype == F64 { 1e-13 } else { SUM_TOLERANCE };
        let (op, plain) = (Op::Attention { causal }, operands(&mut |_| Vec::new(), true));
        let mut statistics = on_reference(&op, &plain).unwrap().pop();
        let mut of_result = |rng: &mut Rng| {
            let [dy, expected] =
                [e, 1].map(|width| Data::random(rng, dtype, &[batch, queries, heads, width]));
            vec![dy, statistics.take().unwrap(), expected]
        };
        let mut cache = |rng: &mut Rng| {
            let [keys, values] =
                [d, e].map(|width| Data::random(rng, dtype, &[batch, 40, groups, width]));
            vec![keys, values, Data::from_fn(I32, &[], || 31.0)]
        };
        cases.extend([
            Case {
                op: Op::AttentionGrad { causal },
                operands: operands(&mut of_result, true),
                tolerance,
            },
            Case { op: op.clone(), operands: operands(&mut cache, false), tolerance },
            Case { op, operands: plain, tolerance },
        ]);
    }
    cases
}
