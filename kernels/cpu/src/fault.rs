use alloc::boxed::Box;
use alloc::string::String;
use core::fmt;

use bitgrad_ir::{Error, ErrorKind, HAS_SCANS, Origin, Requirement, TypeError};

/// Why an op could not run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The op does not accept its operands.
    Type(TypeError),
    /// A buffer is missing, or has the wrong length or alignment for its type.
    BadBuffer,
    /// The first index that a gather or scatter could not follow.
    IndexOutOfRange {
        /// The index.
        index: i32,
        /// The size of the axis.
        size: usize,
    },
    /// An assertion failed.
    Unmet(Requirement),
    /// Another rank has failed, left, or is doing something else.
    Peers(ErrorKind, String),
    /// The op's kernels are behind this cargo feature, which is off.
    MissingFeature(&'static str),
    /// An op of a scan's body failed.
    InScan {
        /// The position in the sequence.
        position: usize,
        /// The op's name.
        op: &'static str,
        /// Where it came from.
        origin: Option<Origin>,
        /// What went wrong.
        fault: Box<Fault>,
    },
    /// The allocator refused.
    OutOfMemory {
        /// The size asked for.
        bytes: usize,
    },
}

impl Fault {
    /// How many positions of a cache are filled, if it can hold so many.
    pub(crate) fn check_length(length: i32, capacity: usize) -> Result<usize, Self> {
        let fitting = usize::try_from(length).ok().filter(|&length| length <= capacity);
        fitting.ok_or(Self::IndexOutOfRange { index: length, size: capacity + 1 })
    }
}

impl From<TypeError> for Fault {
    fn from(error: TypeError) -> Self {
        Self::Type(error)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Type(error) => error.fmt(f),
            Self::BadBuffer => f.write_str("a buffer does not fit its type"),
            Self::IndexOutOfRange { index, size } => {
                write!(f, "the label or index {index} is out of the range 0..{size}")
            }
            Self::Unmet(requirement) => f.write_str(requirement.message()),
            Self::Peers(_, message) => f.write_str(message),
            Self::MissingFeature(feature) => {
                write!(f, "the model needs the `{feature}` feature of bitgrad-runtime")
            }
            Self::InScan { position, op, fault, .. } => {
                write!(f, "at position {position}: {op}: {fault}")
            }
            Self::OutOfMemory { bytes } => write!(f, "could not allocate {bytes} bytes"),
        }
    }
}

impl core::error::Error for Fault {}

#[doc(hidden)]
impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Type(error) => error.into(),
            Fault::BadBuffer => Self::new(ErrorKind::Device, fault),
            Fault::IndexOutOfRange { .. } | Fault::Unmet(_) => {
                Self::new(ErrorKind::OutOfRange, fault)
            }
            Fault::MissingFeature(_) => Self::new(ErrorKind::Unsupported, fault),
            Fault::Peers(kind, message) => Self::new(kind, message),
            Fault::InScan { .. } if !HAS_SCANS => unreachable!("no scan can be made"),
            Fault::InScan { position, op, origin, fault } => {
                let error =
                    Self::from(*fault).context(format_args!("at position {position}: {op}"));
                origin.iter().fold(error, |error, origin| origin.blame(error))
            }
            Fault::OutOfMemory { .. } => Self::new(ErrorKind::OutOfMemory, fault),
        }
    }
}
