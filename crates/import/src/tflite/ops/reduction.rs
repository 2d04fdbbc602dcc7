//! Reductions.

use bitgrad_autograd::Result;
use bitgrad_ir::resolve_axis;

use crate::graph::{Math, Reduction};
use crate::limits::damaged;
use crate::tflite::integer::Multiplier;
use crate::tflite::site::{Clamp, Site};

pub(super) fn reduce(site: &mut Site, reduction: Reduction) -> Result<()> {
    let (input, keepdims) = (site.input(0)?, site.operator.options.field(0)?);
    let (info, given) = (site.info(input), site.integers(site.input(1)?)?);
    let resolved = given.into_iter().map(|axis| resolve_axis(axis, info.rank()).map_err(damaged));
    let mut axes = resolved.collect::<Result<Vec<usize>>>()?;
    axes.sort();
    axes.dedup();
    site.works_across(axes.iter().copied());
    let listed = Some(axes.iter().map(|&axis| axis as i32).collect::<Vec<_>>());
    let op = |reduction| Math::Reduce { reduction, axes: listed.clone(), keepdims };

    let times = |count: u32, &axis: &usize| count.checked_mul(info.shape[axis]?.try_into().ok()?);
    let count = match reduction {
        Reduction::Sum => Some(1),
        Reduction::Mean if site.sample_shape(input).is_some() => axes.iter().try_fold(1, times),
        Reduction::Mean | Reduction::Max | Reduction::Min | Reduction::Product => None,
    };
    if let (Some(count), Some(of_input), Some(result)) =
        (count, site.affine(input), site.affine(site.output()))
    {
        let x = if count > 1 { site.sized(input)?.0 } else { site.held(input)? };
        let sums = site.call(op(Reduction::Sum), &[x]);
        let multiplier = Multiplier::new(f64::from(of_input.scale) / f64::from(result.scale));
        let y = site.rescaled(sums, &[multiplier.over(count)], Clamp::NONE.steps(result));
        return site.set(y);
    }
    let x = site.real(input)?;
    let y = if axes.is_empty() { x } else { site.call(op(reduction), &[x]) };
    site.set_real(y, Clamp::NONE)
}

pub(super) fn position(site: &mut Site, smallest: bool) -> Result<()> {
    let input = site.input(0)?;
    let axis = site.axis(site.input(1)?, site.info(input).rank())?;
    site.works_across([axis]);
    let x = site.held(input)?;
    let y = site.call(Math::ArgMax { axis: axis as i32, smallest }, &[x]);
    site.set(y)
}
