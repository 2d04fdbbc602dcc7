//! Ops that treat each element by itself.

use std::f32::consts::FRAC_2_PI;

use bitgrad_autograd::{DType, Error, Result};
use bitgrad_layers::layers::Activation;

use crate::graph::{Binary, FixedQuantizer, Math, Noise, Op, Rounding, Scale, Unary};
use crate::layout::{Kind, View, Writer};
use crate::limits::{damaged, unsupported};
use crate::onnx::node::{Node, Operand};
use crate::onnx::tensors;

pub(super) fn arithmetic(node: &Node) -> Result<View> {
    let (w, [a, b]) = (node.writer, pair(node)?);
    let kind = a.kind;
    let [a, b] = [a, b].map(|x| if kind == Kind::Float { x } else { w.cast(&x, Kind::INDEX) });
    let result = match node.op() {
        "Add" => w.add(&a, &b)?,
        "Sub" => w.as_log_softmax(&a, &b)?.map_or_else(|| w.subtract(&a, &b), Ok)?,
        "Mul" => w.multiply(&a, &b)?,
        _ if kind == Kind::Float => w.divide(&a, &b)?,
        // Integers are divided towards 0.
        _ => {
            let multiple = w.subtract(&a, &w.binary(Binary::Fmod, &a, &b)?)?;
            w.binary(Binary::FloorDivide, &multiple, &b)?
        }
    };
    match kind {
        Kind::Float | Kind::INDEX => Ok(result),
        // A result that is too large for `i32` is an error, and only a difference can be negative.
        Kind::Integer([0, i32::MAX]) if node.op() != "Sub" => Ok(result.with_kind(kind)),
        _ => wrapped(w, &result, kind),
    }
}

/// The low bits of integers, as a type of up to 16 bits has them.
fn wrapped(w: &Writer, x: &View, kind: Kind) -> Result<View> {
    let Kind::Integer([low, high @ ..=0xffff]) = kind else { return Err(wraps()) };
    let (x, levels) = (w.cast(x, Kind::INDEX), w.integer(high - low + 1));
    let rest = w.binary(Binary::Remainder, &x, &levels)?;
    let is_beyond = comparison(w, Binary::Greater, &rest, &w.integer(high))?;
    Ok(w.cast(&w.select(&is_beyond, &w.subtract(&rest, &levels)?, &rest)?, kind))
}

pub(super) fn variadic(node: &Node) -> Result<View> {
    let (w, all) = (node.writer, node.all()?);
    let function = match node.op() {
        "Max" => Binary::Maximum,
        "Min" => Binary::Minimum,
        _ => node.floats(0).map(|_| Binary::Add)?,
    };
    // PyTorch's newer exporter writes a clamp as these two, unless it optimizes.
    if let [x, bound] = &all[..]
        && function != Binary::Add
        && (x.kind, bound.rank()) == (Kind::Float, 0)
        && w.number(bound)?.is_some_and(f64::is_finite)
    {
        let bound = Some(check_alike(bound, x)?.clone());
        let bounds = if function == Binary::Maximum { [bound, None] } else { [None, bound] };
        return clipped(w, x.clone(), bounds);
    }
    let combine = |result: View, x: &View| {
        let combined = w.binary(function, &result, check_alike(x, &all[0])?)?;
        let can_tie = function != Binary::Add && x.kind == Kind::Float;
        if !(can_tie && w.follows_data(&result) && w.follows_data(x)) {
            return Ok(combined);
        }
        // As in PyTorch, each side of a tie gets half of the gradient.
        let both = w.binary(Binary::Add, &combined, &w.binary(function, x, &result)?)?;
        let mean = w.binary(Binary::Multiply, &both, &w.float(0.5))?;
        w.binary(Binary::StraightThrough, &combined, &mean)
    };
    let result = all[1..].iter().try_fold(all[0].clone(), combine)?;
    if node.op() == "Mean" { w.divide(&result, &w.float(all.len() as f32)) } else { Ok(result) }
}

