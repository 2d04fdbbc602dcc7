//! The model as one list of calls, with nested models written out.

use std::rc::Rc;
use std::sync::{Mutex, PoisonError};

use bitgrad_autograd::internal::{self, Execution};
use bitgrad_autograd::{Cx, DType, Result, Step, Tensor, Vars};

use crate::config::{Model, Part, Source, Wiring};
use crate::damaged;
use crate::leaf::{Function, Kind, Leaf};
use crate::levels::Levels;

/// Values are numbered: first the inputs, then one for each node.
pub(crate) struct Flat {
    pub inputs: usize,
    pub nodes: Vec<Node>,
    pub outputs: Vec<usize>,
    /// Each call of a layer or a nested model, and the values that it gave.
    pub layers: Vec<(Rc<Part>, Vec<usize>)>,
    calls_left: usize,
}

pub(crate) enum Node {
    Constant(Tensor),
    Call { leaf: usize, arguments: Vec<usize>, training: Option<bool> },
}

impl Flat {
    pub fn new(model: &Model, max_layers: usize) -> Result<Self> {
        let inputs = model.interface.inputs.len();
        let mut flat = Self {
            inputs,
            nodes: Vec::new(),
            outputs: Vec::new(),
            layers: Vec::new(),
            calls_left: max_layers,
        };
        flat.outputs = flat.call(model, &model.root, (0..inputs).collect(), None, 0)?;
        Ok(flat)
    }

    fn push(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.inputs + self.nodes.len() - 1
    }

    fn call(
        &mut self,
        model: &Model,
        part: &Part,
        inputs: Vec<usize>,
        training: Option<bool>,
        depth: usize,
    ) -> Result<Vec<usize>> {
        // Shared models can nest deeper than the JSON does.
        const MAX_DEPTH: usize = 128;
        let cost = inputs.len().max(1);
        self.calls_left = self.calls_left.checked_sub(cost).filter(|_| depth < MAX_DEPTH).ok_or_else(|| {
            damaged(format!("the model is past the limit on layers (`max_layers`), or nests over {MAX_DEPTH} deep"))
        })?;
        let miscounted = || damaged(format!("{:?} cannot take {} inputs", part.name, inputs.len()));
        let child_in_mode = |flat: &mut Self, child: &Rc<Part>, inputs, training| {
            let results = flat.call(model, child, inputs, training, depth + 1)?;
            // The pieces of a layer have its name.
            if child.name != part.name {
                flat.layers.push((child.clone(), results.clone()));
            }
            Ok(results)
        };
        let child = |flat: &mut Self, child, inputs| child_in_mode(flat, child, inputs, training);
        match &part.wiring {
            &Wiring::Leaf(leaf) => {
                let definition = &model.leaves[leaf].1;
                if !definition.inputs.contains(&inputs.len()) {
                    return Err(miscounted());
                }
                let result = self.push(Node::Call { leaf, arguments: inputs.clone(), training });
                Ok(if definition.kind == Kind::Penalty { inputs } else { vec![result] })
            }
            Wiring::Chain => {
                part.children.iter().try_fold(inputs, |values, next| child(self, next, values))
            }
            Wiring::Fan => {
                let outputs =
                    part.children.iter().map(|branch| child(self, branch, inputs.clone()));
                Ok(outputs.collect::<Result<Vec<_>>>()?.concat())
            }
            Wiring::Wrap => {
                let before = child(self, &part.children[0], inputs.clone())?;
                let inner = child(self, &part.children[1], before)?;
                child(self, &part.children[2], [inner, inputs].concat())
            }
            Wiring::Graph(graph) if graph.inputs != inputs.len() => Err(miscounted()),
            Wiring::Graph(graph) => {
                let mut results: Vec<_> = inputs.into_iter().map(|input| vec![input]).collect();
                for call in &graph.calls {
                    let (callee, arguments) =
                        (&part.children[call.child], self.values(&call.arguments, &results)?);
                    results.push(child_in_mode(
                        self,
                        callee,
                        arguments,
                        call.training.or(training),
                    )?);
                }
                self.values(&graph.outputs, &results)
            }
        }
    }

