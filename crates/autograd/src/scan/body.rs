//! The graph of one step, and how it becomes an op.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bitgrad_ir::{Graph, Op, Origin, Scan, ScanLayout, Shape, Type, Value, passes};

use super::{Scanned, backward};
use crate::apply::apply_all;
use crate::quantization::Quantization;
use crate::session::{Identity, Session};
use crate::tensor::Content;
use crate::{DType, Error, ErrorKind, Result, Tensor};

/// Tells one scan's values from another's. The scans of its gradients share it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct BodyId(u64);

impl Default for BodyId {
    fn default() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self(COUNT.fetch_add(1, Relaxed))
    }
}

/// The ops that differ from step to step. A node's tag is its position in `origins`.
#[derive(Clone, Default)]
pub(crate) struct Body {
    pub id: BodyId,
    pub(super) graph: Graph,
    origins: Vec<Origin>,
    factors: Vec<(u32, [Quantization; 2])>,
    /// The inputs that are tensors from around the step.
    shared: Vec<(Value, Tensor)>,
    known: HashMap<(Type, Identity), Value>,
}

impl Body {
    pub fn push(&mut self, op: &Op, operands: &[&Tensor], origin: Origin) -> Result<Vec<Content>> {
        let values = operands.iter().map(|it| self.value(it)).collect::<Result<Vec<_>>>()?;
        let tag = self.origins.len() as u32;
        let results = self.graph.push(op.clone(), &values, tag)?;
        self.factors.extend(Quantization::of_factors(op, operands).map(|both| (tag, both)));
        self.origins.push(origin);
        Ok(results.into_iter().map(|value| Content::PerStep(self.id, value)).collect())
    }

    fn value(&mut self, tensor: &Tensor) -> Result<Value> {
        if let Content::PerStep(id, value) = tensor.content {
            return if id == self.id { Ok(value) } else { Err(escaped()) };
        }
        Ok(*self.known.entry((tensor.ty, Identity::of(tensor)?)).or_insert_with(|| {
            let value = self.graph.input(tensor.ty);
            self.shared.push((value, tensor.untaped()));
            value
        }))
    }

    /// The op, its operands, and whether each stack has an axis to be squeezed out.
    fn extract(&mut self, parts: &Loop) -> Result<(Scan, Vec<Tensor>, Vec<bool>)> {
        let outputs = parts.next.iter().chain(parts.outputs.iter().map(|(output, _)| output));
        let outputs = outputs.map(|output| self.value(output)).collect::<Result<Vec<_>>>()?;
        let mut whole = self.graph.clone();
        outputs.iter().for_each(|&output| whole.output(output));
        passes::remove_dead_code(&mut whole);
        let uses = whole.use_counts();

        let (mut body, mut renamed, mut operands) = (Graph::default(), HashMap::new(), Vec::new());
        let (carried, reverse) = (parts.carried.len(), parts.reverse);
        let mut layout =
            ScanLayout { carried, sequences: Vec::new(), stacked: Vec::new(), reverse };
        for Port { inside, outside, .. } in &parts.carried {
            renamed.insert(self.value(inside)?, body.input(inside.ty));
            operands.push(outside.untaped());
        }
        for (position, &Port { ref inside, ref outside, axis }) in parts.sliced.iter().enumerate() {
            let value = self.value(inside)?;
            let gives_length = position + 1 == parts.sliced.len() && layout.sequences.is_empty();
            if uses[value.index()] == 0 && !gives_length {
                continue;
            }
            let (input, sequence) = match in_rows(inside.ty, axis)? {
                None => (body.input(inside.ty), outside.untaped()),
                Some(shape) => {
                    let rows = body.input(Type { shape, ..inside.ty });
                    let input = body.push(Op::Reshape(inside.ty.shape), &[rows], 0)?[0];
                    (input, outside.untaped().unsqueeze(-1))
                }
            };
            renamed.insert(value, input);
            operands.push(sequence);
            layout.sequences.push(axis);
        }
        for (value, tensor) in self.shared.iter().filter(|(value, _)| uses[value.index()] > 0) {
            renamed.insert(*value, body.input(tensor.ty));
            operands.push(tensor.clone());
        }
        for node in whole.nodes() {
            let inputs: Vec<_> = node.operands.iter().map(|operand| renamed[operand]).collect();
            let results = body.push(node.op.clone(), &inputs, node.tag)?;
            renamed.extend(node.results.iter().copied().zip(results));
        }
        outputs[..carried].iter().for_each(|next| body.output(renamed[next]));
        let mut has_rows = Vec::new();
        for (value, &(ref output, axis)) in outputs[carried..].iter().zip(&parts.outputs) {
            let (shape, mut value) = (in_rows(output.ty, axis)?, renamed[value]);
            if let Some(shape) = shape {
                value = body.push(Op::Reshape(shape), &[value], 0)?[0];
            }
            body.output(value);
            layout.stacked.push(axis);
            has_rows.push(shape.is_some());
        }
        Ok((Scan::new(body, layout, self.origins.clone())?, operands, has_rows))
    }
}

