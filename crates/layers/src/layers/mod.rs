//! Keras's and Larq's layers. Channels are the last axis, and variables have Keras's names and layouts.

mod activation;
mod affine;
pub(crate) mod attention;
mod batch_norm;
pub(crate) mod checks;
mod containers;
mod dropout;
pub(crate) mod embedding;
mod group_norm;
mod layer_norm;
mod merge;
mod pool;
mod prelu;
pub(crate) mod product;
mod quantize;
pub(crate) mod recurrent;
mod reshape;
mod resize;
mod rms_norm;
mod rotary;
pub(crate) mod weight;

pub use activation::Activation;
pub use attention::{MultiHeadAttention, MultiHeadAttentionBuilder};
pub use batch_norm::{BatchNorm, BatchNormBuilder};
use checks::{check_last_axes, check_spatial_rank};
pub use containers::{Frozen, Lambda, Residual, Sequential, WithSoftmax};
pub use dropout::Dropout;
pub use embedding::{Embedding, EmbeddingBuilder};
pub use group_norm::{GroupNorm, GroupNormBuilder};
pub use layer_norm::{LayerNorm, LayerNormBuilder};
pub use merge::{Branches, Merge};
pub use pool::*;
pub use prelu::{PRelu, PReluBuilder, RPRelu};
pub use product::{
    Conv1d, Conv2d, Conv2dTranspose, Conv3d, Conv3dTranspose, Dense, DepthwiseConv2d, LayerBuilder,
    LocallyConnected1d, LocallyConnected2d, QuantConv1d, QuantConv2d, QuantConv2dTranspose,
    QuantConv3d, QuantConv3dTranspose, QuantDense, QuantDepthwiseConv2d, QuantLocallyConnected1d,
    QuantLocallyConnected2d, QuantSeparableConv1d, QuantSeparableConv2d, SeparableConv1d,
    SeparableConv2d,
};
pub use quantize::Quantize;
pub use recurrent::{
    Bidirectional, Gru, Lstm, Masking, QuantGru, QuantLstm, QuantSimpleRnn, Recurrent,
    RecurrentBuilder, RecurrentOutput, SimpleRnn,
};
pub use reshape::{Flatten, Permute, Reshape};
pub use resize::{Cropping, Resizing, UpSampling, ZeroPadding};
pub use rms_norm::{RmsNorm, RmsNormBuilder};
pub use rotary::Rotary;
