//! The graph in the making, what is known of its values, and the folding of constants.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use bitgrad_autograd::{DType, Result, Role, Tensor};

use super::size::Size;
use super::view::{Kind, View};
use crate::build::evaluate;
use crate::graph::{
    Binary, Call, FixedQuantizer, Graph, Input, Layer, Length, Math, Movement, Node, Op, Output,
    Value,
};
use crate::limits::{Budget, unsupported};
use crate::passes;

/// Its methods take `&self`, so that calls can be nested as a formula's terms are.
pub(crate) struct Writer {
    graph: RefCell<Graph>,
    facts: RefCell<Vec<Facts>>,
    /// The path of the layers that are being written.
    path: RefCell<String>,
    /// How many layers with weights have asked for each path.
    paths: RefCell<HashMap<String, usize>>,
    /// The weights of all layers.
    taken: RefCell<Vec<Taken>>,
    /// The quotients of sizes that a file has asked for: the dividend and divisor, and the symbol.
    pub(super) quotients: RefCell<HashMap<[Size; 2], Value>>,
    /// A call of each BatchNorm.
    pub(super) norms: RefCell<HashMap<NormKey, Value>>,
    /// Each open loop holds a clone.
    pub(super) open_loops: Rc<()>,
    /// The batch's size, if the file is a function of one sample.
    batch: Option<Size>,
    /// For the constants that are computed.
    budget: Budget,
}

#[derive(Clone, Default)]
pub(super) struct Facts {
    pub origin: Origin,
    /// Whether it is the size of an axis, or a quotient of such.
    pub is_length: bool,
    /// The file's name for the constant whose elements it has.
    pub name: Option<Rc<str>>,
    /// Whether it is stored, and the framework trains it.
    pub is_parameter: bool,
    /// Whether its elements have been asked for, or another constant computed from them.
    pub is_read: bool,
    /// The op and the operands that give it, if it is another constant's elements, moved.
    pub moved: Option<Rc<(Movement, Vec<Value>)>>,
    /// The value and the quantizer that give it.
    pub quantized: Option<(Value, FixedQuantizer)>,
    /// It is the first of these views: the second minus the third.
    pub difference: Option<Rc<[View; 3]>>,
    /// It is the first of these views: the second, which is quantized, plus the third.
    pub sum: Option<Rc<[View; 3]>>,
    pub rescaling: Option<Rc<Rescaling>>,
    /// The values that hold it in other orders, so that it is transposed once.
    pub arranged: Vec<(Vec<Option<usize>>, Value)>,
}

/// What a value follows from, and so when it is known.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    #[default]
    Constants,
    Sizes,
    Data,
}

/// Codes times or over a scale that is no constant, as in dynamic quantization. A product takes the
/// codes, and applies the scale to its sums, if that is the same for all terms of a sum.
pub(super) struct Rescaling {
    pub result: View,
    pub codes: View,
    pub function: Binary,
    /// It has their rank.
    pub scale: View,
}

/// A BatchNorm's constants, and the bits of its epsilon and momentum.
type NormKey = (Vec<Value>, [u32; 2]);

/// A layer, a place among its weights, and the constant that is there.
pub(super) type Taken = (usize, usize, Value);

impl Writer {
    /// With `is_per_sample`, the first axis of each input is 1 in the file, and the batch's here.
    pub fn new(inputs: Vec<Input>, is_per_sample: bool, budget: Budget) -> Self {
        let is_open = |input: &Input| input.shape.iter().flatten().next() == Some(&None);
        let has_fixed_batch = !is_per_sample && !inputs.iter().all(is_open);
        let facts = vec![Facts { origin: Origin::Data, ..Facts::default() }; inputs.len()];
        let graph = Graph {
            inputs,
            has_fixed_batch,
            keeps_dtypes: true,
            finds_codes: true,
            ..Graph::default()
        };
        let ((path, paths, taken, quotients, norms, open_loops), graph, facts) =
            (Default::default(), graph.into(), facts.into());
        let writer = Self {
            graph,
            facts,
            path,
            paths,
            taken,
            quotients,
            norms,
            open_loops,
            batch: None,
            budget,
        };
        Self { batch: is_per_sample.then(|| writer.measure(0, 0)), ..writer }
    }

