//! Where a plan's values and its kernels' temporaries lie.
//!
//! Launches that share memory cannot run side by side. Large buffers share it all the same, since
//! their kernels fill the GPU. Small ones get bytes of their own.

use bitgrad_ir::{ALIGNMENT, Place, Plan, Value};

use crate::lowering::Task;
use crate::schedule::{Location, place};

/// The small buffers add at most this fraction to the arena.
const UNSHARED_FRACTION: usize = 32;

/// One allocation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub bytes: usize,
    /// Whether it holds what is made from constants alone, and so lasts from run to run.
    pub is_prepared: bool,
}

pub(crate) struct Workspace<'a> {
    plan: &'a Plan,
    /// The base of the first block.
    first_base: usize,
    /// The first holds the arena, the large temporaries of one task at a time, and the unshared buffers.
    /// The second is prepared. With exact allocations both are empty, and each buffer has a block.
    pub blocks: Vec<Block>,
    is_exact: bool,
    /// Buffers from this size on share memory.
    least_shared: usize,
    /// For each value, the one whose bytes it is, if it is a view.
    owners: Vec<Option<Value>>,
    /// By owner, the places of the values that have left the arena.
    moved: Vec<Option<Location>>,
}

impl<'a> Workspace<'a> {
    /// `scratch` has the sizes of each task's temporaries that are not prepared.
    pub fn new(
        plan: &'a Plan,
        tasks: &[Task],
        scratch: &[Vec<usize>],
        first_base: usize,
        is_exact: bool,
    ) -> Self {
        let graph = plan.graph();
        let results = tasks.iter().flat_map(|task| &task.results);
        let in_arena = results.filter(|&&value| matches!(plan.place(value), Place::Arena(_)));
        let values = in_arena.map(|&value| graph.type_of(value).bytes());
        let allowance = if is_exact { usize::MAX } else { plan.arena_bytes() / UNSHARED_FRACTION };
        let least_shared = least_shared(values.chain(scratch.concat()).collect(), allowance);
        let end_of_shared = |sizes: &Vec<usize>| {
            let mut end = if is_exact { 0 } else { plan.arena_bytes() };
            for &bytes in sizes.iter().filter(|&&bytes| bytes >= least_shared) {
                place(&mut end, bytes);
            }
            end
        };
        let bytes = scratch.iter().map(end_of_shared).max().unwrap_or(0);
        let mut owners: Vec<Option<Value>> = vec![None; graph.value_count()];
        for node in graph.nodes().iter().filter(|node| graph.is_view(node)) {
            let source = node.operands[0];
            owners[node.results[0].index()] = owners[source.index()].or(Some(source));
        }
        Self {
            plan,
            first_base,
            blocks: vec![
                Block { bytes, is_prepared: false },
                Block { bytes: 0, is_prepared: true },
            ],
            is_exact,
            least_shared,
            owners,
            moved: vec![None; graph.value_count()],
        }
    }

    pub fn owner(&self, value: Value) -> Value {
        self.owners[value.index()].unwrap_or(value)
    }

    pub fn locate(&mut self, value: Value) -> Location {
        self.locate_sharing_from(value, self.least_shared)
    }

    /// For a result that may be written at any time before its task.
    pub fn locate_apart(&mut self, value: Value) -> Location {
        self.locate_sharing_from(value, usize::MAX)
    }

    fn locate_sharing_from(&mut self, value: Value, least_shared: usize) -> Location {
        let (graph, owner) = (self.plan.graph(), self.owner(value).index());
        let bytes = graph.type_of(value).bytes();
        let (base, offset) = match (self.plan.place(value), self.moved[owner]) {
            (Place::Input(position), _) => (position, 0),
            (Place::Output(position), _) => (graph.inputs().len() + position, 0),
            (Place::Arena(_), Some(moved)) => (moved.base, moved.offset),
            (Place::Arena(offset), None) if bytes >= least_shared => (self.first_base, offset),
            (Place::Arena(_), None) => {
                let moved = self.unshared(bytes, false);
                return *self.moved[owner].insert(moved);
            }
        };
        Location { base, offset, bytes }
    }

    /// Places for one task's temporaries, which last until its last launch.
    pub fn scratch(&mut self, sizes: &[usize]) -> Vec<Location> {
        let mut end = self.plan.arena_bytes();
        let locate = |&bytes: &usize| match bytes >= self.least_shared {
            true => Location { base: self.first_base, offset: place(&mut end, bytes), bytes },
            false => self.unshared(bytes, false),
        };
        sizes.iter().map(locate).collect()
    }

    pub fn unshared(&mut self, bytes: usize, is_prepared: bool) -> Location {
        let block = if self.is_exact {
            self.blocks.push(Block { bytes: 0, is_prepared });
            self.blocks.len() - 1
        } else {
            usize::from(is_prepared)
        };
        let offset = place(&mut self.blocks[block].bytes, bytes);
        Location { base: self.first_base + block, offset, bytes }
    }
}

/// The least size that, with all that are no larger, takes more than the allowance.
fn least_shared(mut sizes: Vec<usize>, allowance: usize) -> usize {
    sizes.sort_unstable();
    let mut total = 0;
    let exceeds = |bytes: &usize| {
        total += bytes.next_multiple_of(ALIGNMENT);
        total > allowance
    };
    sizes.into_iter().find(exceeds).unwrap_or(usize::MAX)
}
