//! JSON as Python and Keras write it.

use bitgrad_autograd::Result;
use serde_json::{Value, json};

use super::version::check_version;
use crate::limits::damaged;

const BYTE_ORDER_MARK: &str = "\u{feff}";

/// `serde_json` refuses more than 128 levels, which bounds every recursion over a configuration.
pub(super) fn parse(text: &str) -> Result<Value> {
    let value = serde_json::from_str(&standard(text))
        .map_err(|error| damaged(format!("the model's configuration is damaged: {error}")))?;
    Ok(unwrapped(value))
}

/// Whether a file starts as [`document`] expects.
pub(super) fn is_document(start: &[u8]) -> bool {
    let text = start.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(start);
    matches!(text.trim_ascii_start(), [b'{', ..] | [b'"', b'{', ..])
}

/// A file with the result of `to_json`, which `json.dump` may have put in quotes once more.
pub(super) fn document(bytes: &[u8]) -> Result<Value> {
    let text = str::from_utf8(bytes).map_err(damaged)?.trim_start_matches(BYTE_ORDER_MARK);
    let model = match parse(text)? {
        Value::String(quoted) => parse(&quoted)?,
        model => model,
    };
    if !model["class_name"].is_string() {
        return Err(damaged("this JSON is not a model from Keras's `to_json`"));
    }
    // Keras 3 writes no version, but has its own names for these.
    let config = &model["config"];
    let is_newer = config["dtype"]["class_name"] == "DTypePolicy"
        || config["layers"][0]["config"]["batch_shape"].is_array();
    check_version(model["keras_version"].as_str().or(is_newer.then_some("3.x")))?;
    Ok(model)
}

/// Replaces Python's words for the numbers that JSON lacks. 1e39 is an infinite `f32`.
fn standard(text: &str) -> String {
    let (mut result, mut start, mut quoted, mut escaped) = (String::new(), 0, false, false);
    for (at, character) in text.char_indices().chain([(text.len(), '"')]) {
        if character == '"' && !escaped {
            let part = &text[start..at];
            if quoted {
                result += part;
            } else {
                result += &part.replace("Infinity", "1e39").replace("NaN", "\"NaN\"");
            }
            (start, quoted) = (at, !quoted);
        }
        escaped = quoted && !escaped && character == '\\';
    }
    result
}

/// Tuples, shapes and arrays as plain lists, and slices and ellipses in one spelling.
fn unwrapped(value: Value) -> Value {
    let mut object = match value {
        Value::Array(items) => return items.into_iter().map(unwrapped).collect(),
        Value::Object(object) => object,
        plain => return plain,
    };
    let inner = match object.get("class_name").and_then(Value::as_str) {
        Some("__tuple__" | "TensorShape" | "__slice__") => {
            object.remove("items").or_else(|| object.remove("config"))
        }
        Some("__numpy__" | "__tensor__") => {
            object.get_mut("config").and_then(|config| config.get_mut("value")).map(Value::take)
        }
        Some("__ellipsis__") => return json!("..."),
        _ => None,
    };
    let members = || object.into_iter().map(|(key, value)| (key, unwrapped(value))).collect();
    inner.map_or_else(members, unwrapped)
}
