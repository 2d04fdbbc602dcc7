//! The host's side of `cu/im2col.cu`, which finds the elements of a product's factors.

use bitgrad_ir::{AxisMap, ConvDims, Phases, Product, ProductKind};

use super::is_specialized;
use crate::Launch;
use crate::launch::RUN;

/// Keeps the phases of three axes within a grid's second dimension.
const MAX_PHASES: usize = 40;

/// The C++ type that addresses the factors.
pub(super) fn kind(product: &Product) -> String {
    match product.kind {
        ProductKind::Forward => "Forward<Known>".into(),
        ProductKind::InputGrad => "InputGrad<Known>".into(),
        ProductKind::WeightGrad => "WeightGrad<Known>".into(),
        ProductKind::Matmul { transposed: [left, right] } => format!("Matmul<{}, {right}>", !left),
    }
}

/// For each factor, whether neighbours in memory are neighbours along the depth.
pub(super) fn along_depth(product: &Product) -> [bool; 2] {
    match product.kind {
        ProductKind::Forward => [true, false],
        ProductKind::InputGrad => [true, true],
        ProductKind::WeightGrad => [false, false],
        ProductKind::Matmul { transposed: [left, right] } => [!left, right],
    }
}

/// For each factor, whether none of its runs straddles the end of a row or of a group.
pub(super) fn has_whole_runs(product: &Product) -> [bool; 2] {
    product.factors.map(|factor| (factor.shape.columns() / product.dims.groups).is_multiple_of(RUN))
}

/// Of an input gradient. An axis that the kernel cannot cut is one phase, as if its stride were 1,
/// and the kernel takes the taps that miss as zeros.
fn phases(product: &Product) -> [Phases; 3] {
    product.dims.maps().map(|map| {
        let is_cut = map.dilation == 1 && map.stride <= map.input.min(MAX_PHASES);
        Phases::transposed(if is_cut { map } else { AxisMap { stride: 1, ..map } })
    })
}

/// How many slices the result comes in, before any split of K, and the rows of each.
pub(super) fn slices_and_rows(product: &Product) -> [usize; 2] {
    if product.kind != ProductKind::InputGrad {
        return [product.matrices, product.gemm()[0]];
    }
    phases(product).iter().fold([1, product.dims.batch], |[slices, rows], axis| {
        [slices * axis.period(), rows * axis.most_positions()]
    })
}

/// The depth of the deepest slice, before any split of K.
pub(super) fn most_depth(product: &Product) -> usize {
    if product.kind != ProductKind::InputGrad {
        return product.gemm()[2];
    }
    phases(product).iter().fold(product.dims.group_channels()[1], |k, axis| k * axis.most_taps())
}

/// The depth of each slice, before any split of K.
pub(super) fn depths(product: &Product) -> Vec<usize> {
    if product.kind != ProductKind::InputGrad {
        return vec![product.gemm()[2]; product.matrices];
    }
    phases(product).iter().fold(vec![product.dims.group_channels()[1]], |depths, axis| {
        let along = |k| (0..axis.period()).map(move |first| k * axis.get(first).map.taps);
        depths.into_iter().flat_map(along).collect()
    })
}

/// Appends a `ConvSizes`.
pub(super) fn conv_sizes(dims: &ConvDims, launch: Launch) -> Launch {
    launch
        .window_of(dims)
        .divisors(dims.group_channels())
        .numbers([dims.in_channels, dims.out_channels])
        .signed(dims.fill.value().into())
}

/// Appends the `Sizes` of the product's [`kind`].
pub(super) fn pass_sizes(product: &Product, launch: Launch) -> Launch {
    if let ProductKind::Matmul { .. } = product.kind {
        return launch.sizes(false, |launch| launch.numbers(product.gemm()).signed(0));
    }
    launch.sizes(is_specialized(product), |launch| {
        let launch = conv_sizes(&product.dims, launch);
        if product.kind != ProductKind::InputGrad {
            return launch;
        }
        launch.divisors(phases(product).into_iter().flat_map(|axis| {
            let taps = axis.most_taps();
            [axis.period(), axis.most_positions(), taps, (taps - 1).max(1)]
        }))
    })
}
