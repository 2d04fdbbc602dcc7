//! The backward rule of each op, written in ops. A rule saves only what it names.

use std::sync::Arc;

use bitgrad_ir::{
    Binary, Conv, Fill, Instruction, Op, Output, Pooling, Program, Reduction, Shape, Unary, Window,
};

use crate::accumulate::{Positions, Share, Sparse};
use crate::apply::{apply, fail};
use crate::layer_norm::halves;
use crate::session::Session;
use crate::tape::Pullback;
use crate::tensor::attention;
use crate::{DType, Error, ErrorKind, Keep, Tensor};

/// Puts an op's first result on the tape, if a gradient can flow through it.
#[track_caller]
pub(crate) fn record(
    session: &Arc<Session>,
    op: &Op,
    operands: &[&Tensor],
    results: &mut [Tensor],
) {
    if !passes_gradient(op, operands[0].dtype(), results[0].dtype())
        || operands.iter().all(|operand| operand.live_slot().is_none())
    {
        return;
    }
    let unwatched = results[0].clone();
    results[0] = session.watch(&unwatched);
    let slot = results[0].slot.expect("it was just watched");
    if op.is_product() {
        let tape = &mut session.state().tape;
        if let Some(half) = half_precision(operands, tape.step_dtype) {
            tape.set_gradient_dtype(slot, half);
        } else if results[0].dtype() == DType::I32 && tape.step_dtype != Some(DType::F64) {
            tape.set_gradient_dtype(slot, DType::F32);
        }
    }
    if let Op::Attention { causal } = *op {
        return session.add_pullback(slot, attention::pullback(causal, operands, results));
    }
    let mut reached = false;
    for (position, operand) in operands.iter().enumerate() {
        let Some(target) = operand.live_slot() else { continue };
        if let Some(rule) = rule(op, position, operands, results) {
            session.add_pullback(slot, Pullback { targets: vec![Some(target)], ..rule });
            reached = true;
        }
    }
    if !reached {
        results[0] = unwatched;
    }
}

/// Whether a gradient can pass an op, given the types of its first operand and result.
///
/// Codes get one from a `custom_vjp`. They pass it on as floats would, and so do the integers that
/// follow from them, until something rounds.
pub fn passes_gradient(op: &Op, operand: DType, result: DType) -> bool {
    let rounds = |instruction: &Instruction| match *instruction {
        Instruction::Cast(to, _) => operand.is_float() || to.is_code(),
        Instruction::Binary(function, ..) => function == Binary::Div,
        Instruction::Unary(..) | Instruction::Select(..) => false,
    };
    match op {
        _ if result.is_float() => true,
        _ if result == DType::Bool => false,
        Op::Map { program, .. } => !program.instructions.iter().any(rounds),
        _ => !matches!(op, Op::Reduce { kind: Reduction::ArgMax, .. } | Op::ArgSort { .. }),
    }
}

/// The half type of a product's float factors, or of the step if both are bits. Its sums are `f32`,
/// but its gradient is a factor of two more products, which take it in this type. That of a sum of
/// wider codes is smaller by their scale, and could underflow there.
fn half_precision(factors: &[&Tensor], step_dtype: Option<DType>) -> Option<DType> {
    if factors.iter().any(|factor| factor.dtype().is_narrow_integer()) {
        return None;
    }
    let mut floats = factors.iter().map(|factor| factor.dtype()).filter(|dtype| dtype.is_float());
    let dtype = floats.next().or(step_dtype)?;
    (matches!(dtype, DType::F16 | DType::BF16) && floats.all(|other| other == dtype))
        .then_some(dtype)
}

pub(crate) fn saving<const N: usize, S: Into<Share>>(
    saved: [&Tensor; N],
    backward: impl Fn(&Tensor, &[Tensor; N]) -> S + Send + Sync + 'static,
) -> Option<Pullback> {
    let backward = move |dy: &Tensor, saved: &[Tensor]| {
        vec![backward(dy, saved.try_into().expect("the tape returns what was saved")).into()]
    };
    let saved = saved.into_iter().cloned().collect();
    Some(Pullback { targets: Vec::new(), saved, backward: Box::new(backward), is_custom: false })
}

