//! Reading one object's configuration. Each key is taken once, and any that is left over is refused.

use std::collections::HashMap;
use std::fmt::Display;
use std::rc::Rc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::custom::{Config, CustomObjects, Makers};
use super::file::{Location, Objects};
use super::tree::{Interface, Masks, Part, Place, Wiring};
use crate::graph::Op;

/// They say how a layer began or how TensorFlow runs it, not what it computes.
const IGNORED: [&str; 8] =
    ["dtype", "batch_input_shape", "seed", "autocast", "dynamic", "fused", "metrics", "rng_type"];

/// What has been read of a model so far.
pub(super) struct Parser<'a> {
    pub objects: Option<&'a dyn Objects>,
    pub custom: &'a CustomObjects,
    /// Reads any layer or model: some layers hold others, or whole models.
    pub read_layer: fn(&mut Options) -> Option<Rc<Part>>,
    pub leaves: Vec<(Place, Op)>,
    /// By class and name, for layers that several models share.
    pub seen: HashMap<(String, String), (Rc<Part>, Location)>,
    /// Of the model that was read last, which in the end is the outermost.
    pub interface: Option<Interface>,
    pub refusals: Vec<String>,
}

/// A getter that finds no usable value notes why, and returns a stand-in that is never built.
pub(crate) struct Options<'p, 'a> {
    pub(super) parser: &'p mut Parser<'a>,
    pub place: Place,
    pub class: String,
    /// What messages call it.
    label: String,
    pub(super) keys: Map<String, Value>,
}

impl<'p, 'a> Options<'p, 'a> {
    /// `object` is `{class_name, config}`, or a name alone.
    pub(super) fn new(parser: &'p mut Parser<'a>, mut place: Place, object: Value) -> Self {
        let (class, mut keys) = split(object);
        let name = keys.remove("name");
        if place.name.is_empty() {
            place.name = name.as_ref().and_then(Value::as_str).unwrap_or_default().into();
        }
        let shown = if place.path.is_empty() { &place.name } else { &place.path };
        let label = format!("`{}` ({})", shown.escape_debug(), class.escape_debug());
        let mut options = Self { parser, place, class, label, keys };
        options.place.trainable = options.flag("trainable", true);
        options
    }

    /// Reads the object under `key`, such as a quantizer. `read` returns `None` for an unknown class.
    pub fn object<T>(
        &mut self,
        key: &str,
        read: impl FnOnce(&mut Options) -> Option<T>,
    ) -> Option<T> {
        let object = self.take(key)?;
        let place = Place {
            name: object["config"]["name"].as_str().unwrap_or(&self.place.name).into(),
            location: self.place.location.attribute(key),
            ..self.place.clone()
        };
        self.object_at(place, key, object, read)
    }

    /// Reads the object that was under `key`, and is at this place.
    pub fn object_at<T>(
        &mut self,
        place: Place,
        key: &str,
        object: Value,
        read: impl FnOnce(&mut Options) -> Option<T>,
    ) -> Option<T> {
        let is_layer = object["config"].is_object();
        let mut inner = Options::new(self.parser, place, object);
        inner.place.trainable = self.place.trainable && (inner.place.trainable || !is_layer);
        inner.label = format!("{}: {key} `{}`", self.label, inner.class.escape_debug());
        let result = read(&mut inner);
        if result.is_none() {
            inner.refuse_whole("it is unknown");
        }
        inner.finish();
        result
    }

    /// Like [`object`](Self::object), for one that matters only to training. If it cannot be read,
    /// `stand_in` is told why.
    pub fn for_training<T>(
        &mut self,
        key: &str,
        read: impl FnOnce(&mut Options) -> Option<T>,
        stand_in: impl FnOnce(String) -> T,
    ) -> Option<T> {
        let earlier = self.parser.refusals.len();
        let object = self.object(key, read);
        let causes = self.parser.refusals.split_off(earlier);
        if causes.is_empty() { object } else { Some(stand_in(causes.join("; "))) }
    }

    /// What the user supplies for its class, or for a `Lambda`'s path, name or function. The inner
    /// `None` is a maker that has failed.
    pub fn supplied<T>(&mut self, kind: fn(&CustomObjects) -> &Makers<T>) -> Option<Option<T>> {
        // `register_keras_serializable` puts a package in front.
        let mut names = vec![&*self.class, self.class.rsplit('>').next().unwrap_or_default()];
        if self.class == "Lambda" {
            let function = self.keys.get("function").and_then(Value::as_str).unwrap_or_default();
            names.splice(..0, [&*self.place.path, &self.place.name, function]);
        }
        let make = names.into_iter().find_map(|name| kind(self.parser.custom).0.get(name))?;
        let mut keys = std::mem::take(&mut self.keys);
        keys.insert("name".into(), self.place.name.clone().into());
        Some(make(&Config(keys)).inspect_err(|error| self.refuse(error)).ok())
    }

    /// Refuses it if the file has variables for it, which would go unused.
    pub fn refuse_saved_variables(&mut self, advice: &str) {
        let count = self.parser.objects.map_or(0, |objects| objects.count(&self.place.location));
        if count > 0 {
            self.refuse(format_args!("the file has {count} weights for it; {advice}"));
        }
    }

    pub fn refuse(&mut self, cause: impl Display) {
        self.parser.refusals.push(format!("{}: {cause}", self.label));
    }

    /// Refuses it without a word on its options.
    pub fn refuse_whole(&mut self, cause: impl Display) {
        self.keys.clear();
        self.refuse(cause);
    }

    pub fn refuse_value(&mut self, key: &str, value: &Value) {
        let shown: String =
            value.to_string().chars().filter(|c| !c.is_control()).take(60).collect();
        self.refuse(format_args!("`{key}` = {shown} is not supported"));
    }

