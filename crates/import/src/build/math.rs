//! Runs arithmetic without weights.

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, DType, Error, ErrorKind, Keep, Tensor, custom_vjp, internal};
use bitgrad_ir::MAX_RANK;
use bitgrad_layers::Layer;
use bitgrad_layers::internal::{check_spatial_rank, floats};
use bitgrad_layers::layers::{Activation, Merge, UpSampling};

use super::movement::without_axes;
use super::{lengths, resize};
use crate::graph::{Binary, Math, Pooling, Reduction, Unary};
use crate::limits::damaged;

/// A range is made whenever the network is traced, whatever the limits on running it are.
const MAX_IOTA: i32 = 1 << 24;

pub(super) fn apply(cx: &Cx, op: &Math, operands: &[Tensor]) -> Tensor {
    let x = &operands[0];
    let or_all =
        |axes: &Option<Vec<i32>>| axes.clone().unwrap_or_else(|| (0..x.rank() as i32).collect());
    match *op {
        Math::Activation(activation) => activation.forward(cx, x),
        Math::Relu { limit, slope, threshold } => relu(cx, x, limit, slope, threshold),
        Math::Threshold(threshold) => x.less_equal(threshold).select(0.0, x),
        Math::Softmax(axis) => x.softmax(axis),
        Math::LogSoftmax(axis) => log_softmax(x, axis),
        Math::Unary(function) => unary(function, x),
        Math::Pow(exponent) => x.pow(exponent),
        Math::Binary(function) => binary(function, &broadcast(cx, x, &operands[1]), &operands[1]),
        Math::Merge(merge) => merged(cx, merge, operands),
        Math::Clamp => x.clamp(&operands[1], &operands[2]),
        Math::Rescale(ref terms) => (x * &terms[0] + &terms[1]).cast(cx.dtype()),
        Math::Reduce { reduction, ref axes, keepdims } => {
            let axes = or_all(axes);
            let kept = match reduction {
                Reduction::Mean => x.mean(Keep(&axes[..])),
                Reduction::Sum => x.sum(Keep(&axes[..])),
                Reduction::Max => x.max(Keep(&axes[..])),
                Reduction::Min => x.min(Keep(&axes[..])),
                Reduction::Product => x.prod(Keep(&axes[..])),
            };
            if keepdims { kept } else { without_axes(&kept, &axes) }
        }
        Math::L2Normalize { ref axes, epsilon } => {
            x / x.square().sum(Keep(or_all(axes))).maximum(epsilon).sqrt()
        }
        Math::Matmul { transposed } => {
            let operand = |at: usize| {
                let operand = internal::constant(cx, &operands[at]);
                if transposed[at] { operand.transpose(-1, -2) } else { operand }
            };
            operand(0).matmul(&operand(1))
        }
        Math::Pool { pooling, rank, ref size, ref stride, padding } => {
            match (check_spatial_rank(&format!("{pooling:?}Pool{rank}d"), x.dims(), rank), pooling)
            {
                (Err(error), _) => cx.fail(error),
                (_, Pooling::Max) => floats(cx, x).max_pool(&size[..], &stride[..], padding),
                (_, Pooling::Average) => {
                    floats(cx, x).average_pool(&size[..], &stride[..], padding)
                }
            }
        }
        Math::PaddedPool { pooling: Pooling::Max, window } => {
            internal::max_pool_over(&floats(cx, x), window)
        }
        Math::PaddedPool { pooling: Pooling::Average, window } => internal::apply(
            bitgrad_ir::Op::Pool(bitgrad_ir::Pooling::Average, window),
            &[&floats(cx, x)],
        ),
        Math::GlobalPool { pooling, rank, keepdims } => global_pool(cx, x, pooling, rank, keepdims),
        Math::UpsampleBilinear(ref size) => UpSampling::bilinear(size.clone()).forward(cx, x),
        Math::Resize(ref settings) => resize::apply(cx, settings, operands),
        Math::Cast(DType::Bool) if x.dtype() != DType::Bool => x.not_equal(0),
        Math::Cast(dtype) => x.cast(dtype),
        Math::Select => {
            let (yes, no) = (&operands[1], &operands[2]);
            broadcast(cx, &broadcast(cx, x, yes), no).select(yes, no)
        }
        Math::ArgMax { axis, smallest: false } => x.argmax(axis),
        Math::ArgMax { axis, smallest: true } => x.argmin(axis),
        Math::ArgSort { axis, descending: false } => x.argsort(axis),
        Math::ArgSort { axis, descending: true } => x.argsort_descending(axis),
        Math::CumSum(axis) => x.cumsum(axis),
        Math::Size(axis) => Tensor::from(i32::try_from(x.extent(axis)).unwrap_or(i32::MAX)),
        Math::Shape => lengths::vector(
            x.dims().iter().map(|&size| size.try_into().unwrap_or(i32::MAX)).collect(),
        ),
        Math::JoinSizes if operands.iter().map(Tensor::elements).sum::<usize>() > MAX_RANK => {
            cx.fail(Error::new(ErrorKind::Shape, format!("a shape has at most {MAX_RANK} sizes")))
        }
        Math::JoinSizes => lengths::vector(lengths::joined(operands)),
        Math::Iota => match x.item::<i32>() {
            len @ ..=MAX_IOTA => internal::constant(cx, &Tensor::arange(len.max(0) as usize)),
            len => cx.fail(damaged(format!("a range of {len} is longer than {MAX_IOTA}"))),
        },
    }
}

