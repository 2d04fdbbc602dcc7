//! Writes each operator into the graph. Options go by their field numbers in the schema.

mod activation;
mod arithmetic;
mod conversion;
mod dilation;
mod dynamic_range;
mod joining;
mod kernel;
mod larq;
mod norm;
mod padding;
mod pool;
mod product;
mod reduction;
mod resize;
mod shape;
mod slicing;
mod window;

use bitgrad_autograd::Result;
use bitgrad_layers::layers::Activation;

use super::site::{Clamp, Site};
use crate::graph::{Binary, Math, Movement, Pooling, Reduction, Unary};
use crate::limits::unsupported;

pub(super) fn write(site: &mut Site) -> Result<()> {
    let name = &*site.operator.name;
    let (op, why) = match site.operator.is_custom {
        false if ["WHILE", "LSTM", "RNN"].iter().any(|end| name.ends_with(end)) => {
            (None, "loops and recurrent layers are not supported")
        }
        false => (builtin(name), "this op is not supported"),
        true if name.starts_with("Flex") => (custom(name), "it is one of TensorFlow's own ops"),
        true => (custom(name), "it is a custom op"),
    };
    let op = op.ok_or_else(|| unsupported(why))?;
    site.check()?;
    op(site)
}

type Writer = fn(&mut Site) -> Result<()>;

fn custom(name: &str) -> Option<Writer> {
    Some(match name {
        "LceQuantize" => larq::quantize,
        "LceDequantize" | "LceBsign" | "LqceBsign" => larq::dequantize,
        "LceBconv2d" | "LqceBconv2d" | "LqceBconv2d32" | "LqceBconv2d64" => larq::conv,
        "LceBMaxPool2d" => larq::max_pool,
        // TFLite has had a sign only since TensorFlow 2.11.
        "FlexSign" | "Sign" => |site| activation::in_floats(site, Math::Unary(Unary::Sign)),
        "FlexErf" => |site| activation::in_floats(site, Math::Unary(Unary::Erf)),
        _ => return None,
    })
}

