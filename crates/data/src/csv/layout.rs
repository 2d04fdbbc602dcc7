//! Working out, from the head of a file, its separator, its header and where its data starts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use bitgrad_autograd::{Error, Result};

use super::number::{is_missing, is_number, proven_mark};
use super::records::{Records, Row};
use super::{Csv, Header};
use crate::file::damaged;

/// In order of preference.
const SEPARATORS: [u8; 5] = *b",;\t| ";

#[derive(Debug)]
pub(super) struct Layout {
    pub separator: u8,
    /// Every line below this one is data.
    pub last_skipped: u64,
    /// The name and position of each column that is read.
    pub columns: Vec<(String, usize)>,
    /// The cells of a row, and how many empty ones may follow them.
    pub width: usize,
    padded_widths: [usize; 2],
    pub decimal_mark: Option<char>,
}

impl Layout {
    /// `head` is the whole file if `complete`.
    pub fn detect(options: &Csv, head: &[u8], complete: bool) -> Result<Self> {
        let declared = match head {
            [b's', b'e', b'p', b'=', separator, b'\r' | b'\n', ..] => Some(*separator),
            _ => None,
        };
        let given = options.separator.or(declared);
        let mut splits = Vec::new();
        for separator in given.map_or(SEPARATORS.to_vec(), |separator| vec![separator]) {
            let records = Records::new(head, separator, options.max_row_bytes);
            let mut rows: Vec<_> = records.skip(declared.iter().len()).collect();
            if !complete && rows.len() > 1 {
                rows.pop();
            }
            let error = rows.iter().find_map(|row| row.as_ref().err().cloned());
            let rows = rows.into_iter().map_while(Result::ok).filter(|row| !row.is_empty());
            splits.push(Split::new(separator, rows.collect(), error));
        }
        let wanted = options.columns.as_deref().unwrap_or_default();
        // The first of equals wins.
        let best = splits.iter().min_by_key(|split| Reverse(split.score(wanted)));
        let best = best.expect("a separator was tried");
        let Some(first) = best.rows.first() else { return Err(best.no_data()) };
        if first.cells.iter().any(|cell| cell.contains(['\0', '\x01', '\x1a'])) {
            return Err(damaged("this is not text in UTF-8, UTF-16 or Windows-1252"));
        }
        let mut layout = match &options.columns {
            Some(wanted) => best.by_name(wanted)?,
            None => best.whole(options.header)?,
        };
        layout.last_skipped = layout.last_skipped.max(declared.is_some().into());
        let data = best.rows.iter().filter(|row| row.line > layout.last_skipped);
        let mut cells =
            data.flat_map(|row| layout.columns.iter().filter_map(|&(_, at)| row.cells.get(at)));
        layout.decimal_mark =
            options.decimal_mark.or_else(|| cells.find_map(|cell| proven_mark(cell)));
        Ok(layout)
    }

    /// A row with a cell too many or too few has its values under the wrong names.
    pub fn check_width(&self, row: &Row) -> Result<()> {
        let len = row.cells.len();
        let padded = len > self.width && self.padded_widths.contains(&len);
        if len == self.width || padded && row.filled().len() <= self.width {
            return Ok(());
        }
        let separator = char::from(self.separator);
        Err(row.error(format!(
            "expected {} cells separated by {separator:?}, but found {len}",
            self.width
        )))
    }
}

/// The head of the file, as one separator divides it.
struct Split {
    separator: u8,
    rows: Vec<Row>,
    /// What ended the rows early.
    error: Option<Error>,
    /// The most common number of cells.
    width: usize,
}

impl Split {
    fn new(separator: u8, rows: Vec<Row>, error: Option<Error>) -> Self {
        let mut counts = BTreeMap::<usize, (bool, usize)>::new();
        for row in &rows {
            let (numeric, count) = counts.entry(row.cells.len()).or_default();
            *numeric |= row.cells.iter().any(|cell| is_number(cell));
            *count += 1;
        }
        let width =
            counts.into_iter().max_by_key(|&(_, count)| count).map_or(0, |(width, _)| width);
        Self { separator, rows, error, width }
    }

