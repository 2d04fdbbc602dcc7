//! Convolution and pooling of `[batch, spatial.., channels]` tensors, with up to three spatial axes.

use bitgrad_ir::{Axis, Conv, Fill, Op, Pooling, Shape, Window};

use super::product::sums;
use super::promotion::holds;
use super::streamed::Summing;
use crate::apply::apply;
use crate::{DType, Error, ErrorKind, PerAxis, Result, Tensor, custom_vjp};

/// How a window treats the borders, as in Keras.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Padding {
    /// None: every window lies inside the input.
    #[default]
    Valid,
    /// Enough for `ceil(size / stride)` outputs. An odd cell goes behind the input.
    Same,
    /// All in front, so that no output sees a later input.
    Causal,
}

impl Padding {
    fn window(
        self,
        sizes: &[usize],
        stride: &impl PerAxis,
        dilation: &impl PerAxis,
        input: &[usize],
    ) -> Result<Window> {
        let rank = sizes.len();
        if input.len() != rank + 2 {
            let message = format!(
                "expected a batch axis, {rank} spatial axes and a channel axis, but got {input:?}"
            );
            return Err(Error::new(ErrorKind::Shape, message));
        }
        let (strides, dilations) = (stride.spread(rank)?, dilation.spread(rank)?);
        let axis = |i: usize| {
            let axis = Axis {
                size: sizes[i],
                stride: strides[i],
                dilation: dilations[i],
                before: 0,
                after: 0,
            };
            match self {
                Self::Valid => axis,
                Self::Same => axis.padded_same(input[i + 1]),
                Self::Causal => Axis { before: axis.span() - 1, ..axis },
            }
        };
        Ok(Window::new(&(0..rank).map(axis).collect::<Vec<_>>())?)
    }
}

/// The settings of [`Tensor::conv`]. The default is stride 1, no dilation, no padding, one group.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct ConvOptions {
    stride: Vec<usize>,
    dilation: Vec<usize>,
    padding: Padding,
    /// More padding, before and after each spatial axis.
    pub(crate) explicit_padding: Vec<(usize, usize)>,
    pad_value: f32,
    groups: usize,
    /// The type of the result, where it is not to follow from the factors.
    pub(crate) sums: Option<DType>,
}

impl Default for ConvOptions {
    fn default() -> Self {
        Self {
            stride: vec![1],
            dilation: vec![1],
            padding: Padding::Valid,
            explicit_padding: Vec::new(),
            pad_value: 0.0,
            groups: 1,
            sums: None,
        }
    }
}

impl ConvOptions {
    /// The distance between neighbouring windows.
    pub fn strides(self, stride: impl PerAxis) -> Self {
        Self { stride: stride.values(), ..self }
    }

    /// The distance between neighbouring taps.
    pub fn dilation_rate(self, dilation: impl PerAxis) -> Self {
        Self { dilation: dilation.values(), ..self }
    }

    /// How much to pad.
    pub fn padding(self, padding: Padding) -> Self {
        Self { padding, ..self }
    }

    /// What to pad with; 0 by default. Any value leaves codes as they are. One that is neither 0
    /// nor a code of the input gives float sums.
    pub fn pad_values(self, pad_value: f32) -> Self {
        Self { pad_value, ..self }
    }

    /// Splits the input and output channels into contiguous blocks, paired in order.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// The geometry of these weights over this input, with zero fill.
    pub(crate) fn geometry(&self, input: &[usize], weights: &[usize]) -> Result<Conv> {
        let taps = &weights[..weights.len().saturating_sub(2)];
        let window = self.padding.window(taps, &self.stride, &self.dilation, input)?;
        let mut axes = window.axes().to_vec();
        for (axis, &(before, after)) in axes.iter_mut().zip(&self.explicit_padding) {
            axis.before = axis.before.saturating_add(before);
            axis.after = axis.after.saturating_add(after);
        }
        Ok(Conv { window: Window::new(&axes)?, groups: self.groups, fill: Fill::Zero })
    }
}

