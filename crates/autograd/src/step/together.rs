//! A training step that all ranks of a job run together.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use bitgrad_collective::Group;
use bitgrad_cpu::Buffer;
use bitgrad_ir::{Node, Origin, Peers, Type};

use super::Layout;
use crate::cx::rows_of;
use crate::ranks::{Replica, Shard};
use crate::session::{Execution, Source, Trace};
use crate::{Error, ErrorKind, Outcome, Result, Step, Tensor, Vars};

/// In place of the variables' version, from a rank whose step has not been compared yet.
const NEW_STEP: u64 = u64::MAX;

impl<Mode> Step<'_, Mode> {
    /// [`Step::evaluate`] on every rank. It succeeds on all of them or on none.
    #[track_caller]
    pub(super) fn evaluate_together(
        &mut self,
        replica: &Replica,
        vars: &mut Vars,
        batch: &[Tensor],
    ) -> Result<(Arc<Layout>, Outcome)> {
        let origin = Origin::here();
        let here = |error: Error| origin.blame(error);
        let version = if self.compared { vars.version() } else { NEW_STEP };
        let all = replica.group.meet("starting a step", [rows_of(batch) as u64, version]);
        let result = match self.prepare(replica, &all.map_err(here)?, vars, batch) {
            Ok(()) => self.evaluate(vars, batch),
            Err(error) => Err(here(error)),
        };
        self.settings.shard = None;
        let result = replica.group.conclude(result).map_err(here);
        self.compared |= result.is_ok();
        result
    }

    /// Brings the ranks into line, given the rows and the version of each, and sets this one's shard.
    fn prepare(
        &mut self,
        replica: &Replica,
        all: &[[u64; 2]],
        vars: &mut Vars,
        batch: &[Tensor],
    ) -> Result<()> {
        let Replica { group, shares_statistics, .. } = replica;
        let (rows, versions): (Vec<_>, Vec<_>) =
            all.iter().map(|&[rows, version]| (rows as usize, version)).unzip();
        let shard = |rank: usize| Shard {
            peers: Peers(group.clone()),
            rank,
            rows: rows[rank],
            total_rows: rows.iter().sum(),
            shares_statistics: *shares_statistics,
        };
        let is_new = versions.contains(&NEW_STEP);
        vars.agree(group, if is_new { &[0] } else { &versions })?;
        if is_new {
            self.settings.shard = Some(shard(0));
            self.compare(group, vars, batch)?;
        }
        self.settings.shard = Some(shard(group.rank()));
        Ok(())
    }

    /// Captures the step as rank 0 will run it, and fails unless rank 0 captures the same. A step
    /// that is eager or cannot be captured is not compared.
    fn compare(&self, group: &Group, vars: &Vars, batch: &[Tensor]) -> Result<()> {
        let mut stand_ins = Vec::new();
        for input in batch {
            let shape = first_ranks(group, input.dims().iter().map(|&size| size as u64))?;
            let shape: Vec<_> = shape.into_iter().map(|size| size as usize).collect();
            let ty = Type::new(input.dtype(), &shape)?;
            stand_ins.push(Tensor::from_buffer(ty, Buffer::zeroed(ty.bytes())?));
        }
        let capture = || self.pass(vars, &stand_ins, Execution::Captured).ok()?.trace;
        let trace = (!self.settings.eager).then(capture).flatten().unwrap_or_default();
        let own = fingerprints(&trace, vars);
        let first = first_ranks(group, own.iter().copied())?;
        if own.is_empty() || first.is_empty() || own == first {
            return Ok(());
        }
        let same = own.iter().zip(&first).take_while(|(ours, theirs)| ours == theirs).count();
        let node = &trace.graph.nodes()[same.min(own.len() - 1)];
        let message = format!(
            "the ranks have different models or settings: rank {} departs from rank 0 at `{}`",
            group.rank(),
            node.op.name()
        );
        Err(trace.origins[node.tag as usize].blame(Error::new(ErrorKind::Mismatch, message)))
    }
}

/// Rank 0's numbers.
fn first_ranks(group: &Group, own: impl Iterator<Item = u64>) -> Result<Vec<u64>> {
    let mut bytes = own.flat_map(u64::to_le_bytes).collect();
    group.broadcast("comparing steps", &mut bytes)?;
    Ok(bytes.as_chunks().0.iter().map(|&number| u64::from_le_bytes(number)).collect())
}

/// A hash of each op, with the scalars and hyperparameters that it reads.
fn fingerprints(trace: &Trace, vars: &Vars) -> Vec<u64> {
    let graph = &trace.graph;
    let mut settings = vec![Vec::new(); graph.value_count()];
    for (source, &input) in trace.sources.iter().zip(graph.inputs()) {
        let (ty, bytes) = (graph.type_of(input), &mut settings[input.index()]);
        match source {
            Source::Host(fill) => {
                bytes.resize(ty.bytes(), 0);
                fill(vars, bytes);
            }
            Source::Constant(storage) if ty.shape.elements() == 1 => {
                bytes.extend(storage.host().unwrap_or_default())
            }
            Source::Batch(_) | Source::Var(_) | Source::Constant(_) => {}
        }
    }
    let fingerprint = |node: &Node| {
        let mut hasher = DefaultHasher::new();
        // An op's own hash takes in the address of its peers.
        format!("{:?}", node.op).hash(&mut hasher);
        node.operands.iter().for_each(|value| (value, &settings[value.index()]).hash(&mut hasher));
        hasher.finish()
    };
    graph.nodes().iter().map(fingerprint).collect()
}
