//! What the C++ in `cu/` calls the IR's types and functions.

use bitgrad_ir::{Binary, DType, Enumeration, Reduction, Repr, Unary, narrow_integers};

/// The text that defines the scalar functions.
pub(super) const SCALAR: &str = include_str!("../../cu/scalar.cu");

pub(super) fn dtype(dtype: DType) -> &'static str {
    match Repr::of(dtype) {
        Repr::F32 => "F32",
        Repr::F16 => "F16",
        Repr::BF16 => "BF16",
        Repr::F64 => "F64",
        Repr::I32 => "I32",
        Repr::U8 => "U8",
        Repr::Bool => "Bool",
        Repr::Bit => "Bit",
        Repr::Ternary => "Ternary",
        Repr::I2 => "I2",
        Repr::U2 => "U2",
        Repr::I4 => "I4",
        Repr::U4 => "U4",
        Repr::I8 => "I8",
    }
}

/// The built-in type that holds a dtype's values while they are added up.
pub(super) fn number(dtype: DType) -> &'static str {
    match Repr::of(dtype) {
        Repr::F64 => "double",
        Repr::I32 | narrow_integers!() => "int",
        Repr::F32 | Repr::F16 | Repr::BF16 | Repr::Bool | Repr::Bit => "float",
    }
}

pub(super) fn reduction(kind: Reduction) -> &'static str {
    match kind {
        Reduction::Sum => "Reduction::Sum",
        Reduction::Max => "Reduction::Max",
        Reduction::ArgMax => "Reduction::ArgMax",
    }
}

pub(super) const fn unary(function: Unary) -> &'static str {
    match function {
        Unary::Neg => "Neg",
        Unary::Abs => "Abs",
        Unary::Sqrt => "Sqrt",
        Unary::Exp => "Exp",
        Unary::Log => "Log",
        Unary::Tanh => "Tanh",
        Unary::Floor => "Floor",
        Unary::Round => "Round",
        Unary::Sin => "Sin",
        Unary::Cos => "Cos",
        Unary::Sigmoid => "Sigmoid",
    }
}

pub(super) const fn binary(function: Binary) -> &'static str {
    match function {
        Binary::Add => "Add",
        Binary::Sub => "Sub",
        Binary::Mul => "Mul",
        Binary::Div => "Div",
        Binary::Rem => "Rem",
        Binary::Max => "Max",
        Binary::Min => "Min",
        Binary::Eq => "Eq",
        Binary::Ne => "Ne",
        Binary::Lt => "Lt",
        Binary::Le => "Le",
    }
}

// The C++ is compiled at run time, so without this a missing function would fail only on a GPU.
const _: () = {
    let mut at = 0;
    while at < Unary::ALL.len() + Binary::ALL.len() {
        let name = match at.checked_sub(Unary::ALL.len()) {
            None => unary(Unary::ALL[at]),
            Some(at) => binary(Binary::ALL[at]),
        };
        assert!(
            is_defined(name.as_bytes()),
            "a function that is named here is not in cu/scalar.cu"
        );
        at += 1;
    }
};

/// Whether [`SCALAR`] has ` name(`.
const fn is_defined(name: &[u8]) -> bool {
    let mut text = SCALAR.as_bytes();
    while let [first, rest @ ..] = text {
        if *first == b' ' && rest.len() > name.len() && rest[name.len()] == b'(' {
            let mut same = 0;
            while same < name.len() && rest[same] == name[same] {
                same += 1;
            }
            if same == name.len() {
                return true;
            }
        }
        text = rest;
    }
    false
}
