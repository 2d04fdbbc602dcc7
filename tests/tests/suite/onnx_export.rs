//! Models written as ONNX: read back by the importer, and run by ONNX Runtime and qonnx.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use bitgrad::data::write_npy;
use bitgrad::layers::{Conv2dTranspose, Gru, MultiHeadAttention};
use bitgrad::prelude::*;
use bitgrad::runtime::Model;
use bitgrad::zoo::Architecture;
use bitgrad::{Error, ErrorKind, Import, OnnxOps, export_network, export_onnx, export_streaming};
use bitgrad_export::Predict;
use bitgrad_ir::{Graph, Op};
use bitgrad_runtime::internal::{at_example_sizes, executable};
use bitgrad_tests::parity::{TABLES, packed_samples};
use bitgrad_tests::support::assert_error;

use crate::importing::arrays;
use crate::keras::recorded::agree;

const BOTH: [(OnnxOps, &str); 2] =
    [(OnnxOps::Qonnx, "qonnx.onnx"), (OnnxOps::Standard, "standard.onnx")];

/// A model, and a batch with the outputs that it must give.
struct Case {
    name: String,
    model: Model,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
    /// In place of outputs, the name of the node that must fail.
    refusal: Option<&'static str>,
}

impl Case {
    /// The runtime says what is right.
    fn new(name: impl Into<String>, model: Model, inputs: Vec<Tensor>) -> Result<Self> {
        Ok(Self { name: name.into(), outputs: run(&model, &inputs)?, model, inputs, refusal: None })
    }

    /// Larq says what is right.
    fn of_larq(folder: &Path) -> Result<Self> {
        let (model, name) = (packed(&folder.join("model.h5"))?, folder.display().to_string());
        Ok(Self {
            name,
            model,
            inputs: arrays(folder, "input")?,
            outputs: arrays(folder, "output")?,
            refusal: None,
        })
    }

    fn of_zoo(architecture: Architecture) -> Result<Self> {
        use Architecture::*;
        let side = match architecture {
            XnorNet => 227,
            BinaryAlexNet | DoReFaNet => 99,
            _ => 32,
        };
        let mut vars = Vars::new(Device::cpu(), 0);
        let net = architecture.build(vars.scope("net"), [side, side, 3], 10);
        let model = export(&net, &vars, [side, side, 3])?.to_model()?;
        Self::new(
            architecture.to_string(),
            model,
            vec![Tensor::random_normal([3, side, side, 3], 1)],
        )
    }

    fn survives_importing(&self) -> Result<()> {
        let folder = tempfile::tempdir()?;
        for (ops, name) in BOTH {
            let path = folder.path().join(name);
            export_onnx(&self.model, ops)?.save(&path)?;
            let again = packed(&path)?;
            assert_eq!(again.fixed_batch_size(), self.model.fixed_batch_size(), "{}", self.name);
            assert_eq!(again.inputs(), self.model.inputs(), "{}", self.name);
            assert_eq!(again.outputs(), self.model.outputs(), "{}", self.name);
            if self.refusal.is_some() {
                assert_error(run(&again, &self.inputs), &["does not run at"]);
                continue;
            }
            for (got, want) in run(&again, &self.inputs)?.iter().zip(&self.outputs) {
                agree(name, &got.cast(DType::F32), &want.cast(DType::F32))?;
            }
            if ops == OnnxOps::Qonnx {
                let (mut found, own) = (packed_kernels(&again)?, packed_kernels(&self.model)?);
                // A recurrent layer takes signs as floats. Written out, its first product takes bits.
                if self.name.ends_with("masked_steps") {
                    assert_eq!(found.remove("bit by f32 of 8"), Some(1));
                }
                assert_eq!(found, own, "{}", self.name);
            }
        }
        Ok(())
    }

    fn write(&self, folder: &Path) -> Result<()> {
        fs::create_dir(folder)?;
        fs::write(folder.join("name.txt"), &self.name)?;
        self.refusal.map_or(Ok(()), |node| fs::write(folder.join("refusal.txt"), node))?;
        for (stem, tensors) in [("input", &self.inputs), ("output", &self.outputs)] {
            for (at, tensor) in tensors.iter().enumerate() {
                write_npy(folder.join(format!("{stem}_{at}.npy")), [Ok(tensor.clone())])?;
            }
        }
        BOTH.iter()
            .try_for_each(|&(ops, name)| export_onnx(&self.model, ops)?.save(folder.join(name)))
    }
}

fn packed(path: &Path) -> Result<Model> {
    let mut vars = Vars::new(Device::cpu(), 0);
    let imported = Import::new(path).read(&mut vars)?;
    let network = imported.network();
    let (inputs, outputs) = (network.inputs().to_vec(), network.outputs().to_vec());
    let whole = Network::new_variadic(inputs, outputs, |cx, x| network.call_with_softmax(cx, x));
    export_network(&whole, &vars)?.to_model()
}

