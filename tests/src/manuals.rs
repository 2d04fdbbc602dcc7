//! The Rust code in the manual, as doctests. `tests/suite/manual.rs` fails if a page is missing here.

#[doc = include_str!("../../README.md")]
struct Readme;

#[doc = include_str!("../../docs/checkpoints.md")]
struct Checkpoints;

#[doc = include_str!("../../docs/coming-from-larq.md")]
struct ComingFromLarq;

#[doc = include_str!("../../docs/custom-loops.md")]
struct CustomLoops;

#[doc = include_str!("../../docs/data.md")]
struct Data;

#[doc = include_str!("../../docs/deployment.md")]
struct Deployment;

#[doc = include_str!("../../docs/distributed.md")]
struct Distributed;

#[doc = include_str!("../../docs/getting-started.md")]
struct GettingStarted;

#[doc = include_str!("../../docs/gpu.md")]
struct Gpu;

#[doc = include_str!("../../docs/importing.md")]
struct Importing;

#[doc = include_str!("../../docs/layers.md")]
struct Layers;

#[doc = include_str!("../../docs/parity.md")]
struct Parity;

#[doc = include_str!("../../docs/recipes.md")]
struct Recipes;

#[doc = include_str!("../../docs/sequences.md")]
struct Sequences;

#[doc = include_str!("../../docs/tensors.md")]
struct Tensors;

#[doc = include_str!("../../docs/training.md")]
struct Training;

#[doc = include_str!("../../docs/transformers.md")]
struct Transformers;

/// A layer cannot run without a mode, nor a training step on shared variables.
///
/// ```compile_fail,E0061
/// use bitgrad::prelude::*;
/// fn without_a_mode(net: &Dense, x: &Tensor) -> Tensor {
///     net.forward(x)
/// }
/// ```
///
/// ```compile_fail,E0599
/// use bitgrad::prelude::*;
/// fn outside_a_step(net: &Dense, x: &Tensor) -> Tensor {
///     net.forward(&Cx::default(), x)
/// }
/// ```
///
/// ```compile_fail,E0308
/// use bitgrad::prelude::*;
/// fn training_on_shared_vars(train: &mut Step, vars: &Vars, batch: &[Tensor]) {
///     train.run(vars, batch);
/// }
/// ```
///
/// A `Cx` has no constructor, cannot be built from its fields, and cannot leave its step.
///
/// ```compile_fail,E0599
/// let cx = bitgrad::Cx::new();
/// ```
///
/// ```compile_fail,E0451
/// fn retrained(cx: bitgrad::Cx) -> bitgrad::Cx {
///     bitgrad::Cx { training: true, ..cx }
/// }
/// ```
///
/// ```compile_fail,E0521
/// let kept = std::sync::Mutex::new(None::<&bitgrad::Cx>);
/// let step = bitgrad::Step::new(|cx, []| {
///     *kept.lock().unwrap() = Some(cx);
///     []
/// });
/// ```
///
/// `fit` needs the `Vars` to itself.
///
/// ```compile_fail,E0308
/// use bitgrad::{data::Batches, prelude::*};
/// fn train(mut trainer: Trainer, vars: &Vars, batches: &Batches) {
///     trainer.fit(vars, batches, 1);
/// }
/// ```
///
/// An optimizer's rule cannot be reached without the checks of `update`.
///
/// ```compile_fail,E0308
/// use bitgrad::prelude::*;
/// fn unchecked(adam: &Adam, cx: &Cx, gradients: &bitgrad::Gradients) {
///     adam.apply(cx, gradients);
/// }
/// ```
struct WhatMustNotCompile;
