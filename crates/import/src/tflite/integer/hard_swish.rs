//! `x * clamp(x / 6 + 1 / 2, 0, 1)` of codes, which TFLite computes in 16 bits. Here it is a table.

use bitgrad_autograd::{Cx, DType, Tensor};
use bitgrad_layers::quantizers::{Quantized, Quantizer};

use super::multiplier::{Multiplier, shifted_right};
use crate::tflite::file::Affine;

/// From steps of the input to steps of the result.
#[derive(Clone, Debug)]
pub(crate) struct HardSwish {
    input: Affine,
    result: Affine,
    table: Tensor,
}

impl HardSwish {
    pub fn new(input: Affine, result: Affine) -> Self {
        // The input gains 7 bits, and the gate counts from -3 to 3 in 2^16 steps.
        let fine = input.scale / 128.0;
        let [to_result, to_gate] =
            [result.scale, 3.0 / 32768.0].map(|scale| Multiplier::new((fine / scale).into()));
        let saturated = |x: i64| x.clamp(i16::MIN.into(), i16::MAX.into());
        let times = |x: i64, by: Multiplier| {
            (x * saturated((by.mantissa + (1 << 15)) >> 16) + (1 << 14)) >> 15
        };
        let entry = |code: i32| {
            let x = i64::from(code - input.zero_point) << 7;
            let gate = match to_gate.shift {
                ..=0 => shifted_right(times(x, to_gate), -to_gate.shift),
                bits => saturated(2 * times(saturated(x << (bits - 1)), to_gate)),
            };
            let product = ((gate + (1 << 15)) >> 1) * times(x, to_result) / (1 << 15);
            let steps = shifted_right(product << to_result.shift.max(0), -to_result.shift.min(0));
            let [low, high] = result.limits.map(|code| i64::from(code - result.zero_point));
            steps.clamp(low, high) as f32
        };
        let entries: Vec<f32> = (input.limits[0]..=input.limits[1]).map(entry).collect();
        let table = Tensor::new(&entries, [entries.len()]).expect("the shape is its length");
        Self { input, result, table }
    }
}

impl Quantizer for HardSwish {
    fn bits(&self) -> u32 {
        8
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        let (x, Affine { scale, zero_point, limits }) = (x.cast(DType::F32), self.input);
        let entries = (x.detach() + f64::from(zero_point - limits[0])).cast(DType::I32);
        let gate = (&x * (scale / 6.0) + 0.5).clamp(0.0, 1.0);
        let surrogate = x * gate * (scale / self.result.scale);
        Quantized::integers(8, &self.table.gather(0, &entries), &surrogate)
    }
}
