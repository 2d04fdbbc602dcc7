//! Whether one more trace is what the program is at its sizes.

use std::collections::HashMap;

use bitgrad_autograd::{DType, Device, Tensor, Vars, internal, try_ops};
use bitgrad_cpu::Buffer;
use bitgrad_ir::{Op, Type, Value};
use bitgrad_runtime::internal::{SizeValue, Sizes, decode, encode};

use super::literals::are_equal;
use super::twins::Follower;
use super::{Id, Lowered, LoweredNode, shapes};
use crate::capture::Capture;

impl Lowered {
    /// Whether the trace has the same ops on the same constants. None may have been folded.
    pub fn describes(&self, capture: &Capture, vars: &Vars) -> bool {
        let mut instance = Instance::new(self, capture, vars);
        let (first, own) = (&self.trace.graph, &capture.trace.graph);
        let mut follower = Follower::new(&self.trace, &capture.trace);
        for (node, &result) in first.nodes().iter().zip(&self.first_results) {
            let (Some(twin), Some(node)) = (follower.follow(node), instance.producer(result))
            else {
                return false;
            };
            let mut ops = [twin.op, node.op.clone()];
            shapes::align_steps(&mut ops);
            let wanted = instance.sizes.all(&node.attributes).ok().map(|all| (node.tag, all));
            let mut operands = twin.operands.iter().zip(&node.operands);
            if encode(&ops[0]) != wanted
                || !operands.all(|(value, &id)| value.is_none_or(|value| instance.is(value, id)))
            {
                return false;
            }
        }
        let of_ports = self.ports.iter().flat_map(|port| [port.current, port.companion, port.next]);
        let ids = self.outputs.iter().copied().chain(of_ports);
        follower.pending().is_none()
            && first.outputs().len() == own.outputs().len()
            && (first.outputs().iter().zip(own.outputs()).zip(ids))
                .all(|((&first, &own), id)| follower.matches(first, own) && instance.is(own, id))
    }

    /// Whether the two give other bits on one batch of random floats and of zeros for integers.
    pub fn contradicts(&self, capture: &Capture, vars: &Vars) -> bool {
        let (mut instance, graph) = (Instance::new(self, capture, vars), &capture.trace.graph);
        let mut differs = || {
            let (mut values, mut fed) = (HashMap::new(), self.fed());
            for (position, &input) in graph.inputs().iter().enumerate() {
                let value = match capture.data(position, vars).ok()? {
                    Some(data) => data,
                    None => {
                        let value = arbitrary(graph.type_of(input), position as u64)?;
                        instance.known.insert(fed.next()?, value.clone());
                        value
                    }
                };
                values.insert(input, value);
            }
            for node in graph.nodes() {
                let operands: Vec<_> = node.operands.iter().map(|it| values[it].clone()).collect();
                values.extend(node.results.iter().copied().zip(run(&node.op, &operands)?));
            }
            self.nodes.iter().try_for_each(|node| instance.run(node))?;
            let next = self.ports.iter().enumerate();
            let next = next.map(|(at, port)| (self.outputs.len() + 3 * at + 2, port.next));
            for (position, id) in self.outputs.iter().copied().enumerate().chain(next) {
                let own = graph.outputs().get(position).map(|output| &values[output]);
                let wanted = instance.value(id)?;
                if !own.is_some_and(|own| are_equal(own, &wanted)) {
                    return Some(true);
                }
            }
            Some(false)
        };
        differs().unwrap_or(false)
    }

    /// The inputs and the state, in the order of a trace's inputs.
    fn fed(&self) -> impl Iterator<Item = Id> {
        let of_ports = self.ports.iter().flat_map(|port| {
            [port.current].into_iter().chain(port.carried.cache_axis.map(|_| port.companion))
        });
        (0..self.inputs).chain(of_ports)
    }
}

/// The program at the sizes of one trace.
struct Instance<'a> {
    lowered: &'a Lowered,
    capture: &'a Capture,
    vars: &'a Vars,
    sizes: Sizes,
    /// For each of the trace's values, its position among the inputs.
    positions: Vec<Option<usize>>,
    known: HashMap<Id, Tensor>,
}

impl<'a> Instance<'a> {
    fn new(lowered: &'a Lowered, capture: &'a Capture, vars: &'a Vars) -> Self {
        let graph = &capture.trace.graph;
        let mut positions = vec![None; graph.value_count()];
        graph.inputs().iter().zip(0..).for_each(|(input, at)| positions[input.index()] = Some(at));
        let sizes = lowered.sizes_at(capture.batch, &capture.sizes);
        Self { lowered, capture, vars, sizes, positions, known: HashMap::new() }
    }

    fn producer(&self, id: Id) -> Option<&'a LoweredNode> {
        let nodes = &self.lowered.nodes;
        let last = nodes.partition_point(|node| node.results[0] <= id).checked_sub(1)?;
        Some(&nodes[last]).filter(|node| node.results.contains(&id))
    }

    /// Whether an input of the trace is this value. A node's result is, if the node has a twin.
    fn is(&mut self, value: Value, id: Id) -> bool {
        let Some(position) = self.positions[value.index()] else { return true };
        match self.capture.data(position, self.vars) {
            Ok(Some(data)) => self.value(id).is_some_and(|own| are_equal(&own, &data)),
            Ok(None) => {
                let shape = self.capture.trace.graph.type_of(value).shape;
                self.sizes.all(&self.lowered.values[id].shape).is_ok_and(|own| own == *shape)
            }
            Err(_) => false,
        }
    }

    /// A value's elements, as a runner would make them.
    fn value(&mut self, id: Id) -> Option<Tensor> {
        let own = &self.lowered.values[id];
        if let Some(known) = own.data.as_ref().or(self.known.get(&id)) {
            return Some(known.clone());
        }
        match own.of_size {
            Some(SizeValue { rank, size }) => {
                let size = i32::try_from(self.sizes.value(size)?).ok()?;
                let value = match rank {
                    0 => Tensor::from(size),
                    _ => Tensor::from_vec((0..size).collect(), [size as usize]).ok()?,
                };
                self.known.insert(id, value);
            }
            None => self.run(self.producer(id)?)?,
        }
        self.known.get(&id).cloned()
    }

    fn run(&mut self, node: &LoweredNode) -> Option<()> {
        let operands: Vec<_> =
            node.operands.iter().map(|&id| self.value(id)).collect::<Option<_>>()?;
        let types: Vec<_> = operands.iter().map(internal::type_of).collect();
        let op = decode(node.tag, &self.sizes.all(&node.attributes).ok()?, &types).ok()?;
        self.known.extend(node.results.iter().copied().zip(run(&op, &operands)?));
        Some(())
    }
}

fn run(op: &Op, operands: &[Tensor]) -> Option<Vec<Tensor>> {
    internal::run_op(Device::cpu(), op, operands).ok()
}

/// An integer may be an index, of which only 0 is sure to be in range.
fn arbitrary(ty: Type, seed: u64) -> Option<Tensor> {
    match ty.dtype {
        DType::F32 => try_ops(|| Tensor::random_normal(&*ty.shape, seed)).ok(),
        DType::U8 => {
            try_ops(|| (Tensor::random_uniform(&*ty.shape, seed) * 256.0).cast(DType::U8)).ok()
        }
        _ => Some(internal::from_buffer(ty, Buffer::zeroed(ty.bytes()).ok()?)),
    }
}
