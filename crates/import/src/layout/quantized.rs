//! Arithmetic that remembers which values are quantized.
//!
//! Formats spell one quantizer as several ops: codes, a clip, a zero point and a scale, or a
//! comparison and a choice. Each further op makes a new quantizer of the first one's operand.

use std::rc::Rc;
use std::sync::Arc;

use bitgrad_autograd::{Result, Tensor};

use super::size::Size;
use super::view::{Kind, View};
use super::writer::{Origin, Rescaling, Writer};
use crate::graph::{
    Binary, Encoder, FixedQuantizer, Math, Movement, Op, Rounding, Scale, Unary, Value,
};

impl Writer {
    /// `make` gets the `parameters` in the layout of `x`. `None` unless they are constants that
    /// broadcast to it.
    pub fn quantize(
        &self,
        x: &View,
        parameters: &[&View],
        make: impl FnOnce(Vec<Tensor>) -> FixedQuantizer,
    ) -> Result<Option<View>> {
        if !parameters.iter().all(|parameter| self.fits(parameter, x)) {
            return Ok(None);
        }
        let aligned = self.aligned_with(0, &[&[x], parameters].concat())?;
        let tensors = aligned.values[1..].iter().map(|&value| self.scanned(value));
        let value = self.quantized(aligned.values[0], make(tensors.collect::<Result<_>>()?));
        Ok(Some(self.result(value, &aligned, Kind::Float)))
    }

    /// With a quantizer that holds no tensor.
    pub fn quantize_alike(&self, x: &View, quantizer: FixedQuantizer) -> View {
        x.with_value(self.quantized(x.value, quantizer))
    }

    pub fn is_quantized(&self, x: &View) -> bool {
        self.source(x).is_some()
    }

    /// 0 gives 0, so these are ternary codes, unless it is known not to occur.
    pub fn sign(&self, x: &View) -> Result<View> {
        let one = Scale::Number(1.0);
        // `sign(sign(x) + 0.1)` is how a sign without a 0 is written.
        if let Some((latent, FixedQuantizer { encoder, zero_point, scale, .. })) = self.source(x)
            && is_sign(&encoder)
            && (-1.0 < zero_point && zero_point < 0.0)
            && matches!(scale, Scale::Number(scale) if scale > 0.0)
        {
            return Ok(x.with_value(self.quantized(latent, FixedQuantizer::signs(one))));
        }
        let quantizer = match self.is_constant(x) {
            true if !self.scanned(x.value)?.to_vec::<f32>().contains(&0.0) => {
                FixedQuantizer::signs(one)
            }
            _ => FixedQuantizer::linear(one, 0, [-1, 1], Rounding::AwayFromZero),
        };
        Ok(self.quantize_alike(x, quantizer))
    }

    /// The `x` of a value that is `sign(x)`, and whether that can be 0.
    pub(super) fn under_sign(&self, value: Value) -> Option<(Value, bool)> {
        let (latent, FixedQuantizer { encoder, zero_point, scale, .. }) =
            self.facts(value, |facts| facts.quantized.clone())?;
        (is_sign(&encoder) && zero_point == 0.0 && matches!(scale, Scale::Number(1.0)))
            .then_some((latent, !matches!(encoder, Encoder::Sign)))
    }

    pub fn add(&self, a: &View, b: &View) -> Result<View> {
        for (x, term) in [(a, b), (b, a)] {
            if let Some(result) = self.as_straight_through_sum(x, term)? {
                return Ok(result);
            }
            if let Some(shifted) = self.shifted(x, term, 1.0)? {
                return Ok(shifted);
            }
        }
        let sum = self.binary(Binary::Add, a, b)?;
        if let Some([codes, x]) = [[a, b], [b, a]].into_iter().find(|[x, _]| self.is_quantized(x)) {
            let noted = Rc::new([sum.clone(), codes.clone(), x.clone()]);
            self.facts(sum.value, |facts| facts.sum = Some(noted));
        }
        Ok(sum)
    }

    pub fn subtract(&self, a: &View, b: &View) -> Result<View> {
        if let Some(result) = self.as_straight_through_difference(a, b)? {
            return Ok(result);
        }
        if let Some(shifted) = self.shifted(a, b, -1.0)? {
            return Ok(shifted);
        }
        let difference = self.binary(Binary::Subtract, a, b)?;
        if let Some(ternary) = self.as_ternary(&difference, [a, b])? {
            return Ok(ternary);
        }
        let noted = Rc::new([difference.clone(), a.clone(), b.clone()]);
        self.facts(difference.value, |facts| facts.difference = Some(noted));
        Ok(difference)
    }

    pub fn multiply(&self, a: &View, b: &View) -> Result<View> {
        for (x, factor) in [(a, b), (b, a)] {
            if let Some(scaled) = self.scaled(x, factor)? {
                return Ok(scaled);
            }
        }
        let product = self.binary(Binary::Multiply, a, b)?;
        let (codes, factor) = if self.is_quantized(a) { (a, b) } else { (b, a) };
        Ok(self.rescaled(product, codes, Binary::Multiply, factor))
    }

