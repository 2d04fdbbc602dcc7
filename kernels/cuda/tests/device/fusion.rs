//! Nodes that run as one task give the bits that they give one by one.

use std::collections::HashMap;

use bitgrad_cuda::{Census, Executable, Input, Output};
use bitgrad_ir::Binary::{Add, Mul, Sub};
use bitgrad_ir::DType::{self, BF16, Bit, Bool, F16, F32, I8};
use bitgrad_ir::Instruction::{Binary, Cast, Select};
use bitgrad_ir::Output::{ColumnSum, Store};
use bitgrad_ir::{Axis, Conv, Fill, Graph, Op, Pooling, Program, Shape, Value, Window};
use fastrand::Rng;

use crate::support::{Data, gpu, on_gpu};
use crate::table::products::square;

/// A graph, and the values that each of its ops gives by itself.
struct Model {
    rng: Rng,
    graph: Graph,
    values: HashMap<Value, Data>,
}

impl Model {
    fn new() -> Self {
        Self { rng: Rng::with_seed(1), graph: Graph::default(), values: HashMap::new() }
    }

    fn input(&mut self, dtype: DType, dims: &[usize]) -> Value {
        let data = Data::random(&mut self.rng, dtype, dims);
        self.given(data)
    }

    fn given(&mut self, data: Data) -> Value {
        let value = self.graph.input(data.ty);
        self.values.insert(value, data);
        value
    }

    fn push(&mut self, op: Op, operands: &[Value]) -> Vec<Value> {
        let copy = |value| {
            let Data { ty, bytes } = &self.values[value];
            Data { ty: *ty, bytes: bitgrad_cpu::Buffer::copy_of(bytes).unwrap() }
        };
        let data = on_gpu(gpu(), &op, &operands.iter().map(copy).collect::<Vec<_>>()).unwrap();
        let results = self.graph.push(op, operands, 0).unwrap();
        self.values.extend(results.iter().copied().zip(data));
        results
    }

    fn output(&mut self, op: Op, operands: &[Value]) {
        self.push(op, operands).into_iter().for_each(|result| self.graph.output(result));
    }

    fn conv(&mut self, conv: Conv, dtype: DType, input: &[usize], outputs: usize) -> Value {
        let weights = conv.weights(input[input.len() - 1], outputs).unwrap();
        let factors = [self.input(dtype, input), self.input(dtype, &weights)];
        self.push(Op::Conv { conv, epilogue: None }, &factors)[0]
    }

    /// BatchNorm's first pass, which also stores its input.
    fn statistics(&mut self, x: Value) {
        let shape = self.graph.type_of(x).shape;
        let guess = self.input(F32, &[shape.columns()]);
        let instructions = vec![Cast(F32, 1), Binary(Sub, 2, 0), Binary(Mul, 3, 3), Cast(F16, 3)];
        let outputs = vec![ColumnSum(3), Store(5), ColumnSum(4)];
        let program = Program { inputs: 2, instructions, outputs };
        self.output(Op::Map { shape, program }, &[guess, x]);
    }

    /// What a clipped sign and a residual connection do to a gradient.
    fn clip_and_add(&mut self, dx: Value) {
        let shape = self.graph.type_of(dx).shape;
        let others = [self.input(Bool, &shape), self.input(BF16, &[]), self.input(BF16, &shape)];
        let instructions = vec![Cast(BF16, 3), Select(0, 4, 1), Binary(Add, 5, 2)];
        let program = Program { inputs: 4, instructions, outputs: vec![Store(6)] };
        self.output(Op::Map { shape, program }, &[&others[..], &[dx]].concat());
    }