pub(super) fn pow(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.input(0)?);
    let exponent = w.cast(&node.input(1)?, Kind::Float);
    if x.kind != Kind::Float {
        return whole_power(w, &x, &exponent);
    }
    match w.number(&exponent)? {
        Some(0.5) => Ok(w.map(Math::Unary(Unary::Sqrt), &x).with_rank(exponent.rank())),
        // A whole power is a chain of products, whose length follows the exponent's digits.
        Some(number @ -64.0..=64.0) => {
            Ok(w.map(Math::Pow(number as f32), &x).with_rank(exponent.rank()))
        }
        _ => w.binary(Binary::Pow, &x, &exponent),
    }
}

/// By products, which are exact or an error.
fn whole_power(w: &Writer, x: &View, exponent: &View) -> Result<View> {
    check_does_not_wrap(x)?;
    let count = w.number(exponent)?.filter(|it| (0.0..32.0).contains(it) && it.fract() == 0.0);
    let count = count.ok_or_else(|| {
        unsupported("integers take one constant exponent, from 0 to 31; cast them to floats")
    })?;
    let ones = w.expand(&w.integer(1), &x.with_rank(exponent.rank()).shape)?;
    (0..count as usize).try_fold(ones, |power, _| w.multiply(&power, x))
}

pub(super) fn modulo(node: &Node) -> Result<View> {
    let [a, b] = pair(node)?;
    let function = if node.flag("fmod", false) { Binary::Fmod } else { Binary::Remainder };
    node.writer.binary(function, &a, &b)
}

pub(super) fn of_numbers(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.input(0)?);
    check_does_not_wrap(&x)?;
    Ok(match node.op() {
        "Abs" => w.map(Math::Unary(Unary::Abs), &x),
        "Neg" => w.map(Math::Unary(Unary::Negate), &x),
        _ if x.kind == Kind::Float => w.sign(&x)?,
        _ => w.map(Math::Unary(Unary::Sign), &x),
    })
}

pub(super) fn of_floats(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.floats(0)?);
    let unary = |function| w.map(Math::Unary(function), &x);
    let of = |activation, x: &View| w.map(Math::Activation(activation), x);
    let times = |x: &View, factor| w.multiply(x, &w.float(factor));
    let plus = |x: &View, term| w.add(x, &w.float(term));
    let ramp = |slope, middle| {
        clamped(w, plus(&times(&x, slope)?, middle)?, [0.0, 1.0].map(|end| Some(w.float(end))))
    };
    let alpha = |default| node.float("alpha", default);
    Ok(match node.op() {
        "Ceil" => unary(Unary::Ceil),
        "Cos" => unary(Unary::Cos),
        "Erf" => unary(Unary::Erf),
        "Floor" => unary(Unary::Floor),
        "Log" => unary(Unary::Log),
        "Reciprocal" => unary(Unary::Reciprocal),
        "Round" => w.round(&x)?,
        "Sin" => unary(Unary::Sin),
        "Tan" => w.divide(&unary(Unary::Sin), &unary(Unary::Cos))?,
        "Sqrt" => unary(Unary::Sqrt),
        "Exp" => of(Activation::Exponential, &x),
        "Mish" => of(Activation::Mish, &x),
        "Relu" => w.narrowed(&x, [0.0, f64::INFINITY])?.unwrap_or_else(|| of(Activation::Relu, &x)),
        "Sigmoid" => of(Activation::Sigmoid, &x),
        "Softplus" => of(Activation::Softplus, &x),
        "Softsign" => of(Activation::Softsign, &x),
        "Tanh" => of(Activation::Tanh, &x),
        "Elu" => of(Activation::Elu(alpha(1.0)), &x),
        "LeakyRelu" => of(Activation::LeakyRelu(alpha(0.01)), &x),
        "ThresholdedRelu" => w.map(Math::Threshold(alpha(1.0)), &x),
        "Celu" => {
            times(&of(Activation::Elu(1.0), &w.divide(&x, &w.float(alpha(1.0)))?), alpha(1.0))?
        }
        "Selu" => {
            times(&of(Activation::Elu(alpha(1.673_263_2)), &x), node.float("gamma", 1.050_701))?
        }
        "Swish" => w.multiply(&x, &of(Activation::Sigmoid, &times(&x, alpha(1.0))?))?,
        "HardSigmoid" => ramp(alpha(0.2), node.float("beta", 0.5))?,
        "HardSwish" => w.multiply(&x, &ramp(1.0 / 6.0, 0.5)?)?,
        "Gelu" if node.text("approximate") == "tanh" => {
            let cubic = w.add(&x, &times(&w.map(Math::Pow(3.0), &x), 0.044_715)?)?;
            let gate = plus(&of(Activation::Tanh, &times(&cubic, FRAC_2_PI.sqrt())?), 1.0)?;
            w.multiply(&times(&x, 0.5)?, &gate)?
        }
        _ => of(Activation::Gelu, &x),
    })
}