    pub fn input(&self, at: usize, kind: Kind) -> View {
        let Input { dtype, shape, .. } = self.graph.borrow().inputs[at].clone();
        let value = match kind.dtype() {
            wanted if wanted == dtype => at,
            wanted => self.call(Math::Cast(wanted), &[at]),
        };
        let (shape, is_batched) = (shape.unwrap_or_default(), self.batch.is_some());
        let order = (usize::from(is_batched)..shape.len()).collect();
        let shape = shape.iter().map(|size| size.map(Size::from)).collect();
        self.view(value, kind, shape, order, is_batched)
    }

    /// `tensor` has the dtype of `kind`.
    pub fn constant(&self, tensor: Tensor, kind: Kind, name: Option<&str>) -> View {
        let shape = tensor.shape().iter().map(|&size| size.into()).collect();
        let order = (0..tensor.rank()).collect();
        let facts = Facts { name: name.map(Rc::from), ..Facts::default() };
        let value = self.push(Node::Constant(tensor), facts);
        View { value, kind, shape, order, is_batched: false, shuffle: None }
    }

    pub fn float(&self, number: f32) -> View {
        self.constant(number.into(), Kind::Float, None)
    }

    pub fn integer(&self, number: i32) -> View {
        self.constant(number.into(), Kind::INDEX, None)
    }

    /// Names the layers that are written from now on.
    pub fn set_path(&self, path: &str) {
        self.path.replace(path.into());
    }

    pub fn is_constant(&self, x: &View) -> bool {
        self.origin(x.value) == Origin::Constants
    }

    /// Whether it follows from the inputs' elements.
    pub fn follows_data(&self, x: &View) -> bool {
        self.origin(x.value) == Origin::Data
    }

    /// Gives a constant the file's name for another.
    pub fn named_after(&self, x: View, other: &View) -> View {
        let name = self.facts(other.value, |facts| facts.name.clone());
        self.facts(x.value, |facts| facts.name = name);
        x
    }

    /// How many nodes it has written.
    pub fn len(&self) -> usize {
        self.graph.borrow().nodes.len()
    }

    /// Before a constant that the file only describes is made.
    pub fn spend(&self, elements: usize) -> Result<()> {
        self.budget.spend((elements as u64).saturating_mul(4), "a computed constant")
    }

    /// The graph of these outputs, each of which is a label too, with its constants folded.
    pub(super) fn into_graph(self, outputs: Vec<Output>) -> Result<Graph> {
        let label = |Output { name, value }: &Output| (Rc::from(&**name), vec![*value]);
        self.graph.borrow_mut().outputs = outputs;
        let needed = passes::needed(&self.graph.borrow());
        let learned = self.learned(&self.graph.borrow(), &needed);
        let formula = |(value, call): (Value, &Call)| learned[value].then(|| (value, call.clone()));
        let formulas: Vec<_> = self.graph.borrow().calls().filter_map(formula).collect();
        for (value, &is_needed) in needed.iter().enumerate() {
            if is_needed && self.origin(value) == Origin::Constants {
                self.evaluated(value)?;
            }
        }
        let name = |value| self.facts(value, |facts| facts.name.as_deref().map(String::from));
        let biases = passes::fold_biases(&mut self.graph.borrow_mut(), name);
        let mut weights =
            parameters(&self.graph.borrow(), &needed, [self.taken.take(), biases].concat());
        let mut graph = self.unfolded(formulas);
        weights.extend(self.insert_parameters(&mut graph, &learned));
        graph.ties = self.ties(&weights)?;
        passes::prune(&mut graph);
        graph.labels = graph.outputs.iter().map(label).collect();
        Ok(graph)
    }

    /// A copy of the graph in which these constants are calls again. The ties are found in the writer's own.
    fn unfolded(&self, formulas: Vec<(Value, Call)>) -> Graph {
        let mut graph = self.graph.borrow().clone();
        for (value, call) in formulas {
            graph.nodes[value - graph.inputs.len()] = Node::Call(call);
        }
        graph
    }

    /// The layer of a stored constant that trains. Its path is the file's name for it.
    pub(super) fn parameter(&self, reader: &str, source: Value, value: Tensor) -> Layer {
        let name = self.facts(source, |facts| facts.name.as_deref().unwrap_or(reader).to_owned());
        let (path, op) = (self.own_path(&name.replace('.', "/")), Op::Parameter);
        let weights = vec![(name, value)];
        Layer { name: reader.into(), path, op, weights, trainable: true, frozen: false }
    }

    /// The elements of a constant that needs no computing.
    pub(super) fn stored(&self, value: Value) -> Option<Tensor> {
        let graph = self.graph.borrow();
        match &graph.nodes[value.checked_sub(graph.inputs.len())?] {
            Node::Constant(tensor) => Some(tensor.clone()),
            Node::Call(_) => None,
        }
    }

