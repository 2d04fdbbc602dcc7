use alloc::vec;
use alloc::vec::Vec;
use core::fmt;

use crate::{Op, Type, TypeError};

/// A value of a [`Graph`]: an input, or a result of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);

impl Value {
    /// Its place in a table with one entry for each of [`Graph::value_count`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One op applied to values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// What it reads.
    pub operands: Vec<Value>,
    /// What it defines.
    pub results: Vec<Value>,
    /// The builder's own note of where the node came from. Passes carry it along.
    pub tag: u32,
}

/// What [`Graph::rewritten`] does with each node.
type Rule<'a> = dyn FnMut(&mut Graph, &Node, Vec<Value>) -> Result<Vec<Value>, TypeError> + 'a;

/// Pure ops in an order in which they can run. It holds no data: constants are inputs.
///
/// Every node has passed its shape rule, and only this crate can change one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Graph {
    pub(crate) types: Vec<Type>,
    pub(crate) inputs: Vec<Value>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<Value>,
}

impl Graph {
    /// Adds an input.
    pub fn input(&mut self, ty: Type) -> Value {
        let value = self.define(ty);
        self.inputs.push(value);
        value
    }

    /// Adds a node and returns its results.
    pub fn push(&mut self, op: Op, operands: &[Value], tag: u32) -> Result<Vec<Value>, TypeError> {
        let types = op.infer(&self.types_of(operands))?;
        let results: Vec<Value> = types.into_iter().map(|ty| self.define(ty)).collect();
        self.nodes.push(Node { op, operands: operands.to_vec(), results: results.clone(), tag });
        Ok(results)
    }

    /// Adds an output.
    pub fn output(&mut self, value: Value) {
        assert!(value.index() < self.types.len(), "the value belongs to another graph");
        self.outputs.push(value);
    }

    /// Keeps the first `count` outputs.
    pub fn truncate_outputs(&mut self, count: usize) {
        self.outputs.truncate(count);
    }

    /// A graph with the same inputs, in which `rule` has replaced each node. The rule gets the new
    /// graph, an old node and the new values for its operands, and returns those for its results.
    pub fn rewritten(&self, rule: &mut Rule) -> Result<Self, TypeError> {
        let (mut graph, mut renamed) = (Self::default(), vec![Value(0); self.value_count()]);
        for &input in &self.inputs {
            renamed[input.index()] = graph.input(self.type_of(input));
        }
        for node in &self.nodes {
            let operands = node.operands.iter().map(|operand| renamed[operand.index()]).collect();
            let results = rule(&mut graph, node, operands)?;
            assert_eq!(results.len(), node.results.len(), "a rule replaces every result");
            node.results.iter().zip(results).for_each(|(old, new)| renamed[old.index()] = new);
        }
        self.outputs.iter().for_each(|output| graph.output(renamed[output.index()]));
        Ok(graph)
    }

    /// The inputs, in the order in which they were added. Passes keep them all.
    pub fn inputs(&self) -> &[Value] {
        &self.inputs
    }

    /// The nodes, each after those that it depends on.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The outputs, in the order in which they were added.
    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }

    /// A value's type.
    pub fn type_of(&self, value: Value) -> Type {
        self.types[value.index()]
    }

    /// The types of several values.
    pub fn types_of(&self, values: &[Value]) -> Vec<Type> {
        values.iter().map(|&value| self.type_of(value)).collect()
    }

    /// One more than the largest [`Value::index`].
    pub fn value_count(&self) -> usize {
        self.types.len()
    }

    /// How often each value is an operand or an output.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.value_count()];
        for value in self.nodes.iter().flat_map(|node| &node.operands).chain(&self.outputs) {
            counts[value.index()] += 1;
        }
        counts
    }

    /// The position of the node that defines each value; `None` for inputs.
    pub(crate) fn producers(&self) -> Vec<Option<usize>> {
        let mut producers = vec![None; self.value_count()];
        for (position, node) in self.nodes.iter().enumerate() {
            node.results.iter().for_each(|result| producers[result.index()] = Some(position));
        }
        producers
    }

    /// Whether the node only renames its operand's bytes.
    pub fn is_view(&self, node: &Node) -> bool {
        node.operands.first().is_some_and(|&operand| node.op.is_view_of(&self.type_of(operand)))
    }

    pub(crate) fn define(&mut self, ty: Type) -> Value {
        let value = Value(u32::try_from(self.types.len()).expect("fewer than 2^32 values"));
        self.types.push(ty);
        value
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |f: &mut fmt::Formatter<'_>, values: &[Value]| {
            values.iter().try_for_each(|&value| write!(f, " %{}:{}", value.0, self.type_of(value)))
        };
        for node in &self.nodes {
            list(f, &node.results)?;
            write!(f, " = {}", node.op.name())?;
            list(f, &node.operands)?;
            writeln!(f)?;
        }
        f.write_str(" return")?;
        list(f, &self.outputs)
    }
}
