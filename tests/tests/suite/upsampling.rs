//! Bilinear upsampling reproduces a linear function of the cells' centres, and is flat at the edges.

use bitgrad::layers::UpSampling;
use bitgrad::prelude::*;
use bitgrad_tests::support::assert_close;

/// The sum over the axes of `axis + 1` times the position, in old cells.
fn ramp(sizes: &[usize], factors: &[usize]) -> Vec<f32> {
    let mut values = vec![0.0];
    for (axis, (&size, &factor)) in sizes.iter().zip(factors).enumerate() {
        let centre = |cell: usize| (cell as f32 + 0.5) / factor as f32 - 0.5;
        let term = |cell| centre(cell).clamp(0.0, size as f32 - 1.0) * (axis + 1) as f32;
        let line = |sum: f32| (0..size * factor).map(move |cell| sum + term(cell));
        values = values.into_iter().flat_map(line).collect();
    }
    values
}

#[test]
fn any_rank_and_any_factors_interpolate_a_ramp() -> Result<()> {
    let cases: [(&[usize], &[usize]); 5] = [
        (&[4], &[5]),
        (&[1, 3], &[2, 4]),
        (&[3, 2], &[1, 3]),
        (&[2, 3, 2], &[2, 1, 3]),
        (&[2, 2, 3, 2, 2], &[3, 1, 2, 2, 3]),
    ];
    for (sizes, factors) in cases {
        let x = Tensor::new(&ramp(sizes, &vec![1; sizes.len()]), [&[1], sizes, &[1]].concat())?;
        let mut step = Step::eval(|cx, [x]| [UpSampling::bilinear(factors).forward(cx, x)]);
        let y = step.run(&Vars::new(Device::cpu(), 0), &[x])?.into_outputs();
        assert_close(&y[0], &ramp(sizes, factors), 1e-5);
    }
    Ok(())
}
