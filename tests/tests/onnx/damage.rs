//! Damaged files give an error that names them, with no panic and no large allocation.

use std::fs;

use bitgrad::{Import, export_network};
use bitgrad_onnx::{Message, ModelProto, NodeProto, TensorProto};
use bitgrad_tests::support::{assert_error, mutation_seeds};
use fastrand::Rng;

use crate::made::{Made, saved};
use crate::recorded::{case, folders, imported};

const MUTATIONS: u64 = 300;

/// The models that are one file.
fn models() -> Vec<Vec<u8>> {
    let whole =
        folders(&case("")).into_iter().filter(|folder| !folder.join("model.onnx.data").exists());
    whole.map(|folder| fs::read(folder.join("model.onnx")).unwrap()).collect()
}

fn is_refused(bytes: &[u8]) -> bool {
    let (file, mut is_refused) = (saved(bytes), false);
    let used = allocation_counter::measure(|| {
        match imported(&Import::new(file.path()).max_bytes(4 << 20)) {
            Ok((model, vars)) => drop(export_network(model.network(), &vars)),
            Err(error) => {
                assert!(error.to_string().starts_with(file.path().to_str().unwrap()), "{error}");
                is_refused = true;
            }
        }
    });
    assert!(used.bytes_max < 256 << 20, "{used:?}");
    is_refused
}

#[test]
fn a_truncated_file_is_refused() {
    let bytes = fs::read(case("lenet_script_old/model.onnx")).unwrap();
    assert!((0..bytes.len()).step_by(97).all(|len| is_refused(&bytes[..len])));
    assert_error(imported(&Import::new(saved(&bytes[..500]).path())), &["ONNX", "cut short"]);
}

#[test]
fn limits_stop_what_would_blow_up() {
    let path = case("lenet_script_old/model.onnx");
    assert_error(imported(&Import::new(&path).max_bytes(1000)), &["the file", "max_bytes"]);
    assert_error(imported(&Import::new(&path).max_layers(5)), &["max_layers"]);
    let refusal = |made: &Made, words: &[&str]| {
        let file = saved(&made.bytes());
        let import = Import::new(file.path()).max_layers(1000);
        let used = allocation_counter::measure(|| assert_error(imported(&import), words));
        assert!(used.bytes_max < 1 << 20, "{used:?}");
    };
    let mut made = Made::taking(&[1, 1]);
    made.0.node = vec![NodeProto::default(); 50_000];
    refusal(&made, &["max_layers"]);

    let mut made = Made::taking(&[1, 1]);
    let shape = made.integers(&[20_000, 20_000]);
    let zeros = made.node("ConstantOfShape", &[&shape], &[]);
    made.node("Add", &["x", &zeros], &[]);
    refusal(&made, &["a computed constant"]);

    let mut made = Made::taking(&[1, 1]);
    let claimed =
        made.stored(TensorProto { dims: vec![50_000_000], data_type: 1, ..TensorProto::default() });
    made.node("Add", &["x", &claimed], &[]);
    refusal(&made, &["stored0", "its shape needs"]);
}

#[test]
fn changed_bytes_cause_no_panic() {
    let models = models();
    let refused = mutation_seeds(MUTATIONS).filter(|&seed| {
        let rng = &mut Rng::with_seed(seed);
        let mut bytes = rng.choice(&models).unwrap().clone();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] = [bytes[at] ^ 1 << rng.u8(..8), 0, 0xff][rng.usize(..3)];
        }
        is_refused(&bytes)
    });
    assert!(refused.count() > mutation_seeds(MUTATIONS).count() / 4);
}

#[test]
fn changed_graphs_cause_no_panic() {
    let models: Vec<_> =
        models().iter().map(|bytes| ModelProto::decode(&bytes[..]).unwrap()).collect();
    let nodes: Vec<_> =
        models.iter().flat_map(|model| &model.graph.as_ref().unwrap().node).collect();
    let odd = [
        i64::MIN,
        -(1 << 31),
        -9,
        -2,
        -1,
        0,
        1,
        2,
        3,
        7,
        1 << 16,
        (1 << 24) - 1,
        (1 << 31) - 1,
        i64::MAX,
    ];
    let refused = mutation_seeds(MUTATIONS).filter(|&seed| {
        let rng = &mut Rng::with_seed(seed);
        let mut model = rng.choice(&models).unwrap().clone();
        let graph = model.graph.as_mut().unwrap();
        let (at, number) = (rng.usize(..graph.node.len()), rng.choice(odd).unwrap());
        let earlier = graph.node[rng.usize(..=at)].input.first().cloned().unwrap_or_default();
        let (other, node) = (rng.choice(&nodes).unwrap(), &mut graph.node[at]);
        let one_of = |list: &mut Vec<i64>, rng: &mut Rng| {
            rng.choice(list.iter_mut()).into_iter().for_each(|own| *own = number)
        };
        match rng.usize(..6) {
            0 => {
                (node.op_type, node.domain, node.attribute) =
                    (other.op_type.clone(), other.domain.clone(), other.attribute.clone())
            }
            1 => rng.choice(&mut node.input).into_iter().for_each(|input| *input = earlier.clone()),
            2 => drop(node.input.pop()),
            3 => {
                let size = rng.choice(
                    &mut graph.input[0]
                        .r#type
                        .as_mut()
                        .unwrap()
                        .tensor_type
                        .as_mut()
                        .unwrap()
                        .shape
                        .as_mut()
                        .unwrap()
                        .dim,
                );
                size.unwrap().dim_value = Some(number);
            }
            _ => {
                for attribute in rng.choice(&mut node.attribute).into_iter() {
                    attribute.i = attribute.i.map(|_| number);
                    one_of(&mut attribute.ints, rng);
                    if let Some(tensor) = &mut attribute.t {
                        let len = tensor.raw_data.as_ref().map_or(0, |bytes| bytes.len());
                        tensor.raw_data =
                            Some(number.to_le_bytes().into_iter().cycle().take(len).collect());
                    }
                }
            }
        }
        is_refused(&model.encode_to_vec())
    });
    assert!(refused.count() > mutation_seeds(MUTATIONS).count() / 4);
}
