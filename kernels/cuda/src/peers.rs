//! All-reduces of device memory.

use std::ffi::c_void;

use bitgrad_ir::{Peers, Result};

use crate::Gpu;
use crate::driver::Address;
use crate::schedule::Location;

/// Adds over all ranks without a visit to the host: NCCL.
pub trait DeviceSum: Send + Sync {
    /// Queues the sum of `values` floats on `queue`, a stream of the current context.
    ///
    /// # Safety
    /// Both addresses have that many floats behind them until the queue has passed the sum.
    unsafe fn sum(&self, own: u64, total: u64, values: usize, queue: *mut c_void) -> Result<()>;

    /// Returns once the queue is idle. A sum with a rank that has failed never ends, so this takes the
    /// place of a wait that blocks, and ends the job on any error.
    fn wait(&self, is_idle: &dyn Fn() -> Result<bool>);
}

/// An all-reduce of a plan. It cuts the plan's CUDA graph in two.
pub(crate) struct Exchange {
    pub node: usize,
    pub peers: Peers,
    pub own: Location,
    pub total: Location,
}

impl Gpu {
    /// Makes its context the calling thread's, and returns its stream.
    pub fn enter(&self) -> Result<*mut c_void> {
        self.driver.queue()
    }

    /// Sends all later all-reduces through `sum`. Only the first call counts.
    pub fn connect_peers(&'static self, sum: Box<dyn DeviceSum>) {
        self.driver.wait_through(&**self.device_sum.get_or_init(|| sum));
    }

    /// Whether all-reduces stay on the GPU.
    pub fn has_peers(&self) -> bool {
        self.device_sum.get().is_some()
    }

    /// # Safety
    /// Both addresses have `bytes` behind them until the queue has passed the sum.
    pub(crate) unsafe fn all_reduce(
        &self,
        peers: &Peers,
        [own, total]: [Address; 2],
        bytes: usize,
    ) -> Result<()> {
        let values = bytes / size_of::<f32>();
        if let Some(direct) = self.device_sum.get() {
            // SAFETY: the caller vouches for the addresses.
            return self.enqueue(|| unsafe { direct.sum(own, total, values, self.enter()?) });
        }
        if values == 0 {
            return peers.0.sum(&[], &mut []);
        }
        let (mut terms, mut sums) = (vec![0.0; values], vec![0.0; values]);
        // SAFETY: the caller vouches for the address.
        self.wait(|| unsafe { self.driver.download(own, bytemuck::cast_slice_mut(&mut terms)) })?;
        peers.0.sum(&terms, &mut sums)?;
        // SAFETY: as above.
        self.enqueue(|| unsafe { self.driver.upload(total, bytemuck::cast_slice(&sums)) })
    }
}
