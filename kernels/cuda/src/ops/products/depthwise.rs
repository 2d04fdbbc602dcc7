//! Depthwise convolutions and their gradients: `cu/depthwise.cu`.

use bitgrad_ir::{Product, ProductKind};

use super::{BUSY_BLOCKS, IM2COL, STAGED, TILE, WINDOW, im2col, split_k};
use crate::launch::{RUN, THREADS};
use crate::ops::program::Code;
use crate::ops::{Request, names, sums};
use crate::{Launch, Routine, Slot, Source};

const FILES: &[&str] = &[WINDOW, TILE, IM2COL, STAGED, include_str!("../../../cu/depthwise.cu")];

const BUSY_THREADS: usize = 2 * BUSY_BLOCKS * THREADS;

/// The rows that share a thread's weights, if there are threads to spare. `Bands` has as many.
const STRIP_ROWS: usize = 4;

/// The taps that share a thread's gradient.
const TAPS: usize = 9;
const MAX_TAPS: usize = TAPS * u16::MAX as usize;
const LEAST_SPLIT_POSITIONS: usize = 16;

pub(super) fn plan(product: &Product, request: &Request) -> Option<Routine> {
    let dims = &product.dims;
    let (channels, taps) = (dims.in_channels, dims.taps());
    if dims.group_channels() != [1, 1] || !channels.is_multiple_of(RUN) || taps > MAX_TAPS {
        return None;
    }
    let [a, b] = product.dtypes().map(names::dtype);
    let factors = |launch: Launch| launch.reads(Slot::Operand(0)).reads(Slot::Operand(1));

    if product.kind == ProductKind::WeightGrad {
        let (positions, turns) = (dims.output_rows(), taps.div_ceil(TAPS));
        let splits = BUSY_THREADS.div_ceil(turns * channels / RUN);
        let splits = splits.min(positions.div_ceil(LEAST_SPLIT_POSITIONS));
        let kernel = format!("DepthwiseWeightGrad<{TAPS}, {a}, {b}, Known>");
        let source = Source::new("depthwise_weight_grad", FILES, &kernel);
        let launch = Launch::new(source, [(splits * channels / RUN).div_ceil(THREADS), turns, 1]);
        return Some(split_k(product, splits, |partials| {
            let launch = factors(launch).writes(partials).runs(splits, channels);
            im2col::pass_sizes(product, launch.numbers([positions]))
        }));
    }

    let [slices, rows] = im2col::slices_and_rows(product);
    let code = Code::epilogue(product, request);
    let is_summing = code.has_sums() && slices == 1;
    let is_busy = slices * rows * channels / RUN >= BUSY_THREADS;
    let strip_rows = if is_summing || is_busy { STRIP_ROWS } else { 1 };
    let (strips, kind) = (rows.div_ceil(strip_rows), im2col::kind(product));
    let (sum, layout) =
        (names::dtype(product.sums.dtype), if is_summing { "Bands" } else { "Runs" });
    let kernel =
        format!("Depthwise<{kind}, {strip_rows}, {a}, {b}, {sum}, {layout}, Known, Program>");
    let source = code.define_in(Source::new("depthwise", FILES, &kernel));
    let launch = if is_summing {
        sums::in_bands(source, product.sums.shape)
    } else {
        let blocks = (strips * channels / RUN).div_ceil(THREADS);
        Launch::new(source, [blocks, slices, 1]).runs(strips, channels)
    };
    let launch = im2col::pass_sizes(product, factors(launch).numbers([rows]));
    Some(code.pass_to(launch).into())
}
