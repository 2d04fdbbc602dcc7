//! Files of each version, which every release must open and run to the same results.

use std::collections::BTreeSet;

use bitgrad_cpu::{Cpu, Isa};
use bitgrad_runtime::internal::{at_example_sizes, executable, read, runner_on};
use bitgrad_runtime::{DType, ErrorKind, Model, Port, Runner, Values};
use serde_json::Value;

use crate::exercise::with_zeros;
use crate::support::{WRITTEN_FROM_THE_PAGE, cpus, fixture};

fn numbers(list: &Value) -> Vec<f32> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap() as f32).collect()
}

fn check(model: &Model, recorded: &Value, cpu: Cpu) {
    let number = |number: &Value| number.as_u64().unwrap() as usize;
    let sizes: Vec<_> =
        model.open_axes().map(|axis| (axis, number(&recorded["sizes"][axis]))).collect();
    let model = model.with_sizes(&sizes).unwrap();
    let mut runner = runner_on(&model, number(&recorded["batch"]), cpu).unwrap();
    let later = recorded["later runs"].as_array().into_iter().flatten();
    [recorded].into_iter().chain(later).for_each(|run| check_run(&mut runner, run, cpu));
}

fn check_run(runner: &mut Runner, recorded: &Value, cpu: Cpu) {
    let model = runner.model().clone();
    let in_each_type = |port: &Port| {
        let floats = numbers(&recorded["inputs"][port.name()]);
        let bytes: Vec<u8> = floats.iter().map(|&x| x as u8).collect();
        let integers: Vec<i32> = floats.iter().map(|&x| x as i32).collect();
        (floats, bytes, integers)
    };
    let given: Vec<_> = model.inputs().iter().map(in_each_type).collect();
    let inputs = model.inputs().iter().zip(&given).map(|(port, (floats, bytes, integers))| {
        let values = match port.dtype() {
            DType::F32 => Values::new(floats),
            DType::U8 => Values::new(bytes),
            _ => Values::new(integers),
        };
        (port.name(), values)
    });
    let outputs = runner.run_named(&inputs.collect::<Vec<_>>()).unwrap();
    assert_eq!(model.outputs().len(), recorded["outputs"].as_object().unwrap().len());
    for (port, values) in outputs.iter() {
        let name = port.name();
        assert_eq!(values.dtype(), port.dtype());
        let got: Vec<f32> = match port.dtype() {
            DType::F32 => bytemuck::cast_slice(values.as_bytes()).to_vec(),
            DType::U8 => outputs.get::<u8>(name).unwrap().iter().map(|&x| x.into()).collect(),
            _ => outputs.get::<i32>(name).unwrap().iter().map(|&x| x as f32).collect(),
        };
        let wanted = numbers(&recorded["outputs"][name]);
        let close =
            |(got, wanted): (&f32, &f32)| (got - wanted).abs() <= 1e-4 * wanted.abs().max(1.0);
        assert!(
            got.len() == wanted.len() && got.iter().zip(&wanted).all(close),
            "{name} on {cpu:?}: {got:?}, not {wanted:?}"
        );
    }
}

#[test]
fn each_gives_numpys_results_on_every_instruction_set() {
    for name in WRITTEN_FROM_THE_PAGE.into_iter().chain(["fashion"]) {
        let model = Model::from_bytes(&fixture(&format!("{name}.bnn"))).unwrap();
        let recorded: Value = serde_json::from_slice(&fixture(&format!("{name}.json"))).unwrap();
        assert_eq!(serde_json::json!(model.metadata().collect::<Vec<_>>()), recorded["metadata"]);
        cpus().for_each(|cpu| check(&model, &recorded, cpu));
    }
}

#[test]
fn of_all_the_ops_only_those_that_reach_the_reference_kernel_allocate() {
    let mut with_reference = BTreeSet::new();
    for (name, cpu) in
        WRITTEN_FROM_THE_PAGE.iter().flat_map(|name| cpus().map(move |cpu| (*name, cpu)))
    {
        let model = Model::from_bytes(&fixture(&format!("{name}.bnn"))).unwrap();
        let model = at_example_sizes(&model).unwrap();
        let mut runner = runner_on(&model, model.fixed_batch_size().unwrap_or(2), cpu).unwrap();
        let allocated = with_zeros(&model, runner.batch_size(), |inputs| {
            allocation_counter::measure(|| assert!(runner.run_named(inputs).is_ok()))
        });
        let plan = executable(&runner);
        let mut nodes = 0..plan.plan().graph().nodes().len();
        let reaches_it = nodes.any(|node| plan.kernel_name(node) == "reference");
        assert_eq!(allocated.count_total > 0, reaches_it, "{name} on {cpu:?}");
        if cpu.isa() != Isa::Reference && reaches_it {
            with_reference.insert(name);
        }
    }
    assert_eq!(with_reference, BTreeSet::new());
}

#[test]
fn static_bytes_may_start_anywhere() {
    let recorded = serde_json::from_slice(&fixture("encodings.json")).unwrap();
    for start in 0..8 {
        let bytes = [vec![0; start], fixture("encodings.bnn")].concat().leak();
        check(&Model::from_static(&bytes[start..]).unwrap(), &recorded, Cpu::best());
    }
}

#[test]
fn together_they_hold_every_op() {
    let nodes = |name| read(&fixture(&format!("{name}.bnn"))).unwrap().0.nodes;
    let tags: BTreeSet<_> =
        WRITTEN_FROM_THE_PAGE.into_iter().flat_map(nodes).map(|node| node.tag).collect();
    assert!(tags.iter().copied().eq(0..tags.len()));

    let mut next = crate::support::Draft::new(&[1]);
    next.op(tags.len(), &[], &[0]);
    let error = Model::from_bytes(&next.file()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "an op has no fixture");
    assert!(error.to_string().contains("needs a newer bitgrad-runtime"));
}

#[test]
fn a_newer_version_is_refused_by_name() {
    let mut file = fixture("fixed.bnn");
    file[8] = 3;
    let error = Model::from_bytes(&file).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("format version 3"), "{error}");
}

#[test]
fn a_compact_runner_of_the_mnist_network_takes_less_than_its_first_layers_sums() {
    let file = fixture("fashion.bnn").leak();
    let held = allocation_counter::measure(|| {
        Model::from_static(file).unwrap().compact_runner(1).unwrap();
    });
    assert!(held.bytes_max < 26 * 26 * 32 * 4, "{held:?}");
}
