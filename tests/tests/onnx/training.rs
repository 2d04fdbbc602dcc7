//! Training an imported model further, against the passes that the scripts in `fixtures/onnx` record.

use std::path::Path;

use bitgrad::data::Safetensors;
use bitgrad::prelude::*;
use bitgrad::{Import, grad};
use bitgrad_export::Predict;
use bitgrad_onnx::{DataType, TensorProto};
use bitgrad_tests::support::{assert_close, both_modes, values};

use crate::made::{Made, int};
use crate::recorded::imported;

/// From PyTorch's layout. The dense layer follows an image of 4 channels and 9 pixels.
fn as_ours(tensor: Tensor) -> Tensor {
    match tensor.rank() {
        4 => tensor.permute([2, 3, 1, 0]),
        2 => tensor.reshape([5, 4, 9]).permute([2, 1, 0]).reshape([36, 5]),
        _ => tensor,
    }
}

#[test]
fn a_training_pass_is_that_of_brevitas() -> Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/onnx/gradients");
    for style in ["qonnx", "qcdq"] {
        let (model, first) = imported(&Import::new(folder.join(format!("{style}.onnx"))))?;
        let recorded = Safetensors::open(folder.join(format!("{style}.safetensors")))?;
        let params = model.params();
        let step = Step::new_variadic(|cx, batch| {
            let loss = cross_entropy(&model.network().forward(cx, &batch[0]), &batch[1]);
            let gradients = cx.gradients(&loss, &params);
            params.iter().map(|param| gradients.get(param).unwrap().clone()).chain([loss]).collect()
        });
        // A weight in the file for each recorded tensor, except the batch and the loss.
        assert_eq!(model.weights().len(), recorded.tensors()?.len() - 3, "{style}");
        for mut step in both_modes(&step) {
            let mut vars = first.clone();
            let outcome =
                step.run(&mut vars, &[recorded.get("input")?, recorded.get("labels")?])?;
            assert_close(&outcome[params.len()], &values(&recorded.get("loss")?), 1e-5);
            for weight in model.weights() {
                let (kind, got) = match params.iter().position(|param| param == weight.var()) {
                    Some(at) => ("grad", &outcome[at]),
                    None => ("after", vars.get(weight.var())?),
                };
                let wanted = as_ours(recorded.get(&format!("{kind}/{}", weight.name()))?);
                let error = (got - &wanted).abs().max(..) / wanted.abs().max(..);
                assert!(error.item::<f32>() < 1e-4, "{style}: {} by {error}", weight.name());
            }
        }
    }
    Ok(())
}

#[test]
fn hand_written_estimators_and_ties_have_the_gradients_of_pytorch() -> Result<()> {
    check_estimators("estimators.onnx")?;
    check_estimators("estimators_dynamo.onnx")
}

/// The cases are in `make_estimators.py`.
fn check_estimators(file: &str) -> Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/onnx/gradients");
    let (model, mut vars) = imported(&Import::new(folder.join(file)))?;
    let recorded = Safetensors::open(folder.join("estimators.safetensors"))?;
    let params = model.params();
    let mut step = Step::new_variadic(|cx, batch| {
        let loss = cross_entropy(&model.network().forward(cx, &batch[0]), &batch[1]);
        let gradients = cx.gradients(&loss, &params);
        params.iter().map(|param| gradients.get(param).unwrap().clone()).chain([loss]).collect()
    });
    let outcome = step.run(&mut vars, &[recorded.get("input")?, recorded.get("labels")?])?;
    assert_close(&outcome[params.len()], &values(&recorded.get("loss")?), 1e-5);

    let (mut compared, mut wrong) = (0, Vec::new());
    for weight in model.weights() {
        let (kind, got) = match params.iter().position(|param| param == weight.var()) {
            Some(at) => ("grad", &outcome[at]),
            None => ("after", vars.get(weight.var())?),
        };
        let wanted = match weight.name() {
            // A kernel for each group, which PyTorch does not have.
            _ if weight.var().shape().len() == 3 => continue,
            // The one variable that the file has no name for is a threshold minus the weights.
            name if name.ends_with("/kernel") => -recorded.get("grad/w_threshold.last.weight")?,
            name => recorded.get(&format!("{kind}/{name}"))?,
        };
        let wanted = if wanted.rank() == 2 { wanted.transpose(0, 1) } else { wanted };
        let error = ((got - &wanted).abs().max(..) / wanted.abs().max(..)).item::<f32>();
        wrong.extend((error.is_nan() || error > 1e-4).then_some((weight.name(), error)));
        compared += 1;
        let is_quantized = (weight.name().starts_with("w_") || weight.name().ends_with("/kernel"))
            && got.shape() == [8, 5];
        assert_eq!(weight.var().bits().is_some(), is_quantized, "{}", weight.name());
    }
    assert_eq!(wrong, [], "{file}");
    assert_eq!(compared, recorded.tensors()?.len() - 3);
    Ok(())
}

