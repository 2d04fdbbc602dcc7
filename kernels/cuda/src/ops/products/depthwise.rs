//! Depthwise convolutions and their gradients: `cu/depthwise.cu`.

use bitgrad_ir::{Product, ProductKind};

use super::{BUSY_BLOCKS, IM2COL, STAGED, TILE, WINDOW, im2col, split_k};
use crate::launch::{RUN, THREADS};
use crate::ops::program::Code;
use crate::ops::{Request, names};
use crate::{Launch, Routine, Slot, Source};

const FILES: &[&str] = &[WINDOW, TILE, IM2COL, STAGED, include_str!("../../../cu/depthwise.cu")];

const BUSY_THREADS: usize = 2 * BUSY_BLOCKS * THREADS;

/// The rows that share a thread's weights, if there are threads to spare.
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
    let strip_rows = if slices * rows * channels / RUN >= BUSY_THREADS { STRIP_ROWS } else { 1 };
    let (strips, kind) = (rows.div_ceil(strip_rows), im2col::kind(product));
    let sum = names::dtype(product.sums.dtype);
    let kernel = format!("Depthwise<{kind}, {strip_rows}, {a}, {b}, {sum}, Known, Program>");
    let code = Code::epilogue(product, request);
    let source = code.define_in(Source::new("depthwise", FILES, &kernel));
    let launch =
        factors(Launch::new(source, [(strips * channels / RUN).div_ceil(THREADS), slices, 1]));
    let launch = im2col::pass_sizes(product, launch.runs(strips, channels).numbers([rows]));
    Some(code.pass_to(launch).into())
}
