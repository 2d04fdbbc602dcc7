//! A scan against the loop that it stands for, and against arithmetic.

use bitgrad::prelude::*;
use bitgrad::{ErrorKind, grad, hvp, scan, scan_reversed, try_ops};
use bitgrad_autograd::internal;
use bitgrad_tests::parity::{normal, signs};
use bitgrad_tests::support::assert_near;

type Cell<'a> = &'a dyn Fn(&[Tensor; 2], &[Tensor; 2]) -> ([Tensor; 2], [Tensor; 1]);

/// The last states and the stack, from a scan along axis 1 or from a plain loop.
fn run(
    by_scan: bool,
    reverse: bool,
    first: [&Tensor; 2],
    xs: [&Tensor; 2],
    cell: Cell,
) -> [Tensor; 3] {
    if by_scan {
        let ([a, b], [ys]) =
            if reverse { scan_reversed(1, first, xs, cell) } else { scan(1, first, xs, cell) };
        return [a, b, ys];
    }
    let (length, mut states) = (xs[0].dim(1), first.map(Tensor::clone));
    let mut ys = vec![Tensor::from(0.0); length];
    for t in (0..length).map(|t| if reverse { length - 1 - t } else { t }) {
        (states, [ys[t]]) = cell(&states, &xs.map(|x| x.at(1, t)));
    }
    let [a, b] = states;
    [a, b, Tensor::stack(&ys, 1)]
}

/// Two states that trade places, a mask of packed bits, and weights that are used twice and as signs.
fn model(by_scan: bool, reverse: bool, [h, x, w, gain]: &[Tensor; 4]) -> [Tensor; 3] {
    let counts = normal([3, x.dim(1)], 9).greater(-0.5);
    let dense = |x: &Tensor, w: &Tensor| x.conv(w, &bitgrad::ConvOptions::default());
    // A product of bits has an `f32` gradient, whose last place depends on the order of the steps.
    let codes =
        |x: &Tensor| if x.dtype() == DType::F64 { signs(x).cast(DType::F64) } else { signs(x) };
    run(by_scan, reverse, [h, &(h * 2.0)], [x, &counts], &|[a, b], [x, counts]| {
        let sums = dense(a, w) + dense(&b.sin(), w) + dense(&codes(a), &codes(w)) / 8.0;
        let next = counts.unsqueeze(1).select((sums * gain.exp() + x).tanh(), b);
        ([next.clone(), a.clone()], [next.square().sum(1)])
    })
}

fn inputs(length: usize, dtype: DType) -> [Tensor; 4] {
    [normal([3, 5], 1), normal([3, length, 5], 2), normal([5, 5], 3) / 2.0, normal([5], 4) / 4.0]
        .map(|x| x.cast(dtype))
}

fn loss(results: &[Tensor]) -> Tensor {
    let terms = (5..).zip(results).map(|(seed, y)| (y * normal(y.shape(), seed)).sum(..));
    terms.reduce(|a, b| a + b).unwrap()
}

fn bits(tensors: &[Tensor]) -> Vec<Vec<u8>> {
    tensors.iter().map(|tensor| internal::bytes(tensor).unwrap().to_vec()).collect()
}

#[track_caller]
fn assert_close(got: &[Tensor], want: &[Tensor]) {
    for (position, (got, want)) in got.iter().zip(want).enumerate() {
        assert_near(&format!("result {position}"), got, want, 1e-12);
    }
}

#[test]
fn it_has_the_bits_of_the_loop() {
    for (length, reverse) in [(1, false), (2, true), (37, false), (37, true)] {
        let inputs = inputs(length, DType::F32);
        assert_eq!(bits(&model(true, reverse, &inputs)), bits(&model(false, reverse, &inputs)));
    }
}

#[test]
fn its_first_and_second_derivatives_are_the_loops() {
    let (inputs, tangents) = (inputs(6, DType::F64), inputs(6, DType::F64).map(|x| x.cos()));
    // With every result, and with each alone.
    for (reverse, used) in [(false, 0..3), (true, 0..3), (false, 0..1), (true, 1..2), (false, 2..3)]
    {
        let [of_scan, of_loop] = [true, false].map(|by_scan| {
            let function =
                |inputs: &[Tensor; 4]| loss(&model(by_scan, reverse, inputs)[used.clone()]);
            let first = grad(function, inputs.each_ref()).1;
            [first, hvp(function, inputs.each_ref(), tangents.each_ref()).1].concat()
        });
        assert_close(&of_scan, &of_loop);
    }
}

#[test]
fn a_product_of_factors_has_the_derivatives_of_a_power() {
    let power = |[x]: &[Tensor; 1]| {
        scan(0, [&Tensor::from(1.0)], [&Tensor::zeros([5])], |[y], _| ([y * x], [])).0[0].clone()
    };
    let slope = |x: &[Tensor; 1]| grad(power, x.each_ref()).1[0].clone();
    let bend = |x: &[Tensor; 1]| grad(slope, x.each_ref()).1[0].clone();
    let x = [Tensor::from(2.0)];
    let all = [power(&x), slope(&x), bend(&x), grad(bend, x.each_ref()).1[0].clone()];
    assert_eq!(all.map(|y| y.item::<f32>()), [32.0, 80.0, 160.0, 240.0]);
}

