//! How much a model may ask of the program that loads it.

use crate::Error;

/// Bounds on a model, for [`Model::load_within`](crate::Model::load_within) and its relatives. The
/// defaults are far above any published network; lower them for files from strangers.
///
/// A model that is past one is refused with [`ErrorKind::Format`](crate::ErrorKind::Format) before
/// the memory or the time is spent.
///
/// ```
/// let limits = bitgrad_runtime::Limits::default().max_file_bytes(16 << 20).max_memory(64 << 20);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    file_bytes: u64,
    ops: usize,
    memory: u64,
    work: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { file_bytes: 16 << 30, ops: 1_000_000, memory: 64 << 30, work: 1_000_000_000_000_000 }
    }
}

impl Limits {
    /// The size of the file. The default is 16 GiB.
    #[must_use]
    pub fn max_file_bytes(self, file_bytes: u64) -> Self {
        Self { file_bytes, ..self }
    }

    /// The number of ops, and likewise of constants, layers and all else that a file lists. This
    /// bounds the time of making a runner. The default is a million.
    #[must_use]
    pub fn max_ops(self, ops: usize) -> Self {
        Self { ops, ..self }
    }

    /// The bytes that loading takes beside the file, and that a runner takes for each sample of its
    /// batch, inputs included. A batch size that the file fixes counts as one sample. What kernels
    /// keep is estimated. The default is 64 GiB.
    #[must_use]
    pub fn max_memory(self, memory: u64) -> Self {
        Self { memory, ..self }
    }

    /// The multiply-accumulates, and the elements read and written, for each sample. This bounds
    /// the time of a run. The default is 10¹⁵.
    #[must_use]
    pub fn max_work(self, work: u64) -> Self {
        Self { work, ..self }
    }

    pub(crate) fn check_file(&self, bytes: u64) -> Result<(), Error> {
        let limit = self.file_bytes;
        require!(Format: bytes <= limit, "the model claims {bytes} bytes; the limit (`max_file_bytes`) is {limit}");
        Ok(())
    }

    pub(crate) fn check_items(&self, count: usize) -> Result<(), Error> {
        let limit = self.ops;
        require!(Format: count <= limit, "the model has a list of {count} items; the limit (`max_ops`) is {limit}");
        Ok(())
    }

    pub(crate) fn memory(&self, samples: usize) -> Budget {
        Budget::new(self.memory, samples, "bytes", "max_memory")
    }

    pub(crate) fn work(&self, samples: usize) -> Budget {
        Budget::new(self.work, samples, "operations", "max_work")
    }
}

/// What has been spent of one limit.
pub(crate) struct Budget {
    spent: u64,
    limit: u64,
    unit: &'static str,
    setting: &'static str,
}

impl Budget {
    fn new(each: u64, samples: usize, unit: &'static str, setting: &'static str) -> Self {
        Self { spent: 0, limit: each.saturating_mul(samples as u64), unit, setting }
    }

    pub fn spend(&mut self, amount: u64) -> Result<(), Error> {
        self.spent = self.spent.saturating_add(amount);
        let Self { spent, limit, unit, setting } = *self;
        require!(Format: spent <= limit, "the model needs {spent} {unit} or more; the limit (`{setting}`) is {limit}");
        Ok(())
    }
}
