//! The quantizer of formats that store their quantization parameters.

use std::sync::Arc;

use bitgrad_autograd::{Cx, DType, Tensor};
use bitgrad_layers::internal::wide;
use bitgrad_layers::quantizers::{Quantized, Quantizer};

/// Gives `(code - zero_point) * scale`, with a straight-through gradient. It learns nothing.
#[derive(Clone, Debug)]
pub(crate) struct FixedQuantizer {
    pub encoder: Encoder,
    pub zero_point: f64,
    pub scale: Scale,
    /// The slope of the codes everywhere, if the file states one. Otherwise the encoder has its own.
    pub slope: Option<Scale>,
    /// Whether all this applies to `tanh(x)`, as for the weights of DoReFa.
    pub takes_tanh: bool,
}

/// Passes the gradient to every weight, as Brevitas does. The scale is fixed, and the largest weights
/// start on the last code, so one that had no gradient beyond it would soon be stuck there for good.
#[derive(Debug)]
struct KernelQuantizer(FixedQuantizer);

/// How a float becomes a code.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a layer has only a few")]
pub(crate) enum Encoder {
    /// -1 below 0, and +1 from there on.
    Sign,
    /// `clamp(round(x / step + before) + after, low, high)`, where `after` is whole. As in Brevitas
    /// and PyTorch, the gradient stops where the clamp changes the code.
    Round { step: Scale, before: f32, rounding: Rounding, after: i32, low: i32, high: i32 },
    /// How many of these `x` reaches. Each broadcasts to it, and there is at least one.
    Thresholds(Vec<Tensor>),
}

/// A tensor broadcasts to what is quantized. A kernel has its output channels last by then, so one
/// scale for each of them is a vector.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a layer has only a few")]
pub(crate) enum Scale {
    Number(f32),
    Tensor(Tensor),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rounding {
    TiesToEven,
    TiesAway,
    TiesToZero,
    Floor,
    Ceil,
    AwayFromZero,
    ToZero,
}

impl FixedQuantizer {
    /// `±scale`.
    pub fn signs(scale: Scale) -> Self {
        Self { encoder: Encoder::Sign, zero_point: 0.0, scale, slope: None, takes_tanh: false }
    }

    /// The codes `clamp(round(x / scale) + zero_point, low, high)`, as in TFLite and ONNX.
    pub fn linear(
        scale: Scale,
        zero_point: i32,
        [low, high]: [i32; 2],
        rounding: Rounding,
    ) -> Self {
        let (step, after) = (scale.clone(), zero_point);
        let encoder = Encoder::Round { step, before: 0.0, rounding, after, low, high };
        Self { encoder, zero_point: zero_point.into(), scale, slope: None, takes_tanh: false }
    }

    /// As the quantizer of a kernel, whose variable holds the latent weights.
    pub fn for_kernel(self) -> Arc<dyn Quantizer> {
        match self.encoder {
            Encoder::Round { .. } => Arc::new(KernelQuantizer(self)),
            Encoder::Sign | Encoder::Thresholds(_) => Arc::new(self),
        }
    }

    /// The tensors that broadcast to what it quantizes.
    pub fn tensors(&mut self) -> Vec<&mut Tensor> {
        let mut tensors = match &mut self.encoder {
            Encoder::Round { step: Scale::Tensor(step), .. } => vec![step],
            Encoder::Thresholds(thresholds) => thresholds.iter_mut().collect(),
            Encoder::Sign | Encoder::Round { .. } => Vec::new(),
        };
        for scale in [&mut self.scale].into_iter().chain(&mut self.slope) {
            if let Scale::Tensor(scale) = scale {
                tensors.push(scale);
            }
        }
        tensors
    }

    /// With this slope everywhere, in the values that the codes stand for.
    pub fn with_slope(self, slope: f32) -> Self {
        let slope = match &self.scale {
            Scale::Number(scale) => Scale::Number(slope / scale),
            Scale::Tensor(scale) => Scale::Tensor(scale.equal(0.0).select(0.0, slope / scale)),
        };
        Self { slope: Some(slope), ..self }
    }

