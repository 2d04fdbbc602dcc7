//! What a layer computes. A negative axis counts from the end.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bitgrad_autograd::{DType, Padding, Regularizer, Role, Tensor};
use bitgrad_ir::Window;
use bitgrad_layers::internal::ProductSettings;
use bitgrad_layers::layers::{Activation, Merge};
use bitgrad_layers::quantizers::Quantizer;

use super::custom::Custom;
use super::length::Length;
use super::resize::Resize;
use super::rules::Rules;
use super::scan::Scan;
use super::sequence::Sequence;
use super::transformer::Transformer;

/// What Keras adds to a score that a mask hides from a softmax.
pub(crate) const HIDDEN_SCORE: f32 = -1e9;

/// The cells before and after each of some axes.
pub(crate) type Borders = Vec<(usize, usize)>;

#[derive(Clone)]
pub(crate) enum Op {
    /// Its weights' values and `trainable` are its layer's. A locally connected one gets its
    /// channels and `input_size` from its operand.
    Product(Box<ProductSettings>),
    /// A second operand masks the steps that the batch's statistics leave out.
    BatchNorm {
        affine: Affine,
        axis: i32,
        momentum: f32,
        /// Whether the moving variance is the unbiased one at every rank, as in PyTorch.
        is_unbiased: bool,
    },
    LayerNorm {
        affine: Affine,
        axes: Vec<i32>,
    },
    /// `(x - mean) / deviation`, or its inverse, with a mean and a variance that vary along `axes`.
    /// Without `statistics`, they are weights.
    Standardize {
        axes: Vec<i32>,
        invert: bool,
        statistics: Option<Box<[Tensor; 2]>>,
    },
    /// The shape of its weight says which axes share a slope.
    PRelu(Rules),
    /// PyTorch's `PRelu`, which has its slope at 0 too, where Keras's has none.
    LearnedLeakyRelu,
    /// Adds its weight, for a product whose sums are scaled first.
    Bias,
    /// Gives its weight in place of its operand, which is that weight as the file has it.
    Parameter,
    Embedding {
        shape: [usize; 2],
        rules: Rules,
    },
    /// A quantizer that stands alone, and gives floats.
    Quantize(Arc<dyn Quantizer>),
    /// [`Math::Matmul`] of the codes that these give of its operands.
    QuantizedMatmul {
        quantizers: [Arc<dyn Quantizer>; 2],
        transposed: [bool; 2],
    },
    Noise(Noise),
    /// A penalty that joins the loss divided by the batch size. Its value is unused.
    Penalty(Regularizer),
    /// Gives its operand. Its weights are the variables that a quantizer in an earlier layer has
    /// made, by their names below this layer's path.
    Adopt(Vec<(String, Role)>),
    Custom(Custom),
    Sequence(Sequence),
    Scan(Scan),
    Math(Math),
    Movement(Movement),
    Transformer(Transformer),
}

/// What both norms have.
#[derive(Clone)]
pub(crate) struct Affine {
    pub epsilon: f32,
    /// The learned scale, if there is one.
    pub gamma: Option<Rules>,
    /// The learned shift, if there is one.
    pub beta: Option<Rules>,
}

/// Random in training, and nothing otherwise.
#[derive(Clone, Copy)]
pub(crate) enum Noise {
    Dropout {
        rate: f32,
        whole_channels: bool,
    },
    /// Adds normal noise around 0.
    Additive {
        stddev: f32,
    },
    /// Multiplies by normal noise around 1.
    Multiplicative {
        stddev: f32,
    },
}