fn gradient_step<'a>() -> Step<'a, bitgrad::Eval> {
    Step::eval(|_, inputs: &[Tensor; 4]| {
        grad(|it| loss(&model(true, false, it)), inputs.each_ref()).1
    })
}

#[test]
fn eager_and_compiled_steps_agree_and_the_graph_does_not_follow_the_length() -> Result<()> {
    let vars = Vars::new(Device::cpu(), 0);
    let mut sizes = Vec::new();
    for length in [2, 300] {
        let (mut step, batch) = (gradient_step(), inputs(length, DType::F32));
        step.check_graph_matches_eager(&vars, &batch)?;
        let compiled = internal::compiled(&mut step, &vars, &batch)?;
        let size = |node: &bitgrad_ir::Node| match &node.op {
            bitgrad_ir::Op::Scan(scan) => scan.body().nodes().len(),
            _ => 1,
        };
        sizes.push(compiled.executable.plan().graph().nodes().iter().map(size).sum::<usize>());
    }
    assert_eq!(sizes[0], sizes[1]);
    Ok(())
}

#[test]
fn states_and_stacks_may_be_packed_or_integers_or_empty() {
    let x = Tensor::from([[1.0, -2.0, 3.0], [-1.0, -2.0, 0.5]]);
    let first = [&Tensor::from(0), &Tensor::from([0, 1]).cast(DType::Bool), &Tensor::zeros([0, 2])];
    let ([count, parity, none], [odd, bytes, nothing]) =
        scan(1, first, [&x], |[count, odd, none], [x]| {
            let odd = odd.not_equal(x.less(0.0));
            ([count + 1, odd.clone(), none + x], [odd, x.abs().cast(DType::U8), none.clone()])
        });
    assert_eq!((count.item::<i32>(), parity.to_vec::<u8>()), (3, vec![1, 1]));
    assert_eq!((odd.shape(), odd.to_vec::<u8>()), (&[2, 3][..], vec![0, 1, 1, 0, 1, 1]));
    assert_eq!(bytes.to_vec::<u8>(), [1, 2, 3, 1, 2, 0]);
    assert_eq!((none.shape(), nothing.shape()), (&[0, 2][..], &[0, 3, 2][..]));
}

#[test]
fn a_state_of_signs_passes_its_gradient_on() {
    let inputs = inputs(4, DType::F64);
    let [of_scan, of_loop] = [true, false].map(|by_scan| {
        let function = |[h, x, w]: &[Tensor; 3]| {
            let [.., ys] = run(by_scan, false, [&signs(h), h], [x, x], &|[a, b], [x, _]| {
                let sums = a.cast(DType::F64).matmul(w) / 4.0 + x;
                ([signs(&sums), b.clone()], [sums])
            });
            loss(&[ys])
        };
        grad(function, [&inputs[0], &inputs[1], &inputs[2]]).1
    });
    assert_close(&of_scan, &of_loop);
}

#[test]
fn a_step_may_hold_another_scan_a_gradient_and_many_weights() {
    let x = Tensor::from([[1.0, 2.0], [3.0, 4.0]]);
    let weights: Vec<Tensor> = (0..50).map(|at| Tensor::from([at as f32; 2])).collect();
    let total = |[x]: &[Tensor; 1]| {
        let ([total], []) = scan(0, [&Tensor::from(0.0)], [x], |[total], [row]| {
            let (_, [doubled]) = grad(|[row]| row.square().sum(..), [row]);
            let scaled = weights.iter().fold(doubled, |sum, weight| sum + row * weight);
            (scan(0, [total], [&scaled], |[total], [term]| ([total + term], [])).0, [])
        });
        total
    };
    let (value, [gradient]) = grad(total, [&x]);
    assert_eq!((value.item::<f32>(), gradient.to_vec::<f32>()), (12270.0, vec![1227.0; 4]));
}

/// The error of a training step, which is the same in both modes.
fn error_of(x: &Tensor, body: fn(&Cx, &Var, &Tensor) -> Tensor) -> bitgrad::Error {
    let mut vars = Vars::new(Device::cpu(), 0);
    let w = vars.scope("net").var("w", []).initializer(Initializer::Ones).param();
    let step = Step::new(|cx, [x]| {
        let loss = body(cx, &w, &(x * cx.read(&w))).sum(..);
        let _ = cx.gradients(&(&loss + cx.read(&w)), std::slice::from_ref(&w));
        [loss]
    });
    let [eager, compiled] = [true, false].map(|eager| {
        step.clone().eager(eager).run(&mut vars, std::slice::from_ref(x)).unwrap_err()
    });
    let said = |error: &bitgrad::Error| (error.kind(), error.layer().map(String::from));
    assert_eq!(said(&eager), said(&compiled), "{eager}\n{compiled}");
    compiled
}

fn each(x: &Tensor, mut step: impl FnMut(&Tensor) -> Tensor) -> Tensor {
    let ([], [ys]) = scan(1, [], [x], |[], [x]| ([], [step(x)]));
    ys
}

