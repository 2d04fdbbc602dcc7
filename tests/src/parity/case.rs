//! One row of a table, and the training step that it stands for.

use std::sync::Arc;

use bitgrad::prelude::*;

type Forward = Box<dyn Fn(&Cx, &[Tensor]) -> Tensor + Send + Sync>;
type Build<T> = Box<dyn Fn(&mut Vars) -> T + Send + Sync>;

/// A function, and the inputs to try it on.
pub struct Case {
    /// It names the function or type that it covers.
    pub name: String,
    /// What it is tried on.
    pub samples: Vec<Sample>,
    pub(super) differentiable: bool,
    pub(super) exportable: bool,
    forward: Build<Forward>,
    optimizer: Option<Build<Box<dyn Optimizer>>>,
}

/// One set of inputs. Each float among them becomes a parameter.
pub struct Sample {
    pub(super) inputs: Vec<Tensor>,
    pub(super) expected: Option<Tensor>,
    /// Enough work to be split among threads, and so too much for the reference kernels.
    pub(super) large: bool,
}

/// A case on one sample, ready to run.
pub(super) struct Trial {
    /// Returns the function's result, and then each gradient.
    pub step: Step<'static>,
    pub vars: Vars,
    pub batch: Vec<Tensor>,
}

impl Case {
    /// A function of `N` tensors.
    pub fn op<const N: usize>(
        name: impl Into<String>,
        function: impl Fn(&[Tensor; N]) -> Tensor + Send + Sync + 'static,
    ) -> Self {
        let function = Arc::new(function);
        Self::model(name, move |_| {
            let function = function.clone();
            move |_: &Cx, inputs: &[Tensor; N]| function(inputs)
        })
    }

    /// A function that makes variables of its own, or needs the step's context.
    pub fn model<const N: usize, F>(
        name: impl Into<String>,
        build: impl Fn(Scope) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Fn(&Cx, &[Tensor; N]) -> Tensor + Send + Sync + 'static,
    {
        let forward = Box::new(move |vars: &mut Vars| -> Forward {
            let function = build(vars.scope("model"));
            Box::new(move |cx, inputs| {
                function(cx, inputs.try_into().expect("a sample has N inputs"))
            })
        });
        Self {
            name: name.into(),
            samples: Vec::new(),
            differentiable: true,
            exportable: true,
            forward,
            optimizer: None,
        }
    }

    /// A layer.
    pub fn layer<L: Layer + 'static>(
        name: impl Into<String>,
        build: impl Fn(Scope) -> L + Send + Sync + 'static,
    ) -> Self {
        Self::model(name, move |scope| {
            let layer = build(scope);
            move |cx: &Cx, [x]: &[Tensor; 1]| layer.forward(cx, x)
        })
    }

