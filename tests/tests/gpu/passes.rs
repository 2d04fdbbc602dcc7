//! The passes for a GPU change no bit. Here they take sums of any size for large.

use bitgrad::layers::DepthwiseConv2d;
use bitgrad::prelude::*;
use bitgrad_autograd::internal::{self, Execution};
use bitgrad_cuda::Census;
use bitgrad_ir::passes::{GpuCosts, optimize_for_gpu};
use bitgrad_ir::{DType, Graph, Op};
use fastrand::Rng;

use crate::{batch, gpu, training_step};

fn repeating(graph: &mut Graph) {
    optimize_for_gpu(graph, &GpuCosts { least_bytes: 0, ..GpuCosts::of(90) });
}

fn storing(graph: &mut Graph) {
    optimize_for_gpu(graph, &GpuCosts { least_bytes: 0, binary_rate: 0, half_rate: 0 });
}

/// A float stem and a residual binary block, each with BatchNorm.
fn normalized_net(device: Device) -> (Vars, Sequential) {
    let mut vars = Vars::new(device, 5);
    let mut net = vars.scope("net");
    let stem =
        Conv2d::builder(net.scope("stem"), 3, 32, 3).strides(2).padding(Padding::Same).build();
    let conv = QuantConv2d::builder(net.scope("conv"), 32, 32, 3)
        .padding(Padding::Same)
        .use_bias(false)
        .build();
    let [first, second] = [0, 1].map(|index| BatchNorm::new(net.scope(index), 32));
    let model = Sequential::new()
        .then(stem)
        .then(first)
        .then(Residual::new(Sequential::new().then(conv).then(Activation::Relu).then(second)))
        .then(GlobalAveragePool2d::new())
        .then(Dense::new(net.scope("head"), 32, 3));
    (vars, model)
}

#[test]
fn a_step_that_repeats_its_products_has_the_bits_of_an_eager_one() {
    let (mut vars, model) = normalized_net(gpu());
    let step = training_step(&mut vars, model).precision(Precision::BF16);
    internal::with_passes(step, repeating).check_graph_matches_eager(&vars, &batch(64, 0)).unwrap();
}

#[test]
fn sums_are_repeated_for_each_pass_or_stored_as_halves() {
    let (mut vars, model) = normalized_net(Device::cpu());
    let step = training_step(&mut vars, model).precision(Precision::BF16);
    let trace = internal::pass(&step, &vars, &batch(64, 0), Execution::Captured).unwrap().trace;
    // The batch size of each binary convolution, and how many values of `f16` there are.
    let found = |passes: fn(&mut Graph)| {
        let mut graph = trace.as_ref().unwrap().graph.clone();
        passes(&mut graph);
        let convs = graph.nodes().iter().filter(|node| matches!(node.op, Op::Conv { .. }));
        let inputs = convs.map(|node| graph.type_of(node.operands[0]));
        let batches: Vec<_> =
            inputs.filter(|x| x.dtype == DType::Bit).map(|x| x.shape[0]).collect();
        let results = graph.nodes().iter().flat_map(|node| &node.results);
        (batches, results.filter(|&&value| graph.type_of(value).dtype == DType::F16).count())
    };
    assert_eq!(found(repeating), (vec![16, 64, 64, 64, 64], 0));
    assert_eq!(found(storing), (vec![16, 64], 1));
}

/// QuickNet's transition. Its blur is constant, so no gradient needs the pooled image.
#[test]
fn a_step_with_a_blur_pool_has_the_bits_of_an_eager_one() {
    let mut vars = Vars::new(gpu(), 5);
    let mut net = vars.scope("net");
    let stem = Conv2d::builder(net.scope("stem"), 3, 8, 3).padding(Padding::Same);
    let stem = stem.use_bias(false).build();
    let blur = DepthwiseConv2d::builder(net.scope("blur"), 8, 3).strides(2).padding(Padding::Same);
    let blur = blur.use_bias(false).trainable(false).build();
    let model = Sequential::new()
        .then(stem)
        .then(Activation::Relu)
        .then(MaxPool2d::new(2).strides(1))
        .then(blur)
        .then(GlobalAveragePool2d::new())
        .then(Dense::new(net.scope("head"), 8, 3));
    let (step, batch) = (training_step(&mut vars, model).precision(Precision::BF16), batch(5, 0));
    step.check_graph_matches_eager(&vars, &batch).unwrap();

    let trace = internal::pass(&step, &vars, &batch, Execution::Captured).unwrap().trace;
    let mut graph = trace.unwrap().graph;
    repeating(&mut graph);
    let launches = Census::of(90, graph, |_| false).unwrap().launches;
    let kernels = launches.iter().map(|launch| launch.source.name);
    let pools: Vec<_> = kernels.filter(|name| name.contains("pool")).collect();
    assert_eq!(pools, ["blur_pool", "blur_pool_grad"]);
}

