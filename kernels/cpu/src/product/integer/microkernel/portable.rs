//! Arrays of four lanes, which the compiler puts in whatever registers there are.

use core::array::from_fn;

use super::{Dot, Microkernels, Terms, Vector};

pub(super) fn microkernels(bits: u32) -> Microkernels {
    microkernels!("portable integer", Halves, bits in [1, 2, 4, 8], [(2, 1), (1, 1)])
}

type Lanes = [u32; 4];

struct Halves;

impl Dot for Halves {
    type Vector = Lanes;
    type Sum = Lanes;
    const TERMS: Terms = Terms::I16;

    #[inline(always)]
    unsafe fn zero() -> Lanes {
        [0; _]
    }

    #[inline(always)]
    unsafe fn add(sum: Lanes, terms: Lanes, weights: Lanes) -> Lanes {
        let [terms, weights]: [[i16; 8]; 2] = bytemuck::cast([terms, weights]);
        // A product of two bytes fits 16 bits, where vectors multiply twice as many.
        let products: [i16; 8] = from_fn(|slot| terms[slot].wrapping_mul(weights[slot]));
        let pairs: [i32; 4] = bytemuck::cast(products);
        from_fn(|i| sum[i].wrapping_add_signed((pairs[i] << 16 >> 16).wrapping_add(pairs[i] >> 16)))
    }

    #[inline(always)]
    unsafe fn total(sum: Lanes) -> Lanes {
        sum
    }
}

impl Vector for Lanes {
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn splat(lane: u32) -> Self {
        [lane; _]
    }

    #[inline(always)]
    unsafe fn load(from: *const u32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u32) {
        // SAFETY: the trait's contract.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        from_fn(|i| self[i].wrapping_add(other[i]))
    }

    #[inline(always)]
    unsafe fn xor(self, other: Self) -> Self {
        from_fn(|i| self[i] ^ other[i])
    }

    #[inline(always)]
    unsafe fn interleave(self, other: Self) -> [Self; 2] {
        [[self[0], other[0], self[1], other[1]], [self[2], other[2], self[3], other[3]]]
    }

    #[inline(always)]
    unsafe fn field(self, shift: u32, mask: u32) -> Self {
        from_fn(|i| self[i] >> shift & mask)
    }

    #[inline(always)]
    unsafe fn signed_byte(self, is_high: bool) -> Self {
        let (slots, shift): ([i16; 8], _) = (bytemuck::cast(self), if is_high { 0 } else { 8 });
        bytemuck::cast::<[i16; 8], _>(from_fn(|slot| slots[slot] << shift >> 8))
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Self {
        from_fn(|i| (self[i].cast_signed() as f32).to_bits())
    }
}