    /// Another call of the layer that has made `earlier`.
    pub(super) fn call_again(&self, earlier: Value, operands: &[Value]) -> Value {
        let graph = self.graph.borrow();
        let Node::Call(Call { layer, .. }) = graph.nodes[earlier - graph.inputs.len()] else {
            unreachable!("a layer with weights is never folded");
        };
        drop(graph);
        let call = Call { layer, operands: operands.into(), training: None };
        self.push(Node::Call(call), Facts { origin: Origin::Data, ..Facts::default() })
    }

    pub(super) fn batch(&self) -> Option<&Size> {
        self.batch.as_ref()
    }

    pub(super) fn origin(&self, value: Value) -> Origin {
        self.facts.borrow()[value].origin
    }

    pub(super) fn facts<T>(&self, value: Value, with: impl FnOnce(&mut Facts) -> T) -> T {
        with(&mut self.facts.borrow_mut()[value])
    }

    /// The op that makes a value, and its operands. A constant that has been folded has none.
    pub(super) fn producer(&self, value: Value) -> Option<(Op, Vec<Value>)> {
        let graph = self.graph.borrow();
        match &graph.nodes[value.checked_sub(graph.inputs.len())?] {
            Node::Call(call) => Some((graph.op(call).clone(), call.operands.clone())),
            Node::Constant(_) => None,
        }
    }

    pub(super) fn call(&self, op: impl Into<Op>, operands: &[Value]) -> Value {
        self.call_layer(op.into(), Vec::new(), operands)
    }

    /// Each weight is a constant, and its elements.
    pub(super) fn call_layer(
        &self,
        op: Op,
        weights: Vec<(Value, Tensor)>,
        operands: &[Value],
    ) -> Value {
        let latest = operands.iter().map(|&operand| self.origin(operand)).max().unwrap_or_default();
        let is_sized = latest == Origin::Sizes;
        let origin = match &op {
            Op::Math(Math::Size(_)) => Origin::Sizes,
            Op::Scan(_) => Origin::Data,
            _ if !weights.is_empty() => Origin::Data,
            // These tie their results to the step, so that an export can follow their sizes.
            Op::Math(Math::Iota | Math::Matmul { .. }) | Op::Movement(Movement::Expand(_))
                if is_sized =>
            {
                Origin::Data
            }
            Op::Movement(Movement::ReshapeTo(_) | Movement::Slice { .. })
                if is_sized && operands.len() > 1 =>
            {
                Origin::Data
            }
            _ => latest,
        };
        let name = self.path.borrow().clone();
        let path = if weights.is_empty() { name.clone() } else { self.own_path(&name) };
        let layer = self.graph.borrow().layers.len();
        let taken = weights.iter().enumerate().map(|(place, &(value, _))| (layer, place, value));
        self.taken.borrow_mut().extend(taken);
        let named = |((value, tensor), (role, _)): ((Value, _), _)| {
            let name = self.facts(value, |facts| facts.name.clone());
            (name.map_or_else(|| format!("{path}/{role}"), |name| name.to_string()), tensor)
        };
        let weights = weights.into_iter().zip(op.weights()).map(named).collect();
        let described = Layer { name, path, op, weights, trainable: true, frozen: false };
        self.graph.borrow_mut().layers.push(described);
        let call = Call { layer, operands: operands.into(), training: None };
        self.push(Node::Call(call), Facts { origin, ..Facts::default() })
    }

    /// The elements of a value that follows from constants. Only what is asked for is computed.
    pub(super) fn evaluated(&self, value: Value) -> Result<Tensor> {
        let (mut graph, mut pending) = (self.graph.borrow_mut(), vec![value]);
        let first = graph.inputs.len();
        let stored = |graph: &Graph, value: Value| match &graph.nodes[value - first] {
            Node::Constant(tensor) => Some(tensor.clone()),
            Node::Call(_) => None,
        };
        self.facts(value, |facts| facts.is_read = true);
        while let Some(&next) = pending.last() {
            let Node::Call(call) = &graph.nodes[next - first] else {
                pending.pop();
                continue;
            };
            let operands = call.operands.iter().map(|&operand| stored(&graph, operand));
            let Some(operands) = operands.collect::<Option<Vec<_>>>() else {
                pending.extend(&call.operands);
                continue;
            };
            call.operands.iter().for_each(|&it| self.facts(it, |facts| facts.is_read = true));
            let result = evaluate(&graph.layers[call.layer], &operands, &self.budget)?;
            graph.nodes[next - first] = Node::Constant(result);
        }
        Ok(stored(&graph, value).expect("it has just been computed"))
    }

