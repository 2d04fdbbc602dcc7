//! Runs neighbouring small maps with column sums, which is what updates of variables are, in one launch.

use bitgrad_ir::passes::SMALL_MAP;
use bitgrad_ir::{Graph, Node, Op, Result};

use super::{Task, alone};
use crate::launch::Argument;
use crate::{Launch, Routine, Slot, Source};

/// A kernel's arguments may take 4 KiB.
const MAX_WORDS: usize = 1024;

/// One task for the nodes from `first` on, and how many it takes, if that is more than one.
pub(super) fn together(
    architecture: u32,
    graph: &Graph,
    first: usize,
    uses: &[usize],
) -> Result<Option<(Task, usize)>> {
    let mut all = Task {
        node: first,
        operands: Vec::new(),
        results: Vec::new(),
        routine: Routine::default(),
    };
    // The first launch of each member, the second of each that has one, and so on.
    let mut waves: Vec<Vec<Launch>> = Vec::new();
    for (position, node) in graph.nodes().iter().enumerate().skip(first) {
        // A result that nothing reads would get no place.
        let can_join = is_small(node)
            && node.operands.iter().all(|operand| !all.results.contains(operand))
            && node.results.iter().all(|result| uses[result.index()] > 0);
        let Some(Task { operands, results, routine, .. }) =
            can_join.then(|| alone(architecture, graph, position)).transpose()?.flatten()
        else {
            break;
        };
        let fits = |(wave, launch): (&Vec<Launch>, &Launch)| {
            wave.iter().chain([launch]).map(member_words).sum::<usize>() <= MAX_WORDS
        };
        if !waves.iter().zip(&routine.launches).all(fits) {
            break;
        }
        let name = |slot| match slot {
            Slot::Operand(index) => Slot::Operand(all.operands.len() + index),
            Slot::Result(index) => Slot::Result(all.results.len() + index),
            Slot::Temporary(index) => Slot::Temporary(all.routine.temporaries.len() + index),
            Slot::Fault => unreachable!("a map cannot fault"),
        };
        waves.resize(waves.len().max(routine.launches.len()), Vec::new());
        waves.iter_mut().zip(routine.launches).for_each(|(wave, it)| wave.push(it.renamed(name)));
        all.operands.extend(operands);
        all.results.extend(results);
        all.routine.temporaries.extend(routine.temporaries);
    }
    let count = waves.first().map_or(0, Vec::len);
    all.routine.launches.extend(waves.into_iter().map(joined));
    Ok((count > 1).then_some((all, count)))
}

fn is_small(node: &Node) -> bool {
    matches!(&node.op, Op::Map { shape, program }
        if program.has_sums() && (1..=SMALL_MAP).contains(&shape.elements()))
}

/// The size of a `Member` of `cu/together.cu`. Every `Args` holds a pointer, so its size is even.
fn member_words(launch: &Launch) -> usize {
    2 + words(&launch.arguments).next_multiple_of(2)
}

fn words(arguments: &[Argument]) -> usize {
    arguments.iter().fold(0, |end: usize, argument| match argument {
        Argument::Buffer { .. } | Argument::Null => end.next_multiple_of(2) + 2,
        Argument::Number(_) => end + 1,
    })
}

/// They have blocks of one size, and no third dimension.
fn joined(mut members: Vec<Launch>) -> Launch {
    if members.len() == 1 {
        return members.remove(0);
    }
    let (mut files, mut kernels) = (vec![include_str!("../../cu/together.cu")], Vec::new());
    let [mut definitions, mut fields, mut cases] = [""; 3].map(String::from);
    for (index, Launch { source, .. }) in members.iter().enumerate() {
        for file in &source.files {
            files.extend((!files.contains(file)).then_some(file));
        }
        let kernel = kernels.iter().position(|&it| it == &source.generated).unwrap_or_else(|| {
            definitions += &format!("namespace k{} {{\n{}}}\n", kernels.len(), source.generated);
            kernels.push(&source.generated);
            kernels.len() - 1
        });
        fields += &format!("Member<k{kernel}::Kernel> m{index}; ");
        cases += &format!("      case {index}: return args.m{index}.run();\n");
    }
    let generated = format!(
        "{definitions}struct Kernel {{
  static constexpr u32 BLOCKS = 1;
  struct Args {{ {fields}}};
  static DEVICE void run(const Args& args) {{
    switch (blockIdx.z) {{
{cases}    }}
  }}
}};
"
    );
    let most = |size: fn(&Launch) -> usize| members.iter().map(size).max().unwrap_or(0);
    let source = Source { name: "together", threads: members[0].source.threads, files, generated };
    let grid = [most(|it| it.grid[0]), most(|it| it.grid[1]), members.len()];
    let launch = Launch::new(source, grid).shared(most(|it| it.shared_bytes));
    members.iter().fold(launch, |launch, member| {
        let mut launch = launch.numbers([member.grid[0], member.grid[1]]);
        launch.arguments.extend(&member.arguments);
        launch.numbers((words(&member.arguments) % 2 == 1).then_some(0))
    })
}
