//! Pooling over one, two or three spatial axes.

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, Keep, Padding, PerAxis, Tensor};

use super::check_spatial_rank;
use crate::Layer;
use crate::floats::floats;

macro_rules! pools {
    ($doc:literal, $method:ident: $($name:ident $rank:literal),+) => {$(
        #[doc = concat!("Pools ", $rank, "-D windows. ", $doc)]
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[must_use]
        pub struct $name {
            size: Vec<usize>,
            stride: Vec<usize>,
            padding: Padding,
        }

        impl $name {
            /// With windows of this size, side by side and without padding.
            pub fn new(size: impl PerAxis) -> Self {
                Self { size: size.values(), stride: size.values(), padding: Padding::Valid }
            }

            /// The distance between neighbouring windows.
            pub fn strides(self, stride: impl PerAxis) -> Self {
                Self { stride: stride.values(), ..self }
            }

            /// How far windows reach beyond the input. Those cells are ignored.
            pub fn padding(self, padding: Padding) -> Self {
                Self { padding, ..self }
            }
        }

        impl Layer for $name {
            #[track_caller]
            fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
                match check_spatial_rank(stringify!($name), x.dims(), $rank) {
                    Ok(()) => floats(cx, x).$method(&self.size[..], &self.stride[..], self.padding),
                    Err(error) => cx.fail(error),
                }
            }
        }
    )+};
}
pools!("Takes the maximum; on a tie, the first cell gets the gradient.", max_pool: MaxPool1d 1, MaxPool2d 2, MaxPool3d 3);
pools!("Takes the mean.", average_pool: AveragePool1d 1, AveragePool2d 2, AveragePool3d 3);

macro_rules! global_pools {
    ($what:literal, $method:ident: $($name:ident $rank:literal),+) => {$(
        #[doc = concat!("The ", $what, " of each channel over a whole ", $rank, "-D example: `[batch, channels]`.")]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[must_use]
        pub struct $name {
            keep_dims: bool,
        }

        impl $name {
            /// One that drops the spatial axes.
            pub fn new() -> Self {
                Self::default()
            }

            /// Whether the spatial axes stay, with size 1.
            pub fn keepdims(self, keep_dims: bool) -> Self {
                Self { keep_dims }
            }
        }

        impl Layer for $name {
            #[track_caller]
            fn forward(&self, cx: &Cx, x: &Tensor) -> Tensor {
                let spatial: Vec<usize> = (1..=$rank).collect();
                match check_spatial_rank(stringify!($name), x.dims(), $rank) {
                    Ok(()) if self.keep_dims => floats(cx, x).$method(Keep(spatial)),
                    Ok(()) => floats(cx, x).$method(spatial),
                    Err(error) => cx.fail(error),
                }
            }
        }
    )+};
}
global_pools!("maximum", max: GlobalMaxPool1d 1, GlobalMaxPool2d 2, GlobalMaxPool3d 3);
global_pools!("mean", mean: GlobalAveragePool1d 1, GlobalAveragePool2d 2, GlobalAveragePool3d 3);
