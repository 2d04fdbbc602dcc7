//! The zoo with other quantizers, and its feature maps.

use bitgrad::prelude::*;
use bitgrad::quantizers::SteTern;
use bitgrad::zoo::Architecture::{self, *};
use bitgrad::zoo::{ArchitectureBuilder, Built};
use bitgrad_autograd::internal::{self, Execution};
use bitgrad_tests::support::{assert_error, test_device, values};

type Options = fn(ArchitectureBuilder) -> ArchitectureBuilder;

fn build(architecture: Architecture, size: usize, options: Options) -> (Built, Vars) {
    let mut vars = Vars::new(test_device(), 0);
    let builder = architecture.builder(vars.scope("net"), [size, size, 3]);
    (options(builder).build(), vars)
}

/// The widths of the two factors of each product that quantizes either.
fn widths(net: &Built, vars: &Vars) -> Result<Vec<[u32; 2]>> {
    let step = Step::eval(|cx, [x]| [net.forward(cx, x)]);
    let image = Tensor::zeros(net.input_shape()).unsqueeze(0);
    let trace = internal::pass(&step, vars, &[image], Execution::Captured)?.trace.unwrap();
    let all = trace.factors.values().map(|factors| factors.map(|factor| factor.bits));
    let mut widths: Vec<_> = all.filter(|&bits| bits != [32; 2]).collect();
    widths.sort_unstable();
    widths.dedup();
    Ok(widths)
}

#[test]
fn each_stage_has_its_widths_and_takes_the_checkpoint_of_the_one_before() -> Result<()> {
    let stages: [(Options, &[[u32; 2]]); 4] = [
        (|net| net.float_activations().float_weights(), &[]),
        (|net| net.float_weights(), &[[1, 32]]),
        (|net| net, &[[1, 1]]),
        (
            |net| net.input_quantizer(SteTern::default()).kernel_quantizer(SteTern::default()),
            &[[2, 2]],
        ),
    ];
    for architecture in [ReActNetA, MeliusNet22] {
        let mut earlier: Option<Checkpoint> = None;
        for (options, expected) in stages {
            let (net, mut vars) = build(architecture, 32, options);
            assert_eq!(widths(&net, &vars)?, expected, "{architecture}");
            earlier.iter().try_for_each(|checkpoint| checkpoint.restore(&mut vars))?;
            earlier = Some(Checkpoint::new(&vars)?);
        }
    }
    Ok(())
}

/// It has no ReLU, so its signs are all that it has of a nonlinearity.
#[test]
fn float_activations_are_clamped() -> Result<()> {
    let (net, vars) = build(MnistTutorial, 18, |net| net.float_activations().float_weights());
    let kernel = vars.find("net/conv2/kernel").unwrap();
    let mut step = Step::eval(|cx, [x]| {
        let (_, maps) = net.forward_with_features(cx, x, &["norm1", "conv2"]);
        [maps[0].clamp(-1.0, 1.0).conv(&cx.read(&kernel), &Default::default()), maps[1].clone()]
    });
    let outcome = step.run(&vars, &[Tensor::random_normal([2, 18, 18, 3], 0) * 5.0])?;
    assert_eq!(values(&outcome[0]), values(&outcome[1]));
    Ok(())
}

#[test]
fn every_feature_map_has_the_shape_that_is_listed() -> Result<()> {
    for architecture in [QuickNetSmall, RealToBinaryNet, MeliusNet22, BinaryDenseNet28, DoReFaNet] {
        let (net, vars) = build(architecture, 64, |net| net);
        let names: Vec<_> = net.feature_names().collect();
        let step = Step::eval_variadic(|cx, x| net.forward_with_features(cx, &x[0], &names).1);
        let pass =
            internal::pass(&step, &vars, &[Tensor::zeros([1, 64, 64, 3])], Execution::Captured)?;
        assert!(names.len() > 8, "{architecture}");
        for (name, map) in names.iter().zip(&pass.results) {
            assert_eq!(
                map.shape()[1..],
                net.feature_shape(name).unwrap(),
                "{architecture}: {name}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_section_names_its_last_block() -> Result<()> {
    let (net, vars) = build(QuickNetSmall, 32, |net| net.classes(10));
    let (headless, its_vars) = build(QuickNetSmall, 32, |net| net);
    assert_eq!(net.feature_shape("section2"), Some([4, 4, 64]));
    assert_eq!(net.feature_names().last(), Some("section4/block4"));
    let x = Tensor::random_normal([1, 32, 32, 3], 0);
    let run = |name: &str| {
        let mut step = Step::eval(|cx, [x]| {
            let (logits, maps) = net.forward_with_features(cx, x, &[name]);
            [logits, maps[0].clone()]
        });
        step.run(&vars, std::slice::from_ref(&x))
    };
    let outcome = run("section4")?;
    assert_eq!(values(&outcome[0]), values(&predict(&net, &vars, &x)?));
    assert_eq!(values(&outcome[1]), values(&predict(&headless, &its_vars, &x)?));
    assert_error(run("section"), &["`section`", "section1/block1"]);
    Ok(())
}
