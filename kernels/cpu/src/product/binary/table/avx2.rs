//! The lookup-table method with `vpshufb`: a register tile of four pairs of rows by two panels.

use core::arch::asm;
use core::arch::x86_64::*;

use bytemuck::cast;

use super::{
    ColumnTerms, HalfCounts, IS_ODD, KBlock, Offset, PATCH_UNIT, Pair, ROUND_STEPS, SumRow, TABLES,
};
use crate::prefetch::prefetch;
use crate::{Cpu, Extension, Isa};

/// AVX-512 without `vpopcntd` has no faster GEMM.
pub(super) fn suits(cpu: Cpu) -> bool {
    cpu.isa() == Isa::Avx2 || cpu.isa() == Isa::Avx512 && !cpu.has(Extension::Vpopcntdq)
}

pub(super) const NAME: &str = "avx2 packed table";

const MR_PAIRS: usize = 4;

#[target_feature(enable = "avx2")]
pub(super) fn select<'a>(pairs: impl Iterator<Item = Pair<'a>>, row_terms: &mut [[f32; 2]]) {
    let (zero, nibble, is_odd) =
        (_mm256_setzero_si256(), _mm256_set1_epi8(0x0F), cast([IS_ODD; 2]));
    // The steps of a patch's words, one in each byte, and how many are odd.
    let split = |words: [u32; PATCH_UNIT], odd: &mut __m256i| {
        // Unpacking stays within 128 bits; this order makes up for doing it twice.
        let bytes = _mm256_permutevar8x32_epi32(cast(words), cast([0, 2, 4, 6, 1, 3, 5, 7]));
        let low = _mm256_and_si256(bytes, nibble);
        let high = _mm256_and_si256(_mm256_srli_epi16::<4>(bytes), nibble);
        let flags =
            _mm256_add_epi8(_mm256_shuffle_epi8(is_odd, low), _mm256_shuffle_epi8(is_odd, high));
        *odd = _mm256_add_epi64(*odd, _mm256_sad_epu8(flags, zero));
        [_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)]
    };
    for ((patches, offsets), terms) in pairs.zip(row_terms) {
        let mut odd = [zero; 2];
        for ((&first, &second), offsets) in patches[0].iter().zip(patches[1]).zip(offsets) {
            let (first, second) = (split(first, &mut odd[0]), split(second, &mut odd[1]));
            for (half, offsets) in offsets.as_chunks_mut::<32>().0.iter_mut().enumerate() {
                let (low, high) = (_mm256_slli_epi16::<4>(first[half]), second[half]);
                *offsets = cast([_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)]);
            }
        }
        let both = _mm256_or_si256(odd[0], _mm256_slli_epi64::<32>(odd[1]));
        let both = _mm_add_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256::<1>(both));
        let both = _mm_cvtepi32_ps(_mm_add_epi32(both, _mm_unpackhi_epi64(both, both)));
        *terms = cast::<_, [[f32; 2]; 2]>(_mm_add_ps(both, both))[0];
    }
}

/// # Safety
/// The offsets come from [`select`].
#[target_feature(enable = "avx2")]
pub(super) unsafe fn count(block: &KBlock, halves: &mut [HalfCounts]) {
    let (tiles, rest) = halves.as_chunks_mut::<MR_PAIRS>();
    let (first_of_rest, rest) = (tiles.len() * MR_PAIRS, rest.as_chunks_mut::<1>().0);
    // SAFETY: the caller vouches for the offsets.
    unsafe {
        if block.panels.len() == 2 {
            microkernel::<MR_PAIRS, 2>(block, 0, tiles);
            microkernel::<1, 2>(block, first_of_rest, rest);
        } else {
            microkernel::<MR_PAIRS, 1>(block, 0, tiles);
            microkernel::<1, 1>(block, first_of_rest, rest);
        }
    }
}

