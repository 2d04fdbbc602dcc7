use bitgrad::grad;
use bitgrad::layers::GroupNorm;
use bitgrad_tests::support::{assert_close, assert_error, both_modes, test_device};

use super::*;

#[test]
fn values_and_gradients_are_pytorchs() -> Result<()> {
    let (case, mut vars) = (recorded("group_norm"), Vars::new(test_device(), 0));
    let norm = GroupNorm::new(vars.scope("norm"), 6, 3);
    for name in ["gamma", "beta"] {
        vars.set(&vars.find(&format!("norm/{name}")).unwrap(), &floats(&case[name]))?;
    }
    let step = Step::eval(|cx, [x]| {
        let (_, [gradient]) = grad(|[x]| norm.forward(cx, x).square().sum(..), [x]);
        [norm.forward(cx, x), gradient]
    });
    for mut step in both_modes(&step) {
        let outcome = step.run(&vars, &[floats(&case["x"])])?;
        assert_recorded("y", &outcome[0], &case["y"]);
        assert_recorded("gradient", &outcome[1], &case["gradient"]);
    }
    Ok(())
}

#[test]
fn values_whose_squares_overflow_are_normalized() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let norm = GroupNorm::new(vars.scope("norm"), 4, 2);
    let y = predict(&norm, &vars, &Tensor::from([[1e30, 3e30, 7.0, 7.0]]))?;
    assert_close(&y, &[-1.0, 1.0, 0.0, 0.0], 1e-6);
    Ok(())
}

#[test]
fn groups_must_divide_the_channels() {
    for groups in [0, 4, 12] {
        let mut vars = Vars::new(test_device(), 0);
        let norm = GroupNorm::new(vars.scope("norm"), 6, groups);
        assert_error(predict(&norm, &vars, &Tensor::ones([1, 6])), &["norm", "6 channels"]);
    }
}