    /// How many names are found, then the share of the data's cells that are numbers in place.
    fn score(&self, wanted: &[String]) -> (usize, usize) {
        let comma_on_top = self.rows.first().is_some_and(|row| row.cells.concat().contains(','));
        let (found, start, width) = match self.header(wanted) {
            Some((found, at)) => (found, at + 1, self.rows[at].filled().len()),
            // Or one short row would turn two columns into one with a decimal comma.
            None if self.width == 1 && comma_on_top => return (0, 0),
            None => {
                (0, self.rows.iter().position(|row| self.is_typical(row)).unwrap_or(0), self.width)
            }
        };
        let in_place = |row: &&Row| (row.filled().len()..=row.cells.len()).contains(&width);
        let data = &self.rows[start..];
        let numbers =
            data.iter().filter(in_place).flat_map(Row::filled).filter(|cell| is_value(cell));
        let cells: usize = data.iter().map(|row| row.filled().len()).sum();
        (found, numbers.count() * 1000 / cells.max(1))
    }

    /// The most wanted names that any row has, and which row that is. Below a title that has them
    /// too, it is the row that is as wide as the data.
    fn header(&self, wanted: &[String]) -> Option<(usize, usize)> {
        let wanted: Vec<_> = wanted.iter().map(|name| loose(name)).collect();
        let mut best = None;
        for (at, row) in self.rows.iter().enumerate() {
            let names: Vec<_> = row.cells.iter().map(|cell| loose(cell)).collect();
            let found = wanted.iter().filter(|name| names.contains(name)).count();
            let fits = row.cells.len() == self.width;
            best = best.max(Some((found, fits, Reverse(at))));
            if found == wanted.len() && (fits || found == 0) {
                break;
            }
        }
        best.filter(|&(found, ..)| found > 0).map(|(found, _, Reverse(at))| (found, at))
    }

    fn is_typical(&self, row: &Row) -> bool {
        row.cells.len() == self.width && row.cells.iter().any(|cell| is_number(cell))
    }

    /// The columns of the data, less the empty ones at the end.
    fn filled_width(&self) -> usize {
        let typical = self.rows.iter().filter(|row| self.is_typical(row));
        typical.map(|row| row.filled().len()).max().unwrap_or(self.width)
    }

    /// The first row that is as wide as the data, which is the only one that can be a header.
    /// Of the comments that NumPy writes on top, the last may hold the names.
    fn top(&self) -> Option<&Row> {
        let widths = self.filled_width()..=self.width;
        let fits = |row: &&Row| widths.contains(&row.filled().len());
        let (comments, rest) = self.rows.split_at(self.comments());
        let top = rest.iter().find(fits);
        let commented = comments.last().filter(fits);
        top.into_iter().chain(commented).find(|row| has_names(row)).or(top)
    }

    fn comments(&self) -> usize {
        let is_comment = |cell: &String| cell == "#" || cell.starts_with("# ");
        self.rows.iter().take_while(|row| row.cells.first().is_some_and(is_comment)).count()
    }

    fn by_name(&self, wanted: &[String]) -> Result<Layout> {
        let named = self.header(wanted).map(|(_, at)| &self.rows[at]);
        let header = named.or_else(|| self.top()).unwrap_or(&self.rows[0]);
        let locate = |name: &String| {
            let at = position(header.filled(), name).map_err(|cause| header.error(cause))?;
            Ok((name.clone(), at))
        };
        let columns = wanted.iter().map(locate).collect::<Result<_>>()?;
        Ok(self.layout(header.last_line, columns, header.filled().len(), header))
    }

    fn whole(&self, header: Header) -> Result<Layout> {
        let (comments, rest) = self.rows.split_at(self.comments());
        let first = rest.first().ok_or_else(|| self.no_data())?;
        let names = match header {
            Header::Present => Some(first),
            Header::Absent => None,
            Header::Unknown => self.top().filter(|row| has_names(row)),
        };
        if let Some(row) = names {
            if let Some(at) = row.filled().iter().position(String::is_empty) {
                let cause = "has no name, so it may be a row index; name the columns to read";
                return Err(row.error(format!("column {} {cause}", at + 1)));
            }
            let columns = row.filled().iter().cloned().zip(0..).collect();
            return Ok(self.layout(row.last_line, columns, row.filled().len(), row));
        }
        if header == Header::Unknown {
            self.check_is_data(first, rest.get(1))?;
        }
        let width = self.filled_width().max(1);
        let columns = (0..width).map(|at| ((at + 1).to_string(), at)).collect();
        Ok(self.layout(comments.last().map_or(0, |row| row.last_line), columns, width, first))
    }

