//! Quantized tables, and steps that touch only the rows of their tokens.

use std::sync::Arc;

use bitgrad::export_network;
use bitgrad::layers::Embedding;
use bitgrad::prelude::*;
use bitgrad::quantizers::{AbsMax, AbsMean, Quantizer};
use bitgrad::{Gradients, Precision};
use bitgrad_autograd::internal::{Execution, pass};
use bitgrad_tests::support::{assert_error, both_modes, state, test_device};

const SHAPE: [usize; 2] = [2048, 64];

fn table(quantizer: impl Quantizer) -> (Embedding, Vars) {
    let mut vars = Vars::new(test_device(), 0);
    let builder = Embedding::builder(vars.scope("words"), SHAPE[0], SHAPE[1]);
    (builder.embeddings_quantizer(Some(Arc::new(quantizer) as Arc<dyn Quantizer>)).build(), vars)
}

fn tokens() -> Tensor {
    Tensor::from([[5, 2047, 5]])
}

#[test]
fn a_quantized_table_is_exported_as_its_codes() -> Result<()> {
    // Beside its codes, AbsMax has a scale for each row.
    for ((layer, vars), bits) in
        [(table(SteSign::default()), 1.0), (table(AbsMean), 2.0), (table(AbsMax), 8.5)]
    {
        let network = Network::from_layer(&layer, TensorSpec::batch_of(DType::I32, [3]));
        let model = export_network(&network, &vars)?.to_model()?;
        let codes = (SHAPE[0] * SHAPE[1]) as f64 * bits / 8.0;
        assert!((codes..codes + 1000.0).contains(&(model.as_bytes().len() as f64)), "{bits} bits");

        let want =
            Step::new(|cx, [x]| [layer.forward(cx, x)]).run(&mut vars.clone(), &[tokens()])?;
        assert_eq!(model.runner(1)?.run(&tokens().to_vec::<i32>())?, want[0].to_vec::<f32>());
    }
    Ok(())
}

#[test]
fn a_step_makes_nothing_of_the_table_s_size_but_its_gradient() -> Result<()> {
    for (layer, vars) in [table(SteSign::default()), table(AbsMax)] {
        let params = vars.params("");
        let step = Step::new(|cx, [x]| {
            [cx.gradients(&layer.forward(cx, x).sum(..), &params).iter().next().unwrap().1.clone()]
        });
        let graph = pass(&step, &vars, &[tokens()], Execution::Captured)?.trace.unwrap().graph;
        let is_whole = |node: &&bitgrad_ir::Node| graph.type_of(node.results[0]).shape[..] == SHAPE;
        let first = graph.nodes().iter().find(is_whole).unwrap();
        assert_eq!(first.op.name(), "scatter_add");
    }
    Ok(())
}

/// With `is_whole`, the optimizer gets the gradient as one tensor of the table's shape.
fn training<'a>(layer: &'a Embedding, optimizer: &'a dyn Optimizer, is_whole: bool) -> Step<'a> {
    Step::new(move |cx, [x]| {
        let [first, second] = [x, &x.flip(1)].map(|x| layer.forward(cx, x).cast(DType::F32));
        let factors = Tensor::random_normal(first.shape(), 1);
        let loss = (first * &factors + second.square()).sum(..);
        let gradients: Gradients = cx.gradients(&loss, optimizer.params());
        optimizer.update(cx, &if is_whole { gradients.map(|_, g| g.clone()) } else { gradients });
        [loss]
    })
}

#[test]
fn plain_sgd_takes_memory_and_time_for_the_rows_alone() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 0);
    let layers = [
        Embedding::new(vars.scope("floats"), 16_384, 64),
        Embedding::builder(vars.scope("bits"), 16_384, 64)
            .embeddings_quantizer(SteSign::default())
            .build(),
    ];
    for layer in layers {
        let params = [layer.embeddings().clone()];
        let sgd = Sgd::new(&mut vars, &params, 0.1).clip_global_norm(1.0);
        let sgd = CaseOptimizer::new(&mut vars, &params).case(sgd);
        let step = training(&layer, &sgd, false).precision(Precision::BF16);
        let graph = pass(&step, &vars, &[tokens()], Execution::Captured)?.trace.unwrap().graph;
        assert!(graph.nodes().iter().all(|it| graph.type_of(it.results[0]).bytes() < 4096));
        for mut step in both_modes(&step) {
            // The first applies the constraint to all rows.
            step.run(&mut vars, &[tokens()])?;
            let heap =
                allocation_counter::measure(|| drop(step.run(&mut vars, &[tokens()]).unwrap()));
            assert!(heap.bytes_max < 1 << 20, "{heap:?}");
        }
    }
    Ok(())
}

