//! The lookup-table method with `tbl`: a register tile of two pairs of rows by one panel.

use core::arch::aarch64::*;

use bytemuck::cast;

use super::{ColumnTerms, HalfCounts, IS_ODD, KBlock, Pair, ROUND_STEPS, SumRow, TABLES};
use crate::{Cpu, Isa};

pub(super) fn suits(cpu: Cpu) -> bool {
    cpu.isa() == Isa::Neon
}

pub(super) const NAME: &str = "neon packed table";

const MR_PAIRS: usize = 2;

#[target_feature(enable = "neon")]
pub(super) fn select<'a>(pairs: impl Iterator<Item = Pair<'a>>, row_terms: &mut [[f32; 2]]) {
    // The steps of four words, one in each byte, and how many are odd.
    let split = |words: [u32; 4], odd: &mut uint16x8_t| {
        let (low, high) = (vandq_u8(cast(words), vdupq_n_u8(0x0F)), vshrq_n_u8::<4>(cast(words)));
        let flags = vaddq_u8(vqtbl1q_u8(cast(IS_ODD), low), vqtbl1q_u8(cast(IS_ODD), high));
        *odd = vpadalq_u8(*odd, flags);
        [vzip1q_u8(low, high), vzip2q_u8(low, high)]
    };
    for ((patches, offsets), terms) in pairs.zip(row_terms) {
        let [first, second] = patches.map(|patch| patch.as_flattened().as_chunks::<4>().0);
        let offsets = offsets.as_flattened_mut().as_chunks_mut::<32>().0;
        let mut odd = [vdupq_n_u16(0); 2];
        for ((&first, &second), offsets) in first.iter().zip(second).zip(offsets) {
            let (first, second) = (split(first, &mut odd[0]), split(second, &mut odd[1]));
            for (half, offsets) in offsets.as_chunks_mut::<16>().0.iter_mut().enumerate() {
                let (low, high) = (vshlq_n_u8::<4>(first[half]), second[half]);
                *offsets = cast([vzip1q_u8(low, high), vzip2q_u8(low, high)]);
            }
        }
        *terms = odd.map(|odd| 2.0 * f32::from(vaddvq_u16(odd)));
    }
}

/// # Safety
/// The offsets come from [`select`].
#[target_feature(enable = "neon")]
pub(super) unsafe fn count(block: &KBlock, halves: &mut [HalfCounts]) {
    let (tiles, rest) = halves.as_chunks_mut::<MR_PAIRS>();
    let (first_of_rest, rest) = (tiles.len() * MR_PAIRS, rest.as_chunks_mut::<1>().0);
    for place in 0..block.panels.len() {
        // SAFETY: the caller vouches for the offsets.
        unsafe {
            microkernel(block, place, 0, tiles);
            microkernel(block, place, first_of_rest, rest);
        }
    }
}

/// # Safety
/// The offsets come from [`select`].
#[target_feature(enable = "neon")]
unsafe fn microkernel<const PAIRS: usize>(
    block: &KBlock,
    place: usize,
    first_pair: usize,
    tiles: &mut [[HalfCounts; PAIRS]],
) {
    let (panel, zeros) = (block.panels[place], [[vdupq_n_u8(0); 2]; PAIRS]);
    for (tile, halves) in tiles.iter_mut().enumerate() {
        let offsets: [_; PAIRS] = core::array::from_fn(|pair| {
            let offsets = &block.offsets[(first_pair + tile * PAIRS + pair) * block.stride..];
            &offsets.as_chunks::<ROUND_STEPS>().0[..panel.len()]
        });
        // The rounds' bytes added up modulo 256, and their high nibbles alone.
        let (mut plain, mut second) = (zeros, zeros);
        for (round, steps) in panel.iter().enumerate() {
            let mut bytes = zeros;
            for (step, &weights) in steps.iter().enumerate() {
                let weights: [uint8x16_t; 2] = cast(weights);
                for pair in 0..PAIRS {
                    let offset = offsets[pair][round][step].into();
                    // SAFETY: an offset from `select` is that of a table.
                    let table = unsafe { vld1q_u8(TABLES.0.as_ptr().cast::<u8>().add(offset)) };
                    for (bytes, weights) in bytes[pair].iter_mut().zip(weights) {
                        *bytes = vaddq_u8(*bytes, vqtbl1q_u8(table, weights));
                    }
                }
            }
            for pair in 0..PAIRS {
                for half in 0..2 {
                    plain[pair][half] = vaddq_u8(plain[pair][half], bytes[pair][half]);
                    second[pair][half] = vsraq_n_u8::<4>(second[pair][half], bytes[pair][half]);
                }
            }
        }
        for pair in 0..PAIRS {
            for half in 0..2 {
                let second = second[pair][half];
                let first = vsubq_u8(plain[pair][half], vshlq_n_u8::<4>(second));
                for (halves, bytes) in halves[pair].iter_mut().zip([first, second]) {
                    let bytes = vreinterpretq_u16_u8(bytes);
                    let widened = [vandq_u16(bytes, vdupq_n_u16(0xFF)), vshrq_n_u16::<8>(bytes)];
                    for (halves, new) in halves[place].iter_mut().zip(widened) {
                        let halves = &mut halves.as_chunks_mut::<8>().0[half];
                        *halves =
                            cast(if block.is_first { new } else { vaddq_u16(cast(*halves), new) });
                    }
                }
            }
        }
    }
}

#[target_feature(enable = "neon")]
pub(super) fn finish(
    halves: &[HalfCounts],
    place: usize,
    row_terms: &[f32],
    column_terms: &ColumnTerms,
    sums: &mut [SumRow],
) {
    let column_terms: [float32x4_t; 8] = cast(*column_terms);
    for ((halves, &row_term), sums) in halves.as_flattened().iter().zip(row_terms).zip(sums) {
        let halves: [uint32x4_t; 4] = cast(halves[place]);
        for (index, sums) in sums.as_chunks_mut::<4>().0[8 * place..][..8].iter_mut().enumerate() {
            let both = halves[index % 4];
            let own = if index < 4 {
                vandq_u32(both, vdupq_n_u32(0xFFFF))
            } else {
                vshrq_n_u32::<16>(both)
            };
            let terms = vaddq_f32(column_terms[index], vdupq_n_f32(row_term));
            *sums = cast(vfmaq_n_f32(terms, vcvtq_f32_u32(own), -4.0));
        }
    }
}
