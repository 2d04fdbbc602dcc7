//! A graph as a list of functions, and how it runs.

use std::sync::{Arc, Mutex, PoisonError};

use bitgrad_autograd::internal::{self, Execution, Extents};
use bitgrad_autograd::{Cx, Result, Step, Tensor, Vars};

use crate::graph::Value;

pub(super) type Function = Arc<dyn Fn(&Cx, &[Tensor]) -> Tensor + Send + Sync>;

type Results = dyn Fn(&Cx, &[Tensor]) -> Vec<Tensor> + Send + Sync;

/// One node, ready to run. Only a loop has several results, which are all passed on as operands.
#[derive(Clone)]
pub(super) struct Instruction {
    pub path: String,
    pub function: Arc<Results>,
    pub operands: Vec<Value>,
    pub is_penalty: bool,
}

impl Instruction {
    pub fn new(path: String, function: Function, operands: Vec<Value>, is_penalty: bool) -> Self {
        Self {
            path,
            function: Arc::new(move |cx, all| vec![function(cx, all)]),
            operands,
            is_penalty,
        }
    }
}

/// Computes the values that are `wanted`, and all penalties. Each is dropped after its last use.
pub(super) fn run(
    cx: &Cx,
    program: &[Instruction],
    inputs: &[Tensor],
    wanted: &[Value],
) -> Vec<Tensor> {
    let mut uses = vec![0usize; inputs.len() + program.len()];
    wanted.iter().for_each(|&value| uses[value] += 1);
    for (at, instruction) in program.iter().enumerate().rev() {
        uses[inputs.len() + at] += usize::from(instruction.is_penalty);
        if uses[inputs.len() + at] > 0 {
            instruction.operands.iter().for_each(|&value| uses[value] += 1);
        }
    }
    let mut values: Vec<_> = inputs.iter().map(|input| Some(vec![input.clone()])).collect();
    let mut needed: Vec<bool> = uses.iter().map(|&count| count > 0).collect();
    let mut fetch = |values: &mut [Option<Vec<Tensor>>], which: &[Value]| -> Vec<Tensor> {
        let one = |&value: &usize| {
            uses[value] -= 1;
            let tensors =
                if uses[value] == 0 { values[value].take() } else { values[value].clone() };
            tensors.expect("its uses were counted")
        };
        which.iter().flat_map(one).collect()
    };
    for (Instruction { path, function, operands, .. }, is_needed) in
        program.iter().zip(needed.drain(inputs.len()..))
    {
        let result = is_needed.then(|| {
            let operands = fetch(&mut values, operands);
            cx.named(path, || function(cx, &operands))
        });
        values.push(result);
    }
    fetch(&mut values, wanted)
}

/// The shapes of some values, found by a trace that computes nothing.
pub(super) fn shapes(
    vars: &Vars,
    program: &[Instruction],
    inputs: &[Tensor],
    wanted: &[Value],
) -> Result<Vec<Vec<usize>>> {
    let shapes = Mutex::new(Vec::new());
    let step = Step::eval_variadic(|cx, inputs| {
        let values = run(cx, program, inputs, wanted);
        *shapes.lock().unwrap_or_else(PoisonError::into_inner) =
            values.iter().map(|value| value.dims().to_vec()).collect();
        Vec::new()
    });
    internal::pass(&step, vars, inputs, Execution::Captured)?;
    drop(step);
    Ok(shapes.into_inner().unwrap_or_else(PoisonError::into_inner))
}