/// The rule of an op that is linear in one operand, and whose adjoint is another op.
fn adjoint<const N: usize>(op: Op, others: [&Tensor; N]) -> Option<Pullback> {
    saving(others, move |dy, others| {
        apply(op.clone(), &[dy].into_iter().chain(others).collect::<Vec<_>>())
    })
}

/// How the gradient of `results[0]` reaches `operands[position]`; `None` where it is zero.
#[track_caller]
fn rule(op: &Op, position: usize, operands: &[&Tensor], results: &[Tensor]) -> Option<Pullback> {
    let (x, y) = (operands[position], &results[0]);
    let shape = x.ty.shape;
    match *op {
        Op::Map { shape: full, ref program } => {
            let mut pullback = map_rule(program, full, position, operands, y)?;
            let at_full_shape = pullback.backward;
            pullback.backward = Box::new(move |dy, saved| {
                vec![at_full_shape(dy, saved)[0].to_dense().sum_to(shape).into()]
            });
            Some(pullback)
        }
        Op::Reduce { kind: Reduction::Sum, .. } => {
            saving([], move |dy, []| dy.broadcast_to(&*shape))
        }
        Op::Reduce { kind: Reduction::Max, start, end } => {
            saving([&x.equal(y)], move |dy, [is_max]| {
                let is_max = is_max.cast(dy.dtype());
                let ties = is_max.sum(Keep(&(start..end).collect::<Vec<_>>()[..]));
                is_max * (dy / ties)
            })
        }
        Op::Reduce { kind: Reduction::ArgMax, .. } | Op::Random { .. } | Op::Assert(_) => None,
        Op::Gather { .. } | Op::ScatterAdd { .. } if position == 1 => None,
        Op::ArgSort { .. } => None,
        Op::Moments => saving([operands[0], y], move |dy, [x, y]| {
            let ([d_mean, d_deviation], [mean, deviation]) = (halves(dy), halves(y));
            if position == 1 {
                return (d_deviation / deviation).sum(..) * 0.5;
            }
            let count = x.extent(-1) as f64;
            let (offset, slope) = (d_mean / count, d_deviation / count);
            (x - mean) / deviation * slope + offset
        }),
        Op::Gather { axis, batch } => saving([operands[1]], move |dy, [indices]| {
            let positions = Positions::Listed { indices: indices.clone(), batch };
            Sparse { values: dy.clone(), axis, size: shape[axis], positions }
        }),
        Op::ScatterAdd { axis, batch, .. } => adjoint(Op::Gather { axis, batch }, [operands[1]]),
        Op::AllReduce(_) => adjoint(op.clone(), []),
        Op::Reshape(_) => adjoint(Op::Reshape(shape), []),
        Op::Permute(ref order) => {
            let mut inverse = vec![0; order.len()];
            order.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
            adjoint(Op::Permute(inverse), [])
        }
        Op::Slice { axis, start, step, .. } => saving([], move |dy, []| {
            let positions = Positions::Strided { start, step };
            Sparse { values: dy.clone(), axis, size: shape[axis], positions }
        }),
        Op::Pad { axis, start, step, .. } if position == 0 => {
            adjoint(Op::Slice { axis, start, step, len: shape[axis] }, [])
        }
        Op::Pad { .. } => {
            let (op, inside) = (op.clone(), operands[0].ty.shape);
            saving([], move |dy, []| {
                let [zero, one] = [0.0, 1.0].map(|value| Tensor::scalar(value, DType::Bool));
                let is_padding = apply(op.clone(), &[&zero.broadcast_to(&*inside), &one]);
                is_padding.select(dy, 0.0).sum(..)
            })
        }
        Op::Concat(axis) => {
            let start = operands[..position].iter().map(|part| part.ty.shape[axis]).sum();
            adjoint(Op::Slice { axis, start, step: 1, len: shape[axis] }, [])
        }
        Op::Matmul { transposed } => saving([operands[1 - position]], move |dy, [other]| {
            let (own, others) = (transposed[position], transposed[1 - position]);
            let other = &other.unless_codes(dy.dtype());
            // Transposing a product swaps its factors.
            if (position == 0) != own {
                apply(Op::Matmul { transposed: [own, others == own] }, &[dy, other])
            } else {
                apply(Op::Matmul { transposed: [others == own, own] }, &[other, dy])
            }
        }),
        Op::Conv { conv, epilogue: None } if position == 0 => {
            adjoint(Op::ConvInputGrad { conv, input: shape }, [operands[1]])
        }
        Op::Conv { conv, epilogue: None } => {
            saving([operands[0]], move |dy, [x]| apply(Op::ConvWeightGrad(conv), &[x, dy]))
        }
        Op::ConvInputGrad { conv, .. } => saving([operands[1 - position]], move |dx, [other]| {
            let conv = Conv { fill: Fill::Zero, ..conv };
            let op = if position == 0 {
                Op::Conv { conv, epilogue: None }
            } else {
                Op::ConvWeightGrad(conv)
            };
            apply(op, &[dx, &other.unless_codes(dx.dtype())])
        }),
        Op::ConvWeightGrad(conv) => saving([operands[1 - position]], move |dw, [other]| {
            let op = if position == 0 {
                Op::ConvInputGrad { conv, input: shape }
            } else {
                Op::Conv { conv, epilogue: None }
            };
            apply(op, &[&other.unless_codes(dw.dtype()), dw])
        }),
        Op::Attention { .. } => unreachable!("one pullback serves all its operands"),
        // Where a gradient is differentiated, its composed twin stands in.
        Op::AttentionGrad { .. } => missing(op.name()),
        Op::Pool(Pooling::MaxWithTap, window) => {
            adjoint(Op::PoolGrad { window, input: shape }, [&results[1]])
        }
        Op::Pool(Pooling::Average, window) => adjoint(Op::PoolGrad { window, input: shape }, []),
        Op::PoolGrad { window, .. } if operands.len() == 1 => {
            adjoint(Op::Pool(Pooling::Average, window), [])
        }
        Op::PoolGrad { window, .. } => saving([operands[1]], move |dx, [taps]| {
            dx.reshape([dx.elements()]).gather(0, &flat_positions(taps, window, dx.ty.shape))
        }),
        Op::Conv { epilogue: Some(_), .. } | Op::Pool(Pooling::Max, _) => missing(op.name()),
        // Its rule needs the tape of its body, so whoever traced that records it.
        Op::Scan(_) => missing(op.name()),
    }
}