    /// The same, for a reader of all its elements. It pays, since any number of nodes may ask.
    pub(super) fn scanned(&self, value: Value) -> Result<Tensor> {
        let tensor = self.evaluated(value)?;
        self.spend(tensor.size()).map(|()| tensor)
    }

    /// Sizes that are `None` are read off the value.
    pub(super) fn view(
        &self,
        value: Value,
        kind: Kind,
        shape: Vec<Option<Size>>,
        order: Vec<usize>,
        is_batched: bool,
    ) -> View {
        let view = View { value, kind, shape: Vec::new(), order, is_batched, shuffle: None };
        let measured = |axis| view.position(axis).map_or(Size::ONE, |at| self.measure(value, at));
        let shape = shape.into_iter().enumerate();
        let shape = shape.map(|(axis, size)| size.unwrap_or_else(|| measured(axis))).collect();
        View { shape, ..view }
    }

    fn measure(&self, value: Value, axis: usize) -> Size {
        self.as_length(self.call(Math::Size(axis), &[value]))
    }

    fn as_length(&self, value: Value) -> Size {
        self.facts(value, |facts| facts.is_length = true);
        Size::symbol(value)
    }

    /// Whether it is known not to be negative.
    pub(super) fn is_length(&self, size: &Size) -> bool {
        size.factor >= 0 && size.symbols.iter().all(|&it| self.facts(it, |facts| facts.is_length))
    }

    /// `a / b`, rounded down, if both are lengths. The same two always give the same symbol.
    pub fn quotient(&self, a: &Size, b: &Size) -> Option<Size> {
        if !self.is_length(a) || !self.is_length(b) {
            return None;
        }
        let operands = [self.scalar(a).ok()?.value, self.scalar(b).ok()?.value];
        let mut quotients = self.quotients.borrow_mut();
        let divided = || self.call(Math::Binary(Binary::FloorDivide), &operands);
        Some(self.as_length(*quotients.entry([a.clone(), b.clone()]).or_insert_with(divided)))
    }

    /// A size as a scalar of the graph.
    pub fn scalar(&self, size: &Size) -> Result<View> {
        let factor = i32::try_from(size.factor).map_err(|_| {
            unsupported(format!("the integer {} does not fit 32 bits", size.factor))
        })?;
        let factor = self.integer(factor);
        let terms = size.symbols.iter().copied().chain((size.factor != 1).then_some(factor.value));
        let product = terms.reduce(|a, b| self.call(Math::Binary(Binary::Multiply), &[a, b]));
        Ok(factor.with_value(product.unwrap_or(factor.value)))
    }

    /// A size as an op's setting. One that is open joins the op's `operands`.
    pub(super) fn length(&self, size: &Size, operands: &mut Vec<Value>) -> Result<Length> {
        if let Some(known) = size.known() {
            return Ok(Length::Fixed(known));
        }
        operands.push(self.scalar(size)?.value);
        Ok(Length::Operand(operands.len() - 1))
    }

    /// `value`, cast unless it has that type.
    pub(super) fn converted(&self, value: Value, from: DType, to: DType) -> Value {
        if from == to { value } else { self.call(Math::Cast(to), &[value]) }
    }

    fn push(&self, node: Node, facts: Facts) -> Value {
        self.facts.borrow_mut().push(facts);
        self.graph.borrow_mut().push(node)
    }

    fn own_path(&self, wanted: &str) -> String {
        let (mut paths, mut path) = (self.paths.borrow_mut(), wanted.to_owned());
        while let Some(earlier) = paths.get_mut(&path) {
            *earlier += 1;
            path = format!("{path}_{earlier}");
        }
        paths.insert(path.clone(), 0);
        path
    }
}

/// Those of the weights that are parameters of layers which the `needed` values call.
fn parameters(graph: &Graph, needed: &[bool], mut weights: Vec<Taken>) -> Vec<Taken> {
    let called = graph.calls().filter(|&(value, _)| needed[value]).map(|(_, call)| call.layer);
    let called: HashSet<_> = called.collect();
    weights.retain(|&(layer, place, _)| {
        called.contains(&layer) && graph.layers[layer].op.weights()[place].1 == Role::Param
    });
    weights
}
