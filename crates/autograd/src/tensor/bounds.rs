//! Interval arithmetic: what is known of a tensor's values without looking at them.
//!
//! It proves that most integer results cannot overflow, so that they need no check at run time, and
//! it remembers which function, such as a softmax, put the values in their range.

use std::sync::{Arc, LazyLock};

use bitgrad_ir::{Binary, Instruction, Op, Output, Program, Reduction, Unary};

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
        Self { low, high, source: None }
    }

    /// The range of the function that is called `source`.
    pub const fn range_of(source: &'static str, low: f64, high: f64) -> Self {
        Self { low, high, source: Some(source) }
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
        let terms = || (operands[0].size() / result.size().max(1)) as f64;
        let bounds = match op {
            Op::Map { program, .. } => match (&program.instructions[..], &program.outputs[..]) {
                ([], [Output::Store(0)]) => operand(0),
                ([], [Output::ColumnSum(0)]) => operand(0).times(terms()),
                (&[step], _) if *program == Program::single(step) => Self::of_step(step, operands),
                _ => Self::UNKNOWN,
            },
            Op::Reduce { kind: Reduction::Sum, .. } => operand(0).times(terms()),
            Op::Reduce { kind: Reduction::ArgMax, .. } => Self::between(0.0, terms()),
            Op::ScatterAdd { .. } => {
                operand(0).union(Self::between(0.0, 0.0)).times(operands[1].size() as f64)
            }
            Op::Reduce { kind: Reduction::Max, .. }
            | Op::Gather { .. }
            | Op::Reshape(_)
            | Op::Permute(_)
            | Op::Slice { .. }
            | Op::Pool(..) => operand(0),
            Op::Pad { .. } | Op::Concat(_) => {
                (1..operands.len()).map(operand).fold(operand(0), Self::union)
            }
            _ => Self::UNKNOWN,
        };
        // A gate on unbounded values, as in Swish, leaves nothing of the sigmoid.
        Self { source: bounds.source.filter(|_| bounds.high.is_finite()), ..bounds }
    }

    /// A tensor's own, within those of its dtype.
    pub(crate) fn of(tensor: &Tensor) -> Self {
        let limits = match tensor.dtype() {
            DType::I32 => Self::I32,
            DType::Bool => Self::between(0.0, 1.0),
            dtype => match dtype.codes().filter(|_| dtype.is_narrow_integer()) {
                Some(codes) => Self::between((*codes.start()).into(), (*codes.end()).into()),
                None => Self::UNKNOWN,
            },
        };
        let own = *tensor.bounds;
        Self { low: own.low.max(limits.low), high: own.high.min(limits.high), ..own }
    }

    fn of_step(step: Instruction, operands: &[&Tensor]) -> Self {
        let (operand, dtype) =
            (|position: usize| Self::of(operands[position]), operands[0].dtype());
        match step {
            Instruction::Cast(to, a) if dtype != DType::Bit && to.is_float() => operand(a),
            Instruction::Cast(DType::I32, a) if !dtype.is_float() => operand(a),
            Instruction::Unary(Unary::Neg, a) => operand(a).times(-1.0),
            Instruction::Unary(Unary::Abs, a) => {
                let Self { low, high, source } = operand(a);
                Self { low: 0.0, high: high.max(-low), source }
            }
            Instruction::Unary(Unary::Exp, a) => operand(a).through(f64::exp),
            Instruction::Unary(Unary::Log, a) => operand(a).through(f64::ln),
            Instruction::Unary(Unary::Sqrt, a) => operand(a).through(f64::sqrt),
            Instruction::Select(_, a, b) => operand(a).union(operand(b)),
            Instruction::Binary(function, a, b) => {
                let (a, b) = (operand(a), operand(b));
                match function {
                    Binary::Add => a.corners(b, |a, b| a + b),
                    Binary::Sub => a.corners(b, |a, b| a - b),
                    Binary::Mul => a.corners(b, |a, b| a * b),
                    Binary::Div if b.low <= 0.0 && b.high >= 0.0 => Self::UNKNOWN,
                    Binary::Div if dtype.is_float() => a.corners(b, |a, b| a / b),
                    Binary::Div => a.corners(b, |a, b| (a / b).trunc()),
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
        }
    }

    fn union(self, other: Self) -> Self {
        Self {
            low: self.low.min(other.low),
            high: self.high.max(other.high),
            source: self.source.or(other.source),
        }
    }

    pub(crate) fn times(self, factor: f64) -> Self {
        self.corners(Self::between(factor, factor), |a, b| a * b)
    }

    /// For a rising function.
    fn through(self, function: fn(f64) -> f64) -> Self {
        Self { low: function(self.low), high: function(self.high), ..self }
    }
}