/// # Safety
/// The offsets come from [`select`].
#[target_feature(enable = "avx2")]
unsafe fn microkernel<const PAIRS: usize, const PANELS: usize>(
    block: &KBlock,
    first_pair: usize,
    tiles: &mut [[HalfCounts; PAIRS]],
) {
    let (left, right, stride) = (block.panels[0], block.panels[PANELS - 1], block.stride);
    assert!(!left.is_empty() && left.len() == right.len());
    // A layer of few rows finds its weights in no cache of its core.
    let share = if PAIRS == MR_PAIRS { left.len().div_ceil(tiles.len().max(1)) } else { 0 };
    for (tile, halves) in tiles.iter_mut().enumerate() {
        for next in &block.next[..PANELS] {
            prefetch(next.wrapping_add(tile * share), share);
        }
        let offsets = &block.offsets[(first_pair + tile * PAIRS) * stride..];
        let offsets = &offsets[..(PAIRS - 1) * stride + left.len() * ROUND_STEPS];
        // For each pair and panel: the rounds' bytes added up, and likewise shifted by a nibble.
        let mut totals = [[[_mm256_setzero_si256(); 2]; PANELS]; PAIRS];

        // The four spare registers hold the left panel's plain totals, which saves their stores.
        let mut held = [_mm256_setzero_si256(); MR_PAIRS];

        // Pair `p` adds a round in `ymm{p}` for the left panel, and in `ymm1{p}` for the right.
        // Given intrinsics, the compiler reorders the additions and spills.
        //
        // SAFETY: it reads the slices just checked and, at offsets from `select`, the tables. It
        // writes only `totals` and declared registers.
        unsafe {
            asm!(
                ".p2align 5",
                "2:",
                ".irp step,0,1,2,3,4,5,6",
                r"vmovdqu ymm4, [rsi + 32 * \step]",
                ".if {panels} > 1",
                r"vmovdqu ymm5, [rdi + 32 * \step]",
                ".endif",
                ".irp pair,0,1,2,3",
                r".if \pair < {pairs}",
                r".if \pair == 0",
                r"movzx eax, word ptr [rdx + 2 * \step]",
                r".elseif \pair < 3",
                r"movzx eax, word ptr [rdx + r8 * \pair + 2 * \step]",
                ".else",
                r"movzx eax, word ptr [rdx + r9 + 2 * \step]",
                ".endif",
                "vbroadcasti128 ymm6, [r10 + rax]",
                r".if \step == 0",
                r"vpshufb ymm\pair, ymm6, ymm4",
                ".else",
                "vpshufb ymm7, ymm6, ymm4",
                r"vpaddb ymm\pair, ymm\pair, ymm7",
                ".endif",
                r".if {panels} > 1 && \step == 0",
                r"vpshufb ymm1\pair, ymm6, ymm5",
                ".elseif {panels} > 1",
                "vpshufb ymm6, ymm6, ymm5",
                r"vpaddb ymm1\pair, ymm6, ymm1\pair",
                ".endif",
                ".endif",
                ".endr",
                ".endr",
                ".irp round,0,10,1,11,2,12,3,13",
                r".if (\round - \round / 10 * 10) < {pairs} && \round / 10 < {panels}",
                r".set .Ltotal, 64 * ((\round - \round / 10 * 10) * {panels} + \round / 10)",
                r"vpsrlw ymm6, ymm\round, 4",
                "vpaddb ymm6, ymm6, [rcx + .Ltotal + 32]",
                "vmovdqa [rcx + .Ltotal + 32], ymm6",
                r".if \round >= 10",
                r"vpaddb ymm7, ymm\round, [rcx + .Ltotal]",
                "vmovdqa [rcx + .Ltotal], ymm7",
                ".endif",
                ".endif",
                ".endr",
                "vpaddb ymm8, ymm8, ymm0",
                ".if {pairs} > 1",
                "vpaddb ymm9, ymm9, ymm1",
                "vpaddb ymm14, ymm14, ymm2",
                "vpaddb ymm15, ymm15, ymm3",
                ".endif",
                "add rsi, 32 * {steps}",
                "add rdi, 32 * {steps}",
                "add rdx, 2 * {steps}",
                "cmp rsi, r11",
                "jne 2b",
                pairs = const PAIRS,
                panels = const PANELS,
                steps = const ROUND_STEPS,
                inout("rsi") left.as_ptr() => _,
                inout("rdi") right.as_ptr() => _,
                inout("rdx") offsets.as_ptr() => _,
                in("r8") stride * size_of::<Offset>(),
                in("r9") 3 * stride * size_of::<Offset>(),
                in("r10") TABLES.0.as_ptr(),
                in("r11") left.as_ptr_range().end,
                in("rcx") totals.as_mut_ptr(),
                inout("ymm8") held[0], inout("ymm9") held[1],
                inout("ymm14") held[2], inout("ymm15") held[3],
                out("rax") _,
                out("ymm0") _, out("ymm1") _, out("ymm2") _, out("ymm3") _,
                out("ymm4") _, out("ymm5") _, out("ymm6") _, out("ymm7") _,
                out("ymm10") _, out("ymm11") _, out("ymm12") _, out("ymm13") _,
                options(nostack),
            );
        }
        for ((halves, totals), held) in halves.iter_mut().zip(&mut totals).zip(held) {
            totals[0][0] = held;
            for (place, &totals) in totals.iter().enumerate() {
                for (halves, bytes) in halves.iter_mut().zip(separate(totals)) {
                    for (halves, new) in halves[place].iter_mut().zip(widen(bytes)) {
                        let sum = || _mm256_add_epi16(cast(*halves), new);
                        *halves = cast(if block.is_first { new } else { sum() });
                    }
                }
            }
        }
    }
}

