//! From a model's JSON to a tree of parts, and Sequential models.

use std::mem;
use std::rc::Rc;

use bitgrad_autograd::{DType, Error, ErrorKind, Result};
use serde::Deserialize;
use serde_json::Value;

use super::custom::CustomObjects;
use super::entries::{Entries, input};
use super::file::Objects;
use super::options::{Options, Parser};
use super::tree::{Interface, Model, Part, Place, Wiring};
use super::{functional, layers};
use crate::graph::Input;

const WAY_ROUND: &str = "Convert the model to ONNX, with tf2onnx, or supply what is missing in Rust, \
                         with `Import::custom_layer`, `lambda` or `custom_quantizer`";

pub(super) fn parse(
    config: Value,
    objects: Option<&dyn Objects>,
    custom: &CustomObjects,
) -> Result<Model> {
    let (leaves, seen, refusals) = Default::default();
    let read_layer = |options: &mut Options| {
        layers::supplied(options).or_else(|| model(options)).or_else(|| layers::layer(options))
    };
    let mut parser =
        Parser { objects, custom, read_layer, leaves, seen, interface: None, refusals };
    // A Sequential model that was given no input shape has learned it from its first call.
    let learned = [&config["build_input_shape"], &config["build_config"]["input_shape"]];
    let learned = learned.into_iter().find_map(|shape| Vec::deserialize(shape).ok());
    let mut options = Options::new(&mut parser, Place::default(), config);
    let root = model(&mut options).unwrap_or_else(|| {
        options.refuse_whole(
            "it is neither Sequential nor functional, so the file has no record of what it \
             computes",
        );
        options.chain([])
    });
    options.finish();
    let Parser { leaves, interface, refusals, .. } = parser;
    match interface {
        Some(mut interface) if refusals.is_empty() => {
            if let [Input { shape: shape @ None, .. }] = &mut interface.inputs[..] {
                *shape = learned;
            }
            Ok(Model { root, leaves, interface })
        }
        _ => {
            let message =
                format!("cannot import this model:\n  {}\n{WAY_ROUND}", refusals.join("\n  "));
            Err(Error::new(ErrorKind::Unsupported, message))
        }
    }
}

/// `None` if it is not a model.
fn model(options: &mut Options) -> Option<Rc<Part>> {
    // Larq Zoo's DenseNets are functional models of a class of their own.
    if options.has("layers") && options.has("input_layers") {
        return Some(functional::functional(options));
    }
    (options.class == "Sequential").then(|| sequential(options))
}

fn sequential(options: &mut Options) -> Rc<Part> {
    let mut entries = Entries::of(options);
    let shape = options.get("build_input_shape");
    let mut inputs = vec![Input { name: "input".into(), dtype: DType::F32, shape }];
    let (mut children, mut output) = (Vec::new(), "output".to_string());
    let mut is_first = true;
    while let Some(entry) = entries.next(options) {
        let is_first = mem::take(&mut is_first);
        if is_first && entry.class == "InputLayer" {
            inputs = vec![entry.read(options, input)];
            continue;
        }
        // Before Keras 2.4, the first layer holds the shape, or is a model that knows it.
        let shape =
            serde_json::from_value(entry.object["config"]["batch_input_shape"].clone()).ok();
        output = entry.place.name.clone();
        options.parser.interface = None;
        children.push(entry.layer(options));
        match (options.parser.interface.take(), shape) {
            (Some(inner), _) if is_first && inputs[0].shape.is_none() => inputs = inner.inputs,
            (_, shape @ Some(_)) if is_first => {
                inputs = vec![Input { name: format!("{output}_input"), dtype: DType::F32, shape }];
            }
            _ => {}
        }
    }
    let shapes: Vec<_> = inputs.iter().map(|input| input.shape.clone()).collect();
    options.parser.interface = Some(Interface { inputs, outputs: vec![output] });
    options.part(Wiring::Model(shapes), [options.chain(children)])
}
