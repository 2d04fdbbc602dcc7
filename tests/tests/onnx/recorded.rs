//! Folders with a model, and the tensors that another engine has given for it.

use std::fs;
use std::path::{Path, PathBuf};

use bitgrad::prelude::*;
use bitgrad::{Import, Imported};
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

/// A committed case's folder.
pub fn case(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/onnx/cases").join(name)
}

pub fn imported(import: &Import) -> Result<(Imported, Vars)> {
    let mut vars = Vars::new(Device::cpu(), 0);
    Ok((import.read(&mut vars)?, vars))
}

/// The folders that hold a case, in order.
pub fn folders(parent: &Path) -> Vec<PathBuf> {
    let all = fs::read_dir(parent).unwrap().map(|entry| entry.unwrap().path());
    let mut folders: Vec<_> = all.filter(|folder| folder.join("case.json").exists()).collect();
    folders.sort();
    folders
}

pub struct Recorded {
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    pub facts: Value,
}

impl Recorded {
    pub fn read(folder: &Path) -> Self {
        let bytes = fs::read(folder.join("tensors.safetensors")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let tensor = |name: String| {
            let view = file.tensor(&name).ok()?;
            let tensor = match view.dtype() {
                Dtype::F32 => {
                    Tensor::from_vec::<f32>(bytemuck::pod_collect_to_vec(view.data()), view.shape())
                }
                _ => {
                    Tensor::from_vec::<f64>(bytemuck::pod_collect_to_vec(view.data()), view.shape())
                }
            };
            Some(tensor.unwrap())
        };
        let all = |side: &str| (0..).map_while(|at| tensor(format!("{side}_{at}"))).collect();
        let facts = serde_json::from_slice(&fs::read(folder.join("case.json")).unwrap()).unwrap();
        Self { inputs: all("input"), outputs: all("output"), facts }
    }

    /// As many inputs as the network takes, in its dtypes.
    pub fn inputs_for(&self, network: &Network) -> Vec<Tensor> {
        self.inputs.iter().zip(network.inputs()).map(|(x, spec)| x.cast(spec.dtype())).collect()
    }

    /// What the imported network itself gives.
    pub fn predicted(&self, (model, vars): &(Imported, Vars)) -> Result<Vec<Tensor>> {
        let mut step =
            Step::eval_variadic(|cx, inputs| model.network().call_with_softmax(cx, inputs));
        let outcome = step.run(vars, &self.inputs_for(model.network()))?;
        Ok((0..model.network().outputs().len()).map(|at| outcome[at].clone()).collect())
    }

    /// The first element that is further from the recorded one than `absolute + relative * |it|`.
    pub fn difference(&self, outputs: &[Tensor], absolute: f64, relative: f64) -> Option<String> {
        if outputs.len() != self.outputs.len() {
            return Some(format!("{} outputs, not {}", outputs.len(), self.outputs.len()));
        }
        outputs.iter().zip(&self.outputs).find_map(|(actual, expected)| {
            if actual.shape() != expected.shape() {
                return Some(format!("the shape {:?}, not {:?}", actual.shape(), expected.shape()));
            }
            let pairs = actual.to_vec::<f64>().into_iter().zip(expected.to_vec::<f64>());
            let is_close = |(a, b): (f64, f64)| match b.is_finite() {
                true => (a - b).abs() <= absolute + relative * b.abs(),
                false => a == b || a.is_nan() && b.is_nan(),
            };
            let (at, (a, b)) = pairs.enumerate().find(|&(_, pair)| !is_close(pair))?;
            Some(format!("element {at} is {a}, not {b}"))
        })
    }
}