/// Up to four products of any kind, with whatever may stand around a BatchNorm.
fn random_net(rng: &mut Rng, vars: &mut Vars) -> Sequential {
    let (mut net, mut model, mut inputs) = (vars.scope("net"), Sequential::new(), 3);
    for index in 0..rng.usize(1..5) {
        let (mut scope, mut block) = (net.scope(index), Sequential::new());
        let (outputs, size) = ([8, 32, 32, 33][rng.usize(..4)], [1, 3][rng.usize(..2)]);
        let (has_bias, stride) = (rng.bool(), [1, 1, 1, 2][rng.usize(..4)]);
        if rng.bool() {
            let conv = QuantConv2d::builder(scope.scope("conv"), inputs, outputs, size);
            block.push(conv.padding(Padding::Same).strides(stride).use_bias(has_bias).build());
        } else {
            let conv = Conv2d::builder(scope.scope("conv"), inputs, outputs, size);
            block.push(conv.padding(Padding::Same).strides(stride).use_bias(has_bias).build());
        }
        for place in 0..3 {
            match rng.usize(..6) {
                0 => block.push(Activation::Relu),
                1 => block.push(Activation::Tanh),
                2 => block.push(MaxPool2d::new(1)),
                3 | 4 => block.push(BatchNorm::new(scope.scope(place), outputs)),
                _ => {}
            }
        }
        if inputs == outputs && stride == 1 && rng.bool() {
            model.push(Residual::new(block));
        } else {
            model.push(block);
        }
        inputs = outputs;
    }
    model.then(GlobalAveragePool2d::new()).then(Dense::new(net.scope("head"), inputs, 3))
}

/// The passes give an ordinary graph, so the CPU, which is quicker, can check many.
#[test]
fn random_networks_keep_their_bits() {
    for seed in 0..60 {
        let (mut rng, mut vars) = (Rng::with_seed(seed), Vars::new(Device::cpu(), seed));
        let model = random_net(&mut rng, &mut vars);
        let precision = [Precision::F32, Precision::BF16, Precision::F16][seed as usize % 3];
        let step = training_step(&mut vars, model).precision(precision);
        let batch = batch([64, 64, 80, 70, 5][rng.usize(..5)], seed);
        let step = internal::with_passes(step, [repeating, storing][seed as usize % 2]);
        let checked = step.check_graph_matches_eager(&vars, &batch);
        checked.unwrap_or_else(|error| panic!("network {seed}: {error}"));
    }
}

#[test]
fn a_factor_is_rounded_before_its_max_pool_only_if_products_alone_read_it() {
    let vars = Vars::new(Device::cpu(), 0);
    let images = [Tensor::random_normal([2, 6, 6, 8], 0)];
    for (is_shown, pooled_type) in [(false, DType::F16), (true, DType::F32)] {
        let step = Step::eval(move |_, [x]| {
            let halves = x.max_pool(2, 1, Padding::Valid).cast(DType::F16);
            let weights = Tensor::random_normal([1, 1, 8, 8], 1).cast(DType::F16);
            let product = halves.conv(&weights, &Default::default());
            [product, if is_shown { halves } else { x.clone() }]
        });
        let mut step = internal::with_passes(step, repeating);
        step.check_graph_matches_eager(&vars, &images).unwrap();
        let compiled = internal::compiled(&mut step, &vars, &images).unwrap();
        let graph = compiled.executable.plan().graph();
        let pool = graph.nodes().iter().find(|node| matches!(node.op, Op::Pool(..))).unwrap();
        assert_eq!(graph.type_of(pool.results[0]).dtype, pooled_type);
    }
}
