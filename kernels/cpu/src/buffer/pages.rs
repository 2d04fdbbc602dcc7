//! Gives a buffer's pages back to the system while they hold nothing of use.

use alloc::vec::Vec;

use super::Buffer;
use crate::Fault;

/// So many bytes are in memory twice.
const STRETCH: usize = 1 << 20;

impl Buffer {
    /// [`Buffer::zeroed`], for one of which much may never be written. An allocator that reuses
    /// memory has to write the zeros, after which the system would have to provide it all.
    pub fn zeroed_lazily(len: usize) -> Result<Self, Fault> {
        let mut buffer = Self::zeroed(len)?;
        release(&mut buffer);
        Ok(buffer)
    }

    /// Appends the bytes to `to`, and gives their pages back to the system as it goes. The buffer
    /// may then hold anything.
    pub fn drain_into(&mut self, to: &mut Vec<u8>) {
        let to_boundary = self.as_ptr().addr().wrapping_neg() % STRETCH;
        let split = to_boundary.min(self.len());
        let (first, rest) = self.split_at_mut(split);
        for stretch in [first].into_iter().chain(rest.chunks_mut(STRETCH)) {
            to.extend_from_slice(stretch);
            release(stretch);
        }
    }
}

/// Some of the bytes become zeros. Freeing them would not do: glibc keeps the pages in the middle of
/// its heap.
#[cfg(all(feature = "std", target_os = "linux"))]
fn release(bytes: &mut [u8]) {
    use core::ffi::{c_int, c_void};

    const MADV_DONTNEED: c_int = 4;
    unsafe extern "C" {
        safe fn getpagesize() -> c_int;
        fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int;
    }
    let page = getpagesize() as usize;
    let skipped = bytes.as_ptr().addr().wrapping_neg() % page;
    if let Some(pages) = bytes.get_mut(skipped..).filter(|rest| rest.len() >= page) {
        // SAFETY: these whole pages are the caller's alone, and stay mapped. Only their bytes change.
        unsafe { madvise(pages.as_mut_ptr().cast(), pages.len() / page * page, MADV_DONTNEED) };
    }
}

#[cfg(not(all(feature = "std", target_os = "linux")))]
fn release(_: &mut [u8]) {}

#[test]
fn every_byte_arrives() {
    for len in [0, 5, 9000, 2 * STRETCH + 12_345] {
        let bytes: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
        let mut to = Vec::from([7]);
        Buffer::copy_of(&bytes).unwrap().drain_into(&mut to);
        assert!(to[0] == 7 && to[1..] == bytes);
    }
}
