//! Saving and loading variables, as one `safetensors` file.

mod file;
mod fixed;
mod header;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use bitgrad_autograd::internal::{epochs_begun, is_under, on_host, set_epochs_begun, type_of};
use bitgrad_autograd::{Error, ErrorKind, Result, Tensor, Vars};

use crate::History;
use crate::fit::is_first_rank;
use header::Progress;
pub(crate) use header::{SavedCounts, SavedMetrics};

/// The count of epochs is restored with this variable, since both say which draws come next.
const RANDOM_KEY: &str = "bitgrad/random_key";

/// The value of every variable, by path: latent weights, BatchNorm statistics, optimizer state, the
/// random key and the loss scale. It holds no architecture: build the model, then restore into it.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_train::Checkpoint};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// let mut vars = Vars::new(Device::best(), 0);
/// let w = vars.scope("net").var("w", [2]).initializer(Initializer::Ones).param();
/// Checkpoint::new(&vars)?.save(&path)?;
///
/// vars.set(&w, &Tensor::zeros([2]))?;
/// Checkpoint::load(&path)?.restore(&mut vars)?;
/// assert_eq!(vars.get(&w)?.to_vec::<f32>(), [1.0, 1.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Checkpoint {
    tensors: BTreeMap<String, Tensor>,
    progress: Progress,
    /// The file that it came from, for errors to name.
    source: Option<PathBuf>,
    /// Rank 0 saves for all ranks of a job.
    saves: bool,
}

impl Checkpoint {
    /// A snapshot of `vars`. Nothing is copied.
    ///
    /// # Errors
    /// If [`Vars::check`] fails.
    pub fn new(vars: &Vars) -> Result<Self> {
        vars.check()?;
        let tensors = vars.iter().map(|(var, value)| Ok((var.path().into(), on_host(value)?)));
        let tensors = tensors.collect::<Result<_>>()?;
        let progress = Progress { history: History::default(), epochs_begun: epochs_begun(vars) };
        Ok(Self { tensors, progress, source: None, saves: is_first_rank(vars) })
    }

    /// With the history from which [`Trainer::resume`](crate::Trainer::resume) can go on.
    #[must_use]
    pub fn with_history(self, history: &History) -> Self {
        Self { progress: Progress { history: history.clone(), ..self.progress }, ..self }
    }

    /// Writes it atomically: after a failure or a crash, the file is as it was before.
    ///
    /// Of [distributed](Vars::distributed) variables, only rank 0 writes. The others do not wait.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        if !self.saves {
            return Ok(());
        }
        file::write(path.as_ref(), &self.tensors, &self.progress)
    }

    /// Reads a file.
    ///
    /// # Errors
    /// If it cannot be read, is damaged, is no checkpoint, or has a newer format version.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = file::open(path).and_then(|mut file| Ok((file.tensors()?, file.progress)));
        let (tensors, progress) = read.map_err(|error| error.context(path.display()))?;
        Ok(Self { tensors, progress, source: Some(path.into()), saves: true })
    }

    /// A file's history alone, for which no tensor is read, and so no checksum verified.
    pub(crate) fn read_history(path: &Path) -> Result<History> {
        Ok(file::open(path).map_err(|error| error.context(path.display()))?.progress.history)
    }

    /// The history that was saved with it; empty if none was.
    pub fn history(&self) -> &History {
        &self.progress.history
    }

    /// The value at a path.
    pub fn get(&self, path: &str) -> Option<&Tensor> {
        self.tensors.get(path)
    }

    /// Each path and its value, sorted by path.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(path, value)| (path.as_str(), value))
    }

    /// With what is at or below the path `from` moved to `to`, in place of anything there: for a
    /// model that is now nested in another.
    ///
    /// # Errors
    /// If there is nothing at `from`.
    pub fn renamed(mut self, from: &str, to: &str) -> Result<Self> {
        let moved: Vec<_> = self.tensors.extract_if(.., |path, _| is_under(path, from)).collect();
        if moved.is_empty() {
            return Err(self.mismatch(format!("the checkpoint has nothing under `{from}`")));
        }
        self.tensors.retain(|path, _| !is_under(path, to));
        for (path, value) in moved {
            let rest = path[from.trim_end_matches('/').len()..].trim_start_matches('/');
            let path = format!("{}/{rest}", to.trim_end_matches('/'));
            self.tensors.insert(path.trim_matches('/').into(), value);
        }
        Ok(self)
    }

    /// Sets every variable. An optimizer's state for a weight that is no longer trainable is left out.
    ///
    /// # Errors
    /// Names the first tensor that only one side has, or that differs in shape or dtype. `vars` is
    /// then as it was.
    pub fn restore(&self, vars: &mut Vars) -> Result<()> {
        self.restore_matching(vars, |_| true)
    }

    /// Sets the variables at or below a path: a model without its optimizer, or the base of one to
    /// fine-tune.
    ///
    /// # Errors
    /// As for [`restore`](Self::restore), within that path, or if nothing is there.
    pub fn restore_part(&self, vars: &mut Vars, path: &str) -> Result<()> {
        let restored = self.restore_matching(vars, |own| is_under(own, path));
        restored.map_err(|error| error.context(format_args!("restoring `{path}`")))
    }

    /// Sets the variables whose paths are `chosen`.
    ///
    /// # Errors
    /// As for [`restore`](Self::restore), among those paths, or if none is chosen.
    pub fn restore_matching(&self, vars: &mut Vars, chosen: impl Fn(&str) -> bool) -> Result<()> {
        vars.check()?;
        let mut restored = vars.clone();
        let (tensors, mut problems) = (fixed::without_their_slots(&self.tensors, vars), Vec::new());
        for (var, value) in vars.iter().filter(|(var, _)| chosen(var.path())) {
            let (path, wanted) = (var.path(), type_of(value));
            match tensors.get(path) {
                Some(saved) if type_of(saved) == wanted => restored.set(var, saved)?,
                Some(saved) => problems.push(format!(
                    "`{path}` is {} in the checkpoint, but {wanted} here",
                    type_of(saved)
                )),
                None => problems.push(format!("the checkpoint has no `{path}`")),
            }
        }
        let mut saved = tensors.keys().filter(|path| chosen(path)).peekable();
        if saved.peek().is_none() && problems.is_empty() {
            return Err(self.mismatch("no variable has such a path".into()));
        }
        let unused = saved.filter(|path| vars.find(path).is_none());
        problems.extend(unused.map(|path| format!("there is no variable for the saved `{path}`")));
        let Some(first) = problems.first() else {
            if chosen(RANDOM_KEY) {
                set_epochs_begun(&mut restored, self.progress.epochs_begun);
            }
            *vars = restored;
            return Ok(());
        };
        let more = match problems.len() - 1 {
            0 => String::new(),
            more => format!(", and {more} more do not match"),
        };
        Err(self.mismatch(format!(
            "{first}{more}; nothing was changed (`restore_part` and `restore_matching` load a part of a checkpoint)"
        )))
    }

    fn mismatch(&self, message: String) -> Error {
        let error = Error::new(ErrorKind::Mismatch, message);
        self.source.iter().fold(error, |error, path| error.context(path.display()))
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter().map(|(path, value)| (path, type_of(value)))).finish()
    }
}
