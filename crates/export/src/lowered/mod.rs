//! One program for all sizes, read off the traces at several.
//!
//! Equal constants, and equal ops on them, become one value. So the weights of a layer that is called
//! many times are quantized once, and stored once.

mod builder;
mod instance;
mod literals;
mod shapes;
mod symbols;
mod twins;

use bitgrad_autograd::internal::{self, Origin, Trace};
use bitgrad_autograd::{Error, ErrorKind, Result, Tensor, Var, Vars};
use bitgrad_cpu::nan::has_nan;
use bitgrad_ir::{Graph, Op, Program, Type, passes};
use bitgrad_runtime::internal::{Size, SizeValue, Sizes, decode};

pub(crate) use self::symbols::{Symbols, gcd};
use crate::capture::Carried;
use crate::frames::Frames;
use crate::rows::Samples;

/// A position in [`Lowered::values`]. The model's inputs come first.
pub(crate) type Id = usize;

pub(crate) struct Lowered {
    pub values: Vec<LoweredValue>,
    pub nodes: Vec<LoweredNode>,
    pub outputs: Vec<Id>,
    pub ports: Vec<LoweredPort>,
    pub symbols: Symbols,
    /// The first trace, and its batch size and the sizes of its open axes.
    pub trace: Trace,
    pub batch: usize,
    pub sizes: Vec<usize>,
    /// The number of the model's inputs.
    inputs: usize,
    /// For each node of the first trace, what its first result has become.
    first_results: Vec<Id>,
    /// The nodes in the first trace, each tagged with its position. An [`Id`] is a value's index.
    graph: Graph,
}

/// What is known of one value.
pub(crate) struct LoweredValue {
    /// In the first trace.
    pub ty: Type,
    pub shape: Vec<Size>,
    /// Its elements, if they depend on neither the inputs nor any size.
    pub data: Option<Tensor>,
    /// Whether it changes from run to run.
    pub depends_on_input: bool,
    /// `None` if it is the same for all samples, or the batch size is fixed.
    pub samples: Option<Samples>,
    pub frames: Frames,
    pub var: Option<Var>,
    /// What a runner makes it from, if it is a size.
    pub of_size: Option<SizeValue>,
}

/// One op.
pub(crate) struct LoweredNode {
    /// In the first trace.
    pub op: Op,
    pub tag: usize,
    pub attributes: Vec<Size>,
    pub operands: Vec<Id>,
    pub results: Vec<Id>,
    /// The factor of a product's work that follows the open axes.
    pub repeats: Size,
    /// A position in the first trace's origins.
    pub origin: usize,
}

/// One piece of state.
pub(crate) struct LoweredPort {
    pub carried: Carried,
    pub current: Id,
    /// The initial value, or a cache's length.
    pub companion: Id,
    pub next: Id,
}

impl Lowered {
    /// All that a runner needs from the ops.
    pub fn results(&self) -> impl Iterator<Item = Id> {
        let of_ports = self.ports.iter().flat_map(|port| [port.companion, port.next]);
        self.outputs.iter().copied().chain(of_ports)
    }

    /// The value of each symbol, for one batch and these sizes of the open axes.
    pub fn sizes_at(&self, batch: usize, axes: &[usize]) -> Sizes {
        Sizes::new(batch, axes, &self.symbols.terms)
    }

    /// Whether every op passes its shape rule at these sizes of the open axes.
    pub fn fits(&self, axes: &[usize]) -> bool {
        let sizes = self.sizes_at(self.batch, axes);
        let stated = |it: &LoweredValue| Type::new(it.ty.dtype, &sizes.all(&it.shape).ok()?).ok();
        let Some(mut types) = self.values.iter().map(stated).collect::<Option<Vec<_>>>() else {
            return false;
        };
        let mut numbers = self.values.iter().filter_map(|value| value.of_size);
        if !numbers.all(|it| sizes.value(it.size).is_some_and(|it| i32::try_from(it).is_ok())) {
            return false;
        }
        let infer = |node: &LoweredNode| {
            let operands: Vec<Type> = node.operands.iter().map(|&operand| types[operand]).collect();
            let op = decode(node.tag, &sizes.all(&node.attributes).ok()?, &operands).ok()?;
            let results = node.results.iter().zip(op.infer(&operands).ok()?);
            results.for_each(|(&result, ty)| types[result] = ty);
            Some(())
        };
        self.nodes.iter().try_for_each(infer).is_some()
    }

    /// Gives each value its elements, if they follow neither the inputs nor any size.
    pub fn fold_constants(&mut self, vars: &Vars) -> Result<()> {
        let mut graph = std::mem::take(&mut self.graph);
        let mut constants = Vec::new();
        for input in graph.inputs() {
            let LoweredValue { data, var, .. } = &mut self.values[input.index()];
            if let (Some(data), Some(var)) = (&data, var) {
                check_finite(var, data)?;
            }
            constants.push(data.take());
        }
        passes::fold_constants(&mut graph, &mut constants, |_, node, operands| {
            let node = &self.nodes[node.tag as usize];
            let is_fixed = node.attributes.iter().all(|size| matches!(size, Size::Fixed(_)));
            let operands: Vec<Tensor> = operands.iter().copied().cloned().collect();
            let results = is_fixed.then(|| {
                refuse_hidden_nan(&node.op, &operands[0])?;
                internal::run_op(vars.device(), &node.op, &operands)
            });
            let origin = &self.trace.origins[node.origin];
            results.transpose().map_err(|error| refusal(error, &node.op, origin))
        })?;
        for (value, data) in graph.inputs().iter().zip(constants) {
            self.values[value.index()].data = data;
        }
        Ok(())
    }

    /// For each value, whether it is one scalar, broadcast and perhaps moved about.
    pub fn uniform_values(&self) -> Vec<bool> {
        let mut is_uniform = vec![false; self.values.len()];
        for LoweredNode { op, operands, results, .. } in &self.nodes {
            is_uniform[results[0]] = match op {
                Op::Map { program, .. } if *program == Program::copy() => {
                    self.values[operands[0]].ty.shape.rank() == 0
                }
                Op::Reshape(_) | Op::Slice { .. } => is_uniform[operands[0]],
                _ => false,
            };
        }
        is_uniform
    }
}

/// Packing would turn a NaN into +1 without a word.
fn check_finite(var: &Var, value: &Tensor) -> Result<()> {
    if value.dtype().is_float() && (value * 0.0).sum(..).item::<f32>() != 0.0 {
        let message = format!("`{}` holds an infinity or NaN", var.path());
        return Err(Error::new(ErrorKind::NonFinite, message));
    }
    Ok(())
}

fn refuse_hidden_nan(op: &Op, operand: &Tensor) -> Result<()> {
    let has_nan = || internal::bytes(operand).is_some_and(|bytes| has_nan(operand.dtype(), bytes));
    if passes::cast_without_nan(op, operand.dtype()).is_some() && has_nan() {
        let message = "a weight holds NaN, which its quantizer would hide";
        return Err(Error::new(ErrorKind::NonFinite, message));
    }
    Ok(())
}

fn refusal(error: Error, op: &Op, origin: &Origin) -> Error {
    origin.blame(error.context(format_args!("cannot export `{}`", op.name())))
}
