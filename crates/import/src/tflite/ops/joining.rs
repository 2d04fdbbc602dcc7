//! Joining tensors, and taking one apart.

use bitgrad_autograd::Result;
use bitgrad_ir::resolve_axis;
use bitgrad_layers::layers::Merge;

use crate::graph::{Extent, Index, Length, Math, Movement, Piece, Value};
use crate::limits::damaged;
use crate::tflite::file::Id;
use crate::tflite::site::{Clamp, Site, fused_activation};

/// The operands at the result's scale. A constant among samples is repeated for each.
fn parts(site: &mut Site, axis: usize) -> Result<Vec<Value>> {
    let ids = site.inputs()?;
    site.works_across([axis]);
    let (data, mut parts) = (ids.iter().copied().find(|&id| site.is_data(id)), Vec::new());
    for id in ids {
        let mut part = site.held(id)?;
        if site.info(id).affine() != site.info(site.output()).affine() {
            let real = site.real(id)?;
            part = site.as_result(real, Clamp::NONE);
        }
        if let Some(data) = data.filter(|_| axis > 0 && !site.is_data(id)) {
            part = for_each_sample(site, id, part, data)?;
        }
        parts.push(part);
    }
    Ok(parts)
}

fn for_each_sample(site: &mut Site, id: Id, part: Value, data: Id) -> Result<Value> {
    let shape = &site.info(id).shape;
    if shape.first() != Some(&Some(1)) {
        site.works_across([0]);
        return Ok(part);
    }
    let mut lengths = vec![Length::Fixed(1); shape.len()];
    lengths[0] = Length::Operand(1);
    let data = site.held(data)?;
    let batch = site.call(Math::Size(0), &[data]);
    Ok(site.call(Movement::Expand(lengths), &[part, batch]))
}

fn axis_in(site: &Site, field: usize, of: Id) -> Result<usize> {
    resolve_axis(site.operator.options.field::<i32>(field)?, site.info(of).rank()).map_err(damaged)
}

pub(super) fn concatenate(site: &mut Site) -> Result<()> {
    let axis = axis_in(site, 0, site.output())?;
    let clamp = fused_activation(site.operator.options.field::<i8>(1)?.into())?;
    let parts = parts(site, axis)?;
    let y = site.call(Math::Merge(Merge::Concatenate(axis as i32)), &parts);
    match site.affine(site.output()) {
        Some(_) => site.set(y),
        None => site.set_real(y, clamp),
    }
}

pub(super) fn pack(site: &mut Site) -> Result<()> {
    let axis = axis_in(site, 1, site.output())?;
    let parts = parts(site, axis)?;
    let y = site.call(Movement::Stack(axis as i32), &parts);
    site.set(y)
}

pub(super) fn unpack(site: &mut Site) -> Result<()> {
    let input = site.input(0)?;
    let axis = axis_in(site, 1, input)?;
    let whole = vec![Index::Range { start: None, stop: None, step: 1 }; axis];
    let piece = |at: usize| Movement::Index([&whole[..], &[Index::At(at as i64)]].concat());
    give_pieces(site, input, axis, (0..).map(piece))
}

pub(super) fn split(site: &mut Site) -> Result<()> {
    let extents = vec![Extent { cells: 0, shares: 1 }; site.operator.outputs.len()];
    split_into(site, site.input(1)?, site.input(0)?, &extents)
}

pub(super) fn split_by_sizes(site: &mut Site) -> Result<()> {
    let sizes = site.constant(site.input(1)?)?.to_vec::<i32>();
    let extent = |&size: &i32| match size.try_into() {
        Ok(cells) => Extent { cells, shares: 0 },
        Err(_) => Extent { cells: 0, shares: 1 },
    };
    if sizes.len() != site.operator.outputs.len() {
        return Err(damaged("it has not one size for each result"));
    }
    let extents: Vec<_> = sizes.iter().map(extent).collect();
    split_into(site, site.input(0)?, site.input(2)?, &extents)
}

fn split_into(site: &mut Site, input: Id, axis: Id, extents: &[Extent]) -> Result<()> {
    let axis = site.axis(axis, site.info(input).rank())?;
    let sum = |a: Extent, b: &Extent| Extent {
        cells: a.cells.saturating_add(b.cells),
        shares: a.shares + b.shares,
    };
    let total = extents.iter().fold(Extent::default(), sum);
    let pieces = extents.iter().scan(Extent::default(), |end, &len| {
        let start = std::mem::replace(end, sum(*end, &len));
        Some(Movement::Split(Piece { axis: axis as i32, start, len, total }))
    });
    give_pieces(site, input, axis, pieces)
}

fn give_pieces(
    site: &mut Site,
    input: Id,
    axis: usize,
    pieces: impl Iterator<Item = Movement>,
) -> Result<()> {
    site.works_across([axis]);
    let x = site.held(input)?;
    for (&output, piece) in site.operator.outputs.iter().zip(pieces) {
        let y = site.call(piece, &[x]);
        site.set_copied(output, input, y);
    }
    Ok(())
}
