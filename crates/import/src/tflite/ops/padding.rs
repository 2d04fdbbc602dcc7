//! Padding.

use bitgrad_autograd::{DType, Result};

use crate::graph::{Border, Borders, Movement};
use crate::limits::damaged;
use crate::tflite::site::Site;

/// The operand `at`, which has two numbers for each of so many axes.
pub(super) fn borders(site: &mut Site, at: usize, rank: usize) -> Result<Borders> {
    let cells = site.integers(site.input(at)?)?;
    let sides = |&[before, after]: &[i32; 2]| before.try_into().ok().zip(after.try_into().ok());
    let borders = cells.as_chunks().0.iter().map(sides).collect::<Option<Borders>>();
    let borders = borders.filter(|_| cells.len() == 2 * rank);
    borders.ok_or_else(|| damaged(format!("{cells:?} are not the borders of {rank} axes")))
}

fn borders_of_all(site: &mut Site) -> Result<Borders> {
    let borders = borders(site, 1, site.info(site.input(0)?).rank())?;
    site.works_across((borders.first() != Some(&(0, 0))).then_some(0));
    Ok(borders)
}

pub(super) fn pad(site: &mut Site) -> Result<()> {
    let borders = borders_of_all(site)?;
    let value = match site.optional(2).map(|id| site.constant(id)).transpose()? {
        None => 0.0,
        Some(value) if value.size() == 1 => value.cast(DType::F32).to_vec()[0],
        Some(_) => return Err(damaged("it pads with more than one value")),
    };
    site.moved(Movement::Pad { borders, value })
}

pub(super) fn mirror(site: &mut Site) -> Result<()> {
    let is_reflected = site.operator.options.field::<i8>(0)? == 0;
    let border = if is_reflected { Border::Reflect } else { Border::Symmetric };
    let borders = borders_of_all(site)?;
    site.moved(Movement::Extend { borders, border })
}
