//! Functions of several tensors, which broadcast.

use bitgrad_autograd::{DType, Result};

use crate::graph::{Binary, Math, Movement, Value};
use crate::tflite::file::Affine;
use crate::tflite::integer::{Multiplier, weights_of_sum};
use crate::tflite::site::{Clamp, Site, fused_activation};

pub(super) fn plain(site: &mut Site, op: Binary) -> Result<()> {
    in_floats(site, op, Clamp::NONE)
}

fn in_floats(site: &mut Site, op: Binary, clamp: Clamp) -> Result<()> {
    let ids = [site.input(0)?, site.input(1)?];
    site.check_broadcast(&ids);
    let (x, y) = (site.real(ids[0])?, site.real(ids[1])?);
    let result = site.binary(x, op, y);
    site.set_real(result, clamp)
}

fn fused(site: &Site) -> Result<Clamp> {
    fused_activation(site.operator.options.field::<i8>(0)?.into())
}

/// The steps of the operands, and how they and the result are quantized, if all are.
fn steps(site: &mut Site) -> Result<Option<([Value; 2], [Affine; 3])>> {
    let ids = [site.input(0)?, site.input(1)?, site.output()];
    let [Some(a), Some(b), Some(result)] = ids.map(|id| site.affine(id)) else { return Ok(None) };
    site.check_broadcast(&ids[..2]);
    Ok(Some(([site.held(ids[0])?, site.held(ids[1])?], [a, b, result])))
}

pub(super) fn sum(site: &mut Site, op: Binary) -> Result<()> {
    let clamp = fused(site)?;
    let Some(([x, y], [a, b, result])) = steps(site)? else { return in_floats(site, op, clamp) };
    let sign = if matches!(op, Binary::Subtract) { -1 } else { 1 };
    let ([u, v], rounding) = weights_of_sum([a, b], sign, result);
    let x = site.with_number(x, Binary::Multiply, u);
    let y = site.with_number(y, Binary::Multiply, v);
    let levels = site.binary(x, Binary::Add, y);
    let sum = site.rounded(levels, rounding, clamp.steps(result));
    site.set(sum)
}

pub(super) fn multiply(site: &mut Site) -> Result<()> {
    let clamp = fused(site)?;
    let Some(([x, y], [a, b, result])) = steps(site)? else {
        return in_floats(site, Binary::Multiply, clamp);
    };
    let product = site.binary(x, Binary::Multiply, y);
    let multiplier = Multiplier::new((a.scale * b.scale / result.scale).into());
    let product = site.rescaled(product, &[multiplier], clamp.steps(result));
    site.set(product)
}

pub(super) fn divide(site: &mut Site) -> Result<()> {
    in_floats(site, Binary::Divide, fused(site)?)
}

pub(super) fn power(site: &mut Site) -> Result<()> {
    let exponent = site.input(1)?;
    if !site.is_constant(exponent)? || site.info(exponent).rank() > 0 {
        return plain(site, Binary::Pow);
    }
    let (x, exponent) = (site.real(site.input(0)?)?, site.real_constant(exponent)?);
    let y = site.call(Math::Pow(exponent.cast(DType::F32).item()), &[x]);
    site.set_real(y, Clamp::NONE)
}

pub(super) fn sum_of_all(site: &mut Site) -> Result<()> {
    let ids = site.inputs()?;
    site.check_broadcast(&ids);
    let mut sum = site.real(ids[0])?;
    for &id in &ids[1..] {
        let term = site.real(id)?;
        sum = site.binary(sum, Binary::Add, term);
    }
    site.set_real(sum, Clamp::NONE)
}

pub(super) fn select(site: &mut Site) -> Result<()> {
    let ids = [site.input(0)?, site.input(1)?, site.input(2)?];
    site.check_broadcast(&ids);
    let (mut condition, rank) = (site.held(ids[0])?, site.info(site.output()).rank());
    // In the op's first version, a vector chooses among whole rows.
    if site.operator.name == "SELECT" && site.info(ids[0]).rank() == 1 && rank > 1 {
        let axes = (0..rank).map(|axis| (axis == 0).then_some(0)).collect();
        condition = site.call(Movement::Arrange(axes), &[condition]);
    }
    let operands = [condition, site.real(ids[1])?, site.real(ids[2])?];
    let y = site.call(Math::Select, &operands);
    site.set_real(y, Clamp::NONE)
}
