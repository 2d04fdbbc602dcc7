//! The model's file, and the files beside it that hold large tensors.

use std::collections::HashSet;
use std::fs;
use std::io::{Read, Seek, SeekFrom};
use std::ops::RangeInclusive;
use std::path::{Component, Path, PathBuf};

use bitgrad_autograd::{Error, Result};
use bitgrad_ir::FileKind;
use bitgrad_onnx::prost::encoding::{self, DecodeContext, WireType};
use bitgrad_onnx::{Bytes, FunctionProto, GraphProto, Message, ModelProto, TensorProto};

use crate::limits::{Budget, Limits, damaged, read_file, unsupported};

/// The versions of the standard ops whose meaning has been checked.
const OPSETS: RangeInclusive<i64> = 1..=29;

/// What a file's constants may take once they are widened, transposed and computed: this much, and
/// so many times the size of its files.
const CONSTANT_BYTES: (u64, u64) = (256 << 20, 64);

/// How often a weight counts against that: as it is read, quantized, transposed and used.
const COPIES: u64 = 4;

/// The messages that a file may have for each node that it may have. An empty one takes two bytes
/// on disk, and a hundred times that once it is decoded.
const MESSAGES_PER_NODE: usize = 20;

/// Graphs lie in graphs, through a node and an attribute.
const MAX_DEPTH: usize = 64;

pub(super) struct File {
    pub graph: GraphProto,
    pub functions: Vec<FunctionProto>,
    pub opset: i64,
    pub max_constant_bytes: u64,
    path: PathBuf,
}

impl File {
    pub fn open(path: &Path, limits: Limits) -> Result<Self> {
        let bytes = Bytes::from(read_file(path, limits.max_bytes)?);
        let mut left = limits.max_layers.saturating_mul(MESSAGES_PER_NODE);
        let broken = |cause: &dyn std::fmt::Display| {
            let hint = FileKind::of(&bytes).map_or("", |_| FileKind::Keras.hint(&bytes));
            damaged(format!("not an ONNX model, or a damaged one: {cause}{hint}"))
        };
        match count(&bytes, Holder::Model, 0, &mut left) {
            None if left == 0 => return Err(too_many_nodes(limits.max_layers)),
            None => return Err(broken(&"a message is cut short or nested too deeply")),
            Some(()) => {}
        }
        let model = ModelProto::decode(bytes.clone()).map_err(|error| broken(&error))?;
        let graph = model.graph.ok_or_else(|| broken(&"it has no graph"))?;
        if graph.node.len() > limits.max_layers {
            return Err(too_many_nodes(limits.max_layers));
        }
        let standard = model.opset_import.iter().find(|set| matches!(&*set.domain, "" | "ai.onnx"));
        let opset = match standard {
            Some(set) => set.version,
            None if model.opset_import.is_empty() => return Err(broken(&"it names no opset")),
            None => *OPSETS.end(),
        };
        if !OPSETS.contains(&opset) {
            return Err(unsupported(format!(
                "opset {opset} is not supported; export the model with `opset_version=21`"
            )));
        }
        let (functions, path) = (model.functions, path.into());
        let file = Self { graph, functions, opset, max_constant_bytes: 0, path };
        let stored = file.external_bytes().saturating_add(bytes.len() as u64);
        Budget::new(limits.max_bytes).spend(stored, "the file with its external data")?;
        let allowed = stored.saturating_mul(CONSTANT_BYTES.1).saturating_add(CONSTANT_BYTES.0);
        Ok(Self {
            max_constant_bytes: allowed.min(limits.max_bytes.saturating_mul(COPIES)),
            ..file
        })
    }

