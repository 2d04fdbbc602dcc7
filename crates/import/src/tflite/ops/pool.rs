//! Pools.

use bitgrad_autograd::Result;

use super::window::{padding, sizes};
use crate::graph::{Math, Pooling, Unary};
use crate::tflite::site::{Clamp, Site, fused_activation};

fn options(site: &Site, pooling: Pooling) -> Result<(Math, Clamp)> {
    let options = site.operator.options;
    let (size, stride) = (sizes(options, &[4, 3])?, sizes(options, &[2, 1])?);
    let op = Math::Pool { pooling, rank: 2, size, stride, padding: padding(options)? };
    Ok((op, fused_activation(options.field::<i8>(5)?.into())?))
}

pub(super) fn pool(site: &mut Site, pooling: Pooling) -> Result<()> {
    let ((op, clamp), input, output) = (options(site, pooling)?, site.input(0)?, site.output());
    let x = site.held(input)?;
    match (site.affine(input).zip(site.affine(output)), pooling) {
        (Some((of_input, result)), Pooling::Average) => {
            let y = site.mean_of_codes(x, [of_input, result], clamp, |site, x| site.call(op, &[x]));
            site.set(y)
        }
        (Some((_, result)), Pooling::Max) => {
            let y = site.call(op, &[x]);
            site.set_copied(output, input, y);
            let (y, [low, high]) = (site.held(output)?, clamp.steps(result));
            let clamp = if clamp == Clamp::NONE { clamp } else { Clamp(low as f32, high as f32) };
            let y = site.clamped(y, clamp);
            site.set(y)
        }
        (None, _) => {
            let y = site.call(op, &[x]);
            site.set_real(y, clamp)
        }
    }
}

pub(super) fn l2_pool(site: &mut Site) -> Result<()> {
    let (op, clamp) = options(site, Pooling::Average)?;
    let x = site.real(site.input(0)?)?;
    let steps = [Math::Unary(Unary::Square), op, Math::Unary(Unary::Sqrt)];
    let y = steps.into_iter().fold(x, |x, op| site.call(op, &[x]));
    site.set_real(y, clamp)
}
