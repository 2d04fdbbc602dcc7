//! Every product, said in the terms of a convolution.

use core::ops::Range;

use bitgrad_ir::{ConvDims, DType, Op, Type};

use super::geometry::Geometry;
use super::isa::Machine;
use super::matrix::Matrix;
use super::tile::{Lanes, SHORT};
use crate::routine::Request;

/// Groups of fewer columns waste most of a vector, so neighbouring groups share one instead.
const NARROW_GROUP: usize = 8;
/// In groups of more channels, arranging them by lane costs more than the wasted lanes.
const SHALLOW_GROUP: usize = 16;

/// Windows over the first operand form the *patches*: a matrix with a row for each position, and a
/// column for each *term*, which is a tap and a channel within a group. The second operand is the
/// right factor, and has the result's columns.
pub(super) struct Product {
    pub machine: Machine,
    pub operands: [Type; 2],
    pub geometry: Geometry,
    /// The patches are transposed: sums run over positions, and the result has a row per term.
    pub over_positions: bool,
    /// The right factor is stored with a row for each of its columns (in each tap and group).
    pub right_transposed: bool,
    /// Independent products, one behind another in the operands and in the result.
    pub matrices: usize,
    pub groups: usize,
    pub group_channels: usize,
    pub group_columns: usize,
    /// The taps of the whole window.
    pub taps: usize,
    pub lanes: Lanes,
    pub fill: f32,
}

impl Product {
    /// `None` for other ops, and for `F64`.
    pub fn new(request: &Request) -> Option<Self> {
        let (&operands, result) = (request.operands.first_chunk::<2>()?, request.results[0].shape);
        if operands.iter().any(|operand| operand.dtype == DType::F64) {
            return None;
        }
        let [first, second] = operands.map(|operand| operand.shape);
        let convolution = |dims: ConvDims, backward: bool| {
            let (group_channels, group_columns) =
                (first.columns() / dims.groups, result.columns() / dims.groups);
            Self {
                machine: Machine::new(request.cpu),
                operands,
                geometry: Geometry::new(&dims, backward),
                over_positions: false,
                right_transposed: backward,
                matrices: 1,
                groups: dims.groups,
                group_channels,
                group_columns,
                taps: dims.taps(),
                lanes: Lanes::Columns,
                fill: if backward { 0.0 } else { dims.fill.value().into() },
            }
        };
        let product = match request.op {
            Op::Conv { conv, .. } => convolution(conv.dims(&first, &result), false),
            Op::ConvInputGrad { conv, .. } => convolution(conv.dims(&result, &first), true),
            Op::ConvWeightGrad(conv) => {
                Self { over_positions: true, ..convolution(conv.dims(&first, &second), false) }
            }
            &Op::Matmul { transposed } => {
                let rows = first[first.rank() - 2];
                Self {
                    machine: Machine::new(request.cpu),
                    operands,
                    geometry: Geometry::dense(rows),
                    over_positions: transposed[0],
                    right_transposed: transposed[1],
                    matrices: first.rows() / rows,
                    groups: 1,
                    group_channels: first.columns(),
                    group_columns: result.columns(),
                    taps: 1,
                    lanes: Lanes::Columns,
                    fill: 0.0,
                }
            }
            _ => return None,
        };
        Some(Self { lanes: product.best_lanes(), ..product })
    }

    /// The lanes fix the order of a sum, so for a forward convolution the weights' shape decides.
    fn best_lanes(&self) -> Lanes {
        let (&Self { group_channels, group_columns, .. }, lanes) = (self, self.machine.lanes());
        let has_few_columns = 2 * group_columns <= lanes.min(NARROW_GROUP);
        // So few rows cannot repay transposing the right factor.
        let has_few_rows = self.right_transposed && self.geometry.result_rows() <= SHORT;
        if !self.over_positions && group_channels >= lanes && (has_few_columns || has_few_rows) {
            Lanes::Terms
        } else if self.groups > 1 && group_columns < NARROW_GROUP && group_channels <= SHALLOW_GROUP
        {
            Lanes::Groups
        } else {
            Lanes::Columns
        }
    }

    pub fn name(&self) -> &'static str {
        self.machine.name(self.lanes)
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
        self.lanes == Lanes::Groups && self.group_channels == 1 && self.group_columns == 1
    }

    /// Cuts columns into the runs that share their patches.
    pub fn runs(&self, columns: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let width = if self.lanes == Lanes::Groups { self.columns() } else { self.group_columns };
        (columns.start / width..columns.end.div_ceil(width))
            .map(move |run| columns.start.max(run * width)..columns.end.min((run + 1) * width))
    }
}
