//! Functions whose values and gradients `tests/fixtures/tensors/record.py` has taken from PyTorch.

use std::sync::LazyLock;

use bitgrad::Interpolation::{Bilinear, BilinearAlignCorners, Nearest, NearestFloor};
use bitgrad::prelude::*;
use serde_json::Value;

use crate::parity::{Case, normal};

type Apply = dyn Fn(&[Tensor]) -> Tensor + Send + Sync;

/// A function under the name of its records.
pub struct Function {
    /// Its row, without samples.
    case: Case,
    /// The function itself.
    pub apply: Box<Apply>,
}

/// What PyTorch made of one set of inputs. Floats are `f64`.
pub struct Record {
    name: String,
    /// `row`, `edge` or `wide`, as the script explains.
    pub kind: String,
    /// The operands.
    pub inputs: Vec<Tensor>,
    /// The value.
    pub result: Tensor,
    /// One for each float input, from the seed `1, 2, 3, 4, 5, 1, ..`.
    pub gradients: Vec<Tensor>,
}

static RECORDS: LazyLock<Vec<Record>> = LazyLock::new(|| {
    let tensor = |x: &Value| {
        recorded_tensor(x).cast(if x["is_float"] == true { DType::F64 } else { DType::I32 })
    };
    let all = |list: &Value| list.as_array().into_iter().flatten().map(tensor).collect();
    let record = |line| {
        let record: Value = serde_json::from_str(line).expect("a line is JSON");
        let [name, kind] = ["name", "kind"].map(|key| record[key].as_str().unwrap_or("").into());
        let (inputs, gradients) = (all(&record["inputs"]), all(&record["gradients"]));
        Record { name, kind, inputs, result: tensor(&record["result"]), gradients }
    };
    include_str!("../../../fixtures/tensors/functions.jsonl").lines().map(record).collect()
});

/// The `f64` tensor of a record's `shape` and `values`. Without values, it counts up from 0.
pub fn recorded_tensor(x: &Value) -> Tensor {
    let shape: Vec<usize> = serde_json::from_value(x["shape"].clone()).expect("it has a shape");
    let values: Vec<f64> = match x["values"].as_str() {
        Some(text) => text.split_whitespace().map(|it| it.parse().expect("a number")).collect(),
        None => (0..shape.iter().product()).map(|at: usize| at as f64).collect(),
    };
    Tensor::from_vec(values, shape).expect("the values fill the shape")
}

impl Function {
    fn new<const N: usize>(
        name: &str,
        apply: impl Fn(&[Tensor; N]) -> Tensor + Copy + Send + Sync + 'static,
    ) -> Self {
        let of_slice = move |inputs: &[Tensor]| apply(inputs.try_into().expect("N inputs"));
        Self { case: Case::op(name, apply), apply: Box::new(of_slice) }
    }

    /// That of its row.
    pub fn name(&self) -> &str {
        &self.case.name
    }

    /// The first is a `row`.
    pub fn records(&self) -> Vec<&'static Record> {
        RECORDS.iter().filter(|record| record.name == self.name()).collect()
    }

    fn into_case(self) -> Case {
        let (records, mut case) = (self.records(), self.case);
        let single = |x: &Tensor| if x.dtype().is_float() { x.cast(DType::F32) } else { x.clone() };
        for record in records.iter().filter(|record| record.kind == "row") {
            case = case
                .gives(record.inputs.iter().map(single).collect::<Vec<_>>(), record.result.clone());
        }
        if case.name == "topk" {
            case = case.on_large([normal([40, 1000], 1)]);
        }
        if records[0].gradients.is_empty() { case.without_gradient() } else { case }
    }
}

/// The rows of [`functions`].
pub fn recorded() -> Vec<Case> {
    functions().into_iter().map(Function::into_case).collect()
}

/// Each does what the script's function of its name does.
pub fn functions() -> Vec<Function> {
    let resize = |how| Function::new(&format!("resize, {how:?}"), move |[x]| x.resize([7, 3], how));
    let mut functions = vec![
        Function::new("erf", |[x]| x.erf()),
        Function::new("log1p", |[x]| x.log1p()),
        Function::new("expm1", |[x]| x.expm1()),
        Function::new("atan2", |[y, x]| y.atan2(x)),
        Function::new("pow of tensors", |[x, y]| x.pow(y)),
        Function::new("remainder", |[x, y]| x.remainder(y)),
        Function::new("fmod", |[x, y]| x.fmod(y)),
        Function::new("cumsum", |[x]| x.cumsum(1)),
        Function::new("prod", |[x]| x.prod(1)),
        Function::new("prod of axes apart", |[x]| x.prod(Keep([-1, 0]))),
        Function::new("sort", |[x]| x.sort(1)),
        Function::new("argsort", |[x]| x.argsort(1)),
        Function::new("sort_descending", |[x]| x.sort_descending(1)),
        Function::new("argsort_descending", |[x]| x.argsort_descending(1)),
        Function::new("topk", |[x]| x.topk(1, 3).0),
        Function::new("topk, positions", |[x]| x.topk(1, 3).1),
        Function::new("split", |[x]| weighted(x.split(1, [1, 0, x.dim(1) - 1]))),
        Function::new("chunk", |[x]| weighted(x.chunk(1, 4))),
        Function::new("unbind", |[x]| weighted(x.unbind(1))),
        Function::new("roll", |[x]| x.roll(1, 2)),
        Function::new("roll, far back", |[x]| x.roll(-1, -23)),
        Function::new("tril", |[x]| x.tril(0)),
        Function::new("tril, below", |[x]| x.tril(-1)),
        Function::new("triu", |[x]| x.triu(2)),
        Function::new("pad_reflect", |[x]| x.pad_reflect(1, 2, 3)),
        Function::new("pad_replicate", |[x]| x.pad_replicate(1, 0, 6)),
        Function::new("broadcast_with", |[a, b]| a.broadcast_with(b) - b),
        Function::new("eye", |[x]| x + Tensor::eye(x.dim(0)).cast(x.dtype())),
        Function::new("linspace", |[x]| x * Tensor::linspace(-1.0, 2.0, x.size()).cast(x.dtype())),
        Function::new("resize, a volume", |[x]| x.resize([5, 1, 3], Bilinear)),
        einsum::<2>("bqhd,bkhd->bhqk"),
        einsum::<3>("ij,jk,kl"),
        einsum::<2>("...ij, ...j -> i..."),
        einsum::<1>("iji->ij"),
        einsum::<1>("iii"),
        einsum::<1>("bA"),
        einsum::<2>("i,j->ji"),
        einsum::<2>("bi,bi->b"),
        einsum::<3>("ij,jk,->i"),
    ];
    functions.extend([Nearest, NearestFloor, Bilinear, BilinearAlignCorners].map(resize));
    functions
}

fn einsum<const N: usize>(equation: &'static str) -> Function {
    let apply = move |operands: &[Tensor; N]| Tensor::einsum(equation, operands);
    Function::new(&format!("einsum {equation}"), apply)
}

/// One tensor that shows where the parts begin.
fn weighted(parts: Vec<Tensor>) -> Tensor {
    let scaled =
        parts.iter().zip(1..).map(|(part, weight): (_, i32)| part.reshape([part.size()]) * weight);
    Tensor::concat(&scaled.collect::<Vec<_>>(), 0)
}
