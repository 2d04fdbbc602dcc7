//! The shapes of each kind of product.

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Error, ErrorKind, Padding, PerAxis, Result, Tensor};

use crate::quantizers::Channels;

/// How a layer's weights meet its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerKind {
    /// Along the last axis.
    Dense,
    /// A convolution.
    Conv,
    /// A convolution with one group per input channel, whose kernel is `[taps.., in, multiplier]`.
    Depthwise,
    /// The adjoint of a convolution.
    Transposed,
    /// A convolution with other weights at each position.
    Local,
}

/// A product layer's sizes, which hold for any input. A list may have one value for all spatial
/// axes; in a layer that has been built, it has one for each.
#[derive(Clone, Debug)]
pub struct LayerShape {
    /// Which product it is.
    pub kind: LayerKind,
    /// The number of spatial axes.
    pub rank: usize,
    /// The input's channels.
    pub inputs: usize,
    /// The output's channels.
    pub outputs: usize,
    /// The blocks that both are split into.
    pub groups: usize,
    /// The taps of a window.
    pub size: Vec<usize>,
    /// The distance between windows.
    pub stride: Vec<usize>,
    /// The distance between taps.
    pub dilation: Vec<usize>,
    /// The padding that follows from the sizes.
    pub padding: Padding,
    /// Before and after each spatial axis, beside [`Padding::Valid`]. It may be empty.
    pub explicit_padding: Vec<(usize, usize)>,
    /// What the quantized input is padded with.
    pub pad_value: f32,
    /// Chooses among the output sizes of a transposed convolution.
    pub output_padding: Option<Vec<usize>>,
    /// The only spatial sizes that it takes, if its weights depend on them.
    pub input_size: Option<Vec<usize>>,
}

fn product(sizes: &[usize]) -> usize {
    sizes.iter().fold(1, |product, &size| product.saturating_mul(size))
}

impl LayerShape {
    /// With one group, or one for each channel if it is depthwise, and no stride or padding.
    pub fn new(
        kind: LayerKind,
        rank: usize,
        inputs: usize,
        outputs: usize,
        size: Vec<usize>,
    ) -> Self {
        Self {
            kind,
            rank,
            inputs,
            outputs,
            groups: if kind == LayerKind::Depthwise { inputs } else { 1 },
            size,
            stride: vec![1],
            dilation: vec![1],
            padding: Padding::Valid,
            explicit_padding: Vec::new(),
            pad_value: 0.0,
            output_padding: None,
            input_size: None,
        }
    }

    pub(super) fn checked(mut self) -> Result<Self> {
        let refuse = |message: String| Err(Error::new(ErrorKind::Shape, message));
        let lists = [
            ("kernel size", Some(&mut self.size), 1),
            ("stride", Some(&mut self.stride), 1),
            ("dilation", Some(&mut self.dilation), 1),
            ("output padding", self.output_padding.as_mut(), 0),
            ("input size", self.input_size.as_mut(), 1),
        ];
        for (name, list, least) in lists {
            let Some(list) = list else { continue };
            *list = list.spread(self.rank).map_err(|error| error.context(name))?;
            if list.iter().any(|&value| value < least) {
                return refuse(format!("the {name} must be at least {least}, not {list:?}"));
            }
        }
        if !self.explicit_padding.is_empty() {
            let (before, after): (Vec<_>, Vec<_>) = self.explicit_padding.iter().copied().unzip();
            let [before, after] = [before, after].map(|cells| cells.spread(self.rank));
            self.explicit_padding = before
                .and_then(|before| Ok(before.into_iter().zip(after?).collect()))
                .map_err(|error| error.context("padding"))?;
            if self.padding != Padding::Valid {
                return refuse(format!("cannot add symmetric padding to {:?}", self.padding));
            }
        }
        let Self { inputs, outputs, groups, ref size, ref stride, .. } = self;
        if inputs == 0 || outputs == 0 {
            return refuse(format!(
                "cannot map {inputs} channels to {outputs}; both must be at least 1"
            ));
        }
        if !inputs.is_multiple_of(groups) || !outputs.is_multiple_of(groups) {
            return refuse(format!(
                "{inputs} input and {outputs} output channels do not split into {groups} groups"
            ));
        }
        if self.kind == LayerKind::Transposed && self.padding == Padding::Causal {
            return refuse("a transposed convolution has no causal padding".into());
        }
        if let Some(extra) = &self.output_padding
            && extra.iter().zip(stride).any(|(extra, stride)| extra >= stride)
        {
            return refuse(format!(
                "the output padding {extra:?} must be less than the stride {stride:?}"
            ));
        }
        if let Some(input) = &self.input_size
            && input.iter().zip(size).any(|(input, size)| input < size)
        {
            return refuse(format!(
                "the kernel size {size:?} does not fit the input size {input:?}"
            ));
        }
        Ok(self)
    }

    /// Keras's layout.
    pub(super) fn kernel_shape(&self) -> Vec<usize> {
        let Self { inputs, outputs, .. } = *self;
        let channels = match self.kind {
            LayerKind::Dense | LayerKind::Conv => [inputs / self.groups, outputs],
            LayerKind::Depthwise => [inputs, outputs / inputs],
            LayerKind::Transposed => [outputs, inputs],
            LayerKind::Local => return vec![product(&self.positions()), self.depth(), outputs],
        };
        [&self.size[..], &channels].concat()
    }

    /// The last axes of the output: those along which the weights differ.
    pub(super) fn bias_shape(&self) -> Vec<usize> {
        [self.positions(), vec![self.outputs]].concat()
    }

