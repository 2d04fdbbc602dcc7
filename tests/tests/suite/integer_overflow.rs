//! An integer result is right or an error, in steps and in exported models.

use bitgrad::{ErrorKind, prelude::*};
use bitgrad_autograd::internal::{self, Execution};
use bitgrad_ir::Op;
use bitgrad_tests::support::{assert_panics, both_modes, test_devices};

type Function = fn(&Tensor) -> Tensor;
const MAX: i32 = i32::MAX;
const MIN: i32 = i32::MIN;

/// Each function, the input on which it just fits, its result there, and one on which it does not.
const EDGES: [(Function, [i32; 2], i32, [i32; 2]); 11] = [
    (|x| x.at(1, 0) + x.at(1, 1), [MAX - 1, 1], MAX, [MAX, 1]),
    (|x| x.at(1, 0) - x.at(1, 1), [-1, MAX], MIN, [-2, MAX]),
    (|x| x.at(1, 0) * x.at(1, 1), [65_536, -32_768], MIN, [65_536, 65_536]),
    (|x| x.at(1, 0).square(), [46_340, 0], 2_147_395_600, [46_341, 0]),
    (|x| -x.at(1, 0), [-MAX, 0], MAX, [MIN, 0]),
    (|x| x.at(1, 0).abs(), [-MAX, 0], MAX, [MIN, 0]),
    (|x| x.at(1, 0).floor_divide(x.at(1, 1)), [-MAX, -1], MAX, [MIN, -1]),
    (|x| x.at(1, 0).floor_divide(x.at(1, 1)), [0, 1], 0, [0, 0]),
    (|x| x.sum(1), [MIN + 1, -1], MIN, [MIN, -1]),
    (|x| x.reshape([x.dim(0), 2, 1, 1]).sum([1, 3]), [MAX - 1, 1], MAX, [MAX, MAX]),
    (|x| x.scatter_add(1, &[0, 0].into(), 1), [MAX - 1, 1], MAX, [MAX, 1]),
];

#[test]
fn a_step_gives_the_last_result_that_fits_and_refuses_the_next() -> Result<()> {
    for device in test_devices() {
        let vars = Vars::new(device, 0);
        for (function, fitting, result, overflowing) in EDGES {
            for mut step in both_modes(&Step::eval(|_, [x]| [function(x)])) {
                assert_eq!(step.run(&vars, &[[fitting].into()])?[0].item::<i32>(), result);
                let error = step.run(&vars, &[[overflowing].into()]).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::OutOfRange, "{error}");
            }
        }
    }
    Ok(())
}

#[test]
fn so_does_an_exported_model() -> Result<()> {
    let vars = Vars::new(Device::cpu(), 0);
    for (function, fitting, result, overflowing) in EDGES {
        let input = TensorSpec::batch_of(DType::I32, [2]).named("x");
        let network = Network::new([input], ["y"], move |_, [x]| {
            [function(x).equal(result).cast(DType::F32)]
        });
        let model = bitgrad::export_network(&network, &vars)?.to_model()?;
        let mut runner = model.runner(1)?;
        assert_eq!(runner.run(&fitting)?, [1.0]);
        assert_eq!(runner.run(&overflowing).unwrap_err().kind(), ErrorKind::OutOfRange);
    }
    Ok(())
}

#[test]
fn a_sum_of_bytes_does_not_wrap() {
    let bytes =
        Tensor::new(&vec![255u8; MAX as usize / 255 + 1], [MAX as usize / 255 + 1]).unwrap();
    assert_panics("overflows i32", || bytes.sum(..));
}

#[test]
fn large_terms_may_cancel_and_have_a_mean() {
    let x = Tensor::from([MAX, MAX, 5, -MAX, -MAX]);
    assert_eq!(x.sum(..).item::<i32>(), 5);
    assert_eq!(x.slice(0, ..2).mean(..).item::<f32>(), MAX as f32);
    assert_panics("overflows i32", || x.repeat(0, 10_000).sum(..));
}

#[test]
fn what_cannot_overflow_is_not_checked() -> Result<()> {
    let checks = |function: Function| -> Result<usize> {
        let (step, vars) = (Step::eval(|_, [x]| [function(x)]), Vars::new(Device::cpu(), 0));
        let finished = internal::pass(&step, &vars, &[[[1, 2]].into()], Execution::Captured)?;
        let trace = finished.trace.expect("it was captured");
        Ok(trace.graph.nodes().iter().filter(|node| matches!(node.op, Op::Assert(_))).count())
    };
    assert_eq!(checks(|x| x + 1)?, 1);
    assert_eq!(checks(|x| (x.cast(DType::U8) - 128).square().sum(..))?, 0);
    assert_eq!(checks(|x| x.equal(1).sum(1) * 100 + x.argmax(1))?, 0);
    assert_eq!(checks(|x| x.flip(1).floor_divide(3).min(1))?, 0);
    Ok(())
}
