//! Quantizers that follow a schedule.

use bitgrad::layers::Quantize;
use bitgrad::prelude::*;
use bitgrad::quantizers::{AnnealedSign, Blended, Quantizer};
use bitgrad::schedules::Linear;
use bitgrad_tests::support::{assert_close, assert_error, both_modes, test_device, values};

const X: [f32; 3] = [-2.0, 0.25, 0.5];

/// The values and slopes at `X` in three training steps. Two layers share the quantizer, and
/// evaluation comes between the steps.
fn three_steps<Q: Quantizer + Clone>(
    make: impl FnOnce(Scope) -> Q,
    check: impl Fn(usize, &Tensor, &Tensor),
) -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let quantizer = make(vars.scope("annealing"));
    let [first, second] =
        ["first", "second"].map(|name| Quantize::new(vars.scope(name), 3, quantizer.clone()));
    let x = vars.scope("net").var("x", [1, 3]).value(&[X].into()).param();
    let step = Step::new(|cx, []| {
        let y = (first.forward(cx, &cx.read(&x)) + second.forward(cx, &cx.read(&x))) / 2.0;
        [cx.gradients(&y.sum(..), std::slice::from_ref(&x)).get(&x).unwrap().clone(), y]
    });
    for mut step in both_modes(&step) {
        let mut vars = vars.clone();
        for number in 0..3 {
            let outcome = step.run(&mut vars, &[])?;
            check(number, &outcome[1], &outcome[0]);
            assert_eq!(values(&predict(&first, &vars, &[X].into())?), [-1.0, 1.0, 1.0]);
        }
        assert!(step.trace_count() <= 1);
        assert_eq!(vars.get(&vars.find("annealing/steps").unwrap())?.item::<i32>(), 3);
    }
    Ok(())
}

#[test]
fn a_signs_slope_narrows_on_schedule() -> Result<()> {
    let sharpness = |step: u64| 0.1 * 10f32.powi(step as i32);
    three_steps(
        |scope| AnnealedSign::new(scope, sharpness),
        |step, y, slopes| {
            let t = sharpness(step as u64);
            assert_eq!(values(y), [-1.0, 1.0, 1.0]);
            assert_close(slopes, &X.map(|x| t.max(1.0) / (t * x).cosh().powi(2)), 1e-5);
        },
    )
}

#[test]
fn a_blend_goes_from_floats_to_its_quantizer() -> Result<()> {
    three_steps(
        |scope| Blended::new(scope, SteSign::default(), Linear::new(0.0, 1.0, 2)),
        |step, y, slopes| {
            assert_eq!(values(y), [X, [-1.5, 0.625, 0.75], [-1.0, 1.0, 1.0]][step]);
            assert_eq!(values(slopes), [[1.0, 0.5, 0.0][step], 1.0, 1.0]);
        },
    )
}

#[test]
fn a_schedule_out_of_range_is_an_error() {
    assert_error(three_steps(|scope| AnnealedSign::new(scope, 0.0), |_, _, _| ()), &["sharpness"]);
    let overshoots =
        |scope: Scope| Blended::new(scope, SteSign::default(), |step: u64| step as f32);
    assert_error(three_steps(overshoots, |_, _, _| ()), &["NaN"]);
}
