//! Keras's initializers.

use bitgrad_cpu::distribution::Standard;

use crate::random::{draw, seed_for};
use crate::{DType, Error, ErrorKind, Result, Tensor};

/// The standard deviation of a unit normal that is cut off at 2.
const TRUNCATED_STD: f32 = 0.879_625_7;

/// How a variable gets its first value. The names and formulas are Keras's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Initializer {
    /// All 0.
    Zeros,
    /// All 1.
    Ones,
    /// One value everywhere.
    Constant(f32),
    /// Uniform between two limits.
    RandomUniform(f32, f32),
    /// Normal, with a mean and a standard deviation.
    RandomNormal(f32, f32),
    /// As `RandomNormal`, but never beyond two standard deviations.
    TruncatedNormal(f32, f32),
    /// A variance of the scale over the fan.
    VarianceScaling(f32, Fan, Distribution),
    /// `VarianceScaling(1.0, Fan::Average, Distribution::Uniform)`, the default of kernels.
    GlorotUniform,
    /// `VarianceScaling(1.0, Fan::Average, Distribution::TruncatedNormal)`.
    GlorotNormal,
    /// `VarianceScaling(2.0, Fan::In, Distribution::Uniform)`.
    HeUniform,
    /// `VarianceScaling(2.0, Fan::In, Distribution::TruncatedNormal)`.
    HeNormal,
    /// `VarianceScaling(1.0, Fan::In, Distribution::Uniform)`.
    LecunUniform,
    /// `VarianceScaling(1.0, Fan::In, Distribution::TruncatedNormal)`.
    LecunNormal,
    /// A gain times a random matrix with orthonormal rows or columns. All axes but the last count as rows.
    Orthogonal(f32),
    /// A gain times the identity matrix.
    Identity(f32),
}

/// The count that [`Initializer::VarianceScaling`] divides by, for `[taps.., in, out]` weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fan {
    /// Taps times `in`.
    In,
    /// Taps times `out`.
    Out,
    /// The mean of the two.
    Average,
}

/// What [`Initializer::VarianceScaling`] draws from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Distribution {
    /// Uniform around 0.
    Uniform,
    /// Normal.
    Normal,
    /// Normal, cut off at two standard deviations and widened to make up for it.
    TruncatedNormal,
}

impl Initializer {
    /// An `f32` tensor. The same seed gives the same bits on every device.
    ///
    /// # Errors
    /// If the shape is too large, or is no matrix where one is needed.
    pub fn draw(self, shape: impl AsRef<[usize]>, seed: u64) -> Result<Tensor> {
        self.draw_for("bitgrad/draw", shape.as_ref(), seed)
    }

    /// Under one seed, the draws for different paths are independent of each other and of a step's.
    pub(crate) fn draw_for(self, path: &str, shape: &[usize], seed: u64) -> Result<Tensor> {
        self.sample(shape, seed_for(seed, path))
    }

    fn sample(self, shape: &[usize], seed: u64) -> Result<Tensor> {
        use {Distribution::*, Fan::*};
        let scaled = |scale, fan, distribution| {
            Self::VarianceScaling(scale, fan, distribution).sample(shape, seed)
        };
        match self {
            // Pages that nothing has written take no memory, and a restored slot's never are.
            Self::Zeros => Tensor::filled::<f32>(shape, |_| {}),
            Self::Ones => Self::Constant(1.0).sample(shape, seed),
            Self::Constant(value) => Tensor::filled::<f32>(shape, |values| values.fill(value)),
            Self::RandomUniform(low, high) => {
                draw(Standard::Uniform, [high - low, low], shape, seed)
            }
            Self::RandomNormal(mean, std) => draw(Standard::Normal, [std, mean], shape, seed),
            Self::TruncatedNormal(mean, std) => {
                draw(Standard::TruncatedNormal, [std, mean], shape, seed)
            }
            Self::VarianceScaling(scale, fan, distribution) => {
                let std = (scale / fan.of(shape).max(1.0)).sqrt();
                let limit = std * 3f32.sqrt();
                let plain = match distribution {
                    Uniform => Self::RandomUniform(-limit, limit),
                    Normal => Self::RandomNormal(0.0, std),
                    TruncatedNormal => Self::TruncatedNormal(0.0, std / TRUNCATED_STD),
                };
                plain.sample(shape, seed)
            }
            Self::GlorotUniform => scaled(1.0, Average, Uniform),
            Self::GlorotNormal => scaled(1.0, Average, TruncatedNormal),
            Self::HeUniform => scaled(2.0, In, Uniform),
            Self::HeNormal => scaled(2.0, In, TruncatedNormal),
            Self::LecunUniform => scaled(1.0, In, Uniform),
            Self::LecunNormal => scaled(1.0, In, TruncatedNormal),
            Self::Orthogonal(gain) if shape.len() >= 2 => Ok(orthogonal(shape, seed)? * gain),
            Self::Identity(gain) if shape.len() == 2 => Tensor::filled::<f32>(shape, |values| {
                values.fill(0.0 * gain);
                (0..shape[0].min(shape[1])).for_each(|at| values[at * shape[1] + at] = gain);
            }),
            Self::Orthogonal(_) | Self::Identity(_) => {
                Err(Error::new(ErrorKind::Shape, format!("{self:?} needs a matrix, not {shape:?}")))
            }
        }
    }
}

impl Fan {
    fn of(self, shape: &[usize]) -> f32 {
        let (inputs, outputs) = match *shape {
            [] => (1.0, 1.0),
            [size] => (size as f32, size as f32),
            [ref taps @ .., inputs, outputs] => {
                let taps: f32 = taps.iter().map(|&size| size as f32).product();
                (taps * inputs as f32, taps * outputs as f32)
            }
        };
        match self {
            Self::In => inputs,
            Self::Out => outputs,
            Self::Average => (inputs + outputs) / 2.0,
        }
    }
}

/// Gram-Schmidt on normal vectors, along the shorter side.
fn orthogonal(shape: &[usize], seed: u64) -> Result<Tensor> {
    let normal = Initializer::RandomNormal(0.0, 1.0).sample(shape, seed)?;
    let (rows, columns) = (normal.ty.shape.rows(), normal.ty.shape.columns());
    let (count, len) = (rows.min(columns), rows.max(columns));
    let mut values = normal.to_vec::<f64>();
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    for next in 0..count {
        let (done, rest) = values.split_at_mut(next * len);
        let vector = &mut rest[..len];
        for earlier in done.chunks(len) {
            let overlap = dot(earlier, vector);
            vector.iter_mut().zip(earlier).for_each(|(value, along)| *value -= overlap * along);
        }
        let norm = dot(vector, vector).sqrt();
        vector.iter_mut().for_each(|value| *value /= norm);
    }
    let matrix = Tensor::new(&values, [count, len])?.cast(DType::F32);
    Ok(if rows > columns { matrix.transpose(0, 1) } else { matrix }.reshape(shape))
}
