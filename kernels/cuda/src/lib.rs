//! Runs ops and plans on NVIDIA GPUs.
//!
//! An op and its types become a [`Routine`]: launches of kernels, whose text is the files in `cu/`
//! and a few generated lines. NVRTC compiles each kernel on first use. The driver and NVRTC are
//! loaded at run time, so building needs neither.
//!
//! This crate is internal to bitgrad and has no stable API. Depend on `bitgrad`.

mod cache;
mod counts;
mod dependencies;
mod driver;
mod executable;
mod gpu;
mod launch;
mod libraries;
mod lowering;
mod memory;
mod ops;
mod peers;
mod pinned;
mod replay;
mod schedule;
mod stages;
mod workspace;

pub use cache::Compiler;
pub use counts::{Census, CountedLaunch, Counts};
pub use driver::card::Uuid;
pub use driver::nvrtc::Nvrtc;
pub use executable::{Executable, NodeError};
pub use gpu::{Gpu, Traffic};
pub use launch::{Launch, Routine, Slot, Source};
pub use libraries::library_folders;
pub use memory::Memory;
pub use ops::plan;
pub use peers::DeviceSum;
pub use pinned::Pinned;
pub use schedule::{Input, Output};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No lock here guards anything that a panic could leave half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
