//! Saving, restoring and resuming, and the file format.

use std::fs;
use std::io::{Seek, Write};
use std::path::Path;

use bitgrad::callbacks::each_batch;
use bitgrad::prelude::*;
use bitgrad::{ErrorKind, History};
use bitgrad_tests::support::{assert_error, test_device, values};
use bitgrad_tests::training::{adam, batches, bits, classifier};

/// Written by `fixtures/checkpoints/write_version_1.py`, from the specification alone.
const VERSION_1: &[u8] = include_bytes!("../../fixtures/checkpoints/version_1.safetensors");

fn load(bytes: &[u8]) -> Result<Checkpoint> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("given.safetensors");
    fs::write(&path, bytes)?;
    Checkpoint::load(path)
}

/// The fixture, with some text replaced by another of the same length.
fn edited(old: &str, new: &str) -> Vec<u8> {
    let start = VERSION_1.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
    [&VERSION_1[..start], new.as_bytes(), &VERSION_1[start + old.len()..]].concat()
}

fn through_a_file(vars: &Vars) -> Result<Checkpoint> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("saved.safetensors");
    Checkpoint::new(vars)?.save(&path)?;
    Checkpoint::load(path)
}

/// As a new process would: builds everything, goes on from the file if there is one, and stops
/// after `steps`.
fn session(path: &Path, seed: u64, precision: Precision, steps: usize) -> Result<(Vars, History)> {
    let (mut vars, model) = classifier(seed);
    let optimizer = adam(&mut vars).accumulate(&mut vars, 2);
    let mut history = History::default();
    if path.exists() {
        let saved = Checkpoint::load(path)?;
        saved.restore(&mut vars)?;
        history = saved.history().clone();
    }
    let (data, mut taken) = (batches(20, 8), 0);
    let interrupt = each_batch(|run, _| {
        taken += 1;
        if taken == steps {
            run.stop();
        }
        Ok(())
    });
    Trainer::new(model, cross_entropy, optimizer)
        .metric("accuracy", accuracy)
        .validation(&data)
        .precision(precision)
        .loss_scale(LossScale::dynamic_from(4096.0, 1))
        .callback(interrupt)
        .callback(ModelCheckpoint::latest(path))
        .resume(&mut vars, &data, 3, &mut history)?;
    Ok((vars, history))
}

#[test]
fn stopping_at_any_step_and_resuming_equals_an_unbroken_run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for precision in [Precision::F32, Precision::F16] {
        let path = |name: usize| folder.path().join(format!("{precision:?}-{name}"));
        let (unbroken, whole) = session(&path(0), 1, precision, usize::MAX)?;
        let skipped = whole.epochs().iter().any(|epoch| epoch.get("skipped") > Some(0.0));
        assert_eq!(skipped, precision == Precision::F16);
        for steps in 1..=9 {
            let (_, part) = session(&path(steps), 1, precision, steps)?;
            assert_eq!(part.len() * 3 + part.batches_done(), steps);
            let (resumed, history) = session(&path(steps), 99, precision, usize::MAX)?;
            assert_eq!((bits(&resumed), &history), (bits(&unbroken), &whole), "after {steps}");
            assert_eq!(fs::read(path(steps))?, fs::read(path(0))?);
        }
    }
    Ok(())
}

#[test]
fn a_crash_loses_only_the_batches_since_the_last_save() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run.safetensors");
    let (mut vars, model) = classifier(1);
    let (adam, data) = (adam(&mut vars), batches(40, 8));
    let trainer = || Trainer::new(&model, cross_entropy, &adam);
    let mut unbroken = vars.clone();
    trainer().fit(&mut unbroken, &data, 2)?;

    let crash = each_batch(|run, _| match (run.history().len(), run.history().batches_done()) {
        (1, 3) => Err(bitgrad::Error::new(ErrorKind::Device, "the power failed")),
        _ => Ok(()),
    });
    let mut crashing = trainer().callback(ModelCheckpoint::every(&path, 2)).callback(crash);
    assert_error(crashing.fit(&mut vars, &data, 2), &["the power failed"]);

    let saved = Checkpoint::load(&path)?;
    saved.restore(&mut vars)?;
    let mut history = saved.history().clone();
    assert_eq!((history.len(), history.batches_done()), (1, 2));
    let result = trainer().resume(&mut vars, &batches(40, 4), 2, &mut history);
    assert_error(result, &["40 samples in 5 batches", "40 samples in 10"]);
    trainer().resume(&mut vars, &data, 2, &mut history)?;
    assert_eq!(bits(&vars), bits(&unbroken));
    Ok(())
}

