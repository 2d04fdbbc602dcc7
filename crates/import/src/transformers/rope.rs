//! The frequencies of rotary positions, and the ways of stretching them to a longer context.

use std::f32::consts::TAU;

use bitgrad_autograd::Result;
use bitgrad_layers::layers::Rotary;

use super::fields::{Fields, unsupported};
use crate::limits::damaged;

pub(super) struct Rope {
    theta: f32,
    /// What the frequencies are divided by.
    factor: f32,
    /// Llama 3 leaves alone the pairs that turn often within the original context. These are that
    /// context, and the turns from which, and up to which, a pair is partly slowed.
    blend: Option<[f32; 3]>,
}

impl Rope {
    /// Before transformers 5, `rope_theta` and `rope_scaling` stood for `rope_parameters`.
    pub fn of(config: Fields, default_theta: f64) -> Result<Self> {
        let own = config.part("rope_scaling")?.or(config.part("rope_parameters")?);
        let own = own.unwrap_or(Fields(&serde_json::Value::Null));
        let either = |name, default| own.number(name, config.number(name, default)?);
        let positive = |name, default| match either(name, default)? as f32 {
            number if number > 0.0 => Ok(number),
            _ => Err(damaged(format!("`{name}` must be given, and above 0"))),
        };
        if either("partial_rotary_factor", 1.0)? != 1.0 {
            return Err(unsupported("a `partial_rotary_factor`".into(), "heads that turn whole"));
        }
        let theta = positive("rope_theta", default_theta)?;
        let (factor, blend) = match own.text("rope_type", own.text("type", "default")?)? {
            "default" => (1.0, None),
            "linear" => (positive("factor", 0.0)?, None),
            "llama3" => {
                let longest = config.number("max_position_embeddings", 2048.0)?;
                let context = positive("original_max_position_embeddings", longest)?;
                let [low, high] =
                    [positive("low_freq_factor", 0.0)?, positive("high_freq_factor", 0.0)?];
                (positive("factor", 0.0)?, Some([context, low, high]))
            }
            other => {
                return Err(unsupported(
                    format!("the `rope_type` {other:?}"),
                    "default, linear and llama3",
                ));
            }
        };
        Ok(Self { theta, factor, blend })
    }

    pub fn rotary(&self, head_width: usize) -> Result<Rotary> {
        let stretched = |frequency: f32| {
            let Some([context, low, high]) = self.blend else { return frequency / self.factor };
            match context / (TAU / frequency) {
                turns if turns < low => frequency / self.factor,
                turns if turns > high => frequency,
                turns => {
                    let share = (turns - low) / (high - low);
                    (1.0 - share) * frequency / self.factor + share * frequency
                }
            }
        };
        let frequencies = Rotary::new(self.theta).frequencies(head_width);
        let frequencies: Vec<f32> = frequencies.into_iter().map(stretched).collect();
        if !frequencies.iter().all(|frequency| frequency.is_finite()) {
            return Err(damaged("the rotary positions of config.json have no finite frequencies"));
        }
        Ok(Rotary::with_frequencies(&frequencies))
    }
}
