//! Windows, padding and strides: the geometry of convolution and pooling, for every backend.

mod phases;

use alloc::vec::Vec;

pub use self::phases::{AxisMap, Phase, Phases};
use crate::{Shape, TypeError};

/// The most spatial axes that a window can have.
const MAX_SPATIAL_RANK: usize = 3;

/// Keeps all arithmetic on a window's fields clear of overflow.
const MAX_EXTENT: usize = 1 << (usize::BITS / 2 - 2);

/// How a window moves along one spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    /// The number of taps.
    pub size: usize,
    /// The distance between neighbouring windows.
    pub stride: usize,
    /// The distance between neighbouring taps.
    pub dilation: usize,
    /// Padding in front of the input.
    pub before: usize,
    /// Padding behind the input.
    pub after: usize,
}

impl Axis {
    /// One tap that visits every position.
    pub const UNIT: Self = Self { size: 1, stride: 1, dilation: 1, before: 0, after: 0 };

    /// The distance from the first tap to just past the last.
    pub fn span(&self) -> usize {
        self.size.saturating_sub(1).saturating_mul(self.dilation).saturating_add(1)
    }

    /// With Keras's `same` padding for an input of this length: the odd cell goes behind.
    pub fn padded_same(self, input: usize) -> Self {
        let last_start = input.saturating_sub(1) / self.stride.max(1) * self.stride;
        let total = last_start.saturating_add(self.span()).saturating_sub(input);
        Self { before: total / 2, after: total - total / 2, ..self }
    }

    /// The input position under a tap of the window at `output`, or `None` in the padding.
    #[inline]
    pub fn source(&self, output: usize, tap: usize, input: usize) -> Option<usize> {
        let padded = output * self.stride + tap * self.dilation;
        padded.checked_sub(self.before).filter(|&position| position < input)
    }

    fn output(&self, input: usize) -> Result<usize, TypeError> {
        let Self { size, stride, dilation, before, after } = *self;
        require!(
            Shape: size > 0 && stride > 0 && dilation > 0,
            "window size {size}, stride {stride} and dilation {dilation} must all be at least 1"
        );
        let largest = [size, stride, dilation, before, after].into_iter().max().unwrap_or(0);
        require!(Shape: largest <= MAX_EXTENT, "a window extent of {largest} is too large");
        let (span, padded) = (self.span(), input + before + after);
        require!(Shape: span <= padded, "a window that spans {span} does not fit a length of {padded}");
        Ok((padded - span) / stride + 1)
    }
}

/// A window over the spatial axes of a `[batch, spatial.., channels]` value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    axes: [Axis; MAX_SPATIAL_RANK],
    rank: usize,
}

impl Window {
    /// No spatial axes: a convolution with this window is a dense layer.
    pub const DENSE: Self = Self { axes: [Axis::UNIT; MAX_SPATIAL_RANK], rank: 0 };

    /// A window with these axes.
    pub fn new(axes: &[Axis]) -> Result<Self, TypeError> {
        let rank = axes.len();
        require!(Shape: rank <= MAX_SPATIAL_RANK, "a window has at most 3 axes, not {rank}");
        let mut window = Self { rank, ..Self::DENSE };
        window.axes[MAX_SPATIAL_RANK - rank..].copy_from_slice(axes);
        Ok(window)
    }

    /// Its axes.
    pub fn axes(&self) -> &[Axis] {
        &self.axes[MAX_SPATIAL_RANK - self.rank..]
    }

    /// Its axes behind enough unit axes to make three, so that kernels handle one rank.
    pub fn axes_3d(&self) -> [Axis; MAX_SPATIAL_RANK] {
        self.axes
    }

    /// The number of taps, which count in row-major order.
    pub fn taps(&self) -> usize {
        self.axes.iter().fold(1, |taps, axis| taps.saturating_mul(axis.size))
    }

    /// The spatial sizes of a `[batch, spatial.., channels]` shape, behind 1s to make three.
    pub fn spatial_3d(shape: &Shape) -> [usize; MAX_SPATIAL_RANK] {
        let spatial = &shape[1..shape.rank() - 1];
        let mut sizes = [1; MAX_SPATIAL_RANK];
        sizes[MAX_SPATIAL_RANK - spatial.len()..].copy_from_slice(spatial);
        sizes
    }

    /// The shape with one position per window, and `channels` channels.
    pub fn output(&self, input: &Shape, channels: usize) -> Result<Shape, TypeError> {
        let rank = self.rank;
        require!(
            Shape: input.rank() == rank + 2,
            "expected a batch axis, {rank} spatial axes and a channel axis, but got {input}"
        );
        let sizes = self.axes().iter().zip(&input[1..]).map(|(axis, &size)| axis.output(size));
        let spatial = sizes
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| TypeError::Shape(alloc::format!("{error}, in the input {input}")))?;
        Shape::join(&[&input[..1], &spatial, &[channels]])
    }
}

