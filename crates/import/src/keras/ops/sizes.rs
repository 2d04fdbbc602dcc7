//! `tf.shape`, arithmetic on its result, and the reshapes that take it. Sizes are `i32` tensors that
//! are known whenever the network is traced.

use std::collections::HashSet;
use std::rc::Rc;

use bitgrad_autograd::DType;
use serde_json::Value;

use super::arguments::Arguments;
use super::slicing;
use crate::graph::{Binary, Math, Movement, Op, Reduction};
use crate::keras::operands::{Node, reference};
use crate::keras::tree::{Part, Source};

/// `None` unless the op makes or takes sizes.
pub(super) fn part(
    arguments: &mut Arguments,
    name: &str,
    sizes: &mut HashSet<String>,
) -> Option<Rc<Part>> {
    let is_size = |source: &Source<Node>| match source {
        Source::Result((layer, _), _) => sizes.contains(layer),
        Source::Constant(_) => false,
    };
    let holds_size = |value: &Value| {
        let mut items = value.as_array().into_iter().flatten().chain([value]);
        items.any(|item| reference(item).is_some_and(|((layer, _), _)| sizes.contains(&layer)))
    };
    let (takes_sizes, is_told_sizes) =
        (arguments.tensors.iter().any(is_size), arguments.options.keys.values().any(holds_size));
    let part = match name {
        "shape" => {
            arguments.options.take("out_type");
            arguments.options.leaf(Math::Shape)
        }
        _ if !takes_sizes && !is_told_sizes => return None,
        "reshape" if !takes_sizes => {
            let shape = arguments.options.take("shape").unwrap_or_default();
            match shape.as_array().filter(|_| reference(&shape).is_none()) {
                Some(items) => items.iter().for_each(|item| arguments.push("shape", item)),
                None => arguments.push("shape", &shape),
            }
            return Some(on_sizes(arguments, 1, &is_size, Movement::ReshapeAs));
        }
        "cast" if takes_sizes => {
            match arguments.options.require::<String>("dtype").to_lowercase() {
                dtype if dtype.starts_with("int") => arguments.options.chain([]),
                _ => return Some(arguments.options.leaf(Math::Cast(DType::F32))),
            }
        }
        _ => arithmetic(arguments, name, &is_size).unwrap_or_else(|| {
            let name = name.escape_debug();
            arguments
                .options
                .refuse_whole(format_args!("`{name}` cannot take sizes from `tf.shape`"));
            arguments.options.chain([])
        }),
    };
    sizes.insert(arguments.options.place.name.clone());
    Some(part)
}

fn arithmetic(
    arguments: &mut Arguments,
    name: &str,
    is_size: &dyn Fn(&Source<Node>) -> bool,
) -> Option<Rc<Part>> {
    let function = match name {
        "add" => Binary::Add,
        "subtract" => Binary::Subtract,
        "multiply" => Binary::Multiply,
        "floordiv" | "floor_div" => Binary::FloorDivide,
        "floormod" | "mod" => Binary::Remainder,
        "maximum" => Binary::Maximum,
        "minimum" => Binary::Minimum,
        "getitem" if is_size(arguments.tensors.first()?) => {
            // Sizes stay vectors, or arithmetic could broadcast them to any size.
            let spec = arguments.options.keys.get("slice_spec")?;
            if spec.as_array().is_some_and(|entries| entries.contains(&Value::Null)) {
                return None;
            }
            return slicing::part(arguments.options, name);
        }
        "identity" | "convert_to_tensor" => return Some(arguments.options.chain([])),
        "stack" | "concat" => {
            arguments.options.only("axis", 0);
            return Some(on_sizes(arguments, 0, is_size, Math::JoinSizes));
        }
        "reduce_prod" => {
            let (axes, keepdims) =
                (arguments.options.list("axis"), arguments.options.flag("keepdims", false));
            let product = Math::Reduce { reduction: Reduction::Product, axes, keepdims };
            return Some(on_sizes(arguments, 0, is_size, product));
        }
        _ => return None,
    };
    arguments.tensor("y");
    Some(on_sizes(arguments, 0, is_size, Math::Binary(function)))
}

/// An op whose operands from `start` on are sizes, or numbers that become such.
fn on_sizes(
    arguments: &mut Arguments,
    start: usize,
    is_size: &dyn Fn(&Source<Node>) -> bool,
    op: impl Into<Op>,
) -> Rc<Part> {
    for source in arguments.tensors.iter_mut().skip(start) {
        match source {
            Source::Constant(numbers) if numbers.rank() > 1 => {
                arguments.options.refuse("its sizes are no vector");
            }
            Source::Constant(numbers) => *numbers = numbers.cast(DType::I32),
            Source::Result(..) if is_size(source) => {}
            Source::Result(..) => arguments.options.refuse("its sizes follow from the data"),
        }
    }
    arguments.options.leaf(op)
}
