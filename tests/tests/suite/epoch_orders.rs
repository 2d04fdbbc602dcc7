//! Training that goes on sees new orders, wherever it stopped.

use std::sync::{Arc, Mutex};

use bitgrad::callbacks::each_batch;
use bitgrad::prelude::*;
use bitgrad_tests::support::{assert_error, test_device};
use bitgrad_tests::training::{adam, batches, bits, classifier};

#[test]
fn twenty_fits_of_one_epoch_see_every_sample() -> Result<()> {
    let seen = Arc::new(Mutex::new([false; 100]));
    let log = seen.clone();
    let data = Data::from_tensors([Tensor::arange(100)])?.shuffled(0);
    let batches = data.batches(64).drop_last(true).map(move |[x]| {
        x.to_vec::<i32>().into_iter().for_each(|index| log.lock().unwrap()[index as usize] = true);
        [x.clone()]
    });
    let mut vars = Vars::new(test_device(), 0);
    for _ in 0..20 {
        Trainer::from_steps(Step::new(|_, [_]| []), None).fit(&mut vars, &batches, 1)?;
    }
    assert_eq!(*seen.lock().unwrap(), [true; 100]);
    Ok(())
}

#[test]
fn short_fits_equal_one_long_one_even_through_files() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run.safetensors");
    let (mut start, model) = classifier(1);
    let (adam, data) = (adam(&mut start), batches(24, 8));
    let trainer = || Trainer::new(&model, cross_entropy, &adam);
    let restored = || {
        let (saved, mut vars) = (Checkpoint::load(&path)?, start.clone());
        saved.restore(&mut vars).map(|()| (vars, saved.history().clone()))
    };
    let mut unbroken = start.clone();
    trainer().fit(&mut unbroken, &data, 4)?;

    let mut vars = start.clone();
    trainer().fit(&mut vars, &data, 1)?;
    Checkpoint::new(&vars)?.save(&path)?;
    // A second run, which stops inside its first epoch and then between two.
    let (mut vars, _) = restored()?;
    let stop = each_batch(|run, _| {
        run.stop();
        Ok(())
    });
    trainer().callback(stop).callback(ModelCheckpoint::latest(&path)).fit(&mut vars, &data, 2)?;
    for epochs in [1, 2] {
        let (mut vars, mut history) = restored()?;
        let mut trainer = trainer().callback(ModelCheckpoint::latest(&path));
        trainer.resume(&mut vars, &data, epochs, &mut history)?;
    }
    let (mut vars, _) = restored()?;
    trainer().fit(&mut vars, &data, 1)?;
    assert_eq!(bits(&vars), bits(&unbroken));
    Ok(())
}

#[test]
fn evaluating_is_the_same_each_time_and_uses_up_no_order() -> Result<()> {
    let (mut vars, model) = classifier(1);
    let data = batches(20, 8).drop_last(true);
    let trainer = Trainer::new(&model, cross_entropy, adam(&mut vars));
    assert_eq!(trainer.evaluate(&vars, &data)?, trainer.evaluate(&vars, &data)?);
    let first = data.clone().into_iter().next().unwrap()?;
    assert_eq!(first[0].to_vec::<f32>(), data.get(0, 0)?[0].to_vec::<f32>());
    Ok(())
}

#[test]
fn predictions_line_up_with_their_samples_or_are_refused() -> Result<()> {
    let vars = Vars::new(test_device(), 0);
    let mut identity = bitgrad::Predictor::new(Activation::Relu);
    let (_, test) = Data::from_tensors([Tensor::arange(20).cast(DType::F32)])?.shuffled(0).split(9);
    assert_error(identity.run_batches(&vars, &test.batches(4)), &["unshuffled"]);
    let test = test.unshuffled().batches(4);
    for _ in 0..2 {
        let looped = (&test).into_iter().flat_map(|batch| batch.unwrap()[0].to_vec::<f32>());
        assert!(looped.eq(identity.run_batches(&vars, &test)?[0].to_vec::<f32>()));
    }
    Ok(())
}
