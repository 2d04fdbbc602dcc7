//! One run of a step: its checks, the choice of a trace, and the commit of its writes.

use std::sync::Arc;

use bitgrad_ir::{Origin, Type};

use super::{Compiled, LossScale, Memory, Outcome, Step, TensorSpec, non_finite, signature};
use crate::cx::{Finished, Use};
use crate::session::Execution;
use crate::{Cx, Result, Role, Tensor, Vars, random};

/// How many compiled shapes a step keeps.
const MAX_TRACES: usize = 16;

/// The purpose and type of each result of a pass.
pub struct Layout {
    /// What becomes of each.
    pub uses: Vec<Use>,
    /// The type of each.
    pub types: Vec<Type>,
}

impl Layout {
    pub(super) fn of(finished: &Finished) -> Arc<Self> {
        Arc::new(Self {
            uses: finished.uses.clone(),
            types: finished.results.iter().map(|result| result.ty).collect(),
        })
    }

    /// Whether the status among the results says that something is not finite.
    pub(super) fn is_skipped(&self, memory: &Memory) -> Result<bool> {
        let status = self.uses.iter().position(|purpose| matches!(purpose, Use::Status));
        Ok(status.map(|position| memory.number(position)).transpose()?.is_some_and(f32::is_nan))
    }
}

impl<Mode> Step<'_, Mode> {
    #[track_caller]
    pub(crate) fn run_and_commit(&mut self, vars: &mut Vars, batch: &[Tensor]) -> Result<Outcome> {
        let replica = vars.replica.clone().filter(|_| self.settings.training);
        let (layout, mut outcome) = match &replica {
            Some(replica) => self.evaluate_together(replica, vars, batch)?,
            None => self.evaluate(vars, batch)?,
        };
        if !outcome.skipped() {
            self.commit_rows(&layout, vars)?;
        }
        for (purpose, result) in layout.uses.iter().zip(&mut self.memory.results) {
            match purpose {
                Use::Write(var) if !outcome.skipped() || var.role() == Role::Counter => {
                    vars.swap(var, result)
                }
                Use::Drew => random::advance(vars),
                Use::Scaled => {
                    outcome.loss_scale = self
                        .settings
                        .loss_scale()
                        .map(|scale| scale.update(vars, outcome.skipped()));
                }
                Use::Write(_)
                | Use::Positions
                | Use::WriteRows(_)
                | Use::Output
                | Use::Metric { .. }
                | Use::Ratio(_)
                | Use::Confusion { .. }
                | Use::Inspect(_)
                | Use::Status => {}
            }
        }
        if replica.is_some() {
            vars.mark_agreed();
        }
        Ok(outcome)
    }

    /// The only part of a commit that can fail, which it does before it writes.
    fn commit_rows(&self, layout: &Layout, vars: &mut Vars) -> Result<()> {
        let (results, mut writes) = (&self.memory.results, Vec::new());
        for (position, purpose) in layout.uses.iter().enumerate() {
            if let Use::WriteRows(var) = purpose {
                vars.prepare_for_rows(var)?;
                writes.push((var, results[position - 1].host()?, results[position].host()?));
            }
        }
        for (var, positions, rows) in writes {
            vars.write_rows(var, bytemuck::cast_slice(positions), rows);
        }
        Ok(())
    }

    /// Leaves the results in `memory`, and returns those that are the caller's.
    #[track_caller]
    pub(super) fn evaluate(
        &mut self,
        vars: &Vars,
        batch: &[Tensor],
    ) -> Result<(Arc<Layout>, Outcome)> {
        let origin = Origin::here();
        let layout = self.compute(vars, batch).map_err(|error| origin.blame(error))?;
        let outcome = Outcome::collect(&layout, &self.memory, vars.device())?;
        if outcome.skipped() && !layout.uses.iter().any(|purpose| matches!(purpose, Use::Scaled)) {
            return Err(origin.blame(non_finite::explain(self, vars, batch)));
        }
        Ok((layout, outcome))
    }

    fn compute(&mut self, vars: &Vars, batch: &[Tensor]) -> Result<Arc<Layout>> {
        if self.settings.eager {
            let finished = self.pass(vars, batch, Execution::Eager)?;
            let stored = finished.results.iter().filter_map(Tensor::storage);
            let placed = stored.zip(&finished.uses).map(|(bytes, purpose)| {
                bytes.moved_to(if purpose.is_for_host() {
                    vars.device().host()
                } else {
                    vars.device()
                })
            });
            self.memory.results = placed.collect::<Result<_>>()?;
            let layout = Layout::of(&finished);
            if finished.may_hide_nan {
                self.check_eager(vars, batch, layout.is_skipped(&self.memory)?)?;
            }
            return Ok(layout);
        }
        let compiled = self.compiled(vars, batch)?;
        compiled.replay(vars, batch, &mut self.memory)?;
        self.check_replay(&compiled, vars, batch)?;
        Ok(compiled.layout.clone())
    }

    /// What errors call a tensor of the batch.
    pub(super) fn input_name(&self, position: usize) -> String {
        match self.settings.signature.as_ref().and_then(|specs| specs.get(position)?.name()) {
            Some(name) => format!("input `{name}`"),
            None => format!("input {position} of the batch"),
        }
    }

    /// The trace that fits this batch, made now if there is none.
    pub(crate) fn compiled(&mut self, vars: &Vars, batch: &[Tensor]) -> Result<Arc<Compiled>> {
        self.check(vars, batch)?;
        let shard = &self.settings.shard;
        let compiled = match self.traces.iter().position(|trace| trace.fits(vars, batch, shard)) {
            Some(position) => self.traces.remove(position),
            None => {
                let finished = self.pass(vars, batch, Execution::Captured)?;
                self.trace_count += 1;
                Arc::new(Compiled::new(finished, vars, batch, shard, self.passes)?)
            }
        };
        if self.traces.len() == MAX_TRACES {
            self.traces.remove(0);
        }
        self.traces.push(compiled.clone());
        Ok(compiled)
    }

    /// Runs the closure once, and commits nothing.
    pub(crate) fn pass(
        &self,
        vars: &Vars,
        batch: &[Tensor],
        execution: Execution,
    ) -> Result<Finished> {
        self.check(vars, batch)?;
        Cx::run(vars, &self.settings, execution, batch, &*self.body)
    }

    fn check(&self, vars: &Vars, batch: &[Tensor]) -> Result<()> {
        vars.check()?;
        self.settings.loss_scale().map_or(Ok(()), LossScale::check)?;
        self.inputs.map_or(Ok(()), |wanted| signature::check_count(wanted, batch))?;
        batch.iter().try_for_each(|input| input.stored().map(drop))?;
        self.settings.signature.as_ref().map_or(Ok(()), |specs| TensorSpec::check_all(specs, batch))
    }
}
