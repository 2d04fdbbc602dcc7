//! The one error type of `bitgrad` and `bitgrad-runtime`, so that `?` works across both.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use core::fmt;
use core::panic::Location;

use crate::{Origin, Printable, TypeError};

/// The result of anything in bitgrad that data can make fail.
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// The cause of an [`Error`], for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes do not fit an op, a layer, a signature or each other.
    Shape,
    /// Element types do not fit.
    DType,
    /// A label or an index is out of range.
    OutOfRange,
    /// An input, loss, gradient or statistic is infinite or NaN.
    NonFinite,
    /// A parameter has no path to the loss, or an op on the path has no gradient.
    NoGradient,
    /// The API was used in a way that would have given a wrong result.
    Usage,
    /// The operating system could not read or write a file.
    Io,
    /// A file is damaged, or is not what it was taken for.
    Format,
    /// A file or model is valid, but needs something that this version lacks.
    Unsupported,
    /// Two things that must agree do not: a checkpoint and a model, or two ways to run a step.
    Mismatch,
    /// The device is absent or has failed.
    Device,
    /// There is not enough memory.
    OutOfMemory,
}

/// What went wrong, in which layer, and at which line of the calling program.
///
/// `Debug` prints the same text as `Display`, so that `fn main() -> Result<()>` reads well.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    origin: Option<Origin>,
    sample: Option<usize>,
    source: Option<Arc<dyn core::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of your own, for a layer, dataset or callback to return.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self(Box::new(Details { kind, message, origin: None, sample: None, source: None }))
    }

    /// A failure to read or write `path`.
    #[cfg(feature = "std")]
    pub fn io(path: impl AsRef<std::path::Path>, error: std::io::Error) -> Self {
        Self::from(error).context(path.as_ref().display())
    }

    /// Puts `what: ` in front of the message.
    #[must_use]
    pub fn context(mut self, what: impl fmt::Display) -> Self {
        self.0.message = format!("{what}: {}", self.0.message);
        self
    }

    /// Says which sample is at fault, in place of any that was named before.
    #[must_use]
    pub fn in_sample(mut self, sample: usize) -> Self {
        self.0.sample = Some(sample);
        self
    }

    /// The sample at fault, if one is, counted from 0 in what the failed call was given: the batch
    /// of a step or a runner, or the dataset of `fit`, `evaluate` or `predict`.
    pub fn sample(&self) -> Option<usize> {
        self.0.sample
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The path of the layer that failed, if one did.
    pub fn layer(&self) -> Option<&str> {
        self.0.origin.as_ref()?.layer.as_deref()
    }

    /// The line of the calling program, where it is known.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        self.0.origin.as_ref().map(|origin| origin.location)
    }

    /// With its layer in front of the message, unless that starts with it, and no line.
    pub(crate) fn without_line(mut self) -> Self {
        match self.0.origin.take().and_then(|origin| origin.layer) {
            Some(layer) if !self.0.message.starts_with(&format!("{layer}: ")) => {
                self.context(format_args!("in `{layer}`"))
            }
            _ => self,
        }
    }

    /// Says where it happened, unless that is known already.
    pub(crate) fn at(mut self, origin: Origin) -> Self {
        self.0.origin.get_or_insert(origin);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A message may quote a file.
        for (number, line) in self.0.message.split('\n').enumerate() {
            write!(f, "{}{}", if number == 0 { "" } else { "\n" }, Printable(line))?;
        }
        self.0.sample.iter().try_for_each(|at| write!(f, " (sample {at}, counting from 0)"))?;
        self.0.origin.iter().try_for_each(|origin| write!(f, " ({origin})"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl core::error::Error for Error {
    fn source(&self) -> Option<&(dyn core::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

#[cfg(feature = "std")]
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let mut converted = Self::new(ErrorKind::Io, &error);
        converted.0.source = Some(Arc::new(error));
        converted
    }
}

#[doc(hidden)]
impl From<TypeError> for Error {
    fn from(error: TypeError) -> Self {
        match error {
            TypeError::Shape(message) => Self::new(ErrorKind::Shape, message),
            TypeError::DType(message) => Self::new(ErrorKind::DType, message),
        }
    }
}
