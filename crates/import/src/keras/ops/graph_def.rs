//! Before TensorFlow 2.4, an op was saved as a node of a graph, not as a call of a function.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::keras::options::Options;

/// Each op's function, and the names of its inputs behind the first.
const FUNCTIONS: [(&str, &str, &[&str]); 31] = [
    ("Add", "add", &["y"]),
    ("AddV2", "add", &["y"]),
    ("AddN", "add_n", &[]),
    ("Sub", "subtract", &["y"]),
    ("Mul", "multiply", &["y"]),
    ("RealDiv", "truediv", &["y"]),
    ("Maximum", "maximum", &["y"]),
    ("Minimum", "minimum", &["y"]),
    ("Pow", "pow", &["y"]),
    ("Neg", "negative", &[]),
    ("Abs", "abs", &[]),
    ("Square", "square", &[]),
    ("Sqrt", "sqrt", &[]),
    ("Rsqrt", "rsqrt", &[]),
    ("Exp", "exp", &[]),
    ("Log", "log", &[]),
    ("Identity", "identity", &[]),
    ("Relu", "relu", &[]),
    ("Relu6", "relu6", &[]),
    ("Sigmoid", "sigmoid", &[]),
    ("Tanh", "tanh", &[]),
    ("Softmax", "softmax", &[]),
    ("Mean", "reduce_mean", &["axis"]),
    ("Sum", "reduce_sum", &["axis"]),
    ("Max", "reduce_max", &["axis"]),
    ("ConcatV2", "concat", &["axis"]),
    ("Reshape", "reshape", &["shape"]),
    ("Transpose", "transpose", &["perm"]),
    ("ExpandDims", "expand_dims", &["axis"]),
    ("Pad", "pad", &["paddings"]),
    ("PadV2", "pad", &["paddings", "constant_values"]),
];

/// Rewrites the node as a call, and returns the function's name. `inputs` has the node's tensors,
/// and is left with the first argument.
pub(super) fn as_function(options: &mut Options, inputs: &mut Vec<Value>) -> String {
    let node: Value = options.require("node_def");
    let constants: BTreeMap<usize, Value> = options.get("constants").unwrap_or_default();
    let op = node["op"].as_str().unwrap_or_default();
    let Some((_, function, names)) = FUNCTIONS.iter().find(|(known, ..)| *known == op) else {
        return format!("raw_ops.{op}");
    };
    for (position, constant) in constants {
        inputs.insert(position.min(inputs.len()), constant);
    }
    for (name, value) in
        names.iter().zip(inputs.split_off(inputs.len().saturating_sub(names.len())))
    {
        options.set(name, value);
    }
    if let Some(keep) = node["attr"]["keep_dims"].get("b") {
        options.set("keepdims", keep.clone());
    }
    function.to_string()
}
