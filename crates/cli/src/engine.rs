//! Runs a packed model on batches of any size.

use bitgrad::runtime::{DeviceRunner, Model, Predict};
use bitgrad::{Device, Result, Tensor};
use bitgrad_autograd::internal::on_host;

pub struct Engine {
    model: Model,
    device: Device,
    /// For the last batch, with its size.
    runner: Option<(usize, Box<dyn Predict>)>,
}

impl Engine {
    pub fn new(model: Model, device: Device) -> Self {
        Self { model, device, runner: None }
    }

    /// [`Predict::predict`], with the outputs in the host's memory, so it waits for a GPU.
    pub fn predict(&mut self, batch: &[Tensor]) -> Result<Vec<Tensor>> {
        let rows = batch[0].dim(0);
        let runner: Box<dyn Predict> = match self.runner.take().filter(|&(size, _)| size == rows) {
            Some((_, runner)) => runner,
            None if self.device.is_gpu() => Box::new(DeviceRunner::new(&self.model, self.device)),
            None => Box::new(self.model.parallel_runner(rows, rayon::current_num_threads())?),
        };
        self.runner.insert((rows, runner)).1.predict(batch)?.iter().map(on_host).collect()
    }
}
