use bitgrad_autograd::internal::{Codes, Quantization};
use bitgrad_autograd::{DType, Error, ErrorKind, Operand, Tensor, custom_vjp, internal};

use crate::floats::wide;

/// What a [`Quantizer`](super::Quantizer) returns: the values `(codes + offset) * scale`.
///
/// A layer multiplies the codes, on the packed kernels if both sides are [`signs`](Self::signs),
/// and applies offset and scale to the exact sums.
///
/// The codes have the gradient of a *surrogate*, a differentiable function of their shape that
/// they approximate.
/// A finite-difference check follows the surrogate in their place.
#[derive(Clone, Debug)]
#[must_use]
pub struct Quantized {
    pub(crate) codes: Tensor,
    pub(crate) quantization: Quantization,
    /// The part of the scale that is not known before the step runs.
    pub(crate) tensor_scale: Option<Tensor>,
}

impl Quantized {
    /// One packed bit for each element: -1 where `x` is negative or false, and +1 elsewhere.
    ///
    /// Prefer a float `x`. An input's NaN that reaches it is an error, but a comparison hides one.
    #[track_caller]
    pub fn signs(x: &Tensor, surrogate: &Tensor) -> Self {
        let x = if x.dtype() == DType::Bool { x.select(1.0, -1.0) } else { x.detach() };
        Self::straight_through(1, Codes::Signs, x.cast(DType::Bit), surrogate)
    }

    /// Whole numbers, of which there are few enough to tell apart with `bits` bits.
    ///
    /// The values are not checked. Others compute and export just as exactly, but take more bits
    /// in the file than `bits`.
    #[track_caller]
    pub fn integers(bits: u32, codes: &Tensor, surrogate: &Tensor) -> Self {
        Self::straight_through(bits, Codes::Integers, wide(&codes.detach()), surrogate)
    }

    /// Any floats, with their own gradient. Summaries count `bits` for each, but they run in float.
    pub fn floats(bits: u32, values: &Tensor) -> Self {
        Self::new(bits, Codes::Floats, values)
    }

    /// Multiplies by a number, or by a tensor that broadcasts to the codes and may have a gradient.
    ///
    /// A product stays packed if the scale is the same for all terms of a sum: one for an input, or
    /// one for each output channel of a kernel.
    #[track_caller]
    pub fn scaled(self, scale: impl Operand) -> Self {
        let mut scaled = self;
        match (internal::tensor_or_number(scale), &scaled.tensor_scale) {
            (Err(number), _) => scaled.quantization.scale *= number,
            (Ok(scale), Some(earlier)) => scaled.tensor_scale = Some(earlier * scale),
            (Ok(scale), None) => scaled.tensor_scale = Some(scale),
        }
        scaled
    }

    /// Sets what is added to the codes before they are scaled: the negative of their zero point.
    pub fn with_offset(self, offset: f32) -> Self {
        let zero_point = -f64::from(offset);
        Self { quantization: Quantization { zero_point, ..self.quantization }, ..self }
    }

    /// The codes: [`DType::Bit`] for signs, and floats otherwise.
    pub fn codes(&self) -> &Tensor {
        &self.codes
    }

    /// The bits that each element keeps.
    pub fn bits(&self) -> u32 {
        self.quantization.bits
    }

    /// The floats that it stands for.
    #[track_caller]
    pub fn values(&self) -> Tensor {
        let mut values = if self.is_exact() { wide(&self.codes) } else { self.codes.clone() };
        if self.offset() != 0.0 {
            values = values + self.offset();
        }
        if self.quantization.scale != 1.0 {
            values = values * self.quantization.scale;
        }
        match &self.tensor_scale {
            Some(scale) => values * scale,
            None => values,
        }
    }

    /// Codes that are their own values.
    pub(crate) fn new(bits: u32, kind: Codes, codes: &Tensor) -> Self {
        let quantization = Quantization::new(bits, kind);
        Self { codes: codes.clone(), quantization, tensor_scale: None }
    }

    pub(crate) fn unquantized(values: &Tensor) -> Self {
        Self::floats(Quantization::NONE.bits, values)
    }

    /// Whether the codes must not be rounded to half precision.
    pub(crate) fn is_exact(&self) -> bool {
        self.quantization.codes != Codes::Floats
    }

    /// What is added to the codes.
    pub(crate) fn offset(&self) -> f64 {
        0.0 - self.quantization.zero_point
    }

    #[track_caller]
    fn straight_through(bits: u32, kind: Codes, codes: Tensor, surrogate: &Tensor) -> Self {
        if surrogate.shape() != codes.shape() {
            let (surrogate_shape, shape) = (surrogate.shape(), codes.shape());
            let message =
                format!("the surrogate is {surrogate_shape:?}, but the codes are {shape:?}");
            let error = Error::new(ErrorKind::Shape, message);
            return Self::new(bits, kind, &internal::fail(&[&codes, surrogate], error));
        }
        let codes = custom_vjp([surrogate], |_| (codes, []), |dy, []| [dy.clone()]);
        Self::new(bits, kind, &codes.with_surrogate(|| surrogate.clone()))
    }
}
