//! Hyperparameters that change as training goes on.
//!
//! A schedule counts its optimizer's updates, from 0. It is evaluated before each run of a step,
//! so a compiled step follows it without being traced again.

use std::f64::consts::PI;

/// A hyperparameter as a function of the number of updates so far.
///
/// An `f32` is a constant schedule. A closure is a schedule too:
///
/// ```
/// # use bitgrad_layers::schedules::*;
/// let inverse_time = |step: u64| 0.1 / (1.0 + step as f32);
/// assert_eq!(inverse_time.at(1), 0.05);
/// assert_eq!(Cosine::new(0.1, 100).warm_up(10).at(5), 0.05);
/// ```
pub trait Schedule: Send + Sync + 'static {
    /// The value for the update that follows `step` others.
    fn at(&self, step: u64) -> f32;

    /// Rises linearly from 0 to this schedule's first value over `steps`, and then starts it.
    fn warm_up(self, steps: u64) -> WarmUp<Self>
    where
        Self: Sized,
    {
        WarmUp { then: self, steps }
    }
}

impl Schedule for f32 {
    fn at(&self, _: u64) -> f32 {
        *self
    }
}

impl<F: Fn(u64) -> f32 + Send + Sync + 'static> Schedule for F {
    fn at(&self, step: u64) -> f32 {
        self(step)
    }
}

/// Half a cosine wave, from a first value down to 0, where it stays.
#[derive(Clone, Copy, Debug)]
pub struct Cosine(Linear);

impl Cosine {
    /// From `initial` to 0 over `steps`.
    pub fn new(initial: f32, steps: u64) -> Self {
        Self(Linear::new(initial, 0.0, steps))
    }

    /// Ends at `last`, not at 0.
    #[must_use]
    pub fn ending_at(self, last: f32) -> Self {
        Self(Linear { last, ..self.0 })
    }
}

impl Schedule for Cosine {
    fn at(&self, step: u64) -> f32 {
        self.0.blend((1.0 - (PI * self.0.progress(step)).cos()) / 2.0)
    }
}

/// A straight line between two values. It stays at the second.
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    initial: f32,
    last: f32,
    steps: u64,
}

impl Linear {
    /// From `initial` to `last` over `steps`.
    pub fn new(initial: f32, last: f32, steps: u64) -> Self {
        Self { initial, last, steps }
    }

    /// NaN for a schedule of no steps, which optimizers refuse.
    fn progress(&self, step: u64) -> f64 {
        step.min(self.steps) as f64 / self.steps as f64
    }

    fn blend(&self, share: f64) -> f32 {
        (f64::from(self.initial) * (1.0 - share) + f64::from(self.last) * share) as f32
    }
}

impl Schedule for Linear {
    fn at(&self, step: u64) -> f32 {
        self.blend(self.progress(step))
    }
}

/// A staircase: the value is multiplied by a factor at regular intervals.
#[derive(Clone, Copy, Debug)]
pub struct StepDecay {
    initial: f32,
    factor: f32,
    every: u64,
}

impl StepDecay {
    /// Starts at `initial`, and is multiplied by `factor` after each `every` steps.
    pub fn new(initial: f32, factor: f32, every: u64) -> Self {
        Self { initial, factor, every }
    }
}

impl Schedule for StepDecay {
    fn at(&self, step: u64) -> f32 {
        step.checked_div(self.every).map_or(f32::NAN, |stairs| {
            (f64::from(self.initial) * f64::from(self.factor).powf(stairs as f64)) as f32
        })
    }
}

/// What [`Schedule::warm_up`] returns.
#[derive(Clone, Copy, Debug)]
pub struct WarmUp<S> {
    then: S,
    steps: u64,
}

impl<S: Schedule> Schedule for WarmUp<S> {
    fn at(&self, step: u64) -> f32 {
        match step.checked_sub(self.steps) {
            Some(after) => self.then.at(after),
            None => Linear::new(0.0, self.then.at(0), self.steps).at(step),
        }
    }
}
