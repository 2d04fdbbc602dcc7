//! Widens a panel of narrow weights once for many rows, where microkernels have no slots to spare
//! for widening it in registers.

use alloc::vec::Vec;

use super::microkernel::{Job, Line, MR, Microkernels, NR, Widening};
use super::packing::Packing;

/// A widened panel stays well within a second-level cache.
const MOST_LINES: usize = 2048;

pub(super) struct Widened {
    /// For fields of a byte, which hold small values.
    microkernels: Microkernels,
    widen: unsafe fn(&[Line], &mut [Line]),
    bits: u32,
    /// As [`Packing::words`], with one for each field of a slot.
    words: Vec<usize>,
}

impl Widened {
    /// For tiles of up to this many rows.
    pub fn new(narrow: &Microkernels, packing: &Packing, rows: usize) -> Option<Self> {
        let Widening { widen, tiles } = narrow.widening?;
        let microkernels = Microkernels { tiles, ..*narrow };
        let fields = (u8::BITS / packing.bits) as usize;
        if !Self::pays(rows) || packing.words.len() * fields > MOST_LINES {
            return None;
        }
        let words =
            packing.words.iter().flat_map(|&word| (word..).step_by(size_of::<u32>()).take(fields));
        Some(Self { microkernels, widen, bits: packing.bits, words: words.collect() })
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
    pub unsafe fn multiply(&self, job: &Job, panels: usize, scratch: &mut [Line]) {
        // Fields of one bit are doubled, so they fill a sum as soon as those of two.
        let short_words = job.short_words * (u8::BITS / self.bits.max(2)) as usize;
        let lines = 1 + job.words.len();
        for panel in 0..panels {
            // SAFETY: the caller's promise. The new job has the terms and sums of this panel.
            unsafe {
                let packed = core::slice::from_raw_parts(job.panels.add(panel * lines), lines);
                scratch[0] = packed[0];
                (self.widen)(&packed[1..], &mut scratch[1..self.lines()]);
                let (words, sums) = (&self.words, job.sums.add(panel * NR));
                let job = Job { words, panels: scratch.as_ptr(), short_words, sums, ..*job };
                self.microkernels.multiply(&job, 1);
            }
        }
    }
}
