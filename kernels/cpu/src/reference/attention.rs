//! Attention and its gradient, one query at a time.

use alloc::vec::Vec;

use bitgrad_ir::{Attention, Op, Unary};

use super::{Array, positions};
use crate::Fault;
use crate::scalar::math;

/// One head of one sequence at one position.
#[derive(Clone, Copy)]
struct Query {
    sequence: usize,
    position: usize,
    head: usize,
}

pub(super) fn compute(op: &Op, operands: &[Array], results: &mut [Array]) -> Result<(), Fault> {
    let types: Vec<_> = operands.iter().map(|operand| operand.ty).collect();
    let dims = &Attention::new(op, &types).expect("the shape rule has passed");
    if matches!(op, Op::AttentionGrad { .. }) {
        attention_grad(dims, operands, results);
        return Ok(());
    }
    attention(dims, operands, results)
}

fn attention(dims: &Attention, operands: &[Array], results: &mut [Array]) -> Result<(), Fault> {
    let past = match dims.capacity {
        Some(capacity) => Fault::check_length(operands[5].values[0] as i32, capacity)?,
        None => 0,
    };
    // The keys are operand 1 and the values operand 2, with their caches two further on.
    let of_key = |operand: usize, query: Query, key: usize| {
        let (from, key) = if key < past { (operand + 2, key) } else { (operand, key - past) };
        row(&operands[from], [query.sequence, key, query.head / dims.heads_per_group()])
    };
    for (index, query) in queries(&operands[0]) {
        let q = row(&operands[0], [query.sequence, query.position, query.head]);
        let scores =
            || seen(dims, operands, query, past).map(|key| (key, dot(q, of_key(1, query, key))));
        let peak = scores().map(|(_, score)| score).fold(f64::NEG_INFINITY, f64::max);
        let peak = if peak == f64::NEG_INFINITY { 0.0 } else { peak };
        let total = scores().fold(0.0, |total, (_, score)| total + exp(score - peak));
        results[1].values[2 * index..][..2].copy_from_slice(&[peak, total]);
        let result = &mut results[0].values[index * dims.value_width..];
        for (key, score) in scores() {
            add_multiple(result, weight(score, &[peak, total]), of_key(2, query, key));
        }
    }
    Ok(())
}

fn attention_grad(dims: &Attention, operands: &[Array], results: &mut [Array]) {
    for (index, query) in queries(&operands[0]) {
        let at = [query.sequence, query.position, query.head];
        let [q, dy, statistics, expected] = [0, 3, 4, 5].map(|operand| row(&operands[operand], at));
        for key in seen(dims, operands, query, 0) {
            let at = [query.sequence, key, query.head / dims.heads_per_group()];
            let (k, v) = (row(&operands[1], at), row(&operands[2], at));
            let weight = weight(dot(q, k), statistics);
            let d_score = weight * (dot(dy, v) - expected[0]);
            let key = (at[0] * dims.keys + at[1]) * dims.groups + at[2];
            add_multiple(&mut results[0].values[index * dims.key_width..], d_score, k);
            add_multiple(&mut results[1].values[key * dims.key_width..], d_score, q);
            add_multiple(&mut results[2].values[key * dims.value_width..], weight, dy);
        }
    }
}

fn queries(q: &Array) -> impl Iterator<Item = (usize, Query)> {
    let rows = q.ty.shape.with(3, 1).expect("the statistics are larger");
    positions(rows).map(|at| Query { sequence: at[0], position: at[1], head: at[2] }).enumerate()
}

fn seen<'a>(
    dims: &Attention,
    operands: &'a [Array],
    query: Query,
    past: usize,
) -> impl Iterator<Item = usize> + use<'a> {
    let mask = dims.mask_steps.and(operands.last());
    dims.seen_by(query.position, past).filter(move |&key| {
        let at = [query.sequence, query.head, query.position, key];
        mask.is_none_or(|mask| mask.values[mask.index(&at)] != 0.0)
    })
}

fn row(array: &Array, [sequence, position, head]: [usize; 3]) -> &[f64] {
    let shape = array.ty.shape;
    &array.values[((sequence * shape[1] + position) * shape[2] + head) * shape[3]..][..shape[3]]
}

fn weight(score: f64, statistics: &[f64]) -> f64 {
    if statistics[1] == 0.0 { 0.0 } else { exp(score - statistics[0]) / statistics[1] }
}

fn exp(x: f64) -> f64 {
    math::of_double(Unary::Exp, x)
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).fold(0.0, |sum, (a, b)| sum + a * b)
}

fn add_multiple(sums: &mut [f64], factor: f64, terms: &[f64]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}