/// Each patch's own bytes. With a 16-bit lane's nibbles summing to `n0` to `n3`, the bytes of
/// `plain` are `n0 + 16 n1` and `n2 + 16 n3`, and those of `shifted` are `n1 + 16 n2` and `n3`, all
/// modulo 256. So the low nibble of one always tells what to take off the other.
#[inline]
#[target_feature(enable = "avx2")]
pub(crate) fn separate([plain, shifted]: [__m256i; 2]) -> [__m256i; 2] {
    let in_plain = _mm256_and_si256(_mm256_slli_epi16::<4>(shifted), _mm256_set1_epi8(!0x0F));
    let in_shifted = _mm256_and_si256(_mm256_srli_epi16::<4>(plain), _mm256_set1_epi16(0xF0));
    [_mm256_sub_epi8(plain, in_plain), _mm256_sub_epi8(shifted, in_shifted)]
}

/// The even bytes and the odd ones, in 16 bits each.
#[inline]
#[target_feature(enable = "avx2")]
pub(crate) fn widen(bytes: __m256i) -> [__m256i; 2] {
    [_mm256_and_si256(bytes, _mm256_set1_epi16(0xFF)), _mm256_srli_epi16::<8>(bytes)]
}

/// One row's sums for one panel, from its [widened](widen) halves.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub(crate) fn sums_of(
    [even, odd]: [__m256i; 2],
    row_term: f32,
    column_terms: &ColumnTerms,
) -> [__m256; 4] {
    let low = |halves| _mm256_and_si256(halves, _mm256_set1_epi32(0xFFFF));
    let halves = [low(even), low(odd), _mm256_srli_epi32::<16>(even), _mm256_srli_epi32::<16>(odd)];
    let mut sums: [__m256; 4] = cast(*column_terms);
    for (sums, halves) in sums.iter_mut().zip(halves) {
        let terms = _mm256_add_ps(*sums, _mm256_set1_ps(row_term));
        *sums = _mm256_fmadd_ps(_mm256_cvtepi32_ps(halves), _mm256_set1_ps(-4.0), terms);
    }
    sums
}

#[target_feature(enable = "avx2,fma")]
pub(super) fn finish(
    halves: &[HalfCounts],
    place: usize,
    row_terms: &[f32],
    column_terms: &ColumnTerms,
    sums: &mut [SumRow],
) {
    let column_terms = *column_terms;
    for ((halves, &row_term), sums) in halves.as_flattened().iter().zip(row_terms).zip(sums) {
        sums.as_chunks_mut::<32>().0[place] =
            cast(sums_of(cast(halves[place]), row_term, &column_terms));
    }
}
