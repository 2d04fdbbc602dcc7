//! TensorFlow ops that were applied to Keras tensors, such as `a + b`. A file names the function,
//! and only those listed here are known.

mod arguments;
mod arithmetic;
mod graph_def;
mod logic;
mod shape;
mod sizes;
mod slicing;

use std::collections::HashSet;
use std::rc::Rc;

use serde_json::Value;

use super::operands::Node;
use super::options::Options;
use super::tree::{Part, Source};
use arguments::Arguments;

pub(crate) const CLASSES: [&str; 3] = ["TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer"];

/// The part, and what to call it with. `first` is what its first argument holds. `sizes` has the
/// names of the model's layers so far that give sizes, and gains this one if it does.
pub(crate) fn op(
    options: &mut Options,
    mut first: Vec<Value>,
    sizes: &mut HashSet<String>,
) -> (Rc<Part>, Vec<Source<Node>>) {
    let function: String = match options.class.as_str() {
        "TensorFlowOpLayer" => graph_def::as_function(options, &mut first),
        _ => options.require("function"),
    };
    options.take("name");
    let mut arguments = Arguments::new(options, &first);
    let prefixes = ["compat.v1.", "__operators__.", "math.", "nn.", "linalg."];
    let name =
        prefixes.iter().fold(&*function, |name, prefix| name.strip_prefix(prefix).unwrap_or(name));
    let part = sizes::part(&mut arguments, name, sizes)
        .or_else(|| logic::part(&mut arguments, name))
        .or_else(|| arithmetic::op(&mut arguments, name).map(|math| arguments.options.leaf(math)));
    let Arguments { options, tensors } = arguments;
    let part = part.or_else(|| shape::op(options, name).map(|movement| options.leaf(movement)));
    let part = part.or_else(|| slicing::part(options, name)).unwrap_or_else(|| {
        options.refuse_whole(format_args!("the op `{}` is unknown", function.escape_debug()));
        options.chain([])
    });
    (part, tensors)
}
