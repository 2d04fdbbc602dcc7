//! From a layer's description to its variables and its function.

use std::sync::Arc;

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, DType, Scope, Tensor};
use bitgrad_layers::Layer as _;
use bitgrad_layers::internal::{LayerKind, ProductSettings};
use bitgrad_layers::layers::{Dropout, PRelu};

use super::program::Function;
use super::{custom, math, movement, norm, scan, sequence};
use crate::graph::{Layer, Noise, Op, Rules, quantizer_variables};

#[derive(Clone)]
pub(super) struct Built {
    pub function: Function,
    /// What a call that is fixed to inference runs, if training is different.
    pub in_inference: Option<Function>,
}

/// Whether [`build`] needs the shape of its operand, which takes a trace to find.
pub(super) fn needs_input_shape(op: &Op) -> bool {
    match op {
        Op::Product(settings) => settings.shape.kind == LayerKind::Local,
        Op::LayerNorm { .. } => op.weights().is_empty(),
        Op::Quantize(quantizer) => !quantizer_variables(&**quantizer).is_empty(),
        _ => false,
    }
}

/// Makes the variables that [`Op::weights`] lists. The caller gives them their values.
pub(super) fn build(mut scope: Scope<'_>, layer: &Layer, input_shape: &[usize]) -> Built {
    let (values, trainable) = (layer.weights.iter().map(|(_, value)| value), layer.trainable);
    let first = || &layer.weights[0].1;
    let mut in_inference = None;
    let function = match layer.op.clone() {
        Op::Product(settings) => {
            let settings = ProductSettings { trainable, ..*settings };
            let product = completed(settings, values, input_shape).build(scope);
            unary(move |cx, x| product.forward(cx, x))
        }
        Op::BatchNorm { affine, axis, momentum, is_unbiased } => {
            let trained = norm::batch_norm(scope, first().elements(), affine, momentum, trainable);
            let along_axis = |norm| -> Function {
                Arc::new(move |cx, operands| match is_unbiased {
                    true => norm::unbiased(cx, &norm, &operands[0]),
                    false => norm::along(cx, &norm, &operands[0], operands.get(1), axis),
                })
            };
            in_inference = trainable.then(|| along_axis(trained.in_inference()));
            along_axis(trained)
        }
        Op::LayerNorm { affine, axes } => {
            let shape = layer.weights.first().map_or(input_shape, |(_, value)| value.dims());
            unary(norm::layer_norm(scope, shape, affine, axes, trainable))
        }
        Op::Standardize { axes, invert, statistics: Some(statistics) } => {
            unary(move |cx, x| norm::standardize(cx, x, &statistics, &axes, invert))
        }
        Op::Standardize { axes, invert, statistics: None } => {
            let state = |((name, _), value): (_, &Tensor)| scope.var(name, value.dims()).state();
            let vars: Vec<_> = layer.op.weights().into_iter().zip(values).map(state).collect();
            unary(move |cx, x| {
                norm::standardize(cx, x, &[cx.read(&vars[0]), cx.read(&vars[1])], &axes, invert)
            })
        }
        Op::PRelu(Rules { regularizer, constraint }) => {
            let builder = PRelu::builder(scope, first().dims()).trainable(trainable);
            let prelu = builder.alpha_regularizer(regularizer).alpha_constraint(constraint).build();
            unary(move |cx, x| prelu.forward(cx, x))
        }
        Op::LearnedLeakyRelu => {
            let alpha = scope.var("alpha", first().dims()).value(first()).param();
            unary(move |cx, x| x.greater(0.0).select(x, (x * cx.read(&alpha)).cast(x.dtype())))
        }
        Op::Bias => {
            let bias = scope.var("bias", first().dims()).value(first()).param();
            unary(move |cx, x| x + cx.read(&bias))
        }
        Op::Parameter => {
            let value = scope.var("value", first().dims()).value(first()).param();
            unary(move |cx, _| cx.read(&value))
        }
        Op::Embedding { shape, rules: Rules { regularizer, constraint } } => {
            let table = scope.var("embeddings", shape).value(first());
            let table = table.regularizer(regularizer).constraint(constraint);
            let table = if trainable { table.param() } else { table.state() };
            unary(move |cx, x| {
                cx.read(&table).gather(0, &x.detach().cast(DType::I32)).cast(cx.dtype())
            })
        }
        Op::Quantize(quantizer) => {
            let vars = quantizer.variables(scope, input_shape.last().copied().unwrap_or(1));
            unary(move |cx, x| {
                if trainable && cx.is_training() {
                    quantizer.observe(cx, &x.detach(), &vars);
                }
                let values: Vec<_> = vars.iter().map(|var| cx.read(var)).collect();
                quantizer.quantize(cx, x, &values).values().cast(cx.dtype())
            })
        }
        Op::Adopt(_) => unary(|_, x| x.clone()),
        Op::Sequence(op) => {
            let (function, fixed) = sequence::build(scope, op, layer);
            in_inference = fixed;
            function
        }
        Op::Scan(op) => scan::function(op),
        Op::QuantizedMatmul { quantizers, transposed } => {
            Arc::new(move |cx: &Cx, operands: &[Tensor]| {
                let [a, b] = [0, 1].map(|at| {
                    let codes = quantizers[at].quantize(cx, &operands[at], &[]);
                    if transposed[at] { codes.transpose(-1, -2) } else { codes }
                });
                a.matmul(&b).cast(cx.dtype())
            })
        }
        Op::Noise(noise) => {
            in_inference = Some(unary(|_, x| x.clone()));
            unary(move |cx, x| noisy(cx, x, noise))
        }
        Op::Penalty(regularizer) => unary(move |cx, x| {
            cx.add_penalty(&(regularizer.apply(x) / x.extent(0).max(1) as f64));
            x.clone()
        }),
        Op::Transformer(op) => super::transformer::build(scope, op, layer),
        Op::Custom(op) => {
            let [function, fixed] = custom::build(scope, &op, layer);
            in_inference = Some(fixed);
            function
        }
        Op::Math(op) => {
            Arc::new(move |cx: &Cx, operands: &[Tensor]| math::apply(cx, &op, operands))
        }
        Op::Movement(op) => {
            Arc::new(move |cx: &Cx, operands: &[Tensor]| movement::apply(cx, &op, operands))
        }
    };
    Built { function, in_inference }
}

