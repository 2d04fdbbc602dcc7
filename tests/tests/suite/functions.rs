//! The functions that are recorded from PyTorch: their edges, their accuracy, their cost and their misuse.

use bitgrad::Interpolation::{Bilinear, Nearest};
use bitgrad::prelude::*;
use bitgrad::{ErrorKind, try_ops};
use bitgrad_autograd::internal::{self, Execution};
use bitgrad_tests::parity::functions;
use bitgrad_tests::support::{assert_error, assert_panics, both_modes, values};
use rayon::prelude::*;

/// The largest error in units of the last place of `dtype`. NaN and infinities must be equal.
fn error(got: &Tensor, want: &[f64], dtype: DType) -> f64 {
    let (epsilon, least_normal) = match dtype {
        DType::F16 => (2f64.powi(-10), 2f64.powi(-14)),
        DType::BF16 => (2f64.powi(-7), f32::MIN_POSITIVE.into()),
        DType::F32 => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
        _ => (f64::EPSILON, f64::MIN_POSITIVE),
    };
    let rounded = Tensor::new(want, got.shape()).unwrap().cast(dtype).to_vec::<f64>();
    let each = |((got, want), rounded): ((f64, &f64), f64)| match (got - want).abs() {
        _ if got == rounded || (got.is_nan() && want.is_nan()) => 0.0,
        gap if gap.is_finite() => gap / (epsilon * want.abs().max(least_normal)),
        _ => f64::INFINITY,
    };
    got.to_vec::<f64>().into_iter().zip(want).zip(rounded).map(each).fold(0.0, f64::max)
}

#[test]
fn values_are_pytorchs_in_every_float_type() {
    for function in functions() {
        for record in function.records() {
            let all = [DType::F32, DType::F64, DType::F16, DType::BF16];
            // A chain of products rounds in between, which may cancel. The parity table has those.
            let is_wide = record.kind == "wide" || function.name().starts_with("einsum");
            for &dtype in &all[..if is_wide { 2 } else { 4 }] {
                let own = |x: &Tensor| if x.dtype().is_float() { x.cast(dtype) } else { x.clone() };
                let inputs: Vec<Tensor> = record.inputs.iter().map(own).collect();
                let (got, want) = ((function.apply)(&inputs), &record.result);
                let context = || format!("{} of {inputs:?}:\n{got:?}\n{want:?}", function.name());
                assert_eq!(got.shape(), want.shape(), "{}", context());
                assert_eq!(got.dtype().is_float(), want.dtype().is_float(), "{}", context());
                if inputs.iter().all(|x| x.dtype() == dtype) && want.dtype().is_float() {
                    assert_eq!(got.dtype(), dtype, "{}", context());
                }
                assert!(error(&got, &want.to_vec(), got.dtype()) <= 3.0, "{}", context());
            }
        }
    }
}

/// Where an operand or PyTorch's own slope is not finite, there is no slope to agree on.
#[test]
fn gradients_are_pytorchs() {
    for function in functions() {
        for record in function.records().into_iter().filter(|it| !it.gradients.is_empty()) {
            let floats = record.inputs.iter().filter(|x| x.dtype().is_float());
            let seed = (Tensor::arange(record.result.size()).remainder(5) + 1)
                .reshape(record.result.shape());
            let loss = |floats: &[Tensor]| {
                let all = [floats, &record.inputs[floats.len()..]].concat();
                ((function.apply)(&all) * &seed).sum(..)
            };
            let (_, gradients) = internal::grad_of_many(loss, &floats.collect::<Vec<_>>());
            for (got, want) in gradients.iter().zip(&record.gradients) {
                let alike = record.inputs.iter().filter(|x| x.shape() == want.shape());
                let matters = alike.fold(want.is_finite(), |all, x| all & x.is_finite());
                let agrees = (got - want).abs().less_equal(want.abs() * 1e-12 + 1e-14) | !matters;
                let name = function.name();
                assert!(
                    !values(&agrees).contains(&0.0),
                    "{name} of {:?}:\n{got}\n{want}",
                    record.inputs
                );
            }
        }
    }
}

