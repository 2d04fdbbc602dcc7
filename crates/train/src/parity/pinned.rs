//! A captured step as a smooth function, in `f64`, around the point at which it ran.
//!
//! Networks sit on kinks and ties all the time: clipped weights are exactly 1, and pooled binary
//! sums are equal integers. Finite differences across those measure nothing. So each choice stays
//! as the run made it, and only the chosen values move. No backward rule is used here.

use std::collections::HashMap;

use bitgrad_autograd::internal::{self, Mark, Trace};
use bitgrad_autograd::{DType, Device, Keep, Result, Tensor, Vars};
use bitgrad_ir::{
    Axis, Binary, Conv, Fill, Instruction, Node, Op, Pooling, Program, Reduction, Unary, Value,
    Window,
};

use super::values::{self, Values};

pub(super) struct Pinned<'a> {
    trace: &'a Trace,
    device: Device,
    /// Every value, where the step ran.
    base: Values,
    stand_ins: HashMap<Value, Option<Value>>,
}

impl<'a> Pinned<'a> {
    pub fn new(trace: &'a Trace, vars: &Vars, batch: &[Tensor]) -> Result<Self> {
        let device = vars.device();
        let inputs = values::inputs(trace, vars, batch)?;
        let inputs = inputs.into_iter().map(|(value, tensor)| (value, wide(&tensor))).collect();
        let base = values::evaluate(trace, &trace.graph, inputs, |node, operands| {
            run_wide(device, &node.op, operands)
        })?;
        let stand_in = |mark: &Mark| match mark {
            Mark::StandIn { value, surrogate } => {
                Some((internal::symbol(value)?, surrogate.as_ref().and_then(internal::symbol)))
            }
            Mark::Rule { .. } | Mark::Gradients(_) => None,
        };
        Ok(Self {
            trace,
            device,
            base,
            stand_ins: trace.marks.iter().filter_map(stand_in).collect(),
        })
    }

    /// What a tensor of the capture held, as `f64`.
    pub fn base(&self, tensor: &Tensor) -> Tensor {
        internal::symbol(tensor).map_or(tensor, |value| &self.base[&value]).cast(DType::F64)
    }

    /// `output`, when `input` moves by `shift` and the values in `held` stay.
    pub fn moved(
        &self,
        input: &Tensor,
        shift: &Tensor,
        held: &[Value],
        output: &Tensor,
    ) -> Result<Tensor> {
        let (Some(first), Some(last)) = (internal::symbol(input), internal::symbol(output)) else {
            return Ok(self.base(output));
        };
        let mut moved = Values::from([(first, self.base(input) + shift)]);
        for node in self.trace.graph.nodes() {
            let value = node.results[0];
            if value > first && value <= last && !held.contains(&value) {
                moved.extend(self.follow(node, &moved)?.map(|result| (value, result)));
            }
        }
        Ok(moved.remove(&last).unwrap_or_else(|| self.base(output)))
    }

