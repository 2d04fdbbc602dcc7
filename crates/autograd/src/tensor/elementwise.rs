//! Ops that treat each element by itself.

use bitgrad_ir::{Binary, Instruction, Op, Program, Repr, Shape, Unary};

use super::arguments::Argument;
use super::promotion;
use crate::apply::{apply, fail};
use crate::{DType, Error, ErrorKind, Operand, Tensor};

/// Applies one instruction at the shape of the operand that the others broadcast to.
#[track_caller]
fn map(instruction: Instruction, operands: &[&Tensor]) -> Tensor {
    let shapes = || operands.iter().map(|operand| operand.ty.shape);
    let Some(shape) = Shape::common(shapes()) else {
        let listed: Vec<String> = shapes().map(|shape| shape.to_string()).collect();
        let message = format!(
            "{}: the shapes {} do not broadcast to one of themselves; reshape one, or call `broadcast_with`",
            instruction.name(),
            listed.join(" and ")
        );
        return fail(operands, Error::new(ErrorKind::Shape, message));
    };
    apply(Op::Map { shape, program: Program::single(instruction) }, operands)
}

macro_rules! unary {
    ($($(#[$doc:meta])+ $name:ident => $function:ident;)+) => {
        impl Tensor {$(
            $(#[$doc])+
            #[must_use]
            #[track_caller]
            pub fn $name(&self) -> Self {
                self.unary(Unary::$function)
            }
        )+}

        // Each function of the IR has a method. `Neg` has an operator.
        const _: fn(Unary) = |(Unary::Neg $(| Unary::$function)+)| ();
    };
}

macro_rules! binary {
    ($($(#[$doc:meta])+ $name:ident => $method:ident($function:ident);)+) => {$(
        $(#[$doc])+
        #[must_use]
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Self {
            self.$method(Binary::$function, other)
        }
    )+};
}

unary! {
    /// The magnitude. Its slope at 0 is 0.
    abs => Abs;
    /// The square root.
    sqrt => Sqrt;
    /// `e` to the power of each element.
    exp => Exp;
    /// The natural logarithm.
    log => Log;
    /// The hyperbolic tangent.
    tanh => Tanh;
    /// `1 / (1 + exp(-x))`. Losses take logits, and refuse its result.
    sigmoid => Sigmoid;
    /// The sine of an angle in radians. It is as accurate for large angles as for small ones.
    sin => Sin;
    /// The cosine of an angle in radians. It is as accurate for large angles as for small ones.
    cos => Cos;
    /// Rounds down. It has no gradient.
    floor => Floor;
    /// Rounds to the nearest integer, ties to even. It has no gradient.
    round => Round;
}

impl Tensor {
    binary! {
        /// The larger of each pair; NaN if either is. On a tie the gradient goes to `self`.
        maximum => swapped(Max);
        /// The smaller of each pair; NaN if either is. On a tie the gradient goes to `self`.
        minimum => swapped(Min);
        /// `self == other`, as [`DType::Bool`].
        equal => binary(Eq);
        /// `self != other`, as [`DType::Bool`].
        not_equal => binary(Ne);
        /// `self < other`, as [`DType::Bool`].
        less => binary(Lt);
        /// `self <= other`, as [`DType::Bool`].
        less_equal => binary(Le);
        /// `self > other`, as [`DType::Bool`].
        greater => swapped(Lt);
        /// `self >= other`, as [`DType::Bool`].
        greater_equal => swapped(Le);
    }

    /// Converts the elements. Floats round to nearest, and integers truncate and saturate.
    /// A cast to [`DType::Bit`] takes the sign and packs it. No gradient passes a cast from floats
    /// to bits or integers.
    #[must_use]
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self.clone();
        }
        Self {
            quantization: self.quantization.clone(),
            ..map(Instruction::Cast(dtype, 0), &[self])
        }
    }

    /// `if_true` where this [`DType::Bool`] tensor is true, and `if_false` elsewhere.
    /// If both are plain numbers, the result is `f32`.
    #[must_use]
    #[track_caller]
    pub fn select(&self, if_true: impl Operand, if_false: impl Operand) -> Self {
        let (a, b) = (if_true.into_argument(), if_false.into_argument());
        let dtype = promotion::of_choice(&a, &b);
        map(
            Instruction::Select(0, 1, 2),
            &[self, &self.promoted(a, dtype), &self.promoted(b, dtype)],
        )
    }

    /// Rounds up. It has no gradient.
    #[must_use]
    #[track_caller]
    pub fn ceil(&self) -> Self {
        -(-self).floor()
    }

    /// Each element times itself.
    #[must_use]
    #[track_caller]
    pub fn square(&self) -> Self {
        self * self
    }

    /// Each element to a power: a number, or a tensor of them. A fractional power of a negative number
    /// is NaN. Zeros and infinities give what they do in C. Powers of integers are `f32`.
    #[must_use]
    #[track_caller]
    pub fn pow(&self, exponent: impl Operand) -> Self {
        match exponent.into_argument().tensor_or_number() {
            Ok(exponents) => self.tensor_power(exponents),
            // In half precision, a step on the way could overflow or lose digits.
            Err(exponent) => {
                let base = self.fractional();
                self.narrowed(base.float_power(promotion::rounded(base.dtype(), exponent)))
            }
        }
    }

    #[track_caller]
    fn float_power(&self, exponent: f64) -> Self {
        // Minus infinity has the fractional powers of plus infinity.
        let by_logarithm =
            |x: &Self| (x.equal(f64::NEG_INFINITY).select(-x, x).log() * exponent).exp();
        match exponent {
            _ if !exponent.is_finite() => self.tensor_power(self.full_like(exponent)),
            // The slope at 0 is 0, which the logarithm's infinite one would turn into NaN.
            1.0.. if exponent.fract() != 0.0 => {
                let is_zero = self.equal(0.0);
                is_zero.select(0.0, by_logarithm(&is_zero.select(1.0, self)))
            }
            _ if exponent.fract() != 0.0 => by_logarithm(self),
            0.0 => self.full_like(1.0),
            1.0 => self.clone(),
            ..0.0 => 1.0 / self.float_power(-exponent),
            _ if exponent % 2.0 == 0.0 => self.float_power(exponent / 2.0).square(),
            _ => self.float_power(exponent - 1.0) * self,
        }
    }

    /// `max(x, 0)`. Its slope at 0 is 0.
    #[must_use]
    #[track_caller]
    pub fn relu(&self) -> Self {
        self.binary(Binary::Max, 0)
    }

    /// Limits the elements to a range. The slope is 1 within it, ends included.
    #[must_use]
    #[track_caller]
    pub fn clamp(&self, low: impl Operand, high: impl Operand) -> Self {
        self.maximum(low).minimum(high)
    }

    /// `log(1 + exp(x))`.
    #[must_use]
    #[track_caller]
    pub fn softplus(&self) -> Self {
        // `exp(-|x|)` cannot overflow. `abs` would lose the slope at 0.
        let negative = self.less(0.0);
        let decay = negative.select(self, -self).exp();
        let sum = &decay + 1.0;
        // The last term is what rounding took from `sum`, which for small values is everything.
        negative.select(0.0, self) + (sum.log() + (decay - (&sum - 1.0)) / &sum)
    }

    /// Whether each element is neither infinite nor NaN.
    #[must_use]
    #[track_caller]
    pub fn is_finite(&self) -> Self {
        let floats = if self.dtype().is_float() { self.clone() } else { self.cast(DType::F32) };
        floats.abs().less(f64::INFINITY)
    }

    #[track_caller]
    pub(crate) fn unary(&self, function: Unary) -> Self {
        let result = map(Instruction::Unary(function, 0), &[self]);
        if result.may_have_wrapped() {
            result.check_against(&self.cast(DType::F32).unary(function));
        }
        result
    }

    #[track_caller]
    pub(crate) fn binary(&self, function: Binary, other: impl Operand) -> Self {
        self.combine(function, Argument::Tensor(self.clone()), other.into_argument())
    }

    #[track_caller]
    pub(crate) fn swapped(&self, function: Binary, other: impl Operand) -> Self {
        self.combine(function, other.into_argument(), Argument::Tensor(self.clone()))
    }

    /// `function(a, b)`, where one of the two is this tensor.
    #[track_caller]
    fn combine(&self, function: Binary, a: Argument, b: Argument) -> Self {
        let (dtype, rounded_to) = promotion::of_function(function, &a, &b);
        let (a, b) = (self.promoted(a, dtype), self.promoted(b, dtype));
        let result = a.wrapping(function, &b);
        if result.may_have_wrapped() {
            result.check_against(&a.cast(DType::F32).wrapping(function, &b.cast(DType::F32)));
        }
        result.cast(rounded_to.unwrap_or(result.dtype()))
    }

    /// The instruction as it is: on operands of one dtype, and with integers that wrap.
    #[track_caller]
    pub(crate) fn wrapping(&self, function: Binary, other: &Self) -> Self {
        map(Instruction::Binary(function, 0, 1), &[self, other])
    }

    /// In a type that sums can accumulate in.
    #[track_caller]
    pub(crate) fn widened(&self) -> Self {
        self.cast(match Repr::of(self.dtype()) {
            Repr::F64 => DType::F64,
            Repr::I32 | bitgrad_ir::narrow_integers!() | Repr::Bool => DType::I32,
            Repr::F32 | Repr::F16 | Repr::BF16 | Repr::Bit => DType::F32,
        })
    }

    /// Cast to `dtype`, unless it is codes, which products take as they are.
    #[track_caller]
    pub(crate) fn unless_codes(&self, dtype: DType) -> Self {
        if self.dtype().is_code() { self.clone() } else { self.cast(dtype) }
    }

    /// Cast to `dtype`, unless it is packed signs, which only an explicit cast unpacks.
    #[track_caller]
    pub(crate) fn unless_bits(&self, dtype: DType) -> Self {
        if self.dtype() == DType::Bit { self.clone() } else { self.cast(dtype) }
    }
}
