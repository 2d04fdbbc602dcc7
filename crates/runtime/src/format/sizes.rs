//! Sizes as small expressions over a model's open axes.

use alloc::string::String;
use alloc::vec::Vec;

use bitgrad_ir::{Enumeration, enumeration};

use super::wire::{Reader, Wire, from_code, record};
use crate::error::damaged;
use crate::{Error, ErrorKind};

/// A whole number that is fixed, or follows the sizes that a runner is made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Size {
    /// The same at all sizes.
    Fixed(usize),
    /// The symbol of this number. They count the batch size, the open axes, and then the terms.
    Open(usize),
}

impl Size {
    /// The batch size.
    pub const BATCH: Self = Self::Open(0);
}

enumeration! {
    /// What a [`Term`] does.
    pub enum Operator {
        /// The sum.
        Add = 0, "add";
        /// The difference, which has no value if it is negative.
        Subtract = 1, "subtract";
        /// The product.
        Multiply = 2, "multiply";
        /// The quotient, rounded down.
        Divide = 3, "divide";
        /// The greater.
        Maximum = 4, "maximum";
    }
}

impl Operator {
    /// `None` where the result is no whole number below 2^64.
    pub fn apply(self, left: u64, right: u64) -> Option<u64> {
        match self {
            Self::Add => left.checked_add(right),
            Self::Subtract => left.checked_sub(right),
            Self::Multiply => left.checked_mul(right),
            Self::Divide => left.checked_div(right),
            Self::Maximum => Some(left.max(right)),
        }
    }
}

record! {
    /// An axis whose size is chosen when a runner is made.
    pub struct OpenAxis {
        /// Its name.
        pub name: String,
        /// The least size that it may have.
        pub least: usize,
        /// The greatest, or 0 for no limit.
        pub most: usize,
        /// What its size is a multiple of.
        pub multiple: usize,
        /// A size at which the model runs, beside the other axes' examples.
        pub example: usize,
    }

    /// One step of an expression. It reads only the symbols before it.
    #[derive(Copy, Hash)]
    pub struct Term {
        /// What it does.
        pub operator: Operator,
        /// Its first operand.
        pub left: Size,
        /// Its second.
        pub right: Size,
    }

    /// An `i32` constant that a runner makes from a size.
    #[derive(Copy, Hash)]
    pub struct SizeValue {
        /// 0 for the size itself, and 1 for the numbers `0..size`.
        pub rank: usize,
        /// The size.
        pub size: Size,
    }
}

/// The value of each symbol, where it has one.
#[derive(Clone, Debug)]
pub struct Sizes(Vec<Option<u64>>);

impl Sizes {
    /// Evaluates `terms`, given the batch size and that of each open axis.
    pub fn new(batch: usize, axes: &[usize], terms: &[Term]) -> Self {
        let mut sizes = Self([batch].iter().chain(axes).map(|&size| Some(size as u64)).collect());
        for &Term { operator, left, right } in terms {
            let operands = sizes.value(left).zip(sizes.value(right));
            sizes.0.push(operands.and_then(|(left, right)| operator.apply(left, right)));
        }
        sizes
    }

    /// A size, if it has a value.
    pub fn value(&self, size: Size) -> Option<u64> {
        match size {
            Size::Fixed(size) => Some(size as u64),
            Size::Open(symbol) => *self.0.get(symbol)?,
        }
    }

    /// A size, which must have a value.
    pub fn get(&self, size: Size) -> Result<usize, Error> {
        let value = self.value(size).and_then(|value| value.try_into().ok());
        value.ok_or_else(|| Error::new(ErrorKind::Shape, "a size is negative, or overflows"))
    }

    /// Several sizes, which must have values.
    pub fn all(&self, sizes: &[Size]) -> Result<Vec<usize>, Error> {
        sizes.iter().map(|&size| self.get(size)).collect()
    }
}

impl Wire for Size {
    fn put(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Fixed(size) => (size as u64) << 1,
            Self::Open(symbol) => (symbol as u64) << 1 | 1,
        }
        .put(out);
    }

    fn take(input: &mut Reader) -> Result<Self, Error> {
        let code = u64::take(input)?;
        let number =
            (code >> 1).try_into().map_err(|_| damaged("a size is too large for this machine"))?;
        Ok(if code & 1 == 0 { Self::Fixed(number) } else { Self::Open(number) })
    }
}

impl Wire for Operator {
    fn put(&self, out: &mut Vec<u8>) {
        self.code().put(out);
    }

    fn take(input: &mut Reader) -> Result<Self, Error> {
        from_code(usize::take(input)?, "size operator")
    }
}