    /// The node's first result; `None` if it has not moved.
    fn follow(&self, node: &Node, moved: &Values) -> Result<Option<Tensor>> {
        let y = &self.base[&node.results[0]];
        if let Some(surrogate) = self.stand_ins.get(&node.results[0]) {
            let change =
                |surrogate| Some(moved.get(&surrogate)? - unpacked(&self.base[&surrogate]));
            return Ok(surrogate.and_then(change).map(|change| unpacked(y) + change));
        }
        if !node.operands.iter().any(|operand| moved.contains_key(operand)) {
            return Ok(None);
        }
        let before = values::operands(node, &self.base);
        if !internal::passes_gradient(&node.op, before[0].dtype(), y.dtype()) {
            return Ok(None);
        }
        let present = |operand: &Value| unpacked(moved.get(operand).unwrap_or(&self.base[operand]));
        let mut now: Vec<Tensor> = node.operands.iter().map(present).collect();
        if matches!(node.op, Op::Gather { .. } | Op::ScatterAdd { .. } | Op::PoolGrad { .. }) {
            // Positions stay as the run chose them.
            now[1..].clone_from_slice(&before[1..]);
        }
        let op = match node.op {
            Op::Map { ref program, .. } => match program.instructions[..] {
                [Instruction::Cast(DType::I32, _)] => return Ok(now.pop()),
                [Instruction::Unary(Unary::Floor | Unary::Round, _)] => return Ok(None),
                [Instruction::Unary(Unary::Abs, _)] => {
                    let (x, zeros) = (&before[0], now[0].full_like(0.0));
                    let positive = x.greater(0.0).select(&now[0], zeros);
                    return Ok(Some(x.less(0.0).select(-&now[0], positive)));
                }
                [Instruction::Binary(Binary::Max | Binary::Min, ..)] => {
                    return Ok(Some(y.equal(&before[1]).select(&now[1], &now[0])));
                }
                [Instruction::Binary(Binary::Rem, ..)] => {
                    let quotient = ((&before[0] - y) / &before[1]).round();
                    let [a, b] = [0, 1].map(|side| &now[side] - &before[side]);
                    return Ok(Some(y + a - quotient * b));
                }
                _ => node.op.clone(),
            },
            Op::Reduce { kind: Reduction::Max, start, end } => {
                let (won, axes) = (before[0].equal(y), (start..end).collect::<Vec<_>>());
                let winners = won.cast(DType::F64).sum(Keep(&axes[..]));
                return Ok(Some(won.select(&now[0], 0.0).sum(Keep(axes)) / winners));
            }
            Op::Pool(Pooling::Max | Pooling::MaxWithTap, window) => {
                let winners = self.winners(&before[0], window)?;
                return Ok(Some(now[0].reshape([now[0].size()]).gather(0, &winners)));
            }
            Op::Conv { conv, .. } => Op::Conv { conv: unfill(conv, &mut now[0])?, epilogue: None },
            Op::ConvWeightGrad(conv) => Op::ConvWeightGrad(unfill(conv, &mut now[0])?),
            _ => node.op.clone(),
        };
        Ok(run_wide(self.device, &op, &now)?.into_iter().next())
    }

    /// The flat position of each window's first maximum, found by pooling the elements' ranks.
    fn winners(&self, x: &Tensor, window: Window) -> Result<Tensor> {
        let values = x.to_vec::<f64>();
        let mut order: Vec<i32> = (0..values.len() as i32).rev().collect();
        // Adding 0 makes the two zeros tie.
        order.sort_by(|&a, &b| (values[a as usize] + 0.0).total_cmp(&(values[b as usize] + 0.0)));
        let mut ranks = vec![0.0; order.len()];
        order.iter().enumerate().for_each(|(rank, &at)| ranks[at as usize] = rank as f64);
        let ranks = Tensor::new(&ranks, x.shape())?;
        let best = internal::run_op(self.device, &Op::Pool(Pooling::Max, window), &[ranks])?;
        Ok(Tensor::new(&order, [order.len()])?.gather(0, &best[0].cast(DType::I32)))
    }
}

/// Pads `x`, whose codes are now floats, with what the convolution would have filled in.
fn unfill(conv: Conv, x: &mut Tensor) -> Result<Conv> {
    let mut axes = Vec::new();
    for (position, axis) in conv.window.axes().iter().enumerate() {
        *x = x.pad(position + 1, axis.before, axis.after, i32::from(conv.fill.value()));
        axes.push(Axis { before: 0, after: 0, ..*axis });
    }
    Ok(Conv { window: Window::new(&axes)?, fill: Fill::Zero, ..conv })
}

/// Runs an op with `f64` for every float type that it names or gives.
fn run_wide(device: Device, op: &Op, operands: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut op = op.clone();
    if let Op::Map { program: Program { instructions, .. }, .. } = &mut op
        && let [Instruction::Cast(dtype, _)] = &mut instructions[..]
        && dtype.is_float()
    {
        *dtype = DType::F64;
    }
    Ok(internal::run_op(device, &op, operands)?.iter().map(wide).collect())
}

fn wide(tensor: &Tensor) -> Tensor {
    if tensor.dtype().is_float() { tensor.cast(DType::F64) } else { tensor.clone() }
}

fn unpacked(tensor: &Tensor) -> Tensor {
    if tensor.dtype() == DType::Bool { tensor.clone() } else { tensor.cast(DType::F64) }
}
