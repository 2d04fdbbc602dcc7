//! Whole graphs: a plan gives the bits that its ops give one by one, however it was optimized.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bitgrad_cpu::{Buffer, Cpu, Executable, Fault, Isa, NodeFault};
use bitgrad_ir::DType::{Bit, F32, F64, I32};
use bitgrad_ir::passes::optimize;
use bitgrad_ir::{
    Axis, Conv, DType, Fill, Graph, Instruction, Op, Output, Pooling, Program, Reduction, Shape,
    Type, Value, Window,
};
use fastrand::Rng;
use rayon::ThreadPoolBuilder;

use crate::map::random_program;
use crate::support::{Data, Pick, assert_matches, in_pool, run};

fn same_3x3() -> Conv {
    let window = Window::new(&[Axis { size: 3, ..Axis::UNIT }.padded_same(3); 2]).unwrap();
    Conv { window, groups: 1, fill: Fill::Zero }
}

/// A graph, and the bytes of its inputs.
#[derive(Default)]
struct Model {
    graph: Graph,
    inputs: Vec<Data>,
}

impl Model {
    fn input(&mut self, data: Data) -> Value {
        let value = self.graph.input(data.ty);
        self.inputs.push(data);
        value
    }

    fn push(&mut self, op: Op, operands: &[Value]) -> Vec<Value> {
        self.graph.push(op, operands, 0).unwrap()
    }

    fn cast(&mut self, dtype: DType, x: Value) -> Value {
        let Type { dtype: from, shape } = self.graph.type_of(x);
        let program = Program::single(Instruction::Cast(dtype, 0));
        if from == dtype { x } else { self.push(Op::Map { shape, program }, &[x])[0] }
    }

    fn weights(&mut self, rng: &mut Rng, dtype: DType, channels: usize) -> Value {
        self.input(Data::random(rng, dtype, &[3, 3, channels, channels]))
    }

    fn convolve(&mut self, rng: &mut Rng, [input, weights]: [DType; 2], x: Value) -> Value {
        let channels = self.graph.type_of(x).shape.columns();
        let factors = [self.cast(input, x), self.weights(rng, weights, channels)];
        self.push(Op::Conv { conv: same_3x3(), epilogue: None }, &factors)[0]
    }

    /// Ops of every kind, each on one of the latest images.
    fn random(rng: &mut Rng, dims: [usize; 4], steps: usize) -> Self {
        let mut model = Self::default();
        let mut images = vec![model.input(Data::random(rng, F32, &dims))];
        for _ in 0..steps {
            let x = rng.pick(&images[images.len().saturating_sub(3)..]);
            let (other, kind) = (rng.pick(&images), rng.usize(0..=17));
            let new = model.grow(rng, kind, x, other);
            images.extend(new);
        }
        let last = images[images.len() - 1];
        [last, rng.pick(&images), rng.pick(&images)]
            .into_iter()
            .for_each(|y| model.graph.output(y));
        model
    }