    pub(super) fn finish(mut self) {
        for key in std::mem::take(&mut self.keys).keys() {
            if !(key.ends_with("_initializer") || IGNORED.contains(&key.as_str())) {
                self.refuse(format_args!("the option `{}` is unknown", key.escape_debug()));
            }
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }

    pub fn set(&mut self, key: &str, value: Value) {
        self.keys.insert(key.into(), value);
    }

    /// `None` if it is absent or null.
    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.keys.remove(key).filter(|value| !value.is_null())
    }

    pub fn get<T: DeserializeOwned>(&mut self, key: &str) -> Option<T> {
        let value = self.take(key)?;
        let parsed = T::deserialize(&value).ok().or_else(|| T::deserialize(whole(&value)).ok());
        if parsed.is_none() {
            self.refuse_value(key, &value);
        }
        parsed
    }

    pub fn require<T: DeserializeOwned + Default>(&mut self, key: &str) -> T {
        if self.keys.get(key).is_none_or(Value::is_null) {
            self.refuse(format_args!("`{key}` is missing"));
        }
        self.get(key).unwrap_or_default()
    }

    /// Null is not the default here: a quantizer's `clip_value=None` turns clipping off.
    pub fn nullable(&mut self, key: &str, default: f32) -> Option<f32> {
        if self.has(key) { self.get(key) } else { Some(default) }
    }

    /// Python lets a number stand for a truth value.
    pub fn flag(&mut self, key: &str, default: bool) -> bool {
        match self.keys.remove(key) {
            None => default,
            Some(Value::Null) => false,
            Some(Value::Bool(flag)) => flag,
            Some(Value::Number(number)) => number.as_f64() != Some(0.0),
            Some(other) => {
                self.refuse_value(key, &other);
                default
            }
        }
    }

    /// A list, or one value for a list of one.
    pub fn list<T: DeserializeOwned>(&mut self, key: &str) -> Option<Vec<T>> {
        if let Some(value) =
            self.keys.get_mut(key).filter(|value| !value.is_array() && !value.is_null())
        {
            *value = Value::Array(vec![value.take()]);
        }
        self.get(key)
    }

    pub fn require_list<T: DeserializeOwned>(&mut self, key: &str) -> Vec<T> {
        match self.keys.get(key) {
            None | Some(Value::Null) => self.require(key),
            Some(_) => self.list(key).unwrap_or_default(),
        }
    }

    /// One of several words. The first is the default.
    pub fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> T {
        let Some(value) = self.take(key) else { return choices[0].1 };
        let is_it = |word: &str| value.as_str().is_some_and(|text| text.eq_ignore_ascii_case(word));
        choices.iter().find(|(word, _)| is_it(word)).map(|&(_, choice)| choice).unwrap_or_else(
            || {
                self.refuse_value(key, &value);
                choices[0].1
            },
        )
    }

    /// An option of which only one value is supported, besides null.
    pub fn only(&mut self, key: &str, supported: impl Into<Value>) {
        if let Some(value) = self.take(key).filter(|value| whole(value) != supported.into()) {
            self.refuse_value(key, &value);
        }
    }

    /// The one axis that was given under `axis`, where several are not supported.
    pub fn only_axis(&mut self, axes: &[i32]) -> i32 {
        if axes.len() != 1 {
            self.refuse_value("axis", &axes.into());
        }
        axes.first().copied().unwrap_or_default()
    }

    pub fn channels_last(&mut self) {
        self.only("data_format", "channels_last");
    }

    /// Reads it as a layer or a nested model; `None` if its class is unknown.
    pub fn layer(&mut self) -> Option<Rc<Part>> {
        (self.parser.read_layer)(self)
    }

    pub fn leaf(&mut self, op: impl Into<Op>) -> Rc<Part> {
        self.leaf_at(self.place.clone(), op.into())
    }

    /// A leaf whose weights are those of a layer inside this one.
    pub fn leaf_at(&mut self, place: Place, op: Op) -> Rc<Part> {
        self.parser.leaves.push((place, op));
        self.part(Wiring::Leaf(self.parser.leaves.len() - 1), [])
    }

    pub fn chain(&self, children: impl IntoIterator<Item = Rc<Part>>) -> Rc<Part> {
        self.part(Wiring::Chain, children)
    }

    pub fn masked(&self, masks: Masks, layer: Rc<Part>) -> Rc<Part> {
        self.part(Wiring::Masked(masks), [layer])
    }

    pub fn part(&self, wiring: Wiring, children: impl IntoIterator<Item = Rc<Part>>) -> Rc<Part> {
        let Place { name, path, trainable, .. } = &self.place;
        Rc::new(Part {
            name: name.as_str().into(),
            path: path.as_str().into(),
            trainable: *trainable,
            children: children.into_iter().collect(),
            wiring,
        })
    }
}

/// The class and keys of any way in which Keras 2 saves an object or a function.
fn split(mut object: Value) -> (String, Map<String, Value>) {
    let config = object.get_mut("config").map_or(Value::Null, Value::take);
    let class = object.as_str().or(object["class_name"].as_str()).unwrap_or_default();
    match config {
        Value::String(function) if class == "function" => (function, Map::new()),
        Value::Object(keys) => (class.into(), keys),
        // The oldest Sequential models are just their layers.
        Value::Array(_) => (class.into(), Map::from_iter([("layers".into(), config)])),
        _ => (class.into(), Map::new()),
    }
}

/// With `64.0` as `64`, which Keras takes for a count too.
fn whole(value: &Value) -> Value {
    match (value, value.as_f64()) {
        (Value::Array(items), _) => items.iter().map(whole).collect(),
        (_, Some(number)) if f64::from(number as i32) == number => (number as i32).into(),
        _ => value.clone(),
    }
}
