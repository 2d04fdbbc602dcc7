//! Prints the parity suite as a table: `cargo xtask parity`.

use std::process::ExitCode;

use bitgrad::Error;
use bitgrad_tests::parity::{Check, TABLES, graphs};
use bitgrad_tests::support::test_devices;
use clap::Parser;

#[derive(Parser)]
struct Options {
    /// Runs only the rows whose name or heading contains this text.
    filter: Option<String>,
    /// How many random graphs to check.
    #[arg(long, default_value_t = graphs::IN_TESTS)]
    graphs: u64,
}

fn main() -> ExitCode {
    let Options { filter, graphs: graph_count } = Options::parse();
    let chosen = |name: &str| filter.as_ref().is_none_or(|filter| name.contains(filter));
    let devices: Vec<String> = test_devices().map(|device| device.to_string()).collect();
    println!("In f32, f16 and bf16, on {}.", devices.join(", "));
    println!("A cell counts the runs that passed; `-` means that the row has nothing for it.");

    let (mut rows, mut failures) = (0, Vec::<Error>::new());
    for (heading, cases) in TABLES.iter() {
        let cases: Vec<_> =
            cases.iter().filter(|case| chosen(heading) || chosen(&case.name)).collect();
        if !cases.is_empty() {
            println!();
            print_row(heading, Check::ALL.map(|check| format!("{check:?}").to_lowercase()));
        }
        for case in cases {
            let cell = |check: Check| match check.run(case) {
                Ok(0) => "-".into(),
                Ok(runs) => format!("{runs} ok"),
                Err(error) => {
                    failures.push(error.context(format_args!("{check:?}")));
                    "FAILED".into()
                }
            };
            print_row(&format!("  {}", case.name), Check::ALL.map(cell));
            rows += 1;
        }
    }
    if chosen("random graphs") {
        let failed: Vec<Error> =
            (0..graph_count).filter_map(|seed| graphs::check(seed).err()).collect();
        println!("\nrandom graphs: {} of {graph_count} ok", graph_count - failed.len() as u64);
        failures.extend(failed);
        rows += 1;
    }

    failures.iter().for_each(|failure| println!("\n{failure}"));
    println!("\n{rows} rows, {} failures", failures.len());
    if rows > 0 && failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn print_row(name: &str, cells: [String; Check::ALL.len()]) {
    println!("{name:<48}{}", cells.map(|cell| format!("{cell:>11}")).concat());
}
