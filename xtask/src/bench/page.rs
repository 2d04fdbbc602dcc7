//! `cargo xtask bench-page`.

use std::fs;

use super::figures::Report;
use super::session::{Effort, Session};
use super::{chart, rows, tables};
use crate::{Result, shell};

const END: &str = "<!-- end -->";

#[derive(clap::Args)]
pub struct Options {
    /// Measures nothing, and draws the page from the figures in docs/benchmarks.json.
    #[arg(long, conflicts_with_all = ["rounds", "millis"])]
    redraw: bool,
    #[command(flatten)]
    effort: Effort,
}

pub fn run(options: &Options) -> Result {
    let file = |extension| shell::root().join("docs/benchmarks").with_extension(extension);
    if !options.redraw {
        let rows: Vec<_> =
            [rows::models(), rows::peaks(), rows::convolutions()].into_iter().flatten().collect();
        fs::write(file("json"), Session::new(&[], true, options.effort)?.run(&rows)?.to_json()?)?;
    }
    let report: Report = serde_json::from_slice(&fs::read(file("json"))?)?;
    let mut page = fs::read_to_string(file("md"))?;
    for (name, section) in tables::SECTIONS {
        page = with_section(&page, name, &section(&report))?;
    }
    fs::write(file("md"), page)?;
    fs::write(file("svg"), chart::svg(&report))?;
    tables::print(&report, false)
}

/// Replaces what stands between a section's marker and the next end marker.
pub fn with_section(page: &str, name: &str, text: &str) -> Result<String> {
    let marker = format!("<!-- {name} -->");
    let (before, rest) = page.split_once(&marker).ok_or(format!("the page has no {marker}"))?;
    let (_, after) = rest.split_once(END).ok_or(format!("{marker} has no {END}"))?;
    Ok(format!("{before}{marker}\n\n{text}\n{END}{after}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_page_and_its_chart_show_the_stored_figures() {
        let read = |name| fs::read_to_string(shell::root().join("docs").join(name)).unwrap();
        let report: Report = serde_json::from_str(&read("benchmarks.json")).unwrap();
        let page = read("benchmarks.md");
        for (name, section) in tables::SECTIONS {
            assert_eq!(with_section(&page, name, &section(&report)).unwrap(), page, "{name}");
        }
        assert_eq!(chart::svg(&report), read("benchmarks.svg"));
    }
}