/// Arithmetic without weights. Where `axes` are `None`, it works over all.
#[derive(Clone)]
pub(crate) enum Math {
    Activation(Activation),
    /// `x`, clamped to `[0, limit]`, above the threshold, and `slope * (x - threshold)` below it.
    Relu {
        limit: Option<f32>,
        slope: f32,
        threshold: f32,
    },
    /// `x` above this threshold, and 0 elsewhere.
    Threshold(f32),
    Softmax(i32),
    LogSoftmax(i32),
    Unary(Unary),
    Pow(f32),
    /// Both operands broadcast, as in NumPy.
    Binary(Binary),
    Merge(Merge),
    /// The first operand, between the second and the third.
    Clamp,
    /// Times the first, plus the second.
    Rescale(Box<[Tensor; 2]>),
    Reduce {
        reduction: Reduction,
        axes: Option<Vec<i32>>,
        keepdims: bool,
    },
    L2Normalize {
        axes: Option<Vec<i32>>,
        epsilon: f32,
    },
    Matmul {
        transposed: [bool; 2],
    },
    /// Over this many spatial axes.
    Pool {
        pooling: Pooling,
        rank: usize,
        size: Vec<usize>,
        stride: Vec<usize>,
        padding: Padding,
    },
    /// With any padding that is narrower than the window. It counts for nothing.
    PaddedPool {
        pooling: Pooling,
        window: Window,
    },
    GlobalPool {
        pooling: Pooling,
        rank: usize,
        keepdims: bool,
    },
    /// By a factor for each spatial axis.
    UpsampleBilinear(Vec<usize>),
    /// Further operands are lengths.
    Resize(Resize),
    /// To an integer type it truncates and saturates.
    Cast(DType),
    /// The second operand where the first, of `Bool`, is true, and the third elsewhere.
    Select,
    /// The `i32` position of the first largest, or smallest, element. The axis leaves the shape.
    ArgMax {
        axis: i32,
        smallest: bool,
    },
    /// The `i32` positions that sort an axis. Equal elements keep their order.
    ArgSort {
        axis: i32,
        descending: bool,
    },
    CumSum(i32),
    /// The size of an axis, as a length.
    Size(usize),
    /// The sizes of all axes, as a vector of lengths.
    Shape,
    /// One vector of all the lengths in its operands.
    JoinSizes,
    /// The `i32` values from 0 up to its operand, which is a length.
    Iota,
}

#[derive(Clone, Copy)]
pub(crate) enum Unary {
    Negate,
    Abs,
    Square,
    Sqrt,
    Rsqrt,
    Reciprocal,
    Log,
    Round,
    Floor,
    Ceil,
    /// 0 gives 0.
    Sign,
    Erf,
    Sin,
    Cos,
    /// Of `Bool`.
    Not,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
    Maximum,
    Minimum,
    SquaredDifference,
    /// The first operand, whose gradient goes to the second. They have one shape.
    StraightThrough,
    Pow,
    FloorDivide,
    /// With the divisor's sign.
    Remainder,
    /// With the dividend's sign.
    Fmod,
    /// The comparisons give `Bool`.
    Equal,
    NotEqual,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
    /// Of `Bool`.
    And,
    Or,
}

#[derive(Clone, Copy)]
pub(crate) enum Reduction {
    Mean,
    Sum,
    Max,
    Min,
    Product,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Pooling {
    Max,
    Average,
}

/// Each element of the result is one of the operands', or padding. A size of `None` takes up what
/// the others leave.
#[derive(Clone)]
pub(crate) enum Movement {
    Identity,
    StopGradient,
    /// Each sample becomes a vector.
    Flatten,
    ReshapeSamples(Vec<Option<usize>>),
    Reshape(Vec<Option<usize>>),
    /// The order of the axes from 1 on.
    PermuteSamples(Vec<usize>),
    Permute(Vec<i32>),
    Unsqueeze(i32),
    /// With `None`, all axes of size 1 but the batch's.
    Squeeze(Option<Vec<i32>>),
    Reverse(Vec<i32>),
    /// Each sample so many times, along a new axis behind the batch's.
    RepeatSamples(usize),
    Tile(Vec<usize>),
    /// By a factor for each spatial axis.
    UpsampleNearest(Vec<usize>),
    Stack(i32),
    /// Of square blocks with this side.
    DepthToSpace(u16),
    SpaceToDepth(u16),
    /// Of the spatial axes.
    ZeroPad(Borders),
    /// Of all axes.
    Pad {
        borders: Borders,
        value: f32,
    },
    /// Of the spatial axes.
    Crop(Borders),
    Index(Vec<Index>),
    Split(Piece),
    /// Joins the first two axes.
    FoldTime,
    /// Splits the first axis into the first two of the second operand.
    UnfoldTime,
    /// Each axis of the result is this one of the operand, or new. Those left out have size 1.
    Arrange(Vec<Option<usize>>),
    /// A length of -1 takes up what the others leave.
    ReshapeTo(Vec<Length>),
    /// To the lengths in its further operands, which are single ones or vectors.
    ReshapeAs,
    /// Drops a last axis of size 1, or may add one, where that gives it this rank.
    FitRank {
        rank: usize,
        may_add: bool,
    },
    /// Broadcasts it against a shape of its own rank.
    Expand(Vec<Length>),
    /// By Python's rules.
    Slice {
        axis: usize,
        start: Length,
        stop: Length,
        step: i64,
    },
    /// The positions in the second operand, whose axes take this one's place.
    Gather(usize),
    /// Along this axis, the positions in the second operand, which shares the other axes.
    TakeAlong(usize),
    /// Pads all axes with their own cells.
    Extend {
        borders: Borders,
        border: Border,
    },
}

/// What lies beyond the ends of `a b c`.
#[derive(Clone, Copy)]
pub(crate) enum Border {
    /// `c b | a b c | b a`.
    Reflect,
    /// `b a | a b c | c b`.
    Symmetric,
    /// `a a | a b c | c c`.
    Edge,
    /// `b c | a b c | a b`.
    Wrap,
}

/// One entry of a subscript, by Python's rules.
#[derive(Clone, Copy)]
pub(crate) enum Index {
    At(i64),
    Range { start: Option<i64>, stop: Option<i64>, step: i64 },
    NewAxis,
    Ellipsis,
}

/// One of the pieces that an axis is split into.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub axis: i32,
    /// Of the pieces in front of it.
    pub start: Extent,
    pub len: Extent,
    /// Of all pieces.
    pub total: Extent,
}

