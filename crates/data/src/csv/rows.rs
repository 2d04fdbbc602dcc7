//! Streaming the data rows of a file.

use std::fmt;
use std::io::{Cursor, Read};

use bitgrad_autograd::{Result, Tensor};

use super::Csv;
use super::layout::{Layout, NO_DATA};
use super::number::{is_missing, is_number, parse, proven_mark};
use super::records::{Records, Row, Text, decoded};
use crate::file::{self, damaged};

/// The layout is worked out from this much text, or from more if that has too few lines.
const HEAD_BYTES: usize = 64 << 10;
const HEAD_LINES: usize = 16;

const MISSING: &str = "is a missing value; fill it in, or leave such rows out (`drop_incomplete`)";

/// The rows of a CSV file, in batches of `[rows, columns]`. It ends after an error.
pub struct CsvRows {
    options: Csv,
    layout: Layout,
    records: Option<Records<Text>>,
    size: usize,
    seen: usize,
    dropped: usize,
    /// Of each column so far, to know a row of totals by.
    sums: Vec<f64>,
}

impl CsvRows {
    pub(super) fn open(options: &Csv, size: usize) -> Result<Self> {
        let mut text = decoded(file::open(&options.path)?)?;
        let (mut head, mut lines, mut complete) = (Vec::new(), 0, false);
        while !complete && lines < HEAD_LINES && head.len() / 2 <= options.max_row_bytes {
            let start = head.len();
            complete = text.by_ref().take(HEAD_BYTES as u64).read_to_end(&mut head)? < HEAD_BYTES;
            lines += head[start..].iter().filter(|byte| matches!(byte, b'\r' | b'\n')).count();
        }
        let layout = Layout::detect(options, &head, complete)?;
        let text: Text = Box::new(Cursor::new(head).chain(text));
        let records = Some(Records::new(text, layout.separator, options.max_row_bytes));
        let sums = vec![0.0; layout.columns.len()];
        Ok(Self { options: options.clone(), layout, records, size, seen: 0, dropped: 0, sums })
    }

    /// The names of the columns. Without a header, they are `1`, `2` and so on.
    pub fn names(&self) -> Vec<String> {
        self.layout.columns.iter().map(|(name, _)| name.clone()).collect()
    }

    /// How many rows [`Csv::drop_incomplete`] has left out so far.
    pub fn dropped(&self) -> usize {
        self.dropped
    }

    fn batch(&mut self, records: &mut Records<Text>) -> Result<Option<Tensor>> {
        let (mut floats, mut integers, mut len) = (Vec::new(), Vec::new(), 0);
        while len < self.size
            && let Some(row) = self.next_row(records)?
        {
            let cells = self.values(&row)?;
            self.seen += 1;
            if cells.contains(&None) {
                self.dropped += 1;
                continue;
            }
            let cells = cells.into_iter().flatten();
            match self.options.integers {
                true => integers.extend(cells.map(|value| value as i32)),
                false => floats.extend(cells.map(|value| value as f32)),
            }
            len += 1;
        }
        if self.seen == 0 {
            return Err(damaged(NO_DATA));
        }
        (len > 0).then(|| self.tensor(&floats, &integers, len)).transpose()
    }

    pub(super) fn tensor(&self, floats: &[f32], integers: &[i32], rows: usize) -> Result<Tensor> {
        let shape = [rows, self.sums.len()];
        if self.options.integers {
            Tensor::new(integers, shape)
        } else {
            Tensor::new(floats, shape)
        }
    }

