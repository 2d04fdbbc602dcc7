//! Whole numbers times a [`Multiplier`].
//!
//! The product has 55 bits, so a float gets it wrong near a boundary between two codes. But it does
//! tell which boundary is nearest. That one is then divided by the multiplier, in two parts of which
//! the larger is exact, and the number is compared with it.

use bitgrad_autograd::{Cx, DType, Tensor};
use bitgrad_layers::quantizers::{Quantized, Quantizer};

use super::multiplier::Multiplier;

#[derive(Clone, Debug)]
pub(crate) struct Rescale {
    factor: Tensor,
    /// Adds up to the factor's inverse. The first has 14 bits, and a boundary at most 10.
    inverse: [Tensor; 2],
    /// How far rounding twice moves a boundary above 0, and one below.
    offsets: [Tensor; 2],
    limits: [i32; 2],
}

impl Rescale {
    /// With one multiplier, or one for each channel. The results stay within `limits`.
    pub fn new(multipliers: &[Multiplier], limits: [i32; 2]) -> Self {
        let terms: Vec<_> = multipliers.iter().map(|&multiplier| terms(multiplier)).collect();
        let [factor, high, low, above, below] = [0, 1, 2, 3, 4].map(|at| match &terms[..] {
            [terms] => Tensor::from(terms[at]),
            _ => {
                let values = terms.iter().map(|terms| terms[at]).collect();
                Tensor::from_vec(values, [terms.len()]).expect("the shape is its length")
            }
        });
        Self { factor, inverse: [high, low], offsets: [above, below], limits }
    }
}

fn terms(multiplier @ Multiplier { mantissa, shift }: Multiplier) -> [f32; 5] {
    if mantissa == 0 {
        return [0.0, 1e30, 0.0, 0.0, 0.0];
    }
    let inverse = 1.0 / multiplier.value();
    let high = f32::from_bits((inverse as f32).to_bits() & !0x3ff);
    let first_rounding = if shift < 0 { 30f64.exp2() / mantissa as f64 } else { 0.0 };
    // A product misses a tie by a multiple of twice this, so with it a tie goes up for certain.
    let scaled = mantissa << shift.max(0);
    let margin = 0.5 / (scaled >> scaled.trailing_zeros().min(30)) as f64;
    let (low, above, below) =
        (inverse - f64::from(high), -first_rounding - margin, first_rounding - margin);
    [multiplier.value(), high.into(), low, above, below].map(|term| term as f32)
}

impl Quantizer for Rescale {
    fn bits(&self) -> u32 {
        8
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        let ([high, low], [above, below]) = (&self.inverse, &self.offsets);
        let [least, most] = self.limits.map(f64::from);
        let x = x.cast(DType::F32);
        let (level, x) = (&x * &self.factor, x.detach());
        let floor = level.detach().floor();
        let boundary = &floor + 0.5;
        let offset = if least < 0.0 { x.less(0.0).select(below, above) } else { above.clone() };
        let is_past = (&x - &boundary * high).greater_equal(&boundary * low + offset);
        let codes = (floor + is_past.cast(DType::F32)).clamp(least, most);
        Quantized::integers(8, &codes, &level.clamp(least, most))
    }
}

#[cfg(test)]
mod tests {
    use bitgrad_autograd::{Device, Step, Vars};

    use super::*;

    #[test]
    fn floats_round_as_the_integers_do() {
        let irregular = (0..40).map(|at| 3.3 * 0.731f64.powi(at));
        let factors = irregular.chain([0.0, 1.0, 0.5, 0.75, 1.5, 0.1875, 3.0 / 1024.0]);
        let multipliers: Vec<_> = factors.map(Multiplier::new).collect();
        // The whole numbers around each boundary.
        let around = |row: i32, multiplier: &Multiplier| {
            let boundary = (f64::from(row / 4 - 260) + 0.5) / multiplier.value().max(1e-9);
            boundary.clamp(-16e6, 16e6) as i64 + i64::from(row % 4 - 2)
        };
        let pairs = (0..2080).flat_map(|row| multipliers.iter().map(move |m| (around(row, m), m)));
        let (x, want): (Vec<f32>, Vec<f32>) =
            pairs.map(|(x, m)| (x as f32, m.times(x).clamp(-255, 255) as f32)).unzip();
        let rescale = Rescale::new(&multipliers, [-255, 255]);
        let x = Tensor::from_vec(x, [2080, multipliers.len()]).unwrap();
        let mut step = Step::eval(|cx, [x]| [rescale.quantize(cx, x, &[]).values()]);
        let got = step.run(&Vars::new(Device::cpu(), 0), &[x]).unwrap()[0].to_vec::<f32>();
        assert_eq!(got.iter().zip(&want).filter(|(got, want)| got != want).count(), 0);
    }
}
