//! The four stages: patches become indices, weights become tables, lookups become totals, and
//! totals become sums.

use core::arch::asm;
use core::arch::x86_64::*;

use bytemuck::cast;

use super::super::table::IS_ODD;
use super::super::table::avx2::{separate, sums_of, widen};
use super::{
    AHEAD, ColumnTerms, Indices, KC_STEPS, KC_WORDS, STEP_BITS, SumRow, Tables, Totals, Weights,
};

/// Cuts each pair of patches into the steps of so many blocks, and writes the term of each. Patches
/// start `step` words apart, and a spare word follows the last. Blocks lie `stride` apart among the
/// indices.
#[target_feature(enable = "avx2")]
pub(super) fn index(
    (patches, step): (&[u32], usize),
    blocks: usize,
    (indices, stride): (&mut [Indices], usize),
    row_terms: &mut [[f32; 2]],
) {
    // As in Base64, three bytes hold four steps. Each 16-bit lane gets two, in its top twelve bits.
    let order = cast([[0_u8, 1, 1, 2, 3, 4, 4, 5, 6, 7, 7, 8, 9, 10, 10, 11]; 2]);
    let (factors, is_odd) = (cast([[16_u16, 1]; 8]), cast([IS_ODD; 2]));
    assert!((blocks - 1) * stride + 2 * row_terms.len() <= indices.len());
    assert!((2 * row_terms.len() - 1) * step + blocks * KC_WORDS < patches.len());
    for (pair, terms) in row_terms.iter_mut().enumerate() {
        let mut odd = _mm256_setzero_si256();
        for block in 0..blocks {
            // SAFETY: a word follows each block of both patches.
            let bytes = unsafe {
                let first = patches.as_ptr().add(2 * pair * step + block * KC_WORDS);
                _mm256_loadu2_m128i(first.add(step).cast(), first.cast())
            };
            let lanes = _mm256_mullo_epi16(_mm256_shuffle_epi8(bytes, order), factors);
            let low = _mm256_and_si256(_mm256_srli_epi16::<2>(lanes), _mm256_set1_epi16(0xFC));
            let steps = _mm256_or_si256(low, _mm256_and_si256(lanes, _mm256_set1_epi16(!0x3FF)));
            // SAFETY: the length was checked above.
            unsafe {
                _mm256_storeu_si256(
                    indices.as_mut_ptr().add(block * stride + 2 * pair).cast(),
                    steps,
                )
            };

            let folded = _mm256_xor_si256(steps, _mm256_srli_epi16::<4>(steps));
            let folded = _mm256_and_si256(folded, _mm256_set1_epi8(0x0F));
            odd = _mm256_add_epi8(odd, _mm256_shuffle_epi8(is_odd, folded));
        }
        let odd = _mm256_sad_epu8(odd, _mm256_setzero_si256());
        let odd = _mm256_cvtepi32_ps(_mm256_add_epi32(odd, _mm256_unpackhi_epi64(odd, odd)));
        let [first, second]: [[f32; 4]; 2] = cast(_mm256_add_ps(odd, odd));
        *terms = [first[0], second[0]];
    }
}

/// Makes a block's tables from two panels, by
/// `half(a, w) = floor(popcount(w) / 2) + ceil(popcount(a) / 2) - popcount(a & w)`.
///
/// An entry is one term for the low three bits of `a`, plus one for the high three. A term's nibble
/// may borrow from its neighbour, which the other term then repays.
#[target_feature(enable = "avx2")]
pub(super) fn tabulate([left, right]: [&Weights; 2], tables: &mut Tables) {
    let (nibble, one) = (_mm256_set1_epi8(0x0F), _mm256_set1_epi8(0x11));
    let merge = |low, high| {
        _mm256_or_si256(_mm256_and_si256(nibble, low), _mm256_andnot_si256(nibble, high))
    };
    for ((&left, &right), table) in left.iter().zip(right).zip(tables) {
        let (left, right) = (cast(left), cast(right));
        let mut rest = [
            merge(left, _mm256_slli_epi16::<4>(right)),
            merge(_mm256_srli_epi16::<4>(left), right),
        ];
        let (mut bits, mut count) = ([one; STEP_BITS], _mm256_setzero_si256());
        for (place, bit) in bits.iter_mut().enumerate() {
            *bit = _mm256_and_si256(rest[place / 4], one);
            rest[place / 4] = _mm256_srli_epi16::<1>(rest[place / 4]);
            count = _mm256_add_epi8(count, *bit);
        }
        let first = _mm256_and_si256(_mm256_srli_epi16::<1>(count), _mm256_set1_epi8(0x33));
        let lows = terms(_mm256_setzero_si256(), [bits[0], bits[1], bits[2]]);
        let highs = terms(first, [bits[3], bits[4], bits[5]]);
        for (high, entries) in table.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            // Two odd parts were each rounded up.
            let beside_odd =
                if IS_ODD[high] == 1 { _mm256_sub_epi8(highs[high], one) } else { highs[high] };
            for (low, entry) in entries.iter_mut().enumerate() {
                let high = if IS_ODD[low] == 1 { beside_odd } else { highs[high] };
                *entry = cast(_mm256_add_epi8(lows[low], high));
            }
        }
    }
}

