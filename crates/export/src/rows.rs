//! Proves that no sample's result depends on the others in its batch. The same rules follow the
//! frames of a stream.

use bitgrad_autograd::{Error, ErrorKind, Result};
use bitgrad_ir::{Axis, Conv, Op, Scan, Shape, Type, Window};
use bitgrad_runtime::internal::decode;

use crate::lowered::{Id, Lowered, LoweredNode};

/// The batch size's symbol.
const BATCH: usize = 0;

/// Where the samples lie in a value: along one axis, which runs through the batch `laps` times.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Samples {
    axis: usize,
    laps: usize,
}

impl Samples {
    /// Once along an axis.
    pub fn along(axis: usize) -> Self {
        Self { axis, laps: 1 }
    }

    pub fn is_in_order(self) -> bool {
        self.laps == 1
    }
}

/// An operand in the first trace, and where its samples lie if it has any.
type Operand = (Shape, Option<Samples>);

pub(crate) fn check_outputs(lowered: &Lowered, output_names: &[String]) -> Result<()> {
    for (&output, name) in lowered.outputs.iter().zip(output_names) {
        let value = &lowered.values[output];
        if value.shape.first() != Some(&lowered.symbols.batch())
            || value.samples.is_some_and(|samples| samples != Samples::along(0))
        {
            let message = format!(
                "the output `{name}` must start with the batch axis, but is {} for a batch of {}",
                value.ty.shape, lowered.batch
            );
            return Err(Error::new(ErrorKind::Shape, message));
        }
    }
    for port in &lowered.ports {
        let [current, next] = [port.current, port.next].map(|id| lowered.values[id].samples);
        if next.is_some() && next != current {
            return Err(mixes().context(format_args!("the state `{}`", port.carried.name)));
        }
    }
    Ok(())
}

/// The place of the samples in one of a node's results.
pub(crate) fn of_result(
    lowered: &Lowered,
    node: &LoweredNode,
    result: Id,
) -> Result<Option<Samples>> {
    let place = |id: Id| lowered.values[id].samples;
    if node.operands.iter().all(|&operand| place(operand).is_none()) {
        return Ok(None);
    }
    follow(lowered, node, result, BATCH, &place).map(Some).ok_or_else(mixes)
}

/// The one axis of a value that follows a symbol. A reduction over the batch leaves none, and a
/// product of all pairs leaves two.
pub(crate) fn only_axis(lowered: &Lowered, id: Id, symbol: usize) -> Option<usize> {
    only(lowered.values[id].shape.iter().map(|&size| lowered.symbols.follows(size, symbol)))
}

/// Where a result has the things that a symbol counts, given each operand's `place` for them. `None`
/// if the op mixes them.
pub(crate) fn follow(
    lowered: &Lowered,
    node: &LoweredNode,
    result: Id,
    symbol: usize,
    place: &dyn Fn(Id) -> Option<Samples>,
) -> Option<Samples> {
    let shape = |id: Id| lowered.values[id].ty.shape;
    let operands: Vec<Operand> = node.operands.iter().map(|&id| (shape(id), place(id))).collect();
    let mut sizes = [&[lowered.batch], &lowered.sizes[..]].concat();
    let (axis, count) = (only_axis(lowered, result, symbol)?, sizes[symbol]);
    let Op::Scan(scan) = &node.op else {
        return through(&node.op, &operands, (shape(result), axis), count);
    };
    // A body's values have no expressions, so it is compared with that for twice as many.
    sizes[symbol] *= 2;
    let sizes = lowered.sizes_at(sizes[0], &sizes[1..]);
    let ty = |&id: &Id| {
        Type::new(lowered.values[id].ty.dtype, &sizes.all(&lowered.values[id].shape).ok()?).ok()
    };
    let types: Vec<Type> = node.operands.iter().map(ty).collect::<Option<_>>()?;
    let Ok(Op::Scan(doubled)) = decode(node.tag, &sizes.all(&node.attributes).ok()?, &types) else {
        return None;
    };
    let position = node.results.iter().position(|&own| own == result)?;
    let laps = through_scan([scan, &doubled], &operands, count)?[position].map_or(1, |it| it.laps);
    Some(Samples { axis, laps })
}

pub(crate) fn mixes() -> Error {
    needs_fixed_batch("it mixes the samples of a batch")
}

pub(crate) fn needs_fixed_batch(why: &str) -> Error {
    let message = format!(
        "{why}; to export it for one batch size, give `export_network` a `Network` \
         with that size in its `TensorSpec`s"
    );
    Error::new(ErrorKind::Unsupported, message)
}

