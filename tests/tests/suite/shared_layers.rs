//! A layer that is called many times has its weights once.

use allocation_counter::measure;
use bitgrad::prelude::*;
use bitgrad::quantizers::{DoReFa, MagnitudeAwareSign};
use bitgrad::{Exported, Role};
use bitgrad_tests::support::values;

const SAMPLE: [usize; 3] = [4, 4, 64];
const KERNEL: u64 = 3 * 3 * 64 * 64;

type Block = fn(Scope) -> Sequential;

/// Blocks that keep the shape of a sample, and the width of their weights.
const BLOCKS: [(Block, u32); 4] = [
    (|scope| Sequential::new().then(conv(scope).build()), 1),
    (|scope| Sequential::new().then(conv(scope).kernel_quantizer(DoReFa::weights(2)).build()), 2),
    (
        |mut scope| {
            let scaled = conv(scope.scope("conv")).kernel_quantizer(MagnitudeAwareSign::default());
            let body = Sequential::new().then(scaled.pad_values(1.0).build());
            Sequential::new().then(Residual::new(body.then(BatchNorm::new(scope.scope("bn"), 64))))
        },
        1,
    ),
    (
        |scope| {
            let float = Conv2d::builder(scope, 64, 64, 3).padding(Padding::Same).use_bias(false);
            Sequential::new().then(float.build())
        },
        32,
    ),
];

fn conv(scope: Scope<'_>) -> bitgrad::layers::LayerBuilder<'_, QuantConv2d> {
    QuantConv2d::builder(scope, 64, 64, 3).padding(Padding::Same)
}

/// The export of a block that is called so many times, after checking it against eval mode.
fn repeated(block: Block, calls: usize) -> Result<(Exported, Vars)> {
    let mut vars = Vars::new(Device::cpu(), 3);
    let block = block(vars.scope("block"));
    let net = Lambda::new(|cx, x| (0..calls).fold(x.clone(), |x, _| block.forward(cx, &x)));
    let (exported, x) = (export(&net, &vars, SAMPLE)?, Tensor::random_normal([2, 4, 4, 64], 1));
    let eval = Step::eval(|cx, [x]| [net.forward(cx, x)])
        .eager(true)
        .run(&vars, std::slice::from_ref(&x))?;
    assert_eq!(exported.to_model()?.runner(2)?.run(&values(&x))?, values(&eval[0]));
    Ok((exported, vars))
}

#[test]
fn ten_calls_store_the_weights_once_and_count_the_work_ten_times() -> Result<()> {
    for (block, bits) in BLOCKS {
        let once = repeated(block, 1)?.0.summary()?.total();
        let (exported, vars) = repeated(block, 10)?;
        let total = exported.summary()?.total();
        let weights =
            vars.iter().filter(|(var, _)| matches!(var.role(), Role::Param | Role::State));
        assert_eq!(total.parameters(), weights.map(|(_, value)| value.size() as u64).sum::<u64>());
        assert_eq!(total.weights()[&bits], KERNEL);
        assert_eq!((total.weights(), total.bytes()), (once.weights(), once.bytes()));
        assert_eq!(total.macs()[&bits], 10 * 4 * 4 * KERNEL);
        assert!((exported.to_bytes().len() as u64) < 2 * KERNEL * u64::from(bits) / 8);
    }
    Ok(())
}

/// The last call's epilogue, and the first's place for its result, can differ from the others'.
#[test]
fn a_runner_packs_no_more_weights_for_more_calls() -> Result<()> {
    for (block, bits) in BLOCKS {
        let held = |calls| {
            let (model, mut runner) = (repeated(block, calls)?.0.to_model()?, None);
            let held = measure(|| runner = model.runner(1).ok()).bytes_current;
            assert!(runner.is_some());
            Result::<u64>::Ok(held as u64)
        };
        let each_call = (held(12)? - held(4)?) / 8;
        assert!(each_call < KERNEL * u64::from(bits) / 8, "{each_call} bytes at {bits} bits");
    }
    Ok(())
}

#[test]
fn equal_weights_of_two_layers_are_two_weights() -> Result<()> {
    let mut vars = Vars::new(Device::cpu(), 0);
    let ones = Tensor::ones([8, 8]);
    let mut dense = |name| QuantDense::builder(vars.scope(name), 8, 8).kernel_value(&ones).build();
    let net = Sequential::new().then(dense("first")).then(dense("second"));
    assert_eq!(export(&net, &vars, [8])?.summary()?.total().weights()[&1], 2 * 64);
    Ok(())
}
