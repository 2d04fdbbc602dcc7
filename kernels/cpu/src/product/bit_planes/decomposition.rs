//! The algebra: a product of codes as a sum of products of signs.
//!
//! Twice a code is an offset plus a weighted sum of the signs of its planes. So
//!
//! ```text
//! 4 x w = Σ c s(x) s'(w)  +  Σ r s(x)  +  Σ q s'(w)  +  constant
//! ```
//!
//! Summed over the depth, the first part is binary products, the second is a term for each row,
//! and the rest a term for each column.

use alloc::vec;
use alloc::vec::Vec;

use bitgrad_ir::{DType, Fill};

/// The identity gives a product shifted left by this much.
pub(super) const SCALE_BITS: u32 = 2;

/// One bit of each code: the parity of some bits of its field. As in `DType::Bit`, set is -1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Plane {
    pub field_bits: u8,
    pub is_negated: bool,
}

const LOWEST: Plane = Plane::of(1);

// Where a ternary code is not 0, is -1, and is +1.
const NONZERO: Plane = LOWEST;
const NEGATIVE: Plane = Plane::of(0b10);
const POSITIVE: Plane = Plane::of(0b11);

impl Plane {
    const fn of(field_bits: u8) -> Self {
        Self { field_bits, is_negated: false }
    }

    /// Whether it is the operand itself.
    pub fn is_all_of(self, dtype: DType) -> bool {
        dtype == DType::Bit && self == LOWEST
    }

    /// Bits may be padded with 0, which has no sign.
    fn sign(self, dtype: DType, code: i32) -> i32 {
        let is_odd = (dtype.encode(code) & u32::from(self.field_bits)).count_ones() % 2 == 1;
        match (dtype, code) {
            (DType::Bit, 0) => 0,
            _ if is_odd != self.is_negated => -1,
            _ => 1,
        }
    }
}

/// Planes with their coefficients.
type Signs = Vec<(Plane, i32)>;

/// Twice a code, as an offset and signs.
fn expansion(dtype: DType) -> (i32, Signs) {
    match dtype {
        DType::Bit => (0, vec![(LOWEST, 2)]),
        DType::Ternary => (0, vec![(NEGATIVE, 1), (POSITIVE, -1)]),
        _ => {
            let is_negative = |place: usize| dtype.is_signed() && place + 1 == dtype.bits();
            let worth = |place: usize| if is_negative(place) { -1 << place } else { 1 << place };
            let signs = (0..dtype.bits()).map(|place| (Plane::of(1 << place), -worth(place)));
            ((0..dtype.bits()).map(worth).sum(), signs.collect())
        }
    }
}

/// The right side of the identity.
struct Identity {
    pairs: Vec<([Plane; 2], i32)>,
    singles: [Signs; 2],
    constant: i32,
}

impl Identity {
    fn new(dtypes: [DType; 2]) -> Self {
        if dtypes == [DType::Ternary; 2] {
            // As in Karatsuba's method, three products do for four: the sum of the first two
            // planes is the third.
            return Self {
                pairs: vec![([NONZERO; 2], -1), ([NEGATIVE; 2], 2), ([POSITIVE; 2], 2)],
                singles: [vec![(NONZERO, -1)], vec![(NONZERO, -1)]],
                constant: -1,
            };
        }
        let [(left_offset, left), (right_offset, right)] = dtypes.map(expansion);
        let pairs =
            left.iter().flat_map(|&(x, a)| right.iter().map(move |&(w, b)| ([x, w], a * b)));
        let times = |signs: &Signs, offset: i32| {
            signs.iter().filter(|_| offset != 0).map(|&(plane, c)| (plane, c * offset)).collect()
        };
        Self {
            pairs: pairs.collect(),
            singles: [times(&left, right_offset), times(&right, left_offset)],
            constant: left_offset * right_offset,
        }
    }
}

/// Planes of one factor that are joined along the depth, as one operand of a binary product.
pub(super) type Stack = Vec<Plane>;

/// One binary product.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    /// Which stack of each factor.
    pub stacks: [usize; 2],
    pub fill: Fill,
    pub coefficient: i32,
}

/// An identity, arranged for few passes over the sums.
pub(super) struct Decomposition {
    pub stacks: [Vec<Stack>; 2],
    pub passes: Vec<Pass>,
    /// For the row terms and the column terms: stacks of one plane, and their coefficients.
    pub singles: [Vec<(usize, i32)>; 2],
    pub constant: i32,
    /// What one element of the padding adds to a row term.
    pub padding: i32,
}

