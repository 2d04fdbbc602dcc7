//! The results of a session, as they are stored.

use serde::{Deserialize, Serialize};

pub const US: &str = "bitgrad";

/// The variant of a figure for processes that share nothing: the most that threads could gain.
pub const PROCESSES: &str = "two processes";

/// The table that a row belongs in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Topic {
    Models,
    Growth,
    Convolutions,
    Peaks,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Seconds,
    Bytes,
    TimesPeak,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Figure {
    pub topic: Topic,
    pub title: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub variant: String,
    pub isa: String,
    pub threads: usize,
    /// bitgrad, or a peer with its options in brackets.
    pub who: String,
    pub unit: Unit,
    /// The median of the rounds.
    pub value: f64,
}

impl Figure {
    /// To three digits, with its unit.
    pub fn text(&self) -> String {
        match self.unit {
            Unit::Seconds => format!("{} ms", digits(self.value * 1e3)),
            Unit::Bytes => format!("{} MiB", digits(self.value / f64::from(1 << 20))),
            Unit::TimesPeak => format!("{}x", digits(self.value)),
        }
    }

    /// `who`, without its options.
    pub fn name(&self) -> &str {
        self.who.split(" (").next().unwrap_or_default()
    }

    pub fn shares_row_with(&self, other: &Self) -> bool {
        (&self.title, &self.isa) == (&other.title, &other.isa)
    }
}

pub fn digits(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub hardware: String,
    pub rounds: usize,
    pub figures: Vec<Figure>,
}

impl Report {
    /// bitgrad's first figure in each row of a topic.
    pub fn ours(&self, topic: Topic) -> Vec<&Figure> {
        let mut firsts: Vec<&Figure> = Vec::new();
        for figure in self.figures.iter().filter(|it| it.topic == topic && it.who == US) {
            if !firsts.iter().any(|first| first.shares_row_with(figure)) {
                firsts.push(figure);
            }
        }
        firsts
    }

    /// All figures with this one's title and instruction set.
    pub fn row<'a>(&'a self, of: &'a Figure) -> impl Iterator<Item = &'a Figure> {
        self.figures.iter().filter(|figure| figure.shares_row_with(of))
    }

    /// Each peer with its best options, the best peer first.
    pub fn peers<'a>(&'a self, of: &'a Figure) -> Vec<&'a Figure> {
        let mut all: Vec<&Figure> = self.row(of).filter(|figure| figure.who != US).collect();
        all.sort_by(|a, b| a.value.total_cmp(&b.value));
        let mut best: Vec<&Figure> = Vec::new();
        for figure in all {
            if !best.iter().any(|better| better.name() == figure.name()) {
                best.push(figure);
            }
        }
        best
    }

    /// In order of appearance.
    pub fn instruction_sets(&self) -> Vec<&str> {
        distinct(self.figures.iter().map(|figure| &*figure.isa))
    }

    /// JSON with one figure on each line.
    pub fn to_json(&self) -> serde_json::Result<String> {
        let figures = self.figures.iter().map(serde_json::to_string);
        Ok(format!(
            "{{\"hardware\":{},\"rounds\":{},\"figures\":[\n{}\n]}}\n",
            serde_json::to_string(&self.hardware)?,
            self.rounds,
            figures.collect::<Result<Vec<_>, _>>()?.join(",\n"),
        ))
    }
}

pub fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = Vec::new();
    for name in names {
        if !seen.contains(&name) {
            seen.push(name);
        }
    }
    seen
}

/// An instruction set as prose spells it.
pub fn spelled(isa: &str) -> &str {
    match isa {
        "avx2" => "AVX2",
        "avx512" => "AVX-512",
        "neon" => "NEON",
        other => other,
    }
}
