//! Names in CSV files.

use bitgrad_ir::Printable;

/// A name may come from a file. A spreadsheet takes what follows an apostrophe as text, and
/// not as a formula. Where it splits cells at semicolons, one may start after each of those too.
pub fn as_text(name: &str) -> String {
    let guarded = |cell: &str| {
        let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']);
        format!("{}{}", if is_formula { "'" } else { "" }, Printable(cell))
    };
    name.split(';').map(guarded).collect::<Vec<_>>().join(";")
}
