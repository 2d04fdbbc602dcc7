//! The little of HDF5 that Keras uses, with every size checked before it is allocated.

use std::collections::HashMap;

use bitgrad_autograd::{Error, Result, Tensor};
use bitgrad_ir::FileKind;
use bitgrad_ir::Shape;
use half::f16;
use hdf5_pure::{AttrValue, Dataset, Datatype, DatatypeByteOrder, File, Group};

use super::values;
use crate::limits::{Budget, damaged};

const SIGNATURE: &[u8] = b"\x89HDF\r\n\x1a\n";

pub(super) struct Hdf5 {
    file: File,
    budget: Budget,
}

impl Hdf5 {
    pub fn open(bytes: Vec<u8>, max_bytes: u64) -> Result<Self> {
        if !SIGNATURE.starts_with(&bytes[..bytes.len().min(SIGNATURE.len())]) {
            let hint = FileKind::Keras.hint(&bytes);
            return Err(damaged(format!(
                "not an .h5 or .keras file, nor plain JSON in UTF-8{hint}"
            )));
        }
        let file = File::from_bytes(bytes).map_err(broken)?;
        let (len, claimed) = (file.file_size(), file.superblock().eof_address);
        if len < claimed {
            return Err(damaged(format!("truncated: it has {len} of its {claimed} bytes")));
        }
        Ok(Self { file, budget: Budget::new(max_bytes) })
    }

    pub fn root(&self) -> Group {
        self.file.root()
    }

    /// A dataset of numbers, as `f32`.
    pub fn tensor(&self, group: &Group, name: &str) -> Result<Tensor> {
        let read = || {
            let dataset = group.dataset(name).map_err(broken)?;
            let shape = self.affordable_shape(&dataset)?;
            let values: Vec<f32> = match dataset.datatype().map_err(broken)? {
                Datatype::FloatingPoint {
                    size: 2,
                    byte_order: DatatypeByteOrder::LittleEndian,
                    ..
                } => {
                    let bytes = dataset.read_raw().map_err(broken)?;
                    bytes
                        .as_chunks()
                        .0
                        .iter()
                        .map(|&half| f16::from_le_bytes(half).into())
                        .collect()
                }
                _ => dataset.read_f32().map_err(broken)?,
            };
            values::tensor(&values, &shape)
        };
        read().map_err(|error| error.context(format_args!("the weight {name:?}")))
    }

    fn affordable_shape(&self, dataset: &Dataset) -> Result<Shape> {
        let shape_of = |dims: Vec<u64>| {
            let dims: Vec<_> =
                dims.into_iter().map(|dim| dim.try_into().unwrap_or(usize::MAX)).collect();
            Shape::new(&dims).map_err(damaged)
        };
        let shape = shape_of(dataset.shape().map_err(broken)?)?;
        let width = dataset.element_size().map_err(broken)?;
        let chunk = dataset.chunk_shape().map_err(broken)?.map(shape_of).transpose()?;
        let elements = shape.elements().max(chunk.map_or(0, |chunk| chunk.elements())) as u64;
        if dataset.filters().is_empty() && elements.saturating_mul(width) > self.file.file_size() {
            return Err(damaged(format!("its shape {shape} is larger than the file")));
        }
        self.budget.spend(elements.saturating_mul(width.max(4)), &format!("its shape {shape}"))?;
        Ok(shape)
    }
}

pub(super) struct Attributes(HashMap<String, AttrValue>);

impl Attributes {
    pub fn of(group: &Group) -> Result<Self> {
        group.attrs().map(Self).map_err(broken)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_str()
    }

    /// A list of names, which Keras cuts into `name0`, `name1`, .. if it is long.
    pub fn list(&self, name: &str) -> Option<Vec<String>> {
        let parts: Vec<_> = match self.0.get(name) {
            Some(whole) => vec![whole],
            None => (0..).map_while(|part| self.0.get(&format!("{name}{part}"))).collect(),
        };
        // An empty list is saved as an array of floats.
        let names = parts.iter().flat_map(|part| part.as_strings().unwrap_or_default());
        (!parts.is_empty()).then(|| names.cloned().collect())
    }
}

pub(super) fn broken(error: hdf5_pure::Error) -> Error {
    damaged(format!("truncated or damaged HDF5: {}", error.to_string().escape_debug()))
}
