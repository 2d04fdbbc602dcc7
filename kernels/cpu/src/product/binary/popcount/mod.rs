//! The XOR-popcount method: `sum = depth - 2 * popcount(patch ^ weights)`.
//!
//! A panel holds, for each word of a patch, that word of each of its 32 columns. So columns lie in
//! the lanes, and nothing is summed across a vector.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod simd128;

use bitgrad_ir::WORD_BITS;
use bytemuck::{cast_slice, cast_slice_mut};

use super::bits::transpose;
use super::method::{Method, SumRow, SumType};
use crate::Cpu;
use crate::product::vectorized;

/// One step along K: 32 bits of each column of a panel.
type PanelRow = [u32; WORD_BITS];

/// Writes `depth - 2 * differing bits` to 32 columns of each row of `sums`, from column `first`.
/// A patch has one word for each row of the panel. `Popcount::new` says in which type it writes.
///
/// # Safety
/// The processor has the function's instruction set.
type Microkernel =
    unsafe fn(patches: &[u32], panel: &[PanelRow], depth: i32, sums: &mut [SumRow], first: usize);

pub(super) struct Popcount {
    cpu: Cpu,
    depth: usize,
    name: &'static str,
    microkernel: Microkernel,
    sum_type: SumType,
}

impl Popcount {
    pub(super) fn new(cpu: Cpu, depth: usize) -> Self {
        let (name, microkernel, sum_type): (_, Microkernel, _) = match cpu.isa() {
            #[cfg(target_arch = "x86_64")]
            crate::Isa::Avx512 if cpu.has(crate::Extension::Vpopcntdq) => {
                ("avx512 packed popcount", avx512::microkernel, SumType::F32)
            }
            #[cfg(target_arch = "x86_64")]
            crate::Isa::Avx2 | crate::Isa::Avx512 => {
                ("avx2 packed popcount", avx2::microkernel, SumType::I32)
            }
            #[cfg(target_arch = "aarch64")]
            crate::Isa::Neon => ("neon packed popcount", neon::microkernel, SumType::F32),
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            crate::Isa::Simd128 => ("simd128 packed popcount", simd128::microkernel, SumType::F32),
            _ => ("portable packed popcount", portable, SumType::I32),
        };
        Self { cpu, depth, name, microkernel, sum_type }
    }
}

impl Method for Popcount {
    fn name(&self) -> &'static str {
        self.name
    }

    fn sum_type(&self) -> SumType {
        self.sum_type
    }

    fn patch_words(&self) -> usize {
        self.depth.div_ceil(WORD_BITS)
    }

    fn panel_bytes(&self) -> usize {
        self.patch_words() * size_of::<PanelRow>()
    }

    fn pack(&self, column: &[u32], panel: &mut [u8]) {
        let steps: &mut [PanelRow] = cast_slice_mut(panel);
        vectorized(
            self.cpu,
            #[inline(always)]
            || {
                for (step, rows) in steps.iter_mut().zip(column.chunks(WORD_BITS)) {
                    *step = transpose(rows.try_into().unwrap_or_else(|_| {
                        core::array::from_fn(|row| rows.get(row).copied().unwrap_or(0))
                    }));
                }
            },
        );
    }

    fn multiply(
        &self,
        patches: &[u32],
        _: &mut [u8],
        _: usize,
        panels: &[&[u8]],
        sums: &mut [SumRow],
    ) {
        for (place, panel) in panels.iter().enumerate() {
            let (panel, depth) = (cast_slice(panel), self.depth as i32);
            // SAFETY: `new` chose the microkernel for an instruction set that the `Cpu` proves.
            unsafe { (self.microkernel)(patches, panel, depth, sums, place * WORD_BITS) }
        }
    }
}

/// How many steps fit a byte that counts up to eight bits in each.
const BYTE_STEPS: usize = u8::MAX as usize / 8;

/// Counts bits within bytes, which needs no special instruction and vectorizes anywhere.
fn portable(patches: &[u32], panel: &[PanelRow], depth: i32, sums: &mut [SumRow], first: usize) {
    for (patch, sums) in patches.chunks_exact(panel.len()).zip(sums) {
        let mut counts = [0_u32; WORD_BITS];
        for (words, steps) in patch.chunks(BYTE_STEPS).zip(panel.chunks(BYTE_STEPS)) {
            let mut bytes = [0_u32; WORD_BITS];
            for (word, step) in words.iter().zip(steps) {
                for (bytes, weights) in bytes.iter_mut().zip(step) {
                    let bits = word ^ weights;
                    let pairs = bits.wrapping_sub(bits >> 1 & 0x5555_5555);
                    let nibbles = (pairs & 0x3333_3333).wrapping_add(pairs >> 2 & 0x3333_3333);
                    *bytes = bytes.wrapping_add(nibbles.wrapping_add(nibbles >> 4) & 0x0F0F_0F0F);
                }
            }
            for (count, bytes) in counts.iter_mut().zip(bytes) {
                let halves = (bytes & 0x00FF_00FF).wrapping_add(bytes >> 8 & 0x00FF_00FF);
                *count = count.wrapping_add(halves.wrapping_add(halves >> 16) & 0xFFFF);
            }
        }
        for (sum, count) in sums[first..][..WORD_BITS].iter_mut().zip(counts) {
            *sum = depth.wrapping_sub(count.cast_signed() << 1).cast_unsigned();
        }
    }
}
