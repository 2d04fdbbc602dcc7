//! Every product as an implicit GEMM, and what the lanes of its microkernel hold.

use core::ops::Range;

use bitgrad_ir::{ConvDims, Product, ProductKind, Type};

use super::macrokernel::{LaneAxis, MR_EDGE};
use super::matrix::Matrix;
use super::microkernel::Microkernels;
use super::windows::Windows;
use crate::Cpu;

/// Groups of fewer columns waste most of a vector, so neighbouring groups share one instead.
const NARROW_GROUP: usize = 8;
/// In groups of more channels, arranging them by lane costs more than the wasted lanes.
const SHALLOW_GROUP: usize = 16;

/// Windows over the first operand form the im2col matrix. It has a row for each position, and a
/// column for each *term*, which is a tap and a channel within a group. The second operand is the
/// right factor, and has the result's columns.
pub(super) struct GemmProblem {
    pub kernels: Microkernels,
    pub operands: [Type; 2],
    pub windows: Windows,
    /// The im2col matrix is transposed (TN): sums run over positions, and the result has a row per
    /// term.
    pub left_transposed: bool,
    /// The right factor is stored with a row for each of its columns (in each tap and group).
    pub right_transposed: bool,
    /// Independent products, one behind another in the operands and in the result.
    pub matrices: usize,
    pub groups: usize,
    pub group_channels: usize,
    pub group_columns: usize,
    /// The taps of the whole window.
    pub taps: usize,
    pub lanes: LaneAxis,
    pub fill: f32,
}

impl GemmProblem {
    pub fn new(cpu: Cpu, product: &Product) -> Self {
        let mut product = *product;
        let [left_transposed, right_transposed] = match product.kind {
            ProductKind::Forward => [false, false],
            ProductKind::InputGrad => [false, true],
            ProductKind::WeightGrad => [true, false],
            ProductKind::Matmul { transposed } => transposed,
        };
        if let ProductKind::Matmul { transposed: [true, _] } = product.kind {
            // As it is stored, the left factor has K for its positions and M for its channels.
            let [m, n, k] = product.gemm();
            product.dims = ConvDims::dense(k, m, n);
        }
        let (dims, [inputs, outputs]) = (product.dims, product.dims.group_channels());
        let is_input_grad = product.kind == ProductKind::InputGrad;
        let gemm = Self {
            kernels: Microkernels::new(cpu),
            operands: product.factors,
            windows: Windows::new(&product.flattened()),
            left_transposed,
            right_transposed,
            matrices: product.matrices,
            groups: dims.groups,
            group_channels: if is_input_grad { outputs } else { inputs },
            group_columns: if is_input_grad { inputs } else { outputs },
            taps: dims.taps(),
            lanes: LaneAxis::Columns,
            fill: dims.fill.value().into(),
        };
        Self { lanes: gemm.best_lanes(), ..gemm }
    }

    /// The lanes fix the order of a sum, so for a forward convolution the weights' shape decides.
    fn best_lanes(&self) -> LaneAxis {
        let (&Self { group_channels, group_columns, .. }, lanes) = (self, self.kernels.lanes());
        let has_few_columns = 2 * group_columns <= lanes.min(NARROW_GROUP);
        // So few rows cannot repay transposing the right factor.
        let has_few_rows = self.right_transposed && self.windows.result_rows() <= MR_EDGE;
        if !self.left_transposed && group_channels >= lanes && (has_few_columns || has_few_rows) {
            LaneAxis::Terms
        } else if self.groups > 1 && group_columns < NARROW_GROUP && group_channels <= SHALLOW_GROUP
        {
            LaneAxis::Groups
        } else {
            LaneAxis::Columns
        }
    }

    pub fn name(&self) -> &'static str {
        self.kernels.name(self.lanes)
    }

    /// Both operands of one of the matrices.
    pub fn factors<'a>(&self, operands: &[&'a [u8]], matrix: usize) -> [Matrix<'a>; 2] {
        [0, 1].map(|index| {
            let ty = &self.operands[index];
            Matrix::new(ty, operands[index]).skip_rows(matrix * (ty.shape.rows() / self.matrices))
        })
    }

    /// The result's columns.
    pub fn columns(&self) -> usize {
        self.groups * self.group_columns
    }

    /// One channel and one column in each group, so that both operands already have a group in each
    /// lane.
    pub fn is_depthwise(&self) -> bool {
        self.lanes == LaneAxis::Groups && self.group_channels == 1 && self.group_columns == 1
    }

    /// Cuts columns into the runs that share their left factor.
    pub fn runs(&self, columns: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let width =
            if self.lanes == LaneAxis::Groups { self.columns() } else { self.group_columns };
        (columns.start / width..columns.end.div_ceil(width))
            .map(move |run| columns.start.max(run * width)..columns.end.min((run + 1) * width))
    }
}
