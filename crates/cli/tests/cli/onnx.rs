//! Every command takes an ONNX model.

use bitgrad::prelude::*;

use crate::support::{Folder, assert_agrees};

/// A recorded case, with `input.npy`, and the output that PyTorch gave.
fn case(name: &str) -> (Folder, Vec<f32>) {
    let folder = Folder::with_files(&format!("../../tests/fixtures/onnx/cases/{name}"));
    let bytes = folder.read("tensors.safetensors");
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let [input, output] = ["input_0", "output_0"].map(|name| {
        let view = file.tensor(name).unwrap();
        let floats = view.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        Tensor::from_vec(floats.collect(), view.shape()).unwrap()
    });
    folder.write_npy("input.npy", input);
    (folder, output.to_vec())
}

#[test]
fn a_model_runs_packs_and_trains() {
    let (folder, expected) = case("brevitas_binary_qonnx");
    folder.run("import model.onnx -o model.bnn");
    for model in ["model.onnx", "model.bnn"] {
        folder.run(&format!("run {model} input.npy -o output.npy"));
        assert_agrees(&folder.npy("output.npy").to_vec(), &expected, model);
    }
    assert!(folder.run("summary model.onnx").contains("1-bit weights"));
    folder.write_npy("labels.npy", Tensor::arange(3));
    folder.run("grad model.onnx input.npy labels.npy -o pass.safetensors");
    let bytes = folder.read("pass.safetensors");
    assert!(safetensors::SafeTensors::deserialize(&bytes).unwrap().tensor("grad/2.weight").is_ok());
}

#[test]
fn open_sizes_come_from_the_input() {
    let (folder, expected) = case("unet_script_open");
    folder.assert_fails("run model.onnx input.npy -o output.npy", &["--select"]);
    let rows = folder.run("run model.onnx input.npy");
    let first = rows.lines().flat_map(|row| row.split(',').take(expected.len() / 3));
    assert_agrees(&first.map(|cell| cell.parse().unwrap()).collect::<Vec<_>>(), &expected, "unet");
}

#[test]
fn an_output_that_has_lost_its_batch_axis_gets_it_back() {
    use bitgrad_onnx::*;
    let dim = [1, 2].map(|size| Dimension { dim_value: Some(size), dim_param: None }).into();
    let (elem_type, shape) = (DataType::Float.into(), Some(TensorShapeProto { dim }));
    let r#type = Some(TypeProto { tensor_type: Some(TensorTypeProto { elem_type, shape }) });
    let (input, output) = (vec!["x".into()], vec!["y".into()]);
    let graph = GraphProto {
        input: vec![ValueInfoProto { name: "x".into(), r#type }],
        node: vec![NodeProto { input, output, op_type: "Squeeze".into(), ..Default::default() }],
        output: vec![ValueInfoProto { name: "y".into(), r#type: None }],
        ..Default::default()
    };
    let opset_import = vec![OperatorSetIdProto { domain: String::new(), version: 18 }];
    let model = ModelProto { graph: Some(graph), opset_import, ..Default::default() };
    let folder = Folder::new();
    folder.write("model.onnx", model.encode_to_vec());
    folder.write("x.csv", "a,b\n1,2\n3,4\n5,6\n");
    assert_eq!(folder.run("run model.onnx x.csv"), "1.0,2.0\n3.0,4.0\n5.0,6.0\n");
}

#[test]
fn an_image_gets_its_channels_first() {
    let (folder, _) = case("brevitas_binary_qonnx");
    let pixel = |x: u32, y: u32, channel: u32| (x * 31 + y * 7 + channel * 90) as u8;
    let image = image::RgbImage::from_fn(8, 8, |x, y| [0, 1, 2].map(|at| pixel(x, y, at)).into());
    image.save(folder.path("image.png")).unwrap();
    let planes = (0..3 * 64).map(|at| f32::from(pixel(at % 8, at / 8 % 8, at / 64)) / 255.0);
    folder.write_npy("planes.npy", Tensor::from_vec(planes.collect(), [1, 3, 8, 8]).unwrap());
    assert_eq!(
        folder.run("run model.onnx image.png --pixels unit"),
        folder.run("run model.onnx planes.npy")
    );
}

#[test]
fn a_model_of_any_format_is_exported() {
    let folder = Folder::with_case("mini_quicknet");
    let expected = folder.npy("output.npy").to_vec();
    folder.run("import model.h5 -o model.bnn");
    for (arguments, has_quantizers) in [("model.h5", true), ("model.bnn --standard", false)] {
        folder.run(&format!("export {arguments} -o model.onnx"));
        let bytes = folder.read("model.onnx");
        assert_eq!(bytes.windows(12).any(|word| word == b"BipolarQuant"), has_quantizers);
        folder.run("run model.onnx input.npy -o got.npy");
        assert_agrees(&folder.npy("got.npy").to_vec(), &expected, arguments);
    }
    folder.assert_fails("export model.onnx -o model.onnx", &["is also an input"]);
    folder.assert_fails("export model.h5 -o other.bnn", &["writes .onnx"]);
}
