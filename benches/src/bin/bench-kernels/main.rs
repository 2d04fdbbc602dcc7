//! Times the CPU kernels against the f32 FMA peak. `cargo xtask bench-kernels --help` describes
//! the options.

#![forbid(unsafe_code)]

mod case;
mod float;
mod float_binary;
#[cfg(feature = "cuda")]
mod gpu;
mod measure;
mod packed;
mod passes;
mod report;

use std::process::ExitCode;
use std::time::Duration;

use bitgrad_benches::{Result, exit_code};
use bitgrad_cpu::{Cpu, Isa};

use case::Case;

/// One file of rows per family of kernels.
#[rustfmt::skip]
const FAMILIES: &[fn() -> Result<Vec<Case>>] = &[
    packed::cases,
    float::cases,
    float_binary::cases,
    passes::cases,
];

struct Options {
    filter: String,
    cpus: Vec<Cpu>,
    threads: usize,
    duration: Duration,
    checked: bool,
    json: bool,
    /// What measures and prints the rows.
    run: fn(&Self) -> Result,
}

impl Options {
    fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Self> {
        let mut options = Self {
            filter: String::new(),
            cpus: Vec::new(),
            threads: 1,
            duration: Duration::from_millis(300),
            checked: true,
            json: false,
            run,
        };
        while let Some(argument) = arguments.next() {
            let mut value = || arguments.next().ok_or(format!("{argument} needs a value"));
            match argument.as_str() {
                "--isa" => {
                    let name = value()?;
                    let cpu = Cpu::all().find(|cpu| cpu.isa().name() == name);
                    options.cpus.push(cpu.ok_or(format!("this processor has no {name}"))?);
                }
                "--threads" => options.threads = value()?.parse::<usize>()?.max(1),
                "--millis" => options.duration = Duration::from_millis(value()?.parse()?),
                "--unchecked" => options.checked = false,
                #[cfg(feature = "cuda")]
                "--gpu" => options.run = gpu::run,
                "--json" => options.json = true,
                _ if argument.starts_with('-') => Err(format!("unknown option {argument}"))?,
                _ => options.filter = argument,
            }
        }
        if options.cpus.is_empty() {
            options.cpus.extend(Cpu::all().filter(|cpu| cpu.isa() != Isa::Reference));
        }
        Ok(options)
    }
}

fn run(options: &Options) -> Result {
    let mut rows = Vec::new();
    for family in FAMILIES {
        for case in family()?.iter().filter(|case| case.title().contains(&options.filter)) {
            let measured = measure::case(case, options);
            rows.extend(measured.map_err(|error| format!("{}: {error}", case.title()))?);
        }
    }
    if rows.is_empty() {
        return Err(format!("no row's name contains {:?}", options.filter).into());
    }
    let sections = report::sections(rows);
    if options.json {
        report::print_json(&sections, options);
    } else {
        report::print_table(&sections, options);
    }
    Ok(())
}

fn main() -> ExitCode {
    // Kernels run inside the pool, as they do in a plan.
    exit_code(Options::parse(std::env::args().skip(1)).and_then(|options| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(options.threads).build()?;
        pool.install(|| (options.run)(&options))
    }))
}
