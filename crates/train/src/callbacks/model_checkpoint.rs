use std::fs::{self, File};
use std::path::{Path, PathBuf};

use bitgrad_autograd::{Error, ErrorKind, Outcome, Result};
use bitgrad_data::save::{FileFormat, check_replaceable};

use super::monitor::Best;
use super::{Callback, Monitor, Run};
use crate::History;
use crate::checkpoint::Checkpoint;
use crate::fit::is_first_rank;

/// Saves a [`Checkpoint`] with the run's history, over the one before. It makes the folder.
#[derive(Clone, Debug)]
pub struct ModelCheckpoint {
    path: PathBuf,
    when: When,
}

#[derive(Clone, Debug)]
enum When {
    /// After each epoch, and each so many of its batches.
    Every(usize),
    Best(BestFile),
}

impl ModelCheckpoint {
    /// After each epoch, and when the run is stopped inside one.
    pub fn latest(path: impl Into<PathBuf>) -> Self {
        Self::every(path, usize::MAX)
    }

    /// As [`latest`](Self::latest), and also after every `batches` batches of an epoch.
    pub fn every(path: impl Into<PathBuf>, batches: usize) -> Self {
        Self { path: path.into(), when: When::Every(batches) }
    }

    /// After each epoch that is better than the file, whichever run or process saved that. To start
    /// afresh, remove the file or choose another path.
    ///
    /// A file that does not record the metric cannot be compared, and is an error when the run starts.
    pub fn best(path: impl Into<PathBuf>, monitor: Monitor) -> Self {
        let best = BestFile { monitor, of_run: Best::default(), saved: None };
        Self { path: path.into(), when: When::Best(best) }
    }

    fn save_if(&self, due: bool, run: &Run<'_>) -> Result<()> {
        if due && is_first_rank(run.vars()) { save(&self.path, run) } else { Ok(()) }
    }
}

impl Callback for ModelCheckpoint {
    fn on_start(&mut self, run: &mut Run<'_>) -> Result<()> {
        if !is_first_rank(run.vars()) {
            return Ok(());
        }
        let folder = folder_of(&self.path);
        fs::create_dir_all(folder).map_err(|error| Error::io(folder, error))?;
        // Now, and not once an epoch's work depends on it.
        check_replaceable(&self.path, FileFormat::Checkpoint)?;
        let When::Best(best) = &mut self.when else { return Ok(()) };
        best.of_run = Best::default();
        // All of it is read, since a damaged file must not keep a good one out.
        best.read(&self.path, |path| Ok(Checkpoint::load(path)?.history().clone()))?;
        // The process may have died between saving the latest checkpoint and saving the best.
        best.save_if_better(&self.path, run)
    }

    fn on_batch_end(&mut self, run: &mut Run<'_>, _: &Outcome) -> Result<()> {
        let done = run.history().batches_done();
        self.save_if(matches!(self.when, When::Every(batches) if done.is_multiple_of(batches)), run)
    }

    fn on_epoch_end(&mut self, run: &mut Run<'_>) -> Result<()> {
        match &mut self.when {
            When::Best(best) if is_first_rank(run.vars()) => best.save_if_better(&self.path, run),
            _ => self.save_if(true, run),
        }
    }

    fn on_end(&mut self, run: &mut Run<'_>) -> Result<()> {
        self.save_if(matches!(self.when, When::Every(_)) && run.history().batches_done() > 0, run)
    }
}

/// What decides whether a run replaces the best file.
#[derive(Clone, Debug)]
struct BestFile {
    monitor: Monitor,
    of_run: Best,
    /// The file's score when it was last read or written.
    saved: Option<f32>,
}

impl BestFile {
    fn save_if_better(&mut self, path: &Path, run: &Run<'_>) -> Result<()> {
        let history = run.history();
        self.of_run.update(&self.monitor, history)?;
        let ended = history.epochs().last().filter(|_| history.batches_done() == 0);
        let Some(score) = ended.and_then(|metrics| self.monitor.score(metrics)) else {
            return Ok(());
        };
        let is_better = |best: &Self| match best.saved {
            Some(_) => best.monitor.beats(score, best.saved),
            None => best.of_run.is_now(history),
        };
        if !is_better(self) {
            return Ok(());
        }
        // Another process may have saved since. Where a folder can be locked, none can meanwhile.
        let _lock = File::open(folder_of(path)).and_then(|folder| folder.lock().map(|()| folder));
        self.read(path, Checkpoint::read_history)?;
        if is_better(self) {
            save(path, run)?;
            self.saved = Some(score);
        }
        Ok(())
    }

    fn read(&mut self, path: &Path, history: impl Fn(&Path) -> Result<History>) -> Result<()> {
        self.saved = None;
        if !fs::metadata(path).is_ok_and(|file| file.len() > 0) {
            return Ok(());
        }
        let kept = "`ModelCheckpoint::best` cannot tell whether this file is better; \
                    move it away, or choose another path";
        let history = history(path).map_err(|error| error.context(kept))?;
        let name = self.monitor.name();
        let Some(metrics) = history.epochs().last().filter(|last| last.get(name).is_some()) else {
            let message = format!("{}: it records no `{name}`", path.display());
            return Err(Error::new(ErrorKind::Mismatch, message).context(kept));
        };
        self.saved = self.monitor.score(metrics);
        Ok(())
    }
}

fn save(path: &Path, run: &Run<'_>) -> Result<()> {
    Checkpoint::new(run.vars())?.with_history(run.history()).save(path)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
