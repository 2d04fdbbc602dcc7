//! Counts the set bits in each of 32 columns, with carry-save adders (Harley-Seal). It needs no
//! popcount instruction, and takes the weights in the order in which they are stored.

use bitgrad_ir::WORD_BITS;

/// The words that go through the adders before one carry comes out.
pub(super) const ROUND: usize = 8;

/// Word `i` holds bit `i` of each column's count.
#[derive(Default)]
pub(super) struct Counter([u32; WORD_BITS]);

impl Counter {
    #[inline(always)]
    pub fn add(&mut self, [a, b, c, d, e, f, g, h]: [u32; ROUND]) {
        let [ones, twos, fours, higher @ ..] = &mut self.0;
        let (a, b, c, d) = (add(ones, a, b), add(ones, c, d), add(ones, e, f), add(ones, g, h));
        let mut carries = add(fours, add(twos, a, b), add(twos, c, d));
        for plane in higher {
            (*plane, carries) = (*plane ^ carries, *plane & carries);
            if carries == 0 {
                break;
            }
        }
    }

    /// Each column's sum of `terms` signs, of which those counted are -1.
    pub fn write_sums(&self, terms: usize, sums: &mut [i32]) {
        sums.fill(terms as i32);
        let planes = (usize::BITS - terms.leading_zeros()) as usize;
        for (place, planes) in self.0[..planes.min(WORD_BITS)].chunks(8).enumerate() {
            // Eight bits of the counts of four columns at once, a byte for each.
            for first in 0..8 {
                let stack = |bytes: u32, plane: &u32| bytes << 1 | plane >> first & 0x0101_0101;
                let bytes = planes.iter().rev().fold(0, stack).to_le_bytes();
                for (sum, byte) in sums.iter_mut().skip(first).step_by(8).zip(bytes) {
                    *sum = sum.wrapping_sub(i32::from(byte) << (8 * place + 1));
                }
            }
        }
    }
}

/// A full adder in each column. Returns the carries.
#[inline(always)]
fn add(sum: &mut u32, a: u32, b: u32) -> u32 {
    let carries = a & b | *sum & (a ^ b);
    *sum ^= a ^ b;
    carries
}
