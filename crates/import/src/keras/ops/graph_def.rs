//! Before TensorFlow 2.4, an op was saved as a node of a graph, not as a call of a function.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::keras::options::Options;

/// Each op's function, and the names of its inputs behind the first.
const FUNCTIONS: [(&str, &str, &[&str]); 38] = [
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
    ("FloorDiv", "floordiv", &["y"]),
    ("Equal", "equal", &["y"]),
    ("NotEqual", "not_equal", &["y"]),
    ("Cast", "cast", &[]),
    ("Shape", "shape", &[]),
    ("Pack", "stack", &[]),
    ("StridedSlice", "getitem", &["begin", "end", "strides"]),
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
    match op {
        "Pack" => options.set("axis", integer(&node, "axis").into()),
        "Cast" => {
            let name = node["attr"]["DstT"]["type"].as_str().unwrap_or_default();
            let name = match name.trim_start_matches("DT_") {
                "HALF" | "FLOAT" | "DOUBLE" => "float32",
                other => other,
            };
            options.set("dtype", name.into());
        }
        "StridedSlice" => {
            let spec = slice_spec(options, &node);
            options.set("slice_spec", spec);
        }
        _ => {}
    }
    function.to_string()
}

/// Protobuf's JSON has 64-bit numbers in quotes.
fn integer(node: &Value, attribute: &str) -> i64 {
    let value = &node["attr"][attribute]["i"];
    value.as_i64().or_else(|| value.as_str()?.parse().ok()).unwrap_or(0)
}

/// The subscript that a `StridedSlice` stands for. Each of its masks has a bit for each entry.
fn slice_spec(options: &mut Options, node: &Value) -> Value {
    let [begin, end, strides] =
        ["begin", "end", "strides"].map(|key| options.require::<Vec<i32>>(key));
    let entry = |(at, ((start, stop), step))| {
        let is = |mask| at < 64 && integer(node, mask) >> at & 1 == 1;
        let bound = |mask, bound: i32| (!is(mask)).then_some(bound);
        match () {
            () if is("ellipsis_mask") => json!("..."),
            () if is("new_axis_mask") => Value::Null,
            () if is("shrink_axis_mask") => json!(start),
            () => {
                json!({"start": bound("begin_mask", start), "stop": bound("end_mask", stop), "step": step})
            }
        }
    };
    (0usize..).zip(begin.into_iter().zip(end).zip::<Vec<i32>>(strides)).map(entry).collect()
}
