use bitgrad::prelude::*;

use crate::support::Folder;

/// With `double.bnn`, which doubles samples of this shape.
pub fn doubling(shape: &[usize]) -> Folder {
    let folder = Folder::new();
    folder.write_model(
        "double.bnn",
        &Network::new([TensorSpec::batch_of(DType::F32, shape)], ["=y"], |_, [x]| [x * 2.0]),
    );
    folder
}

#[test]
fn any_number_of_rows_comes_back_in_order() {
    let folder = doubling(&[2]);
    for rows in [0, 1, 32, 101] {
        folder.write_npy("x.npy", Tensor::arange(rows * 2).reshape([rows, 2]));
        folder.run("run double.bnn x.npy -o y.npy");
        let doubled = folder.npy("y.npy");
        assert_eq!(doubled.shape(), [rows, 2]);
        assert!(doubled.to_vec::<i32>().into_iter().eq((0..rows as i32 * 4).step_by(2)));
    }
}

#[test]
fn a_sample_may_be_flat_or_alone_but_not_in_another_order() {
    let folder = doubling(&[2, 3, 1]);
    for shape in [&[1, 2, 3, 1][..], &[1, 2, 3], &[1, 6], &[2, 3, 1]] {
        folder.write_npy("x.npy", Tensor::arange(6).reshape(shape));
        assert_eq!(folder.run("run double.bnn x.npy"), "0.0,2.0,4.0,6.0,8.0,10.0\n");
    }
    folder.write_npy("x.npy", Tensor::ones([1, 3, 2, 1]));
    folder.assert_fails("run double.bnn x.npy", &["x.npy", "[3, 2, 1]", "[2, 3, 1]"]);
}

#[test]
fn csv_columns_are_picked_by_name() {
    let folder = doubling(&[2]);
    folder.write("x.csv", "Town;A;B\r\nUlm;1,5;2\r\nGent;3;-4\r\n");
    assert_eq!(folder.run("run double.bnn x.csv --columns b,a"), "4.0,3.0\n-8.0,6.0\n");
    assert!(
        folder.run("run double.bnn x.csv --columns b,a --names").starts_with("'=y_0,'=y_1\n4.0,")
    );
    folder.assert_fails("run double.bnn x.csv --columns a", &["x.csv", "[1]", "[2]"]);
    folder.assert_fails("run double.bnn x.csv --pixels unit", &["no input is an image"]);
}

#[test]
fn advice_names_the_flag_that_follows_it() {
    let folder = doubling(&[2]);
    folder.write("x.csv", "a;b\n1,250;2\n");
    folder.assert_fails("run double.bnn x.csv", &["--decimal-point or --decimal-comma"]);
    assert_eq!(folder.run("run double.bnn x.csv --decimal-comma"), "2.5,4.0\n");
    folder.write("x.csv", "0,1\n0.5,0.5\n");
    folder.assert_fails("run double.bnn x.csv", &["--header or --headerless"]);
    assert_eq!(folder.run("run double.bnn x.csv --header"), "1.0,1.0\n");
    folder.write("x.csv", "a,b\n1,NA\n");
    folder.assert_fails("run double.bnn x.csv", &["leave such rows out\n"]);
    folder.assert_fails("run double.bnn x.csv -o y.csv", &["-o writes .npy"]);
    folder.write("x.npz", "PK\x03\x04");
    folder.assert_fails("run double.bnn x.npz", &["numpy.save"]);
}

#[test]
fn a_bad_row_leaves_the_old_output_whole() {
    let folder = doubling(&[1]);
    folder.write("x.csv", format!("a\n{}oops\n", "1\n".repeat(100)));
    folder.write_npy("y.npy", Tensor::from([7.0]));
    folder.assert_fails("run double.bnn x.csv -o y.npy", &["x.csv", "102"]);
    assert_eq!(folder.npy("y.npy").to_vec::<f32>(), [7.0]);
}

