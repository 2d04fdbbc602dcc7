//! Joins `Map` nodes of one shape into single passes over memory.
//!
//! Maps wait in groups until another node needs one of their results. A new map joins the groups
//! that it reads from or shares a full-size operand with. No waiting group depends on another, so
//! joining cannot make a cycle.

use alloc::vec;
use alloc::vec::Vec;

use crate::{Graph, MAX_OPERANDS, MAX_REGISTERS, Node, Op, Output, Program, Shape, Value};

pub(super) fn fuse_maps(graph: &mut Graph) {
    let (uses, group_of) = (graph.use_counts(), vec![usize::MAX; graph.value_count()]);
    let nodes = core::mem::take(&mut graph.nodes);
    let mut fuser = Fuser { graph, uses, group_of, groups: Vec::new(), oldest: 0 };
    for node in nodes {
        match node.op {
            Op::Map { shape, ref program }
                if !program.uses_f64(&fuser.graph.types_of(&node.operands)) =>
            {
                fuser.add_map(shape, node);
                continue;
            }
            // Waiting across a product would keep operands alive for longer than an eager run.
            _ if node.op.is_product() => fuser.emit_all(),
            _ => fuser.emit(&fuser.groups_of(&node, &|group, value| group.output(value).is_some())),
        }
        fuser.graph.nodes.push(node);
    }
    fuser.emit_all();
}

struct Fuser<'a> {
    graph: &'a mut Graph,
    uses: Vec<usize>,
    /// For each value, the last group that wrote it or read it at full size. No other that is still
    /// waiting does either, or the two would have joined.
    group_of: Vec<usize>,
    /// In the order in which they were formed; `None` once emitted or joined into a later one.
    groups: Vec<Option<Group>>,
    /// No group before this one is waiting.
    oldest: usize,
}

impl Fuser<'_> {
    fn add_map(&mut self, shape: Shape, node: Node) {
        self.emit(&self.groups_of(&node, &|group, value| {
            let is_sum = |output| matches!(output, Output::ColumnSum(_));
            group.output(value).is_some_and(|output| group.shape != shape || is_sum(output))
        }));
        let related = self.groups_of(&node, &|group, _| group.shape == shape);
        let groups = related.iter().flat_map(|&group| &self.groups[group]);
        let mut boundary =
            Boundary::joining(groups.map(|group| &group.boundary), &node, &self.uses);
        if !boundary.fit() {
            self.emit(&related);
            boundary = Boundary::joining([], &node, &self.uses);
        }
        let mut joined = related.iter().filter_map(|&group| self.groups[group].take());
        let mut members = joined.next().map_or(Vec::new(), |group| group.members);
        joined.for_each(|mut group| members.append(&mut group.members));
        members.push(node);

        let shared = boundary.operands.iter().filter(|&&it| self.graph.type_of(it).shape == shape);
        for value in shared.chain(boundary.results.iter().map(|(result, _)| result)) {
            self.group_of[value.index()] = self.groups.len();
        }
        self.groups.push(Some(Group { shape, members, boundary }));
    }

    /// The waiting groups of the node's operands that pass a test, oldest first.
    fn groups_of(&self, node: &Node, passes: &dyn Fn(&Group, Value) -> bool) -> Vec<usize> {
        let mut found = Vec::new();
        for &value in &node.operands {
            let position = self.group_of[value.index()];
            if let Some(Some(group)) = self.groups.get(position)
                && passes(group, value)
                && let Err(place) = found.binary_search(&position)
            {
                found.insert(place, position);
            }
        }
        found
    }

    fn emit(&mut self, groups: &[usize]) {
        for &group in groups {
            self.graph.nodes.extend(self.groups[group].take().map(Group::fused));
        }
    }

    fn emit_all(&mut self) {
        (self.oldest..self.groups.len()).for_each(|group| self.emit(&[group]));
        self.oldest = self.groups.len();
    }
}

/// Maps of one shape, each after those that it reads from.
struct Group {
    shape: Shape,
    members: Vec<Node>,
    boundary: Boundary,
}

