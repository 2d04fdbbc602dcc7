//! From a plan's tasks to what a run goes through: CUDA graphs, and the all-reduces between them.
//! Nothing here needs a GPU.

use std::collections::{HashMap, VecDeque};

use bitgrad_ir::{Op, Place, Plan};

use crate::Slot;
use crate::driver::Function;
use crate::launch::split_preparation;
use crate::lowering::Task;
use crate::peers::Exchange;
use crate::replay::Replay;
use crate::schedule::{FAULT_BYTES, LoadedLaunch, Location};
use crate::workspace::{Block, Workspace};

/// The most launches in one graph. That bounds the cost of finding its edges.
const MOST_LAUNCHES: usize = 2048;

pub(crate) enum Stage {
    /// These graphs in turn, so many times over.
    Launches(Vec<Replay>, usize),
    /// An all-reduce gets under way beside the stages that follow.
    Start(Exchange),
    /// Later stages wait for an all-reduce, which may have been started.
    Finish(Exchange),
}

/// Its bases are the inputs, the outputs, the faults and then the blocks.
#[derive(Default)]
pub(crate) struct Stages {
    pub list: Vec<Stage>,
    /// They run once, and fill the prepared blocks.
    pub preparations: Vec<LoadedLaunch>,
    pub blocks: Vec<Block>,
    /// The node that each fault belongs to.
    pub faults: Vec<usize>,
}

impl Stages {
    /// `functions` has one for each launch of the tasks. `is_constant` is asked about inputs.
    pub fn new(
        plan: &Plan,
        tasks: &[Task],
        mut functions: impl Iterator<Item = Function>,
        is_constant: impl Fn(usize) -> bool,
        is_exact: bool,
    ) -> Self {
        let graph = plan.graph();
        let fault_base = graph.inputs().len() + graph.outputs().len();
        let constant = |task: &Task, operand: usize| match plan.place(task.operands[operand]) {
            Place::Input(input) if is_constant(input) => Some(input),
            _ => None,
        };
        let split =
            |task: &Task| split_preparation(&task.routine, |it| constant(task, it).is_some());
        let (are_preparations, are_prepared): (Vec<_>, Vec<_>) = tasks.iter().map(split).unzip();
        let scratch = tasks.iter().zip(&are_prepared).map(|(task, is_prepared)| {
            marked(&task.routine.temporaries, is_prepared, false).copied().collect()
        });
        let scratch: Vec<Vec<usize>> = scratch.collect();
        let mut workspace = Workspace::new(plan, tasks, &scratch, fault_base + 1, is_exact);

        let (mut stages, mut launches) = (Self::default(), Vec::new());
        let mut early_sums = VecDeque::from(plan.early_sums());
        let mut is_written = vec![false; graph.value_count()];
        // Each preparation's temporaries, so that shared weights are packed once.
        let mut prepared = HashMap::new();
        for (position, task @ Task { node, operands, results, routine, .. }) in
            tasks.iter().enumerate()
        {
            while let Some(sum) = early_sums.pop_front_if(|sum| {
                let terms = workspace.owner(graph.nodes()[sum.node].operands[0]);
                sum.start <= *node && is_written[terms.index()]
            }) {
                let all_reduce = &graph.nodes()[sum.node];
                let own = workspace.locate(all_reduce.operands[0]);
                let total = workspace.locate_apart(all_reduce.results[0]);
                stages.cut(&mut launches, 1);
                let exchange = Exchange { node: sum.node, peers: sum.peers, own, total };
                stages.list.push(Stage::Start(exchange));
            }
            results.iter().for_each(|result| is_written[result.index()] = true);
            let [reads, writes] = [operands, results]
                .map(|values| values.iter().map(|&it| workspace.locate(it)).collect::<Vec<_>>());
            if let Op::AllReduce(peers) = &graph.nodes()[*node].op {
                stages.cut(&mut launches, 1);
                let (peers, own, total) = (peers.clone(), reads[0], writes[0]);
                stages.list.push(Stage::Finish(Exchange { node: *node, peers, own, total }));
            }

            let (is_preparation, is_prepared) =
                (&are_preparations[position], &are_prepared[position]);
            let preparation: Vec<_> = marked(&routine.launches, is_preparation, true).collect();
            let read = preparation.iter().flat_map(|launch| launch.buffers()).map(|(slot, _)| {
                let Slot::Operand(index) = slot else { return None };
                constant(task, index)
            });
            let read: Vec<_> = read.collect();
            let sizes: Vec<_> = marked(&routine.temporaries, is_prepared, true).copied().collect();
            let mut is_new = false;
            let kept =
                prepared.entry((preparation, read, sizes)).or_insert_with_key(|(.., sizes)| {
                    is_new = true;
                    sizes.iter().map(|&bytes| workspace.unshared(bytes, true)).collect::<Vec<_>>()
                });
            let mut places =
                [workspace.scratch(&scratch[position]), kept.clone()].map(Vec::into_iter);
            let temporaries: Vec<_> =
                is_prepared.iter().filter_map(|&it| places[usize::from(it)].next()).collect();

            let offset = stages.faults.len() * FAULT_BYTES;
            let locate = |slot| match slot {
                Slot::Operand(index) => reads[index],
                Slot::Result(index) => writes[index],
                Slot::Temporary(index) => temporaries[index],
                Slot::Fault => Location { base: fault_base, offset, bytes: FAULT_BYTES },
            };
            for (index, (launch, function)) in
                routine.launches.iter().zip(&mut functions).enumerate()
            {
                if routine.repeat.is_some_and(|repeat| repeat.from == index) {
                    stages.cut(&mut launches, 1);
                }
                if !is_preparation[index] {
                    launches.push(LoadedLaunch::new(launch, function, locate));
                } else if is_new {
                    stages.preparations.push(LoadedLaunch::new(launch, function, locate));
                }
            }
            if let Some(repeat) = routine.repeat {
                stages.cut(&mut launches, repeat.times);
            }
            if routine.can_fault() {
                stages.faults.push(*node);
            }
        }
        stages.cut(&mut launches, 1);
        Self { blocks: workspace.blocks, ..stages }
    }

    /// The most launches of a run that must follow one another.
    pub fn longest_chain(&self) -> usize {
        let chain = |stage: &Stage| match stage {
            Stage::Launches(graphs, times) => {
                times * graphs.iter().map(Replay::longest_chain).sum::<usize>()
            }
            Stage::Start(_) | Stage::Finish(_) => 0,
        };
        self.list.iter().map(chain).sum()
    }

    /// Ends a stage with these launches.
    fn cut(&mut self, launches: &mut Vec<LoadedLaunch>, times: usize) {
        let (mut rest, mut graphs) = (launches.drain(..).peekable(), Vec::new());
        while rest.peek().is_some() {
            graphs.push(Replay::new(rest.by_ref().take(MOST_LAUNCHES).collect()));
        }
        if !graphs.is_empty() {
            self.list.push(Stage::Launches(graphs, times));
        }
    }
}

fn marked<'a, T>(items: &'a [T], marks: &[bool], mark: bool) -> impl Iterator<Item = &'a T> {
    items.iter().zip(marks).filter(move |(_, own)| **own == mark).map(|(item, _)| item)
}
