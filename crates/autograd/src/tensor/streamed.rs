//! A causal convolution in a stream, where the frames of earlier runs stand in for its padding.

use bitgrad_ir::{Axis, Conv, Window};

use crate::apply::fail;
use crate::{DType, Error, ErrorKind, Tensor};

/// How a convolution's sums are taken. A closure would lose the caller's line.
#[derive(Clone, Copy)]
pub(super) enum Summing {
    /// By the op alone, in this type if one is given.
    In(Option<DType>),
    /// Over explicit padding of a value that the op cannot fill in.
    PaddedWith(f32),
}

impl Tensor {
    /// A convolution's sums. In a stream, a window that is causal along the first spatial axis gets
    /// the last frames of the runs before in place of that padding.
    #[track_caller]
    pub(super) fn continued(&self, weights: &Self, conv: Conv, how: Summing) -> Self {
        let value = match how {
            Summing::In(_) => conv.fill.value().into(),
            Summing::PaddedWith(value) => value,
        };
        let session = self.live_session().or(weights.live_session());
        let (Some(session), Some(&time)) =
            (session.filter(|session| session.is_streaming()), conv.window.axes().first())
        else {
            return self.plain_sums(weights, conv, how);
        };
        let is_causal = time.before == time.span() - 1 && time.after == 0;
        if !is_causal || (time.before == 0 && time.stride <= 1) {
            return self.plain_sums(weights, conv, how);
        }
        let (length, stride) = (self.extent(1), time.stride.max(1));
        if !length.is_multiple_of(stride) {
            let message = format!("a stride of {stride} cannot stream chunks of {length} frames");
            return fail(&[self, weights], Error::new(ErrorKind::Shape, message));
        }
        // A bit cannot be 0.
        let is_widened = self.dtype() == DType::Bit && value == 0.0;
        let mut chunk = self.clone().in_session(Some(session.clone()));
        if is_widened {
            chunk = chunk.cast(DType::Ternary);
        }
        let shape = or_fail!(self, "conv", self.ty.shape.with(1, time.before.max(1)));
        let padding = Self::scalar(value.into(), chunk.dtype()).in_session(Some(session.clone()));
        let tail = session.take_up("tail", padding.broadcast_to(&*shape));
        let joined = Self::concat(&[tail.value(), &chunk], 1);
        let mut frames = if time.before == 0 { chunk } else { joined.clone() };
        frames.quantization = self.quantization.clone();

        let mut axes = conv.window.axes().to_vec();
        axes[0] = Axis { before: 0, ..time };
        let window = or_fail!(self, "conv", Window::new(&axes));
        let result = frames.plain_sums(weights, Conv { window, ..conv }, how);
        session.carry(tail, joined.slice(1, length..));
        if is_widened && weights.dtype() == DType::Bit && result.dtype() == DType::I32 {
            return result.cast(DType::F32);
        }
        result
    }
}
