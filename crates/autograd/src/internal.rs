//! What bitgrad's other crates build on. The facade exports none of it.

use std::borrow::Cow;
use std::panic::Location;
use std::sync::Arc;

pub use bitgrad_collective::Group;
use bitgrad_cpu::Buffer;
use bitgrad_ir::{Graph, Op, Type, Value};
pub use bitgrad_ir::{Origin, Requirement};

pub use crate::apply::{apply, apply_all, fail};
pub use crate::audit::{Flow, Mark};
pub use crate::cx::{Finished, Gradient, StatePort, StatisticsObserver, Use};
pub use crate::fusion::fused;
pub use crate::grad::grad_of_many;
pub use crate::layer_norm::layer_norm;
pub use crate::norm::Norm;
pub use crate::quantization::{Codes, Quantization};
pub use crate::rules::passes_gradient;
pub use crate::scan::{run_step_by_step, scan_many};
use crate::session::stray_tensor;
pub use crate::session::{Execution, Observer, Source, Trace};
pub use crate::step::{Compiled, Executable, Memory};
pub use crate::storage::Bytes;
pub use crate::tensor::Bounds;
use crate::tensor::Content;
pub use crate::tensor::attention::weigh_values;
pub use crate::vars::{Arrangement, Shared, is_under, share};
use crate::{
    ConfusionMatrix, ConvOptions, Cx, DType, Device, Metrics, Operand, Outcome, Ranks, Result,
    Scope, Step, Tensor, TensorSpec, Var, Vars,
};

/// Runs a step's closure once, and commits nothing.
pub fn pass<Mode>(
    step: &Step<'_, Mode>,
    vars: &Vars,
    batch: &[Tensor],
    execution: Execution,
) -> Result<Finished> {
    step.pass(vars, batch, execution)
}

/// `logits.log_softmax(-1).take_along_axis(-1, indices)`, without making the others.
#[track_caller]
pub fn log_softmax_at(logits: &Tensor, indices: &Tensor) -> Tensor {
    logits.log_softmax_at(indices)
}

/// [`Step::run`], in either mode.
#[track_caller]
pub fn run<Mode>(step: &mut Step<'_, Mode>, vars: &mut Vars, batch: &[Tensor]) -> Result<Outcome> {
    step.run_and_commit(vars, batch)
}

/// Runs one op on a device, outside any step, and returns all its results.
pub fn run_op(device: Device, op: &Op, operands: &[Tensor]) -> Result<Vec<Tensor>> {
    let types: Vec<Type> = operands.iter().map(type_of).collect();
    let stored: Vec<_> = operands.iter().filter_map(Tensor::storage).collect();
    let results = std::iter::zip(op.infer(&types)?, device.run(op, &types, &stored)?);
    Ok(results.map(|(ty, bytes)| Tensor::from_parts(ty, Content::Stored(bytes), device)).collect())
}

/// Whether a batch has one fitting tensor for each spec. The error names the first that does not.
pub fn check_inputs(specs: &[TensorSpec], batch: &[Tensor]) -> Result<()> {
    TensorSpec::check_all(specs, batch)
}

