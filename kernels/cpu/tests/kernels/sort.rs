//! Sorting rows.

use bitgrad_cpu::{Cpu, Isa};
use bitgrad_ir::DType::{F32, I32};
use bitgrad_ir::Op;
use fastrand::Rng;

use crate::support::{Data, Pick, check, run};

#[test]
fn the_reference_keeps_ties_in_order_and_takes_nan_as_the_greatest() {
    let x = [0.0, -f64::NAN, -0.0, f64::INFINITY, -2.0, f64::NAN, 0.0];
    let sorted = |descending, count| {
        let (cpu, op) = (Cpu::new(Isa::Reference).unwrap(), Op::ArgSort { descending, count });
        run(cpu, &op, &[Data::new(F32, &[7], &x)], false).1[0].values()
    };
    assert_eq!(sorted(false, 7), [4., 0., 2., 6., 3., 1., 5.]);
    assert_eq!(sorted(true, 7), [1., 5., 3., 0., 2., 6., 4.]);
    assert_eq!(sorted(true, 4), [1., 5., 3., 0.]);
}

#[test]
fn sorts_match_the_reference() {
    let rng = &mut Rng::with_seed(1);
    let floats =
        [0.0, -0.0, 1e-45, -1e-45, -3.0, f64::INFINITY, -f64::INFINITY, f64::NAN, -f64::NAN];
    let integers = [i32::MIN.into(), -1.0, 0.0, 1.0, i32::MAX.into()];
    for dims @ [_, length] in [[1usize, 1], [700, 3], [5, 37], [9, 64], [3, 2500]] {
        for (descending, count) in [
            (false, length),
            (true, length),
            (true, length.div_ceil(9)),
            (false, length.div_ceil(40)),
        ] {
            for x in [
                Data::random(rng, F32, &dims),
                Data::from_fn(F32, &dims, || rng.pick(&floats)),
                Data::from_fn(I32, &dims, || rng.pick(&integers)),
            ] {
                check(&Op::ArgSort { descending, count }, &[x], "sort", 0.0);
            }
        }
    }
}
