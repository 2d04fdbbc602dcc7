use alloc::sync::Arc;

use crate::{
    Conv, DType, Enumeration, HAS_SCANS, Peers, Program, Repr, Scan, Shape, Type, Window,
    enumeration, narrow_integers,
};

/// The most operands, and the most results, that one op other than a scan may have.
pub const MAX_OPERANDS: usize = 32;

/// The most terms that a pool, its gradient or a scatter adds up in `F32`, whose error grows with
/// their number. An op whose shapes allow more adds in `F64`, and rounds once to `F32`.
pub const MAX_F32_TERMS: usize = 256;

enumeration! {
    /// What [`Op::Assert`] demands.
    pub enum Requirement {
        /// No integer has wrapped.
        NoOverflow = 0, "no integer overflows";
        /// No integer was divided by 0.
        NonZeroDivisor = 1, "no divisor is 0";
        /// The targets of a loss are probabilities.
        Probability = 2, "targets are probabilities";
        /// No weight in a loss is negative or NaN.
        Weight = 3, "weights are at least 0";
        /// A quantizer that learns its step has one.
        KnownStep = 4, "steps are known";
    }
}

impl Requirement {
    /// What the user is told when it is not met.
    pub fn message(self) -> &'static str {
        match self {
            Self::NoOverflow => "an integer result overflows i32; cast to f64 or f32 first",
            Self::NonZeroDivisor => "an integer is divided by 0",
            Self::Probability => "a target is out of the range 0 to 1, so it is no probability",
            Self::Weight => "a sample's weight is negative or NaN",
            Self::KnownStep => "`Lsq` has no step yet; train it, or give it an `initial_step`",
        }
    }
}

enumeration! {
    /// How [`Op::Reduce`] combines elements.
    pub enum Reduction {
        /// Of `F32`, `F64` or `I32`. The order of additions depends on the reduced length and on
        /// the size of the axes behind it, not on the axes in front.
        Sum = 0, "sum";
        /// Of `F32`, `F64` or `I32`. Any NaN gives NaN.
        Max = 1, "max";
        /// The `I32` position of the first maximum, or of the first NaN.
        ArgMax = 2, "argmax";
    }
}

enumeration! {
    /// How [`Op::Pool`] combines the cells of a window. Padding is never among them.
    pub enum Pooling {
        /// The first maximum in row-major order, or the first NaN. Also takes `Bit`.
        Max = 0, "max";
        /// `Max`, and as a second result the tap that won: `U8` up to 256 taps, `I32` beyond.
        MaxWithTap = 1, "max and the winning tap";
        /// The cells, added in row-major order as [`MAX_F32_TERMS`] says, divided by their number.
        Average = 2, "average";
    }
}

/// What there is to an op beyond computing its results from its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Nothing.
    Pure,
    /// Some values of its operands fail the run.
    MayFail,
    /// It draws random numbers, and each rank draws its own.
    Random,
    /// The other ranks wait for it, and all get the same result.
    Collective,
}

