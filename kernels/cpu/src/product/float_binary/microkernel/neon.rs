//! A line is four 128-bit registers.

use core::arch::aarch64::*;

use super::{LANES, Line, Vector};

super::loops!("neon float-binary table", Quad, rows = 2);

#[derive(Clone, Copy)]
struct Quad([float32x4_t; 4]);

impl Vector for Quad {
    #[inline(always)]
    unsafe fn load(line: &Line) -> Self {
        // SAFETY: NEON is part of the target, and a line holds four registers.
        Self([0, 4, 8, 12].map(|lane| unsafe { vld1q_f32(line.as_ptr().add(lane)) }))
    }

    #[inline(always)]
    unsafe fn store(self, line: &mut Line) {
        for (lanes, values) in line.as_chunks_mut::<4>().0.iter_mut().zip(self.0) {
            // SAFETY: NEON is part of the target, and four lanes hold one register.
            unsafe { vst1q_f32(lanes.as_mut_ptr(), values) };
        }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        // SAFETY: NEON is part of the target.
        Self(core::array::from_fn(|part| unsafe { vaddq_f32(self.0[part], other.0[part]) }))
    }

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        // SAFETY: NEON is part of the target.
        Self(core::array::from_fn(|part| unsafe { vsubq_f32(self.0[part], other.0[part]) }))
    }

    #[inline(always)]
    unsafe fn transpose(source: [&Line; LANES], target: &mut [Line], step: usize) {
        for row in (0..LANES).step_by(4) {
            // SAFETY: NEON is part of the target, and each store covers four lanes of a line.
            unsafe {
                let [a, b, c, d] = [0, 1, 2, 3].map(|i| Self::load(source[row + i]).0);
                for part in 0..4 {
                    let (ac, bd) = (vzipq_f32(a[part], c[part]), vzipq_f32(b[part], d[part]));
                    let (low, high) = (vzipq_f32(ac.0, bd.0), vzipq_f32(ac.1, bd.1));
                    for (column, values) in (4 * part..).zip([low.0, low.1, high.0, high.1]) {
                        vst1q_f32(target[column * step][row..].as_mut_ptr(), values);
                    }
                }
            }
        }
    }
}
