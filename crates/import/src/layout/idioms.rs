//! Functions that files spell out as several ops. Most are quantizers as people write them without a
//! library: from roundings, clips and masked assignments.

use bitgrad_autograd::Result;
use bitgrad_layers::layers::Activation;

use super::elementwise::reduced;
use super::view::{Kind, View};
use super::writer::{Origin, Writer};
use crate::graph::{
    Binary, Encoder, FixedQuantizer, Math, Op, Reduction, Rounding, Scale, Unary, Value,
};

/// How many ops are looked through.
pub(super) const MAX_DEPTH: usize = 6;

const ANY: [f32; 2] = [f32::NEG_INFINITY, f32::INFINITY];

impl Writer {
    /// The rounding of a value that has been clamped gives codes.
    pub fn round(&self, x: &View) -> Result<View> {
        if self.may_be_kernel(x) {
            if let Some(codes) = self.rounded_tanh(x.value)? {
                return Ok(x.with_value(codes));
            }
            let (inner, ends) = self.under_clamps(x.value)?;
            if let Some(quantizer) = whole_numbers(ends.map(|end| end.round_ties_even().into())) {
                return Ok(x.with_value(self.rounded_weights(inner, quantizer)?));
            }
        }
        if !self.follows_data(x) {
            return Ok(self.round_straight_through(x));
        }
        let ends = self.interval(x.value, MAX_DEPTH)?.map(|end| end.round_ties_even().into());
        Ok(match whole_numbers(ends) {
            Some(quantizer) => self.quantize_alike(x, quantizer),
            None => self.round_straight_through(x),
        })
    }

    /// A file does not hold the backward rule that its rounding was trained with, which is this one.
    pub fn round_straight_through(&self, x: &View) -> View {
        let rounded = self.map(Math::Unary(Unary::Round), x);
        if !self.follows_data(x) {
            return rounded;
        }
        x.with_value(self.call(Math::Binary(Binary::StraightThrough), &[rounded.value, x.value]))
    }

    /// The clamping of a value that has been rounded gives codes too.
    pub(super) fn clamped_rounding(&self, x: &View, bounds: [f64; 2]) -> Result<Option<View>> {
        let (rounded, [low, high]) = self.under_clamps(x.value)?;
        let bounds = [bounds[0].max(low.into()), bounds[1].min(high.into())];
        Ok(match self.under_rounding(rounded).zip(whole_numbers(bounds)) {
            Some((inner, quantizer)) if self.follows_data(x) => {
                Some(x.with_value(self.quantized(inner, quantizer)))
            }
            Some((inner, quantizer)) if self.may_be_kernel(x) => {
                Some(x.with_value(self.rounded_weights(inner, quantizer)?))
            }
            _ => None,
        })
    }

    /// The `x` of a value that is `round(x)`.
    pub(super) fn under_rounding(&self, value: Value) -> Option<Value> {
        let rounded = match self.producer(value)? {
            (Op::Math(Math::Binary(Binary::StraightThrough)), through) => {
                self.producer(through[0])?
            }
            rounded => rounded,
        };
        matches!(rounded.0, Op::Math(Math::Unary(Unary::Round))).then(|| rounded.1[0])
    }

    /// What a value is without the clamps that it ends in, and their bounds.
    pub(super) fn under_clamps(&self, mut value: Value) -> Result<(Value, [f32; 2])> {
        let mut ends = ANY;
        // A `Clip` applies its upper bound last.
        for (end, wanted) in [(1, Binary::Minimum), (0, Binary::Maximum)] {
            if let Some((Op::Math(Math::Binary(function)), operands)) = self.producer(value)
                && function == wanted
                && let Some(bound) = self.single(operands[0])?.filter(|bound| !bound.is_nan())
            {
                (value, ends[end]) = (operands[1], bound);
            }
        }
        Ok((value, ends))
    }

    fn may_be_kernel(&self, x: &View) -> bool {
        self.is_constant(x) && x.rank() >= 2
    }

    /// Rounds a constant. If that is weights over their step, then those are the latent values.
    fn rounded_weights(&self, levels: Value, mut quantizer: FixedQuantizer) -> Result<Value> {
        let Some((
            Op::Math(Math::Binary(function @ (Binary::Divide | Binary::Multiply))),
            operands,
        )) = self.producer(levels)
        else {
            return Ok(self.quantized(levels, quantizer));
        };
        let (weights, factor) = (self.scanned(operands[0])?, self.scanned(operands[1])?);
        let steps = if function == Binary::Divide { factor } else { 1.0 / factor };
        let codes = self.scanned(levels)?.round();
        // A product and a quotient may fall on either side of a tie.
        if weights.shape() == codes.shape()
            && steps.to_vec::<f32>().iter().all(|step| step.is_normal())
            && (weights / &steps).round().to_vec::<f32>() == codes.to_vec::<f32>()
            && let Encoder::Round { step, .. } = &mut quantizer.encoder
        {
            *step = Scale::of(steps);
            return Ok(self.quantized(operands[0], quantizer));
        }
        Ok(self.quantized(levels, quantizer))
    }

