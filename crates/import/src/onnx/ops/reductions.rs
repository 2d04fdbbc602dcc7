//! Ops that combine or compare the elements along some axes.

use bitgrad_autograd::Result;
use bitgrad_layers::layers::Activation;

use super::elementwise::{check_does_not_wrap, comparison};
use crate::graph::{Binary, Math, Movement, Reduction, Unary};
use crate::layout::{Kind, Size, View, Writer};
use crate::limits::{damaged, unsupported};
use crate::onnx::node::{Node, Operand, missing};

pub(super) fn reduce(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.input(0)?);
    let axes = match node.axes(1, x.rank())?.filter(|axes| !axes.is_empty()) {
        Some(axes) => axes,
        None if node.flag("noop_with_empty_axes", false) => Vec::new(),
        None => (0..x.rank()).collect(),
    };
    match node.op() {
        "ReduceMax" | "ReduceMin" => {}
        "ReduceSum" | "ReduceProd" | "ReduceL1" | "ReduceSumSquare" => check_does_not_wrap(&x)?,
        _ => drop(node.floats(0)?),
    }
    let result = match axes.iter().any(|&axis| x.known(axis) == Some(0)) {
        true => of_nothing(node, &x, &axes)?,
        false => of_elements(node, &x, &axes)?,
    };
    if node.flag("keepdims", true) { Ok(result) } else { w.squeeze(&result, &axes) }
}

/// A reduction over an axis without elements, which it keeps with size 1.
fn of_nothing(node: &Node, x: &View, axes: &[usize]) -> Result<View> {
    let number = match (node.op(), x.kind) {
        ("ReduceProd", _) | ("ReduceMin", Kind::Bool) => 1.0,
        ("ReduceMin", Kind::Float) => f32::INFINITY,
        ("ReduceMax" | "ReduceLogSum" | "ReduceLogSumExp", Kind::Float) => f32::NEG_INFINITY,
        ("ReduceMean", _) | ("ReduceMax" | "ReduceMin", Kind::Integer(_)) => {
            return Err(unsupported("an axis without elements is not supported"));
        }
        _ => 0.0,
    };
    let (w, mut shape) = (node.writer, x.shape.clone());
    axes.iter().for_each(|&axis| shape[axis] = Size::ONE);
    w.expand(&w.cast(&w.float(number), x.kind), &shape)
}

fn of_elements(node: &Node, x: &View, axes: &[usize]) -> Result<View> {
    let w = node.writer;
    let (unary, sum) = (
        |function, x: &View| w.map(Math::Unary(function), x),
        |x: &View| w.reduce(Reduction::Sum, x, axes),
    );
    let extreme = |reduction| {
        let numbers = if x.kind == Kind::Bool { w.cast(x, Kind::Float) } else { x.clone() };
        w.reduce(reduction, &numbers, axes).map(|result| w.cast(&result, x.kind))
    };
    Ok(match node.op() {
        "ReduceMax" => extreme(Reduction::Max)?,
        "ReduceMin" => extreme(Reduction::Min)?,
        "ReduceMean" => w.reduce(Reduction::Mean, x, axes)?,
        "ReduceProd" => w.reduce(Reduction::Product, x, axes)?,
        "ReduceSum" => sum(x)?,
        "ReduceL1" => sum(&unary(Unary::Abs, x))?,
        "ReduceSumSquare" => sum(&unary(Unary::Square, x))?,
        "ReduceL2" => unary(Unary::Sqrt, &sum(&unary(Unary::Square, x))?),
        "ReduceLogSum" => unary(Unary::Log, &sum(x)?),
        _ => {
            // An infinite peak would leave NaN.
            let peak = w.map(Movement::StopGradient, &extreme(Reduction::Max)?);
            let is_finite =
                comparison(w, Binary::Less, &unary(Unary::Abs, &peak), &w.float(f32::INFINITY))?;
            let peak = w.select(&is_finite, &peak, &w.float(0.0))?;
            let powers = w.map(Math::Activation(Activation::Exponential), &w.subtract(x, &peak)?);
            w.add(&unary(Unary::Log, &sum(&powers)?), &peak)?
        }
    })
}

pub(super) fn global_pool(node: &Node) -> Result<View> {
    let x = node.floats(0)?;
    let reduction = if node.op() == "GlobalMaxPool" { Reduction::Max } else { Reduction::Mean };
    node.writer.reduce(reduction, &x, &(2..x.rank()).collect::<Vec<_>>())
}

pub(super) fn arg_max(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.input(0)?);
    let (axis, smallest) = (x.axis(node.int("axis", 0))?, node.op() == "ArgMin");
    let positions = if node.flag("select_last_index", false) {
        let last = w.subtract(&w.scalar(&x.shape[axis])?, &w.integer(1))?;
        w.subtract(&last, &w.arg_max(&reversed(w, &x, axis)?, axis, smallest)?)?
    } else {
        w.arg_max(&x, axis, smallest)?
    };
    if node.flag("keepdims", true) { Ok(positions) } else { w.squeeze(&positions, &[axis]) }
}

pub(super) fn top_k(node: &Node) -> Result<Vec<Operand>> {
    let (w, x) = (node.writer, node.input(0)?);
    let (axis, descending) = (x.axis(node.int("axis", -1))?, node.flag("largest", true));
    let k = match node.attribute("k") {
        Some(_) => node.int("k", 0).into(),
        None => node.required_sizes(1)?.pop().ok_or_else(|| missing(1))?,
    };
    if k.known().is_some_and(|k| k < 0 || x.shape[axis].known().is_some_and(|len| k > len)) {
        return Err(damaged(format!("`k` does not fit axis {axis} of {}", Size::list(&x.shape))));
    }
    let positions = if k.is_one() {
        w.arg_max(&x, axis, !descending)?
    } else {
        let order = w.scan(|axis| Math::ArgSort { axis, descending }, &x, axis)?;
        w.slice(&order.with_kind(Kind::INDEX), axis, [&0i64.into(), &k], 1)?
    };
    Ok(vec![w.take_along(&x, axis, &positions)?.into(), positions.into()])
}

pub(super) fn cumulative_sum(node: &Node) -> Result<View> {
    let (w, x) = (node.writer, node.input(0)?);
    check_does_not_wrap(&x)?;
    let axis = x.axis(node.number(1)?.ok_or_else(|| missing(1))? as i64)?;
    let turned = |x: View| if node.flag("reverse", false) { reversed(w, &x, axis) } else { Ok(x) };
    let mut sums = w.scan(Math::CumSum, &turned(x)?, axis)?;
    if node.flag("exclusive", false) {
        let borders: Vec<_> = (0..sums.rank()).map(|at| (usize::from(at == axis), 0)).collect();
        sums = w.crop(&w.pad(&sums, &borders, Ok(0.0))?, axis, [0, 1])?;
    }
    turned(sums)
}

pub(super) fn reversed(w: &Writer, x: &View, axis: usize) -> Result<View> {
    w.slice(x, axis, [&(-1i64).into(), &i64::MIN.into()], -1)
}
