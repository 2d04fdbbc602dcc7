//! TensorBoard's event files: `Event` protocol buffers, each framed as a TFRecord.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use bitgrad_autograd::{Error, ErrorKind, Metrics, Outcome, Result};

use super::{Callback, Run};
use crate::fit::is_first_rank;

/// Writes each epoch's metrics as TensorBoard's scalars, at steps that count the epochs from 1.
///
/// Each run adds a file to the folder and changes no other, so a resumed run continues the curves.
/// Give each experiment its own folder. Of several ranks, only the first writes.
#[derive(Debug)]
pub struct TensorBoard {
    folder: PathBuf,
    every: Option<usize>,
    file: Option<(File, PathBuf)>,
}

impl TensorBoard {
    /// The folder is made if it is missing.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), every: None, file: None }
    }

    /// Also writes the metrics of one training step in `batches`, as `batch/NAME`, at steps that
    /// count the run's batches from 1.
    #[must_use]
    pub fn every(self, batches: usize) -> Self {
        Self { every: Some(batches), ..self }
    }

    fn write(&mut self, step: usize, content: &[u8]) -> Result<()> {
        let Some((file, path)) = &mut self.file else { return Ok(()) };
        // One write, so that a reader or a crash rarely meets half a record.
        file.write_all(&record(&event(step, content))).map_err(|error| Error::io(path, error))
    }
}

impl Callback for TensorBoard {
    fn on_start(&mut self, run: &mut Run<'_>) -> Result<()> {
        /// Keeps apart the files of runs that start within one tick of the clock.
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        if self.every == Some(0) {
            let message = "`TensorBoard::every` takes at least 1 batch";
            return Err(Error::new(ErrorKind::Usage, message));
        }
        self.file = None;
        if !is_first_rank(run.vars()) {
            return Ok(());
        }
        // TensorBoard reads a folder's files in the order of their names.
        let (time, count) = (now(), STARTED.fetch_add(1, Ordering::Relaxed));
        let path = self.folder.join(format!(
            "events.out.tfevents.{:010}.{:09}.{}.{count}",
            time.as_secs(),
            time.subsec_nanos(),
            std::process::id()
        ));
        let create = || -> io::Result<File> {
            fs::create_dir_all(&self.folder)?;
            File::create_new(&path)
        };
        self.file = Some((create().map_err(|error| Error::io(&self.folder, error))?, path));
        self.write(0, &delimited(EVENT_FILE_VERSION, b"brain.Event:2"))
    }

    fn on_batch_end(&mut self, run: &mut Run<'_>, outcome: &Outcome) -> Result<()> {
        let step = run.history().batches_in_all();
        match self.every {
            Some(every) if step.is_multiple_of(every) => {
                self.write(step, &scalars("batch/", outcome.metrics()))
            }
            _ => Ok(()),
        }
    }

    fn on_epoch_end(&mut self, run: &mut Run<'_>) -> Result<()> {
        let epochs = run.history().epochs();
        epochs.last().map_or(Ok(()), |metrics| self.write(epochs.len(), &scalars("", metrics)))
    }
}

// The keys of the fields: their numbers in `event.proto` and `summary.proto`, and their wire types.
const EVENT_WALL_TIME: u8 = 1 << 3 | 1;
const EVENT_STEP: u8 = 2 << 3;
const EVENT_FILE_VERSION: u8 = 3 << 3 | 2;
const EVENT_SUMMARY: u8 = 5 << 3 | 2;
const SUMMARY_VALUE: u8 = 1 << 3 | 2;
const VALUE_TAG: u8 = 1 << 3 | 2;
const VALUE_SIMPLE: u8 = 2 << 3 | 5;

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn event(step: usize, content: &[u8]) -> Vec<u8> {
    let time = now().as_secs_f64().to_le_bytes();
    [&[EVENT_WALL_TIME][..], &time, &[EVENT_STEP], &varint(step), content].concat()
}

fn scalars(prefix: &str, metrics: &Metrics) -> Vec<u8> {
    let value = |(name, mean): (&str, f32)| {
        let tag = delimited(VALUE_TAG, format!("{prefix}{name}").as_bytes());
        delimited(SUMMARY_VALUE, &[&tag[..], &[VALUE_SIMPLE], &mean.to_le_bytes()].concat())
    };
    delimited(EVENT_SUMMARY, &metrics.iter().flat_map(value).collect::<Vec<_>>())
}

fn delimited(key: u8, bytes: &[u8]) -> Vec<u8> {
    [&[key][..], &varint(bytes.len()), bytes].concat()
}

fn varint(mut number: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

/// The length and the bytes, each followed by its masked CRC-32C.
fn record(bytes: &[u8]) -> Vec<u8> {
    static CRC_32C: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);
    let masked = |part: &[u8]| {
        CRC_32C.checksum(part).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
    };
    let len = (bytes.len() as u64).to_le_bytes();
    [&len[..], &masked(&len), bytes, &masked(bytes)].concat()
}