/// Everything that a backend must be able to run.
///
/// The four products take floats and [codes](DType::codes). With a float operand they accumulate in
/// and return `F32`, or `F64` if an operand is. Two float operands have the same type, except that a
/// gradient (`dy`) may always be `F32`. Sums of codes by codes are exact: `F32` for `Bit` by `Bit`,
/// and `I32` for any other pair. The shape rule refuses a product whose sums might not fit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// Runs a scalar program at every position of `shape`. Casts pack and unpack bits.
    Map {
        /// What the operands are broadcast to.
        shape: Shape,
        /// What is computed.
        program: Program,
    },
    /// Combines the axes `start..end`, and leaves each with size 1.
    Reduce {
        /// How.
        kind: Reduction,
        /// The first axis.
        start: usize,
        /// One past the last axis.
        end: usize,
    },
    /// The `I32` positions that sort each row of `F32`, `F64` or `I32`. Equal elements, and so both
    /// zeros, keep their order. NaN is greater than any number.
    ArgSort {
        /// Whether the greatest come first.
        descending: bool,
        /// How many of each row's positions are kept: the result's last size.
        count: usize,
    },
    /// `(x, epsilon)`, both `F32` or both `F64`: replaces the last axis with two numbers, its mean and
    /// `sqrt(variance + epsilon)`. It computes in `F64`, where no square of an `F32` overflows.
    Moments,
    /// `(x, indices)`: picks along `axis`, giving `x[..axis] + indices[batch..] + x[axis + 1..]`.
    /// Indices are `I32`, and one out of range is a fault at run time.
    Gather {
        /// The axis of `x` that is indexed.
        axis: usize,
        /// How many leading axes `x` and `indices` share; at most `axis`.
        batch: usize,
    },
    /// `(updates, indices)`: the adjoint of `Gather`, for `F32`, `F64` and `I32`. Adds into zeros,
    /// in the order of the indices, as [`MAX_F32_TERMS`] says.
    ScatterAdd {
        /// As in `Gather`.
        axis: usize,
        /// As in `Gather`.
        batch: usize,
        /// The result's size along `axis`.
        size: usize,
    },
    /// The same elements in another shape.
    Reshape(Shape),
    /// Axis `i` of the result is axis `order[i]` of the operand.
    Permute(alloc::vec::Vec<usize>),
    /// `len` positions along `axis`, from `start`, `step` apart.
    #[expect(missing_docs, reason = "described above")]
    Slice { axis: usize, start: usize, step: usize, len: usize },
    /// `(x, scalar)`: the adjoint of `Slice`. Gives `size` positions along `axis`, with `x` from
    /// `start`, `step` apart, and the scalar elsewhere.
    #[expect(missing_docs, reason = "described above")]
    Pad { axis: usize, start: usize, step: usize, size: usize },
    /// Joins the operands along an axis.
    Concat(usize),
    /// `[batch.., m, k]` times `[batch.., k, n]`, with equal batch axes.
    Matmul {
        /// Whether each operand is stored with its last two axes swapped.
        transposed: [bool; 2],
    },
    /// `(x, weights, epilogue operands..)`. A row's result does not depend on the batch size.
    Conv {
        /// The geometry.
        conv: Conv,
        /// A fused `Map` without sums. Its input 0 is the product, which is then not a result.
        epilogue: Option<Program>,
    },
    /// `(dy, weights)`: the gradient of a convolution's input; also the transposed convolution.
    ConvInputGrad {
        /// The forward geometry. Its fill plays no part.
        conv: Conv,
        /// The shape of the forward input, and of this op's result.
        input: Shape,
    },
    /// `(x, dy)`: the gradient of a convolution's weights.
    ConvWeightGrad(Conv),
    /// Pools floats over windows without dilation, each of which covers some of the input.
    Pool(Pooling, Window),
    /// `(dy, tap)`: sends each gradient to the tap that `MaxWithTap` recorded. `(dy)`: spreads it
    /// as `Average` would. A cell adds its shares in row-major order of the windows, as
    /// [`MAX_F32_TERMS`] says.
    PoolGrad {
        /// The forward window.
        window: Window,
        /// The shape of the forward input, and of this op's result.
        input: Shape,
    },
    /// `(q, k, v)`, all `F32` or all `F64`: `softmax(q k) v` for each head, in the shapes of
    /// [`Attention`](crate::Attention). A query that sees no key gives zeros. The second result has
    /// two numbers for each query: its highest score or else 0, and the sum of `exp(score - that)`.
    ///
    /// Either a `Bool` mask may follow, `[batch, heads, queries, keys]` with 1 for any but the last
    /// size, or a cache: `(keys, values, length: I32)`, whose first `length` positions every query
    /// sees too. A length past its capacity is a fault at run time.
    Attention {
        /// Whether query `t` sees only the keys up to `t`.
        causal: bool,
    },
    /// `(q, k, v, dy, statistics, sum(dy * y))` and perhaps the mask: the gradients of `q`, `k` and `v`.
    AttentionGrad {
        /// As in `Attention`.
        causal: bool,
    },
    /// `(key: I32[4])`: `F32` values in `[0, 1)`. Element `i` is the top 24 bits of word `i % 4`
    /// of Philox4x32-10, with the key `key[..2]` and the counter
    /// `[i / 4, stream, key[2], key[3]]`.
    Random {
        /// The result's shape.
        shape: Shape,
        /// Tells apart the draws that share a key.
        stream: u32,
    },
    /// The sum of an `F32` operand over all ranks. Ranks match these up by their order, so no pass
    /// may drop or repeat one, or move it past another.
    AllReduce(Peers),
    /// `(violations: Bool)`: a fault at run time if any is true. The result is the operand, and no
    /// pass may drop the op because nothing reads it.
    Assert(Requirement),
    /// `(states.., sequences.., shared..)`: a loop over time, whose length the sequences give.
    Scan(Arc<Scan>),
}