    /// A max pool and a depthwise convolution, over an image with many ties and a few NaN. It gives the
    /// pooled image, and the gradient of the input.
    fn blur_pool(&mut self, dtypes: [DType; 2], dims: &[usize], axes: [&[Axis]; 2]) -> [Value; 2] {
        let ([dtype, weights], input) = (dtypes, Shape::new(dims).unwrap());
        let [window, blur] = axes.map(|axes| Window::new(axes).unwrap());
        let (channels, rng) = (input.columns(), &mut self.rng);
        let conv = Conv { window: blur, groups: channels, fill: Fill::Zero };
        let cell =
            || if rng.usize(..200) == 0 { f64::NAN } else { rng.usize(..7) as f64 / 3.0 - 1.0 };
        let x = Data::from_fn(dtype, dims, cell);
        let x = self.given(x);
        let weights = self.input(weights, &conv.weights(channels, channels).unwrap());
        let rounding = (dtype != F32).then(|| Program::single(Cast(dtype, 0)));

        let pooled = self.push(Op::Pool(Pooling::MaxWithTap, window), &[x]);
        let y = self.push(Op::Conv { conv, epilogue: rounding.clone() }, &[pooled[0], weights])[0];
        [y, pooled[1]].into_iter().for_each(|value| self.graph.output(value));
        let [shape, output] = [pooled[0], y].map(|value| self.graph.type_of(value).shape);
        let dy = self.input(dtype, &output);
        let mut share = self.push(Op::ConvInputGrad { conv, input: shape }, &[dy, weights]);
        if let Some(program) = rounding {
            share = self.push(Op::Map { shape, program }, &share);
        }
        [pooled[0], self.push(Op::PoolGrad { window, input }, &[share[0], pooled[1]])[0]]
    }

    /// Runs the whole graph, and returns the names of its kernels.
    #[track_caller]
    fn check(self) -> Vec<&'static str> {
        let Self { graph, values, .. } = self;
        let executable = Executable::new(gpu(), graph.clone(), &[]).unwrap();
        let wanted: Vec<&[u8]> = graph.outputs().iter().map(|it| &*values[it].bytes).collect();
        let mut got: Vec<Vec<u8>> = wanted.iter().map(|bytes| vec![0xFF; bytes.len()]).collect();
        let mut outputs: Vec<_> = got.iter_mut().map(|bytes| Output::Host(bytes)).collect();
        let input = |position: usize| Ok(Input::Host(&values[&graph.inputs()[position]].bytes));
        executable.run(input, &mut outputs, &mut None).unwrap();
        for (position, (got, wanted)) in got.iter().zip(wanted).enumerate() {
            assert!(got == wanted, "output {position} differs in\n{graph}");
        }
        let census = Census::of(gpu().architecture(), graph, |_| false).unwrap();
        census.launches.iter().map(|launch| launch.source.name).collect()
    }
}

