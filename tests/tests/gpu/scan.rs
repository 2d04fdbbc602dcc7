//! A scan's launches repeat on the device, with the bits of the loop and the errors of the CPU.

use bitgrad::layers::QuantGru;
use bitgrad::prelude::*;
use bitgrad::{ErrorKind, scan, scan_reversed};

use crate::gpu;

#[test]
fn a_recurrent_layer_trains_as_on_the_cpu_in_both_modes() -> Result<()> {
    let mut vars = Vars::new(gpu(), 5);
    let gru = QuantGru::builder(vars.scope("gru"), 3, 4).input_quantizer(None).build();
    let params = vars.params("gru");
    let sgd = Sgd::new(&mut vars, &params, 0.1);
    let step = Step::new(|cx, [x, mask]| {
        let loss = gru.call(cx, x, Some(mask), &[]).output.square().sum(..);
        sgd.update(cx, &cx.gradients(&loss, &params));
        [loss]
    });
    let batch = [Tensor::random_normal([2, 3, 3], 0), Tensor::from([[1, 1, 0], [1, 0, 1]])];
    step.check_devices_agree(&vars, &batch, Device::cpu())?;
    step.check_graph_matches_eager_over(&vars, [&batch; 3])
}

#[test]
fn states_trade_places_and_bytes_are_stacked_in_either_direction() -> Result<()> {
    let step = Step::eval(|_, [x]| {
        let first = [&Tensor::from([1.0, 2.0]), &Tensor::from([3.0, 4.0])];
        let cell = |[a, b]: &[Tensor; 2], [x]: &[Tensor; 1]| {
            ([b.clone(), a.clone()], [(a + x.cast(DType::F32)).cast(DType::U8)])
        };
        let (([last, _], [forth]), (_, [back])) =
            (scan(1, first, [x], cell), scan_reversed(1, first, [x], cell));
        [last, forth, back]
    });
    let x = [Tensor::from([[10, 20, 30, 40], [50, 60, 70, 80]]).cast(DType::U8)];
    for eager in [true, false] {
        let (mut step, vars) = (step.clone().eager(eager), Vars::new(gpu(), 0));
        for _ in 0..2 {
            let outcome = step.run(&vars, &x)?;
            assert_eq!(outcome[0].to_vec::<f32>(), [1.0, 2.0]);
            assert_eq!(outcome[1].to_vec::<u8>(), [11, 23, 31, 43, 52, 64, 72, 84]);
            assert_eq!(outcome[2].to_vec::<u8>(), [13, 21, 33, 41, 54, 62, 74, 82]);
        }
    }
    Ok(())
}

#[test]
fn the_first_fault_of_any_step_is_reported() {
    let step = Step::eval(|_, [ids]| {
        scan(0, [], [ids], |[], [id]| ([], [Tensor::from([1.0, 2.0]).gather(0, id)])).1
    });
    for eager in [true, false] {
        let (mut step, vars) = (step.clone().eager(eager), Vars::new(gpu(), 0));
        let error = step.run(&vars, &[Tensor::from([0, 7, 9, 1])]).unwrap_err();
        assert!(
            error.kind() == ErrorKind::OutOfRange && error.to_string().contains("index 7"),
            "{error}"
        );
        let outcome = step.run(&vars, &[Tensor::from([0, 1, 1, 0])]).unwrap();
        assert_eq!(outcome[0].to_vec::<f32>(), [1.0, 2.0, 2.0, 1.0]);
    }
}
