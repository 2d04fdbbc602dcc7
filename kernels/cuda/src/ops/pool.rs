//! Pooling and its gradient.

use bitgrad_ir::{DType, Pooling, Window};

use super::{Request, names};
use crate::launch::RUN;
use crate::{Launch, Routine, Slot, Source};

const FILES: &[&str] = &[include_str!("../../cu/window.cu"), include_str!("../../cu/pool.cu")];

pub(super) fn pool(kind: Pooling, window: &Window, request: &Request) -> Routine {
    let (x, pooled, taps) = (request.operands[0], request.results[0].shape, request.results.get(1));
    let (rows, channels) = (pooled.rows(), pooled.columns());
    let kernel = format!(
        "Pool<{}, {}, {}, {}, {}, {}>",
        names::dtype(x.dtype),
        request.accumulator(),
        names::dtype(taps.map_or(DType::U8, |taps| taps.dtype)),
        kind == Pooling::Average,
        taps.is_some(),
        channels.is_multiple_of(RUN),
    );
    let launch = Launch::for_runs(Source::new("pool", FILES, &kernel), rows, channels)
        .reads(Slot::Operand(0))
        .writes(Slot::Result(0));
    let launch = if taps.is_some() { launch.writes(Slot::Result(1)) } else { launch.null() };
    launch.runs(rows, channels).numbers([channels]).window(window, &x.shape, &pooled).into()
}

pub(super) fn pool_grad(window: &Window, request: &Request) -> Routine {
    let (dy, taps, input) =
        (request.operands[0], request.operands.get(1), request.results[0].shape);
    let (rows, channels) = (input.rows(), input.columns());
    let kernel = format!(
        "PoolGrad<{}, {}, {}, {}, {}>",
        names::dtype(dy.dtype),
        request.accumulator(),
        names::dtype(taps.map_or(DType::U8, |taps| taps.dtype)),
        taps.is_some(),
        channels.is_multiple_of(RUN),
    );
    let launch = Launch::for_runs(Source::new("pool_grad", FILES, &kernel), rows, channels)
        .reads(Slot::Operand(0));
    let launch = if taps.is_some() { launch.reads(Slot::Operand(1)) } else { launch.null() };
    launch
        .writes(Slot::Result(0))
        .runs(rows, channels)
        .numbers([channels])
        .window(window, &input, &dy.shape)
        .into()
}
