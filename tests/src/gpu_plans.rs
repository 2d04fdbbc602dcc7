//! What the networks of the zoo become on a GPU, found without one.

use bitgrad::prelude::*;
use bitgrad::zoo::{Architecture, Built};
use bitgrad_autograd::internal::{self, Execution, Source};
use bitgrad_cuda::Census;
use bitgrad_ir::passes::{GpuCosts, optimize_for_gpu};

/// A network on a batch of square colour images.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// The network.
    pub model: Architecture,
    /// How many images.
    pub batch: usize,
    /// Their height and width.
    pub side: usize,
}

impl Workload {
    /// The one that `docs/gpu.md` has the counts of.
    pub const QUICKNET: Self = Self { model: Architecture::QuickNet, batch: 256, side: 224 };

    /// The packed model, as a `DeviceRunner` runs it in `f16`.
    pub fn inference(self, architecture: u32) -> Result<Census> {
        let (vars, model, images) = self.build();
        let packed = export(&model, &vars, model.input_shape())?.to_model()?;
        let step = bitgrad_export::step_of(&packed).precision(Precision::F16);
        census(architecture, &step, &Vars::new(Device::cpu(), 0), &[images])
    }

    /// A step of Adam in `bf16`.
    pub fn training(self, architecture: u32) -> Result<Census> {
        let (mut vars, model, images) = self.build();
        let params = vars.params("net");
        let adam = Adam::new(&mut vars, &params, 1e-3);
        let step = Step::new(move |cx, [images, labels]| {
            let loss = cross_entropy(&model.forward(cx, images), labels);
            adam.update(cx, &cx.gradients(&loss, &params));
            [loss]
        });
        let batch = [images, Tensor::zeros([self.batch]).cast(DType::I32)];
        census(architecture, &step.precision(Precision::BF16), &vars, &batch)
    }

    fn build(self) -> (Vars, Built, Tensor) {
        let (mut vars, Self { model, batch, side }) = (Vars::new(Device::cpu(), 0), self);
        let model = model.build(vars.scope("net"), [side, side, 3], 1000);
        (vars, model, Tensor::zeros([batch, side, side, 3]))
    }
}

fn census<Mode>(
    architecture: u32,
    step: &Step<'_, Mode>,
    vars: &Vars,
    batch: &[Tensor],
) -> Result<Census> {
    let trace = internal::pass(step, vars, batch, Execution::Captured)?.trace;
    let trace = trace.expect("the pass was a capture");
    let mut graph = trace.probed_graph()?;
    optimize_for_gpu(&mut graph, &GpuCosts::of(architecture));
    Census::of(architecture, graph, |input| matches!(trace.sources[input], Source::Constant(_)))
}