/// The shape that gives each element a row of its own, if time would otherwise be a packed axis.
fn in_rows(ty: Type, axis: usize) -> Result<Option<Shape>> {
    let is_needed = ty.is_packed() && axis == ty.shape.rank();
    Ok(is_needed.then(|| Shape::join(&[&ty.shape, &[1]])).transpose()?)
}

/// A state or a sequence, and its stand-in in the step.
#[derive(Clone)]
pub(super) struct Port {
    pub inside: Tensor,
    pub outside: Tensor,
    /// A sequence's time axis.
    pub axis: usize,
}

impl Port {
    /// Whether a state will need a gradient is not known until the step has been traced.
    #[track_caller]
    pub fn carried(session: &Arc<Session>, first: &Tensor, is_taped: bool) -> Self {
        let is_taped = is_taped && first.dtype() != DType::Bool;
        Self { inside: stand_in(session, first.ty, is_taped), outside: first.clone(), axis: 0 }
    }

    #[track_caller]
    pub fn sliced(session: &Arc<Session>, whole: &Tensor, axis: usize) -> Self {
        let shape = Shape::join(&[&whole.dims()[..axis], &whole.dims()[axis + 1..]]);
        let ty = Type { shape: shape.expect("it is smaller"), ..whole.ty };
        let mut inside = stand_in(session, ty, whole.live_slot().is_some());
        (inside.bounds, inside.quantization) = (whole.bounds.clone(), whole.quantization.clone());
        Self { inside, outside: whole.clone(), axis }
    }
}

#[track_caller]
fn stand_in(session: &Arc<Session>, ty: Type, is_taped: bool) -> Tensor {
    let content = {
        let mut state = session.state();
        let body = state.body.as_mut().expect("a body is open");
        Content::PerStep(body.id, body.graph.input(ty))
    };
    let tensor = Tensor::from_parts(ty, content, session.device).in_session(Some(session.clone()));
    if is_taped { session.watch(&tensor) } else { tensor }
}

/// What goes into a body and what comes out of it.
#[derive(Clone)]
pub(super) struct Loop {
    pub carried: Vec<Port>,
    pub sliced: Vec<Port>,
    /// One for each of `carried`.
    pub next: Vec<Tensor>,
    /// Each with the axis along which it is stacked.
    pub outputs: Vec<(Tensor, usize)>,
    pub reverse: bool,
}

/// While it lives, ops on a body's values go into that body.
pub(super) struct Open<'a> {
    session: &'a Arc<Session>,
    outer: Option<Body>,
}

pub(super) fn open(session: &Arc<Session>, body: Body) -> Open<'_> {
    let outer = session.state().body.replace(body);
    Open { session, outer }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        let closed = std::mem::replace(&mut self.session.state().body, self.outer.take());
        drop(closed);
    }
}

impl Open<'_> {
    /// Applies the scan, and puts it on the tape.
    #[track_caller]
    pub fn close(self, mut parts: Loop) -> Result<Scanned> {
        let session = self.session;
        let mut body = session.state().body.take().expect("a body is open");
        drop(self);
        if let Some(error) = session.state().error.clone() {
            return Err(error);
        }
        let (carried, stacks) = (parts.carried.len(), parts.outputs.len());
        let targets = backward::targets(session, &parts);
        if !targets.is_empty() {
            // The backward scan computes each step again from the states that it began with.
            parts.outputs.extend(parts.carried.iter().map(|port| (port.inside.clone(), 0)));
        }
        let (scan, operands, has_rows) = body.extract(&parts)?;
        let lacks_history = operands.iter().any(|operand| operand.lacks_history);
        let operands: Vec<_> =
            operands.into_iter().map(|it| it.in_session(Some(session.clone()))).collect();
        let mut results = apply_all(&Op::Scan(scan.into()), &operands.iter().collect::<Vec<_>>())?;
        if let Some(trace) = &mut session.state().trace {
            let tag = trace.origins.len() - 1;
            trace.body_factors.extend(body.factors.iter().map(|&(own, both)| ((tag, own), both)));
        }
        for (stack, _) in results[carried..].iter_mut().zip(has_rows).filter(|it| it.1) {
            *stack = stack.squeeze(-1);
        }
        for (result, inside) in results.iter_mut().zip(parts.results()) {
            (result.bounds, result.quantization) =
                (inside.bounds.clone(), inside.quantization.clone());
            result.lacks_history = lacks_history && result.dtype() != DType::Bool;
        }
        if !targets.is_empty() {
            backward::record(session, body, parts, targets, &mut results);
        }
        results.truncate(carried + stacks);
        let stacks = results.split_off(carried);
        Ok((results, stacks))
    }
}

impl Loop {
    /// What the step gives for each of the op's results.
    pub fn results(&self) -> impl Iterator<Item = &Tensor> {
        self.next.iter().chain(self.outputs.iter().map(|(output, _)| output))
    }
}

pub(crate) fn escaped() -> Error {
    let message = "a tensor from inside a scan's step was used outside it, or was written to a \
                   variable, reported or made a penalty; return it as a state or an output";
    Error::new(ErrorKind::Usage, message)
}
