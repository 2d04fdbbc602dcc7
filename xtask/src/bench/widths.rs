//! `cargo xtask bench-widths`.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::figures::{US, digits, spelled};
use super::page::with_section;
use super::peers::Peer;
use super::session::{Effort, hardware, median};
use super::tables::table;
use super::worker::Worker;
use crate::{Result, shell};

/// An instruction set, our name for what it has of VNNI, and whether the peers can be held to that.
const ISAS: [(&str, &str, bool); 3] =
    [("avx2", "avx2-vnni", true), ("avx2", "avx2", false), ("avx512", "avx512", true)];

const SIDES: [usize; 4] = [56, 28, 14, 7];

/// QuickNet's: the side of the input, and the window's size, its stride, the inputs and the outputs.
const FLOAT_LAYERS: [(usize, [usize; 4]); 10] = [
    (224, [3, 2, 3, 16]),
    (112, [3, 2, 16, 16]),
    (56, [1, 1, 16, 64]),
    (55, [3, 2, 64, 64]),
    (28, [1, 1, 64, 128]),
    (27, [3, 2, 128, 128]),
    (14, [1, 1, 128, 256]),
    (13, [3, 2, 256, 256]),
    (7, [1, 1, 256, 512]),
    (1, [1, 1, 512, 1000]),
];

#[derive(clap::Args)]
pub struct Options {
    /// Runs only the rows whose title contains this text, and leaves the page alone.
    filter: Option<String>,
    /// Runs only this instruction set, avx2 or avx512, and leaves the page alone.
    #[arg(long)]
    isa: Option<String>,
    #[command(flatten)]
    effort: Effort,
}