    /// New values in the shape of `x`.
    fn grow(&mut self, rng: &mut Rng, kind: usize, x: Value, other: Value) -> Vec<Value> {
        let shape = self.graph.type_of(x).shape;
        let channels = shape.columns();
        let conv @ Conv { window, .. } = same_3x3();
        let floats = self.cast(F32, x);
        let operand = match kind {
            0 => return vec![self.convolve(rng, [F32, F32], x)],
            1 => return vec![self.convolve(rng, [Bit, Bit], x)],
            2 => {
                let factors = [floats, self.weights(rng, Bit, channels)];
                return self.push(Op::ConvInputGrad { conv, input: shape }, &factors);
            }
            3 => {
                let signs = self.cast(Bit, other);
                let gradient = self.push(Op::ConvWeightGrad(conv), &[signs, floats])[0];
                return self.push(Op::Conv { conv, epilogue: None }, &[floats, gradient]);
            }
            4 => {
                let pooled = self.push(Op::Pool(Pooling::MaxWithTap, window), &[floats]);
                let gradient = self.push(Op::PoolGrad { window, input: shape }, &pooled)[0];
                return vec![self.cast(Bit, pooled[0]), gradient];
            }
            5 => {
                let pooled = self.push(Op::Pool(Pooling::Max, window), &[floats])[0];
                return vec![self.cast(Bit, pooled)];
            }
            6 => {
                let flat = self.push(Op::Reshape(Shape::new(&[shape.elements()]).unwrap()), &[x]);
                let flat = self.cast(rng.pick(&[Bit, F32]), flat[0]);
                return self.push(Op::Reshape(shape), &[flat]);
            }
            7 => {
                let turned = self.push(Op::Permute(vec![0, 2, 1, 3]), &[x])[0];
                let joined = self.push(Op::Concat(3), &[x, turned]);
                return self.push(Op::Slice { axis: 3, start: 1, step: 2, len: channels }, &joined);
            }
            8 => {
                let order = Data::from_fn(I32, &[shape[1]], || rng.usize(0..shape[1]) as f64);
                let order = self.input(order);
                let picked = self.push(Op::Gather { axis: 1, batch: 0 }, &[floats, order])[0];
                return self
                    .push(Op::ScatterAdd { axis: 1, batch: 0, size: shape[1] }, &[picked, order]);
            }
            9 => self.push(Op::Reduce { kind: Reduction::Sum, start: 1, end: 3 }, &[floats])[0],
            10 | 11 => self.push(Op::Map { shape, program: Program::column_sum() }, &[floats])[0],
            12 => {
                let key = self.input(Data::random(rng, I32, &[4]));
                self.push(Op::Random { shape, stream: 0 }, &[key])[0]
            }
            13 => self.input(Data::random(rng, F32, &[channels])),
            _ => other,
        };
        let (operands, length) = ([x, operand], rng.usize(1..=3));
        let mut program = random_program(rng, &self.graph.types_of(&operands), length);
        program.outputs.truncate(2);
        self.push(Op::Map { shape, program }, &operands)
    }

    fn run_op_by_op(&self, cpu: Cpu) -> Vec<Data> {
        let copy = |data: &Data| Data { ty: data.ty, bytes: Buffer::copy_of(&data.bytes).unwrap() };
        let inputs = self.graph.inputs().iter().copied().zip(self.inputs.iter().map(copy));
        let mut values: HashMap<Value, Data> = inputs.collect();
        for node in self.graph.nodes() {
            let operands: Vec<_> = node.operands.iter().map(|value| copy(&values[value])).collect();
            values.extend(node.results.iter().copied().zip(run(cpu, &node.op, &operands, false).1));
        }
        self.graph.outputs().iter().map(|value| copy(&values[value])).collect()
    }

    /// Optimized, with every input but the first as a constant if asked.
    fn compile(&self, cpu: Cpu, constant: bool) -> Compiled<'_> {
        let mut graph = self.graph.clone();
        optimize(&mut graph);
        let inputs = self.inputs.iter().enumerate();
        let constants: Vec<_> =
            inputs.map(|(at, data)| (constant && at > 0).then_some(&*data.bytes)).collect();
        let executable = Executable::new(cpu, graph, &constants).unwrap();
        let garbage = |len| Buffer::copy_of(&vec![0xFF; len]).unwrap();
        let types = self.graph.types_of(self.graph.outputs());
        let outputs = types.iter().map(|ty| garbage(ty.bytes())).collect();
        Compiled {
            model: self,
            workspace: garbage(executable.workspace_bytes()),
            executable,
            outputs,
        }
    }
}

struct Compiled<'a> {
    model: &'a Model,
    executable: Executable,
    outputs: Vec<Buffer>,
    workspace: Buffer,
}

impl Compiled<'_> {
    fn run(&mut self) -> Result<(), NodeFault> {
        let inputs = &self.model.inputs;
        self.executable.run(&|at| &inputs[at].bytes, &mut self.outputs, &mut self.workspace)
    }

    fn results(mut self) -> Vec<Data> {
        in_pool(|| self.run()).unwrap();
        let types = self.model.graph.types_of(self.model.graph.outputs());
        types.into_iter().zip(self.outputs).map(|(ty, bytes)| Data { ty, bytes }).collect()
    }
}

#[test]
fn optimized_plans_give_the_bits_of_their_ops() {
    let (rng, cpus) = (&mut Rng::with_seed(1), Cpu::all().collect::<Vec<_>>());
    let mut epilogues = 0;
    for _ in 0..200 {
        let cpu = rng.pick(&cpus);
        let channels = if cpu.isa() == Isa::Reference { 9 } else { rng.pick(&[3, 16, 33, 64, 96]) };
        let side = rng.usize(1..=5);
        let model = Model::random(rng, [2, side, side, channels], 12);
        let compiled = model.compile(cpu.with_threads(rng.usize(1..=3)), rng.bool());
        let nodes = compiled.executable.plan().graph().nodes().iter();
        epilogues +=
            nodes.filter(|node| matches!(node.op, Op::Conv { epilogue: Some(_), .. })).count();
        let context = || format!("{cpu:?}\n{}", model.graph);
        assert_matches(&compiled.results(), &model.run_op_by_op(cpu), 0.0, &context);
    }
    assert!(epilogues > 20, "only {epilogues} epilogues were fused");
}

