//! A weight that several nodes read stays one weight in training.

use bitgrad::prelude::*;
use bitgrad::{export_network, grad};
use bitgrad_export::Predict;
use bitgrad_onnx::DataType;
use bitgrad_tests::support::assert_near;

use crate::made::{Made, int};

/// Checks the results, and the gradients of their squares, against a formula of the stored tensors.
fn assert_tied<const N: usize>(
    made: &Made,
    x: &Tensor,
    stored: [&Tensor; N],
    formula: impl Fn(&[Tensor; N]) -> Tensor,
) -> Result<()> {
    let (model, mut vars) = made.imported()?;
    let params = model.params();
    assert_eq!((params.len(), vars.params("").len()), (N, N), "{params:?}");
    let mut runner = export_network(model.network(), &vars)?.to_model()?.runner(x.dim(0))?;
    let (inputs, first) = (std::slice::from_ref(x), stored.map(Tensor::clone));
    assert_near("the result", &runner.predict(inputs)?[0], &formula(&first), 1e-4);

    let sgd = Sgd::new(&mut vars, &params, 1.0);
    let mut step = Step::new(|cx, [x]| {
        let loss = model.network().forward(cx, x).square().mean(..);
        sgd.update(cx, &cx.gradients(&loss, &params));
        [loss]
    });
    step.run(&mut vars, inputs)?;
    let (_, gradients) = grad(|all| formula(all).square().mean(..), stored);
    for ((param, first), gradient) in params.iter().zip(stored).zip(&gradients) {
        assert_near(param.path(), &(first - vars.get(param)?), gradient, 1e-4);
    }
    Ok(())
}

#[test]
fn a_layer_that_is_called_twice_has_one_kernel_and_one_bias() -> Result<()> {
    let [x, kernel] = [0, 1].map(|seed| Tensor::random_normal([3, 3], seed));
    let (mut made, bias) = (Made::taking(&[1, 3]), Tensor::random_normal([3], 2));
    let (w, b) = (made.floats(&kernel), made.floats(&bias));
    let hidden = made.node("Gemm", &["x", &w, &b], &[int("transB", 1)]);
    let hidden = made.node("Tanh", &[&hidden], &[]);
    made.node("Gemm", &[&hidden, &w, &b], &[int("transB", 1)]);
    assert_tied(&made, &x, [&kernel, &bias], |[w, b]| {
        let layer = |x: &Tensor| x.matmul(&w.transpose(0, 1)) + b;
        layer(&layer(&x).tanh())
    })
}

#[test]
fn a_head_that_is_the_transposed_embedding_stays_so() -> Result<()> {
    let (mut made, table) = (Made::taking(&[1, 2]), Tensor::random_normal([5, 3], 0));
    let (w, ids) =
        (made.floats(&table), made.node("Cast", &["x"], &[int("to", DataType::Int64 as i64)]));
    let (rows, head) = (made.node("Gather", &[&w, &ids], &[]), made.node("Transpose", &[&w], &[]));
    made.node("MatMul", &[&rows, &head], &[]);
    let x = Tensor::from([[4.0, 0.0], [1.0, 4.0]]);
    assert_tied(&made, &x, [&table], |[w]| {
        w.gather(0, &x.cast(DType::I32).reshape([4])).matmul(&w.transpose(0, 1)).reshape([2, 2, 5])
    })
}

#[test]
fn tied_binary_kernels_are_one_binary_parameter() -> Result<()> {
    let (mut made, bipolar) = (Made::taking(&[1, 4]), "onnx.brevitas/BipolarQuant");
    let (one, w) = (made.float(1.0), made.floats(&Tensor::random_normal([4, 4], 0)));
    let mut last = String::from("x");
    for transposed in [0, 1] {
        let [x, w] = [&last, &w].map(|latent| made.node(bipolar, &[latent, &one], &[]));
        last = made.node("Gemm", &[&x, &w], &[int("transB", transposed)]);
    }
    let (model, vars) = made.imported()?;
    assert!(matches!(&model.params()[..], [kernel] if kernel.is_binary()));
    let summary = export_network(model.network(), &vars)?.summary()?;
    let packed = summary.layers().iter().filter(|layer| layer.input_bits() == Some(1));
    assert_eq!(packed.filter(|layer| layer.why_not_packed().is_none()).count(), 2);
    Ok(())
}

#[test]
fn biases_that_an_exporter_has_merged_because_all_are_zero_are_not_tied() -> Result<()> {
    let mut made = Made::taking(&[1, 3]);
    let (zeros, mut last) = (made.floats(&Tensor::zeros([3])), String::from("x"));
    for seed in 0..2 {
        let kernel = made.floats(&Tensor::random_normal([3, 3], seed));
        last = made.node("Gemm", &[&last, &kernel, &zeros], &[]);
    }
    assert_eq!(made.imported()?.0.params().len(), 4);
    Ok(())
}
