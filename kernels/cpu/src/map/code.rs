//! Compiles a program for the accumulator machine.

use alloc::vec;
use alloc::vec::Vec;

use bitgrad_ir::{
    Binary, DType, Instruction, Output, Program, Register, Repr, Unary, narrow_integers,
};

use super::functions::Function;
use super::opcode::{Chain, Constant, Opcode};
use crate::scalar;

/// Opcodes name streams by number: first the program's inputs, then its outputs, then the locals.
pub(super) struct Code {
    pub opcodes: Vec<Opcode>,
    /// For each opcode, its stream and, if it is a call, its function.
    pub arguments: Vec<(usize, Function)>,
    pub chain: Option<Chain>,
    pub locals: Vec<Local>,
    /// Whether whole results go out by [`Opcode::StoreFar`].
    pub bypasses_caches: bool,
}

/// A stream that stays where it is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Local {
    Constant(Constant),
    /// Scratch for a value that must leave the accumulator, and the last instruction that reads it.
    Spill {
        until: usize,
    },
}

/// No register may be `F64`. An input is not read after its last instruction, nor an output stored
/// before its own, so a plan may put one over the other.
pub(super) fn compile(program: &Program, dtypes: &[DType], bypasses_caches: bool) -> Code {
    let mut values: Vec<_> = dtypes.iter().map(|&dtype| RegisterState::new(dtype)).collect();
    for (input, value) in values.iter_mut().enumerate().take(program.inputs) {
        value.home = (value.dtype.bits() == 32).then_some(input);
    }
    for (target, instruction) in (program.inputs..).zip(&program.instructions) {
        instruction.operands().for_each(|operand| values[operand].last_use = target);
    }
    let capacity = 2 * dtypes.len() + 2;
    let code = Code {
        opcodes: Vec::with_capacity(capacity),
        arguments: Vec::with_capacity(capacity),
        chain: None,
        locals: vec![],
        bypasses_caches,
    };
    let mut compiler = Compiler { program, values, code, held: None, now: 0 };
    for register in 0..dtypes.len() {
        compiler.now = register;
        if let Some(position) = register.checked_sub(program.inputs) {
            compiler.instruction(program.instructions[position]);
            compiler.held = Some(register);
        }
        compiler.outputs_of(register);
    }
    compiler.code.chain = Chain::of(&compiler.code.opcodes);
    compiler.emit(Opcode::End, 0);
    compiler.code
}

impl Code {
    /// Lets each opcode also run the one behind it, where there is a superinstruction for both.
    pub(super) fn join_pairs(&mut self) {
        let mut opcodes = &mut self.opcodes[..];
        while let [first, second, ..] = opcodes {
            let both = first.superinstruction(*second);
            *first = both.unwrap_or(*first);
            opcodes = &mut opcodes[1 + usize::from(both.is_some())..];
        }
    }
}

struct RegisterState {
    dtype: DType,
    /// The stream that has its lanes as the accumulator would hold them.
    home: Option<usize>,
    /// The register that its last reader defines.
    last_use: Register,
}

impl RegisterState {
    fn new(dtype: DType) -> Self {
        Self { dtype, home: None, last_use: 0 }
    }
}

struct Compiler<'a> {
    program: &'a Program,
    values: Vec<RegisterState>,
    code: Code,
    /// What the accumulator holds.
    held: Option<Register>,
    /// The register being defined.
    now: Register,
}

