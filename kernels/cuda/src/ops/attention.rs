//! Attention and its gradient, with a warp for each row of a result.

use bitgrad_ir::Attention;

use super::{Request, movement, names};
use crate::launch::THREADS;
use crate::{Launch, Routine, Slot, Source};

const WARP: usize = 32;

pub(super) fn attention(request: &Request) -> Routine {
    let dims = dims(request);
    let rows = dims.batch * dims.queries * dims.heads;
    let mut launch = start("attention", "Attention", "", rows, request);
    launch = (0..3).map(Slot::Operand).fold(launch, Launch::reads);
    launch = reads_if(launch, dims.mask_steps.is_some(), 3);
    launch = (3..6).fold(launch, |launch, at| reads_if(launch, dims.capacity.is_some(), at));
    launch = launch.writes(Slot::Result(0)).writes(Slot::Result(1));
    let mut routine =
        Routine::from(sizes(launch, &dims, rows).numbers([dims.capacity.unwrap_or(0)]));
    if let Some(capacity) = dims.capacity {
        routine.push(movement::check_index(5, capacity + 1));
    }
    routine
}

pub(super) fn attention_grad(request: &Request) -> Routine {
    let (dims, mut routine) = (dims(request), Routine::default());
    let side = |of_keys: bool, rows: usize| {
        let launch =
            start("attention_grad", "AttentionGrad", &format!(", {of_keys}"), rows, request);
        let launch = (0..6).map(Slot::Operand).fold(launch, Launch::reads);
        let launch = reads_if(launch, dims.mask_steps.is_some(), 6);
        let launch = match of_keys {
            true => launch.writes(Slot::Result(1)).writes(Slot::Result(2)),
            false => launch.writes(Slot::Result(0)).null(),
        };
        sizes(launch, &dims, rows)
    };
    routine.push(side(false, dims.batch * dims.queries * dims.heads));
    routine.push(side(true, dims.batch * dims.keys * dims.groups));
    routine
}

fn dims(request: &Request) -> Attention {
    Attention::new(request.op, request.operands).expect("the shape rule has passed")
}

fn start(name: &'static str, kernel: &str, more: &str, rows: usize, request: &Request) -> Launch {
    let dtype = request.operands[0].dtype;
    let files = [names::SCALAR, include_str!("../../cu/attention.cu")];
    let source = Source::new(name, &files, &format!("{kernel}<{}{more}>", names::number(dtype)));
    Launch::for_threads(source, rows * WARP).shared(THREADS * dtype.bits() / 8)
}

fn reads_if(launch: Launch, is_there: bool, operand: usize) -> Launch {
    if is_there { launch.reads(Slot::Operand(operand)) } else { launch.null() }
}

/// The `AttentionSizes` of a kernel with so many warps.
fn sizes(launch: Launch, dims: &Attention, rows: usize) -> Launch {
    launch
        .divisors([dims.queries, dims.keys, dims.heads, dims.groups, dims.heads_per_group()])
        .numbers([rows, dims.keys, dims.key_width, dims.value_width, dims.causal.into()])
        .numbers(dims.mask_steps.unwrap_or_default())
}
