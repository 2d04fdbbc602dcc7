//! A row as a model: exported, loaded from its bytes, and run by the runtime.

use bitgrad::prelude::*;
use bitgrad::runtime::Values;
use bitgrad::{Network, TensorSpec};

use super::case::{Case, Sample};

/// The row's result in eval mode, and the runtime's.
///
/// The model has a fixed batch of one, whose sample is a whole input, so that a row may mix or
/// reorder any of its axes.
pub(super) fn both_results(case: &Case, sample: &Sample, device: Device) -> Result<[Tensor; 2]> {
    let mut vars = Vars::new(device, 7);
    let forward = case.forward(&mut vars);
    let flattened = |x: &Tensor| x.cast(port_dtype(x.dtype())).reshape([1, x.size()]);
    let inputs: Vec<Tensor> = sample.inputs.iter().map(flattened).collect();
    let names: Vec<String> = (0..inputs.len()).map(|position| format!("x{position}")).collect();
    let spec = |(x, name): (&Tensor, &String)| {
        TensorSpec::new(x.dtype(), [Some(1), Some(x.size())]).named(name)
    };
    let specs = inputs.iter().zip(&names).map(spec).collect();
    let network = Network::new_variadic(specs, vec!["y".into()], |cx, inputs| {
        let restored = |(x, own): (&Tensor, &Tensor)| x.reshape(own.shape()).cast(own.dtype());
        let y = forward(cx, &inputs.iter().zip(&sample.inputs).map(restored).collect::<Vec<_>>());
        vec![y.cast(DType::F32).reshape([1, y.size()])]
    });

    let mut runner = bitgrad::export_network(&network, &vars)?.to_model()?.runner(1)?;
    let floats: Vec<Vec<f32>> = inputs.iter().map(Tensor::to_vec).collect();
    let integers: Vec<Vec<i32>> = inputs.iter().map(|x| x.cast(DType::I32).to_vec()).collect();
    let named = |position: usize| match inputs[position].dtype() {
        DType::I32 => (&*names[position], Values::new(&integers[position])),
        _ => (&*names[position], Values::new(&floats[position])),
    };
    let outputs = runner.run_named(&(0..inputs.len()).map(named).collect::<Vec<_>>())?;
    let packed: &[f32] = outputs.get("y")?;

    let mut step = Step::eval_variadic(|cx, inputs| network.call(cx, inputs)).eager(true);
    Ok([step.run(&vars, &inputs)?[0].clone(), Tensor::new(packed, [1, packed.len()])?])
}

/// A type that a model takes, and that holds an input's values.
fn port_dtype(dtype: DType) -> DType {
    if dtype.is_float() { DType::F32 } else { DType::I32 }
}
