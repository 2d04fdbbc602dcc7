//! The subcommands and flags of `bitgrad`, read from its help.

use std::path::Path;
use std::process::Command;

use crate::{Result, shell};

pub fn lines() -> Result<Vec<String>> {
    describe(&shell::binary(&["--workspace"], "bitgrad")?, &[])
}

fn describe(program: &Path, subcommand: &[&str]) -> Result<Vec<String>> {
    let help = shell::output(Command::new(program).args(subcommand).arg("-h"))?;
    let name = [&["bitgrad"], subcommand].concat().join(" ");
    let mut lines: Vec<_> = promises(&help).iter().map(|line| format!("{name}: {line}")).collect();
    for entry in section(&help, "Commands:") {
        let next = entry.split(' ').next().unwrap_or_default();
        if next != "help" {
            lines.extend(describe(program, &[subcommand, &[next]].concat())?);
        }
    }
    Ok(lines)
}

/// What is required, then each argument and flag with its default and its values. The
/// descriptions are free to change.
fn promises(help: &str) -> Vec<String> {
    let usage = help.lines().filter_map(|line| line.strip_prefix("Usage: "));
    let mut lines: Vec<_> = usage.map(|usage| usage.replace(" [OPTIONS]", "")).collect();
    // Flags are grouped under headings of any name.
    let is_heading = |line: &&str| line.ends_with(':') && !line.starts_with(' ');
    let headings = help.lines().filter(is_heading).filter(|&heading| heading != "Commands:");
    for entry in headings.flat_map(|heading| section(help, heading)) {
        let spelling = entry.split("  ").next().unwrap_or_default();
        let tagged = |tag: &str| Some(entry.split_once(tag)?.1.split_once(']')?.0);
        lines.extend(spelling.split(", ").map(String::from));
        let flag = spelling.rsplit(", ").next().unwrap_or_default();
        lines.extend(tagged("[default: ").map(|value| format!("{flag} defaults to {value}")));
        let values = tagged("[possible values: ").into_iter().flat_map(|list| list.split(", "));
        lines.extend(values.map(|value| format!("{flag} takes {value}")));
    }
    lines
}

/// The entries under a heading. clap may put a description on the next line, further indented.
fn section(help: &str, heading: &str) -> Vec<String> {
    let mut entries: Vec<String> = Vec::new();
    let lines = help.lines().skip_while(|line| *line != heading).skip(1);
    for line in lines.take_while(|line| line.is_empty() || line.starts_with(' ')) {
        match entries.last_mut() {
            Some(last) if line.is_empty() || line.starts_with("        ") => *last += line,
            _ => entries.push(line.trim_start().into()),
        }
    }
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_defaults_and_values_are_read_in_both_layouts_under_any_heading() {
        let help = "Predicts\n\nUsage: bitgrad run [OPTIONS] <MODEL>\n\nArguments:\n  <MODEL>  A file\n\n\
            Options:\n  -o, --output <FILE>  Where, if anywhere\n      --device <DEVICE>\n          \
            Where [default: cpu] [possible values: cpu, cuda]\n\n\
            Images:\n      --pixels <RANGE>  Their range\n";
        let expected = [
            "bitgrad run <MODEL>",
            "<MODEL>",
            "-o",
            "--output <FILE>",
            "--device <DEVICE>",
            "--device <DEVICE> defaults to cpu",
            "--device <DEVICE> takes cpu",
            "--device <DEVICE> takes cuda",
            "--pixels <RANGE>",
        ];
        assert_eq!(promises(help), expected);
    }
}
