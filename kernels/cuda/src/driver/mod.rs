//! The seam between bitgrad and whatever runs its kernels.

mod calls;
pub(crate) mod card;
mod copies;
#[cfg(any(test, feature = "emulator"))]
#[cfg_attr(not(feature = "emulator"), expect(dead_code, reason = "only its checks are tested"))]
mod emulated_graph;
#[cfg(feature = "emulator")]
pub(crate) mod emulator;
pub(crate) mod nvrtc;
pub(crate) mod real;

use bitgrad_ir::Result;

use crate::DeviceSum;

pub(crate) type Address = u64;

/// A loaded kernel. It stays loaded until the process ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Function(pub usize);

/// Device memory that a call may touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Extent {
    pub address: Address,
    pub bytes: usize,
    pub writable: bool,
}

/// A launch whose buffers are known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub name: &'static str,
    pub function: Function,
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
    /// The kernel's `Args`.
    pub arguments: Vec<u64>,
    pub extents: Vec<Extent>,
}

/// One device, with one queue that runs work in the order in which it was given.
///
/// Unsafe methods need every address to lie in memory that stays allocated until the queue has
/// passed the work, and every call to fit its kernel.
pub(crate) trait Driver: Send + Sync {
    /// At least one byte, on a multiple of 256. `None` if the device has too little left.
    fn allocate(&self, bytes: usize) -> Result<Option<Address>>;

    /// The queue must have passed all work on it.
    unsafe fn free(&self, address: Address) -> Result<()>;

    /// Host memory for the device to copy from, on a multiple of 256. `None` if there is none to be had.
    fn allocate_pinned(&self, bytes: usize) -> Option<usize>;

    /// No copy may be reading it.
    unsafe fn free_pinned(&self, address: usize, bytes: usize);

    /// Queues a copy. `bytes` may change as soon as this returns.
    unsafe fn upload(&self, address: Address, bytes: &[u8]) -> Result<()>;

    /// Copies beside the queue, which must have passed all work on the target, and waits for that
    /// copy alone. `is_pinned` says that the bytes lie in memory from `allocate_pinned`.
    unsafe fn upload_beside(&self, address: Address, bytes: &[u8], is_pinned: bool) -> Result<()>;

    /// Queues a copy of at least one byte, and waits for the queue.
    unsafe fn download(&self, address: Address, bytes: &mut [u8]) -> Result<()>;

    /// Makes the device the calling thread's, and returns the queue as a CUDA stream.
    fn queue(&self) -> Result<*mut std::ffi::c_void>;

    /// Returns a second stream, whose work from now on comes behind all that is in the queue.
    fn fork(&self) -> Result<*mut std::ffi::c_void>;

    /// Puts the queue's later work behind all that is in the second stream.
    fn join(&self) -> Result<()>;

    /// Waits for the queue.
    fn synchronize(&self) -> Result<()>;

    /// Leaves all later waits for the queue to `peers`, whose sums are in it.
    fn wait_through(&self, peers: &'static dyn DeviceSum);

    /// `image` comes from this driver's compiler.
    unsafe fn load(&self, image: &[u8], name: &str) -> Result<Function>;

    unsafe fn launch(&self, call: &Call) -> Result<()>;

    /// Calls to be launched as one. Each waits for the earlier ones that its `dependencies` list.
    unsafe fn record(
        &'static self,
        calls: &[Call],
        dependencies: &[Vec<usize>],
    ) -> Result<Box<dyn Recording>>;
}

/// A CUDA graph. Its methods are unsafe as [`Driver`]'s are.
pub(crate) trait Recording: Send {
    /// Gives one call other buffers, from the next launch on.
    unsafe fn update(&mut self, position: usize, call: &Call) -> Result<()>;

    unsafe fn launch(&mut self) -> Result<()>;
}