    fn values(&mut self, sources: &[Source], results: &[Vec<usize>]) -> Result<Vec<usize>> {
        let value = |source: &Source| match *source {
            Source::Constant(ref value) => Ok(self.push(Node::Constant(value.clone()))),
            Source::Result(result, tensor) => {
                results[result].get(tensor).copied().ok_or_else(|| {
                    damaged(format!(
                        "the model uses output {tensor} of a layer that has {}",
                        results[result].len()
                    ))
                })
            }
        };
        sources.iter().map(value).collect()
    }

    /// What each value is known to hold.
    pub fn levels(&self, model: &Model) -> Vec<Option<Levels>> {
        let mut levels = vec![None; self.inputs];
        for node in &self.nodes {
            levels.push(match node {
                Node::Constant(_) => None,
                Node::Call { leaf, arguments, .. } => {
                    let inputs: Vec<_> = arguments.iter().map(|&value| levels[value]).collect();
                    model.leaves[*leaf].1.flow.output(&inputs)
                }
            });
        }
        levels
    }

    /// For each leaf, the levels that its inputs have wherever it is called.
    pub fn input_levels(&self, model: &Model) -> Vec<Option<Levels>> {
        let (of_value, mut of_leaf) = (self.levels(model), vec![Vec::new(); model.leaves.len()]);
        for node in &self.nodes {
            if let Node::Call { leaf, arguments, .. } = node {
                of_leaf[*leaf].extend(arguments.iter().map(|&value| of_value[value]));
            }
        }
        of_leaf.iter().map(|levels| Levels::common(levels)).collect()
    }

    /// The leaf that made a value, and the value that it made it from.
    pub fn producer<'m>(&self, model: &'m Model, value: usize) -> Option<(&'m Leaf, usize)> {
        match &self.nodes[value.checked_sub(self.inputs)?] {
            Node::Call { leaf, arguments, .. } => Some((&model.leaves[*leaf].1, arguments[0])),
            Node::Constant(_) => None,
        }
    }
}

/// One node, ready to run.
pub(crate) struct Instruction {
    pub path: String,
    pub function: Function,
    pub arguments: Vec<usize>,
    pub is_penalty: bool,
}

/// Computes the values that are `wanted`, and all penalties. Each is dropped after its last use.
pub(crate) fn run(
    cx: &Cx,
    program: &[Instruction],
    inputs: &[Tensor],
    wanted: &[usize],
) -> Vec<Tensor> {
    let mut uses = vec![0usize; inputs.len() + program.len()];
    wanted.iter().for_each(|&value| uses[value] += 1);
    for (at, instruction) in program.iter().enumerate().rev() {
        uses[inputs.len() + at] += usize::from(instruction.is_penalty);
        if uses[inputs.len() + at] > 0 {
            instruction.arguments.iter().for_each(|&value| uses[value] += 1);
        }
    }
    let as_floats = |input: &Tensor| {
        if input.dtype().is_float() { input.clone() } else { input.cast(DType::F32) }
    };
    let mut values: Vec<_> = inputs.iter().map(as_floats).map(Some).collect();
    let mut needed: Vec<bool> = uses.iter().map(|&count| count > 0).collect();
    let mut fetch = |values: &mut [Option<Tensor>], which: &[usize]| -> Vec<Tensor> {
        let one = |&value: &usize| {
            uses[value] -= 1;
            let tensor =
                if uses[value] == 0 { values[value].take() } else { values[value].clone() };
            tensor.expect("its uses were counted")
        };
        which.iter().map(one).collect()
    };
    for (Instruction { path, function, arguments, .. }, is_needed) in
        program.iter().zip(needed.drain(inputs.len()..))
    {
        let result = is_needed.then(|| {
            let arguments = fetch(&mut values, arguments);
            cx.named(path, || function(cx, &arguments))
        });
        values.push(result);
    }
    fetch(&mut values, wanted)
}

/// The shapes of some values, found by a trace that computes nothing.
pub(crate) fn shapes(
    vars: &Vars,
    program: &[Instruction],
    inputs: &[Tensor],
    wanted: &[usize],
) -> Result<Vec<Vec<usize>>> {
    let shapes = Mutex::new(Vec::new());
    let step = Step::eval_variadic(|cx, inputs| {
        let values = run(cx, program, inputs, wanted);
        *shapes.lock().unwrap_or_else(PoisonError::into_inner) =
            values.iter().map(|value| value.shape().to_vec()).collect();
        Vec::new()
    });
    internal::pass(&step, vars, inputs, Execution::Captured)?;
    drop(step);
    Ok(shapes.into_inner().unwrap_or_else(PoisonError::into_inner))
}
