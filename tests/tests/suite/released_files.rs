//! Checkpoints and a model that a release really wrote, against what that release made of them.

#[expect(dead_code, reason = "its `main` is for the release")]
#[path = "../../fixtures/releases/0.1.0/runs.rs"]
mod runs;

use std::path::{Path, PathBuf};

use bitgrad::data::Npy;
use bitgrad::prelude::*;
use bitgrad::runtime::Model;
use bitgrad_tests::support::{assert_close, assert_near, values};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/releases/0.1.0").join(name)
}

/// The name and value of each metric of each epoch.
fn metrics(saved: &Checkpoint) -> (Vec<&str>, Vec<f32>) {
    saved.history().epochs().iter().flat_map(|epoch| epoch.iter()).unzip()
}

#[test]
fn a_run_that_was_stopped_inside_an_epoch_goes_on_as_it_would_have() -> Result<()> {
    for (name, precision) in runs::RUNS {
        let load = |state| Checkpoint::load(fixture(&format!("{name}_{state}.safetensors")));
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("resumed.safetensors");
        runs::train(Some(&load("stopped")?), precision, &path)?;

        let (got, want) = (Checkpoint::load(path)?, load("resumed")?);
        assert_eq!(got.iter().len(), want.iter().len());
        for (path, want) in want.iter() {
            let got = got.get(path).expect(path);
            if want.dtype().is_float() {
                assert_near(path, got, want, 1e-5);
            } else {
                assert_eq!(got.to_vec::<i32>(), want.to_vec::<i32>(), "{path}");
            }
        }
        assert_eq!(got.history().batches_done(), want.history().batches_done());
        let ((got_names, got), (names, want)) = (metrics(&got), metrics(&want));
        assert_eq!(got_names, names);
        assert_close(&Tensor::new(&got, [got.len()])?, &want, 1e-5);
    }
    Ok(())
}

#[test]
fn a_packed_model_gives_the_same_outputs() -> Result<()> {
    let (model, images) = (Model::load(fixture("model.bnn"))?, runs::images());
    let (want, batch) = (Npy::open(fixture("outputs.npy"))?.read()?, images.dim(0));
    for mut runner in [model.runner(batch)?, model.compact_runner(batch)?] {
        assert_close(&want, runner.run(&values(&images))?, 1e-5);
    }
    Ok(())
}