impl Op {
    /// What error messages call it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Map { program, .. } => program.name(),
            Self::Reduce { kind, .. } => kind.name(),
            Self::ArgSort { .. } => "argsort",
            Self::Moments => "moments",
            Self::Gather { .. } => "gather",
            Self::ScatterAdd { .. } => "scatter_add",
            Self::Reshape(_) => "reshape",
            Self::Permute(_) => "permute",
            Self::Slice { .. } => "slice",
            Self::Pad { .. } => "pad",
            Self::Concat(_) => "concat",
            Self::Matmul { .. } => "matmul",
            Self::Conv { conv, .. } if conv.window.axes().is_empty() => "dense",
            Self::Conv { .. } => "conv",
            Self::ConvInputGrad { .. } => "conv_input_grad",
            Self::ConvWeightGrad(_) => "conv_weight_grad",
            Self::Pool(Pooling::Max | Pooling::MaxWithTap, _) => "max_pool",
            Self::Pool(Pooling::Average, _) => "average_pool",
            Self::PoolGrad { .. } => "pool_grad",
            Self::Attention { .. } => "attention",
            Self::AttentionGrad { .. } => "attention_grad",
            Self::Random { .. } => "random",
            Self::AllReduce(_) => "all_reduce",
            Self::Assert(_) => "assert",
            Self::Scan(_) => "scan",
        }
    }

    /// What passes and ranks must respect.
    pub fn effect(&self) -> Effect {
        use Op::*;
        match self {
            Gather { .. } | ScatterAdd { .. } | Assert(_) => Effect::MayFail,
            Attention { .. } => Effect::MayFail,
            AttentionGrad { .. } => Effect::Pure,
            Random { .. } => Effect::Random,
            AllReduce(_) => Effect::Collective,
            Scan(_) if !HAS_SCANS => Effect::MayFail,
            Scan(scan) => {
                let mut effects = scan.body().nodes().iter().map(|node| node.op.effect());
                effects.find(|&effect| effect != Effect::Pure).unwrap_or(Effect::Pure)
            }
            Map { .. } | Reduce { .. } | ArgSort { .. } | Moments | Pool(..) | PoolGrad { .. } => {
                Effect::Pure
            }
            Reshape(_) | Permute(_) | Slice { .. } | Pad { .. } | Concat(_) => Effect::Pure,
            Matmul { .. } | Conv { .. } | ConvInputGrad { .. } | ConvWeightGrad(_) => Effect::Pure,
        }
    }

    /// Whether it is a matmul, a convolution or one of a convolution's gradients.
    pub fn is_product(&self) -> bool {
        use Op::*;
        match self {
            Matmul { .. } | Conv { .. } | ConvInputGrad { .. } | ConvWeightGrad(_) => true,
            Attention { .. } | AttentionGrad { .. } => false,
            Map { .. } | Reduce { .. } | ArgSort { .. } | Moments | Pool(..) | PoolGrad { .. } => {
                false
            }
            Reshape(_) | Permute(_) | Slice { .. } | Pad { .. } | Concat(_) => false,
            Gather { .. } | ScatterAdd { .. } | Random { .. } | AllReduce(_) | Assert(_) => false,
            Scan(_) => false,
        }
    }

    /// Whether a GPU may run a map of its one result in the op's own kernel.
    pub fn can_lead_map(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Conv { epilogue: None, .. }
                | ConvInputGrad { .. }
                | Matmul { .. }
                | Pool(Pooling::Max | Pooling::Average, _)
                | PoolGrad { .. }
        )
    }

    /// Whether it is a pool, a pool's gradient or a scatter that may add more than
    /// [`MAX_F32_TERMS`] terms into one element.
    pub fn has_long_sums(&self, operands: &[Type]) -> bool {
        use Op::*;
        let terms = match self {
            Pool(Pooling::Average, window) => window.taps(),
            PoolGrad { window, .. } => {
                window.axes().iter().map(|axis| axis.size.div_ceil(axis.stride)).product()
            }
            ScatterAdd { batch, .. } => operands[1].shape[*batch..].iter().product(),
            Attention { .. } | AttentionGrad { .. } => 0,
            Pool(Pooling::Max | Pooling::MaxWithTap, _) | Map { .. } | Reduce { .. } => 0,
            Scan(_) => 0,
            Reshape(_) | Permute(_) | Slice { .. } | Pad { .. } | Concat(_) => 0,
            Matmul { .. } | Conv { .. } | ConvInputGrad { .. } | ConvWeightGrad(_) => 0,
            ArgSort { .. } | Moments | Gather { .. } | Random { .. } | AllReduce(_) | Assert(_) => {
                0
            }
        };
        terms > MAX_F32_TERMS
    }

    /// The type in which a pool, a pool's gradient or a scatter adds up a result of this type.
    pub fn accumulator(&self, operands: &[Type], result: DType) -> DType {
        match Repr::of(result) {
            Repr::I32 | Repr::F64 => result,
            _ if self.has_long_sums(operands) => DType::F64,
            Repr::F32 | Repr::F16 | Repr::BF16 | Repr::Bool | Repr::Bit => DType::F32,
            narrow_integers!() => DType::F32,
        }
    }

    /// Whether the result has its first operand's bytes, so that nothing needs to run.
    pub fn is_view_of(&self, operand: &Type) -> bool {
        let Self::Reshape(shape) = self else { return false };
        let has_spare_bits =
            operand.has_spare_bits() || Type { shape: *shape, ..*operand }.has_spare_bits();
        !has_spare_bits || operand.shape.columns() == shape.columns()
    }
}
