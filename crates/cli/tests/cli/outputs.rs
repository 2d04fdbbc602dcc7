//! What `-o` may replace.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use bitgrad::prelude::*;

use crate::run::doubling;
use crate::support::Folder;

#[test]
fn an_input_is_kept_under_any_name() {
    let folder = doubling(&[1, 1, 1]);
    fs::create_dir_all(folder.path("photos/cat")).unwrap();
    image::GrayImage::new(1, 1).save(folder.path("photos/cat/a.png")).unwrap();
    folder.write_npy("x.npy", Tensor::ones([2, 1]));
    fs::hard_link(folder.path("x.npy"), folder.path("hard.npy")).unwrap();
    symlink("x.npy", folder.path("soft.npy")).unwrap();
    for files in [
        "photos -o photos/cat/a.png",
        "x.npy -o hard.npy",
        "x.npy -o soft.npy",
        "soft.npy -o x.npy",
        "x.npy -o double.bnn",
    ] {
        let output = files.rsplit(' ').next().unwrap();
        let before = folder.read(output);
        folder.assert_fails(&format!("run double.bnn {files}"), &[output, "also an input"]);
        assert_eq!(folder.read(output), before);
    }
    for _ in 0..2 {
        folder.run("run double.bnn photos -o photos/predictions.npy");
    }
}

#[test]
fn another_format_and_a_read_only_file_are_kept() {
    let folder = Folder::with_case("dense");
    let keras = folder.read("model.h5");
    folder.write("keep.hdf5", &keras);
    folder.assert_fails("import model.h5 -o keep.hdf5", &["keep.hdf5"]);
    assert_eq!(folder.read("keep.hdf5"), keras);
    for command in
        ["import model.h5", "run model.h5 input.npy", "grad model.h5 input.npy labels.npy"]
    {
        let line = format!("{command} -o keep");
        folder.write("keep", &keras);
        folder.assert_fails(&line, &["keep", "not replaced"]);
        assert_eq!(folder.read("keep"), keras);
        folder.write("keep", "");
        folder.run(&line);
        folder.run(&line);
        fs::set_permissions(folder.path("keep"), PermissionsExt::from_mode(0o444)).unwrap();
        folder.assert_fails(&line, &["keep", "read-only"]);
        fs::remove_file(folder.path("keep")).unwrap();
    }
}
