//! Ops that pick some elements.

use bitgrad_autograd::Result;
use bitgrad_ir::resolve_axis;

use crate::graph::{Index, Movement};
use crate::limits::{damaged, unsupported};
use crate::tflite::site::{Clamp, Site};

const WHOLE: Index = Index::Range { start: None, stop: None, step: 1 };

pub(super) fn slice(site: &mut Site) -> Result<()> {
    let (starts, sizes) = (site.integers(site.input(1)?)?, site.integers(site.input(2)?)?);
    let range = |(&start, &size): (&i32, &i32)| {
        let (start, size) = (i64::from(start), i64::from(size));
        Index::Range { start: Some(start), stop: (size >= 0).then_some(start + size), step: 1 }
    };
    index(site, starts.iter().zip(&sizes).map(range).collect())
}

pub(super) fn strided_slice(site: &mut Site) -> Result<()> {
    let options = site.operator.options;
    let mut list = |at| site.integers(site.input(at)?);
    let (starts, stops, steps) = (list(1)?, list(2)?, list(3)?);
    if starts.len() != stops.len() || starts.len() != steps.len() || steps.contains(&0) {
        return Err(damaged("its starts, stops and steps do not fit"));
    }
    if options.field(5)? {
        return Err(unsupported("stops that count from the start are not supported"));
    }
    let masks = (0..5).map(|field| options.field(field)).collect::<Result<Vec<i32>>>()?;
    let entry = |at: usize| {
        let [no_start, no_stop, is_ellipsis, is_new, shrinks] =
            [0, 1, 2, 3, 4].map(|mask| masks[mask] >> at & 1 == 1);
        let start = (!no_start).then_some(starts[at].into());
        let (stop, step) = ((!no_stop).then_some(stops[at].into()), steps[at].into());
        match (is_ellipsis, is_new, shrinks) {
            (true, ..) => Index::Ellipsis,
            (_, true, _) => Index::NewAxis,
            (.., true) => Index::At(start.unwrap_or(0)),
            _ => Index::Range { start, stop, step },
        }
    };
    index(site, (0..starts.len()).map(entry).collect())
}

/// A range over all of the file's batch becomes one over any.
fn index(site: &mut Site, mut indices: Vec<Index>) -> Result<()> {
    let input = site.input(0)?;
    let shape = &site.info(input).shape;
    let is_past_end =
        |stop: i64| shape.first().copied().flatten().is_some_and(|len| stop >= len as i64);
    let consumed = indices.iter().filter(|own| matches!(own, Index::At(_) | Index::Range { .. }));
    match indices.first() {
        Some(Index::Ellipsis) if consumed.count() < shape.len() => {}
        Some(&Index::Range { start: None | Some(0), stop, step: 1 })
            if site.is_data(input) && stop.is_none_or(is_past_end) =>
        {
            indices[0] = WHOLE;
        }
        _ => site.works_across([0]),
    }
    site.moved(Movement::Index(indices))
}

pub(super) fn gather(site: &mut Site) -> Result<()> {
    let (options, source, positions) = (site.operator.options, site.input(0)?, site.input(1)?);
    if options.field::<i32>(1)? != 0 {
        return Err(unsupported("`batch_dims` is not supported"));
    }
    let axis = resolve_axis(options.field::<i32>(0)?, site.info(source).rank()).map_err(damaged)?;
    // The result's first axis is that of the positions, or else the source's.
    let mixes = if axis == 0 { site.is_data(source) } else { site.is_data(positions) };
    site.works_across(mixes.then_some(0));
    let operands = [site.held(source)?, site.held(positions)?];
    let y = site.call(Movement::Gather(axis), &operands);
    site.set_copied(site.output(), source, y);
    Ok(())
}

pub(super) fn embedding(site: &mut Site) -> Result<()> {
    let table = site.input(1)?;
    site.works_across(site.is_data(table).then_some(0));
    let operands = [site.real(table)?, site.held(site.input(0)?)?];
    let y = site.call(Movement::Gather(0), &operands);
    site.set_real(y, Clamp::NONE)
}
