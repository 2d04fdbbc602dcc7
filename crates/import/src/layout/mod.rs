//! Writes the graph of a format whose tensors have any layout, and whose shapes are computed.
//!
//! A reader speaks of [`View`]s, with the file's axes. Each says which value of the graph holds
//! its elements, and in what order of axes. A transpose changes only the view. An op that needs
//! an order asks for it, so channels move to the end once, at the first convolution, and stay there.
//!
//! A file that was exported for one sample is read as a function of one sample. Every value that
//! follows from the inputs then has one more axis in front, which the file does not see: the batch.

mod arrange;
mod elementwise;
mod idioms;
mod movement;
mod parameters;
mod products;
mod quantized;
mod ramps;
mod reshape;
mod scan;
mod size;
mod straight_through;
mod tanh;
mod ties;
mod view;
mod writer;

pub(crate) use scan::OpenLoop;
pub(crate) use size::Size;
pub(crate) use view::{Kind, View};
pub(crate) use writer::Writer;
