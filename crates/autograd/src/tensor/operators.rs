//! Rust's operators on tensors.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use bitgrad_ir::{Binary, Unary};

use crate::apply::fail;
use crate::{DType, Error, ErrorKind, Operand, Tensor};

impl Tensor {
    #[track_caller]
    fn as_condition(&self) -> Self {
        if self.dtype() == DType::Bool {
            return self.clone();
        }
        fail(
            &[self],
            Error::new(
                ErrorKind::DType,
                format!("`&`, `|` and `!` take bool, not {}", self.dtype()),
            ),
        )
    }
}

macro_rules! arithmetic {
    ($receiver:ty: $($operator:ident $method:ident),+) => {$(
        impl<R: Operand> $operator<R> for $receiver {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: R) -> Tensor {
                self.binary(Binary::$operator, other)
            }
        }

        arithmetic!(f32, $receiver: $operator $method);
        arithmetic!(i32, $receiver: $operator $method);
    )+};
    ($number:ty, $receiver:ty: $operator:ident $method:ident) => {
        impl $operator<$receiver> for $number {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, tensor: $receiver) -> Tensor {
                tensor.swapped(Binary::$operator, self)
            }
        }
    };
}

macro_rules! logic {
    ($receiver:ty: $($operator:ident $method:ident $function:ident),+) => {$(
        impl<R: Operand> $operator<R> for $receiver {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: R) -> Tensor {
                let own = self.as_condition();
                own.binary(Binary::$function, own.element(other.into_argument()).as_condition())
            }
        }
    )+};
}

macro_rules! operators {
    ($($receiver:ty),+) => {$(
        arithmetic!($receiver: Add add, Sub sub, Mul mul, Div div);
        logic!($receiver: BitAnd bitand Min, BitOr bitor Max);

        impl Neg for $receiver {
            type Output = Tensor;

            #[track_caller]
            fn neg(self) -> Tensor {
                match self.dtype() {
                    dtype if dtype.is_narrow_integer() || dtype == DType::Bool => self.widened().unary(Unary::Neg),
                    _ => self.unary(Unary::Neg),
                }
            }
        }

        impl Not for $receiver {
            type Output = Tensor;

            #[track_caller]
            fn not(self) -> Tensor {
                self.as_condition().equal(0)
            }
        }
    )+};
}
operators!(Tensor, &Tensor);
