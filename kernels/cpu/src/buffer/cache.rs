//! Keeps the buffers of eager ops for the next ones.
//!
//! An allocator clears a large block, or hands it back to the system and faults it in again. Either
//! takes longer than a simple op on it.

use alloc::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::Buffer;
use crate::Fault;

/// Smaller buffers cost the allocator little.
const LEAST_BYTES: usize = 32 << 10;

/// The most that the idle buffers of a process hold together.
const MOST_BYTES: usize = 64 << 20;

static IDLE: Mutex<Cache> = Mutex::new(Cache { buffers: VecDeque::new(), bytes: 0 });

struct Cache {
    /// The latest come last. None has `is_recycled`, so dropping one frees it.
    buffers: VecDeque<Buffer>,
    bytes: usize,
}

impl Cache {
    /// The latest of this length, which is the likeliest to be in the processor's caches.
    fn take(&mut self, len: usize) -> Option<Buffer> {
        let position = self.buffers.iter().rposition(|buffer| buffer.len == len)?;
        self.bytes -= len;
        self.buffers.remove(position)
    }

    fn put(&mut self, buffer: Buffer) {
        self.bytes += buffer.len;
        self.buffers.push_back(buffer);
        while self.bytes > MOST_BYTES {
            self.bytes -= self.buffers.pop_front().map_or(0, |oldest| oldest.len);
        }
    }
}

fn idle() -> MutexGuard<'static, Cache> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Buffer {
    /// `len` bytes that may hold anything, for one who writes them all.
    pub fn recycled(len: usize) -> Result<Self, Fault> {
        if !(LEAST_BYTES..=MOST_BYTES / 2).contains(&len) {
            return Self::zeroed(len);
        }
        let known = idle().take(len);
        let mut buffer = known.map_or_else(|| Self::zeroed(len), Ok)?;
        buffer.is_recycled = true;
        Ok(buffer)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if core::mem::take(&mut self.is_recycled) {
            idle().put(core::mem::take(self));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_buffer_comes_back_and_the_oldest_give_way() {
        let mut cache = Cache { buffers: VecDeque::new(), bytes: 0 };
        let len = MOST_BYTES / 3;
        for mark in 1..=5 {
            let mut buffer = Buffer::zeroed(len).unwrap();
            buffer[0] = mark;
            cache.put(buffer);
        }
        assert!(cache.take(len - 1).is_none());
        assert!(core::iter::from_fn(|| cache.take(len)).map(|buffer| buffer[0]).eq([5, 4, 3]));
        assert_eq!(cache.bytes, 0);
    }
}
