//! Keeps one copy of equal prepared weights, however many kernels hold them.
//!
//! A packed layout depends on more than the weights, and only its family knows on what. So buffers
//! are told apart by their bytes, which cannot be wrong. The table holds none alive.

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::cell::UnsafeCell;
use core::ops::Deref;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use super::Buffer;

/// A smaller buffer is not worth an entry.
const LEAST_BYTES: usize = 4 << 10;
/// The words that a key is made from.
const SAMPLES: usize = 256;

/// Read-only bytes that start on a cache line.
#[derive(Debug)]
pub struct SharedBuffer(Arc<Entry>);

#[derive(Debug)]
struct Entry {
    bytes: Buffer,
    /// `None` unless it is in the table.
    key: Option<u64>,
}

impl Buffer {
    /// The same bytes, in the memory of an equal buffer if one has been shared and is still held.
    pub fn shared(self) -> SharedBuffer {
        if self.len() < LEAST_BYTES {
            return SharedBuffer(Arc::new(Entry { bytes: self, key: None }));
        }
        let words = self.as_chunks().0;
        let mix = |key: u64, &word| {
            (key.rotate_left(23) ^ u64::from_le_bytes(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let key = words.iter().step_by((words.len() / SAMPLES) | 1).fold(self.len() as u64, mix);
        let known = TABLE.with(key, |table, place| table[place.ok()?].1.upgrade());
        match known {
            Some(known) if *known.bytes == *self => SharedBuffer(known),
            Some(_) => SharedBuffer(Arc::new(Entry { bytes: self, key: None })),
            None => {
                let entry = Arc::new(Entry { bytes: self, key: Some(key) });
                TABLE.with(key, |table, place| match place {
                    Ok(place) => table[place].1 = Arc::downgrade(&entry),
                    Err(place) => table.insert(place, (key, Arc::downgrade(&entry))),
                });
                SharedBuffer(entry)
            }
        }
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Some(key) = self.key else { return };
        TABLE.with(key, |table, place| {
            // Another thread may have put its own buffer under this key.
            if let Some(place) = place.ok().filter(|&place| table[place].1.strong_count() == 0) {
                table.remove(place);
            }
            if table.is_empty() {
                *table = Vec::new();
            }
        });
    }
}

/// In the order of their keys.
type Entries = Vec<(u64, Weak<Entry>)>;

/// Behind a spin lock, since a build without `std` has no other.
struct Table {
    is_locked: AtomicBool,
    entries: UnsafeCell<Entries>,
}

// SAFETY: the entries are reached only under the lock, and may be sent to any thread.
unsafe impl Sync for Table {}

static TABLE: Table =
    Table { is_locked: AtomicBool::new(false), entries: UnsafeCell::new(Vec::new()) };

impl Table {
    /// Gives `work` the entries, and where `key` is or belongs. It must not drop an [`Entry`].
    fn with<T>(&self, key: u64, work: impl FnOnce(&mut Entries, Result<usize, usize>) -> T) -> T {
        while self.is_locked.swap(true, Acquire) {
            #[cfg(feature = "std")]
            std::thread::yield_now();
            core::hint::spin_loop();
        }
        // SAFETY: this thread holds the lock.
        let entries = unsafe { &mut *self.entries.get() };
        let place = entries.binary_search_by_key(&key, |entry| entry.0);
        let result = work(entries, place);
        self.is_locked.store(false, Release);
        result
    }
}

#[test]
fn only_equal_bytes_share_memory() {
    let with = |at: usize| {
        let mut buffer = Buffer::copy_of(&[0xa7; 3 * LEAST_BYTES]).unwrap();
        buffer[at] = 1;
        buffer.shared()
    };
    // The key does not see the last two apart.
    let [first, same, other, alike] = [8, 8, 0, 9].map(with);
    assert_eq!(first.as_ptr(), same.as_ptr());
    assert_eq!([first[8], other[0], alike[9], other[8], alike[8]], [1, 1, 1, 0xa7, 0xa7]);
}
