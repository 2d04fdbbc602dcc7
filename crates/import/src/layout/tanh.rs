//! DoReFa's weights, which a tanh bounds in place of a clamp: `round((tanh(w) / max + 1) / 2 * levels)`.

use bitgrad_autograd::Result;
use bitgrad_layers::layers::Activation;

use super::idioms::{MAX_DEPTH, whole_numbers};
use super::writer::Writer;
use crate::graph::{Binary, Encoder, Math, Op, Scale, Value};

/// A tanh, its operand, and the ops behind it, each with its other operand.
type Chain = (Value, Value, Vec<(Binary, Value)>);

impl Writer {
    /// The rounding of constant `levels` as codes of `w`, if they are `tanh(w)`, scaled and shifted.
    pub(super) fn rounded_tanh(&self, levels: Value) -> Result<Option<Value>> {
        let Some((tanh, weights, ops)) = self.chain(levels, MAX_DEPTH) else { return Ok(None) };
        let (mut slope, mut middle) = (1.0f32, 0.0f32);
        for (function, other) in ops {
            let Some(number) = self.uniform_value(other)? else { return Ok(None) };
            (slope, middle) = match function {
                Binary::Multiply => (slope * number, middle * number),
                Binary::Divide => (slope / number, middle / number),
                _ => (slope, middle + number),
            };
        }
        let (tanh, codes, own) = (self.scanned(tanh)?, self.scanned(levels)?.round(), 1.0 / slope);
        // The steps may fall on either side of a tie.
        let is_same = own.is_normal()
            && tanh.shape() == codes.shape()
            && (tanh / own + middle).round().to_vec::<f32>() == codes.to_vec::<f32>();
        // The largest weight has the last code on its side, and the other side is as wide.
        let distances = codes.to_vec::<f32>().into_iter().map(|code| (code - middle).abs());
        let reach = distances.fold(0.0, f32::max);
        let ends = [(middle - reach).round(), (middle + reach).round()];
        let Some(mut quantizer) = whole_numbers(ends.map(f64::from)).filter(|_| is_same) else {
            return Ok(None);
        };
        if let Encoder::Round { step, before, .. } = &mut quantizer.encoder {
            (*step, *before) = (Scale::Number(own), middle);
        }
        quantizer.takes_tanh = true;
        Ok(Some(self.quantized(weights, quantizer)))
    }

    /// The `x` of a value that is `tanh(x)`.
    pub(super) fn under_tanh(&self, value: Value) -> Option<Value> {
        let (op, operands) = self.producer(value)?;
        matches!(op, Op::Math(Math::Activation(Activation::Tanh))).then(|| operands[0])
    }

    /// It computes nothing, since a constant that has been folded no longer shows its op.
    fn chain(&self, value: Value, depth: usize) -> Option<Chain> {
        if let Some(weights) = self.under_tanh(value) {
            return Some((value, weights, Vec::new()));
        }
        let (Op::Math(Math::Binary(function)), operands) =
            self.producer(value).filter(|_| depth > 0)?
        else {
            return None;
        };
        let sides = match function {
            Binary::Add | Binary::Multiply => 2,
            Binary::Divide => 1,
            _ => 0,
        };
        (0..sides).find_map(|side| {
            let mut chain = self.chain(operands[side], depth - 1)?;
            chain.2.push((function, operands[1 - side]));
            Some(chain)
        })
    }
}
