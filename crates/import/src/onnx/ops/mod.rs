//! The table of ops.

mod einsum;
mod elementwise;
mod indexing;
mod norms;
mod products;
mod quantizers;
mod recurrent;
mod reductions;
mod resize;
mod scan;
mod scatter;
mod shapes;
mod sizes;

use bitgrad_autograd::{Error, Result};
use bitgrad_onnx::{AttributeProto, NodeProto};

use super::node::{Node, Operand};
use crate::layout::View;
use crate::limits::unsupported;
use Function::{Many, One};
pub(super) use scan::Scan;

/// Brevitas's, FINN's and QONNX's names for one set of ops.
const QONNX_DOMAINS: [&str; 3] =
    ["onnx.brevitas", "finn.custom_op.general", "qonnx.custom_op.general"];

pub(super) enum Op {
    Plain(Function),
    /// These read the file, so the walk does them itself.
    Constant,
    ConstantOfShape,
    If,
    Scan,
}

#[derive(Clone, Copy)]
pub(super) enum Function {
    One(fn(&Node) -> Result<View>),
    Many(fn(&Node) -> Result<Vec<Operand>>),
}

/// The op of a node. It is an error if that is not supported, or one of its attributes is not.
pub(super) fn find(node: &NodeProto) -> Result<Op> {
    let found = match (&*node.domain, &*node.op_type) {
        ("" | "ai.onnx", "Constant") => {
            Some((Op::Constant, "value value_float value_floats value_int value_ints"))
        }
        ("" | "ai.onnx", "ConstantOfShape") => Some((Op::ConstantOfShape, "value")),
        ("" | "ai.onnx", "If") => Some((Op::If, "then_branch else_branch")),
        ("" | "ai.onnx", "Scan") => Some((
            Op::Scan,
            "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes \
             scan_output_directions",
        )),
        ("" | "ai.onnx", name) => standard(name).map(|(op, known)| (Op::Plain(op), known)),
        (_, name) if is_qonnx(node) => qonnx(name).map(|(op, known)| (Op::Plain(op), known)),
        _ => None,
    };
    let (op, known) = found.ok_or_else(|| unknown(node))?;
    let refused: Vec<_> = node.attribute.iter().filter_map(|given| refusal(given, known)).collect();
    if refused.is_empty() { Ok(op) } else { Err(unsupported(refused.join("; "))) }
}

pub(super) fn is_qonnx(node: &NodeProto) -> bool {
    QONNX_DOMAINS.contains(&&*node.domain)
}

pub(super) fn apply(function: Function, node: &Node) -> Result<Vec<Operand>> {
    match (sizes::computed(node)?, function) {
        (Some(sizes), _) => Ok(vec![sizes]),
        (None, One(function)) => Ok(vec![function(node)?.into()]),
        (None, Many(function)) => function(node),
    }
}

