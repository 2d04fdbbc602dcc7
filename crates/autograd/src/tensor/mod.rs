//! The tensor handle. Its ops are in the files beside this one.

/// The value of a `Result`; on an error, fails the tensor's step and returns from the function.
macro_rules! or_fail {
    ($tensor:expr, $name:literal, $result:expr) => {
        match $result {
            Ok(value) => value,
            Err(error) => {
                return $crate::apply::fail(&[$tensor], $crate::Error::from(error).context($name))
            }
        }
    };
}

mod arguments;
pub(crate) mod attention;
mod borders;
mod bounds;
mod cumulative;
mod einsum;
mod elementwise;
mod grid;
mod host;
mod index;
mod integer;
mod matmul;
#[cfg(feature = "ndarray")]
mod ndarray;
mod operators;
mod print;
mod product;
mod promotion;
mod reduce;
mod remainder;
mod resize;
mod shape;
mod sort;
mod special;
mod split;
mod streamed;
mod window;

use std::sync::Arc;

use bitgrad_ir::{Type, Value};

pub use arguments::{Axes, Axis, Keep, Operand, PerAxis};
pub use attention::AttentionOptions;
pub use bounds::Bounds;
pub use host::Element;
pub use resize::Interpolation;
pub use window::{ConvOptions, Padding};

use crate::mask::Mask;
use crate::quantization::Quantization;
use crate::rematerialize::Rematerialization;
use crate::scan::BodyId;
use crate::session::Session;
use crate::storage::Storage;
use crate::tape::Slot;
use crate::{DType, Device};

/// An immutable, contiguous array. Images are channels-last. Cloning one shares its data.
///
/// Broadcasting must give the shape of one of an op's operands: `[n]` against `[n, 1]` is an error,
/// not an `[n, n]` result. [`broadcast_with`](Self::broadcast_with) asks for that.
///
/// Operands of different dtypes are widened to one. A float, be it a tensor or a plain number, makes
/// floats of the integers beside it, and `/` always gives floats: see
/// [`floor_divide`](Self::floor_divide). Other arithmetic on integers, bytes and booleans gives
/// `i32`, and a result that does not fit is an error. Beside half precision, a plain number is not
/// rounded before arithmetic, and one outside the range of `f16` makes any other op `f32`.
///
/// Inside a [`Step`](crate::Step), a misused op fails the step, whose `run` returns the error.
/// Outside one it panics, as indexing a slice does, unless it runs in [`try_ops`](crate::try_ops).
///
/// ```
/// # use bitgrad_autograd::*;
/// let x = Tensor::from([[1.0, 2.0], [3.0, 4.0]]);
/// let y = (x.matmul(&x) - 10.0).relu().sum(-1);
/// assert_eq!(y.to_vec::<f32>(), [0.0, 17.0]);
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(crate) ty: Type,
    pub(crate) content: Content,
    pub(crate) device: Device,
    pub(crate) slot: Option<Slot>,
    pub(crate) bounds: Arc<Bounds>,
    /// How its elements are quantized, if a layer has said so.
    pub(crate) quantization: Option<Arc<Quantization>>,
    pub(crate) rematerialization: Option<Rematerialization>,
    /// Whether it follows from a batch or a random draw, and so would differ between ranks.
    pub(crate) per_rank: bool,
    /// Whether it follows from gradients that a step took without taping how.
    pub(crate) lacks_history: bool,
    /// If it is a weighted mean, which of its session's `mean_weights` it has, counted from 1.
    pub(crate) mean_weight: Option<std::num::NonZeroU32>,
    pub(crate) mask: Option<Mask>,
    pub(crate) session: Option<Arc<Session>>,
}

#[derive(Clone)]
pub(crate) enum Content {
    Stored(Storage),
    /// A value of the graph that its session is capturing.
    Symbol(Value),
    /// A value of a scan's body.
    PerStep(BodyId, Value),
    /// Its step has failed.
    Poisoned,
    /// The tape has saved it, and the backward pass will rematerialize it.
    Discarded,
}