#[test]
fn functions_are_accurate_at_every_scale() {
    type Pair = (fn(&Tensor, &Tensor) -> Tensor, fn(f64, f64) -> f64, [f64; 2]);
    let pairs: [Pair; 5] = [
        (|x, _| x.log1p(), |x, _| x.ln_1p(), [2.0, 2.0]),
        (|x, _| x.expm1(), |x, _| x.exp_m1(), [2.5, 3.0]),
        (|y, x| y.atan2(x), f64::atan2, [2.5, 2.5]),
        (|x, y| x.abs().pow(y), |x, y| x.abs().powf(y), [0.51, 1500.0]),
        (|x, y| x.fmod(y), |x, y| x % y, [0.0, 0.0]),
    ];
    for spread in [0.0, 8.0] {
        let draw = |seed| {
            (Tensor::random_normal([4000], seed) * spread).exp()
                * Tensor::random_normal([4000], seed + 1)
        };
        let (a, b) = (draw(0), draw(2));
        for (position, (function, exact, limits)) in pairs.iter().enumerate() {
            let want: Vec<f64> =
                a.to_vec().into_iter().zip(b.to_vec()).map(|(a, b)| exact(a, b)).collect();
            for (dtype, limit) in [DType::F32, DType::F64].into_iter().zip(limits) {
                let error = error(&function(&a.cast(dtype), &b.cast(dtype)), &want, dtype);
                assert!(error <= *limit, "function {position} is off by {error} in {dtype}");
            }
        }
    }
}

#[test]
fn powers_of_special_values_are_those_of_c() {
    let with_signs = |sizes: &[f64]| sizes.iter().flat_map(|&x| [x, -x]).collect::<Vec<_>>();
    let bases = with_signs(&[0.0, 0.25, 1.0, 4.0, f64::INFINITY, f64::NAN]);
    for exponent in with_signs(&[0.0, 0.5, 1.0, 1.5, 2.0, 3.0, f64::INFINITY, f64::NAN]) {
        let want: Vec<f64> = bases.iter().map(|x| x.powf(exponent)).collect();
        for dtype in [DType::F32, DType::F64, DType::F16] {
            let x = Tensor::new(&bases, [bases.len()]).unwrap().cast(dtype);
            for got in [x.pow(exponent), x.pow(x.full_like(exponent))] {
                let same_sign = |(got, want): (&f64, &f64)| {
                    want.is_nan() || got.is_sign_negative() == want.is_sign_negative()
                };
                let has_signs = got.to_vec().iter().zip(&want).all(same_sign);
                assert!(has_signs && error(&got, &want, dtype) <= 3.0, "{x} to {exponent}: {got}");
            }
        }
    }
}

#[test]
fn long_running_sums_keep_their_digits() {
    let last = |x: Tensor| x.cumsum(0).at(0, x.size() - 1).item::<f64>();
    assert!((last(Tensor::full([300_001], 0.1)) - 30_000.1).abs() < 0.01);
    assert_eq!(last(Tensor::ones([4096]).cast(DType::BF16)), 4096.0);
}

