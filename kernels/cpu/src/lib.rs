//! Runs ops and plans on the CPU.
//!
//! Every op has a plain reference, and faster kernels that are chosen at run time by instruction
//! set. The whole API is safe: each entry checks its buffers before a kernel sees them.
//!
//! This crate is internal to bitgrad and has no stable API. Depend on `bitgrad` or
//! `bitgrad-runtime`.

#![no_std]

extern crate alloc;
#[cfg(any(feature = "std", test))]
extern crate std;

mod all_reduce;
mod assert;
mod buffer;
#[cfg(feature = "std")]
pub mod distribution;
mod elements;
mod encoded;
mod executable;
mod fault;
mod isa;
mod kernel;
mod map;
mod moments;
mod movement;
pub mod nan;
mod parallel;
mod peak;
mod pipeline;
mod pool;
mod prefetch;
mod product;
mod random;
mod reduce;
mod reference;
mod routine;
mod scalar;
mod scan;
mod scratch;
mod simd;
#[cfg(feature = "std")]
mod sort;

pub use buffer::{Buffer, SharedBuffer};
pub use encoded::Encoded;
pub use executable::{Executable, NodeFault};
pub use fault::Fault;
pub use isa::{Cpu, Extension, Isa};
pub use kernel::Kernel;
#[cfg(feature = "std")]
pub use parallel::waits_for_pool;
pub use peak::{FmaPeak, run_int8_peak, run_read_peak};

/// Training needs `std`. Without it, the kernels of ops that no model file can hold are left out.
const TRAINS: bool = cfg!(feature = "std");
