//! The weights of one linear layer, in the form that the checkpoint has and the one that is asked for.

use bitgrad_autograd::{DType, Device, Result, Step, Tensor, Vars, internal, try_ops};
use bitgrad_layers::quantizers::{AbsMean, Quantizer};

use super::checkpoint::{Checkpoint, check_floats};
use super::config::Storage;
use super::ternary::repack;
use crate::graph::{Kernel, Linear};
use crate::limits::damaged;

pub(super) struct Request<'a> {
    pub module: &'a str,
    /// Its outputs and inputs.
    pub shape: [usize; 2],
    pub has_bias: bool,
    /// `None` for a layer in float.
    pub storage: Option<Storage>,
    /// Whether a quantized kernel is to be trained.
    pub is_latent: bool,
}

/// The layer, and the values of its variables.
pub(super) fn read(
    checkpoint: &mut Checkpoint,
    Request { module, shape, has_bias, storage, is_latent }: Request,
) -> Result<(Linear, Vec<(String, Tensor)>)> {
    let (name, mut weights, mut bias_factor) = (format!("{module}.weight"), Vec::new(), 1.0);
    let kernel = match storage {
        None | Some(Storage::Latent) if storage.is_none() || is_latent => {
            weights.push(checkpoint.take_weight(name, &shape)?);
            if storage.is_some() { Kernel::Latent } else { Kernel::Float }
        }
        None | Some(Storage::Latent) => {
            let (codes, scale) = quantized(checkpoint.take_floats(&name, &shape)?)?;
            Kernel::Packed { codes: checkpoint.keep(&name, &codes, DType::Ternary)?, scale }
        }
        Some(storage) => {
            let codes = stored_codes(&name, checkpoint.take(&name)?, shape)?;
            let scale = stored_scale(checkpoint, module, storage)?;
            bias_factor = if storage == Storage::Factor { scale } else { 1.0 };
            if is_latent {
                let codes = checkpoint.keep(&name, &codes, DType::F32)?;
                weights.push((name, try_ops(|| latent(&codes, scale))?));
                Kernel::Latent
            } else {
                Kernel::Packed { codes: checkpoint.keep(&name, &codes, DType::Ternary)?, scale }
            }
        }
    };
    if has_bias {
        let (name, bias) = checkpoint.take_weight(format!("{module}.bias"), &shape[..1])?;
        weights.push((name, try_ops(|| bias * bias_factor)?));
    }
    Ok((Linear { kernel, has_bias }, weights))
}

/// A checkpoint has them packed, or as floats.
fn stored_codes(name: &str, stored: Tensor, [outputs, inputs]: [usize; 2]) -> Result<Tensor> {
    let not_ternary =
        || damaged(format!("the tensor `{name}` holds a weight that is not -1, 0 or 1"));
    if stored.dtype() != DType::U8 {
        let floats = check_floats(name, stored, &[outputs, inputs])?;
        let codes = try_ops(|| floats.cast(DType::Ternary))?;
        let changed = try_ops(|| codes.cast(floats.dtype()).not_equal(&floats).sum(..))?;
        return if changed.item::<i32>() == 0 { Ok(codes) } else { Err(not_ternary()) };
    }
    if !outputs.is_multiple_of(4) || stored.shape() != [outputs / 4, inputs] {
        return Err(damaged(format!(
            "the tensor `{name}` is {}, which is not the {outputs} by {inputs} of config.json, packed in fours",
            internal::type_of(&stored)
        )));
    }
    repack(stored.as_slice()?, inputs)?.ok_or_else(not_ternary)
}

fn stored_scale(checkpoint: &mut Checkpoint, module: &str, storage: Storage) -> Result<f32> {
    let name = format!("{module}.weight_scale");
    let stored = checkpoint.take(&name)?;
    let shape: &[usize] = if stored.rank() == 0 { &[] } else { &[1] };
    let stored = check_floats(&name, stored, shape)?.to_vec::<f32>()[0];
    match if storage == Storage::Divisor { 1.0 / stored } else { stored } {
        scale if scale.is_finite() => Ok(scale),
        _ => Err(damaged(format!("the tensor `{name}` is {stored}, which scales to infinity"))),
    }
}

/// The codes that training would multiply by, and their scale.
fn quantized(latent: Tensor) -> Result<(Tensor, f32)> {
    let step = Step::eval(|cx, [latent]| {
        let quantized = AbsMean.quantize(cx, &latent.cast(DType::F32), &[]);
        [quantized.codes().clone(), quantized.values().abs().max(..)]
    });
    let results = step.eager(true).run(&Vars::new(Device::cpu(), 0), &[latent])?;
    Ok((results[0].clone(), results[1].item()))
}

/// Weights that quantize to these codes and this scale: their mean magnitude is the scale.
fn latent(codes: &Tensor, scale: f32) -> Tensor {
    let share = codes.abs().mean(..).item::<f32>();
    codes * if share > 0.0 { scale / share } else { 0.0 }
}
