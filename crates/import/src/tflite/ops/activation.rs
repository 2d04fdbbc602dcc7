//! Functions of one tensor, element by element.

use std::sync::Arc;

use bitgrad_autograd::Result;
use bitgrad_layers::layers::Activation;

use crate::graph::{Binary, Math, Op, Rules, Unary, Value};
use crate::tflite::file::Affine;
use crate::tflite::integer::{HardSwish, Multiplier};
use crate::tflite::site::{Clamp, Site};

/// For codes, TFLite has a table of the same float function.
pub(super) fn in_floats(site: &mut Site, function: Math) -> Result<()> {
    let x = site.real(site.input(0)?)?;
    let y = site.call(function, &[x]);
    site.set_real(y, Clamp::NONE)
}

/// The steps of the operand, and how it and the result are quantized, if both are.
fn steps(site: &mut Site) -> Result<Option<(Value, Affine, Affine)>> {
    let input = site.input(0)?;
    let both = site.affine(input).zip(site.affine(site.output()));
    both.map(|(of_input, of_result)| Ok((site.held(input)?, of_input, of_result))).transpose()
}

pub(super) fn clamp(site: &mut Site, clamp: Clamp) -> Result<()> {
    let Some((x, input, result)) = steps(site)? else {
        let x = site.real(site.input(0)?)?;
        return site.set_real(x, clamp);
    };
    let multiplier = Multiplier::new((input.scale / result.scale).into());
    let y = site.rescaled(x, &[multiplier], clamp.steps(result));
    site.set(y)
}

pub(super) fn leaky_relu(site: &mut Site) -> Result<()> {
    let slope: f32 = site.operator.options.field(0)?;
    let Some((x, input, result)) = steps(site)? else {
        return in_floats(site, Math::Activation(Activation::LeakyRelu(slope)));
    };
    let sloped = site.with_number(x, Binary::Multiply, slope.signum());
    two_slopes(site, [(x, input.scale), (sloped, input.scale * slope.abs())], result)
}

pub(super) fn prelu(site: &mut Site) -> Result<()> {
    let (input, slopes) = (site.input(0)?, site.input(1)?);
    site.check_broadcast(&[input, slopes]);
    if let Some(((x, input, result), of_slopes)) = steps(site)?.zip(site.affine(slopes)) {
        let slopes = site.held(slopes)?;
        let sloped = site.binary(x, Binary::Multiply, slopes);
        let scale = input.scale * of_slopes.scale;
        return two_slopes(site, [(x, input.scale), (sloped, scale)], result);
    }
    let (own, whole) = (&site.info(slopes).shape, &site.info(input).shape);
    let fits = own.iter().rev().zip(whole.iter().rev()).all(|(a, b)| *a == Some(1) || a == b);
    let is_layer = fits && (1..whole.len()).contains(&own.len()) && site.is_data(input);
    if is_layer && site.is_constant(slopes)? {
        let (x, weights) = (site.real(input)?, vec![site.real_constant(slopes)?]);
        let y = site.call_with(Op::PRelu(Rules::default()), weights, false, x);
        return site.set_real(y, Clamp::NONE);
    }
    let (x, slopes) = (site.real(input)?, site.real(slopes)?);
    let sloped = site.binary(x, Binary::Multiply, slopes);
    let y = below_zero(site, x, sloped, x);
    site.set_real(y, Clamp::NONE)
}

/// Rescales the first whole numbers where they are not negative, and the second elsewhere.
fn two_slopes(site: &mut Site, sides: [(Value, f32); 2], result: Affine) -> Result<()> {
    let [above, below] = sides.map(|(x, scale)| {
        let multiplier = Multiplier::new((scale / result.scale).into());
        site.rescaled(x, &[multiplier], Clamp::NONE.steps(result))
    });
    let y = below_zero(site, sides[0].0, below, above);
    site.set(y)
}

fn below_zero(site: &mut Site, x: Value, below: Value, elsewhere: Value) -> Value {
    let is_below = site.with_number(x, Binary::Less, 0.0);
    site.call(Math::Select, &[is_below, below, elsewhere])
}

pub(super) fn hard_swish(site: &mut Site) -> Result<()> {
    if let Some((x, input, result)) = steps(site)? {
        let y = site.call(Op::Quantize(Arc::new(HardSwish::new(input, result))), &[x]);
        return site.set(y);
    }
    let x = site.real(site.input(0)?)?;
    let gate = site.with_number(x, Binary::Add, 3.0);
    let gate = site.clamped(gate, Clamp(0.0, 6.0));
    let y = site.binary(x, Binary::Multiply, gate);
    let y = site.with_number(y, Binary::Multiply, 1.0 / 6.0);
    site.set_real(y, Clamp::NONE)
}

pub(super) fn gelu(site: &mut Site) -> Result<()> {
    if !site.operator.options.field::<bool>(0)? {
        return in_floats(site, Math::Activation(Activation::Gelu));
    }
    // `(1 + tanh(z)) / 2` is the sigmoid of `2z`, for `z = sqrt(2 / π) (x + 0.044715 x³)`.
    let (x, factor) = (site.real(site.input(0)?)?, (8.0 / std::f32::consts::PI).sqrt());
    let square = site.call(Math::Unary(Unary::Square), &[x]);
    let slope = site.with_number(square, Binary::Multiply, 0.044_715 * factor);
    let slope = site.with_number(slope, Binary::Add, factor);
    let logit = site.binary(x, Binary::Multiply, slope);
    let gate = site.call(Math::Activation(Activation::Sigmoid), &[logit]);
    let y = site.binary(x, Binary::Multiply, gate);
    site.set_real(y, Clamp::NONE)
}
