//! A product's weights.

use std::sync::Arc;

use bitgrad_autograd::{DType, Result, Tensor};
use bitgrad_layers::internal::ProductSettings;

use crate::graph::{Op, Scale, Value};
use crate::limits::{damaged, unsupported};
use crate::tflite::file::{Affine, Element};
use crate::tflite::site::{Site, quantizer_of_steps};

pub(super) struct Kernel {
    /// In the layout that the layer takes: floats, or steps from the zero point.
    pub values: Tensor,
    /// Present if they are steps.
    pub codes: Option<Affine>,
    /// One, or one for each output channel.
    pub scales: Vec<f32>,
}

impl Kernel {
    /// The operand `at`, with its axes put in this order. Its output channels were at `channels`.
    pub fn read(site: &mut Site, at: usize, order: &[usize], channels: usize) -> Result<Self> {
        let id = site.input(at)?;
        let (info, mut values) = (site.info(id), site.constant(id)?);
        if values.rank() != order.len() || values.size() == 0 || values.dtype() != DType::F32 {
            return Err(damaged(format!("{:?} is not the shape of its kernel", values.shape())));
        }
        let mut codes = info.affine();
        let scales = match info.scales.len() {
            0 | 1 => vec![codes.map_or(1.0, |codes| codes.scale)],
            count if count == values.dim(channels) && info.quantized_axis == channels => {
                info.scales.clone()
            }
            _ => {
                return Err(unsupported(
                    "its weights have scales along another axis than the outputs",
                ));
            }
        };
        if info.zero_points.iter().any(|zero| Some(zero) != info.zero_points.first()) {
            return Err(unsupported("its weights have a zero point for each channel"));
        }
        // Before there was a type for them, signed weights for float inputs were called unsigned.
        if let Some(codes) = &mut codes
            && info.element == Element::UInt8
            && site.info(site.output()).element.dtype().is_float()
        {
            let bytes = values + codes.zero_point as f32;
            values = bytes.greater(127.0).select(&bytes - 256.0, &bytes);
            (codes.zero_point, codes.limits) = (0, [-128, 127]);
        }
        Ok(Self { values: values.permute(order), codes, scales })
    }

    pub fn shape<const RANK: usize>(&self) -> [usize; RANK] {
        self.values.shape().try_into().expect("it was read with this rank")
    }

    /// Writes the layer. The scales are left to the caller.
    pub fn apply(
        self,
        site: &mut Site,
        mut settings: ProductSettings,
        bias: Option<Tensor>,
        x: Value,
    ) -> Value {
        if let Some(codes) = self.codes {
            let quantizer = quantizer_of_steps(codes, Scale::Number(1.0));
            settings.kernel.quantizer = Some(Arc::new(quantizer));
        }
        settings.has_bias = bias.is_some();
        let weights = [self.values].into_iter().chain(bias).collect();
        site.call_with(Op::Product(settings.into()), weights, self.codes.is_some(), x)
    }
}
