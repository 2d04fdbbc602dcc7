use alloc::boxed::Box;
use core::fmt;
use core::ops::{Deref, DerefMut};

use bitgrad_ir::ALIGNMENT;

use crate::Fault;

#[cfg(feature = "std")]
mod cache;
mod pages;
mod shared;

pub use shared::SharedBuffer;

/// Owned bytes that start on a cache line.
#[derive(Default)]
pub struct Buffer {
    // Asking the allocator for the alignment would forgo its untouched zero pages.
    storage: Box<[u64]>,
    start: usize,
    len: usize,
    /// Whether its storage goes back to the cache.
    #[cfg(feature = "std")]
    is_recycled: bool,
}

impl Buffer {
    /// `len` zero bytes.
    pub fn zeroed(len: usize) -> Result<Self, Fault> {
        let words = len.saturating_add(ALIGNMENT).div_ceil(size_of::<u64>());
        let storage: Box<[u64]> = bytemuck::allocation::try_zeroed_slice_box(words)
            .map_err(|()| Fault::OutOfMemory { bytes: len })?;
        let start = storage.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Ok(Self {
            storage,
            start,
            len,
            #[cfg(feature = "std")]
            is_recycled: false,
        })
    }

    /// A copy of `bytes`.
    pub fn copy_of(bytes: &[u8]) -> Result<Self, Fault> {
        let mut buffer = Self::zeroed(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.storage)[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.storage)[self.start..][..self.len]
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}
