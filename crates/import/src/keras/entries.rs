//! The list of layers that both kinds of model have.

use std::collections::HashMap;
use std::iter::Enumerate;
use std::rc::Rc;
use std::vec;

use bitgrad_autograd::DType;
use serde_json::Value;

use super::file::{Location, Rank};
use super::layers::why_unknown;
use super::options::Options;
use super::tree::{Part, Place};
use crate::graph::Input;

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
    /// How many entries at the start are not in `model.layers`.
    unlisted: usize,
}

fn class_of(object: &Value) -> String {
    object["class_name"].as_str().unwrap_or_default().into()
}

impl Entries {
    pub fn of(model: &mut Options) -> Self {
        let objects: Vec<Value> = model.require("layers");
        let mut counts = HashMap::<_, (usize, usize)>::new();
        objects.iter().for_each(|object| counts.entry(class_of(object)).or_default().0 += 1);
        let has_input = objects.first().is_some_and(|first| class_of(first) == "InputLayer");
        let unlisted = usize::from(has_input && !model.has("input_layers"));
        Self { objects: objects.into_iter().enumerate(), counts, unlisted }
    }

    pub fn next(&mut self, model: &Options) -> Option<Entry> {
        let (position, object) = self.objects.next()?;
        let (class, outer) = (class_of(&object), &model.place);
        let name = object["name"].as_str().or(object["config"]["name"].as_str());
        let name = name
            .filter(|name| !name.is_empty())
            .map_or_else(|| format!("layer_{position}"), String::from);
        let (count, ordinal) = self.counts.get_mut(&class)?;
        let location = outer.location.layer(Rank {
            position: position.saturating_sub(self.unlisted),
            class: class.clone(),
            ordinal: *ordinal,
            count: *count,
        });
        // An `.h5` file marks a shared layer.
        let is_shared = |(_, earlier): &&(Rc<Part>, Location)| match model.parser.objects {
            Some(objects) => objects.is_shared(earlier, &location),
            None => object.get("shared_object_id").is_some(),
        };
        let seen = model.parser.seen.get(&(class.clone(), name.clone()));
        let shared = seen.filter(is_shared).map(|(part, _)| part.clone());
        let joint = if outer.path.is_empty() { "" } else { "/" };
        let place = Place {
            path: format!("{}{joint}{}", outer.path, name.replace(char::is_control, "\u{fffd}")),
            name,
            name_scope: None,
            location,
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
        let location = self.place.location.clone();
        let part = self.read(model, |options| {
            options.layer().unwrap_or_else(|| {
                options.refuse_whole(why_unknown(&options.class));
                options.chain([])
            })
        });
        model.parser.seen.insert(key, (part.clone(), location));
        part
    }
}

/// An `InputLayer`.
pub(super) fn input(options: &mut Options) -> Input {
    options.only("sparse", false);
    options.only("ragged", false);
    // Keras lets a caller pass `None` for such an input. Here it is needed like any other.
    options.take("optional");
    let mut input = Input {
        name: options.place.name.clone(),
        dtype: DType::F32,
        shape: options.get("batch_input_shape"),
    };
    let floats = ["float32", "float16", "bfloat16", "float64"].map(|name| (name, DType::F32));
    let integers =
        ["int32", "int64", "int16", "int8", "uint16", "uint32"].map(|name| (name, DType::I32));
    let bytes = ["uint8", "bool"].map(|name| (name, DType::U8));
    input.dtype = options.choice("dtype", &[&floats[..], &integers, &bytes].concat());
    input
}
