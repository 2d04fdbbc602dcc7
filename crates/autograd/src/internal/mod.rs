//! What bitgrad's other crates build on. The facade exports none of it.

mod metrics;
mod ops;
mod ranks;
mod steps;
mod storage;
mod variables;

pub use bitgrad_collective::Group;
pub use bitgrad_ir::{Origin, Requirement};

pub use self::metrics::*;
pub use self::ops::*;
pub use self::ranks::*;
pub use self::steps::*;
pub use self::storage::*;
pub use self::variables::*;
pub use crate::apply::{apply, apply_all, fail};
pub use crate::audit::{Flow, Mark};
pub use crate::cx::{Finished, Gradient, StatePort, StatisticsObserver, Use};
pub use crate::fusion::fused;
pub use crate::grad::grad_of_many;
pub use crate::layer_norm::layer_norm;
pub use crate::mask::{split_mask, with_mask};
pub use crate::norm::Norm;
pub use crate::quantization::{Codes, Quantization};
pub use crate::rules::passes_gradient;
pub use crate::scan::{run_step_by_step, scan_many};
pub use crate::session::{Execution, Observer, Source, Trace};
pub use crate::size_reads::{Extents, SizeRead};
pub use crate::step::{Compiled, Executable, Memory};
pub use crate::storage::Bytes;
pub use crate::tensor::Bounds;
pub use crate::tensor::attention::weigh_values;
pub use crate::vars::{Arrangement, Shared, is_under, share};
