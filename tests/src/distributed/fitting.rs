//! Data, `fit` and checkpoints on several ranks.

use std::path::Path;

use bitgrad::History;
use bitgrad::callbacks::each_batch;

use super::*;

/// Joined in the order of the ranks, they are the batch.
pub fn shards_are_disjoint_and_cover_each_batch(ranks: &Ranks) -> Result<()> {
    let data = Data::from_tensors([Tensor::arange(23)])?.shuffled(3);
    for (epoch, size) in [1, 2, 5, 11, 64].into_iter().enumerate() {
        let batches = data.batches(size);
        // A rank that takes a look of its own stays in step.
        if ranks.rank() == 0 && ranks.count() > 1 {
            assert_eq!((&batches).into_iter().len(), batches.len());
        }
        let shards = batches.clone().prefetch(2).shard(ranks);
        assert_eq!(shards.len(), batches.len());
        for (shard, whole) in shards.into_iter().zip(batches.epoch(epoch)) {
            let (all, whole) = (gathered(&own_vars(ranks), &shard?[0].to_vec()), whole?);
            assert_eq!(all.concat(), whole[0].to_vec::<u8>());
            assert!(all.iter().all(|shard| shard.len() <= whole[0].size().div_ceil(ranks.count())));
        }
    }
    Ok(())
}

fn trainer(vars: &mut Vars) -> Trainer<'static> {
    let network = smooth_network(vars.scope("net"), true);
    let params = vars.params("net");
    let sgd = Sgd::new(vars, &params, 0.02).momentum(vars, 0.5);
    Trainer::new(network, cross_entropy, sgd).metric("accuracy", accuracy).validation(&images())
}

#[track_caller]
fn assert_histories_near(actual: &History, expected: &History) {
    assert_eq!((actual.len(), actual.names()), (expected.len(), expected.names()));
    for (actual, expected) in actual.epochs().iter().zip(expected.epochs()) {
        for ((name, actual), (_, expected)) in actual.iter().zip(expected.iter()) {
            assert_near(name, &actual.into(), &expected.into());
        }
    }
}

/// With the same bits on every rank.
pub fn fit_and_evaluate_report_the_metrics_of_one_process(ranks: &Ranks) -> Result<()> {
    let mut vars = own_vars(&ranks.clone().synchronized_batch_norm(true));
    let mut alone = lone_vars(ranks);
    let history = trainer(&mut vars).fit(&mut vars, &images(), 2)?;
    assert_histories_near(&history, &trainer(&mut alone).fit(&mut alone, &images(), 2)?);
    assert_vars_near(&vars, &alone);
    let csv = history.to_csv().into_bytes();
    assert!(gathered(&vars, &csv).iter().all(|theirs| *theirs == csv));
    Ok(())
}

/// One rank stops the job inside an epoch. One process goes on for a while, and then the job again.
pub fn the_first_rank_saves_and_any_number_of_ranks_resumes(ranks: &Ranks) -> Result<()> {
    let ranks = &ranks.clone().synchronized_batch_norm(true);
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("latest.safetensors");
    let stop_after = |batches: usize| {
        each_batch(move |run, _| {
            if run.history().batches_done() == batches {
                run.stop();
            }
            Ok(())
        })
    };
    let mut vars = own_vars(ranks);
    let history = trainer(&mut vars)
        .callback(stop_after(if is_last(ranks) { 2 } else { usize::MAX }))
        .callback(ModelCheckpoint::latest(&path))
        .fit(&mut vars, &images(), 3)?;
    assert_eq!((history.len(), history.batches_done()), (0, 2));
    Checkpoint::new(&vars)?.save(folder.path().join("own.safetensors"))?;
    assert_eq!(folder.path().read_dir()?.count(), if ranks.rank() == 0 { 2 } else { 0 });

    let first = gathered(&vars, path.to_string_lossy().as_bytes()).swap_remove(0);
    let saved = Checkpoint::load(Path::new(&*String::from_utf8_lossy(&first)))?;
    let mut alone = lone_vars(ranks);
    let (mut going_on, mut history) = (trainer(&mut alone), saved.history().clone());
    saved.restore(&mut alone)?;
    going_on = going_on.callback(stop_after(1));
    going_on.resume(&mut alone, &images(), 3, &mut history)?;
    assert_eq!((history.len(), history.batches_done()), (1, 1));

    let mut vars = own_vars(ranks);
    let mut going_on = trainer(&mut vars);
    Checkpoint::new(&alone)?.restore(&mut vars)?;
    going_on.resume(&mut vars, &images(), 3, &mut history)?;

    let mut unbroken = lone_vars(ranks);
    assert_histories_near(&history, &trainer(&mut unbroken).fit(&mut unbroken, &images(), 3)?);
    assert_vars_near(&vars, &unbroken);
    Ok(())
}
