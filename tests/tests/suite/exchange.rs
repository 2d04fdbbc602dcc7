//! Tensors in and out: memory, `ndarray`, `safetensors` and text.

use std::fs;

use bitgrad::data::{Safetensors, write_safetensors};
use bitgrad::prelude::*;
use bitgrad_tests::parity::recorded_tensor;
use bitgrad_tests::support::{assert_error, both_modes, values};
use ndarray::{Array, s};

const EVERY_DTYPE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/tensors/every_dtype.safetensors");

#[test]
fn a_vec_goes_in_and_a_slice_comes_out_without_a_copy() -> Result<()> {
    let data: Vec<f32> = (0..6).map(|at| at as f32).collect();
    let start = data.as_ptr();
    let x = Tensor::from_vec(data, [2, 3])?;
    assert_eq!(x.reshape([6]).as_slice::<f32>()?.as_ptr(), start);
    assert_error(x.as_slice::<i32>(), &["f32[2, 3] is not i32"]);
    assert_error(Tensor::from_vec(vec![1u8; 5], [2, 3]), &["5 values", "[2, 3]"]);
    assert!(Tensor::from_vec(Vec::<f64>::new(), [0, 2])?.as_slice::<f64>()?.is_empty());

    let mut vars = Vars::new(Device::cpu(), 0);
    let total = vars.scope("net").var("total", [2, 3]).state();
    let step = Step::new(|cx, [x]| {
        cx.write(&total, &(cx.read(&total) + x));
        []
    });
    for mut step in both_modes(&step) {
        vars.set(&total, &x)?;
        (0..3).try_for_each(|_| step.run(&mut vars, std::slice::from_ref(&x)).map(drop))?;
        assert_eq!(vars.get(&total)?.as_slice::<f32>()?, [0., 4., 8., 12., 16., 20.]);
    }
    assert_eq!(x.as_slice::<f32>()?, [0., 1., 2., 3., 4., 5.]);
    Ok(())
}

#[test]
fn arrays_of_any_layout_keep_their_order() -> Result<()> {
    let array = Array::from_shape_fn((3, 2), |(row, column)| (10 * row + column) as i32);
    let read = |x: Tensor| (x.shape().to_vec(), x.to_vec::<i32>());
    assert_eq!(
        read(array.clone().reversed_axes().try_into()?),
        (vec![2, 3], vec![0, 10, 20, 1, 11, 21])
    );
    assert_eq!(
        read(array.clone().slice_move(s![1..2, ..]).try_into()?),
        (vec![1, 2], vec![10, 11])
    );
    assert_eq!(read(array.clone().slice_move(s![2..2, ..]).try_into()?), (vec![0, 2], vec![]));
    assert_eq!(read(array.slice(s![..;-1, 1]).try_into()?), (vec![3], vec![21, 11, 1]));
    assert_eq!(read(array.row(1).try_into()?), (vec![2], vec![10, 11]));

    let start = array.as_ptr();
    let x = Tensor::try_from(array)?;
    let view = x.as_array::<i32>()?;
    assert_eq!((view.as_ptr(), view.shape(), view[[2, 1]]), (start, &[3, 2][..], 21));
    assert_error(Tensor::try_from(Array::<f32, _>::zeros(vec![1; 9])), &["8 axes"]);
    Ok(())
}

#[test]
fn every_dtype_that_pytorch_saves_keeps_its_values() -> Result<()> {
    let file = Safetensors::open(EVERY_DTYPE)?;
    let exact = |x: Tensor| format!("{:?} {:?}", x.shape(), x.to_vec::<f64>());
    let names: Vec<&str> = file.names().filter_map(|name| name.strip_suffix("/f64")).collect();
    assert_eq!(names.len(), 20);
    for name in names {
        assert_eq!(exact(file.get(name)?), exact(file.get(&format!("{name}/f64"))?), "{name}");
    }
    let dtypes = ["bool", "int8", "int64", "scalar", "bfloat16", "e5m2"]
        .map(|name| file.get(name).unwrap().dtype());
    assert_eq!(dtypes, [DType::Bool, DType::I8, DType::I32, DType::F64, DType::BF16, DType::F32]);
    assert_error(file.get("complex"), &["every_dtype", "`complex`", "C64"]);
    assert_error(file.get("too long"), &["9007199254740993"]);
    assert_error(file.get("absent"), &["no tensor `absent`"]);
    Ok(())
}

