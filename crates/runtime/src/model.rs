use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::ops::{Deref, Range};

use bitgrad_cpu::{Buffer, Cpu};
use bitgrad_ir::Shape;

use crate::carried::Layout;
use crate::error::blame_the_file;
use crate::format::{self, Description, Sizes};
use crate::port::Ports;
use crate::{Error, Limits, Port, Runner, compiled};

/// A loaded and checked model. It is `Send + Sync`, and cloning it shares it.
#[derive(Clone)]
pub struct Model {
    /// It is the same at all sizes of the open axes.
    pub(crate) loaded: Arc<Loaded>,
    pub(crate) ports: Arc<Ports>,
}

pub(crate) struct Loaded {
    pub description: Description,
    pub limits: Limits,
    file: File,
    /// Where each lies in the file.
    constants: Vec<Range<usize>>,
}

enum File {
    Static(&'static [u8]),
    Copied(Buffer),
    Given(Vec<u8>),
}

impl Deref for File {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Static(bytes) => bytes,
            Self::Copied(bytes) => bytes,
            Self::Given(bytes) => bytes,
        }
    }
}

impl Model {
    /// Loads a copy of a `.bnn` file's bytes.
    ///
    /// # Errors
    /// If they are damaged, of a newer format, or past the default [`Limits`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        Self::from_bytes_within(bytes, Limits::default())
    }

    /// [`Model::from_bytes`], with other limits.
    ///
    /// # Errors
    /// As [`Model::from_bytes`].
    pub fn from_bytes_within(bytes: &[u8], limits: Limits) -> Result<Self, Error> {
        format::claimed_length(bytes, &limits)?;
        limits.check_file(bytes.len() as u64)?;
        Self::decode(File::Copied(Buffer::copy_of(bytes)?), limits).map_err(blame_the_file)
    }

    /// Loads a model without copying its bytes. Its weights are read in place if the bytes start
    /// on a multiple of 4.
    ///
    /// # Errors
    /// As [`Model::from_bytes`].
    pub fn from_static(bytes: &'static [u8]) -> Result<Self, Error> {
        Self::from_static_within(bytes, Limits::default())
    }

    /// [`Model::from_static`], with other limits.
    ///
    /// # Errors
    /// As [`Model::from_bytes`].
    pub fn from_static_within(bytes: &'static [u8], limits: Limits) -> Result<Self, Error> {
        Self::decode(File::Static(bytes), limits).map_err(blame_the_file)
    }

    /// Loads a `.bnn` file.
    ///
    /// # Errors
    /// If it cannot be read, and as [`Model::from_bytes`].
    #[cfg(feature = "std")]
    pub fn load(path: impl AsRef<std::path::Path>) -> Result<Self, Error> {
        Self::load_within(path, Limits::default())
    }

    /// [`Model::load`], with other limits.
    ///
    /// # Errors
    /// As [`Model::load`].
    #[cfg(feature = "std")]
    pub fn load_within(path: impl AsRef<std::path::Path>, limits: Limits) -> Result<Self, Error> {
        read_file(path.as_ref(), &limits)
            .and_then(|bytes| Self::from_vec(bytes, limits))
            .map_err(|error| error.context(path.as_ref().display()))
    }

    /// What it takes.
    pub fn inputs(&self) -> &[Port] {
        &self.ports.inputs
    }

    /// What it returns.
    pub fn outputs(&self) -> &[Port] {
        &self.ports.outputs
    }

    /// The only batch size that it runs at, if it was exported for one.
    pub fn fixed_batch_size(&self) -> Option<usize> {
        Some(self.loaded.description.fixed_batch).filter(|&batch| batch > 0)
    }

    /// Whether its runners carry state from one run to the next, as in a model that was exported
    /// for streaming.
    pub fn has_state(&self) -> bool {
        self.loaded.description.has_state()
    }

    /// The keys and values that were stored at export, such as class names.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, &str)> {
        self.loaded.description.metadata.iter().map(|(key, value)| (&**key, &**value))
    }

    /// The bytes of its file.
    pub fn as_bytes(&self) -> &[u8] {
        &self.loaded.file
    }

    /// Prepares to run batches of `batch` samples on the calling thread.
    ///
    /// # Errors
    /// If the batch size is 0 or not the model's fixed one, or an open axis has no size, or the model
    /// needs more memory than there is, or than its [`Limits`] allow, or a cargo feature that is off.
    pub fn runner(&self, batch: usize) -> Result<Runner, Error> {
        Runner::new(self, batch, Cpu::best())
    }

    /// [`Model::runner`], for a microcontroller: slower, but it reads weights of any width where
    /// they lie, and works in small blocks. Products of bits and integers give the same results, and those of floats agree
    /// within rounding.
    ///
    /// # Errors
    /// As [`Model::runner`].
    pub fn compact_runner(&self, batch: usize) -> Result<Runner, Error> {
        Runner::new(self, batch, Cpu::best_compact())
    }

    /// [`Model::runner`], on up to `threads` threads of the rayon pool that is current at each run.
    /// The results are the same.
    ///
    /// # Errors
    /// As [`Model::runner`].
    #[cfg(feature = "std")]
    pub fn parallel_runner(&self, batch: usize, threads: usize) -> Result<Runner, Error> {
        Runner::new(self, batch, Cpu::best().with_threads(threads))
    }

    pub(crate) fn check_batch(&self, batch: usize) -> Result<(), Error> {
        require!(Shape: batch > 0, "the batch size must be at least 1");
        let fixed = self.fixed_batch_size().unwrap_or(batch);
        require!(Shape: batch == fixed, "the model was exported for batches of {fixed}, not {batch}");
        let fits = self.inputs().iter().all(|port| Shape::new(&[batch, port.size()]).is_ok());
        require!(OutOfMemory: fits, "a batch of {batch} is too large");
        Ok(())
    }

    /// A constant's bytes as the file holds them.
    pub(crate) fn stored(&self, position: usize) -> &[u8] {
        self.loaded.file.get(self.loaded.constants[position].clone()).unwrap_or(&[])
    }

    pub(crate) fn from_vec(bytes: Vec<u8>, limits: Limits) -> Result<Self, Error> {
        Self::decode(File::Given(bytes), limits).map_err(blame_the_file)
    }

    /// The same model with other sizes for its open axes.
    pub(crate) fn bound_to(&self, axes: &[usize]) -> Result<Self, Error> {
        Ok(Self { loaded: self.loaded.clone(), ports: Arc::new(self.loaded.ports(axes, axes)?) })
    }

    fn decode(file: File, limits: Limits) -> Result<Self, Error> {
        require!(Unsupported: cfg!(target_endian = "little"), "bitgrad needs a little-endian processor");
        let mut memory = limits.memory(1);
        let (description, start) = format::read_within(&file, &limits, &mut memory)?;
        let data = file.get(start..).unwrap_or(&[]);
        let (mut constants, mut taken) = (Vec::with_capacity(description.constants.len()), 0);
        for constant in &description.constants {
            let range = constant.range(data.len())?;
            // Otherwise a small file could have the same bytes expanded over and over.
            require!(Format: range.start >= taken, "the model is damaged: its constants overlap");
            taken = range.end;
            constant.check(&data[range.clone()])?;
            constants.push(start + range.start..start + range.end);
        }
        let loaded = Loaded { description, limits, file, constants };
        let ports = loaded.ports(&loaded.description.examples(), &[])?;
        Ok(Self { loaded: Arc::new(loaded), ports: Arc::new(ports) })
    }
}

impl Loaded {
    /// Checks the model at the sizes `axes`. The ports have the sizes that are `shown`.
    fn ports(&self, axes: &[usize], shown: &[usize]) -> Result<Ports, Error> {
        let (description, batch) = (&self.description, self.description.fixed_batch.max(1));
        let graph = compiled::graph(description, &Sizes::new(batch, axes, &description.terms))?;
        // The examples need not be within the limits for smaller sizes to be.
        if axes == shown {
            crate::cost::check(&graph, &self.limits, 1)?;
        }
        Layout::new(description, &graph)?;
        Ports::new(description, &graph, batch, shown)
    }
}

/// Checks the header first. Memory then grows with what arrives, up to one byte more than it claims.
#[cfg(feature = "std")]
fn read_file(path: &std::path::Path, limits: &Limits) -> Result<Vec<u8>, Error> {
    use std::io::Read;

    let (file, mut bytes) = (std::fs::File::open(path)?, Vec::new());
    (&file).take(format::HEADER_BYTES as u64).read_to_end(&mut bytes)?;
    let rest = format::claimed_length(&bytes, limits)?.saturating_sub(bytes.len() as u64);
    file.take(rest + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish()
    }
}