/// The tensor that an operand is, or else its number.
pub fn tensor_or_number(operand: impl Operand) -> Result<Tensor, f64> {
    operand.into_argument().tensor_or_number()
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

/// The name, weighted sum and weight of each metric.
pub fn metric_sums(metrics: &Metrics) -> impl Iterator<Item = (&str, f64, f64)> {
    metrics.means.iter().map(|(name, sum, weight)| (&**name, *sum, *weight))
}

/// The inverse of [`metric_sums`]. The names must differ.
pub fn metrics_from_sums(
    sums: impl IntoIterator<Item = (impl Into<Arc<str>>, f64, f64)>,
) -> Metrics {
    let means = sums.into_iter().map(|(name, sum, weight)| (name.into(), sum, weight)).collect();
    Metrics { means, matrices: Vec::new() }
}

/// The name of each confusion matrix, whether it is binary, and its counts.
pub fn metric_counts(metrics: &Metrics) -> impl Iterator<Item = (&str, bool, &[u64])> {
    metrics.matrices.iter().map(|(name, matrix)| (&**name, matrix.parts().1, matrix.parts().0))
}

/// Puts one item of [`metric_counts`] back beside its scores. `None` if the counts are no square.
pub fn restore_counts(
    metrics: &mut Metrics,
    name: &str,
    is_binary: bool,
    counts: Vec<u64>,
) -> Option<()> {
    ConfusionMatrix::new(counts, is_binary)
        .map(|matrix| metrics.matrices.push((name.into(), matrix)))
}

/// Reports `[classes, classes]` counts of `i32`, with a row for each label.
#[track_caller]
pub fn report_confusion_matrix(cx: &Cx, name: &str, counts: &Tensor, is_binary: bool) {
    cx.confusion_matrix(name, counts, is_binary);
}

/// A weighted mean that stays right over ranks and, as a metric, over steps.
#[track_caller]
pub fn sum_over_weights(weighted_terms: &Tensor, weights: &Tensor) -> Tensor {
    weighted_terms.sum_over_weights(weights)
}

/// `value`, which as a metric counts for as much as `mean` does.
pub fn weighing_as(mut value: Tensor, mean: &Tensor) -> Tensor {
    value.mean_weight = mean.mean_weight.filter(|_| mean.live_session().is_some());
    value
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

/// The value that a parameter would start with, without making it.
pub fn first_value(var: &crate::VarBuilder<'_>) -> Result<Tensor> {
    var.first_value(crate::Role::Param)
}

/// Says that this capture is for export. With open sizes, what is made of them must be in its graph.
pub fn begin_export(cx: &Cx, has_open_sizes: bool) {
    let mut state = cx.session().state();
    (state.is_export, state.has_open_sizes) = (true, has_open_sizes);
}

/// Whether the pass is a capture for export, in which ops on variables alone will run only once.
pub fn is_exporting(cx: &Cx) -> bool {
    cx.session().state().is_export
}

/// Captures `body` as one run of a stream, and gives the state that it took up.
pub fn streaming<T>(cx: &Cx, body: impl FnOnce() -> T) -> (T, Vec<StatePort>) {
    cx.streaming(body)
}

/// How many epochs `fit` has begun on these variables.
pub fn epochs_begun(vars: &Vars) -> usize {
    vars.epochs_begun
}

/// Changes what [`epochs_begun`] gives.
pub fn set_epochs_begun(vars: &mut Vars, epochs: usize) {
    vars.epochs_begun = epochs;
}

/// A snapshot in `f64`. Steps that are given it compute in `f64`.
pub fn widened(vars: &Vars) -> Vars {
    vars.widened()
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
    match tensors.iter().find_map(|tensor| tensor.live_session()) {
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

/// [`Tensor::max_pool`], with any padding.
#[track_caller]
pub fn max_pool_over(x: &Tensor, window: bitgrad_ir::Window) -> Tensor {
    x.max_pool_over(window)
}

/// The options with more padding, before and after each spatial axis.
pub fn with_explicit_padding(mut options: ConvOptions, padding: &[(usize, usize)]) -> ConvOptions {
    options.explicit_padding = padding.into();
    options
}

/// The options with the type that the sums are to have. They are cast to it and not rounded to the
/// factors' type, and the parts of a sum of codes that is too long for one op are added in it.
pub fn with_sums_in(mut options: ConvOptions, dtype: Option<DType>) -> ConvOptions {
    options.sums = dtype;
    options
}

/// [`Tensor::matmul`], as [`with_sums_in`] says.
#[track_caller]
pub fn matmul_in(a: &Tensor, b: &Tensor, dtype: Option<DType>) -> Tensor {
    a.matmul_in(b, dtype)
}

/// [`matmul_in`] of one matrix and the transpose of another, which is read as it lies.
#[track_caller]
pub fn matmul_transposed_in(a: &Tensor, b: &Tensor, dtype: Option<DType>) -> Tensor {
    a.matmul_transposed_in(b, dtype)
}

/// The scope, in which parameters are made as state unless it is `trainable`.
pub fn with_trainable(mut scope: Scope<'_>, trainable: bool) -> Scope<'_> {
    scope.trainable = trainable;
    scope
}

/// What [`with_trainable`] has set.
pub fn is_trainable(scope: &Scope<'_>) -> bool {
    scope.trainable
}

/// Says of variables that the step has read that they are not trained on purpose.
pub fn leave_untrained(cx: &Cx, vars: &[Var]) {
    cx.leave_untrained(vars);
}

/// Each gradient in the form that it has, which may be a few rows.
pub fn each_gradient(gradients: &crate::Gradients) -> &[crate::cx::Gradient] {
    &gradients.0
}

/// The inverse of [`each_gradient`].
pub fn gradients_of(each: impl IntoIterator<Item = crate::cx::Gradient>) -> crate::Gradients {
    crate::Gradients(each.into_iter().collect())
}

/// Takes `step` off its parameter, at a cost that follows the rows that it has.
#[track_caller]
pub fn subtract(cx: &Cx, step: &crate::cx::Gradient) {
    cx.subtract(step);
}

/// The parameters that `loss` has a gradient for, but for those that are left untrained.
pub fn params_to_train(cx: &Cx, loss: &Tensor) -> Vec<Var> {
    cx.params_to_train(loss)
}

/// Ranks that a test has connected.
pub fn ranks_of(group: Group) -> Result<Ranks> {
    Ranks::of(Some(Arc::new(group)))
}

/// The job that these variables belong to, if it has several ranks.
pub fn group(vars: &Vars) -> Option<&Arc<Group>> {
    vars.replica.as_ref().map(|replica| &replica.group)
}

/// The variables with rank 0's values. All ranks call it together.
pub fn agreed(vars: &Vars) -> Result<Cow<'_, Vars>> {
    let Some(group) = group(vars) else { return Ok(Cow::Borrowed(vars)) };
    let all = group.meet("comparing versions", [vars.version(), 0])?;
    let mut agreed = vars.clone();
    agreed.agree(group, &all.iter().map(|own| own[0]).collect::<Vec<_>>())?;
    Ok(Cow::Owned(agreed))
}

/// Adds each of some tensors over all ranks.
pub type RankSum = Arc<dyn Fn(&[Tensor]) -> Vec<Tensor> + Send + Sync>;

/// How to add up the parts of a statistic of the batch, if the job takes those over all ranks.
pub fn rank_sum(cx: &Cx) -> Option<RankSum> {
    let shard = cx.shard().filter(|shard| shard.shares_statistics)?.clone();
    let session = cx.session().clone();
    Some(Arc::new(move |parts| shard.sum(&session, parts)))
}

/// What is known of a tensor's values.
pub fn bounds(tensor: &Tensor) -> Bounds {
    Bounds::of(tensor)
}

/// The tensor with other [`bounds`], which ops on it then carry forward.
pub fn with_bounds(mut tensor: Tensor, bounds: Bounds) -> Tensor {
    tensor.bounds = bounds.into();
    tensor
}

/// Fails the step of `beside`, when it runs, if any of these conditions is true.
#[track_caller]
pub fn refuse(beside: &Tensor, violations: Tensor, requirement: Requirement) {
    let session = beside.live_session().or(violations.live_session()).cloned();
    violations.in_session(session).refuse(requirement);
}

/// A tensor's type.
pub fn type_of(tensor: &Tensor) -> Type {
    tensor.ty
}

/// A tensor's bytes, unless it is being captured, its step has failed, or its GPU has.
pub fn bytes(tensor: &Tensor) -> Option<&[u8]> {
    tensor.storage()?.host().ok()
}

/// The same values in the host's memory, where [`bytes`] cannot fail to read them.
pub fn on_host(tensor: &Tensor) -> Result<Tensor> {
    tensor.moved_to(tensor.device.host())
}

/// The same values in a device's memory.
pub fn moved_to(tensor: &Tensor, device: Device) -> Result<Tensor> {
    tensor.moved_to(device)
}

/// Writes `bytes` over those of a tensor from `offset` on: in place, unless another tensor shares them.
pub fn overwrite(tensor: &mut Tensor, offset: usize, bytes: &[u8]) -> Result<()> {
    let Content::Stored(storage) = &mut tensor.content else { return Err(stray_tensor()) };
    Bytes::overwrite(storage, tensor.device, offset, bytes)
}

/// A tensor's bytes, if they are the host's and no other tensor shares them.
pub fn own_buffer(tensor: &mut Tensor) -> Option<&mut Buffer> {
    let Content::Stored(storage) = &mut tensor.content else { return None };
    Bytes::own_buffer(storage)
}

/// A tensor of the bytes of a captured constant.
pub fn from_storage(ty: Type, storage: &Arc<Bytes>) -> Tensor {
    Tensor::from_parts(ty, Content::Stored(storage.clone()), Device::cpu())
}

/// A GPU that a test has emulated.
#[cfg(feature = "cuda")]
pub fn device_of(gpu: &'static bitgrad_cuda::Gpu) -> Device {
    Device::of_gpu(gpu)
}

/// A tensor's name in the graph that is being captured.
pub fn symbol(tensor: &Tensor) -> Option<Value> {
    match tensor.content {
        Content::Symbol(value) => Some(value),
        Content::Stored(_) | Content::PerStep(..) | Content::Poisoned | Content::Discarded => None,
    }
}

/// A tensor of these bytes.
///
/// # Panics
/// If their length is not the type's.
pub fn from_buffer(ty: Type, buffer: Buffer) -> Tensor {
    assert_eq!(ty.bytes(), buffer.len(), "the bytes do not fit {ty}");
    Tensor::from_buffer(ty, buffer)
}

/// A tensor on the host whose bytes `fill` writes. They are in pinned memory if that speeds their way to
/// `device`. `fill` is told whether they are all zero.
pub fn bound_for(
    device: Device,
    ty: Type,
    fill: impl FnOnce(&mut [u8], bool) -> Result<()>,
) -> Result<Tensor> {
    let bytes = Bytes::bound_for(device, ty.bytes(), fill)?;
    Ok(Tensor::from_parts(ty, Content::Stored(bytes), Device::cpu()))
}