/// The network of `make_parameters.py`, whose buffers must get no variables.
#[test]
fn norms_and_bare_parameters_have_the_gradients_of_pytorch() -> Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/onnx/gradients");
    let recorded = Safetensors::open(folder.join("parameters.safetensors"))?;
    for file in ["parameters.onnx", "parameters_dynamo.onnx"] {
        let (model, mut vars) = imported(&Import::new(folder.join(file)))?;
        let batch = [recorded.get("input")?, recorded.get("labels")?];
        let packed = bitgrad::export_network(model.network(), &vars)?.into_model()?;
        let outputs = packed.runner(16)?.predict(&batch[..1])?;
        assert_close(&outputs[0], &values(&recorded.get("output")?), 1e-4);

        let params = model.params();
        let mut step = Step::new_variadic(|cx, batch| {
            let loss = cross_entropy(&model.network().forward(cx, &batch[0]), &batch[1]);
            let gradients = cx.gradients(&loss, &params);
            params.iter().map(|param| gradients.get(param).unwrap().clone()).collect()
        });
        let gradients = step.run(&mut vars, &batch)?;
        for weight in model.weights() {
            let name = weight.name();
            let (kind, got) = match params.iter().position(|param| param == weight.var()) {
                Some(at) => ("grad", &gradients[at]),
                None => ("after", vars.get(weight.var())?),
            };
            let wanted = recorded.get(&format!("{kind}/{name}"))?;
            let wanted = match wanted.rank() {
                2 => wanted.transpose(0, 1),
                4 => as_ours(wanted),
                _ => wanted,
            };
            let error = ((got - &wanted).abs().max(..) / wanted.abs().max(..)).item::<f32>();
            assert!(error < 1e-4, "{file}: {name} is off by {error}");
            let bits = match name {
                "binary.weight" | "curved.weight" => Some(1),
                "dorefa.weight" => Some(3),
                _ => None,
            };
            assert_eq!(weight.var().bits(), bits, "{name}");
        }
        assert_eq!(model.weights().len(), recorded.tensors()?.len() - 3, "{file}");
    }
    Ok(())
}

/// Published files hold their weights' codes, so every ternary weight but 0 starts on a last code.
#[test]
fn a_weight_that_has_left_the_range_of_its_codes_can_come_back() -> Result<()> {
    let mut made = Made::taking(&[1, 2]);
    let weights = made.floats(&Tensor::from([[1.0], [-1.0]]));
    let [scale, zero, bits] = [1.0, 0.0, 2.0].map(|number| made.float(number));
    let ternary = [int("signed", 1), int("narrow", 1)];
    let kernel =
        made.node("qonnx.custom_op.general/Quant", &[&weights, &scale, &zero, &bits], &ternary);
    made.node("MatMul", &["x", &kernel], &[]);

    let (model, mut vars) = made.imported()?;
    let sgd = Sgd::new(&mut vars, &model.params(), 1.0);
    let mut step = Step::new(|cx, [x]| {
        sgd.update(cx, &cx.gradients(&model.network().forward(cx, x).sum(..), sgd.params()));
        []
    });
    // Each step takes its input off the weights.
    step.run(&mut vars, &[Tensor::from([[-2.0, 2.0]])])?;
    step.run(&mut vars, &[Tensor::from([[4.0, -3.0]])])?;
    assert_eq!(values(&predict(model.network(), &vars, &Tensor::eye(2))?), [-1.0, 0.0]);
    Ok(())
}

/// The slope of a model at each element of `x`.
fn slopes(made: &Made, x: [f32; 3]) -> Result<Vec<f32>> {
    let (model, vars) = made.imported()?;
    let mut step = Step::eval(|cx, [x]| grad(|[x]| model.network().forward(cx, x).sum(..), [x]).1);
    Ok(values(&step.run(&vars, &[Tensor::from([x])])?[0]))
}

#[test]
fn roundings_that_give_no_codes_pass_their_gradient_straight_through() -> Result<()> {
    let x = [0.3, -7.6, 1000.2];
    let mut made = Made::taking(&[1, 3]);
    made.node("Round", &["x"], &[]);
    assert_eq!(slopes(&made, x)?, [1.0; 3]);

    // `x + (floor(x) - x).detach()`
    let mut made = Made::taking(&[1, 3]);
    let floor = made.node("Floor", &["x"], &[]);
    let difference = made.node("Sub", &[&floor, "x"], &[]);
    made.node("Add", &["x", &difference], &[]);
    assert_eq!(slopes(&made, x)?, [1.0; 3]);
    assert_eq!(values(&made.predict(&Tensor::from([x]))?), [0.0, -8.0, 1000.0]);

    // Without a step in it, such a sum keeps its own slope.
    let mut made = Made::taking(&[1, 3]);
    let negated = made.node("Neg", &["x"], &[]);
    let difference = made.node("Sub", &[&negated, "x"], &[]);
    made.node("Add", &["x", &difference], &[]);
    assert_eq!(slopes(&made, x)?, [-1.0; 3]);

    // What Brevitas writes behind a quantized average pool: the last value is beyond 4 bits.
    let mut made = Made::taking(&[1, 3]);
    let [scale, zero, from, new_scale, to] = [0.5, 0.0, 6.0, 2.0, 4.0].map(|it| made.float(it));
    made.node("qonnx.custom_op.general/Trunc", &["x", &scale, &zero, &from, &new_scale, &to], &[]);
    assert_eq!(slopes(&made, x)?, [1.0, 1.0, 0.0]);

    // With a zero point for each channel.
    let mut made = Made::taking(&[1, 3]);
    let scales = made.floats(&Tensor::from([0.5, 0.25, 2.0]));
    let zeros = made.stored(TensorProto {
        dims: vec![3],
        data_type: DataType::Uint8.into(),
        int32_data: vec![1, 40, 3],
        ..Default::default()
    });
    let codes = made.node("QuantizeLinear", &["x", &scales, &zeros], &[]);
    made.node("DequantizeLinear", &[&codes, &scales, &zeros], &[]);
    assert_eq!(slopes(&made, x)?, [1.0, 1.0, 0.0]);
    Ok(())
}
