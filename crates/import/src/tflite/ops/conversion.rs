//! From one type to another.

use std::sync::Arc;

use bitgrad_autograd::{DType, Result};

use crate::graph::{Binary, FixedQuantizer, Math, Op, Rounding, Scale};
use crate::limits::{damaged, unsupported};
use crate::tflite::file::Element;
use crate::tflite::integer::Multiplier;
use crate::tflite::site::{Clamp, Site, quantizer_of_steps};

pub(super) fn quantize(site: &mut Site) -> Result<()> {
    let input = site.input(0)?;
    let result =
        site.affine(site.output()).ok_or_else(|| unsupported("it does not give 8 bits"))?;
    let steps = Clamp::NONE.steps(result);
    match site.affine(input) {
        None if site.is_constant(input)? => {
            let levels = site.real_constant(input)?.cast(DType::F32) / result.scale;
            site.set_constant(Rounding::TiesAway.of(&levels).clamp(steps[0], steps[1]))
        }
        None => {
            let x = site.real(input)?;
            site.set_real(x, Clamp::NONE)
        }
        Some(of_input) => {
            let multiplier = Multiplier::new(f64::from(of_input.scale) / f64::from(result.scale));
            let x = site.held(input)?;
            let y = site.rescaled(x, &[multiplier], steps);
            site.set(y)
        }
    }
}

pub(super) fn dequantize(site: &mut Site) -> Result<()> {
    let input = site.input(0)?;
    if site.is_constant(input)? {
        return site.real_constant(input).and_then(|values| site.set_constant(values));
    }
    let mut x = site.held(input)?;
    // As a quantizer, so that a float product behind it can take the codes.
    if let Some(affine) = site.affine(input) {
        let quantizer = quantizer_of_steps(affine, Scale::Number(affine.scale));
        x = site.call(Op::Quantize(Arc::new(quantizer)), &[x]);
    }
    site.set(x)
}

pub(super) fn densify(site: &mut Site) -> Result<()> {
    site.constant(site.input(0)?).and_then(|values| site.set_constant(values))
}

pub(super) fn fake_quant(site: &mut Site) -> Result<()> {
    let options = site.operator.options;
    let (low, high, bits) =
        (options.field::<f32>(0)?, options.field::<f32>(1)?, options.field::<i32>(2)?);
    if !(2..=16).contains(&bits) || !(high - low).is_normal() || high < low {
        return Err(damaged(format!("it has {bits} bits from {low} to {high}")));
    }
    let limits = [i32::from(options.field::<bool>(3)?), (1 << bits) - 1];
    let scale = (high - low) / (limits[1] - limits[0]) as f32;
    let zero_point = ((limits[0] as f32 - low / scale).round() as i32).clamp(limits[0], limits[1]);
    let quantizer =
        FixedQuantizer::linear(Scale::Number(scale), zero_point, limits, Rounding::TiesAway);
    let x = site.real(site.input(0)?)?;
    let y = site.call(Op::Quantize(Arc::new(quantizer)), &[x]);
    site.set(y)
}

/// It takes codes as numbers, whatever their scale.
pub(super) fn cast(site: &mut Site) -> Result<()> {
    let (input, output) = (site.input(0)?, site.info(site.output()));
    if site.is_constant(input)? && site.affine(input).is_none() && output.affine().is_none() {
        let values = site.constant(input)?;
        return site.set_constant(values.cast(output.element.dtype()));
    }
    if matches!(output.element, Element::Float16 | Element::BFloat16) {
        return Err(unsupported("it casts to half precision"));
    }
    let zero_point = site.affine(input).map_or(0, |affine| affine.zero_point);
    let x = site.held(input)?;
    let x = site.with_number(x, Binary::Add, zero_point as f32);
    let mut y = site.call(Math::Cast(output.element.dtype()), &[x]);
    if let Some(affine) = output.affine() {
        y = site.call(Math::Cast(DType::F32), &[y]);
        y = site.with_number(y, Binary::Add, -affine.zero_point as f32);
    }
    site.set(y)
}