    /// Of floats.
    pub fn divide(&self, a: &View, b: &View) -> Result<View> {
        if self.is_quantized(a)
            && self.fits(b, a)
            && let Some(scaled) = self.scaled(a, &self.map(Math::Unary(Unary::Reciprocal), b))?
        {
            return Ok(scaled);
        }
        Ok(self.rescaled(self.binary(Binary::Divide, a, b)?, a, Binary::Divide, b))
    }

    /// How `x` follows from codes, if their scale is computed from the data.
    pub(super) fn rescaling(&self, x: &View) -> Option<Rc<Rescaling>> {
        self.facts(x.value, |facts| facts.rescaling.clone()).filter(|own| own.result == *x)
    }

    pub(super) fn rescaled(
        &self,
        result: View,
        codes: &View,
        function: Binary,
        scale: &View,
    ) -> View {
        if self.is_quantized(codes) && self.follows_data(scale) && codes.shape == result.shape {
            let (codes, scale) = (codes.clone(), scale.with_rank(result.rank()));
            let noted = Rc::new(Rescaling { result: result.clone(), codes, function, scale });
            self.facts(result.value, |facts| facts.rescaling = Some(noted));
        }
        result
    }

    /// `x` between two numbers, if that is a narrower range of its codes.
    pub fn narrowed(&self, x: &View, bounds: [f64; 2]) -> Result<Option<View>> {
        match self.source(x) {
            Some(source) => Ok(self.narrowed_codes(x, source, bounds)),
            None => self.clamped_rounding(x, bounds),
        }
    }

    fn narrowed_codes(
        &self,
        x: &View,
        (latent, mut quantizer): (Value, FixedQuantizer),
        bounds: [f64; 2],
    ) -> Option<View> {
        // The encoder's own gradient stops at the new bounds.
        quantizer.slope = None;
        let FixedQuantizer { encoder: Encoder::Round { low, high, .. }, zero_point, scale, .. } =
            &mut quantizer
        else {
            return None;
        };
        let Scale::Number(scale @ 0.0..) = *scale else { return None };
        let code = |at: f64| (at / f64::from(scale) + *zero_point).clamp(f64::MIN, f64::MAX);
        let [least, most] =
            [code(bounds[0]).max((*low).into()), code(bounds[1]).min((*high).into())];
        (*low, *high) = (least as i32, most as i32);
        let is_narrower = least.fract() == 0.0 && most.fract() == 0.0 && least < most;
        is_narrower.then(|| x.with_value(self.quantized(latent, quantizer)))
    }

    /// A choice between ±c, or between 0 and c, by a comparison with a constant, is a sign.
    pub fn select(&self, condition: &View, yes: &View, no: &View) -> Result<View> {
        if let Some(signs) = self.filled_sign(condition, yes, no)? {
            return self.expand(&signs, &yes.shape);
        }
        let assigned = self.assigned_elsewhere(condition, no)?.filter(|_| no.kind == Kind::Float);
        let no = &assigned.map_or_else(|| no.clone(), |number| self.float(number));
        if yes.kind == Kind::Float
            && let Some((side, is_reached)) = self.side_of_threshold(condition.value)?
            && let Some(levels) = self.uniform(yes)?.zip(self.uniform(no)?)
            && let (above, below) = if is_reached { levels } else { (levels.1, levels.0) }
            && (above == -below || above * below == 0.0)
            && ((above - below) / 2.0).is_normal()
        {
            let (scale, middle) = ((above - below) / 2.0, (above + below) / 2.0);
            let signs = FixedQuantizer::signs(Scale::Number(scale));
            let signs = FixedQuantizer { zero_point: f64::from(-middle / scale), ..signs };
            let signs = condition.with_value(self.quantized(side, signs)).with_kind(Kind::Float);
            return self.expand(&self.expand(&signs, &yes.shape)?, &no.shape);
        }
        self.zip(Math::Select, &[condition, yes, no], yes.kind)
    }

    /// Moves a padding in front of a quantizer behind it, from where a convolution can take it over.
    pub(super) fn with_padding_last(&self, value: Value) -> Result<Value> {
        if let Some((padded, mut quantizer)) = self.facts(value, |facts| facts.quantized.clone())
            && quantizer.tensors().is_empty()
            && let Some((Op::Movement(Movement::Pad { borders, value }), inner)) =
                self.producer(padded)
        {
            let fill = self.quantized(self.float(value).value, quantizer.clone());
            let pad = Movement::Pad { borders, value: self.evaluated(fill)?.item() };
            return Ok(self.call(pad, &[self.quantized(inner[0], quantizer)]));
        }
        Ok(value)
    }

    pub(super) fn quantized(&self, latent: Value, quantizer: FixedQuantizer) -> Value {
        let value = self.call(Op::Quantize(Arc::new(quantizer.clone())), &[latent]);
        self.facts(value, |facts| facts.quantized = Some((latent, quantizer)));
        value
    }

    pub(super) fn source(&self, x: &View) -> Option<(Value, FixedQuantizer)> {
        self.facts(x.value, |facts| facts.quantized.clone())
    }

