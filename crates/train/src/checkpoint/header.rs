//! The JSON that a checkpoint keeps in its metadata. docs/formats.md specifies it.

use std::collections::HashSet;

use bitgrad_autograd::internal::{metric_counts, metric_sums, metrics_from_sums, restore_counts};
use bitgrad_autograd::{Error, ErrorKind, Metrics, Result};
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::History;
use crate::history::Unfinished;

const VERSION: u64 = 1;

/// How far training had come.
#[derive(Clone)]
pub struct Progress {
    pub history: History,
    /// On the variables, by this run and those before it.
    pub epochs_begun: usize,
}

/// Fields are written in the order of their names. One that a first run would not need is left out.
#[derive(Serialize, Deserialize)]
struct Header {
    epochs: Option<Vec<SavedMetrics>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    epochs_begun: Option<usize>,
    unfinished: Option<SavedUnfinished>,
    version: u64,
}

#[derive(Serialize, Deserialize)]
struct SavedUnfinished {
    batches: usize,
    batches_done: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    confusion: Option<SavedCounts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data_epoch: Option<usize>,
    metrics: SavedMetrics,
    order: Option<u32>,
    samples: usize,
}

pub fn write(Progress { history, epochs_begun }: &Progress) -> String {
    let header = Header {
        epochs: Some(history.epochs.iter().cloned().map(SavedMetrics).collect()),
        epochs_begun: Some(*epochs_begun).filter(|&begun| begun != history.epochs_begun()),
        unfinished: history.unfinished.as_ref().map(|epoch| SavedUnfinished {
            batches: epoch.batches,
            batches_done: epoch.batches_done,
            confusion: Some(SavedCounts::of(&epoch.metrics)).filter(|counts| !counts.0.is_empty()),
            data_epoch: Some(epoch.data_epoch).filter(|&epoch| epoch != history.len()),
            metrics: SavedMetrics(epoch.metrics.clone()),
            order: epoch.order,
            samples: epoch.samples,
        }),
        version: VERSION,
    };
    serde_json::to_string(&header).expect("it holds only numbers, strings and lists")
}

pub fn read(text: &str) -> Result<Progress> {
    check_version(text)?;
    let Header { epochs, epochs_begun, unfinished, .. } = parse(text)?;
    let epochs: Vec<_> = epochs.into_iter().flatten().map(|metrics| metrics.0).collect();
    if unfinished.as_ref().is_some_and(|epoch| !(1..=epoch.batches).contains(&epoch.batches_done)) {
        return Err(damaged("`unfinished` has an impossible `batches_done`"));
    }
    let unfinished = unfinished.map(|epoch| -> Result<_> {
        Ok(Unfinished {
            data_epoch: epoch.data_epoch.unwrap_or(epochs.len()),
            batches_done: epoch.batches_done,
            batches: epoch.batches,
            samples: epoch.samples,
            order: epoch.order,
            metrics: epoch.confusion.unwrap_or_default().added_to(epoch.metrics.0)?,
        })
    });
    let history = History { epochs, unfinished: unfinished.transpose()? };
    Ok(Progress { epochs_begun: epochs_begun.unwrap_or(history.epochs_begun()), history })
}

/// By itself, since a newer version's other fields may have other types.
fn check_version(text: &str) -> Result<()> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    match parse::<Versioned>(text)?.version {
        VERSION => Ok(()),
        0 => Err(damaged("`version` is 0")),
        newer => {
            let message = format!(
                "it has format version {newer}, but bitgrad {} reads only up to {VERSION}; \
                 upgrade bitgrad",
                env!("CARGO_PKG_VERSION")
            );
            Err(Error::new(ErrorKind::Unsupported, message))
        }
    }
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(damaged)
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Format, format!("its metadata is damaged: {cause}"))
}

/// Confusion matrices, each as `[name, is_binary, counts]`.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedCounts(Vec<(String, bool, Vec<u64>)>);

impl SavedCounts {
    pub fn of(metrics: &Metrics) -> Self {
        let own =
            |(name, is_binary, counts): (&str, _, &[_])| (name.into(), is_binary, counts.into());
        Self(metric_counts(metrics).map(own).collect())
    }

    pub fn added_to(self, mut metrics: Metrics) -> Result<Metrics> {
        for (name, is_binary, counts) in self.0 {
            restore_counts(&mut metrics, &name, is_binary, counts)
                .ok_or_else(|| damaged("a confusion matrix is not square"))?;
        }
        Ok(metrics)
    }
}

/// A list of `[name, sum, weight]`. The numbers are strings, which JSON readers do not round, and
/// which can be NaN.
pub struct SavedMetrics(pub Metrics);

impl Serialize for SavedMetrics {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let entry = |(name, sum, weight)| (name, format!("{sum:?}"), format!("{weight:?}"));
        serializer.collect_seq(metric_sums(&self.0).map(entry))
    }
}

impl<'de> Deserialize<'de> for SavedMetrics {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let entries = Vec::<[String; 3]>::deserialize(deserializer)?;
        let number = |text: &str| text.parse::<f64>().map_err(de::Error::custom);
        let mut names = HashSet::new();
        let sums = entries.iter().map(|[name, sum, weight]| match names.insert(name) {
            true => Ok((name.as_str(), number(sum)?, number(weight)?)),
            false => Err(de::Error::custom("two metrics have one name")),
        });
        Ok(Self(metrics_from_sums(sums.collect::<Result<Vec<_>, D::Error>>()?)))
    }
}
