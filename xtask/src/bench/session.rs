//! Measures rows. Within a row, bitgrad and the peers take turns, so that all see the same machine.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use super::figures::{Figure, PROCESSES, Report, Topic, US, Unit};
use super::peers::Peer;
use super::rows::Row;
use super::worker::{Answer, Worker};
use crate::{Result, shell};

#[derive(Clone, Copy, clap::Args)]
pub struct Effort {
    /// How many turns each contestant gets. A figure is their median.
    #[arg(long, default_value_t = Self::USUAL.rounds, value_parser = clap::value_parser!(u8).range(1..))]
    pub rounds: u8,
    /// The least milliseconds of a turn.
    #[arg(long, default_value_t = Self::USUAL.millis)]
    pub millis: u64,
}

impl Effort {
    pub const USUAL: Self = Self { rounds: 5, millis: 150 };
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Contestant {
    /// `None` for bitgrad.
    peer: Option<Peer>,
    isa: String,
    threads: usize,
    /// How many run at once.
    processes: usize,
}

pub struct Session {
    isas: Vec<String>,
    with_peers: bool,
    effort: Effort,
    models: PathBuf,
    kernels: PathBuf,
    workers: HashMap<Contestant, Vec<Worker>>,
}

impl Session {
    /// Builds the benchmarks. With no instruction set named, it takes each vector set present.
    pub fn new(isas: &[String], with_peers: bool, effort: Effort) -> Result<Self> {
        let (models, kernels) =
            (shell::benchmark("bench-models")?, shell::benchmark("bench-kernels")?);
        let present = shell::output(Command::new(&models).arg("--list-isas"))?;
        let mut present: Vec<String> = present.lines().map(Into::into).collect();
        if let Some(absent) = isas.iter().find(|isa| !present.contains(isa)) {
            return Err(
                format!("this processor has no {absent}, only {}", present.join(", ")).into()
            );
        }
        if present.len() > 1 {
            present.retain(|isa| isa != "portable");
        }
        let isas = if isas.is_empty() { present } else { isas.into() };
        Ok(Self { isas, with_peers, effort, models, kernels, workers: HashMap::new() })
    }

    pub fn run(mut self, rows: &[Row]) -> Result<Report> {
        let (hardware, mut figures) = (hardware(), Vec::new());
        for row in rows {
            let start = Instant::now();
            figures.extend(self.measure(row)?);
            eprintln!("{:>4} s  {} {}", start.elapsed().as_secs(), row.title, row.variant);
        }
        Ok(Report { hardware, rounds: self.effort.rounds.into(), figures })
    }

    /// Prints the time of each node of each row's graph.
    pub fn profile(&self, rows: &[Row]) -> Result {
        for row in rows {
            for isa in &self.isas {
                println!("{} ({}), {isa}, {} thread(s)", row.title, row.request, row.threads[0]);
                let worker =
                    Worker::start(ours(&self.models, isa).arg("--profile"), row.threads[0])?;
                worker.relay(&row.request, self.effort.millis)?;
            }
        }
        Ok(())
    }

    fn measure(&mut self, row: &Row) -> Result<Vec<Figure>> {
        let mut contestants = Vec::new();
        for isa in &self.isas {
            let ours = row.threads.iter().map(|&threads| (None, threads, 1));
            let apart = (row.threads.len() > 1).then_some((None, 1, 2));
            let peers = row.peers.iter().filter(|_| self.with_peers);
            let all = ours.chain(apart).chain(peers.map(|&peer| (Some(peer), row.threads[0], 1)));
            contestants.extend(all.map(|(peer, threads, processes)| Contestant {
                peer,
                isa: isa.clone(),
                threads,
                processes,
            }));
        }
        let (unit, rounds) = match row.topic {
            Topic::Peaks => (Unit::TimesPeak, self.effort.rounds),
            _ if row.is_memory() => (Unit::Bytes, 1),
            _ => (Unit::Seconds, self.effort.rounds),
        };
        let mut turns: BTreeMap<(usize, String), Vec<f64>> = BTreeMap::new();
        for _ in 0..rounds {
            for (position, contestant) in contestants.iter().enumerate() {
                for (who, value) in self.turn(row, contestant)? {
                    turns.entry((position, who)).or_default().push(value);
                }
            }
        }
        let figure = |((position, who), values): ((usize, String), Vec<f64>)| {
            let Contestant { isa, threads, processes, .. } = contestants[position].clone();
            let variant = if processes > 1 { PROCESSES } else { row.variant };
            let (title, variant) = (row.title.clone(), variant.into());
            Figure {
                topic: row.topic,
                title,
                variant,
                isa,
                threads,
                who,
                unit,
                value: median(values),
            }
        };
        Ok(turns.into_iter().map(figure).collect())
    }

    fn turn(&mut self, row: &Row, contestant: &Contestant) -> Result<Answer> {
        let Contestant { peer, isa, threads, processes } = contestant;
        if peer.is_none() && !row.kernels.is_empty() {
            return Ok([(US.into(), self.kernel_figure(row, isa)?)].into());
        }
        let start = || {
            let mut command = peer.map_or(Ok(ours(&self.models, isa)), |peer| peer.command(isa))?;
            Worker::start(&mut command, *threads)
        };
        // A process has one peak, so each takes a fresh one.
        if row.is_memory() {
            return start()?.ask(&row.request, 0);
        }
        let workers = match self.workers.entry(contestant.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert((0..*processes).map(|_| start()).collect::<Result<_>>()?)
            }
        };
        Worker::ask_together(workers, &row.request, self.effort.millis)
    }

    fn kernel_figure(&self, row: &Row, isa: &str) -> Result<f64> {
        let mut command = Command::new(&self.kernels);
        command.args([&row.kernels, "--isa", isa, "--unchecked", "--json", "--millis"]);
        let report = shell::output(command.arg(self.effort.millis.to_string()))?;
        let group = &serde_json::from_str::<serde_json::Value>(&report)?["groups"][0];
        let figure = match row.topic {
            Topic::Peaks => &group["mean_times_peak"],
            _ => &group["rows"][0]["median_seconds"],
        };
        Ok(figure.as_f64().ok_or(format!("bench-kernels has no figure for {:?}", row.kernels))?)
    }
}

fn ours(program: &Path, isa: &str) -> Command {
    let mut command = Command::new(program);
    command.env("BITGRAD_ISA", isa);
    command
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

pub fn hardware() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = |name: &str| {
        let mut fields = info.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
    };
    let name = field("model name").unwrap_or(std::env::consts::ARCH);
    let model = field("cpu family").zip(field("model"));
    let model = model.map(|(family, model)| format!(" (family {family}, model {model})"));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let load = load.split_whitespace().next().map(|load| format!(", load {load} at the start"));
    format!(
        "{name}{}, {cores} logical cores{}",
        model.unwrap_or_default(),
        load.unwrap_or_default()
    )
}