fn builtin(name: &str) -> Option<Writer> {
    macro_rules! unary {
        ($function:ident) => {
            |site| activation::in_floats(site, Math::Unary(Unary::$function))
        };
    }
    macro_rules! activation {
        ($function:expr) => {
            |site| activation::in_floats(site, Math::Activation($function))
        };
    }
    macro_rules! binary {
        ($function:ident) => {
            |site| arithmetic::plain(site, Binary::$function)
        };
    }
    Some(match name {
        "CONV_2D" => product::conv,
        "CONV_3D" => product::conv_3d,
        "DEPTHWISE_CONV_2D" => product::depthwise,
        "TRANSPOSE_CONV" => product::transposed,
        "FULLY_CONNECTED" => product::dense,
        "BATCH_MATMUL" => product::matmul,

        "MAX_POOL_2D" => |site| pool::pool(site, Pooling::Max),
        "AVERAGE_POOL_2D" => |site| pool::pool(site, Pooling::Average),
        "L2_POOL_2D" => pool::l2_pool,
        "RESIZE_BILINEAR" => resize::bilinear,
        "RESIZE_NEAREST_NEIGHBOR" => resize::nearest,

        "MEAN" => |site| reduction::reduce(site, Reduction::Mean),
        "SUM" => |site| reduction::reduce(site, Reduction::Sum),
        "REDUCE_MAX" => |site| reduction::reduce(site, Reduction::Max),
        "REDUCE_MIN" => |site| reduction::reduce(site, Reduction::Min),
        "REDUCE_PROD" => |site| reduction::reduce(site, Reduction::Product),
        "ARG_MAX" => |site| reduction::position(site, false),
        "ARG_MIN" => |site| reduction::position(site, true),
        "SOFTMAX" => norm::softmax,
        "LOG_SOFTMAX" => |site| norm::along_last(site, Math::LogSoftmax(-1)),
        "L2_NORMALIZATION" => norm::l2,
        "LOCAL_RESPONSE_NORMALIZATION" => norm::local_response,

        "RELU" => |site| activation::clamp(site, Clamp::RELU),
        "RELU6" => |site| activation::clamp(site, Clamp(0.0, 6.0)),
        "RELU_N1_TO_1" => |site| activation::clamp(site, Clamp(-1.0, 1.0)),
        "RELU_0_TO_1" => |site| activation::clamp(site, Clamp(0.0, 1.0)),
        "LEAKY_RELU" => activation::leaky_relu,
        "PRELU" => activation::prelu,
        "HARD_SWISH" => activation::hard_swish,
        "GELU" => activation::gelu,
        "ELU" => activation!(Activation::Elu(1.0)),
        "LOGISTIC" => activation!(Activation::Sigmoid),
        "TANH" => activation!(Activation::Tanh),
        "EXP" => activation!(Activation::Exponential),
        "ABS" => unary!(Abs),
        "CEIL" => unary!(Ceil),
        "COS" => unary!(Cos),
        "FLOOR" => unary!(Floor),
        "LOG" => unary!(Log),
        "LOGICAL_NOT" => unary!(Not),
        "NEG" => unary!(Negate),
        "ROUND" => unary!(Round),
        "RSQRT" => unary!(Rsqrt),
        "SIGN" => unary!(Sign),
        "SIN" => unary!(Sin),
        "SQRT" => unary!(Sqrt),
        "SQUARE" => unary!(Square),

        "ADD" => |site| arithmetic::sum(site, Binary::Add),
        "SUB" => |site| arithmetic::sum(site, Binary::Subtract),
        "MUL" => arithmetic::multiply,
        "DIV" => arithmetic::divide,
        "POW" => arithmetic::power,
        "ADD_N" => arithmetic::sum_of_all,
        "SELECT" | "SELECT_V2" => arithmetic::select,
        "MAXIMUM" => binary!(Maximum),
        "MINIMUM" => binary!(Minimum),
        "SQUARED_DIFFERENCE" => binary!(SquaredDifference),
        "FLOOR_DIV" => binary!(FloorDivide),
        "FLOOR_MOD" => binary!(Remainder),
        "EQUAL" => binary!(Equal),
        "NOT_EQUAL" => binary!(NotEqual),
        "LESS" => binary!(Less),
        "LESS_EQUAL" => binary!(LessEqual),
        "GREATER" => binary!(Greater),
        "GREATER_EQUAL" => binary!(GreaterEqual),
        "LOGICAL_AND" => binary!(And),
        "LOGICAL_OR" => binary!(Or),

        "QUANTIZE" => conversion::quantize,
        "DEQUANTIZE" => conversion::dequantize,
        "FAKE_QUANT" => conversion::fake_quant,
        "CAST" => conversion::cast,
        "DENSIFY" => conversion::densify,

        "SHAPE" => shape::shape,
        "RESHAPE" => shape::reshape,
        "SQUEEZE" => shape::squeeze,
        "EXPAND_DIMS" => shape::expand_dims,
        "TRANSPOSE" => shape::transpose,
        "REVERSE_V2" => shape::reverse,
        "TILE" => shape::tile,
        "BROADCAST_TO" => |site| shape::broadcast(site, 0, 1),
        "FILL" => |site| shape::broadcast(site, 1, 0),
        "DEPTH_TO_SPACE" => |site| shape::blocks(site, Movement::DepthToSpace),
        "SPACE_TO_DEPTH" => |site| shape::blocks(site, Movement::SpaceToDepth),
        "PAD" | "PADV2" => padding::pad,
        "MIRROR_PAD" => padding::mirror,
        "SPACE_TO_BATCH_ND" => dilation::space_to_batch,
        "BATCH_TO_SPACE_ND" => dilation::batch_to_space,
        "CONCATENATION" => joining::concatenate,
        "PACK" => joining::pack,
        "UNPACK" => joining::unpack,
        "SPLIT" => joining::split,
        "SPLIT_V" => joining::split_by_sizes,
        "SLICE" => slicing::slice,
        "STRIDED_SLICE" => slicing::strided_slice,
        "GATHER" => slicing::gather,
        "EMBEDDING_LOOKUP" => slicing::embedding,
        _ => return None,
    })
}
