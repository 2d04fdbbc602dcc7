//! The one way in which kernels use threads.

#[cfg(feature = "std")]
mod team;

use core::marker::PhantomData;
use core::ops::Range;

use bitgrad_ir::ALIGNMENT;

#[cfg(feature = "std")]
pub use self::team::waits_for_pool;
use crate::Cpu;

/// The least elements that a task of a simple pass should have.
pub(crate) const TASK_ELEMENTS: usize = 16 * 1024;

/// A simple pass over this many elements takes about as long as waking a thread.
const WORTH_WAKING: usize = 512 * 1024;

type Task<'a> = &'a (dyn Fn(usize, &mut [u8]) + Sync);

impl Cpu {
    /// With no more threads than tasks, so that none has scratch for nothing.
    pub(crate) fn for_tasks(self, tasks: usize) -> Self {
        self.with_threads(self.threads().min(tasks))
    }

    /// With one thread, if entering the pool would take longer than a pass over these elements.
    pub(crate) fn for_elements(self, elements: usize) -> Self {
        #[cfg(feature = "std")]
        if self.threads() > 1 && rayon::current_thread_index().is_some() {
            return self;
        }
        if elements < WORTH_WAKING { self.with_threads(1) } else { self }
    }

    /// The scratch that [`Cpu::for_each`] needs to give each thread `bytes` of its own.
    pub(crate) fn scratch_for_threads(self, bytes: usize) -> usize {
        bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT * self.threads())
    }

    /// Calls `task(index, own_scratch)` once for each index below `tasks`, in any order and on any
    /// thread. It allocates nothing. `scratch` is split evenly, on cache lines.
    ///
    /// Each thread starts on its own consecutive share of the indices, and then helps the others.
    /// So kernels that number their tasks along the rows find their operands in the right cache.
    pub(crate) fn for_each(self, tasks: usize, scratch: &mut [u8], task: Task) {
        let share = scratch.len() / self.threads() / ALIGNMENT * ALIGNMENT;
        #[cfg(feature = "std")]
        if let threads @ 2.. = self.threads().min(tasks) {
            return team::lead(threads, || distribute(threads, tasks, scratch, share, task));
        }
        (0..tasks).for_each(|index| task(index, &mut scratch[..share]));
    }

    /// Calls `task(start, chunk)` on each chunk of `len` values, as [`Cpu::for_each`] would.
    pub(crate) fn for_chunks<T: Send>(
        self,
        values: &mut [T],
        len: usize,
        task: &(dyn Fn(usize, &mut [T]) + Sync),
    ) {
        let (total, values) = (values.len(), Disjoint::new(values));
        self.for_each(total.div_ceil(len), &mut [], &|index, _| {
            let start = index * len;
            // SAFETY: each index comes once, and the chunks do not overlap.
            task(start, unsafe { values.part(start..total.min(start + len)) });
        });
    }

    /// Runs `work` with the pool's threads at hand, which makes each `for_each` in it far cheaper.
    /// It must not wait for other rayon jobs.
    pub(crate) fn in_pool<T: Send>(self, work: impl FnOnce() -> T + Send) -> T {
        #[cfg(feature = "std")]
        if self.threads() > 1 {
            return team::lead(self.threads(), work);
        }
        work()
    }
}

#[cfg(feature = "std")]
fn distribute(threads: usize, tasks: usize, scratch: &mut [u8], share: usize, task: Task) {
    use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    /// How many tasks of one queue have been taken.
    #[repr(align(64))]
    struct Taken(AtomicUsize);

    let taken = [const { Taken(AtomicUsize::new(0)) }; 16];
    let (queues, scratch) = (threads.min(taken.len()), Disjoint::new(scratch));
    let start = |queue: usize| tasks / queues * queue + queue.min(tasks % queues);
    team::share(&|thread| {
        if thread >= threads {
            return;
        }
        // SAFETY: each thread of a job has its own number.
        let own = unsafe { scratch.part(thread * share..(thread + 1) * share) };
        for queue in (thread..thread + queues).map(|queue| queue % queues) {
            let indices = start(queue)..start(queue + 1);
            let take = |taken: usize| (taken < indices.len()).then_some(taken + 1);
            while let Ok(position) = taken[queue].0.fetch_update(Relaxed, Relaxed, take) {
                task(indices.start + position, own);
            }
        }
    });
}

/// A slice whose parts several tasks write at once.
#[derive(Clone, Copy)]
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is through `part` and `start`, whose callers keep their elements apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Whoever reads or writes through it answers for that as for a [`Disjoint::part`].
    pub(crate) fn start(&self) -> *mut T {
        self.start
    }

    /// Without the first `count`.
    pub(crate) fn skip(self, count: usize) -> Self {
        assert!(count <= self.len);
        Self { start: self.start.wrapping_add(count), len: self.len - count, ..self }
    }

    /// Panics if the range is out of bounds.
    ///
    /// # Safety
    /// While the returned slice lives, no other part may overlap it.
    #[expect(clippy::mut_from_ref, reason = "the caller guarantees exclusive access")]
    #[inline]
    pub(crate) unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range lies within the borrowed slice, and the caller keeps it exclusive.
        unsafe { core::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

#[cfg(all(test, feature = "std"))]
mod tests;
