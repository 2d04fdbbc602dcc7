//! Four lanes in plain Rust, which the compiler maps to whatever the target always has.

use super::Vector;

kernels!("portable", [f32; 4], wide: [2], flat: 8);

impl Vector for [f32; 4] {
    const LANES: usize = 4;
    const NR_VECTORS: usize = 2;
    const SQUARE: usize = 4;

    #[inline(always)]
    unsafe fn splat(x: f32) -> Self {
        [x; 4]
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { from.cast::<Self>().read() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the trait's contract.
        unsafe { to.cast::<Self>().write(self) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        core::array::from_fn(|i| self[i] + other[i])
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self {
        core::array::from_fn(|i| self[i] * factor[i] + sum[i])
    }

    #[inline(always)]
    unsafe fn total(self) -> f32 {
        // In sight of this sum, the optimizer would scatter the lanes of the whole tile.
        let [a, b, c, d] = core::hint::black_box(self);
        (a + c) + (b + d)
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_step: usize, to: *mut f32, to_step: usize) {
        // SAFETY: the trait's contract.
        unsafe {
            let rows: [Self; 4] = core::array::from_fn(|i| Self::load(from.add(i * from_step)));
            for j in 0..4 {
                rows.map(|row| row[j]).store(to.add(j * to_step));
            }
        }
    }
}