fn run(model: &Model, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let shapes: Vec<_> = inputs.iter().map(|input| &input.shape()[1..]).collect();
    model.with_input_shapes(&shapes)?.runner(inputs[0].dim(0))?.predict(inputs)
}

/// How often each kernel that takes codes is run.
fn packed_kernels(model: &Model) -> Result<BTreeMap<String, usize>> {
    let sized = at_example_sizes(model)?;
    let runner = sized.runner(1)?;
    let mut counts = BTreeMap::new();
    count_kernels(executable(&runner).plan().graph(), &mut counts);
    Ok(counts)
}

fn count_kernels(graph: &Graph, counts: &mut BTreeMap<String, usize>) {
    for node in graph.nodes() {
        if let Op::Scan(scan) = &node.op {
            count_kernels(scan.body(), counts);
        }
    }
    for node in graph.nodes().iter().filter(|node| node.op.is_product()) {
        let [x, weights] = [0, 1].map(|side| graph.type_of(node.operands[side]));
        if x.dtype.is_code() || weights.dtype.is_code() {
            let kernel =
                format!("{} by {} of {}", x.dtype, weights.dtype, weights.shape.elements());
            *counts.entry(kernel).or_default() += 1;
        }
    }
}

fn larq_cases() -> Result<Vec<Case>> {
    let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/larq/cases");
    fs::read_dir(cases)?.map(|entry| Case::of_larq(&entry?.path())).collect()
}

/// Strides, pools and transposed convolutions on images of any size, and a GRU and attention on
/// sequences of any length.
fn open_cases() -> Result<Vec<Case>> {
    let mut vars = Vars::new(Device::cpu(), 0);
    let conv = QuantConv2d::builder(vars.scope("down"), 3, 8, 3).strides(2).padding(Padding::Same);
    let conv = conv.pad_values(1.0).build();
    let up = Conv2dTranspose::builder(vars.scope("up"), 8, 2, 3).strides(2).padding(Padding::Same);
    let images = Sequential::new().then(conv).then(MaxPool2d::new(2)).then(up.build());
    let attention =
        MultiHeadAttention::builder(vars.scope("attention"), 8, 2, 4).causal(true).build();
    let gru = Gru::builder(vars.scope("gru"), 8, 5).return_sequences(true).build();
    let sequences = Sequential::new().then(attention).then(gru);

    let mut cases = Vec::new();
    let sizes: [(_, &[&[usize]]); 2] =
        [(images, &[&[1, 8, 8, 3], &[3, 11, 14, 3]]), (sequences, &[&[1, 1, 8], &[3, 9, 8]])];
    for (net, shapes) in sizes {
        let mut spec = vec![None; shapes[0].len() - 1];
        spec.push(shapes[0].last().copied());
        let network = Network::from_layer(net, TensorSpec::new(DType::F32, spec));
        let model = export_network(&network, &vars)?.to_model()?;
        for shape in shapes {
            let inputs = vec![Tensor::random_normal(shape, 2)];
            cases.push(Case::new(format!("open sizes at {shape:?}"), model.clone(), inputs)?);
        }
    }
    Ok(cases)
}

/// A binary network that has a least length, a greatest and a multiple, within and beyond each, and
/// a crop that small images do not fill.
fn limited_cases() -> Result<Vec<Case>> {
    let mut vars = Vars::new(Device::cpu(), 0);
    let dense = QuantDense::new(vars.scope("dense"), 32, 4);
    let spec = TensorSpec::new(DType::F32, [None, None, Some(32)]);
    let network = Network::new([spec], ["sums", "signs"], |cx, [x]| {
        if x.dim(1) % 2 == 1 {
            cx.fail(Error::new(ErrorKind::Shape, "odd"));
        }
        let y = dense.forward(cx, &if (6..=200).contains(&x.dim(1)) { x.clone() } else { -x });
        [y.clone(), y.less(0.0)]
    });
    let model = export_network(&network.with_axis_range("length", 6..=200), &vars)?.to_model()?;
    let spec = TensorSpec::new(DType::F32, [None, None, None, Some(1)]);
    let crop = Network::from_layer(Lambda::new(|_, x| x.slice(1, ..20)), spec);
    let crop = export_network(&crop, &vars)?.to_model()?;
    let case = |(model, shape, refusal): (&Model, &[usize], _)| {
        let inputs = vec![Tensor::random_normal(shape, 3)];
        let (name, model) = (format!("limits at {shape:?}"), model.clone());
        match refusal {
            None => Case::new(name, model, inputs),
            Some(_) => Ok(Case { name, model, inputs, outputs: vec![], refusal }),
        }
    };
    let cases: [(_, &[usize], _); 7] = [
        (&model, &[2, 6, 32], None),
        (&model, &[2, 200, 32], None),
        (&model, &[2, 4, 32], Some("length_must_be_at_least_6")),
        (&model, &[2, 202, 32], Some("length_must_be_at_most_200")),
        (&model, &[2, 31, 32], Some("length_must_be_a_multiple_of_2")),
        (&crop, &[2, 20, 1, 1], None),
        (&crop, &[2, 19, 5, 1], Some("height_must_be_at_least_20")),
    ];
    cases.into_iter().map(case).collect()
}