impl Tensor {
    /// The size of each axis.
    #[track_caller]
    pub fn shape(&self) -> &[usize] {
        self.reveal("shape", self.dims());
        self.dims()
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.ty.shape.rank()
    }

    /// The size of one axis. Unlike indexing [`shape`](Self::shape), it cannot panic in a step.
    #[track_caller]
    pub fn dim(&self, axis: impl Axis) -> usize {
        let size = self.extent(axis);
        self.reveal("dim", &[size]);
        size
    }

    /// The number of elements.
    #[track_caller]
    pub fn size(&self) -> usize {
        self.reveal("size", &[self.elements()]);
        self.elements()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// Where it lives.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The same values on another device. Inside a step, ops run on the device of its `Vars`.
    ///
    /// If the copy fails, as when a GPU is full, the values stay where they are, and whatever
    /// needs them there reports the error.
    #[must_use]
    pub fn to_device(&self, device: Device) -> Self {
        self.moved_to(device).unwrap_or_else(|_| self.clone().running_on(device))
    }

    pub(crate) fn moved_to(&self, device: Device) -> crate::Result<Self> {
        let mut moved = self.clone().running_on(device);
        if let (Some(storage), None) = (self.storage(), self.live_session()) {
            moved.content = Content::Stored(storage.moved_to(device)?);
        }
        Ok(moved)
    }

    /// Ops on it run on `device`, wherever its bytes lie.
    pub(crate) fn running_on(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The same values, through which no gradient flows.
    #[must_use]
    #[track_caller]
    pub fn detach(&self) -> Self {
        let values = if self.slot.is_some() { self.standing_in(None) } else { self.clone() };
        Self { slot: None, lacks_history: false, ..values }
    }

    /// Off the tape, for a caller that supplies the gradient. Gradient checks see through it.
    pub(crate) fn untaped(&self) -> Self {
        Self { slot: None, ..self.clone() }
    }

    pub(crate) fn from_parts(ty: Type, content: Content, device: Device) -> Self {
        Self {
            ty,
            content,
            device,
            slot: None,
            bounds: Bounds::unknown(),
            quantization: None,
            rematerialization: None,
            per_rank: false,
            lacks_history: false,
            mean_weight: None,
            mask: None,
            session: None,
        }
    }

    /// Ties the tensor to a session. It keeps its place on the tape only if it was in it already.
    pub(crate) fn in_session(self, session: Option<Arc<Session>>) -> Self {
        let stays = self.session.as_ref().map(Arc::as_ptr) == session.as_ref().map(Arc::as_ptr);
        Self {
            slot: self.slot.filter(|_| stays),
            rematerialization: self.rematerialization.filter(|_| stays),
            lacks_history: self.lacks_history && stays,
            mean_weight: self.mean_weight.filter(|_| stays),
            mask: self.mask.filter(|_| stays),
            session,
            ..self
        }
    }

    /// The values alone, tied to no session.
    pub(crate) fn bare(&self) -> Self {
        self.clone().in_session(None)
    }

    /// [`bare`](Self::bare), if it has values.
    pub(crate) fn stored(&self) -> crate::Result<Self> {
        self.storage()
            .map(|_| Self { bounds: Bounds::unknown(), quantization: None, ..self.bare() })
            .ok_or_else(crate::session::stray_tensor)
    }

    pub(crate) fn live_session(&self) -> Option<&Arc<Session>> {
        self.session.as_ref().filter(|session| session.state().open)
    }

    pub(crate) fn live_slot(&self) -> Option<Slot> {
        self.slot.filter(|_| self.live_session().is_some())
    }

    pub(crate) fn storage(&self) -> Option<&Storage> {
        match &self.content {
            Content::Stored(storage) => Some(storage),
            Content::Symbol(_) | Content::PerStep(..) | Content::Poisoned | Content::Discarded => {
                None
            }
        }
    }

    pub(crate) fn is_per_step(&self) -> bool {
        matches!(self.content, Content::PerStep(..))
    }
}