/// The value of a convolution's padding: zero, or else one of the input's [codes](crate::DType::codes).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Fill {
    Zero,
    PlusOne,
    MinusOne,
    /// Any but those three, such as a zero point.
    Code(i16),
}

impl Fill {
    /// The one that stands for this number.
    pub fn of(value: i16) -> Self {
        match value {
            0 => Self::Zero,
            1 => Self::PlusOne,
            -1 => Self::MinusOne,
            _ => Self::Code(value),
        }
    }

    /// The number that it stands for.
    pub fn value(self) -> i16 {
        match self {
            Self::Zero => 0,
            Self::PlusOne => 1,
            Self::MinusOne => -1,
            Self::Code(value) => value,
        }
    }
}

/// A cross-correlation of `[batch, spatial.., in]` with `[taps.., in / groups, out]` weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    /// Where the taps fall.
    pub window: Window,
    /// Input and output channels split into this many contiguous blocks, paired in order.
    pub groups: usize,
    /// What taps outside the input see.
    pub fill: Fill,
}

impl Conv {
    /// `[batch, in]` times `[in, out]`.
    pub const DENSE: Self = Self { window: Window::DENSE, groups: 1, fill: Fill::Zero };

    /// The shape of the weights that map `inputs` channels to `outputs` channels.
    pub fn weights(&self, inputs: usize, outputs: usize) -> Result<Shape, TypeError> {
        let groups = self.groups;
        require!(
            Shape: groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
            "{inputs} input and {outputs} output channels do not split into {groups} groups"
        );
        let taps: Vec<usize> = self.window.axes().iter().map(|axis| axis.size).collect();
        Shape::join(&[&taps, &[inputs / groups, outputs]])
    }

    /// The shape of the result.
    pub fn output(&self, input: &Shape, weights: &Shape) -> Result<Shape, TypeError> {
        let output = self.window.output(input, weights.columns())?;
        require!(
            Shape: self.weights(input.columns(), weights.columns())? == *weights,
            "the input {input} does not fit the weights {weights}"
        );
        Ok(output)
    }

    /// All sizes, for shapes that the shape rule has accepted.
    pub fn dims(&self, input: &Shape, output: &Shape) -> ConvDims {
        ConvDims {
            batch: input[0],
            input: Window::spatial_3d(input),
            output: Window::spatial_3d(output),
            axes: self.window.axes_3d(),
            in_channels: input.columns(),
            out_channels: output.columns(),
            groups: self.groups,
            fill: self.fill,
        }
    }
}

/// The sizes of one convolution, in three spatial dimensions, as kernels want them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct ConvDims {
    pub batch: usize,
    pub input: [usize; MAX_SPATIAL_RANK],
    pub output: [usize; MAX_SPATIAL_RANK],
    pub axes: [Axis; MAX_SPATIAL_RANK],
    pub in_channels: usize,
    pub out_channels: usize,
    pub groups: usize,
    pub fill: Fill,
}

impl ConvDims {
    /// `[batch, in_channels]` times `[in_channels, out_channels]`.
    pub fn dense(batch: usize, in_channels: usize, out_channels: usize) -> Self {
        let (input, output, axes) = ([1; _], [1; _], Window::DENSE.axes);
        Self { batch, input, output, axes, in_channels, out_channels, groups: 1, fill: Fill::Zero }
    }

    /// The index map of each axis.
    pub fn maps(&self) -> [AxisMap; MAX_SPATIAL_RANK] {
        core::array::from_fn(|i| AxisMap::new(self.axes[i], self.input[i], self.output[i]))
    }

    /// Whether each output position sees just the input position that is its own.
    pub fn is_pointwise(&self) -> bool {
        self.axes.iter().all(|&axis| Axis { dilation: 1, ..axis } == Axis::UNIT)
    }

    /// The input and the output channels of one group.
    #[inline]
    pub fn group_channels(&self) -> [usize; 2] {
        [self.in_channels / self.groups, self.out_channels / self.groups]
    }

    /// The taps of the window.
    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    /// The input positions of the whole batch.
    pub fn input_rows(&self) -> usize {
        self.batch * self.input.iter().product::<usize>()
    }

    /// The output positions of the whole batch.
    pub fn output_rows(&self) -> usize {
        self.batch * self.output.iter().product::<usize>()
    }

    /// The number of terms in each sum.
    pub fn depth(&self) -> usize {
        self.taps() * (self.in_channels / self.groups)
    }

    /// Multiply-accumulates, those in the padding included.
    pub fn macs(&self) -> u64 {
        ((self.output_rows() * self.out_channels) as u64).saturating_mul(self.depth() as u64)
    }
}
