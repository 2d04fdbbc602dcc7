//! The part of TFLite's schema that is read: the tensors and ops of the main graph.
//!
//! Fields go by the numbers that `tensorflow/lite/schema/schema.fbs` gives them.

mod builtins;
mod custom_options;
mod table;
mod tensor;

use std::borrow::Cow;
use std::collections::HashMap;

use bitgrad_autograd::{Error, Result};

pub(super) use custom_options::{CustomOptions, Setting};
pub(super) use table::Table;
pub(super) use tensor::{Affine, Element, TensorInfo};

use crate::limits::{damaged, unsupported};

/// Names are cut to this many bytes.
const MAX_NAME: usize = 200;

/// A position in [`File::tensors`].
pub(super) type Id = usize;

pub(super) struct File<'a> {
    pub tensors: Vec<TensorInfo<'a>>,
    /// In an order in which they can run.
    pub operators: Vec<Operator<'a>>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    counts: HashMap<Cow<'a, str>, usize>,
}

pub(super) struct Port {
    /// The signature's name for it, or else the tensor's.
    pub name: String,
    pub tensor: Id,
}

pub(super) struct Operator<'a> {
    /// Such as `CONV_2D` or `LceBconv2d`.
    pub name: Cow<'a, str>,
    pub is_custom: bool,
    /// `None` for one that is left out.
    pub inputs: Vec<Option<Id>>,
    /// At least one, if anything needs it.
    pub outputs: Vec<Id>,
    pub options: Table<'a>,
    pub custom_options: &'a [u8],
}

impl<'a> File<'a> {
    pub fn parse(bytes: &'a [u8], max_layers: usize) -> Result<Self> {
        let model = Table::at(bytes, 0)?;
        let version = model.field::<u32>(0)?;
        if version != 3 {
            let message = format!("version {version} of TFLite's schema cannot be read, only 3");
            return Err(unsupported(message));
        }
        let graph = *model.tables(2)?.first().ok_or_else(|| damaged("the file has no graph"))?;
        let operators = graph.tables(3)?;
        if operators.len() > max_layers {
            let count = operators.len();
            return Err(damaged(format!(
                "the file has {count} ops, past the limit (`max_layers`) of {max_layers}"
            )));
        }

        // Tables may share their lists, so a small file could have many long ones.
        let mut entries = 2 * bytes.len();
        let mut count = |more: usize| {
            entries = entries.checked_sub(more).ok_or_else(|| damaged("its lists overlap"))?;
            Ok::<_, Error>(())
        };
        let buffers = model.tables(4)?.into_iter().map(|buffer| contents(buffer, bytes));
        let (buffers, mut tensors) = (buffers.collect::<Result<Vec<_>>>()?, Vec::new());
        for tensor in graph.tables(0)? {
            let tensor = TensorInfo::parse(tensor, &buffers)?;
            count(16 + tensor.scales.len())?;
            tensors.push(tensor);
        }
        let codes = model.tables(1)?;
        let operator = |table| {
            let operator = Operator::parse(table, &codes, tensors.len())?;
            count(operator.inputs.len() + operator.outputs.len())?;
            Ok(operator)
        };
        let operators: Vec<Operator> =
            operators.into_iter().map(operator).collect::<Result<_>>()?;

        let is_of_main = |signature: &Table| matches!(signature.field::<u32>(4), Ok(0));
        let signature = model.tables(7)?.into_iter().find(is_of_main).unwrap_or_default();
        let inputs = ports(graph.list(1)?, signature.tables(0)?, &tensors)?;
        let outputs = ports(graph.list(2)?, signature.tables(1)?, &tensors)?;
        if inputs.is_empty() || outputs.is_empty() {
            return Err(damaged("the model has no inputs or no outputs"));
        }
        if inputs.len() + outputs.len() > max_layers {
            return Err(damaged("it has more inputs and outputs than the limit (`max_layers`)"));
        }
        let mut counts = HashMap::new();
        operators.iter().for_each(|op| *counts.entry(op.name.clone()).or_default() += 1);
        Ok(Self { tensors, operators, inputs, outputs, counts })
    }

    /// How many operators have this name.
    pub fn count_of(&self, name: &str) -> usize {
        self.counts.get(name).copied().unwrap_or(0)
    }
}

impl<'a> Operator<'a> {
    fn parse(operator: Table<'a>, codes: &[Table<'a>], tensors: usize) -> Result<Self> {
        const CUSTOM: i32 = 32;
        let code = codes.get(operator.field::<u32>(0)? as usize);
        let code = code.ok_or_else(|| damaged("an op has no code"))?;
        // The first field became too narrow, and stops at 127.
        let number = i32::from(code.field::<i8>(0)?).max(code.field(3)?);
        let name = match builtins::name(number) {
            _ if number == CUSTOM => text(code.field(1)?),
            Some(name) => name.into(),
            None => format!("number {number}").into(),
        };
        let optional = |index| (index != -1).then(|| id(index, tensors)).transpose();
        let outputs = operator.list(2)?.into_iter().map(|index| id(index, tensors));
        Ok(Self {
            name,
            is_custom: number == CUSTOM,
            inputs: operator.list(1)?.into_iter().map(optional).collect::<Result<_>>()?,
            outputs: outputs.collect::<Result<_>>()?,
            options: operator.table(4)?,
            custom_options: operator.field(5)?,
        })
    }
}

pub(super) fn text(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_NAME)])
}

/// A large model keeps its buffers behind the tables.
fn contents<'a>(buffer: Table<'a>, file: &'a [u8]) -> Result<&'a [u8]> {
    let (offset @ 2.., size) = (buffer.field::<u64>(1)?, buffer.field::<u64>(2)?) else {
        return buffer.field(0);
    };
    let bytes = || file.get(usize::try_from(offset).ok()?..)?.get(..usize::try_from(size).ok()?);
    bytes().ok_or_else(|| damaged("the file is damaged or truncated: a buffer lies past its end"))
}

fn id(index: i32, tensors: usize) -> Result<Id> {
    let id = usize::try_from(index).ok().filter(|&id| id < tensors);
    id.ok_or_else(|| damaged(format!("there is no tensor {index}")))
}

fn ports(indices: Vec<i32>, signature: Vec<Table>, tensors: &[TensorInfo]) -> Result<Vec<Port>> {
    let entry = |entry: &Table| Ok((entry.field::<u32>(1)? as usize, text(entry.field(0)?).into()));
    let names: HashMap<Id, String> = signature.iter().map(entry).collect::<Result<_>>()?;
    let port = |index| {
        let tensor = id(index, tensors.len())?;
        let name = names.get(&tensor).cloned().unwrap_or_else(|| text(tensors[tensor].name).into());
        Ok(Port { name: if name.is_empty() { format!("tensor_{tensor}") } else { name }, tensor })
    };
    indices.into_iter().map(port).collect()
}
