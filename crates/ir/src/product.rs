//! The one description of a product, which every backend and every estimate starts from.

use crate::{Axis, Conv, ConvDims, DType, Fill, Graph, Node, Op, Phases, Program, Shape, Type};

/// Which of the four products it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProductKind {
    /// `x` times the weights: a convolution or a dense layer.
    Forward,
    /// `dy` times the weights: the gradient of the input, and also the transposed convolution.
    InputGrad,
    /// `x` times `dy`: the gradient of the weights.
    WeightGrad,
    /// A batch of plain matrix products.
    Matmul {
        /// Whether each factor is stored with its last two axes swapped.
        transposed: [bool; 2],
    },
}

/// A product op, decoded together with its types.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    /// What the factors are.
    pub kind: ProductKind,
    /// The sizes of the forward convolution, whatever the kind. An `m` by `k` by `n` matmul has
    /// those of a dense layer from `k` to `n` channels, at a batch of `m`.
    pub dims: ConvDims,
    /// How many such products lie one behind another: 1, except in a batched matmul.
    pub matrices: usize,
    /// The op's first two operands. Any others belong to the epilogue.
    pub factors: [Type; 2],
    /// The product itself, in the accumulator's type: the op's result, or its epilogue's input 0.
    pub sums: Type,
    /// The elementwise program that is fused behind it.
    pub epilogue: Option<&'a Program>,
}

impl<'a> Product<'a> {
    /// For an op that has passed its shape rule, and the shape of its first result. `None` if it
    /// is no product.
    pub fn new(op: &'a Op, operands: &[Type], result: Shape) -> Option<Self> {
        let factors @ [left, right] = *operands.first_chunk()?;
        let (mut matrices, mut epilogue) = (1, None);
        let (kind, dims) = match op {
            Op::Conv { conv, epilogue: program } => {
                epilogue = program.as_ref();
                (ProductKind::Forward, conv.dims(&left.shape, &result))
            }
            Op::ConvInputGrad { conv, .. } => {
                let conv = Conv { fill: Fill::Zero, ..*conv };
                (ProductKind::InputGrad, conv.dims(&result, &left.shape))
            }
            Op::ConvWeightGrad(conv) => {
                (ProductKind::WeightGrad, conv.dims(&left.shape, &right.shape))
            }
            &Op::Matmul { transposed } => {
                let rows_axis = result.rank() - 2;
                let depth = left.shape[rows_axis + usize::from(!transposed[0])];
                matrices = result[..rows_axis].iter().product();
                let dims = ConvDims::dense(result[rows_axis], depth, result.columns());
                (ProductKind::Matmul { transposed }, dims)
            }
            _ => return None,
        };
        let sums = Type { dtype: accumulator([left.dtype, right.dtype]), shape: result };
        Some(Self { kind, dims, matrices, factors, sums, epilogue })
    }

    /// The product that a node of the graph computes, if it does.
    pub fn of_node(graph: &Graph, node: &'a Node) -> Option<Self> {
        let factors = node.operands.first_chunk::<2>()?.map(|value| graph.type_of(value));
        Self::new(&node.op, &factors, graph.type_of(node.results[0]).shape)
    }

    /// The element types of the factors, which decide the family of kernels.
    pub fn dtypes(&self) -> [DType; 2] {
        self.factors.map(|factor| factor.dtype)
    }

    /// Whether its sums are `I32`: both factors are codes, and not both are `Bit`.
    pub fn is_integer(&self) -> bool {
        self.sums.dtype == DType::I32
    }

    /// The most terms that a sum of these codes may have, so that it is exact whatever they are.
    /// `None` if either type has no codes.
    pub fn max_depth(dtypes: [DType; 2]) -> Option<usize> {
        let magnitude =
            |dtype: DType| dtype.codes().map(|codes| (-codes.start()).max(*codes.end()));
        let term = magnitude(dtypes[0])? * magnitude(dtypes[1])?;
        let largest = if accumulator(dtypes) == DType::I32 { i32::MAX } else { 1 << 24 };
        Some((largest / term) as usize)
    }

    /// `[m, n, k]` of the GEMM that each group of each matrix is, after im2col. For an input
    /// gradient, `k` counts the taps of all [`Product::phases`] together.
    pub fn gemm(&self) -> [usize; 3] {
        let (dims, [inputs, outputs]) = (&self.dims, self.dims.group_channels());
        match self.kind {
            ProductKind::Forward | ProductKind::Matmul { .. } => {
                [dims.output_rows(), outputs, dims.depth()]
            }
            ProductKind::InputGrad => [dims.input_rows(), inputs, dims.taps() * outputs],
            ProductKind::WeightGrad => [dims.depth(), outputs, dims.output_rows()],
        }
    }

    /// Multiply-accumulates: those with padding count, those with a stride's inserted zeros do not.
    pub fn macs(&self) -> u64 {
        self.dims.macs().saturating_mul(self.matrices as u64)
    }

    /// How windows move over the left factor, along each spatial axis.
    pub fn phases(&self) -> [Phases; 3] {
        let cut = match self.kind {
            ProductKind::InputGrad => Phases::transposed,
            _ => Phases::forward,
        };
        self.dims.maps().map(cut)
    }

    /// The same product. If its window is pointwise, all positions are laid along the last axis,
    /// since one long line is quicker to walk than many short ones. `factors` and `sums` keep their
    /// shapes.
    pub fn flattened(self) -> Self {
        if !self.dims.is_pointwise() {
            return self;
        }
        let line = [1, 1, self.dims.input_rows()];
        let axes = [Axis::UNIT; 3];
        Self { dims: ConvDims { batch: 1, input: line, output: line, axes, ..self.dims }, ..self }
    }
}

/// The type in which factors of these types are summed.
pub(crate) fn accumulator(factors: [DType; 2]) -> DType {
    match factors {
        [DType::F64, _] | [_, DType::F64] => DType::F64,
        [DType::Bit, DType::Bit] => DType::F32,
        [a, b] if a.is_code() && b.is_code() => DType::I32,
        _ => DType::F32,
    }
}
