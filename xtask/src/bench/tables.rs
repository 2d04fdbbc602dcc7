//! A report as Markdown tables, aligned so that a terminal can show them too.

use super::figures::{Figure, PROCESSES, Report, Topic, US, distinct, spelled};
use crate::Result;

/// The name that the page knows a section by, and how its text is made. That is empty if the
/// report has no figure for it.
type Section = (&'static str, fn(&Report) -> String);

pub const SECTIONS: &[Section] = &[
    ("models", |report| comparisons(report, Topic::Models)),
    ("threads", threads),
    ("growth", growth),
    ("peaks", peaks),
    ("convolutions", |report| comparisons(report, Topic::Convolutions)),
    ("hardware", |report| {
        format!("{}. Each time is the median of {} turn(s).\n", report.hardware, report.rounds)
    }),
];

pub fn print(report: &Report, json: bool) -> Result {
    let text =
        if json { report.to_json()? } else { joined(SECTIONS.iter().map(|it| it.1(report))) };
    print!("{text}");
    Ok(())
}

pub fn ratio(larger: &Figure, smaller: &Figure) -> String {
    format!("{:.1}x", larger.value / smaller.value)
}

fn joined(parts: impl Iterator<Item = String>) -> String {
    parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

/// A table for each instruction set, with a line for each peer.
fn comparisons(report: &Report, topic: Topic) -> String {
    joined(report.instruction_sets().into_iter().map(|isa| {
        let mut lines = Vec::new();
        for ours in report.ours(topic).into_iter().filter(|ours| ours.isa == isa) {
            let mut start = vec![ours.title.clone(), ours.threads.to_string(), ours.text()];
            let peers = report.peers(ours);
            for peer in &peers {
                let start = std::mem::replace(&mut start, vec![String::new(); 3]);
                lines
                    .push([start, vec![peer.who.clone(), peer.text(), ratio(peer, ours)]].concat());
            }
            lines.extend(peers.is_empty().then_some(start));
        }
        table(
            &[&format!("On {}", spelled(isa)), "Threads", US, "Peer", "Its figure", "Ratio"],
            lines,
        )
    }))
}

fn threads(report: &Report) -> String {
    by_instruction_set(report, Topic::Models, "Two threads (two processes) against one", |ours| {
        let with = |threads| report.row(ours).find(|it| it.who == US && it.threads == threads);
        let (one, apart) = (with(1)?.value, report.row(ours).find(|it| it.variant == PROCESSES)?);
        Some(format!("{:.2}x ({:.2}x)", one / with(2)?.value, one / apart.value))
    })
}

fn peaks(report: &Report) -> String {
    by_instruction_set(report, Topic::Peaks, "Times the f32 FMA peak", |ours| Some(ours.text()))
}

fn by_instruction_set(
    report: &Report,
    topic: Topic,
    heading: &str,
    cell: impl Fn(&Figure) -> Option<String>,
) -> String {
    let all = report.ours(topic);
    let line = |title: &str| {
        let cells = all.iter().filter(|ours| ours.title == title).map(|ours| cell(ours));
        [Some(title.into())].into_iter().chain(cells).collect()
    };
    let lines =
        distinct(all.iter().map(|ours| &*ours.title)).into_iter().filter_map(line).collect();
    let isas = report.instruction_sets().into_iter().map(spelled);
    table(&[heading].into_iter().chain(isas).collect::<Vec<_>>(), lines)
}

fn growth(report: &Report) -> String {
    let figures = report.figures.iter().filter(|figure| figure.topic == Topic::Growth);
    let variants = distinct(figures.map(|figure| &*figure.variant));
    let line = |base: &Figure| {
        let grown = report.row(base).skip(1).map(|grown| ratio(grown, base));
        [base.title.clone(), spelled(&base.isa).into(), base.text()]
            .into_iter()
            .chain(grown)
            .collect()
    };
    let lines = report.ours(Topic::Growth).into_iter().map(line).collect();
    table(&[&["QuickNet", "On"], &variants[..]].concat(), lines)
}

/// Leaves out the columns that no line reaches, and aligns those of figures to the right.
pub fn table(header: &[&str], lines: Vec<Vec<String>>) -> String {
    let Some(columns) = lines.iter().map(Vec::len).max() else { return String::new() };
    let mut text = vec![String::from("|"); lines.len() + 2];
    for (column, heading) in header.iter().enumerate().take(columns) {
        let cells: Vec<&str> =
            lines.iter().map(|line| line.get(column).map_or("", |it| it)).collect();
        let width = cells.iter().chain([heading]).map(|cell| cell.len()).max().unwrap_or(0);
        let is_figure = cells.iter().any(|cell| cell.starts_with(|c: char| c.is_ascii_digit()));
        let rule = if is_figure { format!("{:->width$}", ":") } else { "-".repeat(width) };
        for (line, cell) in text.iter_mut().zip([*heading, &rule].into_iter().chain(cells)) {
            *line +=
                &if is_figure { format!(" {cell:>width$} |") } else { format!(" {cell:width$} |") };
        }
    }
    text.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    use super::super::figures::Unit;
    use super::*;

    #[test]
    fn each_peer_is_shown_with_its_best_options() {
        let figure = |(who, threads, value): (&str, usize, f64)| Figure {
            topic: Topic::Models,
            title: "Net".into(),
            variant: String::new(),
            isa: "avx2".into(),
            threads,
            who: who.into(),
            unit: Unit::Seconds,
            value,
        };
        let figures = [
            (US, 1, 0.004),
            (US, 2, 0.0025),
            ("A (x)", 1, 0.2),
            ("A (y)", 1, 0.03),
            ("B", 1, 0.01),
        ];
        let mut figures = Vec::from(figures.map(figure));
        figures.push(Figure { variant: PROCESSES.into(), ..figure((US, 1, 0.002)) });
        let report = Report { hardware: "H".into(), rounds: 1, figures };
        let report: Report = serde_json::from_str(&report.to_json().unwrap()).unwrap();
        let expected = "\
| On AVX2 | Threads | bitgrad | Peer  | Its figure | Ratio |
| ------- | ------: | ------: | ----- | ---------: | ----: |
| Net     |       1 | 4.00 ms | B     |    10.0 ms |  2.5x |
|         |         |         | A (y) |    30.0 ms |  7.5x |
";
        assert_eq!(comparisons(&report, Topic::Models), expected);
        assert!(threads(&report).ends_with(" 1.60x (2.00x) |\n"));
        assert_eq!(growth(&report), "");
    }
}
