//! Runs a plan's launches as one CUDA graph, although its buffers move from run to run.

use bitgrad_ir::Result;

use crate::Gpu;
use crate::driver::{Address, Recording};
use crate::schedule::LoadedLaunch;

/// A training step writes its variables to where the step before last read them, so two graphs
/// take turns and neither needs more than the batch and the outputs updated.
const GRAPHS: usize = 2;

/// Graphs, each with the base addresses that it points at.
#[derive(Default)]
pub(crate) struct Replay(Vec<(Box<dyn Recording>, Vec<Address>)>);

impl Replay {
    /// # Safety
    /// The launches are the same in every call, and the bases are buffers that fit them.
    pub unsafe fn launch(
        &mut self,
        gpu: &'static Gpu,
        launches: &[LoadedLaunch],
        bases: &[Address],
    ) -> Result<()> {
        let moved = |old: &[Address]| old.iter().zip(bases).filter(|(old, new)| old != new).count();
        let nearest = self.0.iter().map(|(_, old)| moved(old)).zip(0..).min();
        // It is put back only once it is whole: a failed update leaves a graph that fits no bases.
        let mut graph = match nearest.filter(|&(moved, _)| moved == 0 || self.0.len() == GRAPHS) {
            Some((_, position)) => {
                let (mut graph, old) = self.0.swap_remove(position);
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
                gpu.with_room(|| unsafe { gpu.driver.record(&calls) })?
            }
        };
        // A graph's first launch copies it to the GPU.
        // SAFETY: every call now points at these bases.
        gpu.with_room(|| gpu.enqueue(|| unsafe { graph.launch() }))?;
        self.0.push((graph, bases.to_vec()));
        Ok(())
    }
}