#[test]
fn integers_are_exact_or_an_error() {
    let (low, high) = (i32::MIN, i32::MAX);
    // The second pair does not fit by itself.
    assert_eq!(
        Tensor::from([low, 0, high, high]).cumsum(0).to_vec::<i32>(),
        [low, low, -1, high - 1]
    );
    assert_eq!(Tensor::from([[high; 7], [0; 7]]).prod(..).item::<i32>(), 0);
    assert_eq!(Tensor::from([-65536, 32768]).prod(0).item::<i32>(), low);
    assert_eq!(Tensor::from([low]).remainder(-1).item::<i32>(), 0);
    assert_eq!(Tensor::from([high, low, high - 1]).argsort(0).to_vec::<i32>(), [1, 2, 0]);
    assert_error(try_ops(|| Tensor::from([high, 1, -5]).cumsum(0)), &["overflows"]);
    assert_error(try_ops(|| Tensor::from([65536, 32768]).prod(0)), &["overflows"]);

    let truths = Tensor::from([[1, 0], [1, 1]]).cast(DType::Bool);
    assert_eq!(truths.cumsum(1).to_vec::<i32>(), [1, 1, 1, 2]);
    for moved in [truths.sort(1), truths.triu(0), truths.roll(1, 1), truths.pad_reflect(1, 0, 0)] {
        assert_eq!(moved.dtype(), DType::Bool);
    }
    assert_eq!(truths.sort(1).to_vec::<i32>(), [0, 1, 1, 1]);
    let pixels = Tensor::new(&[0u8, 255], [1, 2, 1]).unwrap();
    assert_eq!(pixels.resize(3, Nearest).as_slice::<u8>().unwrap(), [0, 255, 255]);
    assert_eq!(values(&pixels.resize(3, Bilinear)), [0.0, 127.5, 255.0]);
}

#[test]
fn far_arguments_mean_what_they_do_in_numpy() {
    let x = Tensor::from([1, 2, 3]);
    assert_eq!(x.pad_reflect(0, 5, 4).to_vec::<i32>(), [2, 1, 2, 3, 2, 1, 2, 3, 2, 1, 2, 3]);
    assert_eq!(x.slice(0, ..1).pad_reflect(0, 2, 1).to_vec::<i32>(), [1; 4]);
    assert_eq!(x.roll(0, isize::MIN).to_vec::<i32>(), [3, 1, 2]);
    let ones = Tensor::ones([2, 2]);
    let kept = [ones.tril(i32::MAX), ones.tril(i32::MIN), ones.triu(i32::MAX), ones.triu(i32::MIN)];
    assert_eq!(kept.map(|x| x.sum(..).item::<i32>()), [4, 0, 0, 4]);
    assert_eq!(values(&Tensor::linspace(f32::MIN, f32::MAX, 3)), [f32::MIN, 0.0, f32::MAX]);
    let peak = Tensor::from([1.0, f32::INFINITY, 1.0]).reshape([1, 3, 1]);
    assert_eq!(values(&peak.resize(1, Bilinear)), [f32::INFINITY]);
}

/// The ops of a function and its gradient, and the elements that they write.
fn cost(function: fn(&Tensor) -> Tensor, len: usize) -> [usize; 2] {
    let step = Step::eval(|_, [x]| bitgrad::grad(|[x]| function(x).square().sum(..), [x]).1);
    let (vars, batch) = (Vars::new(Device::cpu(), 0), [Tensor::ones([len])]);
    let graph =
        internal::pass(&step, &vars, &batch, Execution::Captured).unwrap().trace.unwrap().graph;
    let written = graph.nodes().iter().map(|node| graph.type_of(node.results[0]).shape.elements());
    [graph.nodes().len(), written.sum()]
}

#[test]
fn work_follows_the_length() {
    let functions: [fn(&Tensor) -> Tensor; 6] = [
        |x| x.cumsum(0),
        |x| x.prod(0),
        |x| x.sort(0),
        |x| x.pad_reflect(0, x.size(), 3),
        |x| x.reshape([1, x.size(), 1]).resize(x.size() + 1, Bilinear),
        // From left to right, this would make a square.
        |x| Tensor::einsum("i,j,j->i", &[x, x, x]),
    ];
    for function in functions {
        let ([ops, written], [more_ops, more_written]) =
            (cost(function, 500), cost(function, 50_000));
        assert!(more_ops <= 2 * ops && more_written <= 105 * written, "{more_ops}, {more_written}");
    }
}

