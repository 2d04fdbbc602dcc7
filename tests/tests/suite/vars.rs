//! The store of variables, their first values, and random draws.

use bitgrad::prelude::*;
use bitgrad::{Distribution, ErrorKind, Fan, Role};
use bitgrad_tests::support::{assert_close, assert_error, both_modes, state, test_devices, values};

fn store() -> Vars {
    Vars::new(Device::cpu(), 42)
}

#[test]
fn paths_select_parameters_in_the_order_they_were_made() {
    let mut vars = store();
    let mut net = vars.scope("net");
    net.scope("conv").var("kernel", [2]).param();
    net.scope("conv1").var("kernel", [2]).param();
    net.scope("conv").var("bias", [2]).param();
    net.scope("conv").var("mean", [2]).state();
    let paths =
        |path| vars.params(path).iter().map(|var| var.path().to_owned()).collect::<Vec<_>>();
    assert_eq!(paths("net/conv"), ["net/conv/kernel", "net/conv/bias"]);
    assert_eq!((paths("").len(), paths("net/").len(), paths("ne").len()), (3, 3, 0));
    assert_eq!(vars.find("net/conv/mean").map(|var| var.role()), Some(Role::State));
    assert_eq!(vars.find("net/conv"), None);
}

#[test]
fn a_mistake_in_a_constructor_fails_every_step_and_names_the_variable() {
    type Constructor = fn(Scope) -> Var;
    let mistakes: [(Constructor, &str); 5] = [
        (|mut net| (net.var("w", [2]).param(), net.var("w", [3]).state()).1, "taken"),
        (|mut net| net.var("w", [2]).value(&Tensor::ones([3])).param(), "does not fit"),
        (|mut net| net.var("w", []).value(&1.into()).param(), "cast it to f32"),
        (|mut net| net.var("w", [4]).initializer(Initializer::Orthogonal(1.0)).param(), "matrix"),
        (|mut net| net.var("w", [usize::MAX, 2]).param(), "large"),
    ];
    for (mistake, words) in mistakes {
        let mut vars = store();
        let w = mistake(vars.scope("net"));
        assert_error(vars.check(), &["`net/w`", words, file!()]);
        for mut step in both_modes(&Step::eval(|cx, []| [cx.read(&w)])) {
            assert_error(step.run(&vars, &[]), &["`net/w`", words]);
        }
    }
}

#[test]
fn a_handle_from_another_store_is_refused_even_by_a_replay() {
    let (mut own, mut other) = (store(), store());
    let w = own.scope("net").var("w", [2]).param();
    other.scope("net").var("w", [2]).param();
    assert_error(other.get(&w), &["`net/w`", "another `Vars`"]);
    assert_error(other.set(&w, &Tensor::ones([2])), &["another `Vars`"]);
    let step = Step::new(|cx, [x]| {
        cx.write(&w, x);
        []
    });
    let before = state(&other);
    for mut step in both_modes(&step) {
        step.run(&mut own, &[Tensor::ones([2])]).unwrap();
        assert_error(step.run(&mut other, &[Tensor::ones([2])]), &["another `Vars`"]);
    }
    assert_eq!(state(&other), before);
}

#[test]
fn snapshots_and_values_that_were_read_never_change() {
    let mut vars = store();
    let w = vars.scope("net").var("w", [2]).param();
    let step = Step::new(|cx, []| {
        cx.write(&w, &(cx.read(&w) + cx.random_uniform([2]) * 0.0 + 1.0));
        []
    });
    for mut step in both_modes(&step) {
        let mut vars = vars.clone();
        step.run(&mut vars, &[]).unwrap();
        let (snapshot, read, before) = (vars.clone(), vars.get(&w).unwrap().clone(), state(&vars));
        (0..3).for_each(|_| drop(step.run(&mut vars, &[]).unwrap()));
        assert_eq!((values(vars.get(&w).unwrap()), values(&read)), (vec![4.0; 2], vec![1.0; 2]));
        assert_eq!(state(&snapshot), before);
    }
    assert_eq!(vars.set(&w, &Tensor::ones([3])).unwrap_err().kind(), ErrorKind::Shape);
    assert_eq!(vars.set(&w, &[1, 2].into()).unwrap_err().kind(), ErrorKind::DType);
}

#[test]
fn a_first_value_depends_on_the_seed_and_the_path_alone() {
    let drawn = |device, seed, paths: &[&str]| {
        let mut vars = Vars::new(device, seed);
        let make =
            |path| vars.scope("net").var(path, [37]).initializer(Initializer::HeNormal).param();
        let last = paths.iter().map(make).collect::<Vec<_>>().pop().unwrap();
        values(vars.get(&last).unwrap())
    };
    let w = drawn(Device::cpu(), 1, &["w"]);
    assert!(test_devices().all(|device| drawn(device, 1, &["other", "w"]) == w));
    assert_ne!(drawn(Device::cpu(), 2, &["w"]), w);
    assert_ne!(drawn(Device::cpu(), 1, &["v"]), w);
}