#[track_caller]
fn assert_says(error: &bitgrad::Error, kind: ErrorKind, words: &[&str]) {
    let message = error.to_string();
    assert!(error.kind() == kind && words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn errors_name_the_op_its_layer_and_the_position() {
    let x = Tensor::from([[1.0, 1.0, 1.0], [1.0, 1.0, -7.0]]);
    let bad_index = error_of(&x, |cx, _, x| {
        each(x, |x| cx.named("table", || Tensor::ones([3]).gather(0, &x.cast(DType::I32))))
    });
    assert_says(&bad_index, ErrorKind::OutOfRange, &["`table`", "position 2", "gather", "-7"]);
    let nan = error_of(&x, |cx, _, x| each(x, |x| cx.named("root", || x.sqrt()) + 1.0));
    assert_says(&nan, ErrorKind::NonFinite, &["`root`", "`sqrt`", "position 2"]);
    let misfit = error_of(&x, |cx, _, x| each(x, |x| cx.named("sum", || x + Tensor::ones([3]))));
    assert_says(&misfit, ErrorKind::Shape, &["`sum`"]);
}

#[test]
fn a_sign_hides_no_nan_from_a_step_or_from_an_earlier_one() -> Result<()> {
    fn sign(x: &Tensor) -> Tensor {
        x.detach().cast(DType::Bit).cast(DType::F32)
    }
    let x = Tensor::from([[1.0, 1.0, 1.0], [1.0, -7.0, 1.0]]);
    let inside = error_of(&x, |cx, _, x| each(x, |x| sign(&cx.named("root", || x.sqrt()))));
    assert_says(&inside, ErrorKind::NonFinite, &["`root`", "`sqrt`", "position 1", "would hide"]);
    assert_eq!(inside.sample(), Some(1));
    let behind = error_of(&x, |_, _, x| sign(&each(x, |x| x.detach().log())));
    assert_says(&behind, ErrorKind::NonFinite, &["`log`", "would hide"]);
    let carried = error_of(&x, |_, _, x| {
        scan(1, [&Tensor::zeros([2])], [x], |[h], [x]| ([x.detach().log()], [sign(h)])).1[0].clone()
    });
    assert_says(&carried, ErrorKind::NonFinite, &["`log`", "position 1", "would hide"]);
    // A state that grows until it overflows, from moderate numbers and no partial function.
    let grown = error_of(&Tensor::ones([2, 9]), |_, _, x| {
        scan(1, [&Tensor::ones([2])], [x], |[h], _| ([h * 1e10], [sign(&(h * 0.0))])).1[0].clone()
    });
    assert_says(&grown, ErrorKind::NonFinite, &["`mul`", "position 3", "would hide"]);

    let masked = Step::eval(|_, [x]| [each(x, |x| x.less(0.0).select(0.0, sign(&x.sqrt())))]);
    for eager in [true, false] {
        let outcome = masked
            .clone()
            .eager(eager)
            .run(&Vars::new(Device::cpu(), 0), std::slice::from_ref(&x))?;
        assert_eq!(outcome[0].to_vec::<f32>(), [1.0, 1.0, 1.0, 1.0, 0.0, 1.0]);
    }
    Ok(())
}

#[test]
fn what_a_step_cannot_do_is_refused() {
    let x = Tensor::ones([2, 3]);
    let random = error_of(&x, |cx, _, x| each(x, |x| Dropout::new(0.5).forward(cx, x)));
    assert_says(&random, ErrorKind::Usage, &["random numbers"]);
    let read = error_of(&x, |_, _, x| each(x, |x| x * x.sum(..).item::<f32>()));
    assert_says(&read, ErrorKind::Usage, &["inside a scan"]);
    let written = error_of(&x, |cx, w, x| {
        each(x, |x| {
            cx.inspect(x, |_| ());
            x * cx.read(w)
        })
    });
    assert_says(&written, ErrorKind::Usage, &["inside a scan's step"]);
    let escaped = error_of(&x, |_, _, x| {
        let mut kept = x.clone();
        each(x, |x| std::mem::replace(&mut kept, x.clone()));
        kept
    });
    assert_says(&escaped, ErrorKind::Usage, &["inside a scan's step"]);

    let grows = try_ops(|| scan(1, [&x], [&x], |[h], _| ([h.pad(0, 0, 1, 0.0)], [])));
    assert_says(&grows.unwrap_err(), ErrorKind::Shape, &["state 0 is f32[2, 3]", "f32[3, 3]"]);
    for other in [Tensor::ones([2, 4]), Tensor::ones([2])] {
        let uneven = try_ops(|| scan(1, [], [&x, &other], |[], [x, _]| ([], [x.clone()])));
        assert_says(&uneven.unwrap_err(), ErrorKind::Shape, &["one length", "axis 1"]);
    }
    let empty = try_ops(|| each(&Tensor::ones([2, 0]), Tensor::clone));
    assert_says(&empty.unwrap_err(), ErrorKind::Shape, &["at least 1"]);
}
