//! The several forms in which ops take axes, sizes and operands.

use std::ops::RangeFull;

use super::promotion::{holds, rounded};
use crate::{DType, Error, ErrorKind, Result, Tensor};

/// What the crate asks of each kind of argument. Users can neither implement nor import these.
pub(crate) mod sealed {
    use crate::Result;

    pub trait Axis: Copy {
        fn resolve(self, rank: usize) -> Result<usize>;
    }

    pub trait Axes {
        const KEEP: bool = false;
        fn list(&self, rank: usize) -> Result<Vec<usize>>;
    }

    pub trait PerAxis {}

    pub trait Operand {
        fn into_argument(self) -> super::Argument;
    }

    pub trait Element: bytemuck::Pod + Send + Sync {}
}

/// One axis. Negative numbers count from the end.
pub trait Axis: sealed::Axis + Copy {}

impl Axis for i32 {}
impl sealed::Axis for i32 {
    fn resolve(self, rank: usize) -> Result<usize> {
        bitgrad_ir::resolve_axis(self, rank)
    }
}

impl Axis for usize {}
impl sealed::Axis for usize {
    fn resolve(self, rank: usize) -> Result<usize> {
        bitgrad_ir::resolve_axis(self.try_into().unwrap_or(i64::MAX), rank)
    }
}

/// The axes of a reduction: one axis, an array or slice of them, or `..` for all.
/// They leave the shape, unless they are wrapped in [`Keep`].
pub trait Axes: sealed::Axes {}

/// Leaves the reduced axes in the shape, with size 1: `x.mean(Keep(-1))`.
#[derive(Clone, Copy, Debug)]
pub struct Keep<A>(pub A);

impl<A: Axes> Axes for Keep<A> {}
impl<A: Axes> sealed::Axes for Keep<A> {
    const KEEP: bool = true;

    fn list(&self, rank: usize) -> Result<Vec<usize>> {
        self.0.list(rank)
    }
}

impl Axes for RangeFull {}
impl sealed::Axes for RangeFull {
    fn list(&self, rank: usize) -> Result<Vec<usize>> {
        Ok((0..rank).collect())
    }
}

impl<A: Axis> Axes for &[A] {}
impl<A: Axis> sealed::Axes for &[A] {
    fn list(&self, rank: usize) -> Result<Vec<usize>> {
        let axes = self.iter().map(|axis| axis.resolve(rank)).collect::<Result<Vec<_>>>()?;
        if (1..axes.len()).any(|position| axes[..position].contains(&axes[position])) {
            return Err(Error::new(ErrorKind::Shape, format!("{axes:?} names an axis twice")));
        }
        Ok(axes)
    }
}

impl<A: Axis, const N: usize> Axes for [A; N] {}
impl<A: Axis, const N: usize> sealed::Axes for [A; N] {
    fn list(&self, rank: usize) -> Result<Vec<usize>> {
        self.as_slice().list(rank)
    }
}

impl<A: Axis> Axes for Vec<A> {}
impl<A: Axis> sealed::Axes for Vec<A> {
    fn list(&self, rank: usize) -> Result<Vec<usize>> {
        self.as_slice().list(rank)
    }
}

impl Axes for i32 {}
impl sealed::Axes for i32 {
    fn list(&self, rank: usize) -> Result<Vec<usize>> {
        [*self].list(rank)
    }
}

impl Axes for usize {}
impl sealed::Axes for usize {
    fn list(&self, rank: usize) -> Result<Vec<usize>> {
        [*self].list(rank)
    }
}

/// A size, stride or dilation: one number for all spatial axes, or one for each.
pub trait PerAxis: sealed::PerAxis {
    /// The numbers as they were given.
    fn values(&self) -> Vec<usize>;

    /// One value for each of `rank` axes.
    ///
    /// # Errors
    /// If there is neither one value nor `rank`.
    fn spread(&self, rank: usize) -> Result<Vec<usize>> {
        match self.values() {
            values if values.len() == rank => Ok(values),
            values if values.len() == 1 => Ok(vec![values[0]; rank]),
            values => Err(Error::new(
                ErrorKind::Shape,
                format!("{values:?} does not fit {rank} spatial axes"),
            )),
        }
    }
}

impl sealed::PerAxis for usize {}
impl PerAxis for usize {
    fn values(&self) -> Vec<usize> {
        vec![*self]
    }
}

impl<const N: usize> sealed::PerAxis for [usize; N] {}
impl<const N: usize> PerAxis for [usize; N] {
    fn values(&self) -> Vec<usize> {
        self.to_vec()
    }
}

impl sealed::PerAxis for &[usize] {}
impl PerAxis for &[usize] {
    fn values(&self) -> Vec<usize> {
        self.to_vec()
    }
}

impl sealed::PerAxis for Vec<usize> {}
impl PerAxis for Vec<usize> {
    fn values(&self) -> Vec<usize> {
        self.clone()
    }
}

/// A tensor, or a plain number. [`Tensor`] says which dtype the result has.
pub trait Operand: sealed::Operand {}

/// What an [`Operand`] is.
#[derive(Debug)]
pub enum Argument {
    Tensor(Tensor),
    Number { value: f64, is_float: bool },
}

impl Argument {
    pub(crate) fn tensor_or_number(self) -> Result<Tensor, f64> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            Self::Number { value, .. } => Err(value),
        }
    }
}

impl Operand for Tensor {}
impl sealed::Operand for Tensor {
    fn into_argument(self) -> Argument {
        Argument::Tensor(self)
    }
}

impl Operand for &Tensor {}
impl sealed::Operand for &Tensor {
    fn into_argument(self) -> Argument {
        Argument::Tensor(self.clone())
    }
}

macro_rules! number_operands {
    ($($number:ty: $is_float:literal),+) => {$(
        impl Operand for $number {}
        impl sealed::Operand for $number {
            fn into_argument(self) -> Argument {
                Argument::Number { value: self.into(), is_float: $is_float }
            }
        }
    )+};
}
number_operands!(f32: true, f64: true, i32: false);

impl Tensor {
    /// An argument of an op on this tensor, in the dtype that promotion has chosen.
    #[track_caller]
    pub(super) fn promoted(&self, argument: Argument, dtype: DType) -> Self {
        match argument {
            Argument::Tensor(tensor) => tensor.unless_bits(dtype),
            Argument::Number { value, .. } => Self::scalar(value, dtype).running_on(self.device),
        }
    }

    /// An argument as one of this tensor's elements. A number must be within the dtype's range.
    #[track_caller]
    pub(super) fn element(&self, argument: Argument) -> Self {
        let dtype = self.dtype();
        let number = match argument.tensor_or_number() {
            Ok(tensor) => return tensor,
            Err(number) => number,
        };
        let fits = match dtype.is_float() {
            true => rounded(dtype, number).is_finite() == number.is_finite(),
            false => holds(dtype, number),
        };
        if !fits {
            let message = format!(
                "{number} is not a value of {dtype}; cast the tensor to a type that has it"
            );
            return crate::apply::fail(&[self], Error::new(ErrorKind::DType, message));
        }
        Self::scalar(number, dtype).running_on(self.device)
    }
}
