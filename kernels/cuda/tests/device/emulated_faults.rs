//! Faults planted in the real kernels' text, which the emulator must catch.

use bitgrad_cuda::{Gpu, plan};
use bitgrad_ir::{Conv, DType, Instruction, Op, Program, Reduction, Shape};
use fastrand::Rng;

use crate::support::{Data, run, types};

/// Runs the op with `from` replaced by `to` in its kernels, and demands this complaint.
#[track_caller]
fn assert_caught(op: &Op, operand: (DType, &[usize]), change: [&str; 2], complaint: &str) {
    assert_caught_in(op, &[operand], change, complaint);
}

/// The same for several operands. The fault goes into the last kernel.
#[track_caller]
fn assert_caught_in(
    op: &Op,
    operands: &[(DType, &[usize])],
    [from, to]: [&str; 2],
    complaint: &str,
) {
    let gpu = Gpu::emulated(90, 1 << 24).unwrap();
    let random = |&(dtype, dims)| Data::random(&mut Rng::with_seed(1), dtype, dims);
    let operands: Vec<_> = operands.iter().map(random).collect();
    let mut routine = plan(90, op, &types(&operands)).unwrap();
    assert!(run(gpu, &routine, op, &operands).is_ok());

    let source = &mut routine.launches.last_mut().unwrap().source;
    let honest = source.text();
    source.files.iter_mut().for_each(|file| *file = file.replacen(from, to, 1).leak());
    source.generated = source.generated.replacen(from, to, 1);
    assert_ne!(source.text(), honest, "the kernel no longer says `{from}`");
    let error = run(gpu, &routine, op, &operands).err().expect("the fault went unnoticed");
    assert!(error.to_string().contains(complaint), "{error}");
}

const SUM: Op = Op::Reduce { kind: Reduction::Sum, start: 0, end: 1 };

#[test]
#[ignore = "needs g++"]
fn an_overrun_of_one_element_is_caught() {
    let random = Op::Random { shape: Shape::new(&[6]).unwrap(), stream: 0 };
    let change = ["+ j < args.elements", "+ j <= args.elements"];
    assert_caught(&random, (DType::I32, &[4]), change, "a write out of bounds");
    assert_caught(
        &SUM,
        (DType::F32, &[100]),
        ["position < end", "position <= end"],
        "a read out of bounds",
    );
}

#[test]
#[ignore = "needs g++"]
fn a_removed_barrier_is_caught() {
    // Within one warp, and between warps.
    for length in [100, 1000] {
        assert_caught(
            &SUM,
            (DType::F32, &[length]),
            ["__syncthreads();", ""],
            "a barrier is missing",
        );
    }
}

#[test]
#[ignore = "needs g++"]
fn a_race_in_global_memory_is_caught() {
    let random = Op::Random { shape: Shape::new(&[2048]).unwrap(), stream: 0 };
    let (key, own) = ((DType::I32, &[4][..]), "u32 block = thread_in_grid();");
    let twice = "u32 block = thread_in_grid() % 256;";
    assert_caught(&random, key, [own, twice], "a race in global memory");
    let peeks = format!("{own} if (args.result[0] > 1.0f) return;");
    assert_caught(&random, key, [own, &peeks], "a race in global memory");
}

#[test]
#[ignore = "needs g++"]
fn a_barrier_that_some_threads_skip_is_caught() {
    let change = ["__syncthreads();", "if (lane < half) __syncthreads();"];
    assert_caught(&SUM, (DType::F32, &[100]), change, "did not all reach");
}

#[test]
#[ignore = "needs g++"]
fn a_copy_that_is_awaited_too_late_or_started_too_soon_is_caught() {
    let dense = Op::Conv { conv: Conv::DENSE, epilogue: None };
    let operands = [(DType::Bit, &[3, 9000][..]), (DType::Bit, &[9000, 5])];
    let late = ["wait_for_copies<STAGES - 2>", "wait_for_copies<STAGES - 1>"];
    let soon = ["return stage % STAGES *", "return stage % (STAGES - 1) *"];
    assert_caught_in(&dense, &operands, late, "has not been waited for");
    assert_caught_in(&dense, &operands, soon, "has not been waited for");
}

#[test]
#[ignore = "needs g++"]
fn a_pipeline_that_lacks_its_wait_its_commit_or_its_barrier_is_caught() {
    let dense = Op::Conv { conv: Conv::DENSE, epilogue: None };
    let operands = [(DType::BF16, &[3, 400][..]), (DType::BF16, &[400, 8])];
    let (wait, barrier) = ("wait_for_copies<STAGES - 2>();", "__syncthreads();  // The oldest");
    assert_caught_in(&dense, &operands, [wait, ""], "has not been waited for");
    assert_caught_in(&dense, &operands, ["commit_copies();", ""], "has not been waited for");
    // A thread's wait says nothing of the others' copies.
    assert_caught_in(&dense, &operands, [barrier, "//"], "a barrier is missing");
}

#[test]
#[ignore = "needs g++"]
fn a_misaligned_vector_is_caught() {
    let program = Program::single(Instruction::Cast(DType::Bit, 0));
    let pack = Op::Map { shape: Shape::new(&[4, 9]).unwrap(), program };
    let change = ["<F32, false>(args.in0, row, column", "<F32, true>(args.in0, row, 0"];
    assert_caught(&pack, (DType::F32, &[4, 9]), change, "a misaligned access");
}

#[test]
#[ignore = "needs g++"]
fn arguments_that_do_not_fit_are_caught() {
    let change = ["u32 results,", "u32 more[2], results,"];
    assert_caught(&SUM, (DType::F32, &[100]), change, "do not fit the kernel's Args");
}
