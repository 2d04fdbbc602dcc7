//! Keeping every rank's variables equal to rank 0's.

use std::sync::Arc;

use bitgrad_collective::Group;
use bitgrad_cpu::Buffer;

use crate::{Error, ErrorKind, Ranks, Result, Tensor, Vars, internal};

/// What makes a [`Vars`] one rank's copy.
#[derive(Clone)]
pub(crate) struct Replica {
    pub group: Arc<Group>,
    pub shares_statistics: bool,
    /// The meeting at which all ranks held these values, and how many variables there were.
    pub agreed: Option<(u64, usize)>,
}

impl Vars {
    /// Makes it one rank's copy of the variables of a data-parallel job.
    ///
    /// All ranks must then run the same training steps in the same order. Each gives its
    /// shard of the batch, and the gradients, metrics
    /// and writes are those of the whole batch. A step fails, or is skipped, on all ranks or on none.
    ///
    /// Every rank takes rank 0's values at the first step, and after any change outside a step.
    /// Eval steps stay on their own rank.
    #[must_use]
    pub fn distributed(mut self, ranks: &Ranks) -> Self {
        let shares_statistics = ranks.shares_statistics;
        self.replica =
            ranks.group.clone().map(|group| Replica { group, shares_statistics, agreed: None });
        self
    }

    /// Ranks that have the same version have the same values, unless it is 0.
    pub(crate) fn version(&self) -> u64 {
        let agreed = self.replica.as_ref().and_then(|replica| replica.agreed);
        agreed.filter(|&(_, count)| count == self.iter().len()).map_or(0, |(meeting, _)| meeting)
    }

    /// All ranks call this at the same point, when they hold the same values.
    pub(crate) fn mark_agreed(&mut self) {
        let count = self.iter().len();
        if let Some(replica) = &mut self.replica {
            replica.agreed = Some((replica.group.meetings(), count));
        }
    }

    /// Takes rank 0's values, unless the `versions` of all ranks show that they have them.
    pub(crate) fn agree(&mut self, group: &Group, versions: &[u64]) -> Result<()> {
        if versions.iter().all(|&version| version != 0 && version == versions[0]) {
            return Ok(());
        }
        self.check()?;
        self.check_same_variables(group)?;
        let mut agreed = self.clone();
        for (var, value) in self.iter() {
            let own = internal::bytes(value).filter(|_| group.rank() == 0);
            let mut bytes = own.unwrap_or_default().to_vec();
            group.broadcast("sharing rank 0's variables", &mut bytes)?;
            if bytes.len() != value.ty.bytes() {
                let message = format!("rank 0 could not read `{}`", var.path());
                return Err(Error::new(ErrorKind::Device, message));
            }
            agreed.set(var, &Tensor::from_buffer(value.ty, Buffer::copy_of(&bytes)?))?;
        }
        agreed.mark_agreed();
        *self = agreed;
        Ok(())
    }

    fn check_same_variables(&self, group: &Group) -> Result<()> {
        let describe = |(var, value): (&crate::Var, &Tensor)| {
            format!("`{}` ({:?}, {})\0", var.path(), var.role(), value.ty)
        };
        let own = self.iter().map(describe).collect::<String>() + "no more variables";
        let mut first = own.clone().into_bytes();
        group.broadcast("comparing variables", &mut first)?;
        let first = String::from_utf8_lossy(&first);
        let Some((theirs, ours)) = first.split('\0').zip(own.split('\0')).find(|(a, b)| a != b)
        else {
            return Ok(());
        };
        let message = format!(
            "the ranks have different models: where rank 0 has {theirs}, rank {} has {ours}",
            group.rank()
        );
        Err(Error::new(ErrorKind::Mismatch, message))
    }
}
