//! Differentiation of plain functions.

use std::sync::Arc;

use crate::accumulate::Share;
use crate::ambient::{self, Entered};
use crate::apply::fail;
use crate::session::{Execution, OpenSession, Session};
use crate::tape::Pullback;
use crate::{Device, Error, ErrorKind, Result, Tensor};

/// The value of a scalar function, and its gradient with respect to each input.
///
/// An input that the result does not depend on gets zeros. Calls nest, which gives higher
/// derivatives, and work inside a step. `function` may use tensors of the step or call around it.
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
    let call = match Call::begin(inputs) {
        Ok(call) => call,
        Err(error) => return failed(fail(inputs, error.context("grad"))),
    };
    let depth = call.deepen();
    let value = function(&call.inputs);
    drop(depth);
    if let Err(error) = call.check(&value).and_then(|()| check_scalar(&value)) {
        return failed(fail(&[&[&value], inputs].concat(), error.context("grad")));
    }
    let gradients = call.gradients(&value, value.full_like(1.0), &call.inputs);
    (value, gradients)
}

/// One call of `grad` or its kin, on the tape of the step or call around it if there is one.
pub(crate) struct Call {
    pub session: Arc<Session>,
    /// At places of their own on the tape, so that no other use of them counts.
    pub inputs: Vec<Tensor>,
    _scope: Entered,
    _own: Option<OpenSession>,
}

/// While it lives, one more gradient is waiting for the ops on a tape.
pub(crate) struct Depth<'a>(&'a Session);

impl Drop for Depth<'_> {
    fn drop(&mut self) {
        self.0.state().tape.depth -= 1;
    }
}

impl Call {
    #[track_caller]
    pub fn begin(inputs: &[&Tensor]) -> Result<Self> {
        inputs.iter().try_for_each(|input| check_float(input))?;
        let (session, own) = match Session::of(inputs.iter().copied())?.or_else(ambient::with_tape)
        {
            Some(outer) => (outer, None),
            None => {
                let device = Device::among(inputs.iter().map(|x| x.device));
                let own = Session::open(device, Execution::Eager, false);
                (own.0.clone(), Some(own))
            }
        };
        let mut watched = Vec::new();
        for input in inputs {
            let fresh = session.watch(input);
            if let (Some(slot), Some(outer)) = (fresh.slot, input.live_slot()) {
                let backward = Box::new(|dy: &Tensor, _: &[Tensor]| vec![dy.clone().into()]);
                let (targets, saved) = (vec![Some(outer)], Vec::new());
                session.add_pullback(slot, Pullback { targets, saved, backward, is_custom: false });
            }
            watched.push(fresh);
        }
        Ok(Self { inputs: watched, _scope: ambient::enter(&session), session, _own: own })
    }

    pub fn deepen(&self) -> Depth<'_> {
        self.session.state().tape.depth += 1;
        Depth(&self.session)
    }

    /// Whether a gradient can be taken of a function's value.
    pub fn check(&self, value: &Tensor) -> Result<()> {
        Session::of(self.inputs.iter().chain([value]))?;
        check_float(value)
    }

    /// Zeros where there is no path. They are on the tape if another gradient is waiting.
    #[track_caller]
    pub fn gradients(&self, value: &Tensor, seed: Tensor, inputs: &[Tensor]) -> Vec<Tensor> {
        let nested = self.session.state().tape.depth > 0;
        let slots: Vec<_> = inputs.iter().filter_map(|input| input.slot).collect();
        let or_zeros = |(gradient, input): (Option<Tensor>, &Tensor)| {
            gradient.unwrap_or_else(|| input.full_like(0.0))
        };
        let gradients = self.session.backward(value, seed, &slots, nested);
        gradients.into_iter().zip(inputs).map(or_zeros).collect()
    }
}

pub(crate) fn check_scalar(value: &Tensor) -> Result<()> {
    if value.ty.shape.elements() != 1 {
        let message =
            format!("expected a single value, but got {}; take its mean or sum", value.ty.shape);
        return Err(Error::new(ErrorKind::Shape, message));
    }
    check_float(value)
}

fn check_float(value: &Tensor) -> Result<()> {
    if !value.dtype().is_float() {
        return Err(Error::new(ErrorKind::DType, format!("{} has no gradient", value.ty)));
    }
    Ok(())
}

/// A function with a backward rule of your own: a surrogate, or one that saves less.
///
/// `forward` returns the result and the tensors to keep for `backward`, which turns the result's
/// gradient into one gradient per input. The result may be [codes](crate::DType::codes); its gradient is a float.
/// Both closures are written in ordinary ops, so they mean the same eager and compiled.
///
/// A second derivative is that of `backward`, and follows the kept tensors back through `forward`.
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
    let targets: Vec<_> = inputs.iter().map(|input| input.live_slot()).collect();
    // `forward` is taped only where the gradient may be differentiated in turn.
    let own = inputs.iter().find_map(|input| input.live_session());
    let taped = own.filter(|session| session.state().tape.depth > 1);
    let taped = taped.map(|session| (session, session.state().tape.end()));
    let (mut result, saved) =
        forward(&inputs.map(if taped.is_some() { Tensor::clone } else { Tensor::untaped }));
    let leaks = |slot| match (taped, result.live_session()) {
        (Some((session, start)), Some(other)) if Arc::ptr_eq(session, other) => {
            !session.state().tape.depends_only_on(slot, start, &targets)
        }
        _ => true,
    };
    if result.live_slot().is_some_and(leaks) {
        let message = "custom_vjp: the result depends on a tensor that needs a gradient but is not \
                       among the inputs; add it to them, or detach it";
        return fail(&[&result], Error::new(ErrorKind::NoGradient, message));
    }
    // BatchNorm's result is not worth a second product: whoever needs it again saves bits of it.
    (result.slot, result.rematerialization) = (None, None);
    result.lacks_history |= inputs.iter().any(|input| input.lacks_history);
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
    session
        .add_pullback(slot, Pullback { targets, saved: saved.to_vec(), backward, is_custom: true });
    result
}
