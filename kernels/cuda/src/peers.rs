//! All-reduces of device memory.

use std::collections::VecDeque;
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

/// An all-reduce of a plan.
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
}

impl Exchange {
    fn values(&self) -> usize {
        self.own.bytes / size_of::<f32>()
    }

    fn addresses(&self, bases: &[Address]) -> [Address; 2] {
        [self.own, self.total].map(|at| bases[at.base] + at.offset as Address)
    }
}

/// The all-reduces of one run. They finish in the order in which they were started.
///
/// Unsafe methods need bases that fit the exchange, and stay allocated until this has been dropped.
pub(crate) struct Sums {
    gpu: &'static Gpu,
    /// For each that is under way, its terms if it goes through the host.
    started: VecDeque<Vec<f32>>,
    /// Whether the queue has yet to wait for a sum beside it.
    is_forked: bool,
}

impl Sums {
    pub fn new(gpu: &'static Gpu) -> Self {
        Self { gpu, started: VecDeque::new(), is_forked: false }
    }

    /// Until it is finished, nothing may write its terms or touch its total.
    pub unsafe fn start(&mut self, exchange: &Exchange, bases: &[Address]) -> Result<()> {
        let (gpu, [own, total]) = (self.gpu, exchange.addresses(bases));
        let Some(direct) = gpu.device_sum.get() else {
            // SAFETY: the caller vouches for the address.
            let terms = unsafe { self.download(own, exchange.values())? };
            exchange.peers.0.start(&terms);
            self.started.push_back(terms);
            return Ok(());
        };
        self.is_forked = true;
        self.started.push_back(Vec::new());
        // SAFETY: the caller vouches for the addresses, and the queue is joined before they are freed.
        unsafe { direct.sum(own, total, exchange.values(), gpu.driver.fork()?) }
    }

    /// Work that is queued from now on finds the total.
    pub unsafe fn finish(&mut self, exchange: &Exchange, bases: &[Address]) -> Result<()> {
        let (gpu, [own, total], values) = (self.gpu, exchange.addresses(bases), exchange.values());
        let started = self.started.pop_front();
        if let Some(direct) = gpu.device_sum.get() {
            return match started {
                Some(_) => self.join(),
                // SAFETY: the caller vouches for the addresses.
                None => gpu.enqueue(|| unsafe { direct.sum(own, total, values, gpu.enter()?) }),
            };
        }
        // SAFETY: the caller vouches for the address.
        let terms = started.map_or_else(|| unsafe { self.download(own, values) }, Ok)?;
        let mut sums = vec![0.0; values];
        exchange.peers.0.sum(&terms, &mut sums)?;
        if values == 0 {
            return Ok(());
        }
        // SAFETY: as above.
        gpu.enqueue(|| unsafe { gpu.driver.upload(total, bytemuck::cast_slice(&sums)) })
    }

    unsafe fn download(&self, address: Address, values: usize) -> Result<Vec<f32>> {
        let (gpu, mut terms) = (self.gpu, vec![0.0; values]);
        if values > 0 {
            // SAFETY: the caller vouches for the address.
            gpu.wait(|| unsafe {
                gpu.driver.download(address, bytemuck::cast_slice_mut(&mut terms))
            })?;
        }
        Ok(terms)
    }

    fn join(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_forked) {
            return Ok(());
        }
        self.gpu.enqueue(|| self.gpu.driver.join())
    }
}

impl Drop for Sums {
    /// Freed memory is safe only from work in the queue, so a run that fails must join too.
    fn drop(&mut self) {
        self.join().ok();
    }
}
