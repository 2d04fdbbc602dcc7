//! TensorFlow's tensor bundle: `PREFIX.index` says where in `PREFIX.data-*` each tensor lies.

use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use bitgrad_autograd::{Error, ErrorKind, Result, Tensor};
use bitgrad_ir::Shape;
use half::{bf16, f16};
use prost::Message;

use super::table::{self, CRC32C, masked};
use crate::keras::file::bytes::{PROTOBUF_WEIGHT, name, open_part, read_part};
use crate::keras::file::values;
use crate::limits::{Budget, damaged};

// The fields that are read of `tensor_bundle.proto` and `tensor_shape.proto`.

#[derive(Message)]
struct Header {
    #[prost(int32, tag = 1)]
    num_shards: i32,
    #[prost(int32, tag = 2)]
    endianness: i32,
}

#[derive(Message)]
struct Entry {
    #[prost(int32, tag = 1)]
    dtype: i32,
    #[prost(message, optional, tag = 2)]
    shape: Option<TensorShape>,
    #[prost(int32, tag = 3)]
    shard_id: i32,
    #[prost(uint64, tag = 4)]
    offset: u64,
    #[prost(uint64, tag = 5)]
    size: u64,
    #[prost(fixed32, tag = 6)]
    crc32c: u32,
    #[prost(bytes, optional, tag = 7)]
    slices: Option<Vec<u8>>,
}

#[derive(Message)]
struct TensorShape {
    #[prost(message, repeated, tag = 2)]
    dim: Vec<Dim>,
}

#[derive(Message)]
struct Dim {
    #[prost(int64, tag = 1)]
    size: i64,
}

pub(super) struct Bundle {
    prefix: PathBuf,
    shards: i32,
    entries: HashMap<Vec<u8>, Vec<u8>>,
    budget: Budget,
}

pub(super) fn with_suffix(prefix: &Path, suffix: &str) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

impl Bundle {
    pub fn open(prefix: &Path, max_bytes: u64) -> Result<Self> {
        let (index, budget) = (with_suffix(prefix, ".index"), Budget::new(max_bytes));
        let bytes = read_part(&index, PROTOBUF_WEIGHT, &budget)?;
        let parse = || {
            let entries = table::read(&bytes)?;
            let header = entries.get(&b""[..]).ok_or_else(|| damaged("it has no header"))?;
            match Header::decode(&header[..]).map_err(damaged)? {
                Header { num_shards, endianness: 0 } => Ok((entries, num_shards)),
                _ => Err(Error::new(ErrorKind::Unsupported, "it was saved big-endian")),
            }
        };
        let (entries, shards) = parse().map_err(|error| error.context(name(&index)))?;
        Ok(Self { prefix: prefix.into(), shards, entries, budget })
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key.as_bytes())
    }

    /// A tensor of numbers, as `f32`.
    pub fn tensor(&self, key: &str) -> Result<Tensor> {
        let entry = self.entry(key)?;
        let dims = entry.shape.iter().flat_map(|shape| &shape.dim);
        let dims: Vec<_> = dims.map(|dim| dim.size.try_into().unwrap_or(usize::MAX)).collect();
        let shape = Shape::new(&dims).map_err(damaged)?;
        let values = match entry.dtype {
            1 => self.numbers(&entry, f32::from_le_bytes),
            2 => self.numbers(&entry, |bytes| f64::from_le_bytes(bytes) as f32),
            3 => self.numbers(&entry, |bytes| i32::from_le_bytes(bytes) as f32),
            9 => self.numbers(&entry, |bytes| i64::from_le_bytes(bytes) as f32),
            14 => self.numbers(&entry, |bytes| bf16::from_le_bytes(bytes).into()),
            19 => self.numbers(&entry, |bytes| f16::from_le_bytes(bytes).into()),
            code => {
                let message = format!("it has TensorFlow's dtype number {code}, which is not read");
                Err(Error::new(ErrorKind::Unsupported, message))
            }
        };
        values::tensor(&values?, &shape)
    }

    fn numbers<const N: usize>(
        &self,
        entry: &Entry,
        decode: impl Fn([u8; N]) -> f32,
    ) -> Result<Vec<f32>> {
        let bytes = self.bytes(entry, 4u64.div_ceil(N as u64))?;
        match bytes.as_chunks() {
            (numbers, []) if masked(CRC32C.checksum(&bytes)) == entry.crc32c => {
                Ok(numbers.iter().map(|&number| decode(number)).collect())
            }
            _ => Err(self.altered(entry)),
        }
    }

    /// A tensor of one string, which holds a message. In front of it stand its length, as a varint,
    /// and that length's checksum. The entry's own checksum takes the length as a `u32`.
    pub fn message<M: Message + Default>(&self, key: &str) -> Result<M> {
        let entry = self.entry(key)?;
        let bytes = self.bytes(&entry, PROTOBUF_WEIGHT)?;
        let mut rest = &bytes[..];
        let len = table::number(&mut rest).and_then(|len| u32::try_from(len).ok());
        let mut digest = CRC32C.digest();
        digest.update(&len.unwrap_or_default().to_le_bytes());
        digest.update(rest);
        match rest.get(4..) {
            Some(message) if masked(digest.finalize()) == entry.crc32c => {
                M::decode(message).map_err(damaged)
            }
            _ => Err(self.altered(&entry)),
        }
    }

    fn entry(&self, key: &str) -> Result<Entry> {
        let bytes = self.entries.get(key.as_bytes());
        let bytes = bytes.ok_or_else(|| damaged(format!("the checkpoint has no {key:?}")))?;
        match Entry::decode(&bytes[..]).map_err(damaged)? {
            Entry { slices: Some(_), .. } => {
                Err(Error::new(ErrorKind::Unsupported, "it is partitioned into slices"))
            }
            entry => Ok(entry),
        }
    }

    fn shard(&self, entry: &Entry) -> PathBuf {
        with_suffix(&self.prefix, &format!(".data-{:05}-of-{:05}", entry.shard_id, self.shards))
    }

    /// Each will take `weight` in memory.
    fn bytes(&self, entry: &Entry, weight: u64) -> Result<Vec<u8>> {
        let (path, &Entry { offset, size, .. }) = (self.shard(entry), entry);
        let read = || -> Result<_> {
            let (mut file, len) = open_part(&path)?;
            let end = offset.saturating_add(size);
            if end > len {
                return Err(damaged(format!("truncated: it has {len} bytes, and needs {end}")));
            }
            self.budget.spend(size.saturating_mul(weight), "a tensor")?;
            let mut bytes = vec![0; size.try_into().map_err(damaged)?];
            file.seek(SeekFrom::Start(offset))?;
            file.read_exact(&mut bytes)?;
            Ok(bytes)
        };
        read().map_err(|error| error.context(name(&path)))
    }

    fn altered(&self, entry: &Entry) -> Error {
        damaged(format!("{} is damaged: a checksum differs", name(&self.shard(entry))))
    }
}
