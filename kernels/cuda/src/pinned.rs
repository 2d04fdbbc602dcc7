//! Host memory that a GPU copies from by itself, from an allocator that keeps what is freed.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::{fmt, ptr, slice};

use crate::memory::size_class;
use crate::{Gpu, lock};

/// Fewer bytes take the host no time to copy.
const LEAST_BYTES: usize = 1 << 20;

/// The system cannot page it out, so there is no more of it than a few large batches need.
const MOST_BYTES: usize = 1 << 30;

/// Bytes on the host that [`Gpu::upload`] sends without copying them first.
pub struct Pinned {
    gpu: &'static Gpu,
    address: usize,
    len: usize,
}

/// By address.
pub(crate) type PinnedBlocks = BTreeMap<usize, Block>;

pub(crate) struct Block {
    bytes: usize,
    is_free: bool,
}

impl Gpu {
    /// `len` bytes that may hold anything. `None` if they are too few to gain from being pinned, or if
    /// there is no room: ordinary memory does the same job.
    pub fn pinned(&'static self, len: usize) -> Option<Pinned> {
        if !(LEAST_BYTES..=MOST_BYTES).contains(&len) {
            return None;
        }
        let (bytes, mut blocks) = (size_class(len), lock(&self.pinned));
        if let Some((&address, block)) =
            blocks.iter_mut().find(|(_, block)| block.is_free && block.bytes == bytes)
        {
            block.is_free = false;
            return Some(Pinned { gpu: self, address, len });
        }
        let mut total = bytes + blocks.values().map(|block| block.bytes).sum::<usize>();
        blocks.retain(|&address, block| {
            let gives_way = block.is_free && total > MOST_BYTES;
            if gives_way {
                total -= block.bytes;
                // SAFETY: nothing owns the block, and every upload waits for its copy.
                unsafe { self.driver.free_pinned(address, block.bytes) };
            }
            !gives_way
        });
        let address = (total <= MOST_BYTES).then(|| self.driver.allocate_pinned(bytes))??;
        // SAFETY: the block is this long, and nothing else has it.
        unsafe { ptr::with_exposed_provenance_mut::<u8>(address).write_bytes(0, bytes) };
        blocks.insert(address, Block { bytes, is_free: false });
        Some(Pinned { gpu: self, address, len })
    }

    pub(crate) fn is_pinned(&self, bytes: &[u8]) -> bool {
        let (start, blocks) = (bytes.as_ptr().addr(), lock(&self.pinned));
        let nearest = blocks.range(..=start).next_back();
        nearest.is_some_and(|(address, block)| start + bytes.len() <= address + block.bytes)
    }
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: it owns a block of at least this length, all of which has been written.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.len) }
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe {
            slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(self.address), self.len)
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        lock(&self.gpu.pinned).entry(self.address).and_modify(|block| block.is_free = true);
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pinned({} bytes for {})", self.len, self.gpu)
    }
}
