//! From the index of a task to its part of a product.

use core::ops::Range;

/// Block `index` of `0..len`, which is cut every `size`.
pub(super) fn block(index: usize, size: usize, len: usize) -> Range<usize> {
    index * size..len.min((index + 1) * size)
}

/// The coordinates of the `index`th point of a row-major box.
#[inline]
pub(super) fn unravel<const N: usize>(mut index: usize, counts: [usize; N]) -> [usize; N] {
    let mut coordinates = [0; N];
    for (coordinate, count) in coordinates.iter_mut().zip(counts).rev() {
        if count > 1 {
            (*coordinate, index) = (index % count, index / count);
        }
    }
    coordinates
}