/// What a group would take and give as one node.
#[derive(Default)]
struct Boundary {
    operands: Vec<Value>,
    /// Each with the number of its uses outside the group.
    results: Vec<(Value, usize)>,
    /// A broadcast has none but counts as one, so that no chain of them makes a group without bound.
    instructions: usize,
}

impl Boundary {
    fn joining<'a>(groups: impl IntoIterator<Item = &'a Self>, map: &Node, uses: &[usize]) -> Self {
        let mut joined =
            Self { instructions: program_of(map).instructions.len().max(1), ..Self::default() };
        for group in groups {
            group.operands.iter().for_each(|&operand| joined.read(operand));
            joined.results.extend_from_slice(&group.results);
            joined.instructions += group.instructions;
        }
        map.operands.iter().for_each(|&operand| joined.read(operand));
        joined.results.extend(map.results.iter().map(|&result| (result, uses[result.index()])));
        joined.results.retain(|&(_, uses)| uses > 0);
        joined
    }

    fn read(&mut self, value: Value) {
        match self.results.iter_mut().find(|(result, _)| *result == value) {
            Some((_, uses)) => *uses -= 1,
            None if self.operands.contains(&value) => {}
            None => self.operands.push(value),
        }
    }

    fn fit(&self) -> bool {
        // One operand is left free for the weights of a product that takes this as its epilogue.
        self.operands.len() < MAX_OPERANDS
            && self.results.len() <= MAX_OPERANDS
            && self.operands.len() + self.instructions <= MAX_REGISTERS
    }
}

impl Group {
    /// How it gives the value, if it does.
    fn output(&self, value: Value) -> Option<Output> {
        #[cfg(test)]
        tests::SEARCHES.set(tests::SEARCHES.get() + 1);
        self.members.iter().rev().find_map(|member| {
            let position = member.results.iter().position(|&result| result == value)?;
            Some(program_of(member).outputs[position])
        })
    }

    /// The one node that does the members' work, and stores only what others use.
    fn fused(self) -> Node {
        let Boundary { operands, results: needed, .. } = self.boundary;
        let mut fused =
            Program { inputs: operands.len(), instructions: Vec::new(), outputs: Vec::new() };
        let mut homes: Vec<(Value, usize)> = operands.iter().copied().zip(0..).collect();
        let mut results = Vec::new();
        for member in &self.members {
            let home =
                |value: &Value| homes.iter().find(|(known, _)| known == value).map(|home| home.1);
            let mut registers: Vec<usize> = member.operands.iter().filter_map(home).collect();
            let program = program_of(member);
            for instruction in &program.instructions {
                fused.instructions.push(instruction.renamed(|register| registers[register]));
                registers.push(fused.inputs + fused.instructions.len() - 1);
            }
            for (output, &result) in program.outputs.iter().zip(&member.results) {
                let register = registers[output.register()];
                homes.push((result, register));
                if needed.iter().any(|&(value, _)| value == result) {
                    fused.outputs.push(output.of(register));
                    results.push(result);
                }
            }
        }
        let tag = self.members.last().map_or(0, |member| member.tag);
        Node { op: Op::Map { shape: self.shape, program: fused }, operands, results, tag }
    }
}

fn program_of(node: &Node) -> &Program {
    let Op::Map { program, .. } = &node.op else { unreachable!("groups hold only maps") };
    program
}

#[cfg(test)]
mod tests {
    extern crate std;

    use core::cell::Cell;

    use super::*;
    use crate::{DType, Type};

    std::thread_local! {
        /// How many groups have been searched for a value.
        pub static SEARCHES: Cell<usize> = const { Cell::new(0) };
    }

    #[test]
    fn a_map_looks_at_no_group_but_those_of_its_operands() {
        let (mut graph, ty) = (Graph::default(), Type::new(DType::F32, &[8]).unwrap());
        let mut values: Vec<Value> = (0..500).map(|_| graph.input(ty)).collect();
        for _ in 0..2 {
            for value in &mut values {
                let copy = Op::Map { shape: ty.shape, program: Program::copy() };
                *value = graph.push(copy, &[*value], 0).unwrap()[0];
            }
        }
        values.iter().for_each(|&value| graph.output(value));
        fuse_maps(&mut graph);
        assert_eq!((graph.nodes.len(), SEARCHES.get()), (500, 500));
    }
}
