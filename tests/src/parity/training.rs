//! The tables of losses, metrics and optimizers.

use bitgrad::losses::*;
use bitgrad::metrics::*;
use bitgrad::prelude::*;

use super::{Case, between, normal, positions};

/// A row whose targets are data. It must give `expected` for the logits `[[0, ln 3]]`, whose
/// probabilities are 1/4 and 3/4.
fn loss(
    name: &str,
    function: fn(&Tensor, &Tensor) -> Tensor,
    (small, random): &(Tensor, Tensor),
    expected: f32,
) -> Case {
    let targets = [small.clone(), random.clone()];
    Case::op(name, move |[y]| function(y, &targets[usize::from(y.dim(0) > 1)]))
        .gives([[[0.0, 3f32.ln()]].into()], expected)
        .on([normal([5, 37], 1) * 4.0])
}

pub fn losses() -> Vec<Case> {
    let labels = &(Tensor::from([1]), positions([5], 37));
    let shares = &(Tensor::from([[0.0, 1.0]]), between([5, 37], 0.0, 2.0 / 37.0));
    let teacher = &(Tensor::from([[0.0, 0.0]]), normal([5, 37], 2));
    let (miss, hit) = (4f32.ln(), (4.0f32 / 3.0).ln());
    let smoothed = 0.25 * miss + 0.75 * hit;
    vec![
        loss("cross_entropy", cross_entropy, labels, hit),
        Case::op("cross_entropy of saturated logits", |[y, labels]| cross_entropy(y, labels))
            .gives([[[100.0, 0.0, -100.0]].into(), [2].into()], 200.0)
            .on_large([normal([130, 1000], 1), positions([130], 1000)]),
        loss("cross_entropy_smoothed", |y, t| cross_entropy_smoothed(y, t, 0.5), labels, smoothed),
        loss("soft_cross_entropy", soft_cross_entropy, shares, hit),
        loss(
            "soft_cross_entropy_smoothed",
            |y, t| soft_cross_entropy_smoothed(y, t, 0.5),
            shares,
            smoothed,
        ),
        loss("binary_cross_entropy", binary_cross_entropy, shares, (2f32.ln() + hit) / 2.0),
        loss("mean_squared_error", mean_squared_error, teacher, 3f32.ln().powi(2) / 2.0),
        loss("mean_absolute_error", mean_absolute_error, teacher, 3f32.ln() / 2.0),
        loss("squared_hinge", squared_hinge, shares, 0.5),
        loss(
            "distillation",
            |y, t| distillation(y, t, 1.0),
            teacher,
            (miss + hit) / 2.0 - 2f32.ln(),
        ),
        Case::op("Loss with weights and an ignored label", |[y, labels, weights]| {
            let loss = Loss::cross_entropy().class_weights([1.0, 3.0]).ignore_label(2);
            loss.weighted_mean(y, labels, weights)
        })
        .gives(
            [[[0.0, 3f32.ln()]; 3].into(), [0, 1, 2].into(), [2, 1, 5].into()],
            (2.0 * miss + 3.0 * hit) / 5.0,
        )
        .on([normal([5, 7, 2], 1), positions([5, 7], 3), positions([5], 4)]),
        Case::op("Loss for each sample", |[y, labels]| {
            Loss::cross_entropy().ignore_label(2).per_sample(y, labels)
        })
        .gives([[[0.0, 3f32.ln()]; 3].into(), [0, 1, 2].into()], [miss, hit, 0.0])
        .on([normal([5, 7, 2], 1), positions([5, 7], 3)]),
        loss("accuracy", accuracy, labels, 1.0).without_gradient(),
        loss("top_k_accuracy", |y, t| top_k_accuracy(y, t, 2), labels, 1.0).without_gradient(),
        loss("binary_accuracy", binary_accuracy, shares, 1.0).without_gradient(),
    ]
}

/// A small binarized network under one optimizer. Larq's recorded steps check the values.
fn optimizer<O: Optimizer + 'static>(name: &str, build: fn(&mut Vars, &[Var]) -> O) -> Case {
    let network = |mut scope: Scope| {
        let dense = QuantDense::builder(scope.scope("dense"), 33, 5).use_bias(false).build();
        Sequential::new().then(dense).then(BatchNorm::new(scope.scope("norm"), 5))
    };
    Case::layer(name, network).on([normal([4, 33], 1)]).optimized(build)
}

pub fn optimizers() -> Vec<Case> {
    vec![
        optimizer("Sgd", |vars, params| Sgd::new(vars, params, Cosine::new(0.1, 4))),
        optimizer("Sgd with momentum", |vars, params| {
            Sgd::new(vars, params, 0.1).momentum(vars, 0.9)
        }),
        optimizer("Sgd with Nesterov's", |vars, params| {
            Sgd::new(vars, params, 0.1).nesterov(vars, 0.9)
        }),
        optimizer("Adam", |vars, params| Adam::new(vars, params, 0.1))
            .on_large([normal([2100, 33], 1)]),
        optimizer("AdamW", |vars, params| AdamW::new(vars, params, 0.1).weight_decay(0.1)),
        optimizer("RmsProp", |vars, params| RmsProp::new(vars, params, 0.1)),
        optimizer("RmsProp, centred, with momentum", |vars, params| {
            RmsProp::new(vars, params, 0.1).momentum(vars, 0.9).centered(vars)
        }),
        optimizer("CaseOptimizer of Bop and Adam", |vars, params| {
            let (binary, float): (Vec<_>, Vec<_>) =
                params.iter().cloned().partition(Var::is_binary);
            CaseOptimizer::new(vars, params)
                .case(Bop::new(vars, &binary).gamma(0.1).threshold(1e-3))
                .case(Adam::new(vars, &float, 0.1))
        }),
        optimizer("Clipped by value", |vars, params| Sgd::new(vars, params, 0.1).clip_value(0.1)),
        optimizer("Clipped by norm", |vars, params| Sgd::new(vars, params, 0.1).clip_norm(0.1)),
        optimizer("Clipped by global norm", |vars, params| {
            Sgd::new(vars, params, 0.1).clip_global_norm(0.1)
        }),
        optimizer("Averaged", |vars, params| Adam::new(vars, params, 0.1).averaged(vars, 0.9)),
        optimizer("Accumulated", |vars, params| Adam::new(vars, params, 0.1).accumulate(vars, 2)),
    ]
}
