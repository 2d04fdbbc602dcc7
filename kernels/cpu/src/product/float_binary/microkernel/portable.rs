//! Plain arrays, which the compiler vectorizes as far as the target allows.

use core::array::from_fn;

use super::{LANES, Line, Vector};

super::loops!("portable float-binary table", Line, rows = 1);

impl Vector for Line {
    #[inline(always)]
    unsafe fn load(line: &Line) -> Self {
        *line
    }

    #[inline(always)]
    unsafe fn store(self, line: &mut Line) {
        *line = self;
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        from_fn(|lane| self[lane] + other[lane])
    }

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        from_fn(|lane| self[lane] - other[lane])
    }

    #[inline(always)]
    unsafe fn transpose(source: [&Line; LANES], target: &mut [Line], step: usize) {
        for column in 0..LANES {
            target[column * step] = from_fn(|row| source[row][column]);
        }
    }
}
