//! A real network at its real size: its plan, and the real NVRTC on its fused kernels.

use std::collections::HashSet;

use bitgrad_cuda::Nvrtc;
use bitgrad_tests::gpu_plans::Workload;

/// PyTorch 2.11 was measured at 3,120 MiB for this step, under `torch.compile` on an H100.
#[test]
fn a_quicknet_training_step_is_planned_in_half_the_memory_of_pytorch() {
    // The allocator rounds a block up by at most an eighth.
    let most = Workload::QUICKNET.training(90).unwrap().memory_bytes / 8 * 9;
    assert!(most < (3120 / 2) << 20, "{} MiB", most >> 20);
}

#[test]
fn a_quicknet_training_step_compiles_without_spills() {
    let launches = Workload::QUICKNET.training(90).unwrap().launches;
    let distinct: HashSet<_> = launches.iter().map(|launch| &launch.source).collect();
    println!("{} launches of {} kernels", launches.len(), distinct.len());
    let nvrtc = Nvrtc::find(u32::MAX, 90).unwrap();
    for source in distinct {
        let (_, log) = nvrtc.compile_with_log(&source.text()).unwrap();
        assert!(Nvrtc::keeps_to_registers(&log), "{log}\n{}", source.generated);
    }
}
