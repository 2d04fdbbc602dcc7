//! `import --int8`.

use bitgrad::Tensor;

use crate::support::Folder;

/// The names in the report's rows, of the layers that became int8.
fn converted(printed: &str) -> Vec<&str> {
    let rows = printed.lines().filter(|line| line.ends_with('%') && !line.starts_with("Error"));
    rows.filter_map(|line| line.split(' ').next()).collect()
}

#[test]
fn it_reports_each_layer_and_stays_near_larqs_outputs() {
    let folder = Folder::with_case("mini_quicknet");
    assert!(!folder.run("import model.h5 -o float.bnn").contains("int8"));
    let printed = folder.run("import model.h5 -o all.bnn --int8 input.npy");
    let layers = converted(&printed);
    assert!(layers.len() >= 3 && printed.contains("depthwise"), "{printed}");
    assert!(folder.read("all.bnn").len() < folder.read("float.bnn").len());

    // With the head alone in int8, no sign can flip.
    let (head, others) = layers.split_last().unwrap();
    let flags: String = others.iter().map(|layer| format!(" --keep-float {layer}")).collect();
    let printed = folder.run(&format!("import model.h5 -o head.bnn --int8 input.npy{flags}"));
    assert_eq!(converted(&printed), [*head]);
    folder.run("run head.bnn input.npy -o out.npy");
    let (got, wanted) = (folder.npy("out.npy"), folder.npy("output.npy"));
    let error = (got - &wanted).abs().max(..).item::<f32>() / wanted.abs().max(..).item::<f32>();
    assert!(error > 0.0 && error < 0.03, "{error}");
}

#[test]
fn its_samples_are_what_run_takes() {
    let folder = Folder::with_case("mini_quicknet");
    let [_, height, width, _] = *folder.npy("input.npy").shape() else { panic!("it takes images") };
    let pixel = |x: u32, y: u32| image::Rgb([(x * 7) as u8, (y * 5) as u8, (x * y) as u8]);
    let image = image::RgbImage::from_fn(width as u32, height as u32, pixel);
    image.save(folder.path("a.png")).unwrap();
    let pixels = Tensor::new(image.as_raw(), [1, height, width, 3]).unwrap();
    let scaled = pixels.cast(bitgrad::DType::F32) / 255.0;
    let cells: Vec<String> = scaled.to_vec::<f32>().iter().map(f32::to_string).collect();
    folder.write("a.csv", cells.join(";"));
    folder.write_npy("a.npy", scaled);
    folder.run("import model.h5 -o npy.bnn --int8 a.npy");
    for samples in ["a.png a.png --pixels unit", "a.csv --separator ; --headerless --decimal-point"]
    {
        folder.run(&format!("import model.h5 -o other.bnn --int8 {samples}"));
        assert!(folder.read("other.bnn") == folder.read("npy.bnn"), "{samples}");
    }
}

#[test]
fn a_fixed_batch_size_leaves_out_no_sample() {
    let folder = Folder::with_case("mini_quicknet");
    folder.write_npy("six.npy", folder.npy("input.npy").slice(0, 0..1).repeat(0, 6));
    let printed = folder.run("import model.h5 -o m.bnn --batch 4 --int8 six.npy");
    assert!(printed.contains("Calibrated on 6 samples"), "{printed}");
}

#[test]
fn bad_samples_and_flags_write_nothing() {
    let folder = Folder::with_case("mini_quicknet");
    folder.write_npy("nan.npy", folder.npy("input.npy") * f32::NAN);
    folder.write_npy("zeros.npy", folder.npy("input.npy") * 0.0);
    let fails = |flags: &str, words| {
        folder.assert_fails(&format!("import model.h5 -o m.bnn {flags}"), words)
    };
    fails("--int8 nan.npy", &["calibrating", "NaN", "sample 0"]);
    fails("--int8 zeros.npy", &["only zeros"]);
    fails("--int8 input.npy input.npy", &["one input for each"]);
    fails("--int8 output.npy", &["output.npy", "shape"]);
    fails("--int8 input.npy --keep-float nothing", &["\"nothing\""]);
    fails("--pixels unit", &["--pixels"]);
    assert!(!folder.path("m.bnn").exists());
}
