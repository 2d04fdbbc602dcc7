//! The scalar programs that elementwise ops run.
//!
//! Every backend gives each instruction the same bits: nothing is contracted into a fused
//! multiply-add or rewritten, and half-precision results are rounded after each instruction. That
//! is why joining programs cannot change a result.

use alloc::vec;
use alloc::vec::Vec;

use crate::{DType, Enumeration, Shape, Type, TypeError, enumeration};

/// The most registers, inputs included, that a program may have.
pub const MAX_REGISTERS: usize = 128;

/// A program's inputs are its first registers, and each instruction defines the next one.
pub type Register = usize;

enumeration! {
    /// A function of one float.
    #[expect(missing_docs, reason = "the names say it all")]
    pub enum Unary {
        Neg = 0, "neg";
        Abs = 1, "abs";
        Sqrt = 2, "sqrt";
        Exp = 3, "exp";
        Log = 4, "log";
        Tanh = 5, "tanh";
        Floor = 6, "floor";
        /// To the nearest integer, ties to even.
        Round = 7, "round";
        Sin = 8, "sin";
        Cos = 9, "cos";
        /// `1 / (1 + exp(-x))`.
        Sigmoid = 10, "sigmoid";
    }
}

impl Unary {
    /// Whether it also takes `I32`, which wraps.
    pub fn takes_integers(self) -> bool {
        match self {
            Self::Neg | Self::Abs => true,
            Self::Sqrt | Self::Exp | Self::Log | Self::Tanh | Self::Floor | Self::Round => false,
            Self::Sin | Self::Cos | Self::Sigmoid => false,
        }
    }
}

enumeration! {
    /// A function of two values of one type, which is not `Bit`. Arithmetic takes floats and `I32`,
    /// which wraps.
    #[expect(missing_docs, reason = "the names say it all")]
    pub enum Binary {
        Add = 0, "add";
        Sub = 1, "sub";
        Mul = 2, "mul";
        /// Integers divide toward zero, and give 0 for a zero divisor.
        Div = 3, "div";
        /// `if a > b || a.is_nan() { a } else { b }`.
        Max = 4, "maximum";
        /// `if a < b || a.is_nan() { a } else { b }`.
        Min = 5, "minimum";
        Eq = 6, "equal";
        Ne = 7, "not_equal";
        Lt = 8, "less";
        Le = 9, "less_equal";
        /// The exact remainder of a division toward zero: C's `fmod`. Integers give 0 for a zero divisor.
        Rem = 10, "fmod";
    }
}

impl Binary {
    /// Whether it gives a `Bool`.
    pub fn is_comparison(self) -> bool {
        match self {
            Self::Eq | Self::Ne | Self::Lt | Self::Le => true,
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Rem => false,
            Self::Max | Self::Min => false,
        }
    }

    /// Whether it makes a new number, and does not just compare its operands or pick one.
    pub fn is_arithmetic(self) -> bool {
        match self {
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Rem => true,
            Self::Max | Self::Min | Self::Eq | Self::Ne | Self::Lt | Self::Le => false,
        }
    }
}

/// One line of a [`Program`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Instruction {
    /// `f(a)`.
    Unary(Unary, Register),
    /// `f(a, b)`.
    Binary(Binary, Register, Register),
    /// `if condition { a } else { b }`, for a `Bool` condition.
    Select(Register, Register, Register),
    /// Floats round to nearest even. Integers truncate and saturate, and take NaN as 0. `Bool` is
    /// `x != 0`. `Bit` is -1 where `x < 0` and +1 elsewhere.
    Cast(DType, Register),
}

impl Instruction {
    /// The registers that it reads.
    pub fn operands(self) -> impl Iterator<Item = Register> {
        let (registers, count) = match self {
            Self::Unary(_, a) | Self::Cast(_, a) => ([a, 0, 0], 1),
            Self::Binary(_, a, b) => ([a, b, 0], 2),
            Self::Select(condition, a, b) => ([condition, a, b], 3),
        };
        registers.into_iter().take(count)
    }

    /// The same instruction on other registers.
    pub fn renamed(self, name: impl Fn(Register) -> Register) -> Self {
        match self {
            Self::Unary(f, a) => Self::Unary(f, name(a)),
            Self::Binary(f, a, b) => Self::Binary(f, name(a), name(b)),
            Self::Select(condition, a, b) => Self::Select(name(condition), name(a), name(b)),
            Self::Cast(dtype, a) => Self::Cast(dtype, name(a)),
        }
    }

    /// What error messages call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unary(f, _) => f.name(),
            Self::Binary(f, ..) => f.name(),
            Self::Select(..) => "select",
            Self::Cast(..) => "cast",
        }
    }

    fn dtype(self, registers: &[DType]) -> Result<DType, TypeError> {
        require!(Shape: self.operands().all(|r| r < registers.len()), "a register is undefined");
        let is_number = |dtype: DType| dtype.is_float() || dtype == DType::I32;
        let common = |a: Register, b: Register| {
            let (a, b) = (registers[a], registers[b]);
            require!(DType: a == b, "the operands are {a} and {b}; cast one of them");
            require!(DType: a != DType::Bit, "bits must be cast to a float type first");
            Ok(a)
        };
        match self {
            Self::Unary(f, a) => {
                let dtype = registers[a];
                let fits = if f.takes_integers() { is_number(dtype) } else { dtype.is_float() };
                require!(DType: fits, "{dtype} must be cast to a float type first");
                Ok(dtype)
            }
            Self::Binary(f, a, b) if f.is_comparison() => common(a, b).and(Ok(DType::Bool)),
            Self::Binary(f, a, b) if !f.is_arithmetic() => common(a, b),
            Self::Binary(_, a, b) => {
                let dtype = common(a, b)?;
                require!(DType: is_number(dtype), "{dtype} must be cast to a float type first");
                Ok(dtype)
            }
            Self::Select(condition, a, b) => {
                let condition = registers[condition];
                require!(DType: condition == DType::Bool, "the condition is {condition}, not bool");
                common(a, b)
            }
            Self::Cast(dtype, _) => Ok(dtype),
        }
    }
}

