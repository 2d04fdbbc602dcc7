//! Ten times the job takes about ten times the work. `cargo xtask bench-growth` times the same jobs.

use allocation_counter::measure;
use bitgrad::grad;
use bitgrad::prelude::*;
use bitgrad_autograd::internal::{Execution, pass};
use bitgrad_ir::{Graph, Op};
use bitgrad_tests::support::{test_device, values};

type Part = fn(&Tensor, usize) -> Tensor;

/// Each takes a few elements around step `t` of `[2, steps + 4, 3]`.
const PARTS: [(&str, Part); 7] = [
    ("at", |x, t| x.at(1, t)),
    ("a sliding window", |x, t| x.slice(1, t..t + 3)),
    ("a strided window", |x, t| x.slice_by(1, t..t + 5, 2)),
    ("a scalar index", |x, t| x.gather(1, &Tensor::from(t as i32))),
    ("a table of indices", |x, t| x.gather(1, &Tensor::from([[t as i32, 0], [1, t as i32]]))),
    ("slices and gathers", |x, t| match t % 3 {
        0 => x.at(1, t),
        1 => x.gather(1, &Tensor::from([t as i32, 2])),
        _ => x.slice(1, t..t),
    }),
    ("the same step", |x, _| x.at(1, 1)),
];

/// The sum over `t` of `t + 1` times half the squares of a part.
fn weighted(x: &Tensor, steps: usize, part: Part) -> Tensor {
    let term = |t| part(x, t).cast(DType::F32).square().sum(..) * ((t + 1) as f32 / 2.0);
    (1..steps).fold(term(0), |sum, t| sum + term(t))
}

/// For each element, the sum of `t + 1` over the parts that hold it.
fn weights(shape: &[usize], steps: usize, part: Part) -> Vec<f32> {
    let mut weights = vec![0.0; shape.iter().product()];
    let positions = Tensor::arange(weights.len()).reshape(shape);
    for t in 0..steps {
        let held = part(&positions, t).to_vec::<i32>();
        held.into_iter().for_each(|position| weights[position as usize] += (t + 1) as f32);
    }
    weights
}

fn assert_gradient(name: &str, shape: &[usize], steps: usize, part: Part) -> Result<()> {
    let expected = weights(shape, steps, part);
    for (eager, dtype) in [(true, DType::F32), (false, DType::F32), (false, DType::F16)] {
        let step = Step::eval(|_, [x]| {
            let first = |x: &Tensor| grad(|[x]| weighted(x, steps, part), [x]).1[0].clone();
            let (_, [second]) = grad(|[x]| first(x).cast(DType::F32).sum(..), [x]);
            [first(x), second].map(|gradient| gradient.cast(DType::F32))
        });
        let ones = Tensor::ones(shape).cast(dtype);
        let both = step.eager(eager).run(&Vars::new(test_device(), 0), &[ones])?;
        assert_eq!(values(&both[0]), expected, "{name}, {dtype}");
        assert_eq!(values(&both[1]), expected, "the second derivative of {name}, {dtype}");
    }
    Ok(())
}

#[test]
fn many_parts_of_one_tensor_have_the_sum_of_their_gradients() -> Result<()> {
    PARTS.iter().try_for_each(|&(name, part)| assert_gradient(name, &[2, 24, 3], 20, part))?;
    assert_gradient("two axes", &[12, 12], 12, |x, t| x.at(t % 2, t))?;
    assert_gradient("an index for each row", &[2, 24], 20, |x, t| {
        x.take_along_axis(1, &Tensor::from([[t as i32], [t as i32 / 2]]))
    })
}

fn captured<Mode>(step: &Step<Mode>, vars: &Vars, x: Tensor) -> Graph {
    pass(step, vars, &[x], Execution::Captured).unwrap().trace.unwrap().graph
}

/// An eager step applies the same ops as this capture.
#[test]
fn the_gradient_of_each_part_writes_no_more_for_a_longer_tensor() {
    for (name, part) in PARTS {
        let written = |steps: usize| {
            let step = Step::eval(|_, [x]| grad(|[x]| weighted(x, steps, part), [x]).1);
            let x = Tensor::ones([2, steps + 4, 3]);
            let graph = captured(&step, &Vars::new(test_device(), 0), x);
            let results = graph.nodes().iter().flat_map(|node| &node.results);
            results.map(|&result| graph.type_of(result).bytes()).sum::<usize>()
        };
        let (few, many) = (written(30), written(300));
        assert!(many < 12 * few, "{name}: {few} bytes, and then {many}");
    }
}

#[test]
fn binary_products_whose_uses_alternate_are_not_run_again_for_each() {
    let products = |steps: usize| {
        let mut vars = Vars::new(test_device(), 0);
        let layers = ["a", "b"].map(|name| QuantDense::builder(vars.scope(name), 8, 8).build());
        let params = vars.params("");
        let step = Step::new(|cx, [x]| {
            let [a, b] = layers.each_ref().map(|layer| layer.forward(cx, x));
            let loss = (0..steps).fold(x.clone(), |state, _| (state * &a).tanh() * &b).sum(..);
            [cx.gradients(&loss, &params).global_norm()]
        });
        let graph = captured(&step, &vars, Tensor::ones([2, 8]));
        graph.nodes().iter().filter(|node| matches!(node.op, Op::Conv { .. })).count()
    };
    assert_eq!([3, 30].map(products), [2 * 3; 2]);
}

#[test]
fn a_call_of_grad_costs_no_more_for_the_calls_before_it() {
    let allocated = |calls: usize| {
        let descend = |x: Tensor, _| &x - &grad(|[x]| x.square().sum(..), [&x]).1[0] * 0.1;
        let step = Step::eval(|_, [x]| [(0..calls).fold(x.clone(), descend)]);
        let vars = Vars::new(Device::cpu(), 0);
        measure(|| drop(captured(&step, &vars, Tensor::ones([2])))).bytes_total
    };
    let (few, many) = (allocated(32), allocated(512));
    assert!(many < 20 * few, "{few} bytes, and then {many}");
}