    /// The codes, with the zero point and the scale that give them their values.
    fn quantized(&self, x: &Tensor, saturates: bool) -> Quantized {
        let x = &if self.takes_tanh { wide(x).tanh() } else { x.clone() };
        let (codes, own) = self.encoder.encode(x, saturates);
        let surrogate = match &self.slope {
            None => own,
            Some(Scale::Number(1.0)) => x.clone(),
            Some(Scale::Number(slope)) => wide(x) * *slope,
            Some(Scale::Tensor(slope)) => wide(x) * slope,
        };
        let [low, high] = self.encoder.limits();
        let (quantized, zero_point) = match self.encoder {
            Encoder::Sign => (Quantized::signs(&codes, &surrogate), self.zero_point),
            // Two levels lie half a step to either side of their middle.
            _ if high - low == 1.0 => {
                let middle = low + 0.5;
                let signs = Quantized::signs(&(codes - middle), &((surrogate - middle) * 2.0));
                (signs.scaled(0.5), (self.zero_point - middle) * 2.0)
            }
            _ => (Quantized::integers(self.bits(), &codes, &surrogate), self.zero_point),
        };
        let quantized = quantized.with_offset(-zero_point as f32);
        match &self.scale {
            Scale::Number(scale) => quantized.scaled(*scale),
            Scale::Tensor(scale) => quantized.scaled(scale),
        }
    }
}

impl Scale {
    /// A number, if all its elements are one, and that can be divided by.
    pub fn of(tensor: Tensor) -> Self {
        match tensor.to_vec::<f32>()[..] {
            [first, ref rest @ ..] if first.is_normal() && rest.iter().all(|&own| own == first) => {
                Self::Number(first)
            }
            _ => Self::Tensor(tensor),
        }
    }
}

impl Encoder {
    /// The least and the greatest code.
    pub fn limits(&self) -> [f64; 2] {
        match self {
            Self::Sign => [-1.0, 1.0],
            Self::Round { low, high, .. } => [f64::from(*low), f64::from(*high)],
            Self::Thresholds(thresholds) => [0.0, thresholds.len() as f64],
        }
    }

    /// The codes, and the function whose gradient they take. For signs, any floats of their sign.
    /// Unless it `saturates`, a rounding has a gradient beyond its range too.
    fn encode(&self, x: &Tensor, saturates: bool) -> (Tensor, Tensor) {
        let [low, high] = self.limits();
        let plus = |x: Tensor, term: f64| if term == 0.0 { x } else { x + term };
        match self {
            Self::Sign => (x.clone(), clipped(x, low, high)),
            Self::Round { step, before, rounding, after, .. } => {
                let level = match step {
                    Scale::Number(1.0) => wide(x),
                    Scale::Number(step) => wide(x) / *step,
                    Scale::Tensor(step) => wide(x) / step,
                };
                let (level, after) = (plus(level, f64::from(*before)), f64::from(*after));
                let rounded = plus(rounding.of(&level.detach()), after);
                let (codes, level) = (rounded.clamp(low, high), plus(level, after));
                let surrogate =
                    if saturates { codes.equal(&rounded).select(level, &codes) } else { level };
                (codes, surrogate)
            }
            Self::Thresholds(thresholds) => {
                let reached = thresholds.iter().map(|at| x.greater_equal(at).cast(DType::F32));
                let codes = reached.reduce(|count, one| count + one).expect("there is one");
                // A line through the middle of the first and the last step.
                let (first, last) = (&thresholds[0], &thresholds[thresholds.len() - 1]);
                let span = last - first;
                let slope = span.greater(0.0).select(1.0 / &span * (high - 1.0), 0.5);
                (codes, clipped(&((wide(x) - first) * slope + 0.5), low, high))
            }
        }
    }
}

impl Quantizer for FixedQuantizer {
    fn bits(&self) -> u32 {
        match (&self.encoder, self.encoder.limits()) {
            (Encoder::Sign, _) => 1,
            (_, [low, high]) => (high - low + 1.0).log2().ceil().max(1.0) as u32,
        }
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        self.quantized(x, true)
    }

    fn is_per_output_channel(&self) -> bool {
        true
    }

    /// Only the latent weights of signs may be clipped without changing a code.
    fn constraint(&self) -> Option<bitgrad_autograd::Constraint> {
        matches!(self.encoder, Encoder::Sign).then(|| bitgrad_autograd::Constraint::clip(1.0))
    }
}

impl Quantizer for KernelQuantizer {
    fn bits(&self) -> u32 {
        self.0.bits()
    }

    fn quantize(&self, _: &Cx, x: &Tensor, _: &[Tensor]) -> Quantized {
        self.0.quantized(x, false)
    }

    fn is_per_output_channel(&self) -> bool {
        true
    }
}

impl Rounding {
    pub fn of(self, x: &Tensor) -> Tensor {
        let signed = |magnitude: Tensor| x.less(0.0).select(-&magnitude, &magnitude);
        // Adding a half first would itself round, just below a tie.
        let is_tie = || (x - x.round()).abs().equal(0.5);
        match self {
            Self::TiesToEven => x.round(),
            Self::TiesAway => is_tie().select(Self::AwayFromZero.of(x), x.round()),
            Self::TiesToZero => is_tie().select(Self::ToZero.of(x), x.round()),
            Self::Floor => x.floor(),
            Self::Ceil => x.ceil(),
            Self::AwayFromZero => signed(x.abs().ceil()),
            Self::ToZero => signed(x.abs().floor()),
        }
    }
}

/// `x` clamped, keeping one bit of each element for the backward pass.
fn clipped(x: &Tensor, low: f64, high: f64) -> Tensor {
    let fixed = x.detach();
    let clamped = fixed.clamp(low, high);
    clamped.equal(&fixed).select(x, &clamped)
}
