//! The direct convolution of floats.

use bitgrad_cpu::{Cpu, Isa};
use bitgrad_ir::DType::F32;
use bitgrad_ir::{Axis, Conv, Fill, Op, Window};
use fastrand::Rng;

use crate::support::{Data, Pick, check, run};

/// A band of a chain may take the other kernel than its whole image does. Images that are planes of
/// one volume go to the GEMM.
#[test]
fn it_has_the_bits_of_the_gemm() {
    let (rng, mut counts) = (&mut Rng::with_seed(1), [0; 2]);
    let cpus: Vec<_> = [Isa::Avx2, Isa::Avx512].into_iter().filter_map(Cpu::new).collect();
    for _ in 0..60 {
        let mut axis = |sizes: &[usize]| Axis {
            size: rng.pick(sizes),
            stride: rng.pick(&[1, 2, 3]),
            dilation: rng.pick(&[1, 1, 2]),
            before: rng.usize(0..=3),
            after: rng.usize(0..=3),
        };
        let axes = [axis(&[1, 2, 3, 5]), axis(&[2, 3, 3, 4])];
        let (columns, is_depthwise) = (rng.pick(&[16, 32, 48, 64, 80]), rng.bool());
        let (channels, groups) =
            if is_depthwise { (columns, columns) } else { (rng.usize(1..=3), 1) };
        let (height, width) = (axes[0].span() + rng.usize(0..=2), rng.usize(16..=50));
        let shapes = [
            vec![2, height, width, channels],
            vec![axes[0].size, axes[1].size, channels / groups, columns],
        ];
        let mut images = shapes.each_ref().map(|dims| Data::random(rng, F32, dims));
        // Padding times this is NaN.
        images[1].bytes[..4].copy_from_slice(&f32::INFINITY.to_le_bytes());
        let volume =
            [0, 1].map(|it| Data::new(F32, &[&[1], &*shapes[it]].concat(), &images[it].values()));
        let op = |axes: &[Axis]| {
            let conv = Conv { window: Window::new(axes).unwrap(), groups, fill: Fill::Zero };
            Op::Conv { conv, epilogue: None }
        };
        for &cpu in &cpus {
            let (name, got) = run(cpu, &op(&axes), &images, false);
            let (other, want) = run(cpu, &op(&[Axis::UNIT, axes[0], axes[1]]), &volume, false);
            assert!(!other.contains("direct"));
            assert!(*got[0].bytes == *want[0].bytes, "{name}, {axes:?} {shapes:?}");
            counts[usize::from(is_depthwise)] += usize::from(name.contains("direct"));
        }
        images[1].bytes[..4].fill(0);
        check(&op(&axes), &images, "float", 1e-5);
    }
    assert!(counts.iter().all(|&count| count >= 15 * cpus.len()), "only {counts:?} reached it");
}