fn unary(function: impl Fn(&Cx, &Tensor) -> Tensor + Send + Sync + 'static) -> Function {
    Arc::new(move |cx, operands| function(cx, &operands[0]))
}

fn completed<'a>(
    mut settings: ProductSettings,
    values: impl Iterator<Item = &'a Tensor>,
    input_shape: &[usize],
) -> ProductSettings {
    for ((_, weight), value) in settings.weights().zip(values) {
        weight.value = Some(value.clone());
    }
    let shape = &mut settings.shape;
    if shape.kind == LayerKind::Local {
        shape.inputs = input_shape.last().copied().unwrap_or(0);
        shape.input_size = Some(input_shape.get(1..=shape.rank).unwrap_or_default().into());
    }
    settings
}

fn noisy(cx: &Cx, x: &Tensor, noise: Noise) -> Tensor {
    let normal = |stddev: f32| (cx.random_normal(x.dims()) * stddev).cast(x.dtype());
    match noise {
        Noise::Dropout { rate, whole_channels: false } => Dropout::new(rate).forward(cx, x),
        Noise::Dropout { rate, whole_channels: true } => Dropout::spatial(rate).forward(cx, x),
        _ if !cx.is_training() => x.clone(),
        Noise::Additive { stddev } => x + normal(stddev),
        Noise::Multiplicative { stddev } => x * (normal(stddev) + 1.0),
    }
}