    /// The output's spatial sizes, if it has weights for each position.
    pub(super) fn positions(&self) -> Vec<usize> {
        self.input_size.as_ref().map_or_else(Vec::new, |input| self.output_size(input))
    }

    pub(super) fn check_input(&self, shape: &[usize]) -> Result<()> {
        let spatial = shape.get(1..shape.len().saturating_sub(1));
        let fits = spatial.is_some_and(|spatial| {
            let sizes_fit = self.input_size.as_ref().is_none_or(|input| input == spatial);
            self.kind == LayerKind::Dense || (spatial.len() == self.rank && sizes_fit)
        });
        if fits && shape.last() == Some(&self.inputs) {
            return Ok(());
        }
        let spatial: Vec<String> = match (&self.input_size, self.rank) {
            (Some(sizes), _) => sizes.iter().map(usize::to_string).collect(),
            (None, 0) => vec!["..".into()],
            (None, 1) => vec!["length".into()],
            (None, rank) => ["depth", "height", "width"].map(String::from)[3 - rank..].to_vec(),
        };
        let (spatial, inputs) = (spatial.join(", "), self.inputs);
        let message =
            format!("expected an input of shape [batch, {spatial}, {inputs}], but got {shape:?}");
        Err(Error::new(ErrorKind::Shape, message))
    }

    /// For an input that [`check_input`](Self::check_input) has accepted.
    pub(super) fn output_shape(&self, input: &[usize]) -> Vec<usize> {
        let (front, spatial) = input[..input.len() - 1].split_at(input.len() - 1 - self.rank);
        [front, &self.output_size(spatial), &[self.outputs]].concat()
    }

    /// A scale of the kernel as a scale of the output, if it is the same for all terms of a sum.
    pub(super) fn kernel_scale_of_output(&self, scale: &Tensor) -> Option<Tensor> {
        let mut shape = self.kernel_shape();
        let rank = shape.len();
        let kept: &[usize] = match self.kind {
            LayerKind::Dense | LayerKind::Conv => &[rank - 1],
            LayerKind::Depthwise => &[rank - 2, rank - 1],
            LayerKind::Transposed => &[rank - 2],
            LayerKind::Local => &[0, 2],
        };
        (0..rank).filter(|axis| !kept.contains(axis)).for_each(|summed| shape[summed] = 1);
        let mut sizes = scale.dims().iter().rev().zip(shape.iter().rev());
        let fits = sizes.all(|(&own, &wanted)| own == 1 || own == wanted);
        fits.then(|| scale.broadcast_to(shape).reshape(self.bias_shape()))
    }

    /// A scale of the input as a scale of the output, if it is the same for all terms of a sum.
    pub(super) fn input_scale_of_output(&self, scale: &Tensor) -> Option<Tensor> {
        if scale.elements() == 1 {
            return Some(scale.reshape([]));
        }
        // One for each sample, or for each position if a window sees no other.
        let is_pointwise = self.taps() == 1
            && self.stride.iter().all(|&stride| stride == 1)
            && !self.is_padded()
            && self.kind != LayerKind::Transposed;
        let shared = if is_pointwise { 1 } else { self.rank + 1 };
        if scale.dims().iter().rev().take(shared).all(|&size| size == 1) {
            return Some(scale.clone());
        }
        let separate = self.kind != LayerKind::Dense && self.groups == self.inputs;
        (separate && is_per_channel(scale))
            .then(|| scale.reshape([self.inputs]).repeat(0, self.outputs / self.inputs))
    }

    /// The terms of each sum.
    pub(super) fn depth(&self) -> usize {
        self.taps().saturating_mul(self.inputs / self.groups)
    }

    pub(super) fn taps(&self) -> usize {
        product(&self.size)
    }

    /// Whether a window may see the pad value.
    pub(super) fn is_padded(&self) -> bool {
        let pads = self.padding != Padding::Valid && self.taps() > 1;
        let is_explicit = self.explicit_padding.iter().any(|&sides| sides != (0, 0));
        matches!(self.kind, LayerKind::Conv | LayerKind::Depthwise) && (pads || is_explicit)
    }

    /// Where the kernel has its output channels.
    pub(super) fn output_channels(&self) -> Channels {
        match self.kind {
            LayerKind::Dense | LayerKind::Conv | LayerKind::Local => Channels::Last,
            LayerKind::Depthwise => Channels::LastTwo,
            LayerKind::Transposed => Channels::SecondLast,
        }
    }

    fn output_size(&self, input: &[usize]) -> Vec<usize> {
        let along = |(axis, &len): (usize, &usize)| {
            let stride = self.stride[axis];
            let span = (self.size[axis] - 1).saturating_mul(self.dilation[axis]).saturating_add(1);
            let is_valid = self.padding == Padding::Valid;
            if self.kind != LayerKind::Transposed {
                let (before, after) = self.explicit_padding.get(axis).copied().unwrap_or_default();
                let len = len.saturating_add(before).saturating_add(after);
                return len.saturating_sub(if is_valid { span - 1 } else { 0 }).div_ceil(stride);
            }
            let last = match &self.output_padding {
                None if is_valid => span.max(stride),
                None => stride,
                Some(extra) => extra[axis].saturating_add(if is_valid { span } else { span % 2 }),
            };
            len.saturating_sub(1).saturating_mul(stride).saturating_add(last)
        };
        input.iter().enumerate().map(along).collect()
    }
}

/// Whether it varies along its last axis only.
pub(super) fn is_per_channel(scale: &Tensor) -> bool {
    scale.dims().iter().rev().skip(1).all(|&size| size == 1)
}
