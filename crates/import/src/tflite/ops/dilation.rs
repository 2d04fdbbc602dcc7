//! The two ops that TensorFlow writes a dilated convolution with.
//!
//! The first cuts an image into blocks, and makes a smaller image of each cell of a block. TFLite
//! puts those in front of the samples. Here they lie behind, so that a sample stays in one piece.
//! At batch 1 that is the same, and otherwise the second op undoes it.

use bitgrad_autograd::Result;

use super::padding::borders;
use super::window::positive;
use crate::graph::{Borders, Movement};
use crate::limits::{damaged, unsupported};
use crate::tflite::site::{Blocks, Site};

/// The side of a block along each spatial axis, and the borders of those axes.
fn settings(site: &mut Site) -> Result<(Vec<usize>, Borders)> {
    let file = site.file();
    let is_paired = file.count_of("SPACE_TO_BATCH_ND") == file.count_of("BATCH_TO_SPACE_ND");
    if !is_paired && site.batch() != Some(1) {
        return Err(unsupported("it is supported only around a convolution, or at batch 1"));
    }
    let sides = site.integers(site.input(1)?)?.into_iter().map(|side| positive(side.into()));
    let sides = sides.collect::<Result<Vec<_>>>()?;
    if !(1..=2).contains(&sides.len()) || site.info(site.input(0)?).rank() != sides.len() + 2 {
        return Err(damaged("its blocks do not fit the spatial axes"));
    }
    let borders = borders(site, 2, sides.len())?;
    Ok((sides, borders))
}

fn with_open_batch(sizes: &[usize]) -> Movement {
    Movement::Reshape([None].into_iter().chain(sizes.iter().copied().map(Some)).collect())
}

pub(super) fn space_to_batch(site: &mut Site) -> Result<()> {
    let (sides, borders) = settings(site)?;
    let image = site.held(site.input(0)?)?;
    give(site, Blocks { image, borders, sides })
}

/// Gives the small images as the result, and remembers the whole one for the op behind.
pub(super) fn give(site: &mut Site, blocks: Blocks) -> Result<()> {
    let rank = blocks.sides.len();
    let small = site.sample_shape(site.output()).filter(|small| small.len() == rank + 1);
    let small =
        small.ok_or_else(|| unsupported("its sizes are open; give the model a fixed shape"))?;
    let split = small.iter().zip(&blocks.sides).flat_map(|(&count, &side)| [count, side]);
    let [inner, outer] = [2, 1].map(|first| (first..=2 * rank as i32).step_by(2));
    let steps = [
        Movement::ZeroPad(blocks.borders.clone()),
        Movement::ReshapeSamples(split.chain([small[rank]]).map(Some).collect()),
        Movement::Permute([0].into_iter().chain(inner).chain(outer).chain([-1]).collect()),
        with_open_batch(&small),
    ];
    let y = steps.into_iter().fold(blocks.image, |x, op| site.call(op, &[x]));
    site.remember(blocks);
    site.set(y)
}

pub(super) fn batch_to_space(site: &mut Site) -> Result<()> {
    let ((sides, borders), input) = (settings(site)?, site.input(0)?);
    let whole = match site.blocks(input).filter(|blocks| blocks.sides == sides) {
        Some(blocks) => site.call(Movement::ZeroPad(blocks.borders), &[blocks.image]),
        None => {
            let ((x, small), rank) = (site.sized(input)?, sides.len() as i32);
            let interleaved = (1..=rank).flat_map(|axis| [rank + axis, axis]);
            let joined = sides.iter().zip(&small).map(|(side, &count)| side.saturating_mul(count));
            let steps = [
                with_open_batch(&[&sides[..], &small].concat()),
                Movement::Permute([0].into_iter().chain(interleaved).chain([-1]).collect()),
                Movement::ReshapeSamples(joined.chain([small[sides.len()]]).map(Some).collect()),
            ];
            steps.into_iter().fold(x, |x, op| site.call(op, &[x]))
        }
    };
    let y = site.call(Movement::Crop(borders), &[whole]);
    site.set_copied(site.output(), input, y);
    Ok(())
}