    /// The `difference` of two values that are 0 or 1, such as `x > t` and `x < -t`, is ternary.
    pub(super) fn as_ternary(&self, difference: &View, terms: [&View; 2]) -> Result<Option<View>> {
        let is_flag = |x: &View| {
            self.source(x).is_some_and(|(_, FixedQuantizer { encoder, zero_point, scale, .. })| {
                matches!((encoder, scale), (Encoder::Sign, Scale::Number(scale)) if zero_point * f64::from(scale) == -0.5 && zero_point.abs() == 1.0)
            })
        };
        if !terms.into_iter().all(is_flag) {
            return Ok(None);
        }
        let ternary = |step, rounding| FixedQuantizer {
            scale: Scale::Number(1.0),
            ..FixedQuantizer::linear(Scale::Number(step), 0, [-1, 1], rounding)
        };
        // Weights keep their latent values, on which this is a rounding.
        if self.may_be_kernel(difference)
            && terms.into_iter().all(|term| lie_alike(term, difference))
            && let [Some([high, weights]), Some([same, low])] = terms.map(|term| self.flagged(term))
            && weights == same
            && let Some((high, low)) = self.single(high)?.zip(self.single(low)?)
            && (high > 0.0 && low == -high && (2.0 * high).is_normal())
        {
            let quantizer = ternary(2.0 * high, Rounding::TiesToZero);
            return Ok(Some(difference.with_value(self.quantized(weights, quantizer))));
        }
        Ok(Some(self.quantize_alike(difference, ternary(1.0, Rounding::TiesToEven))))
    }

    /// The two values of a flag that is set where the first is less than the second.
    fn flagged(&self, flag: &View) -> Option<[Value; 2]> {
        let (side, quantizer) = self.source(flag)?;
        match (self.producer(side)?, quantizer.scale) {
            ((Op::Math(Math::Binary(Binary::Subtract)), operands), Scale::Number(..0.0)) => {
                Some([operands[0], operands[1]])
            }
            _ => None,
        }
    }

    /// `s[s == 0] = 1`, where `s` is `sign(x)`, is a sign without a 0.
    pub(super) fn filled_sign(
        &self,
        condition: &View,
        yes: &View,
        no: &View,
    ) -> Result<Option<View>> {
        let (Some((latent, has_zeros)), Some((Binary::Equal, tested, 0.0))) =
            (self.under_sign(no.value), self.comparison(condition.value)?)
        else {
            return Ok(None);
        };
        let (tested, finds_zeros) = self.under_sign(tested).unwrap_or((tested, true));
        let is_own = tested == latent && (finds_zeros || !has_zeros) && lie_alike(condition, no);
        let signs = || self.quantized(latent, FixedQuantizer::signs(Scale::Number(1.0)));
        Ok((is_own && self.uniform(yes)? == Some(1.0)).then(|| no.with_value(signs())))
    }

    /// After `y[x >= 0] = 1`, the number that `y` holds wherever a condition `x < 0` fails.
    pub(super) fn assigned_elsewhere(&self, condition: &View, y: &View) -> Result<Option<f32>> {
        let Some((Op::Math(Math::Select), earlier)) = self.producer(y.value) else {
            return Ok(None);
        };
        let (Some((now, tested, threshold)), Some((before, x, own)), Some(assigned)) = (
            self.comparison(condition.value)?,
            self.comparison(earlier[0])?,
            self.uniform_value(earlier[1])?,
        ) else {
            return Ok(None);
        };
        let holds_for_assigned = match (now, before) {
            (Binary::Less, Binary::GreaterEqual) => assigned < threshold,
            (Binary::LessEqual, Binary::Greater) => assigned <= threshold,
            (Binary::Greater, Binary::LessEqual) => assigned > threshold,
            (Binary::GreaterEqual, Binary::Less) => assigned >= threshold,
            _ => return Ok(None),
        };
        // The second test may be of `y` itself, which is `x` where the first has failed.
        let is_of_x = tested == x || (tested, earlier[2]) == (y.value, x) && !holds_for_assigned;
        Ok((is_of_x && own == threshold && lie_alike(condition, y)).then_some(assigned))
    }

