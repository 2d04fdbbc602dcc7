//! Quantized tables.

use std::sync::Arc;

use bitgrad::export_network;
use bitgrad::layers::Embedding;
use bitgrad::prelude::*;
use bitgrad::quantizers::{AbsMax, AbsMean, Quantizer};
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
