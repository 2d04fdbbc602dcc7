//! The files of a folder, and the tensors in them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path};

use bitgrad_autograd::{DType, Error, Result, Tensor, internal, try_ops};
use bitgrad_data::Safetensors;
use serde_json::Value;

use crate::limits::{Budget, Limits, damaged};

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The index of a model with 100,000 tensors is smaller.
const MAX_JSON_BYTES: u64 = 16 << 20;

/// Tensors that are read one at a time, so that no more of a file is in memory than one of them.
pub(super) struct Checkpoint {
    shards: Vec<Safetensors>,
    /// The shard of each tensor that has not been taken.
    untaken: BTreeMap<String, usize>,
    kept: Budget,
}

impl Checkpoint {
    pub fn open(folder: &Path, limits: Limits) -> Result<Self> {
        let (mut shards, mut untaken) = (Vec::new(), BTreeMap::new());
        let on_disk = Budget::new(limits.max_bytes);
        for name in shard_names(folder)? {
            on_disk.spend(file_size(folder, &name)?, &format!("the file {name:?}"))?;
            let shard = Safetensors::open(folder.join(&name))?;
            for tensor in shard.names() {
                if untaken.insert(tensor.into(), shards.len()).is_some() {
                    return Err(damaged(format!("two of its files have the tensor {tensor:?}")));
                }
            }
            shards.push(shard);
        }
        Ok(Self { shards, untaken, kept: Budget::new(limits.max_bytes) })
    }

    pub fn has(&self, name: &str) -> bool {
        self.untaken.contains_key(name)
    }

    /// A tensor as it is stored.
    pub fn take(&mut self, name: &str) -> Result<Tensor> {
        let missing = || damaged(format!("the tensor `{name}` is missing"));
        self.shards[self.untaken.remove(name).ok_or_else(missing)?].get(name)
    }

    /// Floats of this shape, in their stored type.
    pub fn take_floats(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        check_floats(name, self.take(name)?, shape)
    }

    /// Counts a tensor that the model will hold, in this type.
    pub fn keep(&self, name: &str, tensor: &Tensor, dtype: DType) -> Result<Tensor> {
        let bytes = (tensor.size() as u64 * dtype.bits() as u64).div_ceil(8);
        self.kept.spend(bytes, &format!("the tensor `{name}`"))?;
        try_ops(|| tensor.cast(dtype))
    }

    /// The first value of a variable.
    pub fn take_weight(&mut self, name: String, shape: &[usize]) -> Result<(String, Tensor)> {
        let stored = self.take_floats(&name, shape)?;
        let value = self.keep(&name, &stored, DType::F32)?;
        Ok((name, value))
    }

    /// A tensor that the model does not use shows that it is another than its config says.
    pub fn finish(self) -> Result<()> {
        // Older versions of transformers saved this, and all compute it anew.
        let mut unused = self.untaken.keys().filter(|name| !name.ends_with("rotary_emb.inv_freq"));
        let Some(first) = unused.next() else { return Ok(()) };
        let others = match unused.count() {
            0 => String::new(),
            count => format!(", nor for {count} more"),
        };
        Err(damaged(format!("config.json has no place for the tensor {first:?}{others}")))
    }
}

/// Refuses a tensor that is not finite floats of this shape.
pub(super) fn check_floats(name: &str, tensor: Tensor, shape: &[usize]) -> Result<Tensor> {
    let ty = internal::type_of(&tensor);
    if !ty.dtype.is_float() || tensor.shape() != shape {
        let message =
            format!("the tensor `{name}` is {ty}, but config.json makes it floats {shape:?}");
        return Err(damaged(message));
    }
    if !internal::bytes(&tensor).is_some_and(|bytes| bitgrad_cpu::nan::is_finite(ty.dtype, bytes)) {
        return Err(damaged(format!("the tensor `{name}` holds an infinity or NaN")));
    }
    Ok(tensor)
}

pub(super) fn read_json(folder: &Path, name: &str) -> Result<Value> {
    let size = file_size(folder, name)?;
    if size > MAX_JSON_BYTES {
        return Err(damaged(format!("{name} has {size} bytes; the limit is {MAX_JSON_BYTES}")));
    }
    let (path, mut text) = (folder.join(name), Vec::new());
    let read = File::open(&path).and_then(|file| file.take(MAX_JSON_BYTES).read_to_end(&mut text));
    read.map_err(|error| Error::io(&path, error))?;
    serde_json::from_slice(&text).map_err(|error| damaged(format!("{name} is damaged: {error}")))
}

/// It follows links, of which Hugging Face's cache is made.
fn file_size(folder: &Path, name: &str) -> Result<u64> {
    let path = folder.join(name);
    let metadata = fs::metadata(&path).map_err(|error| Error::io(&path, error))?;
    if metadata.is_file() {
        Ok(metadata.len())
    } else {
        Err(damaged(format!("{name:?} is no file")))
    }
}

fn shard_names(folder: &Path) -> Result<BTreeSet<String>> {
    if folder.join(WHOLE).exists() {
        return Ok([WHOLE.into()].into());
    }
    if !folder.join(INDEX).exists() {
        return Err(damaged(format!(
            "it has neither {WHOLE} nor {INDEX}; weights in other formats are not read, so save \
             the model again with `save_pretrained`"
        )));
    }
    let index = read_json(folder, INDEX)?;
    let files = index["weight_map"]
        .as_object()
        .ok_or_else(|| damaged(format!("{INDEX} has no `weight_map`")))?;
    let is_in_folder = |name: &&str| {
        let mut parts = Path::new(name).components();
        matches!((parts.next(), parts.next()), (Some(Component::Normal(_)), None))
    };
    let name = |file: &Value| {
        let outside = || damaged(format!("{INDEX} names {file}, which is no file in the folder"));
        file.as_str().filter(is_in_folder).map(String::from).ok_or_else(outside)
    };
    files.values().map(name).collect()
}