/// An op's function, and the attributes that it reads. `name=a|b` may have only those values.
fn standard(name: &str) -> Option<(Function, &'static str)> {
    use {elementwise as each, indexing as index, reductions as reduce};
    Some(match name {
        "Add" | "Sub" | "Mul" | "Div" => (One(each::arithmetic), ""),
        "Sum" | "Mean" | "Max" | "Min" => (One(each::variadic), ""),
        "Pow" => (One(each::pow), ""),
        "Mod" => (One(each::modulo), "fmod"),
        "Abs" | "Neg" | "Sign" => (One(each::of_numbers), ""),
        "Ceil" | "Cos" | "Erf" | "Exp" | "Floor" | "Log" | "Reciprocal" | "Round" | "Sin"
        | "Sqrt" | "Tan" | "HardSwish" | "Mish" | "Relu" | "Sigmoid" | "Softplus" | "Softsign"
        | "Tanh" => (One(each::of_floats), ""),
        "Celu" | "Elu" | "LeakyRelu" | "Swish" | "ThresholdedRelu" => {
            (One(each::of_floats), "alpha")
        }
        "HardSigmoid" => (One(each::of_floats), "alpha beta"),
        "Selu" => (One(each::of_floats), "alpha gamma"),
        "Gelu" => (One(each::of_floats), "approximate=none|tanh"),
        "PRelu" => (One(each::prelu), ""),
        "Clip" => (One(each::clip), "min max"),
        "Equal" | "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual" => (One(each::compare), ""),
        "And" | "Or" | "Xor" | "Not" => (One(each::logic), ""),
        "IsNaN" => (One(each::is_nan), ""),
        "IsInf" => (One(each::is_infinite), "detect_negative detect_positive"),
        "Where" => (One(each::select), ""),
        "Cast" => (One(each::cast), "to saturate round_mode"),
        "CastLike" => (One(each::cast), "saturate round_mode"),
        "Identity" => (One(|node| node.input(0)), ""),
        "Dropout" => (Many(each::dropout), "ratio seed is_test=1"),

        "Conv" => (
            One(products::conv),
            "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations group kernel_shape pads strides",
        ),
        "ConvTranspose" => (
            One(products::conv_transpose),
            "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations group kernel_shape \
             output_padding output_shape pads strides",
        ),
        "MaxPool" | "AveragePool" => (
            One(products::pool),
            "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER ceil_mode count_include_pad dilations \
             kernel_shape pads storage_order strides",
        ),
        "Gemm" => (One(products::gemm), "alpha beta transA transB"),
        "MatMul" => (One(products::matmul), ""),
        "Einsum" => (One(einsum::einsum), "equation"),

        "RNN" => (
            Many(recurrent::recurrent),
            "activations=Sigmoid|Tanh|Relu direction=forward|reverse|bidirectional hidden_size layout",
        ),
        "GRU" => (
            Many(recurrent::recurrent),
            "activations=Sigmoid|Tanh|Relu direction=forward|reverse|bidirectional hidden_size \
             layout linear_before_reset",
        ),
        "LSTM" => (
            Many(recurrent::recurrent),
            "activations=Sigmoid|Tanh|Relu direction=forward|reverse|bidirectional hidden_size \
             input_forget=0 layout",
        ),

        "BatchNormalization" => {
            (One(norms::batch), "epsilon momentum spatial=1 training_mode=0 is_test=1")
        }
        "LayerNormalization" => (Many(norms::layer), "axis epsilon stash_type"),
        "RMSNormalization" => (One(norms::root_mean_square), "axis epsilon stash_type"),
        "InstanceNormalization" => (One(norms::instance), "epsilon"),
        "GroupNormalization" => (One(norms::group), "epsilon num_groups stash_type"),
        "LpNormalization" => (One(norms::lp), "axis p=1|2"),
        "LRN" => (One(norms::local_response), "alpha beta bias size"),
        "Softmax" | "LogSoftmax" => (One(norms::softmax), "axis"),

        "ReduceL1" | "ReduceL2" | "ReduceLogSum" | "ReduceLogSumExp" | "ReduceMax"
        | "ReduceMean" | "ReduceMin" | "ReduceProd" | "ReduceSum" | "ReduceSumSquare" => {
            (One(reduce::reduce), "axes keepdims noop_with_empty_axes")
        }
        "GlobalAveragePool" | "GlobalMaxPool" => (One(reduce::global_pool), ""),
        "ArgMax" | "ArgMin" => (One(reduce::arg_max), "axis keepdims select_last_index"),
        "TopK" => (Many(reduce::top_k), "axis k largest sorted"),
        "CumSum" => (One(reduce::cumulative_sum), "exclusive reverse"),

        "Shape" => (Many(sizes::shape), "start end"),
        "Size" => (Many(sizes::size), ""),
        "Reshape" => (One(shapes::reshape), "allowzero"),
        "Flatten" => (One(shapes::flatten), "axis"),
        "Squeeze" => (One(shapes::squeeze), "axes"),
        "Unsqueeze" => (One(shapes::unsqueeze), "axes"),
        "Transpose" => (One(shapes::transpose), "perm"),
        "Expand" => (One(shapes::expand), ""),
        "Tile" => (One(shapes::tile), ""),
        "Concat" => (One(shapes::concat), "axis"),
        "DepthToSpace" | "SpaceToDepth" => (One(shapes::blocks), "blocksize mode=DCR|CRD"),
        "Range" => (One(shapes::range), "stash_type"),

        "Slice" => (One(index::slice), "axes ends starts"),
        "Split" => (Many(index::split), "axis num_outputs split"),
        "Pad" => (One(index::pad), "mode=constant|reflect|edge|wrap pads value"),
        "Gather" => (One(index::gather), "axis"),
        "GatherElements" => (One(index::gather_elements), "axis"),
        "GatherND" => (One(index::gather_nd), "batch_dims"),
        "ScatterElements" => (One(scatter::elements), "axis reduction=none"),
        "OneHot" => (One(index::one_hot), "axis"),
        "ScatterND" => (One(scatter::nd), "reduction=none"),
        "Trilu" => (One(index::triangle), "upper"),

        "Upsample" => (One(resize::resize), "mode=nearest|linear scales"),
        "Resize" => (
            One(resize::resize),
            "antialias axes cubic_coeff_a exclude_outside extrapolation_value \
             mode=nearest|linear|cubic keep_aspect_ratio_policy=stretch|not_larger|not_smaller \
             nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil \
             coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|\
             align_corners|asymmetric|tf_half_pixel_for_nn",
        ),

        "QuantizeLinear" => (
            One(quantizers::quantize_linear),
            "axis block_size output_dtype saturate precision=0|1",
        ),
        "DequantizeLinear" => (One(quantizers::dequantize_linear), "axis block_size output_dtype"),
        _ => return None,
    })
}