#[test]
fn initializers_have_the_moments_and_limits_of_keras() {
    use Initializer::*;
    // The fans are 9 * 40 and 9 * 120. A normal that is cut off at 2 has this deviation.
    let (fan_in, fan_out, cut) = (360.0f64, 1080.0, 0.879_625_66);
    let uniform = |variance: f64| (0.0, variance.sqrt(), 3f64.sqrt(), 1.8);
    let truncated = |variance: f64| (0.0, variance.sqrt(), 2.0 / cut, 2.3655);
    let cases = [
        (RandomUniform(1.0, 3.0), (2.0, (1.0f64 / 3.0).sqrt(), 3f64.sqrt(), 1.8)),
        (RandomNormal(1.0, 2.0), (1.0, 2.0, 6.0, 3.0)),
        (TruncatedNormal(0.0, 2.0), truncated(4.0 * cut * cut)),
        (GlorotUniform, uniform(2.0 / (fan_in + fan_out))),
        (GlorotNormal, truncated(2.0 / (fan_in + fan_out))),
        (HeUniform, uniform(2.0 / fan_in)),
        (HeNormal, truncated(2.0 / fan_in)),
        (LecunUniform, uniform(1.0 / fan_in)),
        (LecunNormal, truncated(1.0 / fan_in)),
        (
            VarianceScaling(3.0, Fan::Out, Distribution::Normal),
            (0.0, (3.0 / fan_out).sqrt(), 6.0, 3.0),
        ),
    ];
    for (initializer, (mean, std, limit, kurtosis)) in cases {
        let drawn = initializer.draw([3, 3, 40, 120], 5).unwrap().to_vec::<f64>();
        let standard: Vec<f64> = drawn.iter().map(|x| (x - mean) / std).collect();
        let count = standard.len() as f64;
        // Five standard errors: a normal's first, second and fourth powers have variances 1, 2 and 96.
        for (power, expected, variance) in [(1, 0.0, 1.0), (2, 1.0, 2.0), (4, kurtosis, 96.0)] {
            let moment = standard.iter().map(|x| x.powi(power)).sum::<f64>() / count;
            let allowed = 5.0 * (variance / count).sqrt();
            assert!(
                (moment - expected).abs() < allowed,
                "{initializer:?}: moment {power} is {moment}"
            );
        }
        assert!(standard.iter().all(|x| x.abs() <= limit * 1.000_001), "{initializer:?}");
    }
}

#[test]
fn orthogonal_and_identity_matrices_are_what_they_say() {
    let identity = |size, gain| values(&Initializer::Identity(gain).draw([size, size], 0).unwrap());
    assert_eq!(
        values(&Initializer::Identity(2.0).draw([2, 3], 0).unwrap()),
        [2., 0., 0., 0., 2., 0.]
    );
    let tall = Initializer::Orthogonal(2.0).draw([2, 3, 4], 1).unwrap().reshape([6, 4]);
    assert_close(&tall.transpose(0, 1).matmul(&tall), &identity(4, 4.0), 1e-5);
    let wide = Initializer::Orthogonal(1.0).draw([3, 7], 1).unwrap();
    assert_close(&wide.matmul(&wide.transpose(0, 1)), &identity(3, 1.0), 1e-5);
}

#[test]
fn random_bits_are_the_same_in_every_mode_and_new_in_every_call_and_step() {
    let step = Step::new(|cx, []| {
        [cx.random_uniform([70]), cx.random_uniform([70]), cx.random_normal([70])]
    });
    let draws = |mut step: Step, device: Device| -> Vec<Vec<f32>> {
        let mut vars = Vars::new(device, 9);
        let outputs = (0..2).flat_map(|_| step.run(&mut vars, &[]).unwrap().into_outputs());
        outputs.map(|output| values(&output)).collect()
    };
    let first = draws(step.clone(), Device::cpu());
    assert!((0..6).all(|i| (0..i).all(|j| first[i] != first[j])));
    for device in test_devices() {
        assert!(both_modes(&step).into_iter().all(|step| draws(step, device) == first));
    }
}

#[test]
fn constraints_and_regularizers_follow_their_formulas() {
    let w = Tensor::from([[3.0, -0.3], [-4.0, 0.4]]);
    assert_eq!(values(&Constraint::clip(1.0).apply(&w)), [1.0, -0.3, -1.0, 0.4]);
    assert_eq!(values(&Constraint::non_negative().apply(&w)), [3.0, 0.0, 0.0, 0.4]);
    assert_close(&Constraint::max_norm(1.0, [0]).apply(&w), &[0.6, -0.3, -0.8, 0.4], 1e-6);
    assert_close(&Regularizer::l1_l2(1.0, 0.1).apply(&w), &[7.7 + 2.525], 1e-5);
}

#[test]
fn no_two_uses_of_one_seed_are_correlated() -> Result<()> {
    const COUNT: usize = 2500;
    let mut vars = Vars::new(Device::cpu(), 42);
    let w = vars.scope("net").var("w", [COUNT]).initializer(Initializer::HeNormal).param();
    let mut step = Step::new(|cx, [x]| [Dropout::new(0.5).forward(cx, x)]);
    let draws = [
        step.run(&mut vars, &[Tensor::ones([COUNT])])?[0].clone(),
        vars.get(&w)?.clone(),
        Tensor::random_normal([COUNT], 42),
        Tensor::random_uniform([COUNT], 42),
        Initializer::HeUniform.draw([COUNT], 42)?,
    ];
    let centred = draws.map(|draw| {
        let values = draw.to_vec::<f64>();
        let mean = values.iter().sum::<f64>() / COUNT as f64;
        values.iter().map(|value| value - mean).collect::<Vec<_>>()
    });
    let dot =
        |a: usize, b: usize| centred[a].iter().zip(&centred[b]).map(|(a, b)| a * b).sum::<f64>();
    for (a, b) in (0..centred.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
        // Four standard errors.
        let correlation = dot(a, b) / (dot(a, a) * dot(b, b)).sqrt();
        assert!(correlation.abs() < 0.08, "{correlation} between draws {a} and {b}");
    }
    Ok(())
}
