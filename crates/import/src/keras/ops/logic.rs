//! Comparisons and casts, with which models make their own masks. Like the model's inputs, truth
//! values and integers are held as floats.

use std::rc::Rc;

use bitgrad_autograd::DType;
use serde_json::json;

use super::arguments::Arguments;
use crate::graph::{Binary, Math};
use crate::keras::tree::Part;

pub(super) fn part(arguments: &mut Arguments, name: &str) -> Option<Rc<Part>> {
    let math = match name {
        "equal" => compare(arguments, "y", Binary::Equal),
        "not_equal" => compare(arguments, "y", Binary::NotEqual),
        "eq" => compare(arguments, "other", Binary::Equal),
        "ne" => compare(arguments, "other", Binary::NotEqual),
        "less" => compare(arguments, "y", Binary::Less),
        "less_equal" => compare(arguments, "y", Binary::LessEqual),
        "greater" => compare(arguments, "y", Binary::Greater),
        "greater_equal" => compare(arguments, "y", Binary::GreaterEqual),
        "logical_and" => compare(arguments, "y", Binary::Minimum),
        "logical_or" => compare(arguments, "y", Binary::Maximum),
        "logical_not" => {
            arguments.push("y", &json!(0));
            Math::Binary(Binary::Equal)
        }
        "cast" => {
            let name = arguments.options.keys.get("dtype")?.as_str()?.to_lowercase();
            let dtype = match name.as_str() {
                "bool" => DType::Bool,
                "int32" | "int64" => DType::I32,
                _ => return None,
            };
            Math::Cast(dtype)
        }
        _ => return None,
    };
    let parts = [math, Math::Cast(DType::F32)].map(|math| arguments.options.leaf(math));
    Some(arguments.options.chain(parts))
}

fn compare(arguments: &mut Arguments, second: &str, comparison: Binary) -> Math {
    arguments.tensor(second);
    Math::Binary(comparison)
}