fn qonnx(name: &str) -> Option<(Function, &'static str)> {
    Some(match name {
        "BipolarQuant" => (One(quantizers::bipolar), ""),
        "Quant" | "IntQuant" => (One(quantizers::integer), "narrow rounding_mode signed"),
        "Trunc" => (One(quantizers::truncate), "narrow rounding_mode signed"),
        "MultiThreshold" => {
            (One(quantizers::thresholds), "data_layout out_bias out_dtype out_scale")
        }
        _ => return None,
    })
}

fn unknown(node: &NodeProto) -> Error {
    let domain = match &*node.domain {
        "" => String::new(),
        domain => format!(" of the domain {domain:?}"),
    };
    let way_round = match &*node.op_type {
        "ConvInteger" | "MatMulInteger" | "DynamicQuantizeLinear" => {
            "; quantize the model statically, in the QDQ format"
        }
        name if name.starts_with("QLinear") || name == "QGemm" => {
            "; quantize the model in the QDQ format"
        }
        "Attention" | "RotaryEmbedding" if domain.is_empty() => {
            "; export the model with `opset_version=21`"
        }
        "Loop" => "; export a trace, which unrolls the loop",
        _ if node.domain == "com.microsoft" => {
            "; use the model from before ONNX Runtime optimized it"
        }
        _ if node.domain.starts_with("finn.") || node.domain.starts_with("qonnx.") => {
            "; use the model as Brevitas exported it, from before it was lowered"
        }
        _ => "",
    };
    unsupported(format!("this op{domain} is not supported{way_round}"))
}

/// Why an attribute is not among those that are `known`, if it is not.
fn refusal(given: &AttributeProto, known: &str) -> Option<String> {
    let mut known = known.split_whitespace().map(|one| one.split_once('=').unwrap_or((one, "")));
    let name = given.name.escape_debug();
    let Some((_, allowed)) = known.find(|(name, _)| *name == given.name) else {
        return Some(format!("the attribute `{name}` is not supported"));
    };
    let values: Vec<String> = match (&given.s, &given.ints[..]) {
        _ if allowed.is_empty() => return None,
        (Some(text), _) => vec![String::from_utf8_lossy(text).into()],
        (None, []) if !given.strings.is_empty() => {
            given.strings.iter().map(|text| String::from_utf8_lossy(text).into()).collect()
        }
        (None, []) => vec![given.i.unwrap_or(0).to_string()],
        (None, list) => list.iter().map(i64::to_string).collect(),
    };
    let refused = values.iter().find(|value| !allowed.split('|').any(|own| own == *value))?;
    let (refused, allowed) = (refused.escape_debug(), allowed.replace('|', ", "));
    Some(format!("`{name}` = {refused} is not supported, only {allowed}"))
}