fn assert_all_survive(cases: impl Iterator<Item = Result<Case>>) {
    let failure = |case: Result<Case>| match case {
        Ok(case) => case.survives_importing().err().map(|error| format!("{}: {error}", case.name)),
        Err(error) => Some(error.to_string()),
    };
    let failures: Vec<_> = cases.filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn larqs_cases_come_back_with_their_outputs_and_kernels() -> Result<()> {
    // The images of any size are padded by amounts that the importer needs to know.
    let sequences = open_cases()?.into_iter().filter(|case| case.inputs[0].rank() == 3);
    assert_all_survive(larq_cases()?.into_iter().chain(sequences).map(Ok));
    Ok(())
}

#[test]
fn a_range_comes_back_with_the_same_kernels() -> Result<()> {
    assert_all_survive(limited_cases()?.into_iter().map(Ok));
    let unlimited = export_onnx(&open_cases()?[2].model, OnnxOps::Standard)?;
    assert!(!unlimited.as_bytes().windows(7).any(|word| word == b"must_be"));
    Ok(())
}

#[test]
fn a_file_of_another_kind_is_not_replaced() -> Result<()> {
    let (folder, vars) = (tempfile::tempdir()?, Vars::new(Device::cpu(), 0));
    let (exported, path) =
        (export(Activation::Relu, &vars, [2])?, folder.path().join("model.onnx"));
    let file = export_onnx(&exported.to_model()?, OnnxOps::Standard)?;
    file.save(&path)?;
    file.save(&path)?;
    assert_error(exported.save(&path), &["not a .bnn model"]);
    fs::write(&path, exported.to_bytes())?;
    assert_error(file.save(&path), &["not an ONNX model"]);
    Ok(())
}

#[test]
fn a_model_with_state_is_refused() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 0);
    let gru = Gru::builder(vars.scope("gru"), 2, 3).return_sequences(true).build();
    let network = Network::from_layer(gru, TensorSpec::new(DType::F32, [None, None, Some(2)]));
    let model = export_streaming(&network, &vars)?.to_model()?;
    assert_error(export_onnx(&model, OnnxOps::Qonnx), &["carries state"]);
    Ok(())
}

#[test]
#[ignore = "takes a minute"]
fn the_zoo_comes_back_with_its_outputs_and_kernels() {
    assert_all_survive(Architecture::ALL.iter().copied().map(Case::of_zoo));
}

fn check_with_python(cases: impl Iterator<Item = Result<Case>>) -> Result<()> {
    let python = std::env::var_os("BITGRAD_ONNX").expect("BITGRAD_ONNX names a Python");
    let folder = tempfile::tempdir()?;
    for (number, case) in cases.enumerate() {
        let (case, own) = (case?, folder.path().join(number.to_string()));
        case.write(&own).map_err(|error| error.context(&case.name))?;
    }
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/onnx_export/check.py");
    assert!(Command::new(python).arg("-B").arg(script).arg(folder.path()).status()?.success());
    Ok(())
}

#[test]
#[ignore = "needs a Python with onnx, onnxruntime and qonnx in BITGRAD_ONNX"]
fn onnx_runtime_and_qonnx_run_the_zoo() -> Result<()> {
    check_with_python(Architecture::ALL.iter().copied().map(Case::of_zoo))
}

#[test]
#[ignore = "needs a Python with onnx, onnxruntime and qonnx in BITGRAD_ONNX"]
fn onnx_runtime_and_qonnx_fail_outside_a_range() -> Result<()> {
    check_with_python(limited_cases()?.into_iter().map(Ok))
}

#[test]
#[ignore = "needs a Python with onnx, onnxruntime and qonnx in BITGRAD_ONNX"]
fn onnx_runtime_and_qonnx_run_larqs_cases_and_the_parity_tables() -> Result<()> {
    let mut cases: Vec<_> = [larq_cases()?, open_cases()?].into_iter().flatten().collect();
    for row in TABLES.iter().flat_map(|(_, rows)| rows) {
        for (model, inputs) in packed_samples(row)? {
            match export_onnx(&model, OnnxOps::Standard) {
                Err(error) if error.to_string().contains("of a backward pass") => {
                    assert!(row.name.contains("grad"), "{}: {error}", row.name);
                }
                Err(error) if error.to_string().contains("over a cache") => {
                    assert_eq!(row.name, "attention over the past", "{error}");
                }
                _ => cases.push(Case::new(&row.name, model, inputs)?),
            }
        }
    }
    check_with_python(cases.into_iter().map(Ok))
}