#[test]
fn models_export_for_any_batch_size() -> Result<()> {
    let (mut vars, mixing) = (Vars::new(Device::cpu(), 0), Tensor::random_normal([3, 3], 0));
    let net = Lambda::new(move |_, x| {
        let x = x.pad_reflect(1, 1, 1).resize([4, 3], Bilinear).cumsum(2).roll(1, 1).tril(1);
        let x = Tensor::einsum("oc,bhwc->bhwo", &[&mixing, &x.sort(1)]);
        let exponents = Tensor::linspace(0.5, 1.5, 3);
        let x = x.abs().pow(&exponents).erf() + exponents.atan2(&x).remainder(0.7);
        x.prod(1).flatten(1).topk(-1, 4).0
    });
    let x = Tensor::random_normal([5, 3, 4, 3], 1);
    let want =
        Step::new(|cx, [x]| [net.forward(cx, x)]).run(&mut vars, std::slice::from_ref(&x))?;
    let mut runner = export(&net, &vars, [3, 4, 3])?.to_model()?.runner(5)?;
    assert_eq!(runner.run(x.as_slice::<f32>()?)?, want[0].as_slice::<f32>()?);

    let across: [fn(&Tensor) -> Tensor; 2] = [|x| x.argsort(0).cast(DType::F32), |x| x.cumsum(0)];
    for function in across {
        assert_error(export(Lambda::new(move |_, x| function(x)), &vars, [3]), &["one batch size"]);
    }
    Ok(())
}

