//! A class whose logit is minus infinity is as good as absent.

use bitgrad::losses::*;
use bitgrad::{grad, prelude::*};
use bitgrad_tests::support::{assert_close, values};

const MASK: f32 = f32::NEG_INFINITY;

/// The loss and the slopes of the logits `[0, ln 3, MASK]`, whose probabilities are 1/4, 3/4 and 0.
#[track_caller]
fn check(loss: impl Fn(&Tensor) -> Tensor, expected: f32, slope: f32) {
    let (value, [slopes]) = grad(|[x]| loss(x), [&Tensor::from([[0.0, 3f32.ln(), MASK]])]);
    assert_close(&value, &[expected], 1e-6);
    assert_close(&slopes, &[slope, -slope, 0.0], 1e-6);
}

/// The cross-entropy of those logits, with this target for the first class.
fn entropy(first: f32) -> f32 {
    -first * 0.25f32.ln() - (1.0 - first) * 0.75f32.ln()
}

#[test]
fn softmax_losses_are_those_over_the_other_classes() {
    let (label, soft) = (Tensor::from([0]), Tensor::from([[0.75, 0.25, 0.0]]));
    check(|x| cross_entropy(x, &label), entropy(1.0), -0.75);
    check(|x| cross_entropy_smoothed(x, &label, 0.2), entropy(0.9), -0.65);
    check(|x| soft_cross_entropy(x, &soft), entropy(0.75), -0.5);
    check(|x| soft_cross_entropy_smoothed(x, &soft, 0.2), entropy(0.7), -0.45);
    let teacher = Tensor::from([[3f32.ln(), 0.0, MASK]]);
    check(|x| distillation(x, &teacher, 1.0), entropy(0.75) - entropy(0.25), -0.5);
    check(|x| distillation(&(x * 2.0), &(&teacher * 2.0), 2.0) / 4.0, 0.5 * 3f32.ln(), -0.5);
}

#[test]
fn a_class_that_only_the_teacher_masks_is_trained_away() {
    let teacher = Tensor::from([[0.0, MASK]]);
    let (loss, [slopes]) = grad(|[x]| distillation(x, &teacher, 1.0), [&Tensor::zeros([1, 2])]);
    assert_close(&loss, &[2f32.ln()], 1e-6);
    assert_close(&slopes, &[-0.5, 0.5], 1e-6);
}

#[test]
fn losses_of_single_logits_charge_nothing_for_a_right_infinity() {
    let (x, targets) = (Tensor::from([MASK, -MASK, 0.0, 0.0]), Tensor::from([0.0, 1.0, 0.0, 1.0]));
    let (loss, [slopes]) = grad(|[x]| binary_cross_entropy(x, &targets), [&x]);
    assert_close(&loss, &[2f32.ln() / 2.0], 1e-6);
    assert_close(&slopes, &[0.0, 0.0, 0.125, -0.125], 1e-6);
    let (loss, [slopes]) = grad(|[x]| squared_hinge(x, &targets), [&x]);
    assert_eq!((values(&loss), values(&slopes)), (vec![0.5], vec![0.0, 0.0, 0.5, -0.5]));
}

#[test]
fn a_masked_target_and_a_nan_are_not_hidden() {
    let (x, wanted) = (Tensor::from([[0.0, MASK]]), Tensor::from([[0.5, 0.5]]));
    for loss in [soft_cross_entropy(&x, &wanted), distillation(&x, &wanted, 1.0)] {
        assert_eq!(loss.item::<f32>(), f32::INFINITY);
    }
    let nan = Tensor::from([[0.0, f32::NAN]]);
    assert!(soft_cross_entropy(&nan, &[[1.0, 0.0]].into()).item::<f32>().is_nan());
    assert!(distillation(&nan, &x, 1.0).item::<f32>().is_nan());
}