impl Compiler<'_> {
    fn instruction(&mut self, instruction: Instruction) {
        let dtype = self.values[self.now].dtype;
        match instruction {
            Instruction::Unary(f, a) => {
                self.consume(a);
                self.unary(f, dtype);
            }
            Instruction::Binary(Binary::Mul, a, b) if a == b && dtype.is_float() => {
                self.consume(a);
                self.emit(Opcode::Square, 0);
                self.round(dtype);
            }
            Instruction::Binary(f, a, b) if self.values[a].dtype.is_float() => {
                self.float_binary(f, a, b)
            }
            Instruction::Binary(f, a, b) => {
                let other = self.home(b);
                self.consume(a);
                match self.values[a].dtype {
                    DType::Bool => self.logic(f, other),
                    _ => self.call_with(Function::Integer(f), other),
                }
            }
            Instruction::Select(condition, a, b) => {
                let (yes, no) = (self.home(a), self.home(b));
                self.consume(condition);
                self.emit(Opcode::Select, yes);
                self.emit(Opcode::Select, no);
            }
            Instruction::Cast(_, a) => {
                self.consume(a);
                self.cast(self.values[a].dtype, dtype);
            }
        }
    }

    fn unary(&mut self, f: Unary, dtype: DType) {
        match f {
            _ if !dtype.is_float() => self.call(Function::IntegerUnary(f)),
            Unary::Neg => return self.with(Opcode::Xor, Constant::Sign),
            Unary::Abs => return self.with(Opcode::And, Constant::Magnitude),
            Unary::Sqrt => self.emit(Opcode::Sqrt, 0),
            Unary::Round => self.emit(Opcode::Round, 0),
            _ => self.call(Function::Unary(f)),
        }
        self.round(dtype);
    }

    fn float_binary(&mut self, f: Binary, a: Register, b: Register) {
        let (forward, backward) = match f {
            Binary::Add => (Opcode::Add, Opcode::Add),
            Binary::Sub => (Opcode::Sub, Opcode::SubSwapped),
            Binary::Mul => (Opcode::Mul, Opcode::Mul),
            Binary::Div => (Opcode::Div, Opcode::DivSwapped),
            // It is exact, so halves need no rounding.
            Binary::Rem => {
                let divisor = self.home(b);
                self.consume(a);
                return self.call_with(Function::Remainder, divisor);
            }
            Binary::Max => (Opcode::Max, Opcode::MaxSwapped),
            Binary::Min => (Opcode::Min, Opcode::MinSwapped),
            Binary::Eq | Binary::Ne => (Opcode::Eq, Opcode::Eq),
            Binary::Lt => (Opcode::Lt, Opcode::LtSwapped),
            Binary::Le => (Opcode::Le, Opcode::LeSwapped),
        };
        // An input that has yet to be widened must pass through the accumulator in any case.
        let claim = |r: Register| match (self.held == Some(r), self.values[r].home) {
            (false, None) => 2,
            (true, _) => 1,
            (false, Some(_)) => 0,
        };
        let (opcode, first, second) =
            if claim(b) > claim(a) { (backward, b, a) } else { (forward, a, b) };
        let other = self.home(second);
        self.consume(first);
        self.emit(opcode, other);
        match f {
            Binary::Add | Binary::Sub | Binary::Mul | Binary::Div => {
                self.round(self.values[a].dtype)
            }
            Binary::Ne => self.not(),
            Binary::Rem | Binary::Max | Binary::Min | Binary::Eq | Binary::Lt | Binary::Le => {}
        }
    }

    fn logic(&mut self, f: Binary, other: usize) {
        if matches!(f, Binary::Eq | Binary::Lt | Binary::Le) {
            self.not();
        }
        match f {
            Binary::Max | Binary::Le => self.emit(Opcode::Or, other),
            Binary::Min | Binary::Lt => self.emit(Opcode::And, other),
            Binary::Eq | Binary::Ne => self.emit(Opcode::Xor, other),
            Binary::Add | Binary::Sub | Binary::Mul | Binary::Div | Binary::Rem => {
                unreachable!("the shape rule allows no arithmetic on bool")
            }
        }
    }

    /// Lanes hold halves as `f32`, narrow integers as `i32`, and single bits as masks of their set bits.
    fn cast(&mut self, from: DType, to: DType) {
        use Repr::{BF16, Bit, Bool, F16, F32, F64, I32};
        match (Repr::of(from), Repr::of(to)) {
            (F64, _) | (_, F64) => unreachable!("f64 programs run on the reference"),
            (F32, F32) | (F16, F16) | (BF16, BF16) | (I32 | narrow_integers!(), I32) => {}
            (Bool, Bool) | (Bit, Bit) => {}
            (Bit, Bool) => self.with(Opcode::Or, Constant::Ones),
            (Bit, I32) => self.with(Opcode::Or, Constant::IntegerOne),
            (Bit, narrow_integers!()) => {
                self.cast(from, DType::I32);
                self.cast(DType::I32, to);
            }
            (Bit, F32 | F16 | BF16) => {
                self.with(Opcode::And, Constant::Sign);
                self.with(Opcode::Or, Constant::One);
            }
            (Bool, Bit) => self.with(Opcode::And, Constant::Zero),
            (Bool, I32 | narrow_integers!()) => self.with(Opcode::And, Constant::IntegerOne),
            (Bool, F32 | F16 | BF16) => self.with(Opcode::And, Constant::One),
            (I32 | narrow_integers!(), narrow_integers!()) => {
                self.call(Function::Clamp(scalar::limits(to)))
            }
            (I32, BF16) => self.call(Function::IntegerToBf16),
            (I32 | narrow_integers!(), F32 | F16 | BF16 | Bool | Bit) => {
                self.emit(Opcode::IntegerToFloat, 0);
                self.cast(DType::F32, to);
            }
            (F32 | F16 | BF16, I32) => self.emit(Opcode::FloatToInteger, 0),
            (F32 | F16 | BF16, narrow_integers!()) => {
                self.code.opcodes.push(Opcode::Saturate);
                self.code.arguments.push((0, Function::Clamp(scalar::limits(to))));
            }
            (F32 | F16 | BF16, Bit) => self.emit(Opcode::Negative, 0),
            (F32 | F16 | BF16, Bool) => {
                self.with(Opcode::Eq, Constant::Zero);
                self.not();
            }
            (F32 | F16 | BF16, F32 | F16 | BF16) => self.round(to),
        }
    }

    fn round(&mut self, dtype: DType) {
        match Repr::of(dtype) {
            Repr::F16 => self.emit(Opcode::RoundToF16, 0),
            Repr::BF16 => self.emit(Opcode::RoundToBf16, 0),
            Repr::F32 | Repr::F64 | Repr::I32 | narrow_integers!() | Repr::Bool | Repr::Bit => {}
        }
    }

    fn outputs_of(&mut self, register: Register) {
        for (stream, &output) in (self.program.inputs..).zip(&self.program.outputs) {
            if output.register() != register {
                continue;
            }
            self.hold(register);
            let opcode = match output {
                Output::Store(_) => match transfers(self.values[register].dtype).1 {
                    Opcode::Store if self.code.bypasses_caches => Opcode::StoreFar,
                    store => store,
                },
                Output::ColumnSum(_) => Opcode::Accumulate,
            };
            // The store rounds too.
            let is_last = self.values[register].last_use <= self.now;
            if is_last
                && opcode == Opcode::StoreF16
                && self.code.opcodes.pop_if(|last| *last == Opcode::RoundToF16).is_some()
            {
                self.code.arguments.pop();
            }
            self.emit(opcode, stream);
            if opcode == Opcode::Store {
                self.values[register].home.get_or_insert(stream);
            }
        }
    }

    /// Brings a register into the accumulator, to be overwritten there.
    fn consume(&mut self, register: Register) {
        self.hold(register);
        if self.values[register].last_use > self.now {
            self.home(register);
        }
    }

    fn hold(&mut self, register: Register) {
        match self.held {
            Some(held) if held == register => return,
            Some(held) if self.values[held].last_use >= self.now => _ = self.home(held),
            _ => {}
        }
        match self.values[register].home {
            Some(stream) => self.emit(Opcode::Load, stream),
            // All else that is still needed has a home, so this is a narrow input.
            None => {
                let dtype = self.values[register].dtype;
                self.emit(transfers(dtype).0, register);
                if dtype.is_narrow_integer() && dtype.is_signed() {
                    self.call(Function::SignExtend(1 << (dtype.bits() - 1)));
                }
            }
        }
        self.held = Some(register);
    }

    /// The stream that has a register's lanes, once they have been spilled if need be.
    fn home(&mut self, register: Register) -> usize {
        if let Some(stream) = self.values[register].home {
            return stream;
        }
        self.hold(register);
        let (now, until) = (self.now, self.values[register].last_use);
        let is_free = |local: &Local| matches!(*local, Local::Spill { until } if until < now);
        let stream = self.local(Local::Spill { until }, is_free);
        self.emit(Opcode::Store, stream);
        *self.values[register].home.insert(stream)
    }

    /// Puts `local` in the place of one that `may_replace` accepts, or else in a new one.
    fn local(&mut self, local: Local, may_replace: impl Fn(&Local) -> bool) -> usize {
        let locals = &mut self.code.locals;
        let position = locals.iter().position(may_replace).unwrap_or(locals.len());
        match locals.get_mut(position) {
            Some(old) => *old = local,
            None => locals.push(local),
        }
        self.program.inputs + self.program.outputs.len() + position
    }

    fn constant(&mut self, constant: Constant) -> usize {
        let constant = Local::Constant(constant);
        self.local(constant, |&local| local == constant)
    }

    fn with(&mut self, opcode: Opcode, constant: Constant) {
        let stream = self.constant(constant);
        self.emit(opcode, stream);
    }

    fn not(&mut self) {
        self.with(Opcode::Xor, Constant::Ones);
    }

    fn call(&mut self, function: Function) {
        let unused = self.constant(Constant::Zero);
        self.call_with(function, unused);
    }

    fn call_with(&mut self, function: Function, stream: usize) {
        self.code.opcodes.push(Opcode::Call);
        self.code.arguments.push((stream, function));
    }

    fn emit(&mut self, opcode: Opcode, stream: usize) {
        self.code.opcodes.push(opcode);
        self.code.arguments.push((stream, Function::default()));
    }
}

/// What loads, and what stores, the elements of a type.
fn transfers(dtype: DType) -> (Opcode, Opcode) {
    match Repr::of(dtype) {
        Repr::F32 | Repr::I32 => (Opcode::Load, Opcode::Store),
        Repr::F16 => (Opcode::LoadF16, Opcode::StoreF16),
        Repr::BF16 => (Opcode::LoadBf16, Opcode::StoreBf16),
        Repr::U8 | Repr::I8 => (Opcode::LoadBytes, Opcode::StoreBytes),
        Repr::U4 | Repr::I4 => (Opcode::LoadNibbles, Opcode::StoreNibbles),
        Repr::U2 | Repr::I2 | Repr::Ternary => (Opcode::LoadPairs, Opcode::StorePairs),
        Repr::Bool | Repr::Bit => (Opcode::LoadBits, Opcode::StoreBits),
        Repr::F64 => unreachable!("f64 programs run on the reference"),
    }
}