#[test]
fn updating_rows_gives_the_bits_of_updating_the_table() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 0);
    // The quantizer's constraint clips rows that no step looks up.
    let first = Tensor::random_normal([64, 5], 0);
    let builder = Embedding::builder(vars.scope("words"), 64, 5).embeddings_value(&first);
    let layer = builder.embeddings_quantizer(SteSign::default()).build();
    let params = vars.params("");
    let optimizers: [Box<dyn Optimizer>; 4] = [
        Box::new(Sgd::new(&mut vars, &params, 0.3)),
        Box::new(Sgd::new(&mut vars, &params, 0.3).clip_value(0.5)),
        Box::new(Sgd::new(&mut vars, &params, 0.3).averaged(&mut vars, 0.9)),
        Box::new(Adam::new(&mut vars, &params, 0.3)),
    ];
    let (batches, before) = ([[[5, 63, 5, 5]], [[0, 5, 9, 0]], [[7, 7, 7, 7]]], state(&vars));
    for optimizer in &optimizers {
        let trained = |mut step: Step| {
            let mut vars = vars.clone();
            for (number, batch) in batches.into_iter().enumerate() {
                if number == 2 {
                    vars.set(&params[0], &(vars.get(&params[0])? * 3.0))?;
                }
                step.run(&mut vars, &[Tensor::from(batch)])?;
            }
            Ok::<_, bitgrad::Error>(state(&vars))
        };
        let want = trained(training(&layer, optimizer, true))?;
        for step in both_modes(&training(&layer, optimizer, false)) {
            assert!(trained(step)? == want && want != before);
        }
    }
    assert!(state(&vars) == before, "a snapshot has changed");
    Ok(())
}

#[test]
fn a_table_s_gradient_adds_up_each_token_s_uses() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let zeros = Tensor::zeros([40, 1]);
    let layer = Embedding::builder(vars.scope("words"), 40, 1).embeddings_value(&zeros).build();
    let params = vars.params("");
    let sgd = Sgd::new(&mut vars, &params, 0.5);
    let step = Step::new(|cx, [x, weights]| {
        let gradients = cx.gradients(&(layer.forward(cx, x) * weights).sum(..), &params);
        sgd.update(cx, &gradients);
        [gradients.global_norm()]
    });
    let (tokens, mut want) = (Tensor::from([39, 2, 39, 39]), [0.0; 40]);
    (want[2], want[39]) = (-1.5, -2.0);
    for mut step in both_modes(&step) {
        let (mut vars, weights) = (vars.clone(), Tensor::from([[1.0], [3.0], [1.0], [2.0]]));
        assert_eq!(step.run(&mut vars, &[tokens.clone(), weights])?[0].item::<f32>(), 5.0);
        assert_eq!(vars.get(&params[0])?.to_vec::<f32>(), want);
        // Each use's gradient is finite, and their sum is not.
        let failed =
            step.run(&mut vars, &[tokens.clone(), Tensor::from([[3e38], [0.0], [0.0], [3e38]])]);
        assert_error(failed, &["not finite"]);
        assert_eq!(vars.get(&params[0])?.to_vec::<f32>(), want);
    }
    Ok(())
}

#[test]
fn a_token_out_of_range_is_named_and_changes_nothing() {
    let (layer, mut vars) = table(SteSign::default());
    let params = vars.params("");
    let sgd = Sgd::new(&mut vars, &params, 0.1);
    let step = Step::new(|cx, [x]| {
        sgd.update(cx, &cx.gradients(&layer.forward(cx, x).sum(..), &params));
        []
    });
    let before = state(&vars);
    for mut step in both_modes(&step) {
        assert_error(
            step.run(&mut vars, &[Tensor::from([[1, 2048]])]),
            &["words", "2048", "0..2048"],
        );
        assert_error(
            step.run(&mut vars, &[Tensor::from([[1.0]])]),
            &["words", "tokens are integers"],
        );
    }
    assert!(state(&vars) == before);
}
