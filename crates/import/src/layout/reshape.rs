//! Reshapes that leave the elements where they are, as far as the layout allows.

use std::rc::Rc;

use bitgrad_autograd::Result;
use bitgrad_ir::MAX_RANK;

use super::size::Size;
use super::view::View;
use super::writer::Writer;
use crate::graph::Movement;
use crate::limits::{damaged, unsupported};

/// The longest row that is flattened as it lies.
const MAX_SHUFFLE: usize = 1 << 20;

/// Some neighbouring axes, and those that they become. None of them is known to be 1.
struct Block {
    from: Vec<usize>,
    to: Vec<usize>,
}

impl Writer {
    /// A size of -1 takes up what the others leave.
    pub fn reshape(&self, x: &View, shape: &[Size]) -> Result<View> {
        if shape.len() > MAX_RANK {
            return Err(unsupported(format!("a tensor can have {MAX_RANK} axes at most")));
        }
        let shape = resolved(&x.shape, shape, |total, given| {
            let earlier = || self.quotients.borrow().get(&[total.clone(), given.clone()]).copied();
            total.over(given).or_else(|| earlier().map(Size::symbol))
        })?;
        if shape == x.shape {
            return Ok(x.clone());
        }
        let (x, mut blocks) = (self.shuffled(x, None)?, blocks(&x.shape, &shape));
        blocks.sort_by_key(|block| block.from.iter().filter_map(|&axis| x.position(axis)).min());
        let mut shuffle = None;
        if let [_, _] = shape[..]
            && !self.is_constant(&x)
            && let Some(block) = blocks.iter_mut().find(|block| block.to == [1])
        {
            shuffle = self.flattened_as_it_lies(&x, &mut block.from)?;
        }
        let from: Vec<_> = blocks.iter().flat_map(|block| &block.from).copied().collect();
        let order: Vec<_> = blocks.iter().flat_map(|block| &block.to).copied().collect();
        let x = self.arranged(&x, &from)?;
        if from.iter().map(|&axis| &x.shape[axis]).eq(order.iter().map(|&axis| &shape[axis])) {
            return Ok(View { shape, order, ..x });
        }
        let mut operands = vec![x.value];
        let batch = self.batch().filter(|_| x.is_batched);
        let sizes = batch.into_iter().chain(order.iter().map(|&axis| &shape[axis]));
        let lengths = sizes.map(|size| self.length(size, &mut operands)).collect::<Result<_>>()?;
        let value = self.moved(Movement::ReshapeTo(lengths), &operands)?;
        // A symbol that is no size of the operand may stand for -1.
        let is_size = |size: &Size| {
            let is_own = |symbol| x.shape.iter().any(|own| own.symbols.contains(symbol));
            self.is_length(size) || size.factor >= 0 && size.symbols.iter().all(is_own)
        };
        let shape = shape.into_iter().map(|size| Some(size).filter(is_size)).collect();
        Ok(View { shuffle, ..self.view(value, x.kind, shape, order, x.is_batched) })
    }

    /// With new axes of size 1, at these positions of the result.
    pub fn unsqueeze(&self, x: &View, axes: &[usize]) -> Result<View> {
        let (mut x, mut axes) = (self.shuffled(x, None)?, axes.to_vec());
        axes.sort_unstable();
        for axis in axes {
            x.shape.insert(axis, Size::ONE);
            x.order.iter_mut().for_each(|own| *own += usize::from(*own >= axis));
        }
        Ok(x)
    }

    /// A vector that broadcasts along this axis among `rank`.
    pub fn along_axis(&self, vector: &View, axis: usize, rank: usize) -> Result<View> {
        let size = |at: usize| if at == axis { Size::from(-1i64) } else { Size::ONE };
        self.reshape(vector, &(0..rank).map(size).collect::<Vec<_>>())
    }

