//! `import`, `summary` and `bench`.

use bitgrad::prelude::*;
use serde_json::Value;

use crate::support::{Folder, assert_agrees};

#[test]
fn an_imported_model_gives_larqs_outputs_and_the_same_summary() {
    let folder = Folder::with_case("mini_quicknet");
    let printed = folder.run("import model.h5 -o model.bnn");
    let sizes = ["model.h5", "model.bnn"].map(|name| folder.read(name).len());
    assert!(sizes.iter().all(|size| printed.contains(&format!(" {size} bytes"))), "{printed}");
    for model in ["model.h5", "model.bnn"] {
        folder.run(&format!("run {model} input.npy -o out.npy"));
        assert_agrees(&folder.npy("out.npy").to_vec(), &folder.npy("output.npy").to_vec(), model);
    }
    assert_eq!(folder.run("summary model.h5"), folder.run("summary model.bnn"));
    let summary: Value = serde_json::from_str(&folder.run("summary model.h5 --json")).unwrap();
    assert_eq!(summary["file_bytes"], sizes[1]);
    assert!(summary["total"]["macs"]["1"].as_u64().unwrap() > 0, "{summary}");
}

#[test]
fn bench_reports_a_median() {
    let folder = Folder::with_case("dense");
    for (flags, mode) in [("--json", "predict"), ("--json --train", "train")] {
        let report: Value = serde_json::from_str(
            &folder.run(&format!("bench model.h5 --batch 3 --threads 1 {flags}")),
        )
        .unwrap();
        assert!(
            report["median_ms"].as_f64().unwrap() > 0.0
                && report["mode"] == mode
                && report["batch"] == 3,
            "{report}"
        );
    }
}

#[test]
fn mistakes_are_named_and_cost_no_file() {
    let folder = Folder::with_case("dense");
    let original = folder.read("model.h5");
    folder.run("import model.h5 -o model.bnn");
    folder.write("short.bnn", &folder.read("model.bnn")[..100]);
    folder.write("short.h5", &original[..1000]);
    folder.assert_fails("import model.h5 -o ./model.h5", &["also an input"]);
    folder.assert_fails("import model.bnn -o again.bnn", &["packed model"]);
    folder.assert_fails("import model.h5 -o missing/model.bnn", &["missing/model.bnn"]);
    folder.assert_fails("bench model.bnn --train", &["packed model"]);
    folder.assert_fails("summary absent.h5", &["absent.h5"]);
    folder.assert_fails("summary short.bnn", &["short.bnn", "truncated"]);
    folder.assert_fails("summary short.h5", &["short.h5"]);
    folder.assert_fails("summary input.npy", &["input.npy", "not a .bnn"]);
    folder.assert_fails("import model.h5 -o other.h5", &["-o writes .bnn"]);
    folder.assert_fails("summary .", &["SavedModel"]);
    folder.assert_fails("summary model.bnn --input-shape 21", &["--input-shape"]);
    folder.assert_fails("summary model.h5 --input-shape 21 --input-shape 21", &["2 input shapes"]);
    folder.assert_fails("bench model.bnn --batch 99999999999999", &["too large"]);
    assert_eq!(folder.output("bench model.bnn --threads 0").status.code(), Some(2));
    assert_eq!(folder.read("model.h5"), original);
}

#[test]
fn a_model_packed_for_one_batch_size_refuses_another() {
    let folder = Folder::with_case("dense");
    folder.run("import model.h5 -o model.bnn --batch 4");
    assert_eq!(folder.run("run model.bnn input.npy").lines().count(), 8);
    folder.assert_fails("run model.bnn input.npy --batch 2", &["batches of 4, not 2"]);
}

#[test]
fn a_model_that_mixes_samples_runs_on_any_rows_but_packs_for_one_size() {
    let folder = Folder::with_case("multi_bit_quantizers");
    folder.edit_model("networks\": false", "networks\": true");
    folder.assert_fails("import model.h5 -o model.bnn", &["in `quant_", "--batch"]);
    let rows = folder.npy("input.npy").dim(0);
    folder.run(&format!("import model.h5 -o model.bnn --batch {rows}"));
    assert_eq!(folder.run("run model.bnn input.npy"), folder.run("run model.h5 input.npy"));
}

#[test]
fn open_sizes_come_from_the_flag_or_the_input() {
    let folder = Folder::with_case("conv1d");
    let sizes = folder.npy("input.npy").shape().to_vec();
    let (length, channels) = (sizes[1], sizes[2]);
    folder.edit_model(
        &format!("[null, {length}, {channels}], \"dtype\": "),
        &format!("[null,null,{channels}],\"dtype\":"),
    );
    folder.run("import model.h5 -o open.bnn");
    folder.run("import model.h5 -o int8.bnn --int8 input.npy");
    folder.run(&format!("import model.h5 -o fixed.bnn --input-shape {length},{channels}"));
    for model in ["model.h5", "open.bnn", "fixed.bnn"] {
        folder.run(&format!("run {model} input.npy -o out.npy"));
        assert_agrees(&folder.npy("out.npy").to_vec(), &folder.npy("output.npy").to_vec(), model);
    }
    folder.write_npy("longer.npy", Tensor::random_normal([3, 2 * length + 1, channels], 0));
    assert_eq!(folder.run("run open.bnn longer.npy"), folder.run("run model.h5 longer.npy"));
    assert_eq!(folder.run("run int8.bnn longer.npy").lines().count(), 3);
    folder.assert_fails("run fixed.bnn longer.npy", &["the model takes"]);

    assert!(folder.run("summary open.bnn").contains("shown at length 128"));
    assert!(folder.run("summary model.h5 --json").contains("null,"));
    let sized = folder.run(&format!("summary open.bnn --input-shape 50,{channels}"));
    assert!(sized.contains("shown at length 50"), "{sized}");
    folder.assert_fails(&format!("summary open.bnn --input-shape 1,{channels}"), &["\"length\" 1"]);
    folder.assert_fails("bench model.h5", &["\"length\" open", "--input-shape"]);
    folder
        .assert_fails("import model.h5 -o stream.bnn --streaming", &["from one frame to another"]);
}

#[test]
fn each_sample_of_a_streaming_model_starts_afresh() {
    let (folder, spec) = (Folder::new(), TensorSpec::new(DType::F32, [None, None]));
    let totals = Network::new([spec], ["total"], |cx, [x]| {
        let total = cx.state("total", &Tensor::zeros([x.dim(0)]));
        let sum = total.value() + x.sum(1);
        cx.carry(total, &sum);
        [sum]
    });
    let exported = bitgrad::export_streaming(&totals, &Vars::new(Device::cpu(), 0)).unwrap();
    exported.save(folder.path("totals.bnn")).unwrap();
    folder.write_npy("x.npy", Tensor::from([[1.0, 2.0], [3.0, 4.0]]));
    assert_eq!(folder.run("run totals.bnn x.npy --batch 1"), "3.0\n7.0\n");
}

#[test]
fn bench_trains_a_model_that_ends_in_a_sigmoid() {
    let folder = Folder::with_case("nested_sequential");
    folder.edit_model("\"activation\": \"softmax\"", "\"activation\": \"sigmoid\"");
    assert!(folder.run("bench model.h5 --train --batch 2 --threads 1").starts_with("train"));
}
