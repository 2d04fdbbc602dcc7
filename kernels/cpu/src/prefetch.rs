//! Asks for memory ahead of its use, where a kernel uses too many places for hardware to follow.

pub(crate) const CACHE_LINE: usize = 64;

/// Asks for these values, which need not exist, to be brought into the second-level cache.
#[inline(always)]
pub(crate) fn prefetch<T>(values: *const T, len: usize) {
    for offset in (0..len * size_of::<T>()).step_by(CACHE_LINE) {
        prefetch_line(values.cast::<i8>().wrapping_add(offset));
    }
}

/// As [`prefetch`], but into the first-level cache. Only x86 gains by it.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "it does nothing there"))]
pub(crate) fn prefetch_near<T>(values: *const T, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..len * size_of::<T>()).step_by(CACHE_LINE) {
        use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: SSE is part of the target, and a prefetch cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(values.cast::<i8>().wrapping_add(offset)) }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn prefetch_line(address: *const i8) {
    use core::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
    // SAFETY: SSE is part of the target, and a prefetch cannot fault.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address) }
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn prefetch_line(address: *const i8) {
    // SAFETY: a prefetch cannot fault.
    unsafe {
        core::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack));
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn prefetch_line(_address: *const i8) {}

/// The rows of an `f32` matrix that an epilogue is about to read or write. A kernel asks for a
/// tile's while it computes that tile, when the memory has nothing else to do.
#[derive(Clone, Copy)]
#[cfg_attr(
    not(any(target_arch = "x86_64", feature = "bit-planes")),
    expect(dead_code, reason = "only AVX-512 kernels ask")
)]
pub(crate) struct RowsAhead {
    pub start: *const f32,
    pub columns: usize,
}

// SAFETY: nothing is read or written through it.
unsafe impl Sync for RowsAhead {}

#[cfg(any(target_arch = "x86_64", feature = "bit-planes"))]
impl RowsAhead {
    /// From this element on.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        Self {
            start: self.start.wrapping_add(row.wrapping_mul(self.columns).wrapping_add(column)),
            ..self
        }
    }
}
