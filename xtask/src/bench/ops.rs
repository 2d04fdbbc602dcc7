//! `cargo xtask bench-ops`.

use std::fs;
use std::process::Command;

use super::figures::{US, digits, spelled};
use super::page::with_section;
use super::peers::Peer;
use super::session::{hardware, median};
use super::tables::table;
use super::worker::Worker;
use crate::{Result, shell};

const SIDE: usize = 512;

/// The ops that both workers know. Those of [`WITHOUT_GRADIENT`] have only a forward row.
const OPS: &str = "add multiply divide scale add-row multiply-column select sqrt exp log relu \
    sigmoid tanh sum sum-axis-0 sum-axis-1 max-axis-0 max-axis-1 variance argmax softmax \
    log-softmax layer-norm cross-entropy transpose concat gather cast-f16 cast-i32 matmul \
    convolution max-pool average-pool upsample random-uniform random-normal random-normal-one \
    add-f64 multiply-column-f64 exp-f64 tanh-f64 relu-f64 sum-axis-0-f64 sum-axis-1-f64 \
    softmax-f64 transpose-f64 cast-f32-f64 matmul-f64 convolution-f64";

const WITHOUT_GRADIENT: [&str; 3] = ["argmax", "cast-i32", "random"];

/// How far the checksums of the two sides may part.
const TOLERANCE: f64 = 1e-5;

/// Has glibc keep PyTorch's freed buffers, as bitgrad keeps its own. Otherwise they may go back to
/// the system, and its times are those of page faults.
const KEEP_MEMORY: [(&str, &str); 2] =
    [("MALLOC_MMAP_THRESHOLD_", "33554432"), ("MALLOC_TRIM_THRESHOLD_", "1073741824")];

#[derive(clap::Args)]
pub struct Options {
    /// Runs only the ops whose name contains this text, and leaves the page alone.
    filter: Option<String>,
    /// Holds both sides to this instruction set, such as avx2, and leaves the page alone.
    #[arg(long)]
    isa: Option<String>,
    /// How many turns each side gets. A figure is their median.
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The least milliseconds of a turn.
    #[arg(long, default_value_t = 10)]
    millis: u64,
}

/// An op or its gradient. The ratio is the median of those of neighbouring turns.
struct Timing {
    seconds: [f64; 2],
    ratio: f64,
}

pub fn run(options: &Options) -> Result {
    let wanted = |op: &&str| options.filter.as_ref().is_none_or(|text| op.contains(text));
    let ops: Vec<&str> = OPS.split_whitespace().filter(wanted).collect();
    if ops.is_empty() {
        return Err(format!("no op has such a name; they are {OPS}").into());
    }
    let mut ours = Command::new(shell::benchmark("bench-ops")?);
    ours.envs(options.isa.iter().map(|isa| ("BITGRAD_ISA", isa)));
    let isa = shell::output(Command::new(ours.get_program()).arg("--isa").args(&options.isa))?;
    let mut torch = Peer::TorchOps.command(isa.trim())?;
    let mut workers = [Worker::start(&mut ours, 1)?, Worker::start(torch.envs(KEEP_MEMORY), 1)?];

    let (hardware, mut rows) = (hardware(), Vec::new());
    for op in ops {
        let has_gradient = !WITHOUT_GRADIENT.iter().any(|start| op.starts_with(start));
        let kinds = ["forward"].into_iter().chain(has_gradient.then_some("gradient"));
        let timings = kinds.map(|kind| measure(&mut workers, kind, op, options));
        rows.push((op, timings.collect::<Result<Vec<_>>>()?));
    }
    let (isa, rounds) = (spelled(isa.trim()), options.rounds);
    let report = format!("{}\n{hardware}. {isa}, {rounds} turn(s).\n", report(&rows));
    print!("{report}");
    if options.filter.is_none() && options.isa.is_none() {
        let file = shell::root().join("docs/benchmarks-ops.md");
        fs::write(&file, with_section(&fs::read_to_string(&file)?, "ops", &report)?)?;
    }
    Ok(())
}

fn measure(workers: &mut [Worker; 2], kind: &str, op: &str, options: &Options) -> Result<Timing> {
    let mut ask = |kind: &str| -> Result<[f64; 2]> {
        let request = format!("{kind} {op} 1 {SIDE}");
        let [ours, torch] = workers.each_mut().map(|worker| worker.ask(&request, options.millis));
        Ok([ours?[US], torch?["PyTorch"]])
    };
    // The generators differ, so random numbers cannot agree.
    let [ours, torch] = ask(&format!("{kind}-check"))?;
    let agree = (ours - torch).abs() <= TOLERANCE * torch;
    if !agree && !op.starts_with("random") {
        return Err(format!("{op}, {kind}: the checksums are {ours} and PyTorch's {torch}").into());
    }
    let turns = (0..options.rounds).map(|_| ask(kind)).collect::<Result<Vec<_>>>()?;
    Ok(Timing {
        seconds: [0, 1].map(|side| median(turns.iter().map(|turn| turn[side]).collect())),
        ratio: median(turns.iter().map(|[ours, torch]| ours / torch).collect()),
    })
}

fn report(rows: &[(&str, Vec<Timing>)]) -> String {
    let (mut lines, mut logarithms, mut misses) = (Vec::new(), Vec::new(), 0);
    for (op, timings) in rows {
        let (mut line, limit) = (vec![op.to_string()], if op.ends_with("f64") { 3.0 } else { 1.5 });
        for &Timing { seconds, ratio } in timings {
            line.extend(seconds.map(|seconds| digits(seconds * 1e6)));
            line.push(if ratio > limit {
                format!("**{ratio:.2}**")
            } else {
                format!("{ratio:.2}")
            });
            logarithms.push(ratio.ln());
            misses += usize::from(ratio > limit);
        }
        lines.push(line);
    }
    let header = ["Microseconds", US, "PyTorch", "Ratio", "With gradient", "PyTorch", "Ratio"];
    let (count, sum) = (logarithms.len(), logarithms.iter().sum::<f64>());
    format!(
        "{}\nThe geometric mean of the {count} ratios is **{:.2}**. Over their limit, in bold: {misses}.\n",
        table(&header, lines),
        (sum / count as f64).exp()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_has_its_limit_and_the_mean_is_geometric() {
        let timing = |ratio| Timing { seconds: [ratio * 1e-5, 1e-5], ratio };
        let text = report(&[("a", vec![timing(2.0), timing(0.25)]), ("b-f64", vec![timing(2.0)])]);
        assert_eq!(text.matches("**2.00**").count(), 1, "{text}");
        assert!(text.ends_with("3 ratios is **1.00**. Over their limit, in bold: 1.\n"), "{text}");
    }
}
