//! The two byte shuffles that can look up a table, and how each one's tables are made.
//!
//! For activations `a` and weights `w` of one group of channels, with parities `p(a)` and `p(w)`,
//! an entry is `(popcount(a ^ w) + p(a) - p(w)) / 2`. That is whole, and at most 3. It equals
//!
//! ```text
//! ceil(popcount(a) / 2) + floor(popcount(w) / 2) - popcount(a & w)
//! ```
//!
//! which plain byte arithmetic computes for all four fields at once: what one field borrows from
//! the next on the way is paid back in the end.

use core::arch::asm;
use core::arch::x86_64::*;
use core::array::from_fn;

use bytemuck::{Pod, cast};

use super::ConvProblem;
use super::microkernel::{self, Block};
use super::schedule::Schedule;
use super::tables::{self, Lines, Tables};

/// The low bit of each field.
const ONES: u8 = 0x55;

/// Each group of a unit has an equal share of it. The share's 16-bit lane `f` is `4^f` if the pixel
/// in field `f` has odd parity, and all else is 0.
pub(super) type Parities = __m512i;

pub(super) trait Lookup: Send + Sync + 'static {
    const NAME: &str;
    /// The channels of a group.
    const BITS: usize;
    /// The groups that [`Lookup::make_tables`] takes at once.
    const UNIT_GROUPS: usize;
    /// A byte for each value of a group's weights.
    type Table: Pod;

    /// Writes the tables of the first groups. `channels` has a byte for each channel, with each
    /// pixel's bit in its field. Returns their [`Parities`].
    ///
    /// # Safety
    /// The processor has the instruction, and that many tables can be written.
    unsafe fn make_tables(channels: __m512i, tables: *mut Self::Table) -> Parities;

    /// # Safety
    /// The processor has the instruction, and a table can be read at `table`.
    unsafe fn look_up(table: *const u8, indices: __m512i) -> __m512i;

    /// [`tables::build`], compiled for the instruction.
    ///
    /// # Safety
    /// As for that function.
    unsafe fn build(tables: &mut Tables<Self::Table>, lines: &Lines);

    /// [`microkernel::multiply`], compiled for the instruction.
    ///
    /// # Safety
    /// As for that function.
    unsafe fn multiply(block: Block, schedule: &Schedule, indices: &[__m512i]);

    /// The groups of one pixel.
    fn groups(problem: &ConvProblem) -> usize {
        problem.group_inputs.div_ceil(Self::BITS)
    }
}

macro_rules! compiled_for {
    ($features:literal) => {
        #[target_feature(enable = $features)]
        unsafe fn build(tables: &mut Tables<Self::Table>, lines: &Lines) {
            // SAFETY: the caller's promise.
            unsafe { tables::build::<Self>(tables, lines) }
        }

        #[target_feature(enable = $features)]
        unsafe fn multiply(block: Block, schedule: &Schedule, indices: &[__m512i]) {
            // SAFETY: the caller's promise.
            unsafe { microkernel::multiply::<Self>(block, schedule, indices) }
        }
    };
}

/// Needs VBMI.
pub(super) struct Vpermb;

impl Lookup for Vpermb {
    const NAME: &str = "avx512 packed bit-sliced vpermb";
    const BITS: usize = 6;
    const UNIT_GROUPS: usize = 8;
    type Table = __m512i;

    /// A table is the sum of eight terms for the weights' low three bits and eight for the high.
    /// Each group first gets those in a 64-bit lane of two vectors.
    #[inline(always)]
    unsafe fn make_tables(channels: __m512i, tables: *mut __m512i) -> Parities {
        // SAFETY: the caller's promise.
        unsafe {
            let mut bits = [channels; 6];
            for (place, bits) in bits.iter_mut().enumerate() {
                *bits =
                    _mm512_permutexvar_epi8(opaque(bytes(|lane| lane / 8 * 6 + place)), channels);
            }
            let [a, b, c, d, e, f] = bits;
            let counts = [
                _mm512_add_epi8(_mm512_add_epi8(a, b), c),
                _mm512_add_epi8(_mm512_add_epi8(d, e), f),
            ];
            let (mut low, mut high) = (half_of_sum(counts), _mm512_setzero_si512());
            for place in 0..3 {
                low = _mm512_mask_sub_epi8(low, lanes_with_bit(place), low, bits[place]);
                high = _mm512_mask_sub_epi8(high, lanes_with_bit(place), high, bits[3 + place]);
            }
            for group in 0..8 {
                let high =
                    _mm512_permutexvar_epi8(opaque(bytes(|lane| 8 * group + lane / 8)), high);
                let low = _mm512_permutexvar_epi64(opaque(_mm512_set1_epi64(group as i64)), low);
                tables
                    .add(group)
                    .write(_mm512_add_epi8(_mm512_add_epi8(low, high), weight_terms::<64>()));
            }
            parities::<1>(counts)
        }
    }

