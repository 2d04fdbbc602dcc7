//! Comparing an imported model with what Larq recorded for it.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use bitgrad::keras::{Import, Imported};
use bitgrad::prelude::*;
use bitgrad::runtime::Values;
use bitgrad::{Error, ErrorKind, Var, export_network};
use safetensors::SafeTensors;

use super::imported;
use crate::importing::arrays;

const TOLERANCE: f32 = 1e-4;

/// Each form in which a folder holds its whole model.
pub fn forms(folder: &Path) -> Vec<Import> {
    let paths = ["model.h5", "model.keras", "model"].map(|name| folder.join(name));
    paths.iter().filter(|path| path.exists() && !is_weights(path)).map(Import::new).collect()
}

/// Its JSON, with each of its files of weights.
pub fn forms_with_json(folder: &Path) -> Vec<Import> {
    let json = folder.join("model.json");
    let names = ["weights.h5", "model.h5", "model.weights.h5", "checkpoint/weights.index"];
    let paths = names.map(|name| folder.join(name));
    let weights = paths.iter().filter(|path| json.exists() && is_weights(path));
    weights.map(|weights| Import::new(&json).weights(weights)).collect()
}

fn is_weights(file: &Path) -> bool {
    let lacks = |bytes: Vec<u8>| !bytes.windows(12).any(|text| text == b"model_config");
    file.extension().is_some_and(|ending| ending != "keras") && fs::read(file).is_ok_and(lacks)
}

/// Everything that the folder has a record of, for the model in `file`.
pub fn check(folder: &Path, file: &Path) -> Result<()> {
    check_each(folder, &Import::new(file), &Import::new(folder.join("model.h5")))
}

/// JSON does not say which layers nested models share, so it is held to no more than this.
pub fn check_outputs(folder: &Path, import: &Import) -> Result<(Imported, Vars)> {
    let (model, vars) = imported(import)?;
    let (inputs, outputs) = (arrays(folder, "input")?, arrays(folder, "output")?);
    let network = model.network();
    for eager in [true, false] {
        let got = Step::eval_variadic(|cx, x| network.call_with_softmax(cx, x))
            .eager(eager)
            .run(&vars, &inputs)?;
        all_agree("eval mode's output", got.outputs(), &outputs)?;
    }
    all_agree("the packed output", &packed(network, &vars, &inputs)?, &outputs)?;
    if let logits @ [_] = &arrays(folder, "logits")?[..] {
        let got = Step::eval_variadic(|cx, x| network.call(cx, x)).run(&vars, &inputs)?;
        all_agree("the logits", got.outputs(), logits)?;
    }
    Ok((model, vars))
}

/// `h5` has the names that the weights and their gradients are recorded under.
pub fn check_each(folder: &Path, import: &Import, h5: &Import) -> Result<()> {
    let (model, vars) = check_outputs(folder, import)?;
    if let Ok(want) = fs::read_to_string(folder.join("weights.txt")) {
        let names = keras_names(h5)?;
        let vars = model.weights().iter().map(|weight| weight.var());
        let listed = |var: &Var| format!("{} {:?}\n", names[var.path()], var.shape());
        let got: String = vars.map(listed).collect();
        if got != want {
            return Err(differs(format!("the weights are\n{got}and not\n{want}")));
        }
    }
    if folder.join("train.safetensors").exists() {
        let batch = [arrays(folder, "input")?, arrays(folder, "labels")?].concat();
        let (want, names) = (safetensors(&folder.join("train.safetensors"))?, keras_names(h5)?);
        for eager in [true, false] {
            let got = training_pass(&model, vars.clone(), &batch, &names, eager)?;
            if !got.keys().eq(want.keys()) {
                return Err(differs(format!(
                    "training gives {:?}, not {:?}",
                    got.keys(),
                    want.keys()
                )));
            }
            // All of them, so that a miss from rounding cannot hide a real one.
            let misses = got.iter().filter_map(|(name, got)| agree(name, got, &want[name]).err());
            let misses: Vec<_> = misses.map(|miss| miss.to_string()).collect();
            if !misses.is_empty() {
                return Err(differs(misses.join("; ")));
            }
        }
    }
    Ok(())
}