#[test]
fn results_that_overwrite_their_operands_give_the_same_bits() {
    let (rng, cpus) = (&mut Rng::with_seed(4), Cpu::all().collect::<Vec<_>>());
    let [mut in_maps, mut in_epilogues] = [0; 2];
    for _ in 0..300 {
        let (cpu, mut model) = (rng.pick(&cpus), Model::default());
        let channels = if cpu.isa() == Isa::Reference { 9 } else { rng.pick(&[3, 16, 33, 64, 96]) };
        let (side, dtype) = (rng.usize(1..=9), rng.pick(&[F32, F32, DType::F16, I32]));
        let mut inputs = [dtype, dtype, F32]
            .map(|dtype| model.input(Data::random(rng, dtype, &[2, side, side, channels])));
        // No map fuses with a permutation, so its operands and results lie in the arena.
        let turn = |model: &mut Model, x| model.push(Op::Permute(vec![0, 2, 1, 3]), &[x])[0];
        inputs = inputs.map(|x| turn(&mut model, x));
        let (shape, [a, b, x]) = (model.graph.type_of(inputs[0]).shape, inputs);
        let first = match rng.usize(0..=3) {
            0 => model.convolve(rng, [F32, F32], x),
            1 => model.convolve(rng, [Bit, Bit], x),
            2 => model.convolve(rng, [F32, Bit], x),
            _ => x,
        };
        let (operands, length) = ([first, a, b], rng.usize(1..=6));
        let mut program = random_program(rng, &model.graph.types_of(&operands), length);
        program.outputs.retain(|output| matches!(output, Output::Store(_)));
        program.outputs.push(Output::Store(operands.len() + rng.usize(0..length)));
        for result in model.push(Op::Map { shape, program }, &operands) {
            let result = turn(&mut model, result);
            model.graph.output(result);
        }
        let compiled = model.compile(cpu.with_threads(rng.usize(1..=3)), rng.bool());
        let plan = compiled.executable.plan();
        for node in plan.graph().nodes().iter().filter(|node| !plan.graph().is_view(node)) {
            let count = if node.op.is_product() { &mut in_epilogues } else { &mut in_maps };
            *count += plan.in_place_results(node).iter().flatten().count();
        }
        let context = || format!("{cpu:?}\n{}", model.graph);
        assert_matches(&compiled.results(), &model.run_op_by_op(cpu), 0.0, &context);
    }
    assert!(in_maps > 20 && in_epilogues > 20, "{in_maps} and {in_epilogues} in-place results");
}