#[test]
fn images_are_scaled_as_asked() {
    let folder = doubling(&[1, 1, 1]);
    std::fs::create_dir(folder.path("all")).unwrap();
    for (name, grey) in [("all/b.png", 255), ("all/a.png", 0)] {
        image::GrayImage::from_pixel(3, 3, [grey].into()).save(folder.path(name)).unwrap();
    }
    assert_eq!(folder.run("run double.bnn all/b.png all/a.png"), "510.0\n0.0\n");
    assert_eq!(
        folder.run("run double.bnn all --pixels signed --names"),
        "file,'=y_0\nall/a.png,-2.0\nall/b.png,2.0\n"
    );
    folder.write("a;=1+1.png", folder.read("all/a.png"));
    assert!(folder.run("run double.bnn a;=1+1.png --names").contains("\na;'=1+1.png,"));
}

#[test]
fn several_inputs_and_outputs() {
    let folder = Folder::new();
    let inputs = [
        TensorSpec::batch_of(DType::U8, []).named("a"),
        TensorSpec::batch_of(DType::F32, []).named("b"),
    ];
    let network = Network::new(inputs, ["sum", "less"], |_, [a, b]| {
        [a.cast(DType::F32) + b, a.cast(DType::F32).less(b)]
    });
    folder.write_model("two.bnn", &network);
    folder.write("a.csv", "1\n5\n");
    folder.write_npy("b.npy", Tensor::from([2.5, 0.5]));
    assert_eq!(folder.run("run two.bnn a.csv b.npy"), "3.5,1\n5.5,0\n");
    assert_eq!(folder.run("run two.bnn a.csv b.npy --select less"), "1\n0\n");
    folder.assert_fails("run two.bnn a.csv b.npy -o y.npy", &["--select"]);
    folder.assert_fails("run two.bnn a.csv", &["\"a\", \"b\""]);
    folder.write("a.csv", "1\n300\n");
    folder.assert_fails("run two.bnn a.csv b.npy", &["a.csv", "u8"]);
    folder.write("a.csv", "1\n");
    folder.assert_fails("run two.bnn a.csv b.npy", &["different numbers"]);
}

#[test]
fn integers_are_read_exactly_from_csv() {
    let folder = Folder::new();
    let ids = Network::new([TensorSpec::batch_of(DType::I32, [])], ["y"], |_, [x]| [x + 1]);
    folder.write_model("ids.bnn", &ids);
    folder.write("x.csv", "id\n16777217\n2147483645\n");
    assert_eq!(folder.run("run ids.bnn x.csv"), "16777218\n2147483646\n");
    folder.write("x.csv", "id\n16777217.5\n");
    folder.assert_fails("run ids.bnn x.csv", &["x.csv", "line 2", "whole number"]);
}

/// The rows of the batches before a bad one are printed, which shows the size of a batch.
#[test]
fn large_samples_run_in_smaller_batches() {
    for (values, printed) in [(1, 0), (40 << 20, 1)] {
        let folder = Folder::new();
        let network = Network::new([TensorSpec::batch_of(DType::F32, [1])], ["y"], |_, [x]| {
            [x.pad(1, 0, values, 0.0).slice(1, ..1)]
        });
        folder.write_model("wide.bnn", &network);
        folder.write("x.csv", "x\n1\noops\n");
        let output = folder.output("run wide.bnn x.csv");
        assert_eq!(output.stdout, b"1.0\n".repeat(printed), "{output:?}");
    }
}

#[test]
fn a_nan_that_a_sign_would_hide_names_its_sample() {
    let folder = Folder::new();
    let input = TensorSpec::batch_of(DType::F32, [2]).named("readings");
    let signs = Network::new([input], ["y"], |_, [x]| [x.cast(DType::Bit).cast(DType::F32)]);
    folder.write_model("signs.bnn", &signs);
    let mut values = [1.0; 200];
    values[141] = f32::NAN;
    folder.write_npy("x.npy", Tensor::new(&values, [100, 2]).unwrap());
    folder.assert_fails("run signs.bnn x.npy -o y.npy", &["readings", "NaN", "sample 70"]);
    assert!(!folder.path("y.npy").exists());
}
