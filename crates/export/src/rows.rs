//! Proves that no sample's result depends on the others in its batch.

use bitgrad_autograd::{Error, ErrorKind, Result};
use bitgrad_ir::Op;
use bitgrad_runtime::internal::Size;

use crate::lowered::{Id, Lowered, LoweredNode, LoweredValue};

/// Where the samples lie in a value: along one axis, which runs through the batch `laps` times.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Samples {
    axis: usize,
    laps: usize,
}

impl Samples {
    /// As in a model's inputs and outputs.
    pub const LEADING: Self = Self { axis: 0, laps: 1 };
}

pub(crate) fn check_outputs(lowered: &Lowered, output_names: &[String]) -> Result<()> {
    let batch =
        if lowered.has_free_batch() { Size::PerSample(1) } else { Size::Fixed(lowered.batches[0]) };
    for (&output, name) in lowered.outputs.iter().zip(output_names) {
        if lowered.values[output].shape.first() != Some(&batch)
            || lowered.values[output].samples != Samples::LEADING
        {
            let shape = lowered.values[output].ty.shape;
            let message = format!(
                "the output `{name}` must start with the batch axis, but is {shape} for a batch of {}",
                lowered.batches[0]
            );
            return Err(Error::new(ErrorKind::Shape, message));
        }
    }
    Ok(())
}

/// The place of the samples in a node's results, or `None` if it mixes them.
pub(crate) fn follow(node: &LoweredNode, values: &[LoweredValue]) -> Option<Samples> {
    let result = &values[node.results[0]];
    let mut growing = result.shape.iter().enumerate().filter_map(|(axis, size)| match size {
        Size::PerSample(each) => Some((axis, *each)),
        Size::Fixed(_) => None,
    });
    // A reduction over the batch leaves no such axis, and a product of all pairs leaves two.
    let (axis, each) = growing.next().filter(|_| growing.next().is_none())?;
    let carriers = || node.operands.iter().copied().filter(|&id| values[id].depends_on_input);
    let first = carriers().next()?;
    let Samples { axis: from, laps } = values[first].samples;
    let lies_along =
        |id: Id, axis: usize| values[id].depends_on_input && values[id].samples.axis == axis;
    let mixes = match node.op {
        Op::Reshape(_) => {
            let before = |value: &LoweredValue, axis: usize| {
                value.ty.shape[..axis].iter().product::<usize>()
            };
            let (outer, ahead) = (before(&values[first], from) * laps, before(result, axis));
            let laps = outer
                .checked_div(ahead)
                .filter(|&laps| laps * ahead == outer && each.is_multiple_of(laps))?;
            return Some(Samples { axis, laps });
        }
        Op::Gather { axis, .. } | Op::Slice { axis, .. } | Op::Pad { axis, .. } => {
            lies_along(node.operands[0], axis)
        }
        Op::ArgSort { .. } => from + 1 == result.shape.len(),
        Op::Concat(joined) => joined == axis,
        Op::ScatterAdd { axis: scattered, .. } => scattered == axis,
        Op::Conv { .. } | Op::ConvInputGrad { .. } => {
            axis != 0 || from != 0 || values[node.operands[1]].depends_on_input
        }
        Op::Pool(..) | Op::PoolGrad { .. } => axis != 0,
        Op::Attention { .. } | Op::AttentionGrad { .. } => axis != 0,
        Op::Matmul { transposed } => {
            let last = result.shape.len() - 1;
            lies_along(node.operands[0], last - usize::from(transposed[0]))
                || lies_along(node.operands[1], last - usize::from(!transposed[1]))
        }
        Op::Map { .. } | Op::Reduce { .. } | Op::Moments | Op::Permute(_) | Op::Assert(_) => false,
        Op::ConvWeightGrad(_) | Op::Random { .. } | Op::AllReduce(_) | Op::Scan(_) => true,
    };
    (!mixes && carriers().all(|id| values[id].samples.laps == laps))
        .then_some(Samples { axis, laps })
}