impl Tensor {
    /// Cross-correlates with `[taps.., in / groups, out]` weights, as Keras's convolutions do.
    ///
    /// Either side may be [codes](DType::codes), which stay packed. Codes times codes runs on the
    /// integer kernels, and gives exact sums: `f32` for bits times bits, and `i32` for any other
    /// pair. A sum that does not fit an `i32` is an error.
    #[must_use]
    #[track_caller]
    pub fn conv(&self, weights: &Self, options: &ConvOptions) -> Self {
        let conv = or_fail!(self, "conv", options.geometry(self.dims(), weights.dims()));
        let is_padded = conv.window.axes().iter().any(|axis| axis.before + axis.after > 0);
        let value = if is_padded { options.pad_value } else { 0.0 };
        let sums = match self.dtype().codes() {
            _ if value == 0.0 => self.sums(weights, conv, options.sums),
            Some(_) if holds(self.dtype(), value.into()) => {
                self.sums(weights, Conv { fill: Fill::of(value as i16), ..conv }, options.sums)
            }
            // No code is the value, so the border's share is summed apart, for one image.
            Some(_) => {
                let sums = self.sums(weights, conv, options.sums);
                let image = or_fail!(self, "conv", self.ty.shape.with(0, 1));
                let dtype = if weights.dtype().is_float() { weights.dtype() } else { DType::F32 };
                // Made inside the step, so that an exported model holds these ops and not the image.
                let zero = Self::scalar(0.0, dtype).in_session(sums.live_session().cloned());
                sums + zero.broadcast_to(&*image).sums_padded_with(value, weights, conv)
            }
            None => self.sums_padded_with(value, weights, conv),
        };
        sums.rounded_like([self, weights], options.sums)
    }

    /// The adjoint of the convolution with these weights and options whose input has the spatial
    /// sizes `output`. The weights are `[taps.., out / groups, in]`, as in Keras's transposed layers.
    #[must_use]
    #[track_caller]
    pub fn conv_transpose(
        &self,
        weights: &Self,
        output: impl PerAxis,
        options: &ConvOptions,
    ) -> Self {
        let spatial =
            or_fail!(self, "conv_transpose", output.spread(weights.rank().saturating_sub(2)));
        let channels = weights.extent(-2).saturating_mul(options.groups);
        let input = or_fail!(
            self,
            "conv_transpose",
            Shape::join(&[&[self.extent(0)], &spatial, &[channels]])
        );
        let conv = or_fail!(self, "conv_transpose", options.geometry(&input, weights.dims()));
        sums(Op::ConvInputGrad { conv, input }, [self, weights], options.sums)
            .rounded_like([self, weights], options.sums)
    }

    /// The maximum of each window. Padding is ignored, and on a tie the first cell gets the gradient.
    #[must_use]
    #[track_caller]
    pub fn max_pool(&self, size: impl PerAxis, stride: impl PerAxis, padding: Padding) -> Self {
        self.max_pool_over(or_fail!(self, "pool", self.pool_window(size, stride, padding)))
    }

    #[track_caller]
    pub(crate) fn max_pool_over(&self, window: Window) -> Self {
        if self.live_slot().is_none() {
            return apply(Op::Pool(Pooling::Max, window), &[self]);
        }
        if self.dtype() != DType::Bit {
            return apply(Op::Pool(Pooling::MaxWithTap, window), &[self]);
        }
        // The kernels for bits do not say which tap won.
        let pooled = apply(Op::Pool(Pooling::MaxWithTap, window), &[&self.widened()]);
        custom_vjp([&pooled], |[pooled]| (pooled.cast(DType::Bit), []), |dy, []| [dy.clone()])
            .with_surrogate(|| pooled)
    }

    /// The mean of each window's cells, not counting padding.
    #[must_use]
    #[track_caller]
    pub fn average_pool(&self, size: impl PerAxis, stride: impl PerAxis, padding: Padding) -> Self {
        let window = or_fail!(self, "pool", self.pool_window(size, stride, padding));
        apply(Op::Pool(Pooling::Average, window), &[self])
    }

    fn pool_window(
        &self,
        size: impl PerAxis,
        stride: impl PerAxis,
        padding: Padding,
    ) -> Result<Window> {
        padding.window(&size.spread(self.rank().saturating_sub(2))?, &stride, &1, self.dims())
    }

    #[track_caller]
    fn sums(&self, weights: &Self, conv: Conv, dtype: Option<DType>) -> Self {
        self.continued(weights, conv, Summing::In(dtype))
    }

    #[track_caller]
    fn sums_padded_with(&self, value: f32, weights: &Self, conv: Conv) -> Self {
        self.continued(weights, conv, Summing::PaddedWith(value))
    }

    #[track_caller]
    pub(super) fn plain_sums(&self, weights: &Self, conv: Conv, how: Summing) -> Self {
        match how {
            Summing::In(dtype) => sums(Op::Conv { conv, epilogue: None }, [self, weights], dtype),
            Summing::PaddedWith(value) => self.padded_sums(value, weights, conv),
        }
    }

    #[track_caller]
    fn padded_sums(&self, value: f32, weights: &Self, conv: Conv) -> Self {
        let (mut padded, mut axes) = (self.clone(), Vec::new());
        for (position, axis) in conv.window.axes().iter().enumerate() {
            padded = padded.pad(position + 1, axis.before, axis.after, value);
            axes.push(Axis { before: 0, after: 0, ..*axis });
        }
        padded.quantization = self.quantization.clone();
        padded.sums(
            weights,
            Conv { window: or_fail!(self, "conv", Window::new(&axes)), ..conv },
            None,
        )
    }
}
