//! The counts of launches, bytes and tensor-core instructions.

use bitgrad_cuda::{Census, Counts};
use bitgrad_ir::{Binary, Conv, DType, Graph, Instruction, Op, Program, Type};

fn census(architecture: u32, op: &Op, operands: &[Type], constant: Option<usize>) -> Census {
    let mut graph = Graph::default();
    let inputs: Vec<_> = operands.iter().map(|&ty| graph.input(ty)).collect();
    graph.push(op.clone(), &inputs, 0).unwrap().into_iter().for_each(|result| graph.output(result));
    Census::of(architecture, graph, |input| Some(input) == constant).unwrap()
}

#[test]
fn a_launch_counts_each_byte_that_it_needs_once() {
    let (mut graph, ty) = (Graph::default(), Type::new(DType::F32, &[10, 25]).unwrap());
    let x = graph.input(ty);
    let program = Program::single(Instruction::Binary(Binary::Mul, 0, 1));
    let squares = graph.push(Op::Map { shape: ty.shape, program }, &[x, x], 0).unwrap();
    let rows = graph.push(Op::Slice { axis: 0, start: 1, step: 4, len: 2 }, &squares, 0).unwrap();
    graph.output(rows[0]);
    let counts = Census::of(90, graph, |_| false).unwrap().total();
    assert_eq!(counts, Counts { launches: 2, read: 1200, written: 1200, matrix_instructions: 0 });
}

#[test]
fn constant_weights_are_packed_in_no_run() {
    let dense = Op::Conv { conv: Conv::DENSE, epilogue: None };
    let operands = [Type::new(DType::Bit, &[64, 64]).unwrap(); 2];
    assert_eq!(census(90, &dense, &operands, Some(1)).total().launches, 1);
    assert!(census(90, &dense, &operands, None).total().launches > 1);
}

#[test]
#[cfg(all(feature = "emulator", unix))]
#[ignore = "needs the emulator"]
fn the_emulator_runs_as_many_tensor_core_instructions_as_are_counted() {
    use fastrand::Rng;

    use crate::support::{gpu, on_gpu, types};
    use crate::table::FAMILIES;

    let (gpu, process) = (gpu(), libloading::os::unix::Library::this());
    // SAFETY: that is its type in `emulator/matrix.cpp`.
    let executed = unsafe { process.get::<extern "C" fn() -> u64>("emulated_matrix_instructions") };
    let (executed, mut seen) = (executed.unwrap(), std::collections::HashMap::new());
    for case in FAMILIES.iter().flat_map(|(_, cases)| cases(&mut Rng::with_seed(1))) {
        if !case.op.is_product() {
            continue;
        }
        let census = census(gpu.architecture(), &case.op, &types(&case.operands), None);
        let counted = census.total().matrix_instructions;
        // The first few small cases of each kind will do.
        let kernels: Vec<_> = census.launches.iter().map(|launch| launch.source.name).collect();
        let runs = seen.entry((case.op.name(), kernels)).or_insert(0);
        if *runs < 3 && counted < 20_000 {
            *runs += 1;
            let before = executed();
            on_gpu(gpu, &case.op, &case.operands).unwrap();
            assert_eq!(executed() - before, counted, "{:?}, {:?}", case.op, types(&case.operands));
        }
    }
    assert_eq!(executed() > 0, gpu.architecture() >= 80);
}
