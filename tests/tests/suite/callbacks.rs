//! Callbacks, and the history that they work from.

use bitgrad::callbacks::{Callback, Run, each_epoch};
use bitgrad::data::Batches;
use bitgrad::prelude::*;
use bitgrad::{Error, ErrorKind, History, Outcome};
use bitgrad_tests::support::{assert_error, test_device};

/// A run of one batch an epoch, in which `net/epoch` counts and the metric `name` reads `scores`.
struct Scripted {
    vars: Vars,
    epoch: Var,
    step: Step<'static>,
    data: Batches,
}

impl Scripted {
    fn new(name: &'static str, scores: &'static [f32]) -> Self {
        let mut vars = Vars::new(test_device(), 0);
        let epoch = vars.scope("net").counter("epoch");
        let counter = epoch.clone();
        let step = Step::new(move |cx, [_]| {
            cx.metric(name, &cx.scheduled(&counter, |epoch| scores[epoch as usize]));
            cx.tick(&counter);
            []
        });
        Self { vars, epoch, step, data: Data::from_tensors([[0.0].into()]).unwrap().batches(1) }
    }

    fn resume(
        &mut self,
        callback: impl Callback + Send,
        epochs: usize,
        mut history: History,
    ) -> Result<History> {
        let mut trainer = Trainer::from_steps(self.step.clone(), None).callback(callback);
        trainer.resume(&mut self.vars, &self.data, epochs, &mut history).map(|()| history)
    }

    fn fit(&mut self, callback: impl Callback + Send, epochs: usize) -> Result<History> {
        self.resume(callback, epochs, History::default())
    }

    fn epoch(&self) -> i32 {
        self.vars.get(&self.epoch).unwrap().item()
    }
}

const SCORES: &[f32] = &[5.0, 3.0, 4.0, 2.75, 2.75, f32::NAN, 3.0, 1.0];

#[test]
fn early_stopping_waits_its_patience_and_restores_the_best() -> Result<()> {
    let min = || Monitor::min("score");
    // The monitor and the patience; the epochs that run, and the best of them.
    let cases = [
        (min(), 0, 3, 2),
        (min(), 1, 3, 2),
        (min(), 3, 7, 4),
        (min(), 4, 8, 8),
        (min().min_delta(0.25), 2, 4, 2),
        (Monitor::max("score"), 2, 3, 1),
        (Monitor::max("score"), 9, 8, 1),
    ];
    for (monitor, patience, epochs, best) in cases {
        for restores in [false, true] {
            let mut run = Scripted::new("score", SCORES);
            let stopping =
                EarlyStopping::new(monitor.clone(), patience).restore_best_weights(restores);
            assert_eq!(run.fit(stopping, 8)?.len(), epochs as usize);
            assert_eq!(run.epoch(), if restores { best } else { epochs });
        }
    }
    Ok(())
}

#[test]
fn a_resumed_run_stops_where_an_unbroken_one_does() -> Result<()> {
    let stopping = || EarlyStopping::new(Monitor::min("score"), 3);
    for pause in 1..=8 {
        let mut run = Scripted::new("score", SCORES);
        let history = run.fit(stopping(), pause)?;
        assert_eq!(run.resume(stopping(), 8, history)?.len(), 7);
    }
    let mut run = Scripted::new("score", SCORES);
    let history = run.fit(stopping(), 3)?;
    let result = run.resume(stopping().restore_best_weights(true), 8, history);
    assert_error(result, &["epoch 2", "ModelCheckpoint::best"]);
    Ok(())
}

#[test]
fn the_best_checkpoint_holds_the_best_epoch_across_a_resume() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("new/folder/best.safetensors");
    let best = || ModelCheckpoint::best(&path, Monitor::min("score"));
    let mut run = Scripted::new("score", SCORES);
    let history = run.fit(best(), 4)?;
    run.resume(best(), 7, history)?;
    let saved = Checkpoint::load(&path)?;
    saved.restore(&mut run.vars)?;
    assert_eq!((run.epoch(), saved.history().last("score")), (4, Some(2.75)));
    Ok(())
}

#[test]
fn a_better_file_is_never_replaced_by_a_worse_one() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("best.safetensors");
    let best = || ModelCheckpoint::best(&path, Monitor::min("score"));
    let saved = || Checkpoint::load(&path).map(|saved| saved.history().last("score").unwrap());
    let (mut run, mut callback) = (Scripted::new("score", &[0.36, 1032.0, 0.3]), best());
    for expected in [0.36, 0.36, 0.3] {
        run.fit(&mut callback, 1)?;
        assert_eq!(saved()?, expected);
    }
    // As other processes would: a new run, and one that resumes at its own best epoch.
    let mut run = Scripted::new("score", &[9.0, 8.0, 7.0, 0.25, 6.0]);
    let history = run.fit(best(), 2)?;
    let history = run.resume(best(), 3, history)?;
    assert_eq!(saved()?, 0.3);
    run.resume(best(), 5, history)?;
    assert_eq!(saved()?, 0.25);

    // Another run saves a better file while this one is under way.
    let mut run = Scripted::new("score", &[0.2]);
    let other = each_epoch(|_| Scripted::new("score", &[0.1]).fit(best(), 1).map(drop));
    let trainer = Trainer::from_steps(run.step.clone(), None).callback(other);
    trainer.callback(best()).fit(&mut run.vars, &run.data, 1)?;
    assert_eq!(saved()?, 0.1);
    Ok(())
}

