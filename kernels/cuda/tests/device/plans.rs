//! Whole plans, faults and copies.

use std::process::Command;
use std::sync::{Arc, Mutex};

use bitgrad_cuda::{Executable, Input, Output, plan};
use bitgrad_ir::{
    Binary, Conv, DType, ErrorKind, Graph, Instruction, Op, Peers, Program, Reduction, Result, Sum,
    Type, Value,
};
use fastrand::Rng;

use crate::support::{Data, gpu, on_gpu, on_reference};

fn bytes_of(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn a_replay_follows_its_buffers_wherever_they_move() {
    let (mut graph, ty) = (Graph::default(), Type::new(DType::F32, &[3]).unwrap());
    let inputs = [graph.input(ty), graph.input(ty)];
    let program = Program::single(Instruction::Binary(Binary::Mul, 0, 1));
    let product = graph.push(Op::Map { shape: ty.shape, program }, &inputs, 0).unwrap();
    let sum =
        graph.push(Op::Reduce { kind: Reduction::Sum, start: 0, end: 1 }, &product, 0).unwrap();
    graph.output(product[0]);
    graph.output(sum[0]);
    let constant = bytes_of(&[1.0, 10.0, 100.0]);
    let executable = Executable::new(gpu(), graph, &[None, Some(Input::Host(&constant))]).unwrap();

    // Every buffer stays alive, so that no run has the addresses of another.
    let (mut kept, mut workspace) = (Vec::new(), None);
    for x in [1.0, 2.0, 3.0, 4.0, 5.0] {
        let (input, mut output, mut sum) =
            (gpu().upload(&bytes_of(&[x; 3])).unwrap(), gpu().allocate(12).unwrap(), [0; 4]);
        let outputs = &mut [Output::Device(&mut output), Output::Host(&mut sum)];
        executable.run(|_| Ok(Input::Device(&input)), outputs, &mut workspace).unwrap();
        assert_eq!(f32::from_le_bytes(sum), 111.0 * x);
        kept.push((x, input, output));
    }
    for (x, _, output) in kept {
        let mut bytes = [0; 12];
        output.read(&mut bytes).unwrap();
        assert_eq!(bytes[..], bytes_of(&[x, 10.0 * x, 100.0 * x]));
    }
    let short = executable.run(
        |_| Ok(Input::Host(&[0; 8])),
        &mut [Output::Host(&mut [0; 12]), Output::Host(&mut [0; 4])],
        &mut workspace,
    );
    assert_eq!(short.unwrap_err().error.kind(), ErrorKind::Device);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn the_first_index_out_of_range_is_reported_as_the_cpu_does() {
    let ops = [
        (Op::Gather { axis: 0, batch: 0 }, 5),
        (Op::ScatterAdd { axis: 0, batch: 0, size: 5 }, 700),
    ];
    for (op, rows) in ops {
        for (first, second) in [(5.0, -1.0), (-3.0, 2e9)] {
            let mut positions = 0..;
            let indices = Data::from_fn(DType::I32, &[700], || match positions.next() {
                Some(300) => first,
                Some(513) => second,
                _ => 4.0,
            });
            let operands = [Data::random(&mut Rng::with_seed(1), DType::F32, &[rows]), indices];
            let (got, want) = (
                on_gpu(gpu(), &op, &operands).err().unwrap(),
                on_reference(&op, &operands).err().unwrap(),
            );
            assert_eq!((got.kind(), got.to_string()), (want.kind(), want.to_string()));
        }
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn uploads_of_every_size_come_back_whole() {
    // The largest passes through more pinned buffers than there are.
    for len in [0, 1, 1000, 1 << 16, 1 << 20, (17 << 20) + 3] {
        let bytes = &Vec::from_iter(0..251).repeat(len / 251 + 1)[..len];
        let mut back = vec![0; len];
        gpu().upload(bytes).unwrap().read(&mut back).unwrap();
        assert!(back == bytes, "{len} bytes");

        let Some(mut pinned) = gpu().pinned(len) else {
            assert!(len < 1 << 20);
            continue;
        };
        pinned.copy_from_slice(bytes);
        let memory = gpu().upload(&pinned[1..]).unwrap();
        pinned.fill(0);
        memory.read(&mut back[..len - 1]).unwrap();
        assert!(back[..len - 1] == bytes[1..], "{len} pinned bytes");
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn a_full_gpu_carries_on() {
    assert_eq!(gpu().allocate(1 << 42).unwrap_err().kind(), ErrorKind::OutOfMemory);
    gpu().upload(&[7]).unwrap().read(&mut [0]).unwrap();
}

#[test]
fn a_tensor_beyond_32_bit_indices_is_refused() {
    let sum = Op::Reduce { kind: Reduction::Sum, start: 0, end: 1 };
    let of = |rows: usize| plan(90, &sum, &[Type::new(DType::F32, &[rows, 1 << 15]).unwrap()]);
    assert!(of((1 << 16) - 1).is_ok());
    assert_eq!(of(1 << 16).unwrap_err().kind(), ErrorKind::Unsupported);
}

/// Nothing waits between the copies, so a pinned buffer that is filled again too early shows.
#[test]
#[ignore = "needs a GPU or the emulator"]
fn queued_uploads_keep_their_own_bytes() {
    let upload = |value: u8| gpu().upload(&[value; 60_000]).unwrap();
    let blocks: Vec<_> = (0..200).map(upload).collect();
    for (value, block) in (0..).zip(blocks) {
        let mut back = vec![0; block.bytes()];
        block.read(&mut back).unwrap();
        assert!(back.iter().all(|&byte| byte == value), "block {value}");
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn an_upload_leaves_alone_a_dropped_block_that_a_queued_kernel_reads() {
    let ty = Type::new(DType::F32, &[25_000]).unwrap();
    let sum = |value: f32| {
        let x = gpu().upload(&bytes_of(&vec![value; 25_000])).unwrap();
        let op = Op::Reduce { kind: Reduction::Sum, start: 0, end: 1 };
        (value, gpu().evaluate(&op, &[ty], &[Input::Device(&x)]).unwrap())
    };
    for (value, results) in [1.0, 2.0, 3.0, 4.0, 5.0].map(sum) {
        let mut bytes = [0; 4];
        results[0].read(&mut bytes).unwrap();
        assert_eq!(f32::from_le_bytes(bytes), 25_000.0 * value);
    }
}

fn floats(graph: &mut Graph, dims: &[usize]) -> Value {
    graph.input(Type::new(DType::F32, dims).unwrap())
}

/// `x` to the power of `exponent`, one factor at a time.
fn power(graph: &mut Graph, x: Value, exponent: usize) -> Value {
    let program = Program::single(Instruction::Binary(Binary::Mul, 0, 1));
    let op = Op::Map { shape: graph.type_of(x).shape, program };
    (1..exponent).fold(x, |product, _| graph.push(op.clone(), &[product, x], 0).unwrap()[0])
}

/// Runs it on inputs that are full of 2, 3 and so on, and checks that each output is full of its value.
fn check_outputs(executable: &Executable, wanted: &[f32]) {
    let graph = executable.plan().graph();
    let full = |value: Value, x: f32| bytes_of(&[x]).repeat(graph.type_of(value).shape.elements());
    let inputs: Vec<_> =
        graph.inputs().iter().zip(2u8..).map(|(&it, x)| full(it, x.into())).collect();
    let mut got: Vec<_> = graph.outputs().iter().map(|&it| full(it, 0.0)).collect();
    let mut outputs: Vec<_> = got.iter_mut().map(|bytes| Output::Host(bytes)).collect();
    executable.run(|position| Ok(Input::Host(&inputs[position])), &mut outputs, &mut None).unwrap();
    assert_eq!(got.len(), wanted.len());
    for ((got, &output), &x) in got.iter().zip(graph.outputs()).zip(wanted) {
        assert!(*got == full(output, x), "expected {x}, and got {:?}", &got[..4]);
    }
}

/// Each input's power is an output.
fn powers(sizes: &[usize], exponent: usize) -> Executable {
    let mut graph = Graph::default();
    for &size in sizes {
        let x = floats(&mut graph, &[size]);
        let result = power(&mut graph, x, exponent);
        graph.output(result);
    }
    Executable::new(gpu(), graph, &[]).unwrap()
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn small_branches_wait_neither_for_each_other_nor_for_a_large_one() {
    let executable = powers(&[3, 8192, 4, 5], 4);
    assert_eq!(executable.longest_chain(), 3);
    check_outputs(&executable, &[16.0, 81.0, 256.0, 625.0]);
}

/// The branches share no value, only the memory of their squares.
#[test]
#[ignore = "needs a GPU or the emulator"]
fn memory_is_reused_only_when_its_readers_have_ended() {
    let executable = powers(&[8192; 3], 3);
    assert_eq!(executable.plan().arena_bytes(), 8192 * size_of::<f32>());
    check_outputs(&executable, &[8.0, 27.0, 64.0]);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn with_exact_allocations_no_buffer_shares_or_has_a_byte_to_spare() {
    const NAME: &str = "plans::with_exact_allocations_no_buffer_shares_or_has_a_byte_to_spare";
    // The peak is that of the process, so this test must have one to itself.
    if std::env::var_os("EXACT_CHILD").is_none() {
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--ignored", "--exact", NAME])
            .envs([("EXACT_CHILD", "1"), ("BITGRAD_CUDA_EXACT", "1")])
            .output()
            .unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
    check_outputs(&powers(&[3, 1001], 5), &[32.0, 243.0]);
    // An input and four products of each size.
    assert_eq!(gpu().take_peak_bytes(), 5 * (3 + 1001) * size_of::<f32>());
}

/// Stands for two ranks with the same terms, and notes the first term of each call.
#[derive(Default)]
struct Twins(Mutex<Vec<(&'static str, f32)>>);

impl Sum for Twins {
    fn sum(&self, own: &[f32], total: &mut [f32]) -> Result<()> {
        self.0.lock().unwrap().push(("sum", own[0]));
        total.iter_mut().zip(own).for_each(|(total, own)| *total = 2.0 * own);
        Ok(())
    }

    fn start(&self, own: &[f32]) {
        self.0.lock().unwrap().push(("start", own[0]));
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn sums_start_early_where_a_product_can_run_beside_them_and_keep_their_order() {
    let (mut graph, twins) = (Graph::default(), Arc::new(Twins::default()));
    let x = floats(&mut graph, &[8, 8]);
    let [square, cube, fourth] = [2, 3, 4].map(|exponent| power(&mut graph, x, exponent));
    let dense = Op::Conv { conv: Conv::DENSE, epilogue: None };
    let product = graph.push(dense, &[x, x], 0).unwrap()[0];
    // The last is ready early, but behind a sum that is not.
    for own in [cube, square, product, fourth] {
        let total = graph.push(Op::AllReduce(Peers(twins.clone())), &[own], 0).unwrap()[0];
        let result = power(&mut graph, total, 2);
        graph.output(result);
    }
    check_outputs(&Executable::new(gpu(), graph, &[]).unwrap(), &[256.0, 64.0, 4096.0, 1024.0]);
    assert_eq!(
        *twins.0.lock().unwrap(),
        [("start", 8.0), ("start", 4.0), ("sum", 8.0), ("sum", 4.0), ("sum", 32.0), ("sum", 16.0)]
    );
}