#[test]
fn saved_tensors_are_what_another_reader_finds() -> Result<()> {
    use DType::*;
    use safetensors::Dtype;
    let folder = tempfile::tempdir()?;
    let (path, x) = (folder.path().join("x.safetensors"), Tensor::from([[1.0, 0.0, -1.0]]));
    let tensors = [Bool, U8, F16, Bit, F64, I32, U4, BF16, Ternary, F32]
        .map(|to| (to.to_string(), x.cast(to)));
    write_safetensors(&path, [("replaced", &x)])?;
    write_safetensors(&path, tensors.iter().map(|(name, x)| (name, x)))?;

    let bytes = fs::read(&path)?;
    let theirs = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let found = |name| theirs.tensor(name).map(|view| (view.dtype(), view.data())).unwrap();
    assert_eq!(found("bool"), (Dtype::BOOL, &[1, 0, 1][..]));
    assert_eq!(found("bit"), (Dtype::I8, &[1, 1, 255][..]));
    assert_eq!(found("f16"), (Dtype::F16, &[0, 0x3C, 0, 0, 0, 0xBC][..]));
    for (name, view) in theirs.iter() {
        let offset = view.data().as_ptr().addr() - bytes.as_ptr().addr();
        assert_eq!(offset % (view.dtype().bitsize() / 8), 0, "{name}");
    }
    let read = Safetensors::open(&path)?.tensors()?;
    assert_eq!(read.len(), tensors.len());
    for (name, x) in &tensors {
        assert_eq!((read[name].shape(), values(&read[name])), (x.shape(), values(x)), "{name}");
    }

    assert_error(write_safetensors(&path, [("x", &x), ("x", &x)]), &["`x` is taken"]);
    assert_error(write_safetensors(&path, [("__metadata__", &x)]), &["is taken"]);
    assert_eq!(fs::read(&path)?, bytes);
    write_safetensors(&path, &read)?;
    fs::write(&path, "notes")?;
    assert_error(write_safetensors(&path, &read), &["not replaced"]);
    Ok(())
}

#[test]
fn a_file_that_is_not_whole_says_why() -> Result<()> {
    let (folder, whole) = (tempfile::tempdir()?, fs::read(EVERY_DTYPE)?);
    let path = folder.path().join("bad.safetensors");
    let with_header = |json: &str| [&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat();
    let huge = r#"{"x":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}}"#;
    for (bytes, words) in [
        (&[][..], "empty"),
        (&whole[..5], "not a safetensors file"),
        (&whole[..100], "cut short"),
        (&whole[..whole.len() - 1], "its header says"),
        (&with_header(huge), "its header says"),
        (&with_header(&huge.replace("U8", "F32")), "damaged"),
        (b"PK\x03\x04 and the rest of a zip", "torch.save"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ] {
        fs::write(&path, bytes)?;
        assert_error(Safetensors::open(&path), &["bad.safetensors", words]);
    }
    Ok(())
}

#[test]
fn tensors_print_as_numpy_prints_them() {
    use DType::*;
    for line in include_str!("../../fixtures/tensors/printed.jsonl").lines() {
        let record: serde_json::Value = serde_json::from_str(line).unwrap();
        let dtype =
            [F16, F32, F64, I32, U8, Bool].into_iter().find(|it| record["dtype"] == it.to_string());
        let x = recorded_tensor(&record).cast(dtype.unwrap());
        assert_eq!(record["display"], x.to_string());
        assert_eq!(record["debug"], format!("{x:?}"));
        assert!(x.rank() == 0 || record["fixed"] == format!("{x:.2}"), "{x:.2} in {line}");
    }
    assert_eq!(format!("{:.2} {:6.1}", Tensor::from(0.5), Tensor::from(-2.0)), "0.50   -2.0");
    assert_eq!(Tensor::from([0.1, -2.0]).cast(BF16).to_string(), "[ 0.1 -2. ]");
    assert_eq!(Tensor::from([0.1, -2.0]).cast(Bit).to_string(), "[ 1 -1]");
}