/// `first + ceil(popcount(a) / 2) - popcount(a & w)`, for each `a` of three bits.
#[inline]
#[target_feature(enable = "avx2")]
fn terms(first: __m256i, [x, y, z]: [__m256i; 3]) -> [__m256i; 8] {
    let (one, sub) = (_mm256_set1_epi8(0x11), |a, b| _mm256_sub_epi8(a, b));
    let up = _mm256_add_epi8(first, one);
    let (with_x, with_y) = (sub(up, x), sub(up, y));
    let with_both = sub(with_x, y);
    let with_all = sub(_mm256_add_epi8(with_both, one), z);
    [first, with_x, with_y, with_both, sub(up, z), sub(with_x, z), sub(with_y, z), with_all]
}

/// The microkernel: adds each row's lookups of one block to its totals, or starts them.
///
/// A nibble could add up five halves, but sixteen steps take four *rounds* either way.
///
/// Loads are what is scarce, so two fetch a row's indices. They do so [`AHEAD`] rows early, or the
/// lookups would fill the processor's queues while they wait for their addresses.
///
/// # Safety
/// The rows' indices come from [`index`].
#[target_feature(enable = "avx2")]
pub(super) unsafe fn count<const IS_FIRST: bool>(
    tables: &Tables,
    indices: &[Indices],
    totals: &mut [Totals],
) {
    let (first, later) = indices[..totals.len() + AHEAD].split_at(AHEAD);
    let [[mut low, mut high], [mut next_low, mut next_high]]: [[u64; 2]; AHEAD] =
        [cast(first[0]), cast(first[1])];
    for (ahead, totals) in later.iter().zip(totals) {
        let [mut plain, mut shifted] =
            if IS_FIRST { [_mm256_setzero_si256(); 2] } else { cast(*totals) };
        // SAFETY: by the caller's promise, it reads an entry of each table.
        unsafe {
            asm!(
                ".irp step,0,2,4,6,8,10,12,14",
                r".if \step < 8",
                "movzx eax, cl",
                ".else",
                "movzx eax, dl",
                ".endif",
                r".if \step % 4 == 0",
                r"vmovdqu {round}, [{tables} + 8 * rax + {table} * \step]",
                ".else",
                r"vpaddb {round}, {round}, [{tables} + 8 * rax + {table} * \step]",
                ".endif",
                r".if \step < 8",
                "movzx eax, ch",
                ".else",
                "movzx eax, dh",
                ".endif",
                r"vpaddb {round}, {round}, [{tables} + 8 * rax + {table} * (\step + 1)]",
                r".if \step < 6",
                "shr rcx, 16",
                r".elseif \step > 6 && \step < 14",
                "shr rdx, 16",
                ".endif",
                r".if \step % 4 == 2",
                "vpaddb {plain}, {plain}, {round}",
                "vpsrlw {round}, {round}, 4",
                "vpaddb {shifted}, {shifted}, {round}",
                ".endif",
                ".endr",
                table = const size_of::<Tables>() / KC_STEPS,
                tables = in(reg) tables.as_ptr(),
                plain = inout(ymm_reg) plain,
                shifted = inout(ymm_reg) shifted,
                round = out(ymm_reg) _,
                out("rax") _,
                inout("rcx") low => _,
                inout("rdx") high => _,
                options(readonly, nostack),
            );
        }
        *totals = cast([plain, shifted]);
        [low, high] = [next_low, next_high];
        [next_low, next_high] = cast::<_, [u64; 2]>(*ahead);
    }
}

/// Adds up each row's spans, which lie `stride` apart up to the end of `totals`, and its terms.
#[target_feature(enable = "avx2,fma")]
pub(super) fn finish(
    (totals, stride): (&[Totals], usize),
    row_terms: &[f32],
    column_terms: [&ColumnTerms; 2],
    sums: &mut [SumRow],
) {
    let halves_of = |totals: Totals| {
        let [left, right] = separate(cast(totals));
        [widen(left), widen(right)]
    };
    for (row, ((&first, &row_term), sums)) in totals.iter().zip(row_terms).zip(sums).enumerate() {
        let (mut halves, mut place) = (halves_of(first), row + stride);
        while let Some(&span) = totals.get(place) {
            for (half, new) in
                halves.as_flattened_mut().iter_mut().zip(halves_of(span).as_flattened())
            {
                *half = _mm256_add_epi16(*half, *new);
            }
            place += stride;
        }
        let left = sums_of(halves[0], row_term, column_terms[0]);
        *sums = cast([left, sums_of(halves[1], row_term, column_terms[1])]);
    }
}
