//! The codes and scales of one layer.

use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor, internal};
use bitgrad_cpu::Buffer;
use bitgrad_ir::{ProductKind, Type};

use super::histogram::Histogram;
use super::layers::{FloatLayer, product};
use super::probe::Source;

/// Weights leave out -128, so that their codes are symmetric.
const MAX_CODE: f64 = 127.0;

/// `x` is about `(code - zero_point) / inverse_scale`.
#[derive(Clone, Copy)]
pub(super) struct InputScale {
    /// `U8` or `I8`.
    pub dtype: DType,
    pub inverse_scale: f32,
    pub zero_point: u8,
}

impl InputScale {
    /// For a range that includes zero, and more.
    fn new(range: [f32; 2], may_shift: bool) -> Self {
        let [low, high] = range.map(f64::from);
        let inverse = |inverse: f64| inverse.min(f64::from(f32::MAX)) as f32;
        if low < 0.0 && !may_shift {
            let inverse_scale = inverse(MAX_CODE / high.max(-low));
            return Self { dtype: DType::I8, inverse_scale, zero_point: 0 };
        }
        let inverse_scale = inverse(f64::from(u8::MAX) / (high - low));
        let zero_point = (-low * f64::from(inverse_scale)).round() as u8;
        Self { dtype: DType::U8, inverse_scale, zero_point }
    }
}

pub(super) struct Quantized {
    /// `None` if all its inputs are codes already.
    pub input: Option<InputScale>,
    /// The samples that its range leaves out.
    pub outliers: usize,
    pub weights: Tensor,
    /// For each channel of the result, the step of its weights.
    steps: Vec<f64>,
    /// For each channel of the result, the sum of its weights' codes.
    sums: Vec<i64>,
}

impl Quantized {
    pub fn new(source: &Source, layer: &FloatLayer, seen: Option<&Histogram>) -> Result<Self> {
        let name = &layer.name;
        let product = product(&source.graph, &source.graph.nodes()[layer.nodes[0]]);
        let (ty, is_transposed) = (product.factors[1], product.kind == ProductKind::InputGrad);
        // The positions of a transposed convolution meet different taps, so that no one vector
        // could make up for a zero point.
        let scale = |range| InputScale::new(range, !is_transposed);
        let (mut input, mut outliers) = (None, 0);
        if let Some(seen) = seen {
            let step = |range| f64::from(scale(range).inverse_scale).recip();
            let (range, left_out) = seen.best_range(step).ok_or_else(|| {
                let message = format!(
                    "the layer {name:?} saw only zeros, which say nothing of its range; \
                     calibrate on samples that reach it, or keep it in float"
                );
                Error::new(ErrorKind::Usage, message)
            })?;
            (input, outliers) = (Some(scale(range)), left_out);
        }

        let bytes = source.constants.get(source.model, layer.weights).unwrap_or(&[]);
        let floats = internal::from_buffer(ty, Buffer::copy_of(bytes)?).cast(DType::F32);
        let floats = floats.to_vec::<f32>();
        if !floats.iter().all(|weight| weight.is_finite()) {
            let message = format!("a weight of the layer {name:?} is an infinity or NaN");
            return Err(Error::new(ErrorKind::NonFinite, message));
        }
        let (columns, [inputs, outputs]) = (ty.shape.columns(), product.dims.group_channels());
        let channel = |index: usize| match is_transposed {
            true => index % columns / outputs * inputs + index / columns % inputs,
            false => index % columns,
        };
        let mut steps = vec![0.0f64; product.sums.shape.columns()];
        for (index, &weight) in floats.iter().enumerate() {
            let step = &mut steps[channel(index)];
            *step = step.max(f64::from(weight.abs()) / MAX_CODE);
        }
        let (mut codes, mut sums) = (Buffer::zeroed(floats.len())?, vec![0; steps.len()]);
        for (index, (code, &weight)) in codes.iter_mut().zip(&floats).enumerate() {
            // A channel of zeros divides 0 by 0, and the cast makes that 0.
            let value = (f64::from(weight) / steps[channel(index)]).round() as i8;
            *code = value.cast_unsigned();
            sums[channel(index)] += i64::from(value);
        }
        let weights = internal::from_buffer(Type { dtype: DType::I8, ..ty }, codes);
        Ok(Self { input, outliers, weights, steps, sums })
    }

    /// What each channel's sum is multiplied by, and what is then added for the zero point.
    pub fn dequantization(&self, input: Option<InputScale>) -> (Vec<f32>, Option<Vec<f32>>) {
        let (inverse, zero_point) = input.map_or((1.0, 0), |it| (it.inverse_scale, it.zero_point));
        let scales: Vec<f32> =
            self.steps.iter().map(|step| (step / f64::from(inverse)) as f32).collect();
        // Rounded as the product's own sums are, so that an input of zeros gives zeros.
        let offset = |(scale, sum): (&f32, &i64)| -((i64::from(zero_point) * sum) as f32) * scale;
        let offsets =
            (zero_point != 0).then(|| scales.iter().zip(&self.sums).map(offset).collect());
        (scales, offsets)
    }
}
