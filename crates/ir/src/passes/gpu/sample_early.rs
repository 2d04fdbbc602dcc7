//! Computes a few rows of a convolution's result from their own images, ahead of the rest.
//!
//! BatchNorm takes its squares around the mean of a few rows. While those are cut from the whole
//! result, that must be stored before any square can be added up. A row does not depend on the batch,
//! so the same convolution of a few images gives the same bits.

use alloc::vec;
use alloc::vec::Vec;

use crate::{Graph, Node, Op, Shape, Value};

/// The sample's images are at most one in so many.
const SHARE: usize = 4;

/// The most maps between the convolution and the slice.
const MAX_MAPS: usize = 4;

pub(super) fn sample_early(graph: &mut Graph, least_bytes: usize) {
    let producers = graph.producers();
    let nodes = core::mem::take(&mut graph.nodes);
    let mut before: Vec<Vec<Node>> = vec![Vec::new(); nodes.len()];
    let mut has_moved = vec![false; nodes.len()];
    for (slice, has_moved) in nodes.iter().zip(&mut has_moved) {
        if let Some(sample) = Sample::of(graph, &nodes, &producers, slice, least_bytes) {
            let product = sample.product;
            sample.emit(graph, &nodes, &producers, slice);
            before[product].append(&mut graph.nodes);
            *has_moved = true;
        }
    }
    for ((node, before), has_moved) in nodes.into_iter().zip(before).zip(has_moved) {
        graph.nodes.extend(before.into_iter().chain((!has_moved).then_some(node)));
    }
}

struct Sample {
    /// The position of the convolution, and those of the maps behind it, last first.
    product: usize,
    maps: Vec<usize>,
    /// The slice of the batch, and that of those images' rows.
    images: Op,
    rows: Op,
}

impl Sample {
    fn of(
        graph: &Graph,
        nodes: &[Node],
        producers: &[Option<usize>],
        slice: &Node,
        least_bytes: usize,
    ) -> Option<Self> {
        let Op::Slice { axis: 0, start, step, len } = slice.op else { return None };
        let matrix = graph.type_of(slice.operands[0]).shape;
        let (mut position, mut maps) = (producers[slice.operands[0].index()]?, Vec::new());
        if let Op::Reshape(_) = nodes[position].op {
            position = producers[nodes[position].operands[0].index()]?;
        }
        let whole = graph.type_of(nodes[position].results[0]).shape;
        let is_row = |value: &&Value| graph.type_of(**value).shape.rows() == 1;
        while let Node { op: Op::Map { program, .. }, operands, .. } = &nodes[position] {
            let mut others = operands.iter().filter(|operand| !is_row(operand));
            let (&source, None) = (others.next()?, others.next()) else { return None };
            let is_plain = program.outputs.len() == 1 && !program.has_sums();
            if !is_plain || maps.len() == MAX_MAPS || graph.type_of(source).shape != whole {
                return None;
            }
            maps.push(position);
            position = producers[source.index()]?;
        }
        let Op::Conv { epilogue: None, .. } = nodes[position].op else { return None };
        let is_ready = |value: &Value| producers[value.index()].is_none_or(|at| at < position);
        // Such as a bias, which is cast when it is needed.
        let can_be_ready = |value: &Value| {
            let node = producers[value.index()].map(|at| &nodes[at]);
            node.is_some_and(|node| {
                matches!(node.op, Op::Map { .. })
                    && node.results.len() == 1
                    && node.operands.iter().all(is_ready)
            })
        };
        let mut settings = maps.iter().flat_map(|&map| &nodes[map].operands).filter(is_row);
        let suits = *matrix == [whole.rows(), whole.columns()]
            && graph.type_of(nodes[position].results[0]).bytes() >= least_bytes.max(1)
            && (2..=whole[0] / SHARE).contains(&len)
            && settings.all(|value| is_ready(value) || can_be_ready(value));
        if !suits {
            return None;
        }
        // The rows must lie in images that are evenly spaced.
        let per_image = whole.rows() / whole[0];
        let (first, drift) = (start % per_image, step % per_image);
        (step >= per_image && first + (len - 1) * drift < per_image).then(|| Self {
            product: position,
            maps,
            images: Op::Slice { axis: 0, start: start / per_image, step: step / per_image, len },
            rows: Op::Slice { axis: 0, start: first, step: per_image + drift, len },
        })
    }

    fn emit(self, graph: &mut Graph, nodes: &[Node], producers: &[Option<usize>], slice: &Node) {
        let push = |graph: &mut Graph, op: Op, operands: &[Value]| {
            graph.push(op, operands, slice.tag).expect("only the batch is smaller")[0]
        };
        let Node { op, operands, results, .. } = &nodes[self.product];
        let images = push(graph, self.images, &operands[..1]);
        let (mut whole, mut sample) = (results[0], push(graph, op.clone(), &[images, operands[1]]));
        let shape = graph.type_of(sample).shape;
        for map in self.maps.iter().rev().map(|&map| &nodes[map]) {
            let Op::Map { program, .. } = &map.op else { unreachable!("these are maps") };
            let operand = |&value: &Value| match producers[value.index()] {
                _ if value == whole => sample,
                Some(late) if late > self.product => {
                    push(graph, nodes[late].op.clone(), &nodes[late].operands)
                }
                _ => value,
            };
            let operands: Vec<Value> = map.operands.iter().map(operand).collect();
            sample = push(graph, Op::Map { shape, program: program.clone() }, &operands);
            whole = map.results[0];
        }
        let matrix = Shape::new(&[shape.rows(), shape.columns()]).expect("it has as many elements");
        let operands = vec![push(graph, Op::Reshape(matrix), &[sample])];
        graph.nodes.push(Node { op: self.rows, operands, ..slice.clone() });
    }
}
