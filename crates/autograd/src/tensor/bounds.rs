//! Interval arithmetic: what is known of a tensor's values without looking at them.
//!
//! It proves that most integer results cannot overflow, so that they need no check at run time, and
//! that a quantizer's codes fit a narrow type. It also remembers which function, such as a softmax,
//! put the values in their range.

use std::sync::{Arc, LazyLock};

use bitgrad_ir::{Binary, Instruction, Op, Output, Product, Program, Reduction, Unary};

use crate::{DType, Tensor};

/// An interval that holds a tensor's values.
#[derive(Clone, Copy)]
pub struct Bounds {
    /// Its lower end.
    pub low: f64,
    /// Its upper end.
    pub high: f64,
    /// The name of the bounded function that the values follow from, if there is one.
    pub source: Option<&'static str>,
    /// Whether the values are known to be whole numbers.
    pub is_whole: bool,
}

impl Bounds {
    pub(crate) const UNKNOWN: Self = Self::between(f64::NEG_INFINITY, f64::INFINITY);
    const I32: Self = Self::between(i32::MIN as f64, i32::MAX as f64);

    /// Shared, so that a replayed step allocates nothing for it.
    pub(crate) fn unknown() -> Arc<Self> {
        static SHARED: LazyLock<Arc<Bounds>> = LazyLock::new(|| Bounds::UNKNOWN.into());
        SHARED.clone()
    }

    pub(crate) const fn between(low: f64, high: f64) -> Self {
        Self { low, high, source: None, is_whole: false }
    }

    /// Of one number.
    pub(crate) fn exactly(value: f64) -> Self {
        Self { is_whole: value.fract() == 0.0, ..Self::between(value, value) }
    }

    /// The range of the function that is called `source`.
    pub const fn range_of(source: &'static str, low: f64, high: f64) -> Self {
        Self { low, high, source: Some(source), is_whole: false }
    }

    pub(crate) fn fit_i32(self) -> bool {
        self.low >= Self::I32.low && self.high <= Self::I32.high
    }

    pub(crate) fn are_within(self, magnitude: f64) -> bool {
        self.low >= -magnitude && self.high <= magnitude
    }

    /// Those of an op's first result. For integers, they hold the true value and not a wrapped one.
    pub(crate) fn of_result(op: &Op, operands: &[&Tensor], result: &Tensor) -> Self {
        let operand = |position: usize| Self::of(operands[position]);
        let terms = || (operands[0].elements() / result.elements().max(1)) as f64;
        // In an export, a count stands for those of all sizes.
        let most = |count: f64| if result.has_open_sizes() { Self::I32.high } else { count };
        let bounds = match op {
            Op::Map { program, .. } => match (&program.instructions[..], &program.outputs[..]) {
                ([], [Output::Store(0)]) => operand(0),
                ([], [Output::ColumnSum(0)]) => operand(0).times(terms()),
                (&[step], _) if *program == Program::single(step) => Self::of_step(step, operands),
                _ => Self::UNKNOWN,
            },
            Op::Reduce { kind: Reduction::Sum, .. } => operand(0).times(terms()),
            Op::Reduce { kind: Reduction::ArgMax, .. } => Self::between(0.0, most(terms())),
            Op::ArgSort { .. } => Self::between(0.0, most(operands[0].ty.shape.columns() as f64)),
            Op::ScatterAdd { .. } => {
                operand(0).union(Self::between(0.0, 0.0)).times(most(operands[1].elements() as f64))
            }
            Op::Reduce { kind: Reduction::Max, .. }
            | Op::Gather { .. }
            | Op::Reshape(_)
            | Op::Permute(_)
            | Op::Slice { .. } => operand(0),
            Op::Pool(..) => Self { is_whole: false, ..operand(0) },
            Op::Pad { .. } | Op::Concat(_) => {
                (1..operands.len()).map(operand).fold(operand(0), Self::union)
            }
            _ if op.is_product() && result.dtype() == DType::I32 => {
                let product = Product::new(op, &[operands[0].ty, operands[1].ty], result.ty.shape);
                let depth = product.expect("it is a product").gemm()[2];
                // By the types, since padding may be any code.
                let [a, b] = [0, 1].map(|side| Self::of_dtype(operands[side].dtype()));
                a.corners(b, |a, b| a * b).times(depth as f64)
            }
            _ => Self::UNKNOWN,
        };
        // A gate on unbounded values, as in Swish, leaves nothing of the sigmoid.
        Self { source: bounds.source.filter(|_| bounds.high.is_finite()), ..bounds }
    }