    /// Updates the parameters after each step.
    #[must_use]
    pub fn optimized<O: Optimizer + 'static>(self, build: fn(&mut Vars, &[Var]) -> O) -> Self {
        let update = move |vars: &mut Vars| -> Box<dyn Optimizer> {
            let params = vars.params("");
            Box::new(build(vars, &params))
        };
        Self { optimizer: Some(Box::new(update)), ..self }
    }

    /// Also tries it on these inputs.
    #[must_use]
    pub fn on(self, inputs: impl Into<Vec<Tensor>>) -> Self {
        self.sample(inputs.into(), None, false)
    }

    /// Also tries it on these inputs, for which it must give `expected`.
    #[must_use]
    pub fn gives(self, inputs: impl Into<Vec<Tensor>>, expected: impl Into<Tensor>) -> Self {
        self.sample(inputs.into(), Some(expected.into()), false)
    }

    /// Also tries it on inputs that several threads will share.
    #[must_use]
    pub fn on_large(self, inputs: impl Into<Vec<Tensor>>) -> Self {
        self.sample(inputs.into(), None, true)
    }

    /// Says that no gradient passes it, so that asking for one must be an error.
    #[must_use]
    pub fn without_gradient(self) -> Self {
        Self { differentiable: false, ..self }
    }

    /// Says that it has an op for training alone, so that exporting it must be an error.
    #[must_use]
    pub fn without_export(self) -> Self {
        Self { exportable: false, ..self }
    }

    fn sample(mut self, inputs: Vec<Tensor>, expected: Option<Tensor>, large: bool) -> Self {
        self.samples.push(Sample { inputs, expected, large });
        self
    }

    /// Makes the function's variables.
    pub(super) fn forward(&self, vars: &mut Vars) -> Forward {
        let forward = (self.forward)(vars);
        // Zeros and ones, as biases and scales start with, would hide a term that a rule forgets.
        for (seed, param) in (0..).zip(vars.params("model")) {
            let moved = vars.get(&param).map(|value| value + normal(param.shape(), seed) / 8.0);
            moved.and_then(|moved| vars.set(&param, &moved)).expect("the value fits");
        }
        forward
    }

    pub(super) fn trial(&self, sample: &Sample, precision: Precision, gradients: bool) -> Trial {
        let mut vars = Vars::new(Device::cpu(), 7);
        let mut scope = vars.scope("input");
        let mut param = |(position, input): (usize, &Tensor)| {
            let is_float = input.dtype().is_float();
            is_float.then(|| scope.var(position, input.shape()).value(input).param())
        };
        let floats: Vec<Option<Var>> = sample.inputs.iter().enumerate().map(&mut param).collect();
        let forward = self.forward(&mut vars);
        let optimizer = self.optimizer.as_ref().map(|build| build(&mut vars));
        let params = vars.params("");

        let step = Step::new_variadic(move |cx, batch| {
            let read = |(param, input): (&Option<Var>, &Tensor)| match param {
                Some(param) => cx.read(param).cast(cx.dtype()),
                None => input.clone(),
            };
            let result = forward(cx, &floats.iter().zip(batch).map(read).collect::<Vec<_>>());
            if !gradients {
                return vec![result];
            }
            let gradients = cx.gradients(&weighted_sum(&result), &params);
            optimizer.iter().for_each(|optimizer| optimizer.update(cx, &gradients));
            [result].into_iter().chain(gradients.iter().map(|(_, dx)| dx.clone())).collect()
        });
        let scale = (precision == Precision::F16).then(|| LossScale::fixed(4.0));
        let step = step.precision(precision).loss_scale(scale);
        Trial { step, vars, batch: sample.inputs.clone() }
    }
}

/// A loss whose gradient differs from element to element, so that no mix-up among them can hide.
pub(super) fn weighted_sum(result: &Tensor) -> Tensor {
    (result.cast(DType::F32) * between(result.shape(), -1.0, 1.0)).sum(..)
}

/// A tensor of these values.
pub fn tensor<T: Into<f64> + Copy>(shape: impl AsRef<[usize]>, values: &[T]) -> Tensor {
    let values: Vec<f32> = values.iter().map(|&value| value.into() as f32).collect();
    Tensor::new(&values, shape).expect("the values fill the shape")
}

/// Normal values, the same for the same shape and seed.
pub fn normal(shape: impl AsRef<[usize]>, seed: u64) -> Tensor {
    Tensor::random_normal(shape, seed)
}

/// Uniform values, the same for the same arguments.
pub fn between(shape: impl AsRef<[usize]>, low: f32, high: f32) -> Tensor {
    Tensor::random_uniform(shape, low.to_bits().into()) * (high - low) + low
}

/// `i32` positions below `size`.
pub fn positions(shape: impl AsRef<[usize]>, size: usize) -> Tensor {
    between(shape, 0.0, size as f32).cast(DType::I32).minimum(size as i32 - 1)
}

/// Packed signs with a straight-through gradient.
pub fn signs(x: &Tensor) -> Tensor {
    bitgrad::custom_vjp(
        [x],
        |[x]| (x.cast(DType::Bit), [x.abs().less_equal(1.0)]),
        |dy, [near_zero]| [near_zero.select(dy, 0.0)],
    )
    .with_surrogate(|| x.clamp(-1.0, 1.0))
}
