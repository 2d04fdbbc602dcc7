//! A summary as text.

use std::collections::BTreeMap;
use std::fmt;

use bitgrad_ir::Printable;
use tabled::builder::Builder;
use tabled::settings::object::Columns;
use tabled::settings::style::HorizontalLine;
use tabled::settings::{Alignment, Padding, Style};

use super::{LayerSummary, Summary};

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = self.total();
        let widths = |counts: &BTreeMap<u32, u64>, what: &str| {
            counts.keys().map(|bits| format!("{bits}-bit {what}")).collect::<Vec<_>>()
        };
        let titles =
            |titles: &[&str]| titles.iter().map(|&title| title.to_string()).collect::<Vec<_>>();
        let header = [
            titles(&["Layer", "Output", "Input bits"]),
            widths(&total.weights, "weights"),
            titles(&["Bytes"]),
            widths(&total.macs, "MACs"),
            titles(&["Kernel"]),
        ]
        .concat();
        let mut rows = vec![header];
        rows.extend(self.layers().iter().chain([&total]).map(|layer| cells(layer, &total)));

        write_table(f, rows)?;

        let sum = |counts: &BTreeMap<u32, u64>| {
            counts.values().fold(0u64, |sum, &count| sum.saturating_add(count))
        };
        let (as_floats, macs) = (sum(&total.weights).saturating_mul(4), sum(&total.macs));
        writeln!(
            f,
            "\nParameters: {} ({} trainable)",
            grouped(total.parameters),
            grouped(total.trainable)
        )?;
        writeln!(
            f,
            "File size:  {} ({} bytes); as f32 the weights would take {}",
            size(self.file_bytes()),
            grouped(self.file_bytes()),
            size(as_floats)
        )?;
        if !self.axis_sizes().is_empty() {
            let sizes =
                self.axis_sizes().iter().map(|(axis, size)| format!("{} {size}", printable(axis)));
            writeln!(f, "Open sizes: shown at {}", sizes.collect::<Vec<_>>().join(", "))?;
        }
        write!(f, "MACs:       {}", grouped(macs))?;
        total.macs.iter().filter(|_| macs > 0).try_for_each(|(bits, &count)| {
            write!(f, ", {:.1}% {bits}-bit", 100.0 * count as f64 / macs as f64)
        })
    }
}

/// With a rule below the header and above the total. All columns are numbers but the first two and
/// the last.
fn write_table(f: &mut fmt::Formatter<'_>, rows: Vec<Vec<String>>) -> fmt::Result {
    let mut table = Builder::from(rows).build();
    let (total, last) = (table.count_rows() - 1, table.count_columns() - 1);
    let rules = [1, total].map(|row| (row, HorizontalLine::new('-')));
    table.with(Style::empty().horizontals(rules)).with(Padding::new(0, 2, 0, 0));
    table
        .modify(Columns::last(), Padding::zero())
        .modify(Columns::new(2..last), Alignment::right());
    table.to_string().lines().try_for_each(|line| writeln!(f, "{}", line.trim_end()))
}

fn cells(layer: &LayerSummary, total: &LayerSummary) -> Vec<String> {
    let count =
        |count: Option<u64>| count.filter(|&count| count > 0).map(grouped).unwrap_or_default();
    let by_width = |own: &BTreeMap<u32, u64>, all: &BTreeMap<u32, u64>| {
        all.keys().map(|bits| count(own.get(bits).copied())).collect::<Vec<_>>()
    };
    let shape: Vec<String> = layer.output_shape.iter().map(usize::to_string).collect();
    let mut kernel = layer.kernels.join(" + ");
    kernel.extend(layer.why_not_packed.iter().map(|why| format!(" ({})", printable(why))));
    let front =
        vec![printable(&layer.name), shape.join("x"), count(layer.input_bits.map(u64::from))];
    [
        front,
        by_width(&layer.weights, &total.weights),
        vec![count(Some(layer.bytes))],
        by_width(&layer.macs, &total.macs),
        vec![kernel],
    ]
    .concat()
}

/// Text from a file must not drive the terminal, nor stretch every row.
fn printable(text: &str) -> String {
    Printable(&text[..text.floor_char_boundary(200)]).to_string()
}

fn grouped(number: u64) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1000), number % 1000)
    }
}

fn size(bytes: u64) -> String {
    let kib = bytes as f64 / 1024.0;
    if kib < 1024.0 { format!("{kib:.2} KiB") } else { format!("{:.2} MiB", kib / 1024.0) }
}
