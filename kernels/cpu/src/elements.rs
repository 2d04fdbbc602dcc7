//! Copies runs of elements of any width, packed ones included.

use core::marker::PhantomData;

use bitgrad_ir::{Type, WORD_BITS};

/// The distance between a value's rows, in elements: the spare bits of a packed row count.
pub(crate) fn row_pitch(ty: &Type) -> usize {
    ty.row_bytes() * 8 / ty.dtype.bits()
}

/// The start of a buffer, which tasks on any thread may make runs of.
#[derive(Clone, Copy)]
pub(crate) struct Shared<'a>(*mut u8, PhantomData<&'a [u8]>);

// SAFETY: it only hands out a pointer, whose users answer for what they do with it.
unsafe impl Sync for Shared<'_> {}

impl<'a> Shared<'a> {
    pub(crate) fn reading(buffer: &'a [u8]) -> Self {
        Self(buffer.as_ptr().cast_mut(), PhantomData)
    }

    pub(crate) fn writing(buffer: &'a mut [u8]) -> Self {
        Self(buffer.as_mut_ptr(), PhantomData)
    }

    /// Whoever uses it answers for the memory's lifetime too.
    #[cfg(feature = "std")]
    pub(crate) fn at(start: *mut u8) -> Self {
        Self(start, PhantomData)
    }

    pub(crate) fn start(self) -> *mut u8 {
        self.0
    }
}

/// The elements `first`, `first + step` and so on of a buffer.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub buffer: *mut u8,
    pub first: usize,
    pub step: usize,
}

impl Run {
    pub(crate) fn dense(buffer: *mut u8, first: usize) -> Self {
        Self { buffer, first, step: 1 }
    }
}

/// Copies `len` elements of `bits` bits each. There is at least one.
///
/// # Safety
/// The runs lie in separate, naturally aligned buffers. No other thread uses the elements of `to`,
/// or, if they are packed, the words that hold them.
#[inline(always)]
pub(crate) unsafe fn copy(bits: usize, from: Run, to: Run, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match bits {
            1 if from.step == 1 && to.step == 1 && to.first % WORD_BITS + len <= WORD_BITS => {
                write_bits(to.buffer, to.first, len, read_bits(from.buffer, from.first, len));
            }
            ..8 => copy_packed(bits, from, to, len),
            8 => copy_as::<u8>(from, to, len),
            16 => copy_as::<u16>(from, to, len),
            32 => copy_as::<u32>(from, to, len),
            _ => copy_as::<u64>(from, to, len),
        }
    }
}

/// # Safety
/// As for [`copy`].
#[inline(never)]
unsafe fn copy_as<T: Copy>(from: Run, to: Run, len: usize) {
    let source = from.buffer.cast::<T>().wrapping_add(from.first);
    let target = to.buffer.cast::<T>().wrapping_add(to.first);
    // SAFETY: the caller's promise.
    unsafe {
        match (from.step, to.step) {
            (1, 1) if len > 4 => target.copy_from_nonoverlapping(source, len),
            (0, 1) => core::slice::from_raw_parts_mut(target, len).fill(*source),
            _ => (0..len).for_each(|i| *target.add(i * to.step) = *source.add(i * from.step)),
        }
    }
}

/// # Safety
/// As for [`copy`].
unsafe fn copy_packed(bits: usize, from: Run, to: Run, len: usize) {
    let (is_dense, mask) = (from.step <= 1 && to.step == 1, (1 << bits) - 1);
    // Multiplying a field by this repeats it over a word.
    let (spread, end) = (u32::MAX / mask, len * bits);
    let mut done = 0;
    while done < end {
        let (source, target) =
            (from.first * bits + done * from.step, to.first * bits + done * to.step);
        let count = if is_dense { (end - done).min(WORD_BITS - target % WORD_BITS) } else { bits };
        // SAFETY: these bits belong to the runs.
        unsafe {
            let fields = match from.step {
                0 => (read_bits(from.buffer, source, bits) & mask) * spread,
                _ => read_bits(from.buffer, source, count),
            };
            write_bits(to.buffer, target, count, fields);
        }
        done += count;
    }
}

/// Clears what is left of the word in which a row of packed elements ends, just before `end`.
///
/// # Safety
/// As for [`copy`], for the last element of that row.
#[inline]
pub(crate) unsafe fn clear_spare_bits(bits: usize, buffer: *mut u8, end: usize) {
    let spare = (end * bits).wrapping_neg() % WORD_BITS;
    if spare > 0 {
        // SAFETY: the caller's promise.
        unsafe { write_bits(buffer, end * bits, spare, 0) };
    }
}

/// Lays rows of one word each end to end, without their spare bits. They fill whole words.
pub(crate) fn join_rows(rows: &[u32], columns: usize, joined: &mut [u32]) {
    let (mut pending, mut count, mut word) = (0u64, 0, 0);
    for &row in rows {
        pending |= u64::from(row & ((1 << columns) - 1)) << count;
        count += columns;
        if count >= WORD_BITS {
            joined[word] = pending as u32;
            (pending, count, word) = (pending >> WORD_BITS, count - WORD_BITS, word + 1);
        }
    }
}

/// The inverse of [`join_rows`].
pub(crate) fn split_rows(joined: &[u32], columns: usize, rows: &mut [u32]) {
    let (mut pending, mut count, mut word) = (0u64, 0, 0);
    for row in rows {
        if count < columns {
            pending |= u64::from(joined[word]) << count;
            (count, word) = (count + WORD_BITS, word + 1);
        }
        *row = pending as u32 & ((1 << columns) - 1);
        (pending, count) = (pending >> columns, count - columns);
    }
}

/// The `count` bits from `first`, at most a word of them, and garbage above.
///
/// # Safety
/// The buffer is aligned to a word, and has those bits.
#[inline]
unsafe fn read_bits(buffer: *const u8, first: usize, count: usize) -> u32 {
    let (word, shift) = (buffer.cast::<u32>().wrapping_add(first / WORD_BITS), first % WORD_BITS);
    // SAFETY: each word that is read holds some of the bits.
    unsafe {
        let above = if shift + count > WORD_BITS { *word.add(1) << (WORD_BITS - shift) } else { 0 };
        *word >> shift | above
    }
}

/// Replaces the `count` bits from `first`, which lie in one word.
///
/// # Safety
/// The buffer is aligned to a word, and no other thread uses that one.
#[inline]
unsafe fn write_bits(buffer: *mut u8, first: usize, count: usize, bits: u32) {
    let (word, shift) = (buffer.cast::<u32>().wrapping_add(first / WORD_BITS), first % WORD_BITS);
    let mask = (((1u64 << count) - 1) as u32) << shift;
    // SAFETY: the caller's promise.
    unsafe { *word = *word & !mask | bits << shift & mask };
}
