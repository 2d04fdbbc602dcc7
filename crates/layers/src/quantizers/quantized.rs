use bitgrad_autograd::internal::{Bounds, Codes, Extents, Quantization};
use bitgrad_autograd::{Axis, DType, Error, ErrorKind, Operand, Tensor, custom_vjp, internal};

use crate::floats::wide;

/// What a [`Quantizer`](super::Quantizer) returns: the values `(codes + offset) * scale`.
///
/// A layer multiplies the codes, on the integer kernels if both sides have [a type of
/// codes](DType::codes), and applies offset and scale to the exact sums.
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
    /// What integer codes are widened to: `F32`, or `F64` if they were made from it.
    pub(crate) float: DType,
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
    /// They run on the integer kernels if they have a type such as [`DType::I4`], or if the ops that
    /// made them show that they fit one, as `x.clamp(-8.0, 7.0).round()` does. Any others compute
    /// and export just as exactly, but as floats.
    #[track_caller]
    pub fn integers(bits: u32, codes: &Tensor, surrogate: &Tensor) -> Self {
        let codes = codes.detach();
        let float = if codes.dtype() == DType::F64 || surrogate.dtype() == DType::F64 {
            DType::F64
        } else {
            DType::F32
        };
        let dtype = match codes.dtype() {
            dtype if dtype.is_narrow_integer() => dtype,
            _ => narrowest(internal::bounds(&codes)).unwrap_or(float),
        };
        Self {
            float,
            ..Self::straight_through(bits, Codes::Integers, codes.cast(dtype), surrogate)
        }
    }

    /// Any floats, with their own gradient. Summaries count `bits` for each, but they run in float.
    pub fn floats(bits: u32, values: &Tensor) -> Self {
        Self::new(bits, Codes::Floats, values)
    }

    /// Multiplies by a number, or by a tensor that broadcasts to the codes and may have a gradient.
    ///
    /// A product stays packed if the scale is the same for all terms of a sum: one for an input, for
    /// each of its samples or for each row of a dense layer's, or one for each output channel of a kernel.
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

    /// The codes: [`DType::Bit`] for signs, a narrow integer type for integers that are known to fit
    /// one, and floats otherwise.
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
        let mut values = match self.codes.dtype() {
            dtype if dtype.is_narrow_integer() && self.is_exact() => self.codes.cast(self.float),
            _ if self.is_exact() => wide(&self.codes),
            _ => self.codes.clone(),
        };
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

    /// With two axes swapped, as the keys of attention are.
    #[track_caller]
    pub fn transpose(&self, first: impl Axis, second: impl Axis) -> Self {
        self.moved(|x| x.transpose(first, second))
    }

    /// Applies a function that only moves elements to the codes, and to the scale at their rank.
    pub(crate) fn moved(&self, function: impl Fn(&Tensor) -> Tensor) -> Self {
        let tensor_scale = self.tensor_scale.as_ref().map(|scale| {
            let missing = vec![1; self.codes.rank().saturating_sub(scale.rank())];
            function(&scale.reshape([&missing, scale.dims()].concat()))
        });
        Self { codes: function(&self.codes), tensor_scale, ..*self }
    }

    /// The integers from `low` to `high` that are nearest to `levels`.
    pub(crate) fn rounded(
        bits: u32,
        [low, high]: [f64; 2],
        levels: &Tensor,
        surrogate: &Tensor,
    ) -> Self {
        let (codes, bounds) = (levels.round(), Bounds { low, high, source: None, is_whole: true });
        let fills = |dtype: &DType| dtype.codes() == Some(low as i32..=high as i32);
        let codes = match narrowest(bounds).filter(fills) {
            // The cast saturates, which saves the clamp.
            Some(dtype) => codes.cast(dtype),
            None => codes.clamp(low, high),
        };
        Self::integers(bits, &codes, surrogate)
    }

    /// Codes that are their own values.
    pub(crate) fn new(bits: u32, kind: Codes, codes: &Tensor) -> Self {
        let quantization = Quantization::new(bits, kind);
        Self { codes: codes.clone(), quantization, tensor_scale: None, float: DType::F32 }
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
        if surrogate.dims() != codes.dims() {
            let (surrogate_shape, shape) = (surrogate.dims(), codes.dims());
            let message =
                format!("the surrogate is {surrogate_shape:?}, but the codes are {shape:?}");
            let error = Error::new(ErrorKind::Shape, message);
            return Self::new(bits, kind, &internal::fail(&[&codes, surrogate], error));
        }
        let codes = custom_vjp([surrogate], |_| (codes, []), |dy, []| [dy.clone()]);
        Self::new(bits, kind, &codes.with_surrogate(|| surrogate.clone()))
    }
}

/// The narrowest integer type that is sure to hold such values, if one of up to 8 bits does.
fn narrowest(Bounds { low, high, is_whole, .. }: Bounds) -> Option<DType> {
    use DType::{I2, I4, I8, Ternary, U2, U4, U8};
    let holds = |dtype: &DType| {
        dtype
            .codes()
            .is_some_and(|codes| low >= (*codes.start()).into() && high <= (*codes.end()).into())
    };
    [Ternary, U2, I2, U4, I4, U8, I8].into_iter().find(holds).filter(|_| is_whole)
}
