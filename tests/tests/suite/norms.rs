//! Norms of values whose squares `f32` cannot hold.

use bitgrad::{Constraint, Gradients, grad, prelude::*};
use bitgrad_tests::support::{assert_close, both_modes, test_device, values};

const SIZES: [f32; 6] = [1e-37, 1e-25, 1.0, 1e17, 1e20, 1e37];

#[test]
fn a_norm_and_its_slope_are_right_at_any_size() {
    for size in SIZES {
        let x = Tensor::from([[3.0, -4.0], [0.0, 0.0]]) * size;
        assert_close(&(x.norm(1) / size), &[5.0, 0.0], 1e-6);
        assert_close(&grad(|[x]| x.norm(1).sum(..), [&x]).1[0], &[0.6, -0.8, 0.0, 0.0], 1e-6);
    }
    assert_eq!(values(&Tensor::from([300.0, 400.0]).cast(DType::F16).norm(..)), [500.0]);
    let huge = Tensor::from([3e20, 4e20]);
    assert_close(&Constraint::max_norm(1.0, 0).apply(&huge), &[0.6, 0.8], 1e-6);
}

#[test]
fn huge_gradients_give_a_clipped_update() -> Result<()> {
    // The norm of the last is itself beyond `f32`.
    for size in [1.0, 1e20, 8e37] {
        for (is_global, expected) in [(true, [-0.6, -0.8]), (false, [-1.0, -1.0])] {
            let mut vars = Vars::new(test_device(), 0);
            let params = ["a", "b"].map(|name| {
                vars.scope("net").var(name, []).initializer(Initializer::Zeros).param()
            });
            let sgd = Sgd::new(&mut vars, &params, 1.0);
            let sgd = if is_global { sgd.clip_global_norm(1.0) } else { sgd.clip_norm(1.0) };
            let step = Step::new(|cx, [slopes]| {
                let loss =
                    cx.read(&params[0]) * slopes.at(0, 0) + cx.read(&params[1]) * slopes.at(0, 1);
                let gradients: Gradients = cx.gradients(&loss, &params);
                sgd.update(cx, &gradients);
                [gradients.global_norm()]
            });
            for mut step in both_modes(&step) {
                let mut vars = vars.clone();
                let norm =
                    step.run(&mut vars, &[Tensor::from([3.0, 4.0]) * size])?[0].item::<f32>();
                assert!(norm == 5.0 * size || (norm / size - 5.0).abs() < 1e-5, "{norm}");
                assert_close(
                    &Tensor::stack(&[vars.get(&params[0])?, vars.get(&params[1])?], 0),
                    &expected,
                    1e-6,
                );
            }
        }
    }
    Ok(())
}

#[test]
fn layer_norm_is_right_for_large_samples_beside_small_ones() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let norm = bitgrad::layers::LayerNorm::new(vars.scope("norm"), 2);
    let x = Tensor::from([[1e20, 3e20], [1e37, -1e37], [0.03, -0.03]]);
    let small = 0.03 / 0.0019f32.sqrt();
    assert_close(&predict(&norm, &vars, &x)?, &[-1.0, 1.0, 1.0, -1.0, small, -small], 1e-6);
    Ok(())
}
