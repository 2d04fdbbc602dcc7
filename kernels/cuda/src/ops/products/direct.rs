//! The products, term by term, for whatever no faster kernel takes: `cu/direct.cu`.

use bitgrad_ir::{ConvDims, Product, ProductKind};

use super::{WINDOW, split_k};
use crate::launch::RUN;
use crate::ops::program::Code;
use crate::ops::{Request, names};
use crate::{Launch, Routine, Slot, Source};

const FILES: &[&str] = &[WINDOW, include_str!("../../../cu/direct.cu")];

/// A weight gradient splits K until it has about this many threads.
const BUSY_THREADS: usize = 1 << 17;
const LEAST_SPLIT_POSITIONS: usize = 64;

pub(super) fn plan(product: &Product, request: &Request) -> Routine {
    let (rows, columns) = (product.sums.shape.rows(), product.sums.shape.columns());
    match product.kind {
        ProductKind::Matmul { transposed } => {
            let [m, n, depth] = product.gemm();
            let ([a, b], sum) =
                (product.dtypes().map(names::dtype), names::dtype(product.sums.dtype));
            let kernel = format!("DirectMatmul<{a}, {b}, {sum}>");
            factors(Source::new("direct_matmul", FILES, &kernel), rows, n)
                .writes(Slot::Result(0))
                .runs(rows, n)
                .divisors([m])
                .numbers([n, depth])
                .numbers(transposed.map(usize::from))
                .into()
        }
        ProductKind::Forward => {
            let code = Code::epilogue(product, request);
            let kernel = format!("DirectConv<{}, Program>", parameters(product));
            let source = code.define_in(Source::new("direct_conv", FILES, &kernel));
            let launch = factors(source, rows, columns).runs(rows, columns);
            code.pass_to(pass_sizes(&product.dims, launch)).into()
        }
        ProductKind::InputGrad => {
            let kernel = format!("DirectInputGrad<{}>", parameters(product));
            let launch = factors(Source::new("direct_input_grad", FILES, &kernel), rows, columns);
            pass_sizes(&product.dims, launch.writes(Slot::Result(0)).runs(rows, columns)).into()
        }
        ProductKind::WeightGrad => {
            let positions = product.dims.output_rows();
            let most_splits = BUSY_THREADS.div_ceil((rows * columns.div_ceil(RUN)).max(1));
            let split_positions = positions.div_ceil(most_splits).max(LEAST_SPLIT_POSITIONS);
            let splits = positions.div_ceil(split_positions).max(1);

            let kernel = format!("DirectWeightGrad<{}>", parameters(product));
            let source = Source::new("direct_weight_grad", FILES, &kernel);
            let launch = factors(source, splits * rows, columns);
            split_k(product, splits, |target| {
                let launch = launch.writes(target).runs(splits * rows, columns).divisors([rows]);
                pass_sizes(&product.dims, launch.numbers([positions, split_positions]))
            })
        }
    }
}

fn factors(source: Source, rows: usize, columns: usize) -> Launch {
    Launch::for_runs(source, rows, columns).reads(Slot::Operand(0)).reads(Slot::Operand(1))
}

/// The template arguments that the three kernels of a convolution start with.
fn parameters(product: &Product) -> String {
    let (groups, channels @ [_, outputs]) = (product.dims.groups, product.dims.group_channels());
    let grouping = if groups > 1 && channels == [1, 1] {
        "Depthwise"
    } else if groups == 1 || outputs.is_multiple_of(RUN) {
        "OneGroup"
    } else {
        "Any"
    };
    let ([a, b], sum) = (product.dtypes().map(names::dtype), names::dtype(product.sums.dtype));
    let whole = product.sums.shape.columns().is_multiple_of(RUN);
    format!("{a}, {b}, {sum}, Grouping::{grouping}, {whole}")
}

/// Appends `Channels` and `Window`.
fn pass_sizes(dims: &ConvDims, launch: Launch) -> Launch {
    launch
        .numbers([dims.in_channels, dims.out_channels])
        .numbers(dims.group_channels())
        .divisors(dims.group_channels())
        .signed(dims.fill.value().into())
        .window_of(dims)
}
