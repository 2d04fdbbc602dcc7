//! JSON as Python and Keras write it.

use bitgrad_autograd::Result;
use serde_json::{Value, json};

use crate::limits::damaged;

/// `serde_json` refuses more than 128 levels, which bounds every recursion over a configuration.
pub(super) fn parse(text: &str) -> Result<Value> {
    let value = serde_json::from_str(&standard(text))
        .map_err(|error| damaged(format!("the model's configuration is damaged: {error}")))?;
    Ok(unwrapped(value))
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