#[test]
fn bop_with_adam_resumes_in_mixed_precision_with_its_counter() -> Result<()> {
    let data = batches(40, 8);
    let run = |saved: Option<&Checkpoint>, steps: std::ops::Range<usize>| {
        let (mut vars, model) = classifier(1);
        let params = vars.params("net");
        let (binary, float): (Vec<_>, Vec<_>) = params.iter().cloned().partition(Var::is_binary);
        let optimizer = CaseOptimizer::new(&mut vars, &params)
            .case(Bop::new(&mut vars, &binary).gamma(0.1))
            .case(Adam::new(&mut vars, &float, 0.01));
        saved.map_or(Ok(()), |saved| saved.restore(&mut vars))?;
        let step = Step::new(|cx, [x, y]| {
            optimizer.update(cx, &cx.gradients(&cross_entropy(&model.forward(cx, x), y), &params));
            []
        });
        let mut step = step.precision(Precision::F16).loss_scale(LossScale::dynamic_from(64.0, 2));
        for index in steps.clone() {
            assert!(!step.run(&mut vars, &data.get(0, index)?)?.skipped());
        }
        assert_eq!(vars.get(optimizer.state().iterations())?.item::<i32>(), steps.end as i32);
        Ok::<_, bitgrad::Error>(vars)
    };
    let saved = through_a_file(&run(None, 0..3)?)?;
    assert_eq!(bits(&run(Some(&saved), 3..5)?), bits(&run(None, 0..5)?));
    Ok(())
}

#[test]
fn a_checkpoint_keeps_the_latent_values_of_binary_weights() -> Result<()> {
    let build = |kernel: [[f32; 3]; 1]| {
        let mut vars = Vars::new(test_device(), 0);
        let dense = QuantDense::new(vars.scope("dense"), 1, 3);
        vars.set(dense.kernel(), &kernel.into()).map(|()| (vars, dense))
    };
    let (mut vars, dense) = build([[-1.0; 3]])?;
    through_a_file(&build([[0.3, -0.2, 0.0]])?.0)?.restore(&mut vars)?;
    assert_eq!(values(vars.get(dense.kernel())?), [0.3, -0.2, 0.0]);
    assert_eq!(values(&predict(dense, &vars, &Tensor::ones([1, 1]))?), [1.0, -1.0, 1.0]);
    Ok(())
}

fn two_layers(seed: u64, scope: &str, classes: usize, bias: bool) -> Vars {
    let mut vars = Vars::new(test_device(), seed);
    Dense::new(vars.scope(scope).scope("base"), 2, 4);
    Dense::builder(vars.scope(scope).scope("base_head"), 4, classes).use_bias(bias).build();
    vars
}

#[test]
fn a_mismatch_names_the_tensor_and_changes_nothing() -> Result<()> {
    let cases = [
        (false, (3, true), "the checkpoint has no `net/base_head/bias`"),
        (true, (3, false), "no variable for the saved `net/base_head/bias`"),
        (true, (5, true), "`net/base_head/kernel` is f32[4, 3] in the checkpoint, but f32[4, 5]"),
    ];
    for (saved_bias, (classes, bias), words) in cases {
        let mut vars = two_layers(2, "net", classes, bias);
        let before = bits(&vars);
        let result = through_a_file(&two_layers(1, "net", 3, saved_bias))?.restore(&mut vars);
        assert_eq!(result.clone().unwrap_err().kind(), ErrorKind::Mismatch);
        assert_error(result, &["saved.safetensors", words]);
        assert_eq!(bits(&vars), before);
    }
    Ok(())
}

#[test]
fn a_part_loads_into_another_model_for_fine_tuning() -> Result<()> {
    let mut old = two_layers(1, "net", 3, true);
    adam(&mut old);
    let saved = through_a_file(&old)?;
    let mut vars = two_layers(2, "outer/new", 5, true);
    let mut expected = bits(&vars);
    assert_error(saved.restore_part(&mut vars, "typo"), &["`typo`", "no variable has such a path"]);
    assert_error(saved.restore_part(&mut vars, "net"), &["`net/base/bias`"]);
    assert_error(saved.clone().renamed("ne", "x"), &["nothing under `ne`"]);

    saved.renamed("net", "outer/new")?.restore_part(&mut vars, "outer/new/base")?;
    assert_eq!(expected[3].0, "outer/new/base/kernel");
    assert_ne!(expected[3].1, bits(&old)[3].1);
    expected[3].1 = bits(&old)[3].1.clone();
    assert_eq!(bits(&vars), expected);
    Ok(())
}