/// What a product is held against.
#[derive(Clone, Copy)]
enum Rival {
    /// The faster of them, on the four convolutions.
    Peers(&'static [Peer]),
    /// A limit of the core that our worker measures, on this many rows times the large matrix.
    Limit(&'static str, usize),
    /// Our own `f32` kernels, on each of [`FLOAT_LAYERS`].
    Floats,
    /// Itself on one thread, where it has two, on the four convolutions.
    OneThread,
}

/// The title, the types of the activations and the weights, the rival, and the ratios to reach
/// without VNNI and with it.
type Row = (&'static str, &'static str, Rival, [f64; 2]);

const ROWS: [Row; 8] = [
    ("2-bit by 1-bit", "u2*bit", Rival::Peers(&[Peer::Onnx]), [1.7, 1.7]),
    ("Ternary by ternary", "ternary*ternary", Rival::Peers(&[Peer::Onnx]), [1.3, 1.3]),
    ("int8 by int8", "i8*i8", Rival::Peers(&[Peer::Onnx, Peer::OpenVinoInt8]), [0.6, 0.9]),
    ("int8 by a ternary matrix", "i8*ternary", Rival::Limit("bandwidth", 1), [0.8, 0.8]),
    ("int8 by a ternary matrix", "i8*ternary", Rival::Limit("peak", 128), [0.65, 0.65]),
    ("QuickNet's float layers in int8", "i8*i8", Rival::Floats, [1.0, 1.0]),
    ("Two threads, 2-bit by 1-bit", "u2*bit", Rival::OneThread, [1.0, 1.0]),
    ("Two threads, int8 by int8", "i8*i8", Rival::OneThread, [1.0, 1.0]),
];

/// One turn of bitgrad, and the turn of each rival that followed it.
type Round = (f64, Vec<(String, f64)>);

pub fn run(options: &Options) -> Result {
    let wanted = |row: &&Row| options.filter.as_ref().is_none_or(|text| row.0.contains(text));
    if !ROWS.iter().any(|row| wanted(&row)) {
        return Err(format!("no row has such a title; they are {:?}", ROWS.map(|row| row.0)).into());
    }
    let (program, hardware, mut report) =
        (shell::benchmark("bench-widths")?, hardware(), String::new());
    for (isa, ours, has_peers) in
        ISAS.into_iter().filter(|isa| options.isa.as_ref().is_none_or(|it| it == isa.0))
    {
        let has = shell::output(Command::new(&program).args(["--has", ours]))?;
        let [true, has_vnni] = serde_json::from_str::<[bool; 2]>(&has)? else { continue };
        let mut lines = Vec::new();
        let applies = |row: &&Row| has_peers || has_vnni && matches!(row.2, Rival::Limit(..));
        for row in ROWS.iter().filter(wanted).filter(applies) {
            lines.extend(measure(&program, (isa, ours), row, has_vnni, options.effort)?);
        }
        let title = format!("On {}{}", spelled(isa), if has_vnni { " with VNNI" } else { "" });
        let header = [&title, "Shape", "bitgrad, ms", "Against", "ms", "Ratio", "Target"];
        if !lines.is_empty() {
            report += &(table(&header, lines) + "\n");
        }
    }
    if report.is_empty() {
        return Err("these rows need AVX2 or AVX-512, and --isa names one that is present".into());
    }
    report += &format!("{hardware}. {} turn(s).\n", options.effort.rounds);
    print!("{report}");
    if options.filter.is_none() && options.isa.is_none() {
        let file = shell::root().join("docs/kernels/integer.md");
        fs::write(&file, with_section(&fs::read_to_string(&file)?, "widths", &report)?)?;
    }
    Ok(())
}

/// A row's lines of the table.
fn measure(
    program: &Path,
    (isa, our_isa): (&str, &str),
    &(title, dtypes, rival, targets): &Row,
    has_vnni: bool,
    Effort { rounds, millis }: Effort,
) -> Result<Vec<Vec<String>>> {
    let start = |threads| Worker::start(Command::new(program).env("BITGRAD_ISA", our_isa), threads);
    let mut ours = start(if matches!(rival, Rival::OneThread) { 2 } else { 1 })?;
    let mut shapes = Vec::new();
    match rival {
        Rival::Peers(_) | Rival::OneThread => {
            let of_peer = |peer: &Peer| Worker::start(&mut peer.command(isa)?, 1);
            let mut peers = match rival {
                Rival::Peers(peers) => peers.iter().map(of_peer).collect::<Result<_>>()?,
                _ => vec![start(1)?],
            };
            for side in SIDES {
                let request = format!("conv {dtypes} 1 {side}");
                let mut round = || -> Result<Round> {
                    let (seconds, mut rivals) = (ours.ask(&request, millis)?[US], Vec::new());
                    for peer in &mut peers {
                        rivals.extend(peer.ask(&request, millis)?);
                    }
                    Ok((seconds, rivals))
                };
                let rounds = (0..rounds).map(|_| round()).collect::<Result<_>>()?;
                shapes.push((format!("{side}x{side}x{}", 56 * 64 / side), rounds));
            }
        }
        Rival::Limit(limit, rows) => {
            let mut ask = |kind| ours.ask(&format!("{kind} {dtypes} {rows} 1536"), millis);
            let name = format!("The core's {limit}");
            let mut round = || Ok((ask("matrix")?[US], vec![(name.clone(), ask(limit)?[US])]));
            let rounds = (0..rounds).map(|_| round()).collect::<Result<_>>()?;
            shapes.push((format!("{rows}x1536"), rounds));
        }
        Rival::Floats => {
            for (side, [size, stride, inputs, outputs]) in FLOAT_LAYERS {
                let kind = format!("layer-{size}-{stride}-{inputs}-{outputs}");
                let mut ask = |dtypes| ours.ask(&format!("{kind} {dtypes} 1 {side}"), millis / 5);
                let mut round =
                    || Ok((ask(dtypes)?[US], vec![("f32".into(), ask("f32*f32")?[US])]));
                let rounds = (0..rounds).map(|_| round()).collect::<Result<_>>()?;
                let to =
                    if inputs == outputs { "depthwise".into() } else { format!("to {outputs}") };
                shapes.push((format!("{side}x{side}x{inputs}, {size}x{size} {to}"), rounds));
            }
        }
    }
    Ok(lines(title, &shapes, targets[usize::from(has_vnni)]))
}

/// A line for each shape, against its fastest rival, and one for the geometric mean if there are
/// several. A ratio is the median of those of neighbouring turns.
fn lines(title: &str, shapes: &[(String, Vec<Round>)], target: f64) -> Vec<Vec<String>> {
    let (mut lines, mut product) = (Vec::new(), 1.0);
    for (shape, rounds) in shapes {
        let over = |figure: &dyn Fn(&Round) -> f64| median(rounds.iter().map(figure).collect());
        let rivals = (0..rounds[0].1.len()).map(|rival| (rival, over(&|round| round.1[rival].1)));
        let (rival, seconds) = rivals.min_by(|a, b| a.1.total_cmp(&b.1)).expect("it has a rival");
        let ratio = over(&|round| round.1[rival].1 / round.0);
        let [ours, theirs] = [over(&|round| round.0), seconds].map(|time| digits(time * 1e3));
        let (title, name) = (if lines.is_empty() { title } else { "" }, &rounds[0].1[rival].0);
        let cells = [title, shape, &ours, name, &theirs, &format!("{ratio:.2}x")];
        lines.push(Vec::from(cells.map(String::from)));
        product *= ratio;
    }
    let mean = f64::powf(product, (shapes.len() as f64).recip());
    if shapes.len() > 1 {
        lines.push(["", "mean", "", "", "", &format!("{mean:.2}x")].map(String::from).into());
    }
    let verdict = format!("{target:.2}x{}", if mean < target { ", missed" } else { "" });
    lines.last_mut().expect("it has a shape").push(verdict);
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_shape_meets_its_fastest_rival_and_the_mean_is_geometric() {
        let shape =
            |a: f64, b: f64| (String::new(), vec![(1.0, vec![("a".into(), a), ("b".into(), b)])]);
        let lines = lines("", &[shape(4.0, 9.0), shape(3.0, 0.25)], 1.1);
        assert_eq!(
            [&lines[0][3], &lines[0][5], &lines[1][3], &lines[1][5]],
            ["a", "4.00x", "b", "0.25x"]
        );
        assert_eq!(lines[2][5..], ["1.00x", "1.10x, missed"]);
    }
}