/// Where the taps that won a max-pool lie in its flattened input.
fn flat_positions(taps: &Tensor, window: Window, input: Shape) -> Tensor {
    let last = input.rank() - 1;
    let along = |axis: usize| {
        let shape = [&[taps.dims()[axis]], &vec![1; last - axis][..]].concat();
        Tensor::arange(shape[0]).reshape(shape)
    };
    let number = |size: usize| i32::try_from(size).unwrap_or(i32::MAX);
    let stride = |axis: usize| number(input[axis + 1..].iter().product());
    let mut taps = taps.cast(DType::I32);
    let mut positions = taps.full_like(0) + along(0) * stride(0) + along(last);
    for (spatial, axis) in window.axes().iter().enumerate().rev() {
        let earlier = taps.floor_divide(number(axis.size));
        let start = along(spatial + 1) * number(axis.stride) - number(axis.before);
        positions = positions + (taps - &earlier * number(axis.size) + start) * stride(spatial + 1);
        taps = earlier;
    }
    positions
}

/// An op without a rule is an error if a gradient reaches it, never a silent zero.
fn missing(name: &'static str) -> Option<Pullback> {
    saving([], move |dy, []| {
        fail(&[dy], Error::new(ErrorKind::NoGradient, format!("`{name}` has no gradient")))
    })
}