    /// Without these axes, which have size 1.
    pub fn squeeze(&self, x: &View, axes: &[usize]) -> Result<View> {
        let is_kept = |axis: &usize| !axes.contains(axis);
        let x = self.arranged(x, &x.order.iter().copied().filter(is_kept).collect::<Vec<_>>())?;
        let shape = (0..x.rank()).filter(is_kept).map(|axis| x.shape[axis].clone()).collect();
        let order = x.order.iter().map(|&axis| (0..axis).filter(is_kept).count()).collect();
        Ok(View { shape, order, ..x })
    }

    /// Axis `i` of the result is axis `axes[i]`. They are a permutation.
    pub fn transpose(&self, x: &View, axes: &[usize]) -> Result<View> {
        let x = self.shuffled(x, None)?;
        let shape = axes.iter().map(|&axis| x.shape[axis].clone()).collect();
        let order = x.order.iter().filter_map(|own| axes.iter().position(|axis| axis == own));
        Ok(View { shape, order: order.collect(), ..x })
    }

    /// Puts `axes` in the order in which `x` has them, and gives the shuffle that results.
    fn flattened_as_it_lies(&self, x: &View, axes: &mut [usize]) -> Result<Option<Rc<[i32]>>> {
        let size = |axis: usize| x.known(axis).unwrap_or(usize::MAX);
        let len = axes.iter().fold(1usize, |len, &axis| len.saturating_mul(size(axis)));
        if axes.is_sorted_by_key(|&axis| x.position(axis)) || !(1..=MAX_SHUFFLE).contains(&len) {
            return Ok(None);
        }
        self.spend(len)?;
        axes.sort_by_key(|&axis| x.position(axis));
        let positions = axes.iter().fold(vec![0], |outer, &axis| {
            let stride: usize = axes.iter().filter(|&&at| at > axis).map(|&at| size(at)).product();
            let inner = |start: i32| (0..size(axis)).map(move |at| start + (at * stride) as i32);
            outer.into_iter().flat_map(inner).collect()
        });
        Ok(Some(positions.into()))
    }
}

/// `to`, with its -1 worked out if `quotient` can do that.
fn resolved(
    from: &[Size],
    to: &[Size],
    quotient: impl Fn(&Size, &Size) -> Option<Size>,
) -> Result<Vec<Size>> {
    let misfit = || damaged(format!("cannot reshape {} to {}", Size::list(from), Size::list(to)));
    let is_rest = |size: &Size| size.known() == Some(-1);
    let total = Size::product(from).ok_or_else(misfit)?;
    let given = Size::product(to.iter().filter(|size| !is_rest(size))).ok_or_else(misfit)?;
    let are_known = total.known().is_some() && given.known().is_some();
    let fits = match to.iter().filter(|size| size.known().is_some_and(i64::is_negative)).count() {
        0 => !are_known || total == given,
        1 => to.iter().any(is_rest) && (!are_known || total.over(&given).is_some()),
        _ => false,
    };
    let size =
        |size: &Size| quotient(&total, &given).filter(|_| is_rest(size)).unwrap_or(size.clone());
    fits.then(|| to.iter().map(size).collect()).ok_or_else(misfit)
}

/// Cuts both shapes wherever the sizes so far are known to multiply to the same.
fn blocks(from: &[Size], to: &[Size]) -> Vec<Block> {
    let axes = |shape: &[Size]| (0..shape.len()).filter(|&at| !shape[at].is_one()).collect();
    let (mut sources, mut targets): (Vec<_>, Vec<_>) = (axes(from), axes(to));
    let product = |shape: &[Size], axes: &[usize]| Size::product(axes.iter().map(|&at| &shape[at]));
    let mut blocks = Vec::new();
    while !sources.is_empty() || !targets.is_empty() {
        let counts = (1..=sources.len()).flat_map(|a| (1..=targets.len()).map(move |b| (a, b)));
        let is_cut = |&(a, b): &(usize, usize)| {
            let size = product(from, &sources[..a]).filter(|size| size.factor > 0);
            size.is_some() && size == product(to, &targets[..b])
        };
        let (a, b) = counts.into_iter().find(is_cut).unwrap_or((sources.len(), targets.len()));
        blocks.push(Block { from: sources.drain(..a).collect(), to: targets.drain(..b).collect() });
    }
    blocks
}
