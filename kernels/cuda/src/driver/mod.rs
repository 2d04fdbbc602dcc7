//! The seam between bitgrad and whatever runs its kernels.

mod calls;
pub(crate) mod card;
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

    /// Queues a copy. `bytes` may change as soon as this returns.
    unsafe fn upload(&self, address: Address, bytes: &[u8]) -> Result<()>;

    /// Copies beside the queue, which must have passed all work on the target, and waits for that
    /// copy alone.
    unsafe fn upload_beside(&self, address: Address, bytes: &[u8]) -> Result<()>;

    /// Queues a copy of at least one byte, and waits for the queue.
    unsafe fn download(&self, address: Address, bytes: &mut [u8]) -> Result<()>;

    /// Makes the device the calling thread's, and returns the queue as a CUDA stream.
    fn queue(&self) -> Result<*mut std::ffi::c_void>;

    /// Waits for the queue.
    fn synchronize(&self) -> Result<()>;

    /// Leaves all later waits for the queue to `peers`, whose sums are in it.
    fn wait_through(&self, peers: &'static dyn DeviceSum);

    /// `image` comes from this driver's compiler.
    unsafe fn load(&self, image: &[u8], name: &str) -> Result<Function>;

    unsafe fn launch(&self, call: &Call) -> Result<()>;

    /// Calls that run one after another, to be launched as one.
    unsafe fn record(&'static self, calls: &[Call]) -> Result<Box<dyn Recording>>;
}

/// A CUDA graph. Its methods are unsafe as [`Driver`]'s are.
pub(crate) trait Recording: Send {
    /// Gives one call other buffers, from the next launch on.
    unsafe fn update(&mut self, position: usize, call: &Call) -> Result<()>;

    unsafe fn launch(&mut self) -> Result<()>;
}
