//! A row as a model: exported, loaded from its bytes, and run by the runtime.

use bitgrad::prelude::*;
use bitgrad::runtime::Model;
use bitgrad::{Network, TensorSpec, export_network};
use bitgrad_export::Predict;

use super::case::{Case, Sample};

/// The row's result in eval mode, and the runtime's.
pub(super) fn both_results(case: &Case, sample: &Sample, device: Device) -> Result<[Tensor; 2]> {
    let (network, vars, inputs) = as_network(case, sample, device);
    let packed = export_network(&network, &vars)?.to_model()?.runner(1)?.predict(&inputs)?;
    let mut step = Step::eval_variadic(|cx, inputs| network.call(cx, inputs)).eager(true);
    Ok([step.run(&vars, &inputs)?[0].clone(), packed[0].clone()])
}

/// The row as a packed model, with its inputs, for each small sample. None if it cannot be exported.
pub fn packed_samples(case: &Case) -> Result<Vec<(Model, Vec<Tensor>)>> {
    let pack = |sample| {
        let (network, vars, inputs) = as_network(case, sample, Device::cpu());
        Ok((export_network(&network, &vars)?.to_model()?, inputs))
    };
    case.samples.iter().filter(|sample| case.exportable && !sample.large).map(pack).collect()
}

/// It has a fixed batch of one, whose sample is a whole input, so that a row may mix or reorder any
/// of its axes.
fn as_network<'a>(
    case: &Case,
    sample: &'a Sample,
    device: Device,
) -> (Network<'a>, Vars, Vec<Tensor>) {
    let mut vars = Vars::new(device, 7);
    let forward = case.forward(&mut vars);
    let flattened = |x: &Tensor| x.cast(port_dtype(x.dtype())).reshape([1, x.size()]);
    let inputs: Vec<Tensor> = sample.inputs.iter().map(flattened).collect();
    let spec = |(position, x): (usize, &Tensor)| {
        TensorSpec::new(x.dtype(), [Some(1), Some(x.size())]).named(format!("x{position}"))
    };
    let specs = inputs.iter().enumerate().map(spec).collect();
    let network = Network::new_variadic(specs, vec!["y".into()], move |cx, inputs| {
        let restored = |(x, own): (&Tensor, &Tensor)| x.reshape(own.shape()).cast(own.dtype());
        let y = forward(cx, &inputs.iter().zip(&sample.inputs).map(restored).collect::<Vec<_>>());
        vec![y.cast(DType::F32).reshape([1, y.size()])]
    });
    (network, vars, inputs)
}

/// A type that a model takes, and that holds an input's values.
fn port_dtype(dtype: DType) -> DType {
    if dtype.is_float() { DType::F32 } else { DType::I32 }
}
