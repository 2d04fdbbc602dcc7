//! What a computation is, apart from its data and from any device: types, ops and their shape
//! rules, graphs, the passes over them, and memory plans.
//!
//! This crate is internal to bitgrad and has no stable API. Depend on `bitgrad` or
//! `bitgrad-runtime`.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

#[macro_use]
mod type_error;
mod attention;
mod dtype;
mod enumeration;
mod error;
mod file_kind;
mod graph;
mod infer;
mod op;
mod origin;
pub mod passes;
mod peers;
mod plan;
mod printable;
mod product;
mod program;
mod scan;
mod shape;
mod window;

pub use attention::{Attention, HAS_ATTENTION};
pub use dtype::{DType, Repr, WORD_BITS};
pub use enumeration::Enumeration;
pub use error::{Error, ErrorKind, Result};
pub use file_kind::FileKind;
pub use graph::{Graph, Node, Value};
pub use op::{Effect, MAX_F32_TERMS, MAX_OPERANDS, Op, Pooling, Reduction, Requirement};
pub use origin::Origin;
pub use peers::{EarlySum, Peers, Sum};
pub use plan::{ALIGNMENT, Place, Plan};
pub use printable::Printable;
pub use product::{Product, ProductKind};
pub use program::{Binary, Instruction, MAX_REGISTERS, Output, Program, Register, Unary};
pub use scan::{HAS_SCANS, MAX_SCAN_OPERANDS, Scan, ScanLayout};
pub use shape::{MAX_RANK, Shape, Type, resolve_axis};
pub use type_error::TypeError;
pub use window::{Axis, AxisMap, Conv, ConvDims, Fill, Phase, Phases, Window};
