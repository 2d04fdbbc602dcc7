//! The end of a pass: everything that it hands to the host, as one list of tensors.

use std::sync::Arc;

use bitgrad_ir::{Op, Program};

use super::variables::constrained;
use crate::apply::apply;
use crate::rows::Rows;
use crate::session::Trace;
use crate::{Cx, DType, Result, Role, Tensor, Var};

/// What the host does with one result of a pass.
#[derive(Clone)]
pub enum Use {
    /// The caller gets it.
    Output,
    /// It is the variable's next value.
    Write(Var),
    /// It is the `i32` positions of the next result's rows.
    Positions,
    /// It is the next values of some of the variable's rows.
    WriteRows(Var),
    /// It is the `f32` mean of `weight` things.
    Metric {
        /// What it is reported as.
        name: Arc<str>,
        /// Its weight among other steps.
        weight: usize,
        /// Whether it describes the update, so that a skipped step has none.
        of_update: bool,
    },
    /// It is a metric's weighted sum and its weight, as two `f32`s.
    Ratio(Arc<str>),
    /// It is the `i32` counts of a confusion matrix.
    Confusion {
        /// What it is reported as.
        name: Arc<str>,
        /// Whether its scores are those of class 1.
        is_binary: bool,
    },
    /// A callback looks at it.
    Inspect(Arc<dyn Fn(&Tensor) + Send + Sync>),
    /// An `f32` that is 0 if all that must be finite is, and NaN otherwise.
    Status,
    /// The random key moves on. The tensor is a placeholder.
    Drew,
    /// The loss was scaled, so an overflow skips the step. The tensor is a placeholder.
    Scaled,
}

impl Use {
    /// Whether the host reads the result after every run.
    pub(crate) fn is_for_host(&self) -> bool {
        match self {
            Self::Metric { .. } | Self::Ratio(_) | Self::Confusion { .. } | Self::Status => true,
            Self::Write(var) => var.role() == Role::Counter,
            Self::Positions | Self::WriteRows(_) => true,
            Self::Output | Self::Inspect(_) | Self::Drew | Self::Scaled => false,
        }
    }
}

/// A pass that has ended without an error.
pub struct Finished {
    /// What becomes of each result.
    pub uses: Vec<Use>,
    /// Values after an eager pass. After a capture, only their types mean anything.
    pub results: Vec<Tensor>,
    /// What must be finite, and what to call it.
    pub checks: Vec<(String, Tensor)>,
    /// After a capture, the graph. Its outputs are the results.
    pub trace: Option<Trace>,
    /// The bytes that the tape kept for the backward pass.
    pub saved_bytes: usize,
    /// After an eager pass, whether a sign or an integer was made of a value that is not moderate.
    pub may_hide_nan: bool,
}

impl Cx {
    pub(super) fn finish(&self, outputs: Vec<Tensor>) -> Result<Finished> {
        let mut list: Vec<(Use, Tensor)> =
            outputs.iter().map(|output| (Use::Output, self.constant(output))).collect();
        let mut checks = std::mem::take(&mut self.staged().checks);
        let mut conditional = Vec::new();
        for touched in self.touched() {
            let name = || format!("the new value of `{}`", touched.var.path());
            if let Some(Rows { positions, values, .. }) = touched.subtracted {
                let rows = constrained(&touched.var, touched.first.gather(0, &positions) - values);
                checks.push((name(), rows.clone()));
                list.extend([(Use::Positions, positions), (Use::WriteRows(touched.var), rows)]);
                continue;
            }
            let Some(value) = touched.written else { continue };
            if touched.var.role() == Role::Counter && touched.ticks.is_none() {
                conditional.push((touched.var.clone(), touched.first));
            }
            if value.dtype().is_float() {
                checks.push((name(), value.clone()));
            }
            list.push((Use::Write(touched.var), value));
        }
        list.extend(status(&checks).map(|status| (Use::Status, status)));
        if self.pass.settings.flip_ratio {
            self.frozen(Self::report_flips);
        }
        let mut staged = std::mem::take(&mut *self.staged());
        list.append(&mut staged.reports);
        let flags = [(staged.draws > 0, Use::Drew), (staged.scaled, Use::Scaled)];
        list.extend(flags.into_iter().filter(|(set, _)| *set).map(|(_, flag)| (flag, 0.0.into())));
        if let Some(shard) = self.shard() {
            self.average_over_ranks(shard, &mut list);
            // The NaN means of a rank without rows count for nothing, so they are not to blame.
            checks.retain(|(_, tensor)| shard.rows > 0 || !tensor.per_rank);
        }

        hold_when_skipped(&mut list, &conditional);

        let mut state = self.session().state();
        if let Some(error) = state.error.take() {
            return Err(error);
        }
        if list.iter().any(|(_, tensor)| tensor.is_per_step()) {
            return Err(crate::scan::escaped());
        }
        let mut trace = state.trace.take();
        if let Some(trace) = &mut trace {
            for (_, tensor) in &list {
                let value = trace.value(tensor)?;
                trace.graph.output(value);
            }
        }
        let (uses, results) =
            list.into_iter().map(|(purpose, tensor)| (purpose, tensor.bare())).unzip();
        let (saved_bytes, may_hide_nan) = (state.tape.saved_bytes(), state.may_hide_nan);
        Ok(Finished { uses, results, checks, trace, saved_bytes, may_hide_nan })
    }

    /// The share of each quantized weight's codes that the step changed.
    fn report_flips(&self) {
        for touched in self.touched() {
            let Some((_, codes)) = &touched.var.0.quantized else { continue };
            let codes = |latent: &Tensor| codes(self, latent).cast(DType::F32);
            let flipped = touched
                .written
                .as_ref()
                .map(|new| codes(new).not_equal(codes(&touched.first)).mean(..));
            let name = format!("flip_ratio/{}", touched.var.path()).into();
            self.report(
                Use::Metric { name, weight: 1, of_update: true },
                flipped.unwrap_or_else(|| 0.0.into()),
            );
        }
    }
}

/// Only a plain tick survives a skipped step. Any other change of a counter depends on state that
/// is rolled back, and would be made a second time.
fn hold_when_skipped(list: &mut [(Use, Tensor)], counters: &[(Var, Tensor)]) {
    let Some((_, status)) =
        list.iter().find(|(purpose, _)| matches!(purpose, Use::Status)).cloned()
    else {
        return;
    };
    for (purpose, value) in list {
        if let Use::Write(var) = purpose
            && let Some((_, first)) = counters.iter().find(|(counter, _)| counter == var)
        {
            *value = status.equal(0.0).select(&*value, first);
        }
    }
}

/// Zero times anything finite is zero. Made last, these sums fuse with the optimizer's maps.
fn status(checks: &[(String, Tensor)]) -> Option<Tensor> {
    let column_sums = |(_, tensor): &(String, Tensor)| {
        let zeros = (tensor * 0.0).cast(DType::F32);
        apply(Op::Map { shape: zeros.ty.shape, program: Program::column_sum() }, &[&zeros])
    };
    let sums: Vec<Tensor> = checks.iter().map(column_sums).collect();
    (!sums.is_empty()).then(|| Tensor::concat(&sums, 0).sum(..))
}