    /// A tensor's own, within those of its dtype.
    pub(crate) fn of(tensor: &Tensor) -> Self {
        let (own, limits) = (*tensor.bounds, Self::of_dtype(tensor.dtype()));
        let (low, high) = (own.low.max(limits.low), own.high.min(limits.high));
        Self { low, high, source: own.source, is_whole: own.is_whole || limits.is_whole }
    }

    fn of_dtype(dtype: DType) -> Self {
        let limits = match (dtype, dtype.codes()) {
            (_, Some(codes)) => Self::between((*codes.start()).into(), (*codes.end()).into()),
            (DType::I32, _) => Self::I32,
            (DType::Bool, _) => Self::between(0.0, 1.0),
            _ => Self::UNKNOWN,
        };
        Self { is_whole: !dtype.is_float(), ..limits }
    }

    fn of_step(step: Instruction, operands: &[&Tensor]) -> Self {
        let (operand, dtype) =
            (|position: usize| Self::of(operands[position]), operands[0].dtype());
        match step {
            Instruction::Cast(to, _) if dtype == DType::Bit && to.is_float() => {
                Self::of_dtype(dtype)
            }
            Instruction::Cast(to, a) if to.is_float() => operand(a),
            Instruction::Cast(DType::I32, a) if !dtype.is_float() => operand(a),
            Instruction::Unary(Unary::Neg, a) => operand(a).times(-1.0),
            Instruction::Unary(Unary::Abs, a) => {
                let own = operand(a);
                Self { low: 0.0, high: own.high.max(-own.low), ..own }
            }
            Instruction::Unary(Unary::Round, a) => operand(a).rounded(dtype, f64::round_ties_even),
            Instruction::Unary(Unary::Floor, a) => operand(a).rounded(dtype, f64::floor),
            Instruction::Unary(Unary::Exp, a) => operand(a).through(f64::exp),
            Instruction::Unary(Unary::Log, a) => operand(a).through(f64::ln),
            Instruction::Unary(Unary::Sqrt, a) => operand(a).through(f64::sqrt),
            Instruction::Unary(Unary::Sigmoid, _) => Self::range_of("sigmoid", 0.0, 1.0),
            Instruction::Select(_, a, b) => operand(a).union(operand(b)),
            Instruction::Binary(function, a, b) => {
                let (a, b) = (operand(a), operand(b));
                match function {
                    Binary::Add => a.corners(b, |a, b| a + b),
                    Binary::Sub => a.corners(b, |a, b| a - b),
                    Binary::Mul => a.corners(b, |a, b| a * b),
                    Binary::Div if b.low <= 0.0 && b.high >= 0.0 => Self::UNKNOWN,
                    Binary::Div if dtype.is_float() => {
                        Self { is_whole: false, ..a.corners(b, |a, b| a / b) }
                    }
                    Binary::Div => a.corners(b, |a, b| (a / b).trunc()),
                    Binary::Rem => a.union(Self::between(0.0, 0.0)),
                    Binary::Max => a.corners(b, f64::max),
                    Binary::Min => a.corners(b, f64::min),
                    Binary::Eq | Binary::Ne | Binary::Lt | Binary::Le => Self::UNKNOWN,
                }
            }
            Instruction::Cast(..) | Instruction::Unary(..) => Self::UNKNOWN,
        }
    }

    /// For a function that is monotonic in each argument.
    fn corners(self, other: Self, function: fn(f64, f64) -> f64) -> Self {
        let corners =
            [self.low, self.high].map(|a| [other.low, other.high].map(|b| function(a, b)));
        let extreme = |pick| corners.into_iter().flatten().fold(f64::NAN, pick);
        Self {
            low: extreme(f64::min as fn(f64, f64) -> f64),
            high: extreme(f64::max),
            source: self.source.or(other.source),
            is_whole: self.is_whole && other.is_whole,
        }
    }

    pub(crate) fn union(self, other: Self) -> Self {
        Self {
            low: self.low.min(other.low),
            high: self.high.max(other.high),
            source: self.source.or(other.source),
            is_whole: self.is_whole && other.is_whole,
        }
    }

    pub(crate) fn times(self, factor: f64) -> Self {
        self.corners(Self::exactly(factor), |a, b| a * b)
    }

    /// For a rising function.
    fn through(self, function: fn(f64) -> f64) -> Self {
        Self { low: function(self.low), high: function(self.high), is_whole: false, ..self }
    }

    /// Rounding errors may have taken a value of `dtype` just past an end, and so to the next integer.
    fn rounded(self, dtype: DType, function: fn(f64) -> f64) -> Self {
        let error = if dtype.bits() < 32 { 1.0 / 64.0 } else { 1e-6 };
        let [low, high] = [self.low - self.low.abs() * error, self.high + self.high.abs() * error];
        Self { low: function(low), high: function(high), source: None, is_whole: true }
    }
}
