//! Runs a plan's launches as one CUDA graph, although its buffers move from run to run.

use std::sync::Mutex;

use bitgrad_ir::Result;

use crate::dependencies::{dependencies, longest_chain};
use crate::driver::{Address, Recording};
use crate::schedule::LoadedLaunch;
use crate::{Gpu, lock};

/// A training step writes its variables to where the step before last read them, so two graphs
/// take turns and neither needs more than the batch and the outputs updated.
const GRAPHS: usize = 2;

/// A graph, and the base addresses that it points at.
type Instance = (Box<dyn Recording>, Vec<Address>);

pub(crate) struct Replay {
    launches: Vec<LoadedLaunch>,
    /// For each launch, the earlier ones that it waits for.
    dependencies: Vec<Vec<usize>>,
    instances: Mutex<Vec<Instance>>,
}

impl Replay {
    pub fn new(launches: Vec<LoadedLaunch>) -> Self {
        let accesses: Vec<_> = launches.iter().map(LoadedLaunch::accesses).collect();
        Self { launches, dependencies: dependencies(&accesses), instances: Mutex::default() }
    }

    pub fn longest_chain(&self) -> usize {
        longest_chain(&self.dependencies)
    }

    /// # Safety
    /// The bases are buffers that fit the launches, and those that are written overlap no other.
    pub unsafe fn launch(&self, gpu: &'static Gpu, bases: &[Address]) -> Result<()> {
        let (launches, mut instances) = (&self.launches, lock(&self.instances));
        let moved = |old: &[Address]| old.iter().zip(bases).filter(|(old, new)| old != new).count();
        let nearest = instances.iter().map(|(_, old)| moved(old)).zip(0..).min();
        // It is put back only once it is whole: a failed update leaves a graph that fits no bases.
        let mut graph = match nearest.filter(|&(moved, _)| moved == 0 || instances.len() == GRAPHS)
        {
            Some((_, position)) => {
                let (mut graph, old) = instances.swap_remove(position);
                for (position, launch) in launches
                    .iter()
                    .enumerate()
                    .filter(|(_, launch)| launch.moves_between(&old, bases))
                {
                    // SAFETY: the caller vouches for the bases.
                    unsafe { graph.update(position, &launch.call(bases))? };
                }
                graph
            }
            None => {
                let calls: Vec<_> = launches.iter().map(|launch| launch.call(bases)).collect();
                // SAFETY: as above.
                gpu.with_room(|| unsafe { gpu.driver.record(&calls, &self.dependencies) })?
            }
        };
        // A graph's first launch copies it to the GPU.
        // SAFETY: every call now points at these bases.
        gpu.with_room(|| gpu.enqueue(|| unsafe { graph.launch() }))?;
        instances.push((graph, bases.to_vec()));
        Ok(())
    }
}