#[test]
fn a_file_that_cannot_be_compared_is_kept_and_stops_the_run_at_its_start() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let best = |name| ModelCheckpoint::best(file.path(), Monitor::min(name));
    Scripted::new("score", SCORES).fit(best("score"), 1)?;
    let mut damaged = std::fs::read(&file)?;
    *damaged.last_mut().unwrap() ^= 1;
    let cases =
        [(std::fs::read(&file)?, "loss", "records no `loss`"), (damaged, "score", "checksum")];
    for (content, name, cause) in cases {
        std::fs::write(&file, &content)?;
        let mut run = Scripted::new(name, &[0.0]);
        assert_error(run.fit(best(name), 1), &["another path", cause]);
        assert_eq!((run.epoch(), std::fs::read(&file)?), (0, content));
    }
    std::fs::write(&file, "my notes")?;
    for callback in [best("score"), ModelCheckpoint::latest(file.path())] {
        let mut run = Scripted::new("score", &[0.0]);
        assert_error(run.fit(callback, 1), &["not a checkpoint"]);
        assert_eq!((run.epoch(), std::fs::read_to_string(&file)?), (0, "my notes".into()));
    }
    Ok(())
}

#[test]
fn early_stopping_never_restores_the_best_of_another_run() -> Result<()> {
    let mut stopping = EarlyStopping::new(Monitor::min("score"), 9).restore_best_weights(true);
    Scripted::new("score", &[1.0, 2.0]).fit(&mut stopping, 2)?;
    let mut other = Scripted::new("score", &[3.0, 4.0, 5.0]);
    let history = other.fit(each_epoch(|_| Ok(())), 2)?;
    assert_error(other.resume(&mut stopping, 3, history), &["needs the variables of epoch 1"]);
    Ok(())
}

#[test]
fn monitoring_a_metric_that_is_not_there_is_an_error() {
    let stopping = EarlyStopping::new(Monitor::min("val_score"), 5);
    let result = Scripted::new("score", SCORES).fit(stopping, 8);
    assert_error(result, &["epoch 1", "no metric `val_score`", "[\"score\"]"]);
}

#[test]
fn callbacks_hear_each_event_in_order_and_their_errors_end_the_run() -> Result<()> {
    struct Log(Vec<String>);
    impl Log {
        fn note(&mut self, event: &str, run: &Run<'_>) -> Result<()> {
            self.0.push(format!(
                "{event} {}+{}",
                run.history().len(),
                run.history().batches_done()
            ));
            Ok(())
        }
    }
    impl Callback for Log {
        fn on_start(&mut self, run: &mut Run<'_>) -> Result<()> {
            self.note("start", run)
        }
        fn on_batch_end(&mut self, run: &mut Run<'_>, _: &Outcome) -> Result<()> {
            self.note("batch", run)
        }
        fn on_epoch_end(&mut self, run: &mut Run<'_>) -> Result<()> {
            self.note("epoch", run)
        }
        fn on_end(&mut self, run: &mut Run<'_>) -> Result<()> {
            self.note("end", run)
        }
    }
    let mut log = Log(Vec::new());
    Scripted::new("score", SCORES).fit(&mut log, 2)?;
    assert_eq!(log.0, ["start 0+0", "batch 0+1", "epoch 1+0", "batch 1+1", "epoch 2+0", "end 2+0"]);

    let mut run = Scripted::new("score", SCORES);
    let failing = each_epoch(|_| Err(Error::new(ErrorKind::Io, "the disk is full")));
    assert_error(run.fit(failing, 8), &["epoch 1: the disk is full"]);
    assert_eq!(run.epoch(), 1);
    Ok(())
}

#[test]
fn a_history_is_saved_as_csv() -> Result<()> {
    let history = Scripted::new("a,\"b\"", &[0.1, f32::NAN]).fit(each_epoch(|_| Ok(())), 2)?;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("history.csv");
    history.save_csv(&path)?;
    assert_eq!(std::fs::read_to_string(path)?, "epoch,\"a,\"\"b\"\"\"\n1,0.1\n2,NaN\n");
    let formulas = Scripted::new("=1;@2", &[3.0]).fit(each_epoch(|_| Ok(())), 1)?;
    assert_eq!(formulas.to_csv(), "epoch,'=1;'@2\n1,3\n");
    assert_error(history.save_csv(folder.path().join("absent/history.csv")), &["absent"]);
    Ok(())
}

#[test]
fn a_plot_has_a_point_for_each_finite_value() -> Result<()> {
    let cases: [(&[f32], usize); 5] = [
        (SCORES, 7),
        (&[0.0], 1),
        (&[1e30, 1e30], 2),
        (&[f32::MAX, f32::MIN, 1e-40], 3),
        (&[f32::NAN, f32::INFINITY], 0),
    ];
    for (scores, points) in cases {
        let history = Scripted::new("a<b", scores).fit(each_epoch(|_| Ok(())), scores.len())?;
        let (svg, file) = (history.to_svg()?, tempfile::NamedTempFile::new()?);
        history.save_svg(&file)?;
        assert_eq!(std::fs::read_to_string(file)?, svg);
        assert!(svg.starts_with("<svg") && svg.contains("a&lt;b"));
        assert_eq!(svg.matches("<circle").count(), points);
    }
    assert_error(History::default().to_svg(), &["no epoch"]);
    Ok(())
}