    #[inline(always)]
    unsafe fn look_up(table: *const u8, indices: __m512i) -> __m512i {
        // SAFETY: the caller's promise.
        unsafe { _mm512_permutexvar_epi8(indices, table.cast::<__m512i>().read()) }
    }

    compiled_for!("avx512f,avx512bw,avx512vl,avx512vbmi");
}

/// Runs on any processor with AVX-512.
pub(super) struct Vpshufb;

impl Lookup for Vpshufb {
    const NAME: &str = "avx512 packed bit-sliced vpshufb";
    const BITS: usize = 4;
    const UNIT_GROUPS: usize = 4;
    type Table = __m128i;

    #[inline(always)]
    unsafe fn make_tables(channels: __m512i, tables: *mut __m128i) -> Parities {
        // SAFETY: the caller's promise.
        unsafe {
            let mut bits = [_mm512_broadcast_i32x4(_mm512_castsi512_si128(channels)); 4];
            for (place, bits) in bits.iter_mut().enumerate() {
                *bits = _mm512_shuffle_epi8(*bits, opaque(bytes(|lane| lane / 16 * 4 + place)));
            }
            let counts = [_mm512_add_epi8(bits[0], bits[1]), _mm512_add_epi8(bits[2], bits[3])];
            let mut entries = _mm512_add_epi8(half_of_sum(counts), weight_terms::<16>());
            for (place, bits) in bits.into_iter().enumerate() {
                entries = _mm512_mask_sub_epi8(entries, lanes_with_bit(place), entries, bits);
            }
            tables.cast::<__m512i>().write_unaligned(entries);
            parities::<2>(counts)
        }
    }

    #[inline(always)]
    unsafe fn look_up(table: *const u8, indices: __m512i) -> __m512i {
        // SAFETY: the caller's promise.
        unsafe {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(table.cast::<__m128i>().read()), indices)
        }
    }

    compiled_for!("avx512f,avx512bw,avx512vl");
}

/// Hides a constant from the compiler, which would turn one shuffle or masked instruction into two.
#[inline]
#[target_feature(enable = "avx512f")]
pub(super) fn opaque(mut vector: __m512i) -> __m512i {
    // SAFETY: it does nothing.
    unsafe {
        asm!("/* {} */", inout(zmm_reg) vector, options(pure, nomem, nostack, preserves_flags))
    };
    vector
}

#[inline(always)]
fn bytes(byte: impl Fn(usize) -> usize) -> __m512i {
    cast(from_fn::<_, 64, _>(|lane| byte(lane) as u8))
}

/// The byte lanes whose number has this bit set.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn lanes_with_bit(place: usize) -> __mmask64 {
    _mm512_test_epi8_mask(opaque(bytes(|lane| lane)), _mm512_set1_epi8(1 << place))
}

/// `floor(popcount(w) / 2)` in every field, for tables of this many entries.
#[inline(always)]
fn weight_terms<const ENTRIES: usize>() -> __m512i {
    bytes(|lane| (lane % ENTRIES).count_ones() as usize / 2 * usize::from(ONES))
}

/// `ceil((a + b) / 2)` in every field, which the sum itself would overflow.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn half_of_sum([a, b]: [__m512i; 2]) -> __m512i {
    let differing = _mm512_srli_epi16::<1>(_mm512_xor_si512(a, b));
    _mm512_sub_epi8(
        _mm512_or_si512(a, b),
        _mm512_and_si512(differing, _mm512_set1_epi8(ONES as i8)),
    )
}

/// Where `a + b` is odd, for groups that each fill this many 64-bit lanes.
#[inline]
#[target_feature(enable = "avx512f")]
fn parities<const LANES: usize>([a, b]: [__m512i; 2]) -> Parities {
    let places: [[u16; 4]; 8] =
        from_fn(|lane| if lane % LANES == 0 { [1, 4, 16, 64] } else { [0; 4] });
    _mm512_and_si512(_mm512_xor_si512(a, b), cast(places))
}
