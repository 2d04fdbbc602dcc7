//! The three ways to multiply on x86, for registers of either size.
//!
//! Each step is assembly. Given intrinsics, the compiler regroups the additions and spills the sums.

/// Defines `Vnni`, `Halves` and `Narrow` for a vector type and its class of registers.
macro_rules! dots {
    ($vector:ty, $class:ident, $features:literal, vnni: $vnni:literal $prefix:literal, [$maddubs:ident, $madd:ident, $add:ident, $shift:ident]) => {
        /// Four products of bytes, added in one instruction.
        struct Vnni;

        impl Dot for Vnni {
            type Vector = $vector;
            type Sum = $vector;
            const TERMS: Terms = Terms::U8;

            #[inline(always)]
            unsafe fn zero() -> $vector {
                // SAFETY: the trait's contract.
                unsafe { Vector::splat(0) }
            }

            #[inline]
            #[target_feature(enable = $vnni)]
            unsafe fn add(mut sum: $vector, terms: $vector, weights: $vector) -> $vector {
                // SAFETY: the trait's contract. It touches only its operands.
                unsafe {
                    core::arch::asm!(
                        concat!($prefix, "vpdpbusd {}, {}, {}"),
                        inout($class) sum, in($class) terms, in($class) weights,
                        options(nomem, nostack, preserves_flags),
                    );
                }
                sum
            }

            #[inline(always)]
            unsafe fn total(sum: $vector) -> $vector {
                sum
            }
        }

        /// Bytes widened to 16 bits, because `vpmaddubsw` saturates on two products of bytes.
        struct Halves;

        impl Dot for Halves {
            type Vector = $vector;
            type Sum = $vector;
            const TERMS: Terms = Terms::I16;

            #[inline(always)]
            unsafe fn zero() -> $vector {
                // SAFETY: the trait's contract.
                unsafe { Vector::splat(0) }
            }

            dots!(@add $vector, $class, $features, "vpmaddwd", "vpaddd");

            #[inline(always)]
            unsafe fn total(sum: $vector) -> $vector {
                sum
            }
        }

        /// `vpmaddubsw` on weights of up to 4 bits, where it cannot saturate, into sums of 16 bits.
        /// No product is negative, so those start at `i16::MIN` and have all 16 bits to grow in.
        struct Narrow;

        impl Dot for Narrow {
            type Vector = $vector;
            type Sum = $vector;
            const TERMS: Terms = Terms::U8;
            const IS_SHORT: bool = true;

            #[inline(always)]
            unsafe fn zero() -> $vector {
                // SAFETY: the trait's contract.
                unsafe { Vector::splat(0x8000_8000) }
            }

            dots!(@add $vector, $class, $features, "vpmaddubsw", "vpaddw");

            #[inline(always)]
            unsafe fn total(sum: $vector) -> $vector {
                // SAFETY: the trait's contract.
                unsafe { $madd(sum, Vector::splat(0x0001_0001)).add(Vector::splat(1 << 16)) }
            }

            /// A block's total stays below 2^15, so its sums need not start at `i16::MIN`.
            #[inline(always)]
            unsafe fn begin_block(terms: $vector, weights: $vector) -> $vector {
                // SAFETY: the trait's contract.
                unsafe { $maddubs(terms, weights) }
            }

            #[inline(always)]
            unsafe fn end_block([even, odd]: [$vector; 2]) -> $vector {
                // SAFETY: the trait's contract.
                unsafe { $madd(Self::add_quarter(even, odd), Vector::splat(0x0001_0001)) }
            }

            #[inline(always)]
            unsafe fn quadrupled_zero() -> $vector {
                // SAFETY: the trait's contract.
                unsafe { Vector::splat(0) }
            }

            #[inline(always)]
            unsafe fn add_quarter(sum: $vector, quadrupled: $vector) -> $vector {
                // SAFETY: the trait's contract.
                unsafe { $add(sum, $shift::<2>(quadrupled)) }
            }
        }
    };
    (@add $vector:ty, $class:ident, $features:literal, $multiply:literal, $add:literal) => {
        #[inline]
        #[target_feature(enable = $features)]
        unsafe fn add(mut sum: $vector, terms: $vector, weights: $vector) -> $vector {
            // SAFETY: the trait's contract. It touches only its operands.
            unsafe {
                core::arch::asm!(
                    concat!($multiply, " {products}, {terms}, {weights}"),
                    concat!($add, " {sum}, {sum}, {products}"),
                    sum = inout($class) sum,
                    terms = in($class) terms,
                    weights = in($class) weights,
                    products = lateout($class) _,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sum
        }
    };
}