/// The place of `count` samples in a result, which grows with them along `axis`.
fn through(
    op: &Op,
    operands: &[Operand],
    (result, axis): (Shape, usize),
    count: usize,
) -> Option<Samples> {
    let carriers = || operands.iter().filter_map(|&(shape, place)| Some((shape, place?)));
    let (first, Samples { axis: from, laps }) = carriers().next()?;
    let lies_along =
        |operand: usize, axis: usize| operands[operand].1.is_some_and(|it| it.axis == axis);
    let slides = |window: Window| {
        let is_unit = |own: &Axis| Axis { dilation: 1, ..*own } == Axis::UNIT;
        axis != from || (axis > 0 && !window.axes().get(axis - 1).is_some_and(is_unit))
    };
    let mixes = match *op {
        Op::Reshape(_) => {
            let before = |shape: Shape, axis: usize| shape[..axis].iter().product::<usize>();
            let (outer, ahead) = (before(first, from) * laps, before(result, axis));
            let laps = outer
                .checked_div(ahead)
                .filter(|&laps| laps * ahead == outer && result[axis].is_multiple_of(laps))
                .filter(|&laps| {
                    !result[axis].is_multiple_of(count)
                        || (result[axis] / count).is_multiple_of(laps)
                })?;
            return Some(Samples { axis, laps });
        }
        Op::Gather { axis, .. } | Op::Slice { axis, .. } | Op::Pad { axis, .. } => {
            lies_along(0, axis)
        }
        Op::ArgSort { .. } => from + 1 == result.len(),
        Op::Concat(joined) => joined == axis,
        Op::ScatterAdd { axis: scattered, .. } => scattered == axis,
        Op::Conv { conv: Conv { window, .. }, .. }
        | Op::ConvInputGrad { conv: Conv { window, .. }, .. } => {
            slides(window) || operands[1].1.is_some()
        }
        Op::Pool(_, window) | Op::PoolGrad { window, .. } => slides(window),
        // Queries that all see the same keys have nothing to do with each other.
        Op::Attention { causal: false } if carriers().count() == 1 && lies_along(0, 1) => false,
        Op::Attention { .. } | Op::AttentionGrad { .. } => axis != 0,
        Op::Matmul { transposed } => {
            let last = result.len() - 1;
            lies_along(0, last - usize::from(transposed[0]))
                || lies_along(1, last - usize::from(!transposed[1]))
        }
        Op::Map { .. } | Op::Reduce { .. } | Op::Moments | Op::Permute(_) | Op::Assert(_) => false,
        // No scan holds another.
        Op::ConvWeightGrad(_) | Op::Random { .. } | Op::AllReduce(_) | Op::Scan(_) => true,
    };
    (!mixes && carriers().all(|(_, place)| place.laps == laps)).then_some(Samples { axis, laps })
}

/// The place of the samples in each output of a scan's body. `doubled` is the scan for twice as many.
fn through_scan(
    [scan, doubled]: [&Scan; 2],
    operands: &[Operand],
    count: usize,
) -> Option<Vec<Option<Samples>>> {
    let (body, other, layout) = (scan.body(), doubled.body(), scan.layout());
    let growing = |own, twin| {
        let (own, twin) = (body.type_of(own).shape, other.type_of(twin).shape);
        only(own.iter().zip(twin.iter()).map(|(own, twin)| own != twin))
    };
    let mut places = vec![None; body.value_count()];
    for (position, (&input, &twin)) in body.inputs().iter().zip(other.inputs()).enumerate() {
        let steps = position.checked_sub(layout.carried).and_then(|it| layout.sequences.get(it));
        places[input.index()] = match (operands[position].1, steps) {
            (Some(place), Some(&steps)) if place.axis == steps => return None,
            (Some(place), _) => Some(Samples { axis: growing(input, twin)?, ..place }),
            // What starts the same for all samples need not stay so.
            (None, _) if position < layout.carried => growing(input, twin).map(Samples::along),
            (None, _) => None,
        };
    }
    for (node, twin) in body.nodes().iter().zip(other.nodes()) {
        let operand =
            |&value: &bitgrad_ir::Value| (body.type_of(value).shape, places[value.index()]);
        let operands: Vec<Operand> = node.operands.iter().map(operand).collect();
        if operands.iter().any(|(_, place)| place.is_some()) {
            for (&result, &twin) in node.results.iter().zip(&twin.results) {
                let own = (body.type_of(result).shape, growing(result, twin)?);
                places[result.index()] = Some(through(&node.op, &operands, own, count)?);
            }
        }
    }
    let outputs: Vec<_> = body.outputs().iter().map(|output| places[output.index()]).collect();
    let mut carried = outputs.iter().zip(body.inputs()).take(layout.carried);
    carried.all(|(next, now)| next.is_none() || *next == places[now.index()]).then_some(outputs)
}

/// The position of the only one that is true.
fn only(flags: impl Iterator<Item = bool>) -> Option<usize> {
    let mut positions = flags.enumerate().filter_map(|(position, flag)| flag.then_some(position));
    positions.next().filter(|_| positions.next().is_none())
}
