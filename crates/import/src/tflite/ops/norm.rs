//! Ops that scale each vector along the last axis.

use bitgrad_autograd::Result;

use crate::graph::{Binary, Index, Math, Movement, Unary, Value};
use crate::limits::{damaged, unsupported};
use crate::tflite::site::{Clamp, Site};

/// Each neighbour costs an op.
const MAX_RADIUS: i64 = 16;

fn vectors(site: &mut Site) -> Result<Value> {
    let input = site.input(0)?;
    site.works_across([site.info(input).rank().saturating_sub(1)]);
    site.real(input)
}

pub(super) fn along_last(site: &mut Site, op: Math) -> Result<()> {
    let x = vectors(site)?;
    let y = site.call(op, &[x]);
    site.set_real(y, Clamp::NONE)
}

pub(super) fn softmax(site: &mut Site) -> Result<()> {
    let (x, beta) = (vectors(site)?, site.operator.options.field(0)?);
    let x = site.with_number(x, Binary::Multiply, beta);
    let y = site.call(Math::Softmax(-1), &[x]);
    site.set_real(y, Clamp::NONE)
}

pub(super) fn l2(site: &mut Site) -> Result<()> {
    along_last(site, Math::L2Normalize { axes: Some(vec![-1]), epsilon: 1e-12 })
}

/// `x / (bias + alpha * sum of the neighbouring channels' squares)^beta`.
pub(super) fn local_response(site: &mut Site) -> Result<()> {
    let (options, x) = (site.operator.options, vectors(site)?);
    let radius = match options.field::<i32>(0)?.into() {
        radius @ 0..=MAX_RADIUS => radius,
        radius if radius < 0 => return Err(damaged("its radius is negative")),
        _ => return Err(unsupported(format!("its radius is above {MAX_RADIUS}"))),
    };
    let squares = site.call(Math::Unary(Unary::Square), &[x]);
    let borders = vec![(0, 0), (0, 0), (0, 0), (radius as usize, radius as usize)];
    let padded = site.call(Movement::Pad { borders, value: 0.0 }, &[squares]);
    let mut sum = squares;
    for start in (0..=2 * radius).filter(|&start| start != radius) {
        let stop = Some(start - 2 * radius).filter(|&stop| stop < 0);
        let range = Index::Range { start: Some(start), stop, step: 1 };
        let neighbours = site.call(Movement::Index(vec![Index::Ellipsis, range]), &[padded]);
        sum = site.binary(sum, Binary::Add, neighbours);
    }
    let sum = site.with_number(sum, Binary::Multiply, options.field(2)?);
    let sum = site.with_number(sum, Binary::Add, options.field(1)?);
    let factor = site.call(Math::Pow(-options.field::<f32>(3)?), &[sum]);
    let y = site.binary(x, Binary::Multiply, factor);
    site.set_real(y, Clamp::NONE)
}
