//! From bytes in any common encoding to rows of text that know their line.

use std::io::{self, BufRead, BufReader, Read};
use std::mem;

use bitgrad_autograd::{Error, Result};
use encoding_rs::{UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::file::damaged;

pub(super) type Text = Box<dyn BufRead + Send>;

/// Converts UTF-16 to UTF-8, and drops a byte-order mark.
pub(super) fn decoded(file: impl Read + Send + 'static) -> Result<Text> {
    let mut file = BufReader::new(file);
    let unmarked = match file.fill_buf()? {
        [1..=0x7f, 0, 1..=0x7f, 0, ..] => Some(UTF_16LE),
        [0, 1..=0x7f, 0, 1..=0x7f, ..] => Some(UTF_16BE),
        [b'P', b'K', 3, 4, ..] => return Err(damaged("this is a zip file or a workbook, not CSV")),
        [0x1f, 0x8b, ..] => return Err(damaged("this is a gzip file, not CSV; unpack it")),
        _ => None,
    };
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.encoding(unmarked).utf8_passthru(true).strip_bom(true);
    Ok(Box::new(BufReader::new(decoder.build(file))))
}

/// A line that is not blank, or several if a cell has line breaks. Its cells are trimmed.
#[derive(Clone, Debug)]
pub(super) struct Row {
    pub line: u64,
    pub last_line: u64,
    pub cells: Vec<String>,
}

impl Row {
    /// The cells, less the empty ones at the end.
    pub fn filled(&self) -> &[String] {
        &self.cells[..self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |at| at + 1)]
    }

    /// Nothing but separators. A lone `""` is a cell that was written on purpose.
    pub fn is_empty(&self) -> bool {
        self.cells.len() > 1 && self.filled().is_empty()
    }

    pub fn error(&self, cause: impl std::fmt::Display) -> Error {
        damaged(format!("line {}: {cause}", self.line))
    }
}

/// Gives the parser one line at a time, each ending in `\n`, so that `record` is the very text of
/// the row being parsed.
struct Lines<R> {
    text: R,
    after_return: bool,
    ended: u64,
    record: Vec<u8>,
    max_record: usize,
}

impl<R: BufRead> Read for Lines<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if mem::take(&mut self.after_return) && self.text.fill_buf()?.starts_with(b"\n") {
            self.text.consume(1);
        }
        if self.record.len() > self.max_record {
            return Ok(0);
        }
        let text = self.text.fill_buf()?;
        let text = &text[..text.len().min(out.len())];
        let end = text.iter().position(|byte| matches!(byte, b'\r' | b'\n'));
        let len = end.map_or(text.len(), |end| end + 1);
        out[..len].copy_from_slice(&text[..len]);
        if let Some(end) = end {
            self.after_return = mem::replace(&mut out[end], b'\n') == b'\r';
            self.ended += 1;
        }
        if !(self.record.is_empty() && end == Some(0)) {
            self.record.extend_from_slice(&out[..len]);
        }
        self.text.consume(len);
        Ok(len)
    }
}

pub(super) struct Records<R> {
    parser: csv::Reader<Lines<R>>,
    record: csv::ByteRecord,
    separator: u8,
}

impl<R: BufRead> Records<R> {
    pub fn new(text: R, separator: u8, max_record: usize) -> Self {
        let lines = Lines { text, after_return: false, ended: 0, record: Vec::new(), max_record };
        let mut parser = csv::ReaderBuilder::new();
        parser.delimiter(separator).has_headers(false).flexible(true);
        Self { parser: parser.from_reader(lines), record: csv::ByteRecord::new(), separator }
    }

    fn read(&mut self) -> Result<Option<Row>> {
        loop {
            self.parser.get_mut().record.clear();
            if !self.parser.read_byte_record(&mut self.record).map_err(io::Error::from)? {
                return Ok(None);
            }
            let Lines { ended, record: text, max_record, .. } = self.parser.get_ref();
            let breaks = text.iter().filter(|&&byte| byte == b'\n').count() as u64;
            // A run of spaces is one separator.
            let cells =
                self.record.iter().filter(|cell| self.separator != b' ' || !cell.is_empty());
            let cells = cells.map(|cell| unicode(cell).trim().into()).collect();
            let row = Row { line: ended + 1 - breaks, last_line: *ended, cells };
            if text.len() > *max_record {
                let limit = format!("the limit (`max_row_bytes`) of {max_record} bytes");
                return Err(row.error(format!("a quote is left open, or the row is over {limit}")));
            }
            if self.record.iter().any(|cell| cell.contains(&b'\n') && !is_quoted_in(text, cell)) {
                return Err(row.error("a quote is left open, and takes in the lines below it"));
            }
            if row.cells.len() > 1 || !text.trim_ascii().is_empty() {
                return Ok(Some(row));
            }
        }
    }
}

impl<R: BufRead> Iterator for Records<R> {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Result<Row>> {
        self.read().transpose()
    }
}

/// What is not UTF-8 was most likely saved by Windows.
fn unicode(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| WINDOWS_1252.decode(bytes).0, Into::into)
}

/// The parser forgives a stray quote, which would silently join rows.
fn is_quoted_in(text: &[u8], cell: &[u8]) -> bool {
    let cell = String::from_utf8_lossy(cell.trim_ascii_end()).replace('"', "\"\"");
    let text = String::from_utf8_lossy(text);
    text.split_once(&format!("\"{cell}"))
        .is_some_and(|(_, rest)| rest.trim_start().starts_with('"'))
}
