//! Differentiation of plain functions.

use crate::accumulate::Share;
use crate::apply::fail;
use crate::session::{Execution, Session};
use crate::tape::Pullback;
use crate::{Device, Error, ErrorKind, Tensor};

/// The value of a scalar function, and its gradient with respect to each input.
///
/// An input that the result does not depend on gets zeros. Calls nest, which gives higher
/// derivatives, and work inside a step. If `function` uses tensors of the step or call around it,
/// at least one input must be such a tensor too.
///
/// ```
/// # use bitgrad_autograd::*;
/// let x = Tensor::from([1.0, 2.0, 3.0]);
/// let (y, [dx]) = grad(|[x]| x.square().sum(..), [&x]);
/// assert_eq!(y.item::<f32>(), 14.0);
/// assert_eq!(dx.to_vec::<f32>(), [2.0, 4.0, 6.0]);
/// ```
///
/// # Panics
/// Outside a step, if an input is not a float, the result is not a single float, or an op is
/// misused. Inside a step these fail the step.
#[track_caller]
pub fn grad<const N: usize>(
    function: impl FnOnce(&[Tensor; N]) -> Tensor,
    inputs: [&Tensor; N],
) -> (Tensor, [Tensor; N]) {
    let function = |inputs: &[Tensor]| function(inputs.try_into().expect("there are N inputs"));
    let (value, gradients) = grad_of_many(function, &inputs);
    (value, gradients.try_into().expect("there is one gradient per input"))
}

/// [`grad`], for a number of inputs that is known only at run time.
#[track_caller]
pub fn grad_of_many(
    function: impl FnOnce(&[Tensor]) -> Tensor,
    inputs: &[&Tensor],
) -> (Tensor, Vec<Tensor>) {
    let failed = |value: Tensor| (value, inputs.iter().map(|&x| x.clone()).collect());
    if let Some(input) = inputs.iter().find(|input| !input.dtype().is_float()) {
        let message = format!("grad: {} has no gradient", input.ty);
        return failed(fail(inputs, Error::new(ErrorKind::DType, message)));
    }
    let own;
    let session = match Session::of(inputs.iter().copied()) {
        Err(error) => return failed(fail(inputs, error.context("grad"))),
        Ok(Some(outer)) => outer,
        Ok(None) => {
            own = Session::open(
                Device::among(inputs.iter().map(|x| x.device)),
                Execution::Eager,
                false,
            );
            own.0.clone()
        }
    };
    let mut watched = Vec::new();
    for input in inputs {
        let fresh = session.watch(input);
        if let (Some(slot), Some(outer)) = (fresh.slot, input.live_slot()) {
            let backward = Box::new(|dy: &Tensor, _: &[Tensor]| vec![dy.clone().into()]);
            session.add_pullback(
                slot,
                Pullback {
                    targets: vec![Some(outer)],
                    saved: Vec::new(),
                    backward,
                    differentiable: true,
                },
            );
        }
        watched.push(fresh);
    }

    session.state().tape.depth += 1;
    let value = function(&watched);
    session.state().tape.depth -= 1;
    if let Err(error) =
        Session::of(watched.iter().chain([&value])).and_then(|_| check_scalar(&value))
    {
        return failed(fail(&[&[&value], inputs].concat(), error.context("grad")));
    }
    let nested = session.state().tape.depth > 0;
    let slots: Vec<_> = watched.iter().filter_map(|input| input.slot).collect();
    let gradients = session.backward(&value, value.full_like(1.0), &slots, nested);
    let or_zeros = |(gradient, input): (Option<Tensor>, &Tensor)| {
        gradient.unwrap_or_else(|| input.full_like(0.0))
    };
    (value, gradients.into_iter().zip(&watched).map(or_zeros).collect())
}

pub(crate) fn check_scalar(value: &Tensor) -> Result<(), Error> {
    if value.ty.shape.elements() != 1 {
        let message =
            format!("expected a single value, but got {}; take its mean or sum", value.ty.shape);
        return Err(Error::new(ErrorKind::Shape, message));
    }
    if !value.dtype().is_float() {
        return Err(Error::new(ErrorKind::DType, format!("{} has no gradient", value.ty)));
    }
    Ok(())
}

/// A function with a backward rule of your own: a surrogate, or one that saves less.
///
/// `forward` returns the result and the tensors to keep for `backward`, which turns the result's
/// gradient into one gradient per input. The result may be [codes](DType::codes); its gradient is a float.
/// Both closures are written in ordinary ops, so they mean the same eager and compiled.
///
/// ```
/// # use bitgrad_autograd::*;
/// let sign = |x: &Tensor| {
///     custom_vjp(
///         [x],
///         |[x]| (x.less(0.0).select(-1.0, x.full_like(1.0)), [x.abs().less_equal(1.0)]),
///         |dy, [near_zero]| [near_zero.select(dy, 0.0)],
///     )
/// };
/// let (_, [dx]) = grad(|[x]| sign(x).sum(..), [&Tensor::from([-2.0, 0.5])]);
/// assert_eq!(dx.to_vec::<f32>(), [0.0, 1.0]);
/// ```
#[track_caller]
pub fn custom_vjp<const N: usize, const S: usize>(
    inputs: [&Tensor; N],
    forward: impl FnOnce(&[Tensor; N]) -> (Tensor, [Tensor; S]),
    backward: impl Fn(&Tensor, &[Tensor; S]) -> [Tensor; N] + Send + Sync + 'static,
) -> Tensor {
    let (mut result, saved) = forward(&inputs.map(Tensor::untaped));
    // BatchNorm's result is not worth a second product: whoever needs it again saves bits of it.
    result.rematerialization = None;
    if result.live_slot().is_some() {
        let message = "custom_vjp: the result depends on a tensor that needs a gradient but is not \
                       among the inputs; add it to them, or detach it";
        return fail(&[&result], Error::new(ErrorKind::NoGradient, message));
    }
    let targets: Vec<_> = inputs.iter().map(|input| input.live_slot()).collect();
    let carries_gradient = result.dtype().is_float() || result.dtype().is_code();
    let session = match Session::of(inputs.into_iter().chain([&result])) {
        Ok(Some(session)) if carries_gradient && targets.iter().any(Option::is_some) => session,
        Ok(_) => return result,
        Err(error) => return fail(&inputs, error),
    };
    let result = session.watch(&result);
    let backward = Box::new(move |dy: &Tensor, saved: &[Tensor]| {
        backward(dy, saved.try_into().expect("the tape returns what was saved"))
            .map(Share::Dense)
            .into()
    });
    let slot = result.slot.expect("it was just watched");
    session.add_pullback(
        slot,
        Pullback { targets, saved: saved.to_vec(), backward, differentiable: false },
    );
    result
}