pub(super) fn prelu(node: &Node) -> Result<View> {
    let (w, x, slopes) = (node.writer, node.floats(0)?, node.floats(1)?);
    if node.opset < 7 && !slopes.is_scalar() {
        return Err(unsupported("before opset 7, only one slope is supported"));
    }
    if let Some(result) = w.prelu(&x, &slopes)? {
        return Ok(result);
    }
    let is_sloped = comparison(w, Binary::LessEqual, &x, &w.float(0.0))?;
    w.select(&is_sloped, &w.multiply(&x, &slopes)?, &x)
}

pub(super) fn clip(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.input(0)?);
    let bound = |name, at| match node.attribute(name) {
        Some(_) => Ok(Some(w.float(node.float(name, 0.0)))),
        None => node.optional(at),
    };
    clipped(w, x, [bound("min", 1)?, bound("max", 2)?])
}

/// Codes stay codes.
fn clipped(w: &Writer, x: View, [low, high]: [Option<View>; 2]) -> Result<View> {
    let number = |bound: &Option<View>, default| match bound {
        Some(bound) => w.number(bound),
        None => Ok(Some(default)),
    };
    let numbers = number(&low, f64::NEG_INFINITY)?.zip(number(&high, f64::INFINITY)?);
    if let Some(bounds) = numbers
        && let Some(narrowed) = w.narrowed(&x, bounds.into())?
    {
        return Ok(narrowed);
    }
    clamped(w, x, [low, high])
}

/// The first operand wins a tie, so the slope at a bound is 0, as in PyTorch.
fn clamped(w: &Writer, x: View, [low, high]: [Option<View>; 2]) -> Result<View> {
    let limited = |x: View, (function, bound): (Binary, Option<View>)| {
        bound.map_or(Ok(x.clone()), |bound| w.binary(function, check_alike(&bound, &x)?, &x))
    };
    [(Binary::Maximum, low), (Binary::Minimum, high)].into_iter().try_fold(x, limited)
}

pub(super) fn compare(node: &Node) -> Result<View> {
    let [a, b] = pair(node)?;
    let function = match node.op() {
        "Equal" => Binary::Equal,
        "Greater" => Binary::Greater,
        "GreaterOrEqual" => Binary::GreaterEqual,
        "Less" => Binary::Less,
        _ => Binary::LessEqual,
    };
    comparison(node.writer, function, &a, &b)
}

pub(super) fn logic(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, condition(node)?);
    let function = match node.op() {
        "Not" => return Ok(w.map(Math::Unary(Unary::Not), &x)),
        "And" => Binary::And,
        "Or" => Binary::Or,
        _ => Binary::NotEqual,
    };
    comparison(w, function, &x, check_alike(&node.input(1)?, &x)?)
}

pub(super) fn is_nan(node: &Node) -> Result<View> {
    let x = node.floats(0)?;
    comparison(node.writer, Binary::NotEqual, &x, &x)
}

