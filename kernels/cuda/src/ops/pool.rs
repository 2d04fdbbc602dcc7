//! Pooling and its gradient.

use bitgrad_ir::{DType, Pooling, Type, Window};

use super::program::Code;
use super::{Request, names, sums};
use crate::launch::RUN;
use crate::{Launch, Routine, Slot, Source};

const FILES: &[&str] = &[include_str!("../../cu/window.cu"), include_str!("../../cu/pool.cu")];

pub(super) fn pool(kind: Pooling, window: &Window, request: &Request) -> Routine {
    let (x, pooled, taps) = (request.operands[0], request.results[0].shape, request.results.get(1));
    let (code, is_average) = (Code::behind(request), kind == Pooling::Average);
    let launch = start("pool", &format!("Pool<{is_average}, "), taps, &code, request);
    let launch = if taps.is_some() { launch.writes(Slot::Result(1)) } else { launch.null() };
    code.pass_to(launch.window(window, &x.shape, &pooled)).into()
}

pub(super) fn pool_grad(window: &Window, request: &Request) -> Routine {
    let (dy, taps, code) = (request.operands[0], request.operands.get(1), Code::behind(request));
    let launch = start("pool_grad", "PoolGrad<", taps, &code, request);
    let launch = if taps.is_some() { launch.reads(Slot::Operand(1)) } else { launch.null() };
    code.pass_to(launch.window(window, &request.results[0].shape, &dy.shape)).into()
}

/// The rest of the kernel's template arguments, and its arguments up to the taps.
fn start(
    name: &'static str,
    kernel: &str,
    taps: Option<&Type>,
    code: &Code,
    request: &Request,
) -> Launch {
    let Type { dtype, shape } = request.results[0];
    let (rows, channels) = (shape.rows(), shape.columns());
    let kernel = format!(
        "{kernel}{}, {}, {}, {}, {}, {}, Program>",
        names::dtype(dtype),
        request.accumulator(),
        names::dtype(taps.map_or(DType::U8, |taps| taps.dtype)),
        taps.is_some(),
        channels.is_multiple_of(RUN),
        if code.has_sums() { "Bands" } else { "Runs" },
    );
    let source = code.define_in(Source::new(name, FILES, &kernel));
    let launch = match code.has_sums() {
        true => sums::in_bands(source, shape),
        false => Launch::for_runs(source, rows, channels).runs(rows, channels),
    };
    launch.reads(Slot::Operand(0))
}