#[test]
fn large_images_go_through_windows_in_bands_with_the_same_bits() {
    let (rng, mut chained) = (&mut Rng::with_seed(5), 0);
    let cpus: Vec<_> =
        Cpu::all().filter(|cpu| matches!(cpu.isa(), Isa::Avx2 | Isa::Avx512 | Isa::Neon)).collect();
    for round in 0..if cpus.is_empty() { 0 } else { 40 } {
        let (cpu, mut model) = (rng.pick(&cpus), Model::default());
        let dims = [rng.usize(1..=2), rng.usize(70..=110), rng.usize(60..=70), rng.pick(&[33, 64])];
        let mut x = model.input(Data::random(rng, F32, &dims));
        for stage in 0..rng.usize(2..=4) {
            let (kind, channels) = (rng.usize(0..=4), model.graph.type_of(x).shape.columns());
            let (size, dilation) = (rng.usize(1..=4), if kind < 2 { 1 } else { rng.usize(1..=2) });
            let [before, after] = [rng.usize(0..size), rng.usize(0..size)];
            let stride = if stage == 0 { 1 } else { rng.usize(1..=3) };
            let across = Axis { size: 2, ..Axis::UNIT };
            let window =
                Window::new(&[Axis { size, stride, dilation, before, after }, across]).unwrap();
            let (dtype, groups, outputs) = match kind {
                0 | 1 => {
                    x = model.push(Op::Pool([Pooling::Max, Pooling::Average][kind], window), &[x])
                        [0];
                    continue;
                }
                2 if stage == 0 => (Bit, 1, 64),
                2 | 3 => (F32, channels, channels),
                _ => (F32, 1, 20),
            };
            let conv = Conv { window, groups, fill: Fill::Zero };
            let weights =
                model.input(Data::random(rng, dtype, &conv.weights(channels, outputs).unwrap()));
            let factors = [model.cast(dtype, x), weights];
            x = model.push(Op::Conv { conv, epilogue: None }, &factors)[0];
            let shape = model.graph.type_of(x).shape;
            let term = model.input(Data::random(rng, F32, &shape[round % 2 * 3..]));
            let program = Program::single(Instruction::Binary(bitgrad_ir::Binary::Add, 0, 1));
            x = model.push(Op::Map { shape, program }, &[x, term])[0];
        }
        let signs = model.cast(Bit, x);
        [x, signs].into_iter().for_each(|y| model.graph.output(y));
        let compiled = model.compile(cpu.with_threads(rng.usize(1..=3)), true);
        let unchained = model.compile(cpu.compact(), true).executable.plan().arena_bytes();
        chained += usize::from(compiled.executable.plan().arena_bytes() < unchained / 2);
        let context = || format!("{cpu:?}\n{}", model.graph);
        assert_matches(&compiled.results(), &model.run_op_by_op(cpu), 0.0, &context);
    }
    assert!(cpus.is_empty() || chained >= 10, "only {chained} graphs ran in bands");
}

/// As in BatchNorm: a sample and two passes read the sums, with or without a ReLU.
#[test]
fn large_sums_of_bits_are_stored_as_halves_only_where_that_is_exact() {
    let (rng, rows) = (&mut Rng::with_seed(9), 2048);
    for (depth, has_relu, is_narrow) in
        [(4096, true, true), (2047, false, true), (4098, false, false), (2049, true, false)]
    {
        // Both factors are +1 throughout, but for a few rows. So most sums are the largest there is.
        let mut model = Model::default();
        let factors = [[rows, depth], [depth, 256]].map(|dims| {
            let ty = Type::new(Bit, &dims).unwrap();
            let mut bytes = Buffer::zeroed(ty.bytes()).unwrap();
            let some = Data::random(rng, Bit, &[if dims[0] == rows { 40 } else { 1 }, dims[1]]);
            bytes[..some.bytes.len()].copy_from_slice(&some.bytes);
            model.input(Data { ty, bytes })
        });
        let mut x = model.push(Op::Conv { conv: Conv::DENSE, epilogue: None }, &factors)[0];
        let shape = model.graph.type_of(x).shape;
        let binary = |f| Op::Map { shape, program: Program::single(Instruction::Binary(f, 0, 1)) };
        if has_relu {
            let floor = model.input(Data::new(F32, &[], &[0.1]));
            x = model.push(binary(bitgrad_ir::Binary::Max), &[x, floor])[0];
        }
        let sample = model.push(Op::Slice { axis: 0, start: 0, step: 9, len: 16 }, &[x]);
        let guess = model.push(Op::Reduce { kind: Reduction::Sum, start: 0, end: 1 }, &sample)[0];
        let shifted = model.push(binary(bitgrad_ir::Binary::Sub), &[x, guess]);
        let sums = model.push(Op::Map { shape, program: Program::column_sum() }, &shifted)[0];
        let y = model.push(binary(bitgrad_ir::Binary::Mul), &[x, sums])[0];
        model.graph.output(y);

        let compiled = model.compile(Cpu::best(), false);
        let graph = compiled.executable.plan().graph();
        let stored = graph.type_of(graph.nodes()[0].results[0]).dtype;
        assert_eq!(stored == DType::F16, is_narrow, "{graph}");
        assert_matches(&compiled.results(), &model.run_op_by_op(Cpu::best()), 0.0, &|| {
            depth.to_string()
        });
    }
}

#[test]
fn a_cast_to_f64_changes_no_product_or_sum_beside_it() {
    let (rng, mut model) = (&mut Rng::with_seed(2), Model::default());
    let factors = [[200, 70], [70, 9]].map(|dims| model.input(Data::random(rng, F32, &dims)));
    let product = model.push(Op::Conv { conv: Conv::DENSE, epilogue: None }, &factors)[0];
    let shape = model.inputs[0].ty.shape;
    let sums = model.push(Op::Map { shape, program: Program::column_sum() }, &factors[..1])[0];
    for output in [sums, model.cast(F64, factors[0]), model.cast(F64, product)] {
        model.graph.output(output);
    }
    let got = model.compile(Cpu::best(), false).results();
    assert_matches(&got, &model.run_op_by_op(Cpu::best()), 0.0, &String::new);
}

