//! Widens a panel of narrow weights once for many rows, where microkernels have no slots to spare
//! for widening it in registers.

use alloc::vec::Vec;

use super::microkernel::{Job, Line, MR, Microkernels, NR};
use super::packing::Packing;
use crate::Cpu;
use crate::prefetch::prefetch;
use crate::product::vectorized;

/// A widened panel stays well within a second-level cache.
const MOST_LINES: usize = 2048;

pub(super) struct Widened {
    /// For fields of a byte, which hold small values.
    microkernels: Microkernels,
    bits: u32,
    /// As [`Packing::words`], with one for each field of a slot.
    words: Vec<usize>,
}

impl Widened {
    /// For tiles of up to this many rows.
    pub fn new(narrow: &Microkernels, packing: &Packing, rows: usize) -> Option<Self> {
        let microkernels = Microkernels { tiles: narrow.widened?, ..*narrow };
        let fields = (u8::BITS / packing.bits) as usize;
        if !Self::pays(rows) || packing.words.len() * fields > MOST_LINES {
            return None;
        }
        let words =
            packing.words.iter().flat_map(|&word| (word..).step_by(size_of::<u32>()).take(fields));
        Some(Self { microkernels, bits: packing.bits, words: words.collect() })
    }

    pub fn pays(rows: usize) -> bool {
        rows >= 3 * MR
    }

    /// Those of the scratch.
    pub fn lines(&self) -> usize {
        1 + self.words.len()
    }

    /// # Safety
    /// As for [`Microkernels::multiply`].
    pub unsafe fn multiply(&self, cpu: Cpu, job: &Job, panels: usize, scratch: &mut [Line]) {
        let (fields, lines) = ((u8::BITS / self.bits) as usize, 1 + job.words.len());
        // Fields of one bit count twice.
        let (mask, doubling) = (0x0101_0101 * ((1 << self.bits) - 1), u32::from(self.bits == 1));
        for panel in 0..panels {
            // SAFETY: the caller's promise.
            let packed =
                unsafe { core::slice::from_raw_parts(job.panels.add(panel * lines), lines) };
            scratch[0] = packed[0];
            vectorized(
                cpu,
                #[inline(always)]
                || {
                    for (line, widened) in
                        packed[1..].iter().zip(scratch[1..].chunks_exact_mut(fields))
                    {
                        prefetch(core::ptr::from_ref(line).wrapping_add(lines), 1);
                        let mut words = *line;
                        for widened in widened {
                            for column in 0..NR {
                                widened[column] = (words[column] & mask) << doubling;
                                words[column] >>= self.bits;
                            }
                        }
                    }
                },
            );
            let job = Job {
                words: &self.words,
                panels: scratch.as_ptr(),
                short_words: (job.short_words * fields) >> doubling,
                sums: job.sums.wrapping_add(panel * NR),
                ..*job
            };
            // SAFETY: it has the same terms and sums as that panel of the caller's job.
            unsafe { self.microkernels.multiply(&job, 1) };
        }
    }
}
