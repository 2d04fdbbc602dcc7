//! The variables and functions of recurrent and attention layers.

use std::sync::Arc;

use bitgrad_autograd::internal::Extents;
use bitgrad_autograd::{Cx, Error, ErrorKind, Scope, Tensor, Var};
use bitgrad_layers::internal::{RecurrentSettings, without_dropout};
use bitgrad_layers::layers::Recurrent;

use super::attention;
use super::custom::without_mask;
use super::program::Function;
use crate::graph::{Attention, Layer, Rules, Sequence};

/// Its function, and that of a call which is fixed to inference, if it has dropout.
pub(super) fn build(
    mut scope: Scope<'_>,
    op: Sequence,
    layer: &Layer,
) -> (Function, Option<Function>) {
    let mut values = layer.weights.iter().map(|(_, value)| value);
    match op {
        Sequence::Recurrent { settings, with_states } => {
            let inputs = layer.weights[0].1.dims().first().copied().unwrap_or(0);
            let mut settings =
                RecurrentSettings { inputs, trainable: layer.trainable, ..*settings };
            for ((_, weight), value) in settings.weights().zip(values) {
                weight.value = Some(value.clone());
            }
            let has_dropout = settings.dropout > 0.0 || settings.recurrent_dropout > 0.0;
            let trained = settings.build(scope);
            let fixed = has_dropout.then(|| recurrence(without_dropout(&trained), with_states));
            (recurrence(trained, with_states), fixed)
        }
        Sequence::Projection { axes, kernel, bias } => {
            let mut var = |name, Rules { regularizer, constraint }| {
                let value = values.next().expect("a layer has the weights that its op lists");
                let var =
                    scope.var(name, value.dims()).regularizer(regularizer).constraint(constraint);
                if layer.trainable { var.param() } else { var.state() }
            };
            let (kernel, bias) = (var("kernel", kernel), bias.map(|rules| var("bias", rules)));
            (Arc::new(move |cx, x| projected(cx, &x[0], axes, &kernel, bias.as_ref())), None)
        }
        Sequence::Attention(op) => {
            let function = |op: Attention| -> Function {
                Arc::new(move |cx, operands| attention::apply(cx, &op, operands))
            };
            let fixed =
                (op.dropout > 0.0).then(|| function(Attention { dropout: 0.0, ..op.clone() }));
            (function(op), fixed)
        }
    }
}

fn recurrence(layer: Recurrent, with_states: bool) -> Function {
    Arc::new(move |cx, operands| {
        let (inputs, mask) = without_mask(operands);
        let result = layer.call(cx, &inputs[0], mask.as_ref(), &inputs[1..]);
        if !with_states {
            return result.output;
        }
        let as_steps = |x: &Tensor| if x.rank() == 3 { x.clone() } else { x.unsqueeze(1) };
        let steps: Vec<_> =
            [&result.output].into_iter().chain(&result.states).map(as_steps).collect();
        Tensor::concat(&steps, 1)
    })
}

fn projected(cx: &Cx, x: &Tensor, axes: usize, kernel: &Var, bias: Option<&Var>) -> Tensor {
    let (inputs, outputs) = kernel.shape().split_at_checked(axes).unwrap_or_default();
    let leading = x.dims().strip_suffix(inputs).filter(|_| !outputs.is_empty());
    let Some(leading) = leading.filter(|_| bias.is_none_or(|bias| bias.shape() == outputs)) else {
        let message =
            format!("the kernel {:?} does not fit its bias or {:?}", kernel.shape(), x.dims());
        return cx.fail(Error::new(ErrorKind::Shape, message));
    };
    let [rows, inputs, width] = [leading, inputs, outputs].map(|sizes| sizes.iter().product());
    let read = |var| cx.read(var).cast(cx.dtype());
    // As a convolution, which is what a dense layer is, so that its weights are packed once.
    let matrix = read(kernel).reshape([inputs, width]);
    let y = x.cast(cx.dtype()).reshape([rows, inputs]).conv(&matrix, &Default::default());
    bias.into_iter()
        .fold(y, |y, bias| y + read(bias).reshape([width]))
        .reshape([leading, outputs].concat())
}