#[test]
fn faults_name_their_node_and_buffers_that_do_not_fit_are_refused() {
    let mut model = Model::default();
    let x = model.input(Data::new(F32, &[2], &[1.0, 2.0]));
    let indices = model.input(Data::new(F32, &[1], &[2.0]));
    let indices = model.cast(I32, indices);
    let picked = model.push(Op::Gather { axis: 0, batch: 0 }, &[x, indices])[0];
    model.graph.output(picked);
    let failure = |node, fault| Err(NodeFault { node, fault });
    let compile = || model.compile(Cpu::best().with_threads(2), false);
    assert_eq!(compile().run(), failure(Some(1), Fault::IndexOutOfRange { index: 2, size: 2 }));

    let refused = failure(None, Fault::BadBuffer);
    assert_eq!(Compiled { workspace: Buffer::default(), ..compile() }.run(), refused);
    assert_eq!(Compiled { outputs: vec![], ..compile() }.run(), refused);
    assert_eq!(Compiled { outputs: vec![Buffer::zeroed(8).unwrap()], ..compile() }.run(), refused);
    let Compiled { executable, mut outputs, mut workspace, .. } = compile();
    let empty_inputs = executable.run(&|_| &[], &mut outputs, &mut workspace);
    assert_eq!(empty_inputs, failure(Some(0), Fault::BadBuffer));
}

/// Counts the allocations of the threads that ask for it.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_COUNTED: Cell<bool> = const { Cell::new(false) };
}

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(IS_COUNTED.get().into(), SeqCst);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn a_run_allocates_nothing_on_any_thread() {
    let (rng, mut model) = (&mut Rng::with_seed(3), Model::default());
    let x = model.input(Data::random(rng, F32, &[2, 18, 18, 64]));
    for kind in 0..15 {
        model.grow(rng, kind, x, x).into_iter().for_each(|y| model.graph.output(y));
    }
    let pool = ThreadPoolBuilder::new().num_threads(3).build().unwrap();
    let allocations = |compiled: &mut Compiled| {
        pool.install(|| {
            // Rayon allocates when a thread first steals.
            rayon::broadcast(|_| (rayon::yield_now(), IS_COUNTED.set(true)));
            let before = ALLOCATIONS.load(SeqCst);
            compiled.run().unwrap();
            ALLOCATIONS.load(SeqCst) - before
        })
    };
    for cpu in Cpu::all().filter(|cpu| cpu.isa() != Isa::Reference) {
        for threads in [1, 3] {
            let count = allocations(&mut model.compile(cpu.with_threads(threads), false));
            assert_eq!(count, 0, "on {threads} threads of {cpu:?}");
        }
    }
    let small = Model::random(rng, [1, 1, 1, 1], 3);
    assert!(allocations(&mut small.compile(Cpu::new(Isa::Reference).unwrap(), false)) > 0);
}

#[test]
fn only_nodes_that_are_alike_share_a_kernel() {
    let (rng, mut model) = (&mut Rng::with_seed(11), Model::default());
    for (from, to, columns) in [(F32, I32, 40), (F32, Bit, 40), (I32, Bit, 40), (F32, I32, 41)] {
        for _ in 0..3 {
            let x = model.input(Data::random(rng, from, &[2, columns]));
            let y = model.cast(to, x);
            model.graph.output(y);
        }
    }
    let (cpu, mut kernels) = (Cpu::best(), 0);
    let count = &mut |_: &Graph, _: &_| {
        kernels += 1;
        Ok::<_, Fault>(())
    };
    let executable = Executable::admitting(cpu, model.graph.clone(), &[], &[], count).unwrap();
    assert_eq!(kernels, 4);

    let want = model.run_op_by_op(cpu);
    let zeroed = |len| Buffer::zeroed(len).unwrap();
    let mut got: Vec<_> = want.iter().map(|data| zeroed(data.bytes.len())).collect();
    let workspace = &mut zeroed(executable.workspace_bytes());
    executable.run(&|at| &model.inputs[at].bytes, &mut got, workspace).unwrap();
    assert!(got.iter().zip(&want).all(|(got, want)| **got == *want.bytes));
}