    /// The `len` bytes of a tensor that lies in another file.
    pub fn external(&self, tensor: &TensorProto, len: u64) -> Result<Bytes> {
        let number = |key| {
            let parsed = entry(tensor, key).map(str::parse::<u64>).transpose();
            parsed.map_err(|_| damaged(format!("its external `{key}` is no number")))
        };
        let location = entry(tensor, "location").unwrap_or_default();
        let (path, offset) = (self.beside(location)?, number("offset")?.unwrap_or(0));
        let mut file = fs::File::open(&path).map_err(|error| Error::io(&path, error))?;
        if number("length")?.is_some_and(|length| length != len) {
            return Err(damaged(format!("its external `length` is not {len}")));
        }
        if offset.saturating_add(len) > file.metadata()?.len() {
            return Err(damaged(format!("{location:?} is truncated")));
        }
        let mut bytes = vec![0; len as usize];
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }

    fn external_bytes(&self) -> u64 {
        let named = self.graph.initializer.iter().filter_map(|tensor| entry(tensor, "location"));
        let named: HashSet<_> = named.collect();
        let paths: HashSet<_> = named.iter().filter_map(|name| self.beside(name).ok()).collect();
        let sizes = paths.iter().filter_map(|path| Some(path.metadata().ok()?.len()));
        sizes.fold(0, u64::saturating_add)
    }

    /// A plain file in or below the model's folder. If the model is itself a link, as in Hugging
    /// Face's cache, the folder that it leads to counts too.
    fn beside(&self, location: &str) -> Result<PathBuf> {
        let outside =
            || damaged(format!("the external data {location:?} is no file in the model's folder"));
        let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(location).components().all(is_inside) {
            return Err(outside());
        }
        let parent = |path: &Path| Path::new(".").join(path.parent().unwrap_or(path));
        let folders = [parent(&self.path).canonicalize()?, parent(&self.path.canonicalize()?)];
        let path = folders[0].join(location).canonicalize().map_err(|error| {
            damaged(format!("cannot open the external data {location:?} beside the model: {error}"))
        })?;
        let is_allowed = path.is_file() && folders.iter().any(|folder| path.starts_with(folder));
        is_allowed.then_some(path).ok_or_else(outside)
    }
}

pub(super) fn too_many_nodes(limit: usize) -> Error {
    damaged(format!("the model has more nodes than the limit (`max_layers`) of {limit}"))
}

fn entry<'a>(tensor: &'a TensorProto, key: &str) -> Option<&'a str> {
    tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| &*entry.value)
}

/// A message, by the messages that it holds.
#[derive(Clone, Copy)]
enum Holder {
    Model,
    Graph,
    Node,
    Attribute,
    Tensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
    Leaf,
}

impl Holder {
    fn field(self, tag: u32) -> Option<Self> {
        Some(match (self, tag) {
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Graph, 1) => Self::Node,
            (Self::Graph | Self::Attribute, 5) => Self::Tensor,
            (Self::Graph, 11..=13) => Self::ValueInfo,
            (Self::Node, 5) => Self::Attribute,
            (Self::ValueInfo, 2) => Self::Type,
            (Self::Type, 1) => Self::TensorType,
            (Self::TensorType, 2) => Self::Shape,
            (Self::Model, 8 | 14 | 25)
            | (Self::Attribute, 9)
            | (Self::Tensor, 13)
            | (Self::Shape, 1) => Self::Leaf,
            _ => return None,
        })
    }
}

/// Takes the messages that decoding would make off `left`, and allocates nothing.
fn count(mut bytes: &[u8], holder: Holder, depth: usize, left: &mut usize) -> Option<()> {
    while !bytes.is_empty() {
        let (tag, wire_type) = encoding::decode_key(&mut bytes).ok()?;
        match holder.field(tag).filter(|_| wire_type == WireType::LengthDelimited) {
            None => {
                encoding::skip_field(wire_type, tag, &mut bytes, DecodeContext::default()).ok()?
            }
            Some(_) if depth == MAX_DEPTH => return None,
            Some(field) => {
                let len = usize::try_from(encoding::decode_varint(&mut bytes).ok()?).ok()?;
                *left = left.checked_sub(1)?;
                let content = bytes.split_off(..len)?;
                if !matches!(field, Holder::Leaf) {
                    count(content, field, depth + 1, left)?;
                }
            }
        }
    }
    Some(())
}