pub(super) fn is_infinite(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.floats(0)?);
    // Nothing equals NaN.
    let is = |name, end| {
        comparison(
            w,
            Binary::Equal,
            &x,
            &w.float(if node.flag(name, true) { end } else { f32::NAN }),
        )
    };
    let ends = [is("detect_negative", f32::NEG_INFINITY)?, is("detect_positive", f32::INFINITY)?];
    comparison(w, Binary::Or, &ends[0], &ends[1])
}

pub(super) fn select(node: &Node) -> Result<View> {
    let (yes, no) = (node.input(1)?, node.input(2)?);
    node.writer.select(&condition(node)?, &yes, check_alike(&no, &yes)?)
}

pub(super) fn cast(node: &Node) -> Result<View> {
    let (w, x, to) = (node.writer, node.input(0)?, node.int("to", 0));
    let kind = if node.op() == "Cast" { tensors::kind(to)? } else { node.input(1)?.kind };
    let result = match (x.kind, kind) {
        (Kind::Bool, Kind::Float) => w.select(&x, &w.float(1.0), &w.float(0.0))?,
        (Kind::Integer([least, most]), Kind::Integer([low, high]))
            if least < low || most > high =>
        {
            wrapped(w, &x, kind)?
        }
        (Kind::Float, Kind::Integer([_, ..=15])) => {
            return Err(unsupported("floats cannot be cast to 4 bits; use `QuantizeLinear`"));
        }
        (Kind::Float, Kind::Integer(limits)) if kind.dtype() == DType::F32 => {
            let whole = FixedQuantizer::linear(Scale::Number(1.0), 0, limits, Rounding::ToZero);
            w.quantize_alike(&x, whole).with_kind(kind)
        }
        _ => w.cast(&x, kind),
    };
    let rounded = |dtype| w.map(Math::Cast(DType::F32), &w.map(Math::Cast(dtype), &result));
    Ok(node.rounding.map_or_else(|| result.clone(), rounded))
}

/// It drops in training, whatever mode the model was exported in.
pub(super) fn dropout(node: &Node) -> Result<Vec<Operand>> {
    let (w, x) = (node.writer, node.floats(0)?);
    let rate = node
        .optional(1)?
        .map_or(Ok(Some(node.float("ratio", 0.5).into())), |rate| w.number(&rate))?;
    if node.number(2)?.is_some_and(|is_training| is_training != 0.0) && rate != Some(0.0) {
        return Err(unsupported(
            "it would drop in prediction too; call `model.eval()` before exporting",
        ));
    }
    let mask = w.expand(&w.cast(&w.integer(1), Kind::Bool), &x.shape)?;
    let dropped = match rate {
        Some(rate) if 0.0 < rate && rate < 1.0 && w.follows_data(&x) => {
            w.map(Op::Noise(Noise::Dropout { rate: rate as f32, whole_channels: false }), &x)
        }
        _ => x,
    };
    Ok(vec![dropped.into(), mask.into()])
}

pub(super) fn comparison(w: &Writer, function: Binary, a: &View, b: &View) -> Result<View> {
    w.zip(Math::Binary(function), &[a, b], Kind::Bool)
}

/// Sums and products of narrow or unsigned integers would have to wrap around.
pub(super) fn check_does_not_wrap(x: &View) -> Result<()> {
    matches!(x.kind, Kind::Float | Kind::INDEX).then_some(()).ok_or_else(wraps)
}

pub(super) fn check_alike<'a>(x: &'a View, other: &View) -> Result<&'a View> {
    (x.kind == other.kind).then_some(x).ok_or_else(|| damaged("its inputs differ in type"))
}

fn wraps() -> Error {
    unsupported("integers of this type are not supported; compute in int32, int64 or floats")
}

fn pair(node: &Node) -> Result<[View; 2]> {
    let (a, b) = (node.input(0)?, node.input(1)?);
    check_alike(&a, &b)?;
    Ok([a, b])
}

fn condition(node: &Node) -> Result<View> {
    Some(node.input(0)?)
        .filter(|x| x.kind == Kind::Bool)
        .ok_or_else(|| damaged("input 0 must be Boolean"))
}
