//! Ops that give the same elements another shape.

use bitgrad_autograd::{Result, Tensor};
use bitgrad_ir::{MAX_RANK, resolve_axis};

use super::window::positive;
use crate::graph::{Length, Math, Movement};
use crate::limits::{damaged, unsupported};
use crate::tflite::site::Site;

pub(super) fn shape(site: &mut Site) -> Result<()> {
    let input = site.input(0)?;
    // A file may not know the rank of the operand, but knows the length of its shape.
    let &[Some(rank @ ..=MAX_RANK)] = &site.info(site.output()).shape[..] else {
        return Err(unsupported("the number of its operand's axes is open"));
    };
    if rank == 0 {
        return site.set_constant(Tensor::new::<i32>(&[], [0])?);
    }
    let x = site.held(input)?;
    let sizes: Vec<_> = (0..rank).map(|axis| site.call(Math::Size(axis), &[x])).collect();
    let shape = site.call(Movement::Stack(0), &sizes);
    site.set_sizes(shape)
}

pub(super) fn reshape(site: &mut Site) -> Result<()> {
    let (input, output) = (site.input(0)?, site.output());
    if let (true, Some(sizes)) = (site.is_constant(input)?, site.info(output).sizes())
        && site.info(input).scales.len() <= 1
    {
        let values = site.constant(input)?;
        let size = sizes.iter().try_fold(1, |size: usize, &len| size.checked_mul(len));
        if size == Some(values.size()) {
            return site.set_constant(values.reshape(sizes));
        }
    }
    let mut operands = vec![site.held(input)?];
    let mut lengths = match site.optional(1).filter(|&id| site.info(id).rank() == 1) {
        Some(id) => site.lengths(id, &mut operands)?,
        None => match &site.operator.options.list::<i32>(0)?[..] {
            [0] => Vec::new(),
            sizes => sizes.iter().take(MAX_RANK + 1).map(|&n| Length::Fixed(n.into())).collect(),
        },
    };
    if site.is_data(input) && site.batch().is_some() && site.keeps_samples_apart() {
        open_first_axis(&mut lengths, &site.info(output).shape);
    }
    let y = site.call(Movement::ReshapeTo(lengths), &operands);
    site.set_copied(output, input, y);
    Ok(())
}

/// Lets the first length take up what the others leave, so that it follows the batch.
fn open_first_axis(lengths: &mut [Length], listed: &[Option<usize>]) {
    let Some((first @ Length::Fixed(0..), others)) = lengths.split_first_mut() else { return };
    if let Some(at) = others.iter().position(|length| matches!(length, Length::Fixed(-1))) {
        let Some(&Some(size)) = listed.get(at + 1) else { return };
        others[at] = Length::Fixed(size as i64);
    }
    *first = Length::Fixed(-1);
}

pub(super) fn squeeze(site: &mut Site) -> Result<()> {
    let info = site.info(site.input(0)?);
    let mut axes = axes(&site.operator.options.list(0)?, info.rank())?;
    if axes.is_empty() {
        axes.extend((0..info.rank()).filter(|&axis| info.shape[axis] == Some(1)));
    }
    site.works_across(axes.iter().copied());
    site.moved(Movement::Squeeze(Some(axes.into_iter().map(|axis| axis as i32).collect())))
}

pub(super) fn expand_dims(site: &mut Site) -> Result<()> {
    let axis = site.axis(site.input(1)?, site.info(site.input(0)?).rank() + 1)?;
    site.works_across([axis]);
    // A convolution over one axis is one over two.
    if let Some(mut blocks) = site.blocks(site.input(0)?).filter(|_| axis == 1) {
        blocks.image = site.call(Movement::Unsqueeze(1), &[blocks.image]);
        blocks.borders.insert(0, (0, 0));
        blocks.sides.insert(0, 1);
        site.remember(blocks);
    }
    site.moved(Movement::Unsqueeze(axis as i32))
}

pub(super) fn transpose(site: &mut Site) -> Result<()> {
    let (input, order) = (site.input(0)?, site.integers(site.input(1)?)?);
    let is_whole = axes(&order, order.len())?.len() == order.len();
    if site.is_constant(input)? && site.info(input).scales.len() <= 1 {
        let values = site.constant(input)?;
        if is_whole && values.rank() == order.len() {
            return site.set_constant(values.permute(&order[..]));
        }
    }
    site.works_across((order.first() != Some(&0)).then_some(0));
    site.moved(Movement::Permute(order))
}

pub(super) fn reverse(site: &mut Site) -> Result<()> {
    let given = site.integers(site.input(1)?)?;
    site.works_across(axes(&given, site.info(site.input(0)?).rank())?);
    site.moved(Movement::Reverse(given))
}

pub(super) fn tile(site: &mut Site) -> Result<()> {
    let given = site.integers(site.input(1)?)?.into_iter();
    let multiples = given.map(|times| positive(times.into())).collect::<Result<Vec<_>>>()?;
    site.works_across((multiples.first() != Some(&1)).then_some(0));
    site.moved(Movement::Tile(multiples))
}

/// Repeats the operand `source` to the shape in the operand `target`.
pub(super) fn broadcast(site: &mut Site, source: usize, target: usize) -> Result<()> {
    let (input, mut operands) = (site.input(source)?, vec![0]);
    let lengths = site.lengths(site.input(target)?, &mut operands)?;
    let missing = lengths.len().checked_sub(site.info(input).rank());
    let missing = missing.ok_or_else(|| damaged("its shape has fewer axes than its operand"))?;
    site.check_broadcast(&[input]);
    let axes = (0..lengths.len()).map(|axis| axis.checked_sub(missing)).collect();
    let x = site.held(input)?;
    operands[0] = site.call(Movement::Arrange(axes), &[x]);
    let y = site.call(Movement::Expand(lengths), &operands);
    site.set_copied(site.output(), input, y);
    Ok(())
}

pub(super) fn blocks(site: &mut Site, op: fn(u16) -> Movement) -> Result<()> {
    let side = site.operator.options.field::<i32>(0)?;
    site.moved(op(side.try_into().map_err(|_| damaged(format!("its blocks have {side} cells")))?))
}

/// In order, and each once.
fn axes(given: &[i32], rank: usize) -> Result<Vec<usize>> {
    if given.len() > MAX_RANK {
        return Err(damaged("it lists too many axes"));
    }
    let resolved = given.iter().map(|&axis| resolve_axis(axis, rank).map_err(damaged));
    let mut axes = resolved.collect::<Result<Vec<_>>>()?;
    axes.sort();
    axes.dedup();
    Ok(axes)
}
