//! A real network at its real size: its plan, and the real NVRTC on its fused kernels.

use std::collections::HashSet;

use bitgrad_cuda::{Census, Nvrtc};
use bitgrad_tests::gpu_plans::Workload;

/// PyTorch 2.11 was measured at 3,120 MiB for this step, under `torch.compile` on an H100.
#[test]
fn a_quicknet_training_step_is_planned_in_half_the_memory_of_pytorch() {
    // The allocator rounds a block up by at most an eighth.
    let most = Workload::QUICKNET.training(90).unwrap().memory_bytes / 8 * 9;
    assert!(most < (3120 / 2) << 20, "{} MiB", most >> 20);
}

/// A little above the counts in `docs/gpu.md`, so that a lost fusion shows.
#[test]
fn quicknet_moves_no_more_bytes_than_the_manual_says() {
    let [inference, training] = quicknet().map(|census| census.total());
    assert!(inference.bytes() < 3_500_000_000 && inference.launches <= 50, "{inference:?}");
    assert!(training.bytes() < 12_850_000_000 && training.launches <= 540, "{training:?}");
}

fn quicknet() -> [Census; 2] {
    [Workload::QUICKNET.inference(90).unwrap(), Workload::QUICKNET.training(90).unwrap()]
}

#[test]
fn quicknet_compiles_without_spills() {
    let launches = quicknet().map(|census| census.launches).concat();
    let distinct: HashSet<_> = launches.iter().map(|launch| &launch.source).collect();
    println!("{} launches of {} kernels", launches.len(), distinct.len());
    let nvrtc = Nvrtc::find(u32::MAX, 90).unwrap();
    for source in distinct {
        let (_, log) = nvrtc.compile_with_log(&source.text()).unwrap();
        assert!(Nvrtc::keeps_to_registers(&log), "{log}\n{}", source.generated);
    }
}

/// No single op has these kernels, so the op table does not bring them to the other architectures.
#[test]
fn a_blur_pool_compiles_without_spills_for_other_cards() {
    let launches = Workload::QUICKNET.training(90).unwrap().launches;
    for name in ["blur_pool", "blur_pool_grad"] {
        let source = &launches.iter().find(|launch| launch.source.name == name).unwrap().source;
        for architecture in [75, 80, 120] {
            let nvrtc = Nvrtc::find(u32::MAX, architecture).unwrap();
            let (_, log) = nvrtc.compile_with_log(&source.text()).unwrap();
            assert!(Nvrtc::keeps_to_registers(&log), "sm_{architecture}: {log}");
        }
    }
}