fn count(kernels: &[&str], name: &str) -> usize {
    kernels.iter().filter(|kernel| **kernel == name).count()
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn column_sums_have_the_same_bits_in_an_epilogue_as_in_a_map() {
    // Rows that end inside a band, and columns that end inside a tile or a run.
    let layers: [(DType, &[usize], usize, usize); 10] = [
        (Bit, &[5, 9, 9, 32], 72, 1),
        (Bit, &[1, 3, 3, 32], 8, 1),
        (Bit, &[2, 9, 9, 64], 64, 2),
        (I8, &[3, 9, 9, 16], 72, 1),
        (BF16, &[5, 9, 9, 8], 16, 1),
        (BF16, &[7, 9, 9, 3], 16, 1),
        (F32, &[3, 9, 9, 3], 72, 1),
        (BF16, &[7, 9, 9, 24], 24, 24),
        (F32, &[3, 9, 9, 8], 37, 1),
        (F32, &[3, 9, 9, 16], 16, 2),
    ];
    for (dtype, input, outputs, groups) in layers {
        let mut model = Model::new();
        let x = model.conv(square(3, 1, input[1], groups, Fill::Zero), dtype, input, outputs);
        model.statistics(x);
        let kernels = model.check();
        assert_eq!(count(&kernels, "map_with_sums"), 0, "{dtype} {input:?}: {kernels:?}");
    }
}

/// The product's slabs are too many for one launch to add, and the map's are not.
#[test]
#[ignore = "needs a GPU or the emulator"]
fn long_column_sums_have_the_same_bits_in_slabs_of_any_height() {
    let mut model = Model::new();
    let x = model.conv(Conv::DENSE, F32, &[66_001, 1], 3);
    model.statistics(x);
    assert_eq!(count(&model.check(), "add_slabs"), 2);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn a_gradient_is_not_stored_for_the_map_behind_it() {
    let input = Shape::new(&[2, 7, 7, 32]).unwrap();
    for (stride, groups, dtype) in [(1, 1, Bit), (2, 1, BF16), (2, 32, BF16)] {
        let (mut model, conv) = (Model::new(), square(3, stride, 7, groups, Fill::Zero));
        let weights = conv.weights(32, 32).unwrap();
        let dy = model.input(BF16, &conv.output(&input, &weights).unwrap());
        let weights = model.input(dtype, &weights);
        let dx = model.push(Op::ConvInputGrad { conv, input }, &[dy, weights]);
        model.clip_and_add(dx[0]);
        assert_eq!(count(&model.check(), "map"), 0, "stride {stride}, {groups} groups");
    }
    let (mut model, window) = (Model::new(), square(3, 2, 7, 1, Fill::Zero).window);
    let dy = model.input(BF16, &[2, 4, 4, 32]);
    let dx = model.push(Op::PoolGrad { window, input }, &[dy]);
    model.clip_and_add(dx[0]);
    assert_eq!(model.check(), ["pool_grad"]);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn an_input_gradient_adds_up_columns_unless_it_has_phases() {
    let input = Shape::new(&[3, 7, 7, 32]).unwrap();
    for (stride, maps) in [(1, 0), (2, 1)] {
        let (mut model, conv) = (Model::new(), square(3, stride, 7, 1, Fill::Zero));
        let dy = model.input(BF16, &[3, 7usize.div_ceil(stride), 7usize.div_ceil(stride), 32]);
        let weights = model.input(Bit, &[3, 3, 32, 32]);
        let dx = model.push(Op::ConvInputGrad { conv, input }, &[dy, weights]);
        model.statistics(dx[0]);
        assert_eq!(count(&model.check(), "map_with_sums"), maps);
    }
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn a_result_that_another_node_reads_is_stored() {
    let mut model = Model::new();
    let x = model.conv(square(3, 1, 3, 1, Fill::Zero), Bit, &[1, 3, 3, 32], 8);
    model.statistics(x);
    model.output(Op::Slice { axis: 1, start: 1, step: 1, len: 2 }, &[x]);
    assert_eq!(count(&model.check(), "map_with_sums"), 0);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn weights_are_packed_once_for_all_their_products() {
    let (mut model, conv) = (Model::new(), square(3, 1, 5, 1, Fill::Zero));
    let signs = Op::Map {
        shape: Shape::new(&[3, 3, 32, 32]).unwrap(),
        program: Program::single(Cast(Bit, 0)),
    };
    let weights = [(); 2].map(|()| {
        let latent = model.input(F32, &[3, 3, 32, 32]);
        model.push(signs.clone(), &[latent])[0]
    });
    // Each result is large enough to take the place of packed weights that were let go too early.
    let mut x = model.input(Bit, &[2, 5, 5, 32]);
    for turn in [0, 1, 0, 1, 0] {
        let sums = model.push(Op::Conv { conv, epilogue: None }, &[x, weights[turn]]);
        let shape = model.graph.type_of(sums[0]).shape;
        let rows = model.push(Op::Slice { axis: 0, start: 0, step: 1, len: 2 }, &sums);
        x = model.push(Op::Map { shape, program: Program::single(Cast(Bit, 0)) }, &rows)[0];
    }
    model.graph.output(x);
    let kernels = model.check();
    assert_eq!([count(&kernels, "packed_conv"), count(&kernels, "pack_weights")], [5, 2]);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn a_map_behind_a_pool_gets_rounded_values() {
    for kind in [Pooling::Max, Pooling::Average] {
        let mut model = Model::new();
        let x = model.input(F16, &[5, 9, 9, 20]);
        let pooled = model.push(Op::Pool(kind, square(3, 1, 9, 1, Fill::Zero).window), &[x]);
        model.statistics(pooled[0]);
        assert_eq!(model.check(), ["pool", "add_slabs"]);
    }
}

const PAIR: Axis = Axis { size: 2, ..Axis::UNIT };

/// With `same` padding, over so many pooled cells.
fn blur(size: usize, stride: usize, cells: usize) -> Axis {
    Axis { size, stride, ..Axis::UNIT }.padded_same(cells)
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn a_blur_pool_stores_neither_its_pooled_image_nor_the_gradient_of_that() {
    let mut model = Model::new();
    let axes = [&[PAIR; 2][..], &[blur(3, 2, 7), blur(3, 2, 8)]];
    let [_, dx] = model.blur_pool([BF16; 2], &[3, 8, 9, 24], axes);
    model.clip_and_add(dx);
    assert_eq!(model.check(), ["blur_pool", "blur_pool_grad"]);

    let (unit, triple) = (Axis::UNIT, Axis { size: 3, ..Axis::UNIT });
    let check = |dtypes, dims: &[usize], pool: &[Axis], blur: &[Axis]| {
        let mut model = Model::new();
        let [_, dx] = model.blur_pool(dtypes, dims, [pool, blur]);
        model.graph.output(dx);
        assert_eq!(model.check(), ["blur_pool", "blur_pool_grad"], "{dims:?}");
    };
    check([F32; 2], &[2, 13, 8], &[triple], &[blur(5, 2, 11)]);
    check([F16, Bit], &[2, 11, 8], &[PAIR], &[Axis { before: 1, after: 9, ..blur(4, 3, 10) }]);
    check([F32; 2], &[1, 4, 3, 6, 8], &[PAIR, PAIR, unit], &[blur(2, 2, 3), unit, blur(3, 2, 6)]);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn a_pool_and_a_blur_run_apart_if_one_kernel_would_leave_something_out() {
    let dims = &[2, 9, 8];
    // A padded pool, a last pooled cell that no window covers, and a stride that skips cells.
    let valid = Axis { size: 3, stride: 2, ..Axis::UNIT };
    for [pool, blur] in [[PAIR.padded_same(9), blur(3, 2, 9)], [PAIR, valid], [PAIR, blur(1, 2, 8)]]
    {
        let mut model = Model::new();
        let [_, dx] = model.blur_pool([F32; 2], dims, [&[pool], &[blur]]);
        model.graph.output(dx);
        assert_eq!(model.check(), ["pool", "depthwise", "depthwise", "pool_grad"]);
    }
    // Another reader of the pooled image, and column sums of the gradient.
    let mut model = Model::new();
    let [pooled, dx] = model.blur_pool([F32; 2], dims, [&[PAIR], &[blur(3, 2, 8)]]);
    model.graph.output(pooled);
    model.statistics(dx);
    assert_eq!(model.check(), ["pool", "depthwise", "depthwise", "pool_grad"]);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn small_maps_share_a_launch_unless_one_needs_another() {
    let mut model = Model::new();
    let shapes: [(DType, &[usize]); 5] =
        [(F32, &[3]), (F32, &[300, 72]), (BF16, &[40, 8]), (F32, &[200, 64]), (F32, &[1000])];
    for (dtype, dims) in shapes {
        let x = model.input(dtype, dims);
        model.statistics(x);
    }
    model.statistics(model.graph.outputs()[0]);
    assert_eq!(model.check(), ["together", "together", "map_with_sums"]);
}

#[test]
#[ignore = "needs a GPU or the emulator"]
fn small_maps_take_another_launch_when_their_arguments_do_not_fit() {
    let mut model = Model::new();
    for _ in 0..50 {
        let x = model.input(F32, &[3]);
        model.statistics(x);
    }
    assert_eq!(model.check(), ["together"; 2]);
}
