//! The float operand, in any precision.

use bitgrad_ir::DType;
use bytemuck::{cast, cast_slice};

use super::microkernel::{LANES, Line, LutKernels};
use crate::Cpu;
use crate::prefetch::prefetch;
use crate::simd::{self, Lanes, Vectorized};

#[derive(Clone, Copy)]
pub(super) enum Floats<'a> {
    Single(&'a [f32]),
    Half { cpu: Cpu, halves: &'a [u16], dtype: DType },
}

impl<'a> Floats<'a> {
    pub fn new(cpu: Cpu, dtype: DType, bytes: &'a [u8]) -> Self {
        match dtype {
            DType::F32 => Self::Single(cast_slice(bytes)),
            _ => Self::Half { cpu, halves: cast_slice(bytes), dtype },
        }
    }

    /// Asks for the `len` floats from `start`, which will be read soon.
    #[inline]
    pub fn prefetch(self, start: usize, len: usize) {
        match self {
            Self::Single(floats) => prefetch(floats.as_ptr().wrapping_add(start), len),
            Self::Half { halves, .. } => prefetch(halves.as_ptr().wrapping_add(start), len),
        }
    }

    /// Fills each line with `len` floats and then zeros. The lines start `step` floats apart.
    pub fn read_lines(
        self,
        kernels: LutKernels,
        start: usize,
        step: usize,
        len: usize,
        lines: &mut [Line],
    ) {
        match self {
            Self::Single(floats) if len == LANES => kernels.copy(&floats[start..], step, lines),
            _ => self.widen(start, step, len, lines),
        }
    }

    /// The `len` floats from `start`, and zeros to end the line: in place, or else in `spare`.
    #[inline]
    pub fn lines(self, start: usize, len: usize, spare: &'a mut [Line]) -> &'a [Line] {
        if let (Self::Single(floats), 0) = (self, len % LANES) {
            return floats[start..][..len].as_chunks().0;
        }
        let (whole, rest) = spare.split_at_mut(len / LANES);
        self.widen(start, LANES, LANES, whole);
        if !rest.is_empty() {
            self.widen(start + len - len % LANES, 0, len % LANES, rest);
        }
        spare
    }

    fn widen(self, start: usize, step: usize, len: usize, lines: &mut [Line]) {
        match self {
            Self::Single(floats) => {
                for (index, line) in lines.iter_mut().enumerate() {
                    *line = padded(&floats[start + index * step..][..len]);
                }
            }
            Self::Half { cpu, halves, dtype } => {
                cpu.vectorized(Widen { halves: &halves[start..], dtype, step, len, lines });
            }
        }
    }
}

#[inline(always)]
fn padded<T: Copy + Default>(values: &[T]) -> [T; LANES] {
    values.try_into().unwrap_or_else(|_| {
        let mut line = [T::default(); LANES];
        line[..values.len()].copy_from_slice(values);
        line
    })
}

struct Widen<'a> {
    halves: &'a [u16],
    dtype: DType,
    step: usize,
    len: usize,
    lines: &'a mut [Line],
}

impl Vectorized for Widen<'_> {
    #[inline(always)]
    fn run<V: Lanes>(self) {
        for (index, line) in self.lines.iter_mut().enumerate() {
            // A vector holds two lines. The second is not used.
            let halves: [u16; simd::LANES] =
                cast([padded(&self.halves[index * self.step..][..self.len]); 2]);
            let floats =
                if self.dtype == DType::F16 { V::from_f16(halves) } else { V::from_bf16(halves) };
            [*line, _] = cast::<_, [Line; 2]>(floats.to_array());
        }
    }
}