fn unary(function: Unary, x: &Tensor) -> Tensor {
    match function {
        Unary::Negate => -x,
        Unary::Abs => x.abs(),
        Unary::Square => x.square(),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => 1.0 / x.sqrt(),
        Unary::Reciprocal => 1.0 / x,
        Unary::Log => x.log(),
        Unary::Round => x.round(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Sign => x.greater(0.0).cast(x.dtype()) - x.less(0.0).cast(x.dtype()),
        Unary::Erf => x.erf(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Not => !x,
    }
}

fn binary(function: Binary, x: &Tensor, y: &Tensor) -> Tensor {
    match function {
        Binary::Add => x + y,
        Binary::Subtract => x - y,
        Binary::Multiply => x * y,
        Binary::Divide => x / y,
        Binary::Maximum => x.maximum(y),
        Binary::Minimum => x.minimum(y),
        Binary::SquaredDifference => (x - y).square(),
        Binary::StraightThrough => {
            let through = y.cast(x.dtype());
            custom_vjp([&through], |_| (x.detach(), []), |dy, []| [dy.clone()])
                .with_surrogate(|| through.clone())
        }
        Binary::Pow => x.pow(y),
        Binary::FloorDivide => x.floor_divide(y),
        Binary::Remainder => x.remainder(y),
        Binary::Fmod => x.fmod(y),
        Binary::Equal => x.equal(y),
        Binary::NotEqual => x.not_equal(y),
        Binary::Less => x.less(y),
        Binary::LessEqual => x.less_equal(y),
        Binary::Greater => x.greater(y),
        Binary::GreaterEqual => x.greater_equal(y),
        Binary::And => x & y,
        Binary::Or => x | y,
    }
}

/// Unlike with `Tensor::log_softmax`, which is cheaper and suits a loss, a probability that rounds to 1
/// still has its own logarithm, as ONNX asks: 1 stays out of the sum.
fn log_softmax(x: &Tensor, axis: i32) -> Tensor {
    let shifted = x - x.detach().max(Keep([axis]));
    let peaks = shifted.equal(0.0).cast(x.dtype());
    let rest = (shifted.exp() - &peaks).sum(Keep([axis])) + (peaks.sum(Keep([axis])) - 1.0);
    shifted - rest.log1p()
}

/// The special cases have other slopes at their corners than the general formula, as in Keras.
fn relu(cx: &Cx, x: &Tensor, limit: Option<f32>, slope: f32, threshold: f32) -> Tensor {
    let clamped = |y: Tensor| limit.map_or(y.clone(), |limit| y.clamp(0.0, limit));
    let above = match (threshold, limit) {
        (0.0, None) if slope != 0.0 => return Activation::LeakyRelu(slope).forward(cx, x),
        (0.0, Some(6.0)) => Activation::Relu6.forward(cx, x),
        (0.0, _) => clamped(x.relu()),
        _ => clamped(x.less_equal(threshold).select(0.0, x)),
    };
    if slope == 0.0 { above } else { above - (threshold - x).relu() * slope }
}

fn merged(cx: &Cx, merge: Merge, operands: &[Tensor]) -> Tensor {
    let mut operands = operands.to_vec();
    if !matches!(merge, Merge::Concatenate(_)) {
        let others = operands[1..].iter().filter(|other| other.rank() == operands[0].rank());
        operands[0] = others.fold(operands[0].clone(), |first, other| broadcast(cx, &first, other));
    }
    merge.apply(cx, &operands)
}

/// `x`, repeated where neither it nor `other` has the shape of their result, which tensors do not
/// do by themselves.
fn broadcast(cx: &Cx, x: &Tensor, other: &Tensor) -> Tensor {
    let size = |tensor: &Tensor, from_end: usize| {
        tensor.dims().iter().rev().nth(from_end).copied().unwrap_or(1)
    };
    let sizes = (0..x.rank().max(other.rank())).rev();
    let shape: Vec<_> =
        sizes.map(|at| if size(x, at) == 1 { size(other, at) } else { size(x, at) }).collect();
    if shape == x.dims() || shape == other.dims() {
        return x.clone();
    }
    // A constant that is repeated for each sample must not be stored so.
    if internal::symbol(other).is_some() { internal::constant(cx, x) } else { x.clone() }
        .broadcast_to(shape)
}

fn global_pool(cx: &Cx, x: &Tensor, pooling: Pooling, rank: usize, keepdims: bool) -> Tensor {
    if let Err(error) = check_spatial_rank(&format!("Global{pooling:?}Pool{rank}d"), x.dims(), rank)
    {
        return cx.fail(error);
    }
    let (x, spatial) = (floats(cx, x), (1..=rank).collect::<Vec<_>>());
    match (pooling, keepdims) {
        (Pooling::Max, true) => x.max(Keep(spatial)),
        (Pooling::Max, false) => x.max(spatial),
        (Pooling::Average, true) => x.mean(Keep(spatial)),
        (Pooling::Average, false) => x.mean(spatial),
    }
}
