//! Packs weights once in a run, however many products take them. Training repeats each binary product.

use std::collections::HashMap;
use std::ops::Range;

use bitgrad_ir::{DType, Graph, Type, Value};

use super::Task;
use crate::Slot;
use crate::launch::split_preparation;

/// A product's weights are its operand at this position.
const WEIGHTS: usize = 1;

/// Launches that several tasks have in common, and that read nothing but the same weights.
pub(super) struct Packing {
    tasks: Vec<usize>,
    /// Which of their launches, and which of their temporaries those fill.
    launches: Vec<usize>,
    temporaries: Vec<usize>,
}

pub(super) fn shared_packings(graph: &Graph, tasks: &[Task]) -> Vec<Packing> {
    // An input may be a constant, which is packed once for all runs.
    let mut is_input = vec![false; graph.value_count()];
    graph.inputs().iter().for_each(|input| is_input[input.index()] = true);
    for view in graph.nodes().iter().filter(|node| graph.is_view(node)) {
        is_input[view.results[0].index()] = is_input[view.operands[0].index()];
    }
    let (mut packings, mut known) = (Vec::<Packing>::new(), HashMap::new());
    for (position, Task { node, operands, routine, .. }) in tasks.iter().enumerate() {
        if !graph.nodes()[*node].op.is_product() || is_input[operands[WEIGHTS].index()] {
            continue;
        }
        let [launches, temporaries] =
            <[_; 2]>::from(split_preparation(routine, |operand| operand == WEIGHTS))
                .map(|marks| (0..marks.len()).filter(|&at| marks[at]).collect::<Vec<_>>());
        let key = (
            operands[WEIGHTS],
            launches.iter().map(|&at| (at, &routine.launches[at])).collect::<Vec<_>>(),
            temporaries.iter().map(|&at| routine.temporaries[at]).collect::<Vec<_>>(),
        );
        let packing = *known.entry(key).or_insert_with(|| {
            packings.push(Packing { tasks: Vec::new(), launches, temporaries });
            packings.len() - 1
        });
        packings[packing].tasks.push(position);
    }
    packings.retain(|packing| packing.tasks.len() > 1 && !packing.launches.is_empty());
    packings
}

impl Packing {
    /// What takes the place of its temporaries, and the nodes through which that lasts.
    pub fn buffers(&self, tasks: &[Task]) -> impl Iterator<Item = (Type, Range<usize>)> {
        let [first, last] = [0, self.tasks.len() - 1].map(|at| &tasks[self.tasks[at]]);
        self.temporaries.iter().map(move |&temporary| {
            let ty = Type::new(DType::U8, &[first.routine.temporaries[temporary]]);
            (ty.expect("sizes were checked"), first.node..last.node + 1)
        })
    }

    /// Makes the next of `buffers` results of its first task, and operands of the others.
    pub fn share(&self, tasks: &mut [Task], buffers: &mut impl Iterator<Item = Value>) {
        let buffers: Vec<Value> = buffers.take(self.temporaries.len()).collect();
        for (turn, &position) in self.tasks.iter().enumerate() {
            let Task { operands, results, routine, .. } = &mut tasks[position];
            let (values, slot): (_, fn(usize) -> Slot) =
                if turn == 0 { (results, Slot::Result) } else { (operands, Slot::Operand) };
            let first = values.len();
            values.extend(&buffers);
            self.temporaries.iter().for_each(|&temporary| routine.temporaries[temporary] = 0);
            let name = |old| {
                let shared = self.temporaries.iter().position(|&it| Slot::Temporary(it) == old);
                shared.map_or(old, |index| slot(first + index))
            };
            let launches = std::mem::take(&mut routine.launches).into_iter().enumerate();
            let kept = launches.filter(|(index, _)| turn == 0 || !self.launches.contains(index));
            routine.launches = kept.map(|(_, launch)| launch.renamed(name)).collect();
        }
    }
}
