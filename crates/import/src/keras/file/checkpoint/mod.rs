//! A TensorFlow 2 checkpoint: the variables of a SavedModel, and what `save_weights` writes by
//! default. One of its tensors is the graph of Python objects that hold the others.

mod bundle;
mod table;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use bitgrad_autograd::{Error, ErrorKind, Result, Role};
use prost::Message;

use super::objects::{Attribute, Location, Objects, Variable, miscounted};
use bundle::{Bundle, with_suffix};

const OBJECT_GRAPH: &str = "_CHECKPOINTABLE_OBJECT_GRAPH";

// The fields that are read of `trackable_object_graph.proto`.

#[derive(Message)]
struct ObjectGraph {
    #[prost(message, repeated, tag = 1)]
    nodes: Vec<TrackableObject>,
}

#[derive(Message)]
struct TrackableObject {
    #[prost(message, repeated, tag = 1)]
    children: Vec<ObjectReference>,
    #[prost(message, repeated, tag = 2)]
    attributes: Vec<SerializedTensor>,
}

#[derive(Message)]
struct ObjectReference {
    #[prost(uint32, tag = 1)]
    node_id: u32,
    #[prost(string, tag = 2)]
    local_name: String,
}

#[derive(Message)]
struct SerializedTensor {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    full_name: String,
    #[prost(string, tag = 3)]
    checkpoint_key: String,
}

struct Object {
    children: HashMap<String, usize>,
    /// If it is a variable.
    value: Option<SerializedTensor>,
}

pub(super) struct Checkpoint {
    bundle: Bundle,
    /// The first is the model.
    objects: Vec<Object>,
}

impl Checkpoint {
    /// What the names of a checkpoint's files start with, if `path` is that or its index.
    pub fn prefix(path: &Path) -> Option<PathBuf> {
        if let Some(prefix) = path.to_str().and_then(|path| path.strip_suffix(".index")) {
            return Some(prefix.into());
        }
        let is_model = path.is_file() || path.join("saved_model.pb").exists();
        (!is_model && with_suffix(path, ".index").exists()).then(|| path.into())
    }

    pub fn open(prefix: &Path, max_bytes: u64) -> Result<Self> {
        let bundle = Bundle::open(prefix, max_bytes)?;
        if !bundle.has(OBJECT_GRAPH) {
            let message = "this checkpoint is TensorFlow 1's, and does not say which layer a \
                           variable belongs to; save the weights with `model.save_weights`";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let object = |TrackableObject { children, attributes }| {
            let child = |child: ObjectReference| (child.local_name, child.node_id as usize);
            let value = attributes.into_iter().find(|tensor| tensor.name == "VARIABLE_VALUE");
            Object { children: children.into_iter().map(child).collect(), value }
        };
        let graph: ObjectGraph = bundle.message(OBJECT_GRAPH)?;
        Ok(Self { bundle, objects: graph.nodes.into_iter().map(object).collect() })
    }

    fn find(&self, location: &Location) -> Option<usize> {
        location.0.iter().try_fold(0, |id, attribute| {
            let children = &self.objects.get(id)?.children;
            match attribute {
                Attribute::Layer(rank) => children.get(&format!("layer-{}", rank.position)),
                Attribute::Named(name) => children.get(name),
            }
            .copied()
        })
    }

    /// A layer's own variables, by attribute. One may be under several.
    fn values(&self, location: &Location) -> HashMap<&str, &SerializedTensor> {
        let layer = self.find(location).and_then(|id| self.objects.get(id));
        let children = layer.into_iter().flat_map(|layer| &layer.children);
        children
            .filter_map(|(name, &id)| Some((name.as_str(), self.objects.get(id)?.value.as_ref()?)))
            .collect()
    }
}

impl Objects for Checkpoint {
    fn is_shared(&self, earlier: &Location, location: &Location) -> bool {
        self.find(earlier).is_some_and(|id| self.find(location) == Some(id))
    }

    fn count(&self, location: &Location) -> usize {
        self.values(location)
            .into_values()
            .map(|value| &value.checkpoint_key)
            .collect::<HashSet<_>>()
            .len()
    }

    fn variables(&self, location: &Location, which: &[(&str, Role)]) -> Result<Vec<Variable>> {
        let values = self.values(location);
        let variable = |&(name, _): &(&str, Role)| {
            let Some(SerializedTensor { full_name, checkpoint_key, .. }) = values.get(name) else {
                let mut names: Vec<_> = values.keys().collect();
                names.sort();
                let message = format!("it needs the weight {name:?}, but the file has {names:?}");
                return Err(Error::new(ErrorKind::Mismatch, message));
            };
            let tensor = self.bundle.tensor(checkpoint_key);
            let tensor = tensor.map_err(|error| error.context(format_args!("the weight {name:?}")));
            Ok(((!full_name.is_empty()).then(|| format!("{full_name}:0")), tensor?))
        };
        let tensors = which.iter().map(variable).collect::<Result<_>>()?;
        match self.count(location) {
            count if count > which.len() => Err(miscounted(which, count)),
            _ => Ok(tensors),
        }
    }
}
