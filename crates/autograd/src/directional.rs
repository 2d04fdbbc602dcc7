//! Derivatives along a direction. Both come from two backward passes, so ops need no forward rules.

use crate::apply::fail;
use crate::grad::{Call, grad_of_many};
use crate::{Error, ErrorKind, Result, Tensor};

/// The value of a function, and its Jacobian times `tangents`: how the value changes when each input
/// moves along its tangent. The result may have any shape. Calls nest, as those of [`grad`](crate::grad) do.
///
/// ```
/// # use bitgrad_autograd::*;
/// let (x, v) = (Tensor::from([1.0, 2.0]), Tensor::from([1.0, 0.5]));
/// let (y, dy) = jvp(|[x]| x.square(), [&x], [&v]);
/// assert_eq!((y.to_vec::<f32>(), dy.to_vec::<f32>()), (vec![1.0, 4.0], vec![2.0, 2.0]));
/// ```
///
/// # Panics
/// Outside a step, if an input or the result is not a float, a tangent does not have its input's
/// shape, or an op is misused. Inside a step these fail the step.
#[track_caller]
pub fn jvp<const N: usize>(
    function: impl FnOnce(&[Tensor; N]) -> Tensor,
    inputs: [&Tensor; N],
    tangents: [&Tensor; N],
) -> (Tensor, Tensor) {
    let call = match check_tangents(&inputs, &tangents).and(Call::begin(&inputs)) {
        Ok(call) => call,
        Err(error) => return twice(fail(&inputs, error.context("jvp"))),
    };
    let depth = call.deepen();
    let value = function(call.inputs[..].try_into().expect("there are N inputs"));
    if let Err(error) = call.check(&value) {
        return twice(fail(&[&[&value], &inputs[..]].concat(), error.context("jvp")));
    }
    // The gradients are linear in their seed. The transpose of that map is the Jacobian.
    let seed = call.session.watch(&value.full_like(1.0));
    let gradients = call.gradients(&value, seed.clone(), &call.inputs);
    drop(depth);
    let along = dot(&gradients, &tangents);
    let change = call.gradients(&along, along.full_like(1.0), &[seed]).swap_remove(0);
    (value, change)
}

/// The value of a scalar function, and its Hessian times `tangents`: how the gradient of each input
/// changes when the inputs move along their tangents. The Hessian itself is never formed.
///
/// ```
/// # use bitgrad_autograd::*;
/// let (x, v) = (Tensor::from([1.0, 2.0]), Tensor::from([1.0, 0.5]));
/// let (_, [curvature]) = hvp(|[x]| x.pow(3.0).sum(..), [&x], [&v]);
/// assert_eq!(curvature.to_vec::<f32>(), [6.0, 6.0]);
/// ```
///
/// # Panics
/// As [`grad`](crate::grad) and [`jvp`] do.
#[track_caller]
pub fn hvp<const N: usize>(
    function: impl FnOnce(&[Tensor; N]) -> Tensor,
    inputs: [&Tensor; N],
    tangents: [&Tensor; N],
) -> (Tensor, [Tensor; N]) {
    let call = match check_tangents(&inputs, &tangents).and(Call::begin(&inputs)) {
        Ok(call) => call,
        Err(error) => return (fail(&inputs, error.context("hvp")), inputs.map(Tensor::clone)),
    };
    let function = |inputs: &[Tensor]| function(inputs.try_into().expect("there are N inputs"));
    let depth = call.deepen();
    let (value, gradients) = grad_of_many(function, &call.inputs.iter().collect::<Vec<_>>());
    drop(depth);
    let along = dot(&gradients, &tangents);
    let products = call.gradients(&along, along.full_like(1.0), &call.inputs);
    (value, products.try_into().expect("there is one gradient per input"))
}

fn check_tangents(inputs: &[&Tensor], tangents: &[&Tensor]) -> Result<()> {
    let misfit = inputs.iter().zip(tangents).find(|(x, tangent)| x.dims() != tangent.dims());
    misfit.map_or(Ok(()), |(x, tangent)| {
        let message = format!("the tangent {} does not fit its input, {}", tangent.ty, x.ty);
        Err(Error::new(ErrorKind::Shape, message))
    })
}

#[track_caller]
fn dot(gradients: &[Tensor], tangents: &[&Tensor]) -> Tensor {
    let mut total = Tensor::from(0.0);
    for (gradient, &tangent) in gradients.iter().zip(tangents) {
        total = (gradient.widened() * tangent).sum(..) + total;
    }
    total
}

fn twice(failed: Tensor) -> (Tensor, Tensor) {
    (failed.clone(), failed)
}