    /// `x - log(sum(exp(x)))` along an axis is a log-softmax. Op by op, the logarithm of a probability
    /// near 1 would be lost when the sum is rounded.
    pub fn as_log_softmax(&self, x: &View, subtracted: &View) -> Result<Option<View>> {
        let Some((Op::Math(Math::Unary(Unary::Log)), sums)) = self.producer(subtracted.value)
        else {
            return Ok(None);
        };
        let Some((Op::Math(Math::Reduce { reduction: Reduction::Sum, axes, .. }), powers)) =
            self.producer(sums[0])
        else {
            return Ok(None);
        };
        let is_of_x = matches!(
            self.producer(powers[0]),
            Some((Op::Math(Math::Activation(Activation::Exponential)), own)) if own == [x.value]
        );
        let is_summed = |&axis: &usize| {
            x.position(axis).is_some_and(|at| axes.as_deref() == Some(&[at as i32]))
        };
        // The sums may have been transposed or reshaped since, which only their view tells.
        let lies_as_summed = |&axis: &usize| {
            x.shuffle.is_none() && reduced(x.with_value(subtracted.value), &[axis]) == *subtracted
        };
        let axis = (0..x.rank()).find(is_summed).filter(|axis| is_of_x && lies_as_summed(axis));
        axis.map(|axis| self.scan(Math::LogSoftmax, x, axis)).transpose()
    }

    /// Whether `y` is a few ops behind one that has no slope, and `x` is floats that may have a gradient.
    pub(super) fn is_stepped(&self, y: &View, x: &View) -> bool {
        x.kind == Kind::Float && self.follows_data(x) && self.has_step(y.value, x.value, MAX_DEPTH)
    }

    /// Does not look behind `start`.
    fn has_step(&self, value: Value, start: Value, depth: usize) -> bool {
        use Binary::{Greater, GreaterEqual, Less, LessEqual};
        match self.producer(value).filter(|_| value != start && depth > 0) {
            Some((Op::Math(Math::Unary(Unary::Floor | Unary::Ceil)), _)) => true,
            Some((Op::Math(Math::Binary(Less | LessEqual | Greater | GreaterEqual)), _)) => true,
            Some((Op::Math(_), operands)) => {
                operands.iter().take(3).any(|&operand| self.has_step(operand, start, depth - 1))
            }
            _ => false,
        }
    }

    /// A comparison of a value with a number.
    fn comparison(&self, condition: Value) -> Result<Option<(Binary, Value, f32)>> {
        let Some((Op::Math(Math::Binary(function)), operands)) = self.producer(condition) else {
            return Ok(None);
        };
        Ok(self.single(operands[1])?.map(|number| (function, operands[0], number)))
    }

    /// The number that a constant scalar is.
    fn single(&self, value: Value) -> Result<Option<f32>> {
        if self.origin(value) != Origin::Constants || self.glimpse(value).is_some() {
            return Ok(None);
        }
        Ok(Some(self.evaluated(value)?).filter(|x| x.rank() == 0).map(|x| x.to_vec()[0]))
    }

    /// The least and the greatest that its elements can be.
    fn interval(&self, value: Value, depth: usize) -> Result<[f32; 2]> {
        let Some((Op::Math(op), operands)) = self.producer(value).filter(|_| depth > 0) else {
            return Ok(ANY);
        };
        let function = match op {
            Math::Activation(Activation::Relu) => return Ok([0.0, f32::INFINITY]),
            Math::Activation(Activation::Sigmoid) => return Ok([0.0, 1.0]),
            Math::Activation(Activation::Tanh) => return Ok([-1.0, 1.0]),
            Math::Binary(function) => function,
            _ => return Ok(ANY),
        };
        let commutes =
            matches!(function, Binary::Add | Binary::Multiply | Binary::Maximum | Binary::Minimum);
        let (x, number) = match self.single(operands[1])? {
            None if commutes => (operands[1], self.single(operands[0])?),
            number => (operands[0], number),
        };
        let Some(number) = number.filter(|number| number.is_finite()) else { return Ok(ANY) };
        let ends = self.interval(x, depth - 1)?;
        Ok(match function {
            Binary::Maximum => ends.map(|end| end.max(number)),
            Binary::Minimum => ends.map(|end| end.min(number)),
            Binary::Add => ends.map(|end| end + number),
            Binary::Subtract => ends.map(|end| end - number),
            Binary::Multiply if number > 0.0 => ends.map(|end| end * number),
            Binary::Divide if number > 0.0 => ends.map(|end| end / number),
            _ => ANY,
        })
    }
}

/// The quantizer that rounds to whole numbers between these two, if they fit a byte.
pub(super) fn whole_numbers([low, high]: [f64; 2]) -> Option<FixedQuantizer> {
    let fits = low >= 0.0 && high <= 255.0 || low >= -128.0 && high <= 127.0;
    let limits = [low as i32, high as i32];
    (fits && low < high && low.fract() == 0.0 && high.fract() == 0.0)
        .then(|| FixedQuantizer::linear(Scale::Number(1.0), 0, limits, Rounding::TiesToEven))
}

/// Whether their values hold the same element of the file at each place.
fn lie_alike(a: &View, b: &View) -> bool {
    a.with_value(b.value).with_kind(b.kind) == *b
}
