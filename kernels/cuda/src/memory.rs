//! Device memory, from an allocator that keeps what is freed.
//!
//! All kernels run in one queue, so a freed block can be handed out again at once: whatever uses
//! it next is queued behind whatever used it last.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::atomic::Ordering::SeqCst;

use bitgrad_ir::{Error, ErrorKind, Result};

use crate::driver::Address;
use crate::{Gpu, lock};

/// Smaller uploads gain nothing from a stream of their own.
const LEAST_BYTES_BESIDE: usize = 64 << 10;

/// Larger ones take that stream even if they must first wait for the queue.
const MOST_BYTES_QUEUED: usize = 1 << 20;

/// Bytes on a GPU.
pub struct Memory {
    gpu: &'static Gpu,
    address: Address,
    len: usize,
}

#[derive(Default)]
pub(crate) struct Pool {
    /// By size class, the longest free first, with how much work had been queued by then.
    free: HashMap<usize, VecDeque<(Address, u64)>>,
    in_use: usize,
    peak: usize,
}

/// Rounds up by at most an eighth, so that blocks of nearly one size serve each other.
pub(crate) fn size_class(len: usize) -> usize {
    len.next_multiple_of(1 << len.max(1).ilog2().saturating_sub(3).max(9))
}

impl Gpu {
    /// `len` bytes that may hold anything.
    pub fn allocate(&'static self, len: usize) -> Result<Memory> {
        self.take(len, |free| free.pop_back())
    }

    /// A copy of `bytes`. A large one travels beside running kernels, and first passes through pinned
    /// memory unless it [lies there](Gpu::pinned).
    pub fn upload(&'static self, bytes: &[u8]) -> Result<Memory> {
        if bytes.len() < LEAST_BYTES_BESIDE {
            let mut memory = self.allocate(bytes.len())?;
            return memory.write(bytes).map(|()| memory);
        }
        let (finished, mut is_idle) = (self.finished.load(SeqCst), true);
        // The batch that was just dropped may not be known to be idle yet. A second block breaks that.
        let mut memory = self.take(bytes.len(), |free| {
            let is_oldest_idle = free.front()?.1 <= finished;
            if !is_oldest_idle && free.len() == 1 {
                return None;
            }
            is_idle = is_oldest_idle;
            free.pop_front()
        })?;
        if !is_idle && bytes.len() <= MOST_BYTES_QUEUED {
            return memory.write(bytes).map(|()| memory);
        } else if !is_idle {
            self.synchronize()?;
        }
        let is_pinned = self.is_pinned(bytes);
        self.count_upload(bytes.len(), is_idle, is_pinned);
        // SAFETY: the block has that length, and the queue has passed all work on it.
        unsafe { self.driver.upload_beside(memory.address, bytes, is_pinned)? };
        Ok(memory)
    }

    fn count_upload(&self, bytes: usize, overlaps: bool, is_pinned: bool) {
        let mut traffic = lock(&self.traffic);
        traffic.uploaded += bytes;
        traffic.overlapped += if overlaps { bytes } else { 0 };
        traffic.staged += if is_pinned { 0 } else { bytes };
    }

    /// The most bytes that were in use at once since the last call.
    pub fn take_peak_bytes(&self) -> usize {
        let pool = &mut *lock(&self.pool);
        std::mem::replace(&mut pool.peak, pool.in_use)
    }

    /// Runs something that the driver needs memory for, which the kept blocks may have taken.
    pub(crate) fn with_room<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.give_back(&mut lock(&self.pool))?;
                attempt()
            }
            result => result,
        }
    }

    fn block_bytes(&self, len: usize) -> usize {
        if self.is_exact { len } else { size_class(len) }
    }

    fn give_back(&self, pool: &mut Pool) -> Result<()> {
        self.synchronize()?;
        let mut kept = std::mem::take(&mut pool.free).into_values().flatten();
        // SAFETY: nothing owns the block, and the queue has passed all work on it.
        kept.try_for_each(|(address, _)| unsafe { self.driver.free(address) })
    }

    fn take(
        &'static self,
        len: usize,
        choose: impl FnOnce(&mut VecDeque<(Address, u64)>) -> Option<(Address, u64)>,
    ) -> Result<Memory> {
        if len == 0 {
            return Ok(Memory { gpu: self, address: 0, len });
        }
        let (class, mut pool) = (self.block_bytes(len), lock(&self.pool));
        let mut address = pool.free.get_mut(&class).and_then(choose).map(|(address, _)| address);
        if address.is_none() {
            address = self.driver.allocate(class)?;
        }
        if address.is_none() {
            self.give_back(&mut pool)?;
            address = self.driver.allocate(class)?;
        }
        let Some(address) = address else {
            let mebibytes = |bytes: usize| bytes.div_ceil(1 << 20);
            let (asked, held) = (mebibytes(len), mebibytes(pool.in_use));
            let message = format!(
                "{self} has no room for {asked} MiB beside the {held} MiB that bitgrad holds; use smaller batches"
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        };
        pool.in_use += class;
        pool.peak = pool.peak.max(pool.in_use);
        Ok(Memory { gpu: self, address, len })
    }
}

impl Memory {
    /// The GPU that holds it.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// Its size in bytes.
    pub fn bytes(&self) -> usize {
        self.len
    }

    /// Overwrites it, behind all work queued so far.
    ///
    /// # Panics
    /// If the lengths differ.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.len);
        self.write_at(0, bytes)
    }

    /// [`Memory::write`], for a part of it.
    ///
    /// # Panics
    /// If the part does not lie within it.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset <= self.len && bytes.len() <= self.len - offset);
        if bytes.is_empty() {
            return Ok(());
        }
        let address = self.address + offset as Address;
        self.gpu.count_upload(bytes.len(), false, false);
        // SAFETY: the block is this long, and is only freed after the queue has been waited for.
        self.gpu.enqueue(|| unsafe { self.gpu.driver.upload(address, bytes) })
    }

    /// Waits for all work queued so far, and copies it to the host.
    ///
    /// # Panics
    /// If the lengths differ.
    pub fn read(&self, bytes: &mut [u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.len);
        if bytes.is_empty() {
            return Ok(());
        }
        {
            let mut traffic = lock(&self.gpu.traffic);
            traffic.downloaded += bytes.len();
            traffic.downloads += 1;
        }
        // SAFETY: the block is this long.
        self.gpu.wait(|| unsafe { self.gpu.driver.download(self.address, bytes) })
    }

    pub(crate) fn address(&self) -> Address {
        self.address
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.len > 0 {
            let (class, mut pool) = (self.gpu.block_bytes(self.len), lock(&self.gpu.pool));
            pool.in_use -= class;
            pool.free
                .entry(class)
                .or_default()
                .push_back((self.address, self.gpu.queued.load(SeqCst)));
        }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes on {})", self.len, self.gpu)
    }
}
