//! Data-parallel training: one program on several ranks, each with a shard of every batch.

mod replica;
mod shard;

use std::sync::Arc;

use bitgrad_collective::{Group, ranks_sharing_cores};

pub(crate) use replica::Replica;
pub(crate) use shard::Shard;

use crate::{Device, Result};

/// The processes of a data-parallel job, as one of them sees them.
///
/// Start the program with `mpirun` or `srun`, and give this to [`Vars::distributed`](crate::Vars::distributed).
/// Started by itself, the program is rank 0 of 1, and computes what it would without these lines.
///
/// ```
/// # use bitgrad_autograd::*;
/// let ranks = Ranks::join()?;
/// let vars = Vars::new(ranks.device(), 42).distributed(&ranks);
/// if ranks.rank() == 0 {
///     println!("training on {} ranks", ranks.count());
/// }
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Ranks {
    /// `None` for a process that is alone.
    pub(crate) group: Option<Arc<Group>>,
    device: Device,
    pub(crate) shares_statistics: bool,
}

impl Ranks {
    /// Starts MPI, and waits for all ranks. MPI ends with the process.
    ///
    /// # Errors
    /// If several processes were started and cannot reach each other, as without the `mpi` feature.
    pub fn join() -> Result<Self> {
        Self::of(bitgrad_collective::join()?)
    }

    /// This process's number, counted from 0.
    pub fn rank(&self) -> usize {
        self.group.as_ref().map_or(0, |group| group.rank())
    }

    /// The number of ranks.
    pub fn count(&self) -> usize {
        self.group.as_ref().map_or(1, |group| group.count())
    }

    /// This rank's part of its machine: one of the GPUs, or else its share of the cores.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Whether every BatchNorm takes its statistics from the whole batch, as one process would,
    /// and not from its rank's shard. The default is false. It costs three small sums a layer.
    #[must_use]
    pub fn synchronized_batch_norm(self, synchronized: bool) -> Self {
        Self { shares_statistics: synchronized, ..self }
    }

    pub(crate) fn of(group: Option<Arc<Group>>) -> Result<Self> {
        let device = group.as_ref().map_or_else(|| Ok(Device::best()), own_device)?;
        Ok(Self { group, device, shares_statistics: false })
    }
}

fn own_device(group: &Arc<Group>) -> Result<Device> {
    let sharing = ranks_sharing_cores(group)?;
    #[cfg(feature = "cuda")]
    if let Some(gpu) = bitgrad_collective::join_gpus(group)? {
        return Ok(Device::of_gpu(gpu));
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    Ok(Device::cpu().threads(rayon::current_num_threads().min(cores / sharing)))
}