/// A length of so many cells and so many equal shares of what all fixed lengths leave of an axis.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extent {
    pub cells: usize,
    pub shares: usize,
}

impl Op {
    /// Its variables, by their names below its layer's path, in the order in which it makes them.
    pub fn weights(&self) -> Vec<(&str, Role)> {
        let params = |names: &[Option<&'static str>]| -> Vec<_> {
            names.iter().flatten().map(|&name| (name, Role::Param)).collect()
        };
        let states =
            |names: &[&'static str]| names.iter().map(|&name| (name, Role::State)).collect();
        let of_norm = |Affine { gamma, beta, .. }: &Affine| {
            params(&[gamma.as_ref().map(|_| "gamma"), beta.as_ref().map(|_| "beta")])
        };
        match self {
            Self::Product(settings) => params(&settings.weight_names()),
            Self::BatchNorm { affine, .. } => {
                [of_norm(affine), states(&["moving_mean", "moving_variance"])].concat()
            }
            Self::LayerNorm { affine, .. } => of_norm(affine),
            Self::Standardize { statistics: None, .. } => states(&["mean", "variance", "count"]),
            Self::Transformer(op) => params(&op.params()),
            Self::PRelu(_) | Self::LearnedLeakyRelu => params(&[Some("alpha")]),
            Self::Parameter => params(&[Some("value")]),
            Self::Bias => params(&[Some("bias")]),
            Self::Embedding { .. } => params(&[Some("embeddings")]),
            Self::Adopt(weights) | Self::Custom(Custom { weights, .. }) => {
                weights.iter().map(|(name, role)| (name.as_str(), *role)).collect()
            }
            Self::Sequence(op) => params(&op.params()),
            Self::Standardize { statistics: Some(_), .. }
            | Self::Quantize(_)
            | Self::QuantizedMatmul { .. }
            | Self::Noise(_)
            | Self::Scan(_)
            | Self::Penalty(_)
            | Self::Math(_)
            | Self::Movement(_) => Vec::new(),
        }
    }

    /// How many operands it takes.
    pub fn arity(&self) -> RangeInclusive<usize> {
        match self {
            Self::Math(Math::Merge(_) | Math::Resize(_) | Math::JoinSizes)
            | Self::Movement(
                Movement::Stack(_)
                | Movement::ReshapeTo(_)
                | Movement::Expand(_)
                | Movement::Slice { .. },
            ) => 1..=usize::MAX,
            Self::Math(Math::Binary(_) | Math::Matmul { .. })
            | Self::Movement(Movement::UnfoldTime | Movement::Gather(_) | Movement::TakeAlong(_)) => {
                2..=2
            }
            Self::QuantizedMatmul { .. } => 2..=2,
            Self::Math(Math::Clamp | Math::Select) => 3..=3,
            Self::Transformer(op) => op.arity()..=op.arity(),
            Self::Sequence(op) => op.arity(),
            Self::BatchNorm { .. } => 1..=2,
            Self::Scan(Scan::Loop { states, sequences, .. }) => 2 * states + sequences..=usize::MAX,
            Self::Custom(_) | Self::Movement(Movement::ReshapeAs) => 2..=usize::MAX,
            _ => 1..=1,
        }
    }

    pub fn is_penalty(&self) -> bool {
        matches!(self, Self::Penalty(_))
    }
}

impl From<Math> for Op {
    fn from(math: Math) -> Self {
        Self::Math(math)
    }
}

impl From<Transformer> for Op {
    fn from(op: Transformer) -> Self {
        Self::Transformer(op)
    }
}

impl From<Movement> for Op {
    fn from(movement: Movement) -> Self {
        Self::Movement(movement)
    }
}
