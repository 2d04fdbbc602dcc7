//! Steps, and what a pass can be asked or told.

use std::panic::Location;
use std::sync::Arc;

use bitgrad_ir::{Graph, Origin};

use crate::cx::{Finished, StatePort, StatisticsObserver};
use crate::session::Execution;
use crate::size_reads::{SizeRead, SizeReads};
use crate::step::Compiled;
use crate::{Cx, Outcome, Result, Step, Tensor, TensorSpec, Var, Vars, ambient};

/// Runs a step's closure once, and commits nothing.
pub fn pass<Mode>(
    step: &Step<'_, Mode>,
    vars: &Vars,
    batch: &[Tensor],
    execution: Execution,
) -> Result<Finished> {
    step.pass(vars, batch, execution)
}

/// [`Step::run`], in either mode.
#[track_caller]
pub fn run<Mode>(step: &mut Step<'_, Mode>, vars: &mut Vars, batch: &[Tensor]) -> Result<Outcome> {
    step.run_and_commit(vars, batch)
}

/// Whether a batch has one fitting tensor for each spec. The error names the first that does not.
pub fn check_inputs(specs: &[TensorSpec], batch: &[Tensor]) -> Result<()> {
    TensorSpec::check_all(specs, batch)
}

/// The trace that the step replays for this batch.
pub fn compiled<Mode>(
    step: &mut Step<'_, Mode>,
    vars: &Vars,
    batch: &[Tensor],
) -> Result<Arc<Compiled>> {
    step.compiled(vars, batch)
}

/// The step with other graph passes, so that tests can plant a wrong one.
pub fn with_passes<'a, Mode>(mut step: Step<'a, Mode>, passes: fn(&mut Graph)) -> Step<'a, Mode> {
    step.passes = Some(passes);
    step.with(|_| ())
}

/// Says that this capture is for export. With open sizes, what is made of them must be in its graph.
pub fn begin_export(cx: &Cx, has_open_sizes: bool) {
    cx.session().state().is_export = true;
    if has_open_sizes {
        cx.session().size_reads.get_or_init(SizeReads::default);
    }
}

/// The sizes that the user's code has read since [`begin_export`], if they are open.
pub fn size_reads(cx: &Cx) -> Vec<SizeRead> {
    cx.session().size_reads.get().map(SizeReads::take).unwrap_or_default()
}

/// Whether the pass is a capture for export, in which ops on variables alone will run only once.
pub fn is_exporting(cx: &Cx) -> bool {
    cx.session().state().is_export
}

/// Captures `body` as one run of a stream, and gives the state that it took up.
pub fn streaming<T>(cx: &Cx, body: impl FnOnce() -> T) -> (T, Vec<StatePort>) {
    cx.streaming(body)
}

/// `schedule` at the number of earlier training steps that have asked this of `counter`.
#[track_caller]
pub fn scheduled_by_step(
    cx: &Cx,
    counter: &Var,
    schedule: impl Fn(u64) -> f32 + Send + Sync + 'static,
) -> Tensor {
    cx.scheduled_by_step(counter, schedule)
}

/// Runs `part`, whose BatchNorms normalize by the batch and show `observer` what they find.
pub fn observing_statistics(cx: &Cx, observer: StatisticsObserver, part: impl FnOnce(&Cx)) {
    cx.observing_statistics(observer, part);
}

/// The observer of [`observing_statistics`], except in a frozen part.
pub fn statistics_observer(cx: &Cx) -> Option<&StatisticsObserver> {
    cx.statistics_observer.as_ref()
}

/// Runs library code for the user's call at `location`, which errors in its layers then name.
/// So do errors that would otherwise name a line of the file that calls this.
#[track_caller]
pub fn called_from<T>(
    cx: &Cx,
    location: &'static Location<'static>,
    body: impl FnOnce() -> T,
) -> T {
    let (session, library) = (cx.session(), Origin::here());
    session.within(Origin { location, ..library.clone() }, || session.within(library, body))
}

/// [`Cx::named`], for a function that has tensors but no `Cx`, such as a loss.
#[track_caller]
pub fn named<T>(tensors: &[&Tensor], name: &str, body: impl FnOnce() -> T) -> T {
    match tensors
        .iter()
        .find_map(|tensor| tensor.live_session())
        .cloned()
        .or_else(ambient::innermost)
    {
        Some(session) => {
            session.within(Origin { layer: Some(name.into()), ..Origin::here() }, body)
        }
        None => body(),
    }
}

/// [`Cx::named`], unless this is a part of a layer that has a name already.
#[track_caller]
pub fn named_if_alone<T>(cx: &Cx, name: &str, body: impl FnOnce() -> T) -> T {
    if cx.session().origin().layer.is_some() { body() } else { cx.named(name, body) }
}

/// Ties a tensor to the step, so that a misused op on it alone fails the step and does not panic.
#[track_caller]
pub fn constant(cx: &Cx, tensor: &Tensor) -> Tensor {
    cx.constant(tensor)
}
