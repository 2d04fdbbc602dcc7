//! Pools, scatters and a compact runner's products do not drift, however many terms they add.

use bitgrad::layers::Conv1d;
use bitgrad::{grad, prelude::*};
use bitgrad_export::Predict;
use bitgrad_tests::support::{test_devices, values};

/// In `f32`, adding 1 to it changes nothing.
const LARGE: f32 = 16_777_216.0;

fn large_then_ones(len: usize) -> Tensor {
    Tensor::ones([len - 1]).pad(0, 1, 0, LARGE)
}

#[test]
fn the_average_of_a_constant_is_that_constant() {
    let image = Tensor::full([1, 128, 128, 1], 0.7);
    for device in test_devices() {
        assert_eq!(values(&image.to_device(device).average_pool(128, 128, Padding::Valid)), [0.7]);
    }
}

#[test]
fn a_scatter_loses_no_small_term() {
    let (terms, zeros) = (large_then_ones(1001), Tensor::from([0; 1001]));
    for device in test_devices() {
        let terms = terms.to_device(device);
        assert_eq!(values(&terms.scatter_add(0, &(&zeros + 1), 3)), [0.0, LARGE + 1000.0, 0.0]);
        let table = Tensor::zeros([2]).to_device(device);
        let (_, [slopes]) = grad(|[table]| (table.gather(0, &zeros) * &terms).sum(..), [&table]);
        assert_eq!(values(&slopes), [LARGE + 1000.0, 0.0]);
    }
}

#[test]
fn a_cell_under_many_windows_loses_no_share() {
    // The middle one of 601 cells lies in all 301 windows, and is their maximum.
    let (x, dy) = (Tensor::ones([1]).pad(0, 300, 300, 0.0), large_then_ones(301));
    for device in test_devices() {
        let slope = |pool: fn(&Tensor) -> Tensor| {
            let total = |[x]: &[Tensor; 1]| (pool(x).reshape([301]) * &dy).sum(..);
            values(&grad(total, [&x.reshape([1, 601, 1]).to_device(device)]).1[0])[300]
        };
        assert_eq!(slope(|x| x.max_pool(301, 1, Padding::Valid)), LARGE + 300.0);
        assert_eq!(slope(|x| x.average_pool(301, 1, Padding::Valid) * 301.0), LARGE + 300.0);
    }
}

#[test]
fn a_compact_runners_products_do_not_drift() -> Result<()> {
    const DEPTH: usize = 140_001;
    let mut vars = Vars::new(Device::cpu(), 0);
    let mut conv = |groups| {
        let conv = Conv1d::builder(vars.scope(groups), 2, 2, DEPTH).groups(groups);
        conv.kernel_initializer(bitgrad::Initializer::Ones).use_bias(false).build()
    };
    // Two groups are depthwise.
    for (layer, terms) in [(conv(1), 2 * DEPTH), (conv(2), DEPTH)] {
        let mut runner = export(layer, &vars, [DEPTH, 2])?.to_model()?.compact_runner(1)?;
        for x in [0.7_f32, 1e37] {
            let got = values(&runner.predict(&[Tensor::full([1, DEPTH, 2], x)])?[0])[0];
            let wanted = (f64::from(x) * terms as f64) as f32;
            assert!(got == wanted || (got / wanted - 1.0).abs() < 4e-6, "{got} for {wanted}");
        }
    }
    Ok(())
}