/// The gradient at the map's own shape, before any broadcast is summed away.
#[track_caller]
fn map_rule(
    program: &Program,
    shape: Shape,
    position: usize,
    operands: &[&Tensor],
    y: &Tensor,
) -> Option<Pullback> {
    let x = operands[position];
    let instruction = match (&program.instructions[..], &program.outputs[..]) {
        ([], [Output::Store(0)]) => return saving([], |dy, []| dy.clone()),
        ([], [Output::ColumnSum(0)]) => return saving([], move |dy, []| dy.broadcast_to(&*shape)),
        (&[instruction], _) if *program == Program::single(instruction) => instruction,
        _ => return missing("a fused map"),
    };
    let passes_where = |passes: Tensor| saving([&passes], |dy, [passes]| passes.select(dy, 0.0));
    match instruction {
        Instruction::Unary(Unary::Neg, _) => saving([], |dy, []| -dy),
        Instruction::Unary(Unary::Abs, _) => {
            saving([x], |dy, [x]| x.less(0.0).select(-dy, x.greater(0.0).select(dy, 0.0)))
        }
        Instruction::Unary(Unary::Sqrt, _) => saving([y], |dy, [y]| dy / (y + y)),
        Instruction::Unary(Unary::Exp, _) => saving([y], |dy, [y]| dy * y),
        Instruction::Unary(Unary::Log, _) => saving([x], |dy, [x]| dy / x),
        Instruction::Unary(Unary::Tanh, _) => saving([y], |dy, [y]| dy * (1.0 - y * y)),
        // `1 - y` would cancel where `y` is near 1.
        Instruction::Unary(Unary::Sigmoid, _) => {
            saving([x, y], |dy, [x, y]| (-x).sigmoid() * y * dy)
        }
        Instruction::Unary(Unary::Sin, _) => saving([x], |dy, [x]| dy * x.cos()),
        Instruction::Unary(Unary::Cos, _) => saving([x], |dy, [x]| -(dy * x.sin())),
        Instruction::Unary(Unary::Floor | Unary::Round, _) => None,
        Instruction::Binary(Binary::Sub, ..) if position == 1 => saving([], |dy, []| -dy),
        Instruction::Binary(Binary::Add | Binary::Sub, ..) | Instruction::Cast(..) => {
            saving([], |dy, []| dy.clone())
        }
        Instruction::Binary(Binary::Mul, ..) => {
            saving([operands[1 - position]], |dy, [other]| dy * other)
        }
        Instruction::Binary(Binary::Div, ..) if position == 0 => {
            saving([operands[1]], |dy, [divisor]| dy / divisor)
        }
        Instruction::Binary(Binary::Div, ..) => {
            saving([x, y], |dy, [divisor, y]| -(dy * y / divisor))
        }
        Instruction::Binary(Binary::Rem, ..) if position == 0 => saving([], |dy, []| dy.clone()),
        // Rounded `a / b` may reach the next whole number, which the remainder did not take away.
        Instruction::Binary(Binary::Rem, ..) => {
            saving([operands[0], x, y], |dy, [a, b, rest]| dy * ((rest - a) / b).round())
        }
        // A tie goes to the second operand, as the value does. The choice is saved as one bit.
        Instruction::Binary(extreme @ (Binary::Max | Binary::Min), ..) => {
            let (a, b) = (operands[0], operands[1]);
            let (low, high) = if extreme == Binary::Max { (b, a) } else { (a, b) };
            passes_where(if position == 0 { low.less(high) } else { high.less_equal(low) })
        }
        Instruction::Binary(Binary::Eq | Binary::Ne | Binary::Lt | Binary::Le, ..) => None,
        Instruction::Select(..) if position == 1 => passes_where(operands[0].clone()),
        Instruction::Select(..) => {
            saving([operands[0]], |dy, [other_won]| other_won.select(0.0, dy))
        }
    }
}
