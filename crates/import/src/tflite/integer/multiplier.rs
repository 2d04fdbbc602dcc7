//! A factor in fixed point.

/// `mantissa * 2^(shift - 31)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Multiplier {
    pub mantissa: i64,
    pub shift: i32,
}

impl Multiplier {
    /// The nearest one whose mantissa has 31 bits. What is too small for that, or negative, is 0.
    pub fn new(factor: f64) -> Self {
        if factor.is_nan() || factor < (-32f64).exp2() {
            return Self { mantissa: 0, shift: 0 };
        }
        let factor = factor.min(30f64.exp2() - 1.0);
        let shift = (factor.to_bits() >> 52) as i32 - 1022;
        match (factor * f64::from(31 - shift).exp2()).round() as i64 {
            0x8000_0000 => Self { mantissa: 1 << 30, shift: shift + 1 },
            mantissa => Self { mantissa, shift },
        }
    }

    /// Divided by `count`, as a mean does it.
    pub fn over(self, count: u32) -> Self {
        let gain = (count.max(1).ilog2() as i32).min(31 + self.shift);
        let mantissa = (self.mantissa << gain) / i64::from(count.max(1));
        Self { mantissa, shift: self.shift - gain }
    }

    pub fn value(self) -> f64 {
        self.mantissa as f64 * f64::from(self.shift - 31).exp2()
    }

    /// The product with the mantissa rounds ties up, and then the shift rounds them away from 0.
    pub fn times(self, x: i64) -> i64 {
        let product = i128::from(x << self.shift.max(0)) * i128::from(self.mantissa);
        shifted_right(((product + (1 << 30)) >> 31) as i64, -self.shift.min(0))
    }
}

/// Ties go away from 0.
pub(super) fn shifted_right(x: i64, bits: i32) -> i64 {
    x.signum() * ((x.abs() + (1 << bits >> 1)) >> bits)
}