    /// For the first row of a file in which no names were found.
    fn check_is_data(&self, first: &Row, second: Option<&Row>) -> Result<()> {
        // Pandas numbers the columns that have no names, and keeps the numbers when some are dropped.
        let cells = first.filled().strip_prefix(&[String::new()]).unwrap_or(first.filled());
        let stands_out = second.is_some_and(|row| counts_from(row.filled()).is_none());
        let numbered = cells.is_empty()
            || counts_from(cells).is_some_and(|start| start == 0 || cells.len() > 2 && stands_out);
        if !numbered && first.cells.iter().any(|cell| is_value(cell) && !cell.is_empty()) {
            return Ok(());
        }
        let separator = char::from(self.separator);
        let shown: String = first.cells.join(&separator.to_string()).chars().take(40).collect();
        Err(first.error(match self.filled_width() {
            width if first.filled().len() != width => format!(
                "{shown:?} is no header for rows of {width} cells separated by {separator:?}; \
                 remove it, name the columns, or set `separator`"
            ),
            _ if numbered => {
                format!("{shown:?} may be a header or data; set `header` or `headerless`")
            }
            _ => format!("{shown:?} is neither numbers nor names; correct it, or set `header`"),
        }))
    }

    fn layout(
        &self,
        last_skipped: u64,
        columns: Vec<(String, usize)>,
        width: usize,
        top: &Row,
    ) -> Layout {
        let (separator, padded_widths) = (self.separator, [top.cells.len(), self.width]);
        Layout { separator, last_skipped, columns, width, padded_widths, decimal_mark: None }
    }

    fn no_data(&self) -> Error {
        self.error.clone().unwrap_or_else(|| damaged(NO_DATA))
    }
}

pub(super) const NO_DATA: &str = "there are no rows of numbers";

/// The first of the cells, if they are integers that go up in steps of one.
fn counts_from(cells: &[String]) -> Option<u32> {
    let start: u32 = cells.first()?.parse().ok()?;
    let counts = cells.iter().zip(u64::from(start)..).all(|(cell, n)| *cell == n.to_string());
    counts.then_some(start)
}

fn is_value(cell: &str) -> bool {
    is_number(cell) || is_missing(cell)
}

/// Whether most cells are different words, and none is a number. `?`, `-` and `1%` are not words.
fn has_names(row: &Row) -> bool {
    let is_word =
        |cell: &&String| loose(cell).starts_with(char::is_alphabetic) && !is_missing(cell);
    let words: BTreeSet<_> = row.cells.iter().filter(is_word).collect();
    words.len() * 2 > row.filled().len() && !row.cells.iter().any(|cell| is_number(cell))
}

/// Where a name is: as written, or else apart from its case and the way its words are joined.
pub(super) fn position(names: &[String], name: &str) -> Result<usize, String> {
    let matching = |same: &dyn Fn(&str) -> bool| -> Vec<usize> {
        (0..names.len()).filter(|&at| same(&names[at])).collect()
    };
    let mut found = matching(&|other| other == name.trim());
    if found.is_empty() {
        found = matching(&|other| loose(other) == loose(name));
    }
    match found[..] {
        [at] => Ok(at),
        [first, second, ..] => {
            Err(format!("columns {} and {} are both {name:?}", first + 1, second + 1))
        }
        [] => {
            const SHOWN: usize = 30;
            let more = if names.len() > SHOWN { " and more" } else { "" };
            Err(format!(
                "there is no column {name:?} among {:?}{more}",
                &names[..names.len().min(SHOWN)]
            ))
        }
    }
}

/// NumPy puts `# ` in front of a header.
fn loose(name: &str) -> String {
    let name = name.trim().trim_start_matches("# ").to_lowercase();
    name.replace(|c: char| c.is_whitespace() || c == '_', "")
}
