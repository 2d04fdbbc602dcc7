//! The ranks of a data-parallel job.

use std::borrow::Cow;
use std::sync::Arc;

use bitgrad_collective::Group;

use crate::{Cx, Ranks, Result, Tensor, Vars};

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