    /// Whether it is a constant that broadcasts to the shape of `x`.
    fn fits(&self, parameter: &View, x: &View) -> bool {
        let rank = parameter.rank().max(x.rank());
        let (own, whole) = (parameter.with_rank(rank).shape, x.with_rank(rank).shape);
        let fits = |(own, whole): (&Size, _)| own.is_one() || own == whole;
        self.is_constant(parameter) && own.iter().zip(&whole).all(fits)
    }

    /// `x + sign * term`, if that only moves its zero point.
    fn shifted(&self, x: &View, term: &View, sign: f64) -> Result<Option<View>> {
        let Some((latent, mut quantizer)) = self.source(x) else { return Ok(None) };
        let Some(number) = self.number(term)? else { return Ok(None) };
        match quantizer.scale {
            _ if number == 0.0 => {}
            Scale::Number(scale) if ((number / f64::from(scale)) as f32).is_normal() => {
                quantizer.zero_point -= sign * number / f64::from(scale);
            }
            _ => return Ok(None),
        }
        Ok(Some(x.with_value(self.quantized(latent, quantizer)).with_rank(term.rank())))
    }

    /// `x * factor`, if that only changes its scale.
    fn scaled(&self, x: &View, factor: &View) -> Result<Option<View>> {
        let Some((latent, mut quantizer)) = self.source(x).filter(|_| self.fits(factor, x)) else {
            return Ok(None);
        };
        let aligned = self.aligned_with(0, &[x, factor])?;
        let tensor = self.scanned(aligned.values[1])?;
        quantizer.scale = match (quantizer.scale, Scale::of(tensor.clone())) {
            (Scale::Number(own), Scale::Number(factor)) if (own * factor).is_normal() => {
                Scale::Number(own * factor)
            }
            (Scale::Number(_), Scale::Number(_)) => return Ok(None),
            (Scale::Number(own), _) => Scale::Tensor(tensor * own),
            (Scale::Tensor(own), _) => Scale::Tensor(own.broadcast_with(&tensor) * tensor),
        };
        // `x` has all the axes, so it has kept its layout.
        Ok(Some(self.result(self.quantized(latent, quantizer), &aligned, x.kind)))
    }

    /// For a comparison of floats with a finite constant: a value that is at least 0 on one side
    /// and negative on the other, and whether the comparison holds on the first.
    fn side_of_threshold(&self, condition: Value) -> Result<Option<(Value, bool)>> {
        let Some((Op::Math(Math::Binary(comparison)), operands)) = self.producer(condition) else {
            return Ok(None);
        };
        let (a, b) = (operands[0], operands[1]);
        let ([greater, lesser], is_reached) = match comparison {
            Binary::GreaterEqual => ([a, b], true),
            Binary::Less => ([a, b], false),
            Binary::LessEqual => ([b, a], true),
            Binary::Greater => ([b, a], false),
            _ => return Ok(None),
        };
        let is_constant = |&value: &Value| self.origin(value) == Origin::Constants;
        let Some(constant) = [b, a].into_iter().find(is_constant) else { return Ok(None) };
        let threshold = match self.glimpse(constant) {
            Some(learned) => self.spend(learned.size()).map(|()| learned)?,
            None => self.scanned(constant)?,
        };
        let numbers = threshold.to_vec::<f32>();
        if !threshold.dtype().is_float() || !numbers.iter().all(|number| number.is_finite()) {
            return Ok(None);
        }
        let is_zero = constant == lesser && threshold.rank() == 0 && numbers == [0.0];
        let subtracted = || self.call(Math::Binary(Binary::Subtract), &[greater, lesser]);
        Ok(Some((if is_zero { greater } else { subtracted() }, is_reached)))
    }

    /// The number that all its elements are, as those of `ones_like(x)` are.
    pub fn uniform(&self, x: &View) -> Result<Option<f32>> {
        self.uniform_value(x.value)
    }

    pub(super) fn uniform_value(&self, mut value: Value) -> Result<Option<f32>> {
        let mut sign = 1.0;
        for _ in 0..4 {
            match self.producer(value) {
                Some((Op::Movement(Movement::Expand(_) | Movement::Arrange(_)), operands)) => {
                    value = operands[0];
                }
                Some((Op::Math(Math::Unary(Unary::Negate)), operands)) => {
                    (value, sign) = (operands[0], -sign);
                }
                _ => break,
            }
        }
        if self.origin(value) != Origin::Constants {
            return Ok(None);
        }
        let numbers = self.scanned(value)?.to_vec::<f32>();
        let first = numbers.first().filter(|&first| numbers.iter().all(|own| own == first));
        Ok(first.map(|number| number * sign))
    }
}

/// With or without a code for 0.
fn is_sign(encoder: &Encoder) -> bool {
    matches!(
        encoder,
        Encoder::Sign
            | Encoder::Round {
                step: Scale::Number(1.0),
                before: 0.0,
                rounding: Rounding::AwayFromZero,
                after: 0,
                low: -1,
                high: 1
            }
    )
}
