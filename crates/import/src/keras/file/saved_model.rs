//! The SavedModel folder. Keras keeps its configuration there, so the graph is never looked at.

use std::path::Path;

use bitgrad_autograd::{Error, ErrorKind, Result};
use prost::Message;
use serde_json::Value;

use super::bytes::{JSON_WEIGHT, read_part};
use super::checkpoint::Checkpoint;
use super::json;
use crate::limits::{Budget, damaged};

const METADATA: &str = "keras_metadata.pb";
const GRAPH: &str = "saved_model.pb";

// The fields that are read of Keras's `saved_metadata.proto`.

#[derive(Message)]
struct SavedMetadata {
    #[prost(message, repeated, tag = 1)]
    nodes: Vec<KerasObject>,
}

#[derive(Message)]
struct KerasObject {
    #[prost(int32, tag = 2)]
    node_id: i32,
    #[prost(string, tag = 5)]
    metadata: String,
}

// The way to the same in `saved_model.proto`, where it was before TensorFlow 2.5.

#[derive(Message)]
struct SavedModel {
    #[prost(message, repeated, tag = 2)]
    meta_graphs: Vec<MetaGraph>,
}

#[derive(Message)]
struct MetaGraph {
    #[prost(message, optional, tag = 7)]
    object_graph_def: Option<ObjectGraph>,
}

#[derive(Message)]
struct ObjectGraph {
    #[prost(message, repeated, tag = 1)]
    nodes: Vec<SavedObject>,
}

#[derive(Message)]
struct SavedObject {
    #[prost(message, optional, tag = 4)]
    user_object: Option<UserObject>,
}

#[derive(Message)]
struct UserObject {
    #[prost(string, tag = 3)]
    metadata: String,
}

/// The model's configuration, and its weights.
pub(super) fn open(folder: &Path, max_bytes: u64) -> Result<(Value, Checkpoint)> {
    let metadata = metadata(folder, &Budget::new(max_bytes))?;
    let Some(metadata) = metadata.filter(|text| !text.is_empty()) else {
        let message = "this SavedModel has a graph, which is never run, and no Keras layers: \
                       `tf.saved_model.save` and `model.export` write such; save it with Keras \
                       2's `model.save`, or convert it to TFLite, or to ONNX with tf2onnx";
        return Err(Error::new(ErrorKind::Unsupported, message));
    };
    Ok((json::parse(&metadata)?, Checkpoint::open(&folder.join("variables/variables"), max_bytes)?))
}

/// The JSON of the outermost object.
fn metadata(folder: &Path, budget: &Budget) -> Result<Option<String>> {
    if folder.join(METADATA).exists() {
        let SavedMetadata { nodes } = message(folder, METADATA, budget)?;
        return Ok(nodes.into_iter().find(|node| node.node_id == 0).map(|node| node.metadata));
    }
    if !folder.join(GRAPH).exists() {
        return Err(damaged(format!("this folder is no SavedModel: it has no {GRAPH}")));
    }
    let SavedModel { meta_graphs } = message(folder, GRAPH, budget)?;
    let objects = meta_graphs.into_iter().next().and_then(|graph| graph.object_graph_def);
    let root = objects.and_then(|objects| objects.nodes.into_iter().next()?.user_object);
    Ok(root.map(|root| root.metadata))
}

fn message<M: Message + Default>(folder: &Path, name: &str, budget: &Budget) -> Result<M> {
    let bytes = read_part(&folder.join(name), JSON_WEIGHT, budget)?;
    M::decode(&bytes[..]).map_err(|error| {
        let hint = bitgrad_ir::FileKind::Keras.hint(&bytes);
        damaged(format!("{name} is truncated or damaged{hint}: {error}"))
    })
}