#[test]
fn a_version_1_file_still_loads_and_resumes() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    let dense = Dense::new(vars.scope("net"), 2, 1);
    let params = vars.params("net");
    let sgd = Sgd::new(&mut vars, &params, 0.25).momentum(&mut vars, 0.5);
    let saved = load(VERSION_1)?;
    saved.restore(&mut vars)?;
    assert_eq!(values(vars.get(dense.kernel())?), [0.5, -2.0]);
    assert_eq!(vars.get(sgd.state().iterations())?.item::<i32>(), 3);

    // Only the second sample is left. Its error is 1, and the bias's velocity was 0.25.
    let samples = [Tensor::from([[9.0, 9.0], [0.0, 0.0]]), Tensor::from([[9.0], [0.0]])];
    let (data, mut history) = (Data::from_tensors(samples)?.batches(1), saved.history().clone());
    Trainer::new(&dense, mean_squared_error, sgd).resume(&mut vars, &data, 2, &mut history)?;
    assert_eq!(values(vars.get(dense.bias().unwrap())?), [0.375]);
    assert_eq!(history.to_csv(), "epoch,loss,val_loss\n1,1.5,NaN\n2,2,\n");
    Ok(())
}

#[test]
fn a_newer_version_is_refused_by_name() {
    let result = load(&edited(r#"version\": 1"#, r#"version\": 2"#));
    assert_eq!(result.as_ref().unwrap_err().kind(), ErrorKind::Unsupported);
    assert_error(result, &["given.safetensors", "format version 2", "upgrade"]);
}

#[test]
fn a_damaged_or_foreign_file_is_an_error() {
    assert_error(Checkpoint::load("no/such.safetensors"), &["no/such.safetensors"]);
    assert_error(load(&edited("\"bitgrad\"", "\"another\"")), &["no `bitgrad` entry"]);
    assert_error(load(&edited("I32", "U32")), &["is U32"]);
    assert_error(load(&edited("I32", "F32")), &["checksum"]);
    assert_error(load(&edited("[2,1]", "[1,2]")), &["checksum"]);
    assert_error(load(&edited("3.0", "2.0")), &["checksum"]);
    assert_error(load(&edited(r#"done\": 1"#, r#"done\": 3"#)), &["`unfinished`"]);
    assert_error(load(&edited("net/kernel\"", "net/kernet\"")), &["checksum"]);
    assert_error(load(b"\x89HDF\r\n\x1a\n\0\0"), &["not a checkpoint", "keras::import"]);
    assert_error(load(include_bytes!("../../fixtures/models/fixed.bnn")), &["Model::load"]);
    assert_error(load(b"version https://git-lfs.github.com/spec/v1\n"), &["git lfs pull"]);
    for len in (0..VERSION_1.len()).step_by(13) {
        assert_eq!(load(&VERSION_1[..len]).unwrap_err().kind(), ErrorKind::Format);
    }
}

#[test]
fn every_flipped_bit_is_refused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("flipped.safetensors");
    fs::write(&path, VERSION_1)?;
    let mut file = fs::File::options().write(true).open(&path)?;
    for bit in 0..VERSION_1.len() * 8 {
        let mut flipped = VERSION_1.to_vec();
        flipped[bit / 8] ^= 1 << (bit % 8);
        file.rewind()?;
        file.write_all(&flipped)?;
        let kind = Checkpoint::load(&path).map(|_| bit).unwrap_err().kind();
        assert!(matches!(kind, ErrorKind::Format | ErrorKind::Unsupported), "bit {bit}");
    }
    Ok(())
}

#[test]
fn no_variable_can_take_the_checksums_place() -> Result<()> {
    let mut vars = Vars::new(test_device(), 0);
    vars.scope("bitgrad").counter("crc32");
    assert_error(through_a_file(&vars), &["`bitgrad/crc32` is reserved"]);
    Ok(())
}

#[test]
fn saving_holds_no_copy_of_the_variables_and_restoring_holds_one() -> Result<()> {
    const BYTES: u64 = 4 << 20;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("large.safetensors");
    let mut vars = Vars::new(Device::cpu(), 0);
    for name in ["a", "b"] {
        vars.scope("net").var(name, [BYTES as usize / 8]).param();
    }
    let saving =
        allocation_counter::measure(|| Checkpoint::new(&vars).unwrap().save(&path).unwrap());
    assert!(saving.bytes_max < BYTES / 20, "{saving:?}");
    let restore = || Checkpoint::load(&path).unwrap().restore(&mut vars).unwrap();
    let restoring = allocation_counter::measure(restore);
    assert!((BYTES..BYTES + BYTES / 20).contains(&restoring.bytes_max), "{restoring:?}");
    Ok(())
}

#[test]
fn a_saved_file_has_the_bytes_that_safetensors_would_write() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    load(VERSION_1)?.save(&file)?;
    let bytes = fs::read(&file)?;
    let (_, index) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    assert_eq!(safetensors::serialize(tensors, index.metadata().clone()).unwrap(), bytes);
    let header = concat!(
        r#"{"epochs":[[["loss","3.0","2.0"],["val_loss","NaN","2.0"]]],"unfinished":{"batches":2,"#,
        r#""batches_done":1,"metrics":[["loss","3.0","1.0"]],"order":425621458,"samples":2},"version":1}"#
    );
    assert_eq!(index.metadata().as_ref().unwrap()["bitgrad"], header);
    Ok(())
}
