//! Runs a packed model on batches of any size.

use bitgrad::runtime::{DeviceRunner, Model, Runner};
use bitgrad::{Device, Result, Tensor};
use bitgrad_autograd::internal::on_host;
use bitgrad_export::Predict;

pub struct Engine {
    model: Model,
    device: Device,
    /// For the last batch, with its size.
    runner: Option<(usize, AnyRunner)>,
}

enum AnyRunner {
    Cpu(Runner),
    Gpu(Box<DeviceRunner>),
}

impl Engine {
    pub fn new(model: Model, device: Device) -> Self {
        Self { model, device, runner: None }
    }

    /// [`Predict::predict`], with the outputs in the host's memory, so it waits for a GPU. If the
    /// model has state, each sample is a stream of its own.
    pub fn predict(&mut self, batch: &[Tensor]) -> Result<Vec<Tensor>> {
        let rows = batch[0].dim(0);
        let runner = match self.runner.take().filter(|&(size, _)| size == rows) {
            Some((_, runner)) => runner,
            None if self.device.is_gpu() => {
                AnyRunner::Gpu(DeviceRunner::new(&self.model, self.device).into())
            }
            None => AnyRunner::Cpu(self.model.parallel_runner(rows, rayon::current_num_threads())?),
        };
        let outputs = match &mut self.runner.insert((rows, runner)).1 {
            AnyRunner::Cpu(runner) => {
                runner.reset();
                runner.predict(batch)
            }
            AnyRunner::Gpu(runner) => {
                runner.reset();
                runner.predict(batch)
            }
        };
        outputs?.iter().map(on_host).collect()
    }
}
