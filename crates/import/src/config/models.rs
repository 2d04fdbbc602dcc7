//! The list of layers that both kinds of model have, and Sequential models.

use std::collections::HashMap;
use std::iter::Enumerate;
use std::rc::Rc;
use std::{mem, vec};

use bitgrad_autograd::DType;
use serde_json::Value;

use super::{Input, Interface, Options, Part, Place, functional};
use crate::layers;

/// `None` if it is not a model.
pub(super) fn model(options: &mut Options) -> Option<Rc<Part>> {
    // Larq Zoo's DenseNets are functional models of a class of their own.
    if options.has("layers") && options.has("input_layers") {
        return Some(functional::functional(options));
    }
    (options.class == "Sequential").then(|| sequential(options))
}

/// An entry of a model's `layers`, not yet read.
pub(super) struct Entry {
    pub class: String,
    pub place: Place,
    pub object: Value,
    /// An earlier model's layer that this one is.
    shared: Option<Rc<Part>>,
}

/// A model's `layers`. Each must be read before the next is taken, which may be a layer inside it.
pub(super) struct Entries {
    objects: Enumerate<vec::IntoIter<Value>>,
    /// For each class: how many layers may have weights of their own, and how many so far do.
    counts: HashMap<String, (usize, usize)>,
}

fn class_of(object: &Value) -> String {
    object["class_name"].as_str().unwrap_or_default().into()
}

impl Entries {
    pub fn of(model: &mut Options) -> Self {
        let objects: Vec<Value> = model.require("layers");
        let mut counts = HashMap::<_, (usize, usize)>::new();
        objects.iter().for_each(|object| counts.entry(class_of(object)).or_default().0 += 1);
        Self { objects: objects.into_iter().enumerate(), counts }
    }

    pub fn next(&mut self, model: &Options) -> Option<Entry> {
        let (position, object) = self.objects.next()?;
        let (class, outer) = (class_of(&object), &model.place);
        let name = object["name"].as_str().or(object["config"]["name"].as_str());
        let name = name
            .filter(|name| !name.is_empty())
            .map_or_else(|| format!("layer_{position}"), String::from);
        let (count, ordinal) = self.counts.get_mut(&class)?;
        // A `.keras` file saves a shared layer once, and an `.h5` file marks it.
        let is_shared = |_: &&Rc<Part>| match model.parser.archive {
            Some(archive) => !archive.has(&outer.location.layer(&class, *count - 1)),
            None => object.get("shared_object_id").is_some(),
        };
        let shared =
            model.parser.seen.get(&(class.clone(), name.clone())).filter(is_shared).cloned();
        let joint = if outer.path.is_empty() { "" } else { "/" };
        let place = Place {
            path: format!("{}{joint}{}", outer.path, name.replace(char::is_control, "\u{fffd}")),
            name,
            location: outer.location.layer(&class, *ordinal),
            trainable: true,
            in_frozen_model: outer.in_frozen_model || !outer.trainable,
        };
        if shared.is_some() {
            *count -= 1;
        } else {
            *ordinal += 1;
        }
        Some(Entry { class, place, object, shared })
    }
}

impl Entry {
    pub fn read<T>(self, model: &mut Options, read: impl FnOnce(&mut Options) -> T) -> T {
        let mut options = Options::new(model.parser, self.place, self.object);
        let result = read(&mut options);
        options.finish();
        result
    }

    pub fn layer(self, model: &mut Options) -> Rc<Part> {
        if let Some(shared) = self.shared {
            return shared;
        }
        let key = (self.class.clone(), self.place.name.clone());
        let part = self.read(model, |options| {
            options.layer().unwrap_or_else(|| {
                options.refuse_whole("this kind of layer is unknown");
                options.chain([])
            })
        });
        model.parser.seen.insert(key, part.clone());
        part
    }
}

impl Options<'_, '_> {
    /// A layer or a nested model; `None` if its class is unknown.
    pub(crate) fn layer(&mut self) -> Option<Rc<Part>> {
        model(self).or_else(|| layers::layer(self))
    }
}

pub(super) fn input(options: &mut Options) -> Input {
    options.only("sparse", false);
    options.only("ragged", false);
    let mut input = Input {
        name: options.place.name.clone(),
        dtype: DType::F32,
        shape: options.get("batch_input_shape"),
    };
    let floats = ["float32", "float16", "bfloat16", "float64"].map(|name| (name, DType::F32));
    let integers =
        ["int32", "int64", "int16", "int8", "uint16", "uint32"].map(|name| (name, DType::I32));
    input.dtype =
        options.choice("dtype", &[&floats[..], &integers, &[("uint8", DType::U8)]].concat());
    input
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
    options.parser.interface = Some(Interface { inputs, outputs: vec![output] });
    options.chain(children)
}
