//! The expressions of one op's attributes, and of its results' sizes.

use bitgrad_ir::{Op, Type, Window};
use bitgrad_runtime::internal::{Operator, Size};

use super::symbols::{Series, Symbols};

/// The numbers that describe one axis of a window in a file. The last two are its padding.
const AXIS_ATTRIBUTES: usize = 5;

/// The series of each position in lists that have one length, one list for each trace.
pub(super) fn transposed<'a>(lists: impl Iterator<Item = &'a [usize]>) -> Option<Vec<Series>> {
    let lists: Vec<_> = lists.collect();
    let series = |position: usize| lists.iter().map(|list| list[position] as u64).collect();
    let len = lists[0].len();
    lists.iter().all(|list| list.len() == len).then(|| (0..len).map(series).collect())
}

/// A slice of one position has a step of 1, and is the same with the step that the others have.
pub(super) fn align_steps(ops: &mut [Op]) {
    let step = |op: &Op| if let Op::Slice { step, .. } = op { *step } else { 1 };
    let common = ops.iter().map(step).max().unwrap_or(1);
    for op in ops {
        if let Op::Slice { step, len: ..=1, .. } = op {
            *step = common;
        }
    }
}

pub(super) fn attributes(
    symbols: &mut Symbols,
    op: &Op,
    wanted: &[Series],
    operands: &[&[Size]],
) -> Option<Vec<Size>> {
    let (mut near, mut sizes) = (operands.concat(), vec![None; wanted.len()]);
    let window = window_of(op);
    let is_padding = |position: usize| {
        let Some((window, start)) = window else { return false };
        let within = position.wrapping_sub(start);
        within < window.axes().len() * AXIS_ATTRIBUTES && within % AXIS_ATTRIBUTES >= 3
    };
    let others = || (0..wanted.len()).filter(|&position| !is_padding(position));
    for position in others() {
        sizes[position] = symbols.known(&wanted[position], &near);
    }
    if let (&Op::Slice { axis, step: step @ 2.., .. }, [_, _, _, len @ None]) = (op, &mut sizes[..])
        && !symbols.follows(operands[0][axis], 0)
    {
        *len = symbols.steps(&wanted[3], operands[0][axis], step as i64..step as i64 + 1);
    }
    near.extend(sizes.iter().flatten().filter(|size| matches!(size, Size::Open(_))));
    // A start often follows from the length behind it.
    for position in others().rev() {
        if sizes[position].is_none() {
            sizes[position] = Some(symbols.fit(&wanted[position], &near)?);
            near.extend(sizes[position]);
        }
    }
    let Some((window, start)) = window else { return sizes.into_iter().collect() };
    // A gradient has the shape of the forward op's input behind its window.
    let behind = sizes[start + window.axes().len() * AXIS_ATTRIBUTES..].iter().copied();
    let behind: Vec<Size> = behind.collect::<Option<_>>()?;
    let input = if behind.is_empty() { operands[0] } else { &behind };
    for (index, &axis) in window.axes().iter().enumerate() {
        let at = start + index * AXIS_ATTRIBUTES + 3;
        let sides = [&wanted[at][..], &wanted[at + 1]];
        let padding = symbols.padding(axis, input[index + 1], sides);
        let padding =
            padding.map_or_else(|| sides.map(|it| symbols.fit(it, &near)), |it| it.map(Some));
        sizes[at..at + 2].copy_from_slice(&padding);
    }
    sizes.into_iter().collect()
}

/// The shape of a result that has these types.
pub(super) fn result(
    symbols: &mut Symbols,
    (op, attributes): (&Op, &[Size]),
    operands: &[&[Size]],
    types: &[Type],
) -> Option<Vec<Size>> {
    let mut near = operands.concat();
    near.extend(attributes.iter().filter(|size| matches!(size, Size::Open(_))));
    let wanted = transposed(types.iter().map(|ty| &*ty.shape))?;
    let size = |(axis, wanted): (usize, &Series)| {
        let ruled = by_rule(symbols, op, attributes, operands, axis);
        let ruled =
            ruled.filter(|&size| symbols.series_of(size) == *wanted && !symbols.follows(size, 0));
        ruled.or_else(|| symbols.fit(wanted, &near))
    };
    wanted.iter().enumerate().map(size).collect()
}

/// The factor of a product's work that follows the open axes.
pub(super) fn repeats(
    symbols: &mut Symbols,
    op: &Op,
    operands: &[&[Size]],
    result: &[Size],
) -> Option<Size> {
    let sizes = match *op {
        Op::ConvInputGrad { .. } => operands[0].to_vec(),
        Op::Scan(ref scan) => operands[scan.layout().carried].to_vec(),
        Op::Matmul { transposed: [left, _] } => {
            [result, &[operands[0][operands[0].len() - 1 - usize::from(left)]]].concat()
        }
        _ => result.to_vec(),
    };
    sizes.into_iter().try_fold(Size::Fixed(1), |product, size| {
        match symbols.follows_an_axis(size) {
            true => symbols.term(Operator::Multiply, product, size),
            false => Some(product),
        }
    })
}

/// A result's size, where it is none of the op's attributes and of its operands' sizes.
fn by_rule(
    symbols: &mut Symbols,
    op: &Op,
    attributes: &[Size],
    operands: &[&[Size]],
    axis: usize,
) -> Option<Size> {
    match op {
        Op::Concat(joined) if *joined == axis => {
            let add = |sum, operand: &&[Size]| symbols.term(Operator::Add, sum, operand[axis]);
            operands.iter().try_fold(Size::Fixed(0), add)
        }
        Op::Conv { .. } | Op::Pool(..) => {
            let ((window, start), index) = (window_of(op)?, axis.checked_sub(1)?);
            let (&own, at) = (window.axes().get(index)?, start + index * AXIS_ATTRIBUTES + 3);
            symbols.windows(own, operands[0][axis], [attributes[at], attributes[at + 1]])
        }
        _ => None,
    }
}

/// An op's window, and where its first axis lies among the attributes.
fn window_of(op: &Op) -> Option<(Window, usize)> {
    match *op {
        Op::Conv { conv, .. } | Op::ConvInputGrad { conv, .. } => Some((conv.window, 3)),
        Op::Pool(_, window) => Some((window, 2)),
        Op::PoolGrad { window, .. } => Some((window, 1)),
        _ => None,
    }
}
