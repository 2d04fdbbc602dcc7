//! Numbers from CSV files, as people and spreadsheets save them.

mod layout;
mod number;
mod records;
mod rows;

use std::path::{Path, PathBuf};

use bitgrad_autograd::{Error, ErrorKind, Result, Tensor};

use super::file;
pub use rows::CsvRows;

/// Reads columns of numbers from a CSV file.
///
/// It finds the encoding, the separator, the decimal mark and the header by itself. Where a file
/// can be read in two ways, the error names the line and the setting that decides it.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_data::*};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("flats.csv");
/// std::fs::write(&path, "Flats\n\nTown;Area;Rent\nUlm;61,5;900\nGent;;750\n")?;
/// let table = Csv::new(&path).columns(["rent", "area"]).drop_incomplete(true).read()?;
/// assert_eq!(table.values().to_vec::<f32>(), [900.0, 61.5]);
/// assert_eq!(table.dropped(), 1);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Csv {
    path: PathBuf,
    columns: Option<Vec<String>>,
    drop_incomplete: bool,
    separator: Option<u8>,
    decimal_mark: Option<char>,
    header: Header,
    integers: bool,
    max_row_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Header {
    Unknown,
    Present,
    Absent,
}

impl Csv {
    /// For all columns of the file at `path`, with or without a header.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self {
            path: path.as_ref().into(),
            columns: None,
            drop_incomplete: false,
            separator: None,
            decimal_mark: None,
            header: Header::Unknown,
            integers: false,
            max_row_bytes: 16 << 20,
        }
    }

    /// Reads these columns, in this order. Case, spaces and underscores in a name do not matter
    /// unless they tell two columns apart. The other columns may hold anything.
    #[must_use]
    pub fn columns(self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { columns: Some(names.into_iter().map(|name| name.as_ref().into()).collect()), ..self }
    }

    /// Leaves out and counts the rows in which a value is missing (blank, `NA`, `NaN` and the
    /// like). Without this, the first is an error.
    #[must_use]
    pub fn drop_incomplete(self, drop_incomplete: bool) -> Self {
        Self { drop_incomplete, ..self }
    }

    /// Sets the byte between cells.
    #[must_use]
    pub fn separator(self, separator: u8) -> Self {
        Self { separator: Some(separator), ..self }
    }

    /// Reads `1.234` as a little over one, and `1,234` as over a thousand.
    #[must_use]
    pub fn decimal_point(self) -> Self {
        Self { decimal_mark: Some('.'), ..self }
    }

    /// Reads `1,234` as a little over one, and `1.234` as over a thousand.
    #[must_use]
    pub fn decimal_comma(self) -> Self {
        Self { decimal_mark: Some(','), ..self }
    }

    /// Takes the first row for the header, whatever it looks like.
    #[must_use]
    pub fn header(self) -> Self {
        Self { header: Header::Present, ..self }
    }

    /// Takes the first row for data, whatever it looks like.
    #[must_use]
    pub fn headerless(self) -> Self {
        Self { header: Header::Absent, ..self }
    }

    /// Reads `i32` values, such as ids, which `f32` would round from 2²⁴ on. A cell with a fraction,
    /// or beyond that range, is an error.
    #[must_use]
    pub fn integers(self) -> Self {
        Self { integers: true, ..self }
    }

    /// Refuses a row longer than this. The default is 16 MiB.
    #[must_use]
    pub fn max_row_bytes(self, max_row_bytes: usize) -> Self {
        Self { max_row_bytes, ..self }
    }

    /// All rows.
    ///
    /// # Errors
    /// If the file cannot be read, lacks a column, or has a row that does not fit or is ambiguous.
    pub fn read(&self) -> Result<Table> {
        let mut rows = self.batches(usize::MAX)?;
        let values = rows.next().unwrap_or_else(|| rows.tensor(&[], &[], 0))?;
        Ok(Table { names: rows.names(), values, dropped: rows.dropped() })
    }

    /// The rows as tensors of up to `size` at a time, in bounded memory.
    ///
    /// # Errors
    /// If the file cannot be read or lacks a column. The iterator returns the errors of rows.
    pub fn batches(&self, size: usize) -> Result<CsvRows> {
        let misuse = match &self.columns {
            _ if size == 0 => "the batch size must be at least 1",
            Some(names) if names.is_empty() => "no column was named",
            Some(_) if self.header == Header::Absent => {
                "columns cannot be named in a file with no header"
            }
            _ => return file::about(&self.path, || CsvRows::open(self, size)),
        };
        Err(Error::new(ErrorKind::Usage, misuse))
    }
}

/// The columns that a [`Csv`] read.
#[derive(Clone, Debug)]
pub struct Table {
    names: Vec<String>,
    values: Tensor,
    dropped: usize,
}

impl Table {
    /// The names of the columns. Without a header, they are `1`, `2` and so on.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// `[rows, columns]` of `f32`, or of `i32` after [`Csv::integers`].
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// One column, of `[rows]`.
    ///
    /// # Errors
    /// If there is none of this name.
    pub fn column(&self, name: &str) -> Result<Tensor> {
        let at = layout::position(&self.names, name);
        Ok(self.values.at(1, at.map_err(|cause| Error::new(ErrorKind::Usage, cause))?))
    }

    /// How many rows [`Csv::drop_incomplete`] left out.
    pub fn dropped(&self) -> usize {
        self.dropped
    }
}
