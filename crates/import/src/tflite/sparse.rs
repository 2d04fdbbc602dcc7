//! Expands the constants of pruned models.
//!
//! Some axes are cut into blocks, whose cells become further axes. All axes are then walked in a
//! given order, each one either dense or compressed as the rows of a CSR matrix are.

use bitgrad_autograd::Result;
use bitgrad_ir::MAX_RANK;

use super::file::Table;
use crate::limits::damaged;

struct Level {
    len: usize,
    /// The distance of its cells in the dense tensor.
    stride: usize,
    /// For each cell of the level before, where its indices start; and the indices.
    compressed: Option<[Vec<usize>; 2]>,
}

pub(super) fn expand(values: &[f32], sparsity: Table, shape: &[usize]) -> Result<Vec<f32>> {
    let broken = || damaged("a sparse constant is damaged");
    let (order, blocked, tables) = (sparsity.list(0)?, sparsity.list(1)?, sparsity.tables(2)?);
    if tables.len() > 2 * MAX_RANK || shape.contains(&0) {
        return Err(broken());
    }
    let parsed = tables.iter().map(|level| Ok((level.field::<i32>(1)?, compression(level)?)));
    let levels = levels(shape, &order, &blocked, parsed.collect::<Result<_>>()?);
    let places = levels.and_then(|levels| places(&levels));
    let places = places.filter(|places| places.len() == values.len()).ok_or_else(broken)?;
    let mut dense = vec![0.0; shape.iter().product()];
    places.into_iter().zip(values).for_each(|(place, &value)| dense[place] = value);
    Ok(dense)
}

type Compression = Option<[Vec<usize>; 2]>;

fn compression(level: &Table) -> Result<Compression> {
    let list = |field: usize| -> Result<Vec<usize>> {
        let values = level.table(field + 1)?;
        Ok(match level.field::<u8>(field)? {
            1 => values.list::<u32>(0)?.into_iter().map(|at| at as usize).collect(),
            2 => values.list::<u16>(0)?.into_iter().map(usize::from).collect(),
            _ => values.field::<&[u8]>(0)?.iter().copied().map(usize::from).collect(),
        })
    };
    (level.field::<i8>(0)? != 0).then(|| Ok([list(2)?, list(4)?])).transpose()
}

fn levels(
    shape: &[usize],
    order: &[u32],
    blocked: &[u32],
    parsed: Vec<(i32, Compression)>,
) -> Option<Vec<Level>> {
    let stride = |axis: usize| shape[axis + 1..].iter().product();
    let mut axes: Vec<(usize, usize)> =
        (0..shape.len()).map(|at| (shape[at], stride(at))).collect();
    for &axis in blocked.iter().take(MAX_RANK) {
        let level = order.iter().position(|&at| at as usize == axes.len())?;
        let side = usize::try_from(parsed.get(level)?.0).ok().filter(|&side| side > 0)?;
        let (len, stride) = *axes.get(axis as usize).filter(|(len, _)| len % side == 0)?;
        axes[axis as usize] = (len / side, stride * side);
        axes.push((side, stride));
    }
    let is_complete = order.len() == axes.len() && parsed.len() == axes.len();
    let mut axes: Vec<_> = axes.into_iter().map(Some).collect();
    let level = |(&axis, (_, compressed)): (&u32, _)| {
        let (len, stride) = axes.get_mut(axis as usize)?.take()?;
        Some(Level { len, stride, compressed })
    };
    order.iter().zip(parsed).map(level).collect::<Option<_>>().filter(|_| is_complete)
}

/// Where each stored value belongs. Indices must ascend, so there are no more than cells.
fn places(levels: &[Level]) -> Option<Vec<usize>> {
    levels.iter().try_fold(vec![0], |parents, Level { len, stride, compressed }| {
        let (mut places, rows) = (Vec::new(), parents.len());
        for (at, parent) in parents.into_iter().enumerate() {
            let Some([starts, indices]) = compressed else {
                places.extend((0..*len).map(|cell| parent + cell * stride));
                continue;
            };
            let cells = indices.get(*starts.get(at)?..*starts.get(at + 1)?)?;
            if !cells.is_sorted_by(|a, b| a < b) || cells.last().is_some_and(|last| last >= len) {
                return None;
            }
            places.extend(cells.iter().map(|cell| parent + cell * stride));
        }
        let is_used_up = |[starts, indices]: &[Vec<usize>; 2]| {
            starts.len() == rows + 1 && indices.len() == places.len()
        };
        compressed.as_ref().is_none_or(is_used_up).then_some(places)
    })
}
