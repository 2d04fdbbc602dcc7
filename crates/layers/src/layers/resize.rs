//! Layers that change the spatial sizes of `[batch, spatial.., channels]`, in any rank.

use bitgrad_autograd::internal::{Extents, constant, with_explicit_padding};
use bitgrad_autograd::{ConvOptions, Cx, Error, ErrorKind, Interpolation, PerAxis, Tensor};

use super::check_spatial_rank;
use crate::Layer;
use crate::floats::{floats, wide};

/// Surrounds each example with zeros.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ZeroPadding {
    margins: Vec<(usize, usize)>,
}

impl ZeroPadding {
    /// How much goes before and after each spatial axis: `[(top, bottom), (left, right)]`.
    pub fn new(margins: impl Into<Vec<(usize, usize)>>) -> Self {
        Self { margins: margins.into() }
    }
}

impl Layer for ZeroPadding {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        if let Err(error) = check_spatial_rank("ZeroPadding", x.dims(), self.margins.len()) {
            return cx.fail(error);
        }
        let mut x = floats(cx, x);
        for (axis, &(before, after)) in (1_usize..).zip(&self.margins) {
            x = x.pad(axis, before, after, 0.0);
        }
        x
    }
}

/// Cuts the margins off each example.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cropping {
    margins: Vec<(usize, usize)>,
}

impl Cropping {
    /// How much goes from the start and the end of each spatial axis: `[(top, bottom), (left, right)]`.
    pub fn new(margins: impl Into<Vec<(usize, usize)>>) -> Self {
        Self { margins: margins.into() }
    }
}

impl Layer for Cropping {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        if let Err(error) = check_spatial_rank("Cropping", x.dims(), self.margins.len()) {
            return cx.fail(error);
        }
        let mut cropped = x.clone();
        for (axis, &(before, after)) in (1_usize..).zip(&self.margins) {
            let end = x.extent(axis).saturating_sub(after);
            if before >= end {
                let message =
                    format!("Cropping: {:?} leaves nothing of {:?}", self.margins, x.dims());
                return cx.fail(Error::new(ErrorKind::Shape, message));
            }
            cropped = cropped.slice(axis, before..end);
        }
        cropped
    }
}

/// Resamples each example to fixed spatial sizes, as [`Tensor::resize`] does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resizing {
    sizes: Vec<usize>,
    interpolation: Interpolation,
}

impl Resizing {
    /// One size for all spatial axes, or one for each.
    pub fn new(sizes: impl PerAxis, interpolation: Interpolation) -> Self {
        Self { sizes: sizes.values(), interpolation }
    }
}

impl Layer for Resizing {
    #[track_caller]
    fn forward(&self, _: &Cx, x: &Tensor) -> Tensor {
        x.resize(&self.sizes[..], self.interpolation)
    }
}

/// Multiplies the spatial sizes by whole factors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UpSampling {
    factors: Vec<usize>,
    interpolates: bool,
}

impl UpSampling {
    /// Repeats each cell.
    pub fn nearest(factor: impl PerAxis) -> Self {
        Self { factors: factor.values(), interpolates: false }
    }

    /// Interpolates linearly between the centres of the cells, along each axis.
    pub fn bilinear(factor: impl PerAxis) -> Self {
        Self { factors: factor.values(), interpolates: true }
    }
}

impl Layer for UpSampling {
    #[track_caller]
    fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
        let factors = match self.factors.spread(x.rank().saturating_sub(2)) {
            Ok(factors) if !factors.is_empty() && !factors.contains(&0) => factors,
            _ => {
                let message =
                    format!("UpSampling: cannot enlarge {:?} by {:?}", x.dims(), self.factors);
                return cx.fail(Error::new(ErrorKind::Shape, message));
            }
        };
        if factors.iter().all(|&factor| factor == 1) {
            return x.clone();
        }
        if !self.interpolates {
            let axes = (1_usize..).zip(factors).filter(|&(_, factor)| factor > 1);
            return axes.fold(x.clone(), |x, (axis, factor)| x.repeat(axis, factor));
        }
        let x = floats(cx, x);
        let mut cells = wide(&x);
        for (first, factors) in (1..).step_by(WINDOW_AXES).zip(factors.chunks(WINDOW_AXES)) {
            let (mut shape, end) = (cells.dims().to_vec(), first + factors.len());
            let [batch, channels] = [&shape[..first], &shape[end..]].map(|it| it.iter().product());
            let images = cells.reshape([&[batch], &shape[first..end], &[channels]].concat());
            for (size, &factor) in shape[first..].iter_mut().zip(factors) {
                *size = size.saturating_mul(factor);
            }
            cells = interpolated(cx, images, factors, &shape[first..end]).reshape(shape);
        }
        cells.cast(x.dtype())
    }
}

/// The most spatial axes that a convolution has.
const WINDOW_AXES: usize = 3;

/// A depthwise transposed convolution with a tent, which writes each new cell once. An edge is its
/// own neighbour.
fn interpolated(cx: &Cx, mut x: Tensor, factors: &[usize], sizes: &[usize]) -> Tensor {
    let taps: Vec<usize> = factors.iter().map(|it| it.saturating_mul(2) - it % 2).collect();
    let (channels, mut margins) = (x.extent(-1), Vec::new());
    // Made inside the step, so that an exported model need hold only each axis's shares.
    let one = constant(cx, &Tensor::from(1.0).cast(x.dtype()));
    let mut tent = one.broadcast_to([&taps[..], &[1, channels]].concat());
    for (axis, (&factor, &count)) in (1_usize..).zip(factors.iter().zip(&taps)) {
        if factor == 1 {
            margins.push((0, 0));
            continue;
        }
        let last = x.extent(axis).saturating_sub(1);
        x = Tensor::concat(&[&x.slice(axis, ..1), &x, &x.slice(axis, last..)], axis);
        let share = |tap| 1.0 - (tap as f64 + 0.5 - count as f64 / 2.0).abs() / factor as f64;
        let shares: Vec<f64> = (0..count).map(share).collect();
        let shape = [vec![count], vec![1; tent.rank() - axis]].concat();
        tent = tent
            * Tensor::new(&shares, shape).expect("it has a share for each tap").cast(x.dtype());
        margins.push((factor + factor / 2, factor + factor / 2));
    }
    let options = ConvOptions::default().strides(factors).groups(channels);
    x.conv_transpose(&tent, sizes, &with_explicit_padding(options, &margins))
}
