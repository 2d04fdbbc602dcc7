//! The results as a table, or as JSON.

use bitgrad_cpu::{FmaPeak, Isa};

use crate::Options;

pub struct Row {
    pub group: &'static str,
    pub shape: String,
    pub isa: Isa,
    pub kernel: &'static str,
    /// Choosing the kernel and repacking its constants, once.
    pub setup_seconds: f64,
    /// Of the fastest run, from which the rates follow.
    pub seconds: f64,
    /// What is held against peers, whose figures are medians too.
    pub median_seconds: f64,
    /// MACs a second.
    pub rate: f64,
    /// The f32 FMA peak while this row ran, in MACs a second.
    pub peak: f64,
    /// The bytes of the operands and results, a second.
    pub bandwidth: f64,
}

impl Row {
    fn times_peak(&self) -> f64 {
        self.rate / self.peak
    }
}

/// The rows of each group on each instruction set, in order of appearance.
pub fn sections(rows: Vec<Row>) -> Vec<Vec<Row>> {
    let mut sections: Vec<Vec<Row>> = Vec::new();
    for row in rows {
        match sections.iter_mut().find(|it| (it[0].group, it[0].isa) == (row.group, row.isa)) {
            Some(section) => section.push(row),
            None => sections.push(vec![row]),
        }
    }
    sections
}

fn geometric_mean(rows: &[Row], figure: fn(&Row) -> f64) -> f64 {
    (rows.iter().map(|row| figure(row).ln()).sum::<f64>() / rows.len() as f64).exp()
}

pub fn print_table(sections: &[Vec<Row>], options: &Options) {
    let peak = sections.iter().flatten().map(|row| row.peak).fold(0.0, f64::max);
    let isa = FmaPeak::detect().isa().name();
    println!("f32 FMA peak ({isa}, one thread): {:.1} GMAC/s at best", peak / 1e9);
    let check = if options.checked { "checked" } else { "NOT checked" };
    println!(
        "Fastest runs on {} thread(s); results {check} against the reference.",
        options.threads
    );
    for rows in sections {
        let title = format!("{}, {}", rows[0].group, rows[0].isa.name());
        if rows[0].rate == 0.0 {
            print_bandwidths(&title, rows);
            continue;
        }
        println!("\n{title:<44} {:>10} {:>8} {:>7}  kernel", "time (µs)", "GMAC/s", "x peak");
        for row @ Row { shape, kernel, .. } in rows {
            let (micros, rate, multiple) = (row.seconds * 1e6, row.rate / 1e9, row.times_peak());
            println!("  {shape:<42} {micros:>10.1} {rate:>8.1} {multiple:>7.2}  {kernel}");
        }
        if rows.len() > 1 {
            let rate = geometric_mean(rows, |row| row.rate) / 1e9;
            let multiple = geometric_mean(rows, Row::times_peak);
            println!("  {:<53} {rate:>8.1} {multiple:>7.2}", "geometric mean");
        }
    }
}

fn print_bandwidths(title: &str, rows: &[Row]) {
    println!("\n{title:<44} {:>10} {:>8}  kernel", "time (µs)", "GB/s");
    for Row { shape, seconds, bandwidth, kernel, .. } in rows {
        println!("  {shape:<42} {:>10.1} {:>8.1}  {kernel}", seconds * 1e6, bandwidth / 1e9);
    }
}

/// All names are this program's own plain ASCII, which Rust and JSON quote alike.
pub fn print_json(sections: &[Vec<Row>], options: &Options) {
    let row = |row: &Row| {
        object(&[
            ("shape", format!("{:?}", row.shape)),
            ("kernel", format!("{:?}", row.kernel)),
            ("setup_seconds", row.setup_seconds.to_string()),
            ("seconds", row.seconds.to_string()),
            ("median_seconds", row.median_seconds.to_string()),
            ("gmacs_per_second", format!("{:.3}", row.rate / 1e9)),
            ("peak_gmacs_per_second", format!("{:.3}", row.peak / 1e9)),
            ("gigabytes_per_second", format!("{:.3}", row.bandwidth / 1e9)),
            ("times_peak", format!("{:.4}", row.times_peak())),
        ])
    };
    let section = |rows: &Vec<Row>| {
        object(&[
            ("group", format!("{:?}", rows[0].group)),
            ("isa", format!("{:?}", rows[0].isa.name())),
            ("mean_times_peak", format!("{:.4}", geometric_mean(rows, Row::times_peak))),
            ("rows", array(rows.iter().map(row))),
        ])
    };
    let report = object(&[
        ("peak_isa", format!("{:?}", FmaPeak::detect().isa().name())),
        ("threads", options.threads.to_string()),
        ("checked", options.checked.to_string()),
        ("groups", array(sections.iter().map(section))),
    ]);
    println!("{report}");
}

fn object(fields: &[(&str, String)]) -> String {
    let fields: Vec<_> = fields.iter().map(|(name, value)| format!("{name:?}: {value}")).collect();
    format!("{{{}}}", fields.join(", "))
}

fn array(items: impl Iterator<Item = String>) -> String {
    format!("[\n{}]", items.collect::<Vec<_>>().join(",\n"))
}
