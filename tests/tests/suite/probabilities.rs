//! Losses refuse probabilities through whatever leaves them probabilities, and take all else.

use bitgrad::layers::{Activation, Dropout, GlobalAveragePool1d, Merge};
use bitgrad::losses::{binary_cross_entropy, cross_entropy, soft_cross_entropy};
use bitgrad::prelude::*;
use bitgrad_tests::support::{assert_error, both_modes};

/// Of probabilities `[2, 3]`, and of the logits that they came from.
type Head = fn(&Cx, &Tensor, &Tensor) -> Tensor;

fn run(head: Head, expect: impl Fn(&str, Result<()>)) {
    let softmax = Step::new(|cx, [x]| {
        let y = head(cx, &x.softmax(-1), x);
        [cross_entropy(&y, &y.argmax(-1))]
    });
    let sigmoid = Step::new(|cx, [x]| {
        let y = head(cx, &x.sigmoid(), x);
        [binary_cross_entropy(&y, &y.greater(0.5))]
    });
    let batch = [Tensor::random_normal([2, 3], 0)];
    for (name, step) in [("softmax", softmax), ("sigmoid", sigmoid)] {
        for mut step in both_modes(&step) {
            expect(name, step.run(&mut Vars::new(Device::cpu(), 0), &batch).map(drop));
        }
    }
}

#[test]
fn probabilities_are_refused_whatever_they_pass_through() {
    let heads: [Head; 17] = [
        |cx, p, _| Dropout::new(0.5).forward(cx, p),
        |cx, p, _| Dropout::spatial(0.9).forward(cx, &p.unsqueeze(1)).flatten(1),
        |cx, p, _| GlobalAveragePool1d::new().forward(cx, &p.unsqueeze(0)),
        |cx, p, _| Merge::Average.apply(cx, &[p, p, p]),
        |_, p, _| p.transpose(0, 1),
        |_, p, _| p.slice(1, 1..).flip(0),
        |_, p, _| Tensor::concat(&[p, p], 0).repeat(0, 2).pad(1, 0, 1, 0.0),
        |_, p, _| p.unsqueeze(0).max_pool(2, 1, Padding::Same).average_pool(2, 1, Padding::Same),
        |_, p, _| p.max(0).detach().cast(DType::F16),
        |_, p, _| p.mean(0).relu(),
        |_, p, _| p.clamp(1e-7, 1.0 - 1e-7),
        |_, p, _| p + 1e-7,
        |_, p, _| 1.0 - p,
        |_, p, _| p * 0.3 + p.square() * 0.7,
        |_, p, x| p * x.greater(0.0),
        |_, p, x| x.greater(0.0).select(p, 0.0),
        |_, p, _| p.log().exp(),
    ];
    for head in heads {
        run(head, |name, result| assert_error(result, &["expected logits", name]));
    }
    run(|_, _, x| x.log_softmax(-1).exp(), |_, result| assert_error(result, &["softmax"]));
    run(
        |cx, _, x| Activation::HardSigmoid.forward(cx, x),
        |_, result| assert_error(result, &["hard sigmoid"]),
    );
}

#[test]
fn logits_that_are_made_from_probabilities_pass() {
    let heads: [Head; 8] = [
        |_, p, _| p.log(),
        |_, p, _| p * 30.0,
        |_, p, _| p - 0.5,
        |_, p, x| p * x,
        |_, p, x| (p * x).clamp(0.0, 1.0),
        |_, p, x| Tensor::concat(&[p, x], 1),
        |_, p, x| p.matmul(&x.transpose(0, 1)),
        |cx, _, x| Dropout::new(0.5).forward(cx, &x.log_softmax(-1)),
    ];
    for head in heads {
        run(head, |_, result| result.unwrap());
    }
}

#[test]
fn logits_are_refused_as_soft_targets() {
    let step = Step::eval(|_, [targets]| [soft_cross_entropy(&Tensor::zeros([1, 2]), targets)]);
    let vars = Vars::new(Device::cpu(), 0);
    for mut step in both_modes(&step) {
        assert!(step.run(&vars, &[[[0.0, 1.0]].into()]).is_ok());
        assert_error(
            step.run(&vars, &[[[-1.0, 1.0]].into()]),
            &["no probability", "soft_cross_entropy"],
        );
    }
}

#[test]
fn predicted_probabilities_are_refused_too() -> Result<()> {
    let (vars, x) = (Vars::new(Device::cpu(), 0), Tensor::random_normal([200, 3], 0));
    let refusal = |y: Tensor| {
        let loss = std::panic::AssertUnwindSafe(|| cross_entropy(&y, &y.argmax(1)));
        std::panic::catch_unwind(loss).err().map(|panic| *panic.downcast::<String>().unwrap())
    };
    let softmax = predict(WithSoftmax::new(Activation::Relu), &vars, &x)?;
    assert!(refusal(softmax.log()).is_none());
    assert!(refusal(softmax).unwrap().contains("softmax"));
    assert!(refusal(predict(Activation::Sigmoid, &vars, &x)?).unwrap().contains("sigmoid"));
    assert!(refusal(predict(Activation::Relu, &vars, &x)?).is_none());
    Ok(())
}