impl Decomposition {
    pub fn new(dtypes: [DType; 2], fill: Fill) -> Self {
        let Identity { pairs, singles, constant } = Identity::new(dtypes);
        let in_padding = |plane: Plane| plane.sign(dtypes[0], fill.value().into());

        // Pairs share a pass if they are padded alike, and weigh the same but for a sign, which
        // goes into the right plane.
        let mut joined: Vec<([Stack; 2], i32)> = Vec::new();
        for ([x, w], coefficient) in pairs {
            let is_alike = |([left, _], other): &([Stack; 2], i32)| {
                other.abs() == coefficient.abs() && in_padding(left[0]) == in_padding(x)
            };
            match joined.iter_mut().find(|pass| is_alike(pass)) {
                Some(([left, right], other)) => {
                    left.push(x);
                    right.push(Plane { is_negated: *other != coefficient, ..w });
                }
                None => joined.push(([vec![x], vec![w]], coefficient)),
            }
        }

        let mut stacks = [Vec::new(), Vec::new()];
        let mut place = |side: usize, stack: &[Plane]| {
            let known: &mut Vec<Stack> = &mut stacks[side];
            known.iter().position(|known| known == stack).unwrap_or_else(|| {
                known.push(stack.into());
                known.len() - 1
            })
        };
        let pass = |(own, coefficient): &([Stack; 2], i32)| Pass {
            stacks: [0, 1].map(|side| place(side, &own[side])),
            fill: Fill::of(in_padding(own[0][0]) as i16),
            coefficient: *coefficient,
        };
        let passes = joined.iter().map(pass).collect();
        let padding = singles[0].iter().map(|&(plane, c)| c * in_padding(plane)).sum();
        let singles = [0, 1].map(|side| {
            singles[side].iter().map(|&(plane, c)| (place(side, &[plane]), c)).collect()
        });
        Self { stacks, passes, singles, constant, padding }
    }

    /// How many binary multiply-accumulates it takes for one of codes.
    pub fn products(&self) -> usize {
        self.passes.iter().map(|pass| self.stacks[0][pass.stacks[0]].len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use bitgrad_ir::DType::{Bit, I2, I4, I8, Ternary, U2, U4, U8};

    use super::*;

    #[test]
    fn every_pair_of_codes_gives_its_product() {
        let all = [Bit, Ternary, I2, U2, I4, U4, I8, U8];
        for dtypes @ [left, right] in all.into_iter().flat_map(|a| all.map(|b| [a, b])) {
            // Each code of the left factor also stands for padding with it.
            for x in left.codes().unwrap() {
                let it = Decomposition::new(dtypes, Fill::of(x as i16));
                for w in right.codes().unwrap().filter(|&w| right != Bit || w != 0) {
                    let signs = |side: usize, stack: usize| {
                        let planes = it.stacks[side][stack].iter();
                        planes.map(move |plane| plane.sign(dtypes[side], [x, w][side]))
                    };
                    let single = |side: usize| -> i32 {
                        let term = |&(stack, c): &(usize, i32)| c * signs(side, stack).sum::<i32>();
                        it.singles[side].iter().map(term).sum()
                    };
                    let mut sum = single(0) + single(1) + it.constant;
                    for &Pass { stacks, fill, coefficient } in &it.passes {
                        for (a, b) in signs(0, stacks[0]).zip(signs(1, stacks[1])) {
                            assert_eq!(a, fill.value().into());
                            sum += coefficient * a * b;
                        }
                    }
                    assert_eq!(
                        (sum, it.padding),
                        (4 * x * w, single(0)),
                        "{left} {x}, {right} {w}"
                    );
                }
            }
        }
    }

    #[test]
    fn the_narrowest_pairs_take_few_products_and_passes() {
        let counts = |dtypes| {
            let it = Decomposition::new(dtypes, Fill::Zero);
            (it.products(), it.passes.len())
        };
        let pairs = [[Bit, Bit], [Ternary, Bit], [U2, Bit], [Ternary; 2], [U2, Ternary], [U2, I2]];
        assert_eq!(pairs.map(counts), [(1, 1), (2, 1), (2, 2), (3, 2), (4, 2), (4, 3)]);
    }
}
