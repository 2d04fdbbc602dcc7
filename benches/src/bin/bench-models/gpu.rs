//! Whole models on the first GPU, in half precision. `benches/peers/torch_gpu.py` takes the same requests.

use std::time::Duration;

use bitgrad_autograd::{Device, Precision, Tensor, internal};
use bitgrad_cuda::Gpu;
use bitgrad_export::DeviceRunner;

use crate::workload::{Case, Setup, training_step};
use crate::{Result, median_seconds};

/// Answers each request with the median seconds of a run whose batch is on the GPU. For training it adds
/// the most memory in use at once, and for inference the seconds of an upload and a run.
pub fn serve() -> Result {
    let (gpu, device) = (Gpu::open(0)?, Device::cuda(0)?);
    for line in std::io::stdin().lines() {
        let line = line?;
        let (case, duration) = Case::requested(&line)?;
        gpu.take_peak_bytes();
        let Setup { mut vars, model, batch } = case.setup(device)?;
        let figures = if case.is_inference() {
            let packed = bitgrad_export::export(&model, &vars, model.input_shape())?.to_model()?;
            let mut runner = DeviceRunner::new(&packed, device).precision(Precision::F16);
            let mut from = |images: &Tensor| {
                time(gpu, duration, || Ok(runner.run(&[images.to_device(device)]).map(drop)?))
            };
            let images = batch[0].to_device(Device::cpu());
            format!(
                "\"seconds\": {:e}, \"from_pinned\": {:e}, \"from_pageable\": {:e}",
                from(&images.to_device(device))?,
                from(&pinned(&images, device)?)?,
                from(&images)?
            )
        } else {
            let batch = batch.map(|tensor| tensor.to_device(device));
            let mut step = training_step(&mut vars, model).precision(Precision::BF16);
            let seconds = time(gpu, duration, || Ok(step.run(&mut vars, &batch).map(drop)?))?;
            format!("\"seconds\": {seconds:e}, \"bytes\": {}", gpu.take_peak_bytes())
        };
        println!("{{\"request\": {line:?}, \"device\": \"{gpu}\", {figures}}}");
    }
    Ok(())
}

/// A copy in the memory that a batch for this device is made in.
fn pinned(images: &Tensor, device: Device) -> Result<Tensor> {
    let values = internal::bytes(images).ok_or("the images have no values")?;
    Ok(internal::bound_for(device, internal::type_of(images), |bytes, _| {
        bytes.copy_from_slice(values);
        Ok(())
    })?)
}

/// The first runs compile and make the graphs, and are not counted.
fn time(gpu: &Gpu, duration: Duration, mut run: impl FnMut() -> Result) -> Result<f64> {
    let mut finish = || run().and_then(|()| Ok(gpu.synchronize()?));
    (0..2).try_for_each(|_| finish())?;
    median_seconds(finish, duration)
}
