//! A captured step, optimized and planned for one shape of batch.

use std::sync::Arc;

use bitgrad_ir::{Graph, Type, passes};

use super::hidden_nan::Watch;
use super::{Executable, Layout, Memory};
use crate::cx::{Finished, Use};
use crate::ranks::Shard;
use crate::session::Trace;
use crate::{Device, Result, Tensor, Vars};

/// The CPU's kernels, the GPU, and whether floats are widened.
type Key = (bitgrad_cpu::Cpu, Option<Device>, bool);

type Passes = Box<dyn Fn(&mut Graph) + Send + Sync>;

/// One trace of a step, ready to replay.
pub struct Compiled {
    /// The graph as it was captured.
    pub trace: Trace,
    /// The graph after the passes, with its kernels.
    pub executable: Executable,
    /// What made that graph of the captured one.
    pub passes: Passes,
    pub(super) layout: Arc<Layout>,
    pub(super) watch: Watch,
    key: Key,
    batch: Vec<Type>,
    shard: Option<Shard>,
}

impl Compiled {
    pub(crate) fn new(
        finished: Finished,
        vars: &Vars,
        batch: &[Tensor],
        shard: &Option<Shard>,
        passes: Option<fn(&mut Graph)>,
    ) -> Result<Self> {
        let layout = Layout::of(&finished);
        let trace = finished.trace.expect("the pass was a capture");
        let mut graph = trace.graph.clone();
        let watch = Watch::new(&trace, &mut graph)?;
        let mut for_host: Vec<bool> = layout.uses.iter().map(Use::is_for_host).collect();
        for_host.resize(graph.outputs().len(), true);
        let passes = passes.map_or_else(|| passes_for(vars.device()), |own| Box::new(own));
        passes(&mut graph);
        let executable = trace.executable_for_host(graph, vars, for_host)?;
        Ok(Self {
            watch,
            trace,
            executable,
            passes,
            layout,
            key: key(vars),
            batch: batch.iter().map(|input| input.ty).collect(),
            shard: shard.clone(),
        })
    }

    pub(super) fn fits(&self, vars: &Vars, batch: &[Tensor], shard: &Option<Shard>) -> bool {
        self.key == key(vars)
            && self.shard == *shard
            && self.batch.iter().eq(batch.iter().map(|input| &input.ty))
    }

    /// Leaves the results in `memory`.
    pub fn replay(&self, vars: &Vars, batch: &[Tensor], memory: &mut Memory) -> Result<()> {
        self.trace.execute(&self.executable, vars, batch, memory, None)
    }
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
fn passes_for(device: Device) -> Passes {
    #[cfg(feature = "cuda")]
    if let Some(gpu) = device.gpu {
        let costs = passes::GpuCosts::of(gpu.architecture());
        return Box::new(move |graph| passes::optimize_for_gpu(graph, &costs));
    }
    Box::new(passes::optimize)
}

fn key(vars: &Vars) -> Key {
    (vars.device().kernels(), vars.device().gpu.map(Device::of_gpu), vars.wide)
}