/// What becomes of a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    /// Every element is written out.
    Store(Register),
    /// An `F32` or `F64` register is summed over all axes but the last, which leaves one axis.
    /// The order of the additions depends on the op's shape alone, never on the rest of the
    /// program, so a sum keeps its bits when it is fused.
    ColumnSum(Register),
}

impl Output {
    /// The register that it reads.
    pub fn register(self) -> Register {
        let (Self::Store(register) | Self::ColumnSum(register)) = self;
        register
    }

    /// The same output of another register.
    pub fn of(self, register: Register) -> Self {
        match self {
            Self::Store(_) => Self::Store(register),
            Self::ColumnSum(_) => Self::ColumnSum(register),
        }
    }
}

/// Straight-line scalar code that runs once per element.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    /// How many operands it has. Each is broadcast to the op's shape.
    pub inputs: usize,
    /// Instruction `i` defines register `inputs + i`.
    pub instructions: Vec<Instruction>,
    /// One per result.
    pub outputs: Vec<Output>,
}

impl Program {
    /// The program that stores one instruction's result. Its inputs are the registers it names.
    pub fn single(instruction: Instruction) -> Self {
        let inputs = instruction.operands().max().map_or(0, |last| last + 1);
        Self { inputs, instructions: vec![instruction], outputs: vec![Output::Store(inputs)] }
    }

    /// The program that stores its input, which is a broadcast.
    pub fn copy() -> Self {
        Self { inputs: 1, instructions: vec![], outputs: vec![Output::Store(0)] }
    }

    /// The program that sums its input's columns.
    pub fn column_sum() -> Self {
        Self { inputs: 1, instructions: vec![], outputs: vec![Output::ColumnSum(0)] }
    }

    /// The same program, with one input moved to the front.
    pub fn with_first_input(&self, input: usize) -> Self {
        let name = |register: usize| match register.cmp(&input) {
            core::cmp::Ordering::Less => register + 1,
            core::cmp::Ordering::Equal => 0,
            core::cmp::Ordering::Greater => register,
        };
        Self {
            inputs: self.inputs,
            instructions: self.instructions.iter().map(|it| it.renamed(name)).collect(),
            outputs: self.outputs.iter().map(|it| it.of(name(it.register()))).collect(),
        }
    }

    /// Whether any output is a sum.
    pub fn has_sums(&self) -> bool {
        self.outputs.iter().any(|output| matches!(output, Output::ColumnSum(_)))
    }

    /// Whether it computes in `F64`, when its op has these operands. Only the reference runs such
    /// a program, with its own order of additions, so passes join it with nothing.
    pub fn uses_f64(&self, operands: &[Type]) -> bool {
        operands.iter().any(|operand| operand.dtype == DType::F64)
            || self.instructions.iter().any(|one| matches!(one, Instruction::Cast(DType::F64, _)))
    }

    /// The type of every register.
    pub fn register_dtypes(&self, inputs: &[Type]) -> Result<Vec<DType>, TypeError> {
        let (wanted, given) = (self.inputs, inputs.len());
        require!(Shape: wanted == given, "the program takes {wanted} operands, not {given}");
        require!(Shape: given + self.instructions.len() <= MAX_REGISTERS, "the program is too long");
        let mut registers: Vec<DType> = inputs.iter().map(|input| input.dtype).collect();
        for instruction in &self.instructions {
            registers.push(instruction.dtype(&registers)?);
        }
        Ok(registers)
    }

    pub(crate) fn infer(&self, shape: Shape, inputs: &[Type]) -> Result<Vec<Type>, TypeError> {
        for Type { shape: from, .. } in inputs {
            require!(Shape: from.broadcasts_to(&shape), "cannot broadcast {from} to {shape}");
        }
        let registers = self.register_dtypes(inputs)?;
        let output_type = |output: &Output| {
            require!(Shape: output.register() < registers.len(), "a register is undefined");
            let dtype = registers[output.register()];
            match output {
                Output::Store(_) => Ok(Type { dtype, shape }),
                Output::ColumnSum(_) => {
                    require!(DType: matches!(dtype, DType::F32 | DType::F64), "cannot sum {dtype}");
                    Type::new(dtype, &[shape.columns()])
                }
            }
        };
        self.outputs.iter().map(output_type).collect()
    }

    /// The most telling word for the program: its last instruction's.
    pub(crate) fn name(&self) -> &'static str {
        match self.instructions.last() {
            Some(instruction) => instruction.name(),
            None if self.has_sums() => "sum",
            None => "broadcast",
        }
    }
}