type Misuse = (fn(&Tensor) -> Tensor, &'static str);

/// Each is applied to `f32[2, 3]`.
const MISUSES: &[Misuse] = &[
    (|x| x.atan2(x.at(1, 0)), "[2, 3] and [2] do not broadcast"),
    (|x| x.slice(1, ..1).pow(x.at(0, 0)), "call `broadcast_with`"),
    (|x| x.slice(1, ..1).remainder(x.at(0, 0)), "call `broadcast_with`"),
    (|x| x.broadcast_with(&x.at(1, 0)), "cannot broadcast [2, 3] with [2]"),
    (|x| x.cast(DType::I32).remainder(0), "divided by 0"),
    (|x| x.cast(DType::I32).fmod(x.cast(DType::I32) - 1), "divided by 0"),
    (|x| x.cumsum(2), "no axis 2"),
    (|x| x.prod([1, -1]), "twice"),
    (|x| x.sum(..).sort(0), "no axis 0"),
    (|x| x.topk(0, 3).0, "size 2 does not have 3"),
    (|x| x.split(1, [2, 2]).remove(1), "do not add up"),
    (|x| x.split(1, [usize::MAX, 4]).remove(1), "do not add up"),
    (|x| x.chunk(1, 0).remove(0), "the count is 0"),
    (|x| x.chunk(2, 5).remove(4), "no axis 2"),
    (|x| x.roll(-3, 1), "no axis -3"),
    (|x| x.at(0, 0).tril(0), "fewer than two axes"),
    (|x| x.slice(0, ..0).pad_replicate(0, 1, 0), "is empty"),
    (|x| x.pad_reflect(0, usize::MAX, 1), "too large"),
    (|x| x.resize(2, Nearest), "cannot give [2, 3]"),
    (|x| x.unsqueeze(0).resize(0, Bilinear), "cannot give [1, 2, 3]"),
    (|x| x.unsqueeze(0).resize(usize::MAX, Bilinear), "too large"),
    (|x| Tensor::einsum("ij,jk", &[x, x]), "`j` has the sizes 3 and 2"),
    (|x| Tensor::einsum("ii", &[x]), "`i` has the sizes 2 and 3"),
    (|x| Tensor::einsum("ij,jk", &[x]), "takes 2 operands, not 1"),
    (|x| Tensor::einsum("ijk", &[x]), "3 letters do not fit"),
    (|x| Tensor::einsum("i", &[x]), "1 letters do not fit"),
    (|x| Tensor::einsum("ij->k", &[x]), "no operand has `k`"),
    (|x| Tensor::einsum("ij->ii", &[x]), "`i` twice"),
    (|x| Tensor::einsum("i...->i", &[x]), "lacks `...`"),
    (|x| Tensor::einsum("i..->i", &[x]), "`.` is not a letter"),
    (|x| Tensor::einsum("ij", &[x.cast(DType::I32)]), "cast to a float"),
    // These have no tensor of a step among their operands.
    (|_| Tensor::concat(&[] as &[Tensor], 0), "nothing to join"),
    (|_| Tensor::eye(usize::MAX), "too large"),
    (|_| Tensor::linspace(0.0, 1.0, usize::MAX), "too large"),
    (|_| Tensor::arange(1 << 31), "does not fit i32"),
    (|_| Tensor::random_normal([1; 9], 0), "more than 8 axes"),
    (|_| Tensor::zeros([2]) + Tensor::zeros([3]), "[2] and [3]"),
];

#[test]
fn misuse_is_an_error_with_the_callers_line_wherever_one_can_be_returned() {
    let (vars, x) = (Vars::new(Device::cpu(), 0), Tensor::ones([2, 3]));
    for &(misuse, words) in MISUSES {
        assert_panics(words, || misuse(&x));
        assert_error(try_ops(|| misuse(&x)), &[words, file!()]);
        let in_grad = || bitgrad::grad(|[x]| misuse(x).cast(DType::F32).sum(..), [&x]);
        assert_error(try_ops(in_grad), &[words, file!()]);
        for mut step in both_modes(&Step::eval(|_, [x]| [misuse(x)])) {
            assert_error(step.run(&vars, std::slice::from_ref(&x)), &[words, file!()]);
        }
    }
}

#[test]
fn after_a_failure_every_function_is_harmless() {
    let error = try_ops(|| {
        let failed = Tensor::ones([2, 3]).reshape([5]);
        for x in [failed.sum(..), failed.unsqueeze(0), failed.cast(DType::I32), failed] {
            MISUSES.iter().for_each(|(misuse, _)| drop(misuse(&x).to_string()));
            for function in functions().iter().filter(|it| it.name() != "split") {
                let inputs = vec![x.clone(); function.records()[0].inputs.len()];
                (function.apply)(&inputs).to_vec::<f32>();
            }
        }
    });
    assert_error(error, &["cannot reshape [2, 3] to [5]"]);
}

#[test]
fn each_try_has_its_own_error_and_leaves_nothing_behind() -> Result<()> {
    let x = Tensor::from([1.0, 2.0]);
    let kept = try_ops(|| {
        assert_eq!(try_ops(|| x.gather(0, &[2].into())).unwrap_err().kind(), ErrorKind::OutOfRange);
        bitgrad::grad(|[x]| x.square().sum(..), [&x]).1
    })?;
    let mut step = Step::eval(|_, [x]| [x * &kept[0]]);
    assert_eq!(
        values(&step.run(&Vars::new(Device::cpu(), 0), std::slice::from_ref(&x))?[0]),
        [2.0, 8.0]
    );
    assert_panics("the user's own", || try_ops(|| panic!("{}", String::from("the user's own"))));
    assert_panics("no axis 1", || x.sum(1));
    Ok(())
}

/// While a kernel waits for the pool, rayon may give its thread another of these tasks.
#[test]
fn a_try_does_not_take_the_error_of_another_task() {
    let (pool, x) =
        (rayon::ThreadPoolBuilder::new().num_threads(6).build().unwrap(), Tensor::ones([200_000]));
    let task = |number: i32| match number % 2 {
        0 => try_ops(|| (0..4).for_each(|_| drop(x.tanh()))).unwrap(),
        _ => assert_panics("no axis 1", || x.sum(1)),
    };
    for _ in 0..20 {
        pool.install(|| (0..12).into_par_iter().with_max_len(1).for_each(task));
    }
}
