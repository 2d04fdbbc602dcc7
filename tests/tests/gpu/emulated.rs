//! What needs a GPU of its own: one whose copies are counted, or whose memory is small.

use bitgrad::prelude::*;
use bitgrad::{ErrorKind, Predictor};
use bitgrad_autograd::internal::{bytes, device_of};
use bitgrad_cuda::{Gpu, Traffic};
use bitgrad_tests::training::bits;

use crate::{batch, residual_net, training_step};

#[test]
fn a_step_sends_its_batch_and_reads_back_once() {
    let gpu = Gpu::emulated(90, 1 << 26).unwrap();
    let (mut vars, model) = residual_net(device_of(gpu));
    let mut step = training_step(&mut vars, model);
    step.run(&mut vars, &batch(3, 0)).unwrap();
    gpu.take_traffic();
    step.run(&mut vars, &batch(3, 1)).unwrap();
    // Beside the images, a few scalars travel each way, 64 bytes apart.
    let Traffic { uploaded, downloaded, downloads, .. } = gpu.take_traffic();
    let images = 3 * 8 * 8 * 3 * size_of::<f32>();
    assert!((images..images + 512).contains(&uploaded), "{uploaded}");
    assert!(downloads == 1 && downloaded < 512, "{downloads} copies of {downloaded} bytes");
}

#[test]
fn predicting_on_a_tensor_that_is_there_brings_no_tensor_back() {
    let gpu = Gpu::emulated(90, 1 << 26).unwrap();
    let (vars, model) = residual_net(device_of(gpu));
    let x = batch(5, 0)[0].to_device(vars.device());
    let logits = Predictor::new(&model).batch_size(2).run(&vars, std::slice::from_ref(&x)).unwrap();
    // Only each batch's two verdicts on NaN: on its input, and on BatchNorm's divisor.
    let Traffic { downloaded, downloads, .. } = gpu.take_traffic();
    assert!(downloads == 6 && downloaded < 512, "{downloads} copies of {downloaded} bytes");
    let whole = predict(&model, &vars, &x.to_device(Device::cpu())).unwrap();
    assert_eq!(logits[0].to_vec::<f32>(), whole.to_vec::<f32>());
}

#[test]
fn predicting_is_an_error_wherever_memory_runs_out() {
    // The 256 KiB of input fit. Then the slices, the parts or the whole result do not.
    let mut fitted = Vec::new();
    for kib in (272..1200).step_by(64) {
        let vars = Vars::new(device_of(Gpu::emulated(90, kib << 10).unwrap()), 0);
        for device in [vars.device(), Device::cpu()] {
            let x = Tensor::ones([256, 256]).to_device(device);
            let result = Predictor::new(Activation::Relu).batch_size(32).run(&vars, &[x]);
            fitted.push(result.is_ok());
            match result {
                Ok(outputs) => assert_eq!(outputs[0].to_vec::<f32>(), vec![1.0; 256 * 256]),
                Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}"),
            }
        }
    }
    assert!(!fitted[0] && fitted[fitted.len() - 1], "{fitted:?}");
}

#[test]
fn training_goes_on_with_a_smaller_batch_when_memory_runs_out() {
    let gpu = Gpu::emulated(90, 3 << 20).unwrap();
    let (mut vars, model) = residual_net(device_of(gpu));
    let step = training_step(&mut vars, model);
    for mut step in [step.clone(), step.eager(true)] {
        let before = bits(&vars);
        let error = step.run(&mut vars, &batch(600, 0)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        assert_eq!(bits(&vars), before);
        step.run(&mut vars, &batch(3, 0)).unwrap();
    }
}

#[test]
fn variables_that_do_not_fit_are_an_error() {
    let small = device_of(Gpu::emulated(90, 1 << 12).unwrap());
    for vars in [residual_net(small).0, residual_net(Device::cpu()).0.to_device(small)] {
        assert_eq!(vars.check().unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}

#[test]
fn kept_blocks_are_given_back_before_memory_counts_as_full() {
    let gpu = Gpu::emulated(90, 1 << 20).unwrap();
    drop(gpu.allocate(600 << 10).unwrap());
    let held = gpu.allocate(900 << 10).unwrap();
    assert_eq!(gpu.allocate(200 << 10).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!((gpu.take_peak_bytes() >> 10, held.bytes() >> 10), (960, 900));
}

#[test]
fn kept_blocks_are_given_back_when_a_kernel_or_a_graph_finds_no_room() {
    let gpu = Gpu::emulated(90, 1 << 14).unwrap();
    let (vars, x) = (Vars::new(device_of(gpu), 0), [Tensor::from([3.0])]);
    // The first step loads its kernel. The second has that, and only makes a graph.
    for _ in 0..2 {
        drop(std::iter::from_fn(|| gpu.allocate(1).ok()).collect::<Vec<_>>());
        assert_eq!(Step::eval(|_, [x]| [x * x]).run(&vars, &x).unwrap()[0].item::<f32>(), 9.0);
    }
}

#[test]
fn prefetched_batches_overlap_with_steps_but_never_land_in_a_block_in_use() {
    let gpu = Gpu::emulated(90, 1 << 24).unwrap();
    let images = vec![0; 1 << 17];
    let mut current = gpu.upload(&images).unwrap();
    for _ in 0..6 {
        // The step starts to wait, and meanwhile the next images and labels are sent.
        gpu.synchronize().unwrap();
        let next = gpu.upload(&images).unwrap();
        gpu.upload(&[0; 4]).unwrap();
        current = next;
    }
    assert_eq!(gpu.take_traffic().overlapped, 7 * current.bytes());
    assert!(gpu.take_peak_bytes() < 3 * images.len());

    let gpu = Gpu::emulated(90, 1 << 24).unwrap();
    let mut busy = [(); 2].map(|()| gpu.allocate(images.len()).unwrap());
    busy.iter_mut().for_each(|block| block.write(&images).unwrap());
    drop(busy);
    gpu.upload(&images).unwrap();
    assert_eq!(gpu.take_traffic().overlapped, 0);
}

/// The crop's padding must be zeros, although its memory has held other batches.
#[test]
fn batches_are_made_in_pinned_memory_and_are_those_of_the_host() {
    let gpu = Gpu::emulated(90, 1 << 26).unwrap();
    let images = Tensor::random_normal([12, 256, 256, 1], 0);
    let data = Data::from_tensors([images, Tensor::zeros([12])]).unwrap().shuffled(0);
    let batches = data.random_flip(1).random_crop([256, 256], 8, 2).batches(4);
    for (sent, kept) in batches.clone().to_device(device_of(gpu)).epoch(0).zip(batches.epoch(0)) {
        let (sent, kept) = (&sent.unwrap()[0], &kept.unwrap()[0]);
        assert_eq!(sent.device(), device_of(gpu));
        assert!(bytes(sent) == bytes(kept));
    }
    let Traffic { uploaded, staged, .. } = gpu.take_traffic();
    assert_eq!((uploaded - staged, staged), (3 << 20, 12 * size_of::<f32>()));
}

#[test]
fn pinned_memory_is_used_again_and_has_a_limit() {
    let gpu = Gpu::emulated(90, 1 << 20).unwrap();
    let first = gpu.pinned(1 << 20).unwrap().as_ptr();
    let held = [(); 2].map(|()| gpu.pinned(1 << 20).unwrap());
    assert!(held[0].as_ptr() == first && held[1].as_ptr() != first);
    assert!(gpu.pinned(1 << 30).is_none());
}