/// The name that the `.h5` file has for each variable's path.
fn keras_names(h5: &Import) -> Result<HashMap<String, String>> {
    let (model, _) = imported(h5)?;
    Ok(model
        .weights()
        .iter()
        .map(|weight| (weight.var().path().into(), weight.name().into()))
        .collect())
}

fn training_pass(
    model: &Imported,
    mut vars: Vars,
    batch: &[Tensor],
    names: &HashMap<String, String>,
    eager: bool,
) -> Result<BTreeMap<String, Tensor>> {
    let (network, params) = (model.network(), model.params());
    let step = Step::new_variadic(|cx, batch| {
        let (labels, inputs) = batch.split_last().unwrap();
        // The recorded loss counts every sample, even where a mask reaches the output.
        let outputs = model.call_with_masks(cx, inputs).into_iter();
        let losses = outputs.map(|(logits, _)| cross_entropy(&logits, labels));
        let loss = losses.reduce(|sum, loss| sum + loss).unwrap();
        let gradients = cx.gradients(&loss, &params);
        [loss + cx.penalties()]
            .into_iter()
            .chain(gradients.iter().map(|(_, gradient)| gradient.clone()))
            .collect()
    });
    let mut forward =
        Step::new_variadic(|cx, inputs| network.call_with_softmax(cx, inputs)).eager(eager);
    let output = forward.run(&mut vars.clone(), &batch[..batch.len() - 1])?[0].clone();

    let keys = ["loss".into()]
        .into_iter()
        .chain(params.iter().map(|param| format!("grad/{}", names[param.path()])));
    let mut tensors: BTreeMap<_, _> =
        keys.zip(step.eager(eager).run(&mut vars, batch)?.into_outputs()).collect();
    tensors.insert("output".into(), output);
    for (var, value) in vars.iter().filter(|(var, _)| var.path().contains("/moving_")) {
        tensors.insert(format!("after/{}", names[var.path()]), value.clone());
    }
    Ok(tensors)
}

fn packed(network: &Network, vars: &Vars, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (model, batch) = (export_network(network, vars)?.to_model()?, inputs[0].dim(0));
    let copies: Vec<_> =
        inputs.iter().map(|x| (x.to_vec::<u8>(), x.to_vec::<i32>(), x.to_vec::<f32>())).collect();
    let mut named = Vec::new();
    for (spec, (bytes, integers, floats)) in network.inputs().iter().zip(&copies) {
        let values = match spec.dtype() {
            DType::U8 => Values::new(bytes),
            DType::I32 => Values::new(integers),
            _ => Values::new(floats),
        };
        named.push((spec.name().unwrap(), values));
    }
    let mut runner = model.runner(batch)?;
    let outputs = runner.run_named(&named)?;
    let output = |port: &bitgrad::runtime::Port| {
        Tensor::new(outputs.get::<f32>(port.name())?, [&[batch], port.shape()].concat())
    };
    model.outputs().iter().map(output).collect()
}

pub fn safetensors(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    let bytes = fs::read(path)?;
    let tensor = |(name, view): (String, safetensors::tensor::TensorView)| {
        let values: Vec<_> =
            view.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        Ok((name, Tensor::new(&values, view.shape())?))
    };
    SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(tensor).collect()
}

fn all_agree(what: &str, got: &[Tensor], want: &[Tensor]) -> Result<()> {
    assert_eq!(got.len(), want.len(), "{what}");
    got.iter().zip(want).try_for_each(|(got, want)| agree(what, got, want))
}

pub fn agree(what: &str, got: &Tensor, want: &Tensor) -> Result<()> {
    if got.shape() != want.shape() {
        return Err(differs(format!("{what} is {:?}, not {:?}", got.shape(), want.shape())));
    }
    let error =
        (got - want).abs().max(..).item::<f32>() / want.abs().max(..).item::<f32>().max(0.01);
    if error <= TOLERANCE {
        Ok(())
    } else {
        Err(differs(format!("{what} is off by {error:e}: {got} against {want}")))
    }
}

fn differs(message: String) -> Error {
    Error::new(ErrorKind::Mismatch, message)
}
