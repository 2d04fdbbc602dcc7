//! Losses and metrics against their formulas.

use bitgrad_autograd::{DType, ErrorKind, Step, Tensor, grad};
use bitgrad_layers::losses::*;
use bitgrad_layers::metrics::*;

use crate::support::*;

type Loss = fn(&Tensor, &Tensor) -> Tensor;

fn run(loss: Loss, prediction: Tensor, target: Tensor) -> bitgrad_autograd::Result<f32> {
    Ok(Step::eval(|_, [y, t]| [loss(y, t)]).run(&fresh(), &[prediction, target])?[0].item())
}

#[test]
fn cross_entropies_have_their_formulas_values() {
    let logits = Tensor::from([[0.5, 0.25, 0.25], [0.125, 0.125, 0.75]]).log() + 3.0;
    let labels = Tensor::from([0, 1]);
    let plain = -(0.5_f32.ln() + 0.125_f32.ln()) / 2.0;
    let uniform = -(0.5_f32 * 0.25 * 0.25 * 0.125 * 0.125 * 0.75).ln() / 6.0;
    let got = [
        cross_entropy(&logits, &labels),
        cross_entropy(&logits, &labels.unsqueeze(1).cast(DType::U8)),
        soft_cross_entropy(&logits, &labels.one_hot(3)),
        cross_entropy_smoothed(&logits, &labels, 0.2),
        soft_cross_entropy_smoothed(&logits, &labels.one_hot(3), 0.2),
    ];
    let smoothed = 0.8 * plain + 0.2 * uniform;
    assert_close(&got.map(|loss| loss.item()), &[plain, plain, plain, smoothed, smoothed]);
}

#[test]
fn elementwise_losses_have_their_formulas_values() {
    let (y, t) = (Tensor::from([0.0, 3.0, -0.5]), Tensor::from([1, 0, 0]));
    let binary = (2_f32.ln() + (1.0 + 3_f32.exp()).ln() + (1.0 + (-0.5_f32).exp()).ln()) / 3.0;
    let losses: [Loss; 4] =
        [mean_squared_error, mean_absolute_error, squared_hinge, binary_cross_entropy];
    assert_close(&losses.map(|loss| loss(&y, &t).item()), &[10.25 / 3.0, 1.5, 17.25 / 3.0, binary]);

    let saturated = Tensor::from([200.0, 0.0]);
    let (loss, [slope]) = grad(|[y]| binary_cross_entropy(y, &Tensor::zeros([2])), [&saturated]);
    assert_close(
        &[&[loss.item()], &slope.to_vec()[..]].concat(),
        &[100.0 + 2_f32.ln() / 2.0, 0.5, 0.25],
    );
}

#[test]
fn distillation_moves_only_the_student() {
    let (student, teacher) = (Tensor::zeros([1, 2]), Tensor::from([[9_f32.ln(), 0.0]]));
    let (loss, [of_student, of_teacher]) =
        grad(|[s, t]| distillation(s, t, 2.0), [&student, &teacher]);
    assert_close(&[loss.item()], &[4.0 * (0.75 * 1.5_f32.ln() + 0.25 * 0.5_f32.ln())]);
    assert_close(&of_student.to_vec(), &[-0.5, 0.5]);
    assert_eq!(of_teacher.to_vec::<f32>(), [0.0; 2]);
}

#[test]
fn a_temperature_does_not_make_logits_probabilities() {
    let logits = Tensor::from([[0.0, 1.0]]).sigmoid() * 10.0;
    assert_eq!(distillation(&logits, &logits, 10.0).item::<f32>(), 0.0);
}

#[test]
fn half_precision_predictions_are_scored_in_f32() {
    let loss = mean_squared_error(&Tensor::from([1000.0]).cast(DType::F16), &Tensor::zeros([1]));
    assert_eq!((loss.item::<f32>(), loss.dtype()), (1e6, DType::F32));
}

#[test]
fn ties_and_nans_do_not_count_as_right() {
    let scores =
        Tensor::from([[1.0, 1.0, 1.0], [1.0, 1.0, 1.0], [1.0, 1.0, 1.0], [f32::NAN, 0.0, 0.0]]);
    let labels = Tensor::from([0, 1, 2, 0]);
    assert_eq!(accuracy(&scores, &labels).item::<f32>(), 0.25);
    assert_eq!(accuracy(&scores, &labels.one_hot(3)).item::<f32>(), 0.25);
    assert_eq!(top_k_accuracy(&scores, &labels, 2).item::<f32>(), 0.5);
    let logits = Tensor::from([2.0, 0.0, 1.0, f32::NAN]);
    assert_eq!(binary_accuracy(&logits, &Tensor::from([1, 0, 0, 0])).item::<f32>(), 0.5);
}

#[test]
fn a_label_out_of_range_is_an_error() {
    let scores: [Loss; 2] = [cross_entropy, accuracy];
    for (score, label) in scores.into_iter().flat_map(|score| [(score, -1), (score, 3)]) {
        let error = run(score, Tensor::zeros([1, 3]), Tensor::from([label])).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfRange, "{error}");
    }
}

#[test]
fn misuse_is_refused_with_advice() {
    let (logits, labels) = (|| Tensor::zeros([2, 3]), || Tensor::from([0, 0]));
    assert_error(run(cross_entropy, logits(), logits()), &["soft_cross_entropy"]);
    assert_error(run(cross_entropy, logits(), Tensor::from([0])), &["[2, 3]", "[2]", "[1]"]);
    assert_error(run(cross_entropy, Tensor::zeros([2, 1]), labels()), &["binary_cross_entropy"]);
    assert_error(run(accuracy, Tensor::from(1.0), labels()), &["two classes"]);
    assert_error(run(|y, t| cross_entropy_smoothed(y, t, 2.0), logits(), labels()), &["smoothing"]);
    assert_error(run(|y, t| distillation(y, t, 0.0), logits(), logits()), &["temperature"]);
    assert_error(
        run(|y, t| distillation(y, &t.softmax(-1), 1.0), logits(), logits()),
        &["softmax"],
    );
    assert_error(
        run(|y, t| binary_cross_entropy(&y.sigmoid(), t), logits(), logits()),
        &["sigmoid"],
    );
    let half = |y: &Tensor, t: &Tensor| soft_cross_entropy(&y.softmax(-1).cast(DType::F16), t);
    assert_error(run(half, logits(), logits()), &["softmax"]);
}