    /// The next row that holds anything. Empty rows on the way to it are rows of missing values.
    fn next_row(&mut self, records: &mut Records<Text>) -> Result<Option<Row>> {
        let (mut first_empty, mut empty) = (None, 0);
        for row in records {
            let row = row?;
            if row.line <= self.layout.last_skipped {
                continue;
            }
            if row.is_empty() {
                (first_empty, empty) = (first_empty.or(Some(row.line)), empty + 1);
                continue;
            }
            // A spreadsheet of one column saves an empty cell as a blank line.
            if self.layout.width == 1 {
                let above = self.layout.last_skipped;
                (first_empty, empty) = (Some(above + 1), row.line - above - 1);
            }
            if let Some(line) = first_empty.filter(|_| empty > 0 && !self.options.drop_incomplete) {
                return Err(damaged(format!("line {line}: the empty row {MISSING}")));
            }
            self.dropped += empty as usize;
            self.layout.last_skipped = row.last_line;
            return Ok(Some(row));
        }
        Ok(None)
    }

    fn values(&mut self, row: &Row) -> Result<Vec<Option<f64>>> {
        self.layout.check_width(row)?;
        let Layout { columns, decimal_mark, separator, .. } = &mut self.layout;
        let mut values = Vec::with_capacity(columns.len());
        for (name, at) in columns {
            let cell = &row.cells[*at];
            let value = match is_missing(cell) {
                true if self.options.drop_incomplete => Ok(None),
                true => Err(MISSING),
                false => number(cell, decimal_mark, *separator)
                    .and_then(|value| held(value, self.options.integers))
                    .map(Some),
            };
            values.push(value.map_err(|cause| {
                let shown: String = cell.chars().take(40).collect();
                row.error(format!("column {name:?}: {shown:?} {cause}"))
            })?);
        }
        self.check_not_totals(row, &values)?;
        Ok(values)
    }

    fn check_not_totals(&mut self, row: &Row, values: &[Option<f64>]) -> Result<()> {
        let mut adds_up = false;
        for (sum, value) in self.sums.iter_mut().zip(values) {
            let value = value.unwrap_or(0.0);
            adds_up |= *sum != 0.0 && (value / *sum - 1.0).abs() < 1e-4;
            *sum += value;
        }
        let says_so = |cell: &String| {
            let label = cell.trim_end_matches(':').to_lowercase();
            ["total", "totals", "grand total", "sum"].contains(&label.as_str())
        };
        if adds_up && self.seen > 1 && row.cells.iter().any(says_so) {
            return Err(row.error("this row is the total of those above it; remove it"));
        }
        Ok(())
    }
}

/// The first cell that proves a decimal mark settles it for the rest of the file.
fn number(cell: &str, mark: &mut Option<char>, separator: u8) -> Result<f64, &'static str> {
    *mark = mark.or_else(|| proven_mark(cell));
    let value = parse(cell, mark.unwrap_or('.'));
    // Where commas or spaces divide cells, a point is by convention the decimal mark.
    let conventional = matches!(separator, b',' | b' ') && !cell.contains(',');
    match value {
        _ if mark.is_none() && !conventional && value != parse(cell, ',') => {
            Err("is ambiguous: it may have a decimal mark or a thousands separator; set \
             `decimal_point` or `decimal_comma`")
        }
        Some(value) => Ok(value),
        None if !is_number(cell) => Err("is not a number"),
        None if *mark == Some(',') => Err("is not a number with this file's decimal comma"),
        None => Err("is not a number with this file's decimal point"),
    }
}

/// The value, if the type that is being read holds it.
fn held(value: f64, integers: bool) -> Result<f64, &'static str> {
    match integers {
        true if f64::from(value as i32) != value => Err("is not a whole number that fits i32"),
        false if !(value as f32).is_finite() => Err("is not a finite f32"),
        _ => Ok(value),
    }
}

impl Iterator for CsvRows {
    type Item = Result<Tensor>;

    fn next(&mut self) -> Option<Result<Tensor>> {
        let mut records = self.records.take()?;
        let batch = self.batch(&mut records).transpose()?;
        self.records = batch.is_ok().then_some(records);
        Some(file::about(&self.options.path, || batch))
    }
}

impl fmt::Debug for CsvRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CsvRows").field("path", &self.options.path).finish_non_exhaustive()
    }
}
