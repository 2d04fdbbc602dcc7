//! A FlatBuffers table, read by the numbers of its fields. `planus` checks every offset.

use bitgrad_autograd::{Error, Result};
use planus::errors::ErrorKind;
use planus::{SliceWithStartOffset, TableRead, Vector, VectorRead, table_reader};

use crate::limits::damaged;

/// The default has no fields, like a table that a file leaves out.
#[derive(Clone, Copy, Default)]
pub(crate) struct Table<'a> {
    file: &'a [u8],
    fields: Option<table_reader::Table<'a>>,
}

/// Where a field lies in the file.
struct Position(usize);

impl<'a> TableRead<'a> for Position {
    fn from_buffer(table: SliceWithStartOffset<'a>, offset: usize) -> Result<Self, ErrorKind> {
        Ok(Self(table.offset_from_start + offset))
    }
}

impl<'a> Table<'a> {
    /// The one that the offset at `position` points to.
    pub fn at(file: &'a [u8], position: usize) -> Result<Self> {
        let whole = SliceWithStartOffset { buffer: file, offset_from_start: 0 };
        let fields = table_reader::Table::from_buffer(whole, position).map_err(broken)?;
        Ok(Self { file, fields: Some(fields) })
    }

    pub fn get<T: TableRead<'a>>(&self, field: usize) -> Result<Option<T>> {
        let Some(fields) = self.fields else { return Ok(None) };
        fields.access(field, "", "").map_err(|error| broken(error.error_kind))
    }

    /// A number, bytes or text, which is 0 or empty if it is left out.
    pub fn field<T: TableRead<'a> + Default>(&self, field: usize) -> Result<T> {
        Ok(self.get(field)?.unwrap_or_default())
    }

    pub fn list<T: VectorRead<'a>>(&self, field: usize) -> Result<Vec<T>> {
        Ok(self.get::<Vector<'a, T>>(field)?.into_iter().flatten().collect())
    }

    pub fn table(&self, field: usize) -> Result<Self> {
        self.get(field)?.map_or(Ok(Self::default()), |Position(at)| Self::at(self.file, at))
    }

    pub fn tables(&self, field: usize) -> Result<Vec<Self>> {
        let Some(Position(at)) = self.get(field)? else { return Ok(Vec::new()) };
        let count = self.get::<Vector<'a, u32>>(field)?.map_or(0, |offsets| offsets.len());
        let first = at + self.field::<u32>(field)? as usize + 4;
        (0..count).map(|index| Self::at(self.file, first + 4 * index)).collect()
    }

    pub fn is_present(&self) -> bool {
        self.fields.is_some()
    }
}

fn broken(cause: ErrorKind) -> Error {
    damaged(format!("the file is damaged or truncated: {}", cause.to_string().to_lowercase()))
}
