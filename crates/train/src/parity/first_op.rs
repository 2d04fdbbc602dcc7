//! Finds where a compiled step first parts from the eager one.
//!
//! The trace as it was captured is held against what the closure does now, and then the graph that
//! the passes made is held against that trace.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use bitgrad_autograd::internal::{self, Execution, Origin, Source, Trace};
use bitgrad_autograd::{Result, Step, Tensor, Vars};
use bitgrad_ir::{Graph, Node, Op, Value};

use super::difference;
use super::values::{self, Values};

/// One op of an eager pass.
pub(super) struct Applied {
    pub origin: Origin,
    pub op: Op,
    pub operands: Vec<Tensor>,
    pub results: Vec<Tensor>,
}

/// Every op of an eager pass, in order.
pub(super) fn observe<Mode>(
    step: &Step<'_, Mode>,
    vars: &Vars,
    batch: &[Tensor],
) -> Result<Vec<Applied>> {
    let log = Arc::new(Mutex::new(Vec::new()));
    let shared = log.clone();
    let observer = move |origin: &Origin, op: &Op, operands: &[Tensor], results: &[Tensor]| {
        let (origin, op) = (origin.clone(), op.clone());
        let applied = Applied { origin, op, operands: operands.into(), results: results.into() };
        shared.lock().unwrap_or_else(PoisonError::into_inner).push(applied);
    };
    internal::pass(step, vars, batch, Execution::Observed(Arc::new(observer)))?;
    Ok(std::mem::take(&mut *log.lock().unwrap_or_else(PoisonError::into_inner)))
}

/// A sentence about the first op that differs, and where that op is.
pub(super) fn find<Mode>(
    step: &mut Step<'_, Mode>,
    vars: &Vars,
    batch: &[Tensor],
) -> Result<Option<(String, Origin)>> {
    let compiled = internal::compiled(step, vars, batch)?;
    let (trace, optimized) = (&compiled.trace, compiled.executable.plan().graph());
    let inputs = values::inputs(trace, vars, batch)?;
    let run =
        |node: &Node, operands: &[Tensor]| internal::run_op(vars.device(), &node.op, operands);
    let captured = values::evaluate(trace, &trace.graph, inputs.clone(), run)?;
    if let Some(found) = stale(trace, &captured, &observe(step, vars, batch)?) {
        return Ok(Some(found));
    }

    let rewritten = values::evaluate(trace, optimized, inputs, run)?;
    let differs = |value: Value, tensor: &Tensor| {
        Some((value, difference::in_bits(tensor, captured.get(&value)?)?))
    };
    let mut results = optimized.nodes().iter().flat_map(|node| &node.results);
    let Some(mut first) = results.find_map(|&value| differs(value, &rewritten[&value])) else {
        return Ok(None);
    };
    // A fused node keeps its inner values to itself, unless they are made outputs.
    for inner in fused_into(&trace.graph, first.0, &rewritten) {
        let mut graph = trace.graph.clone();
        graph.output(inner);
        (compiled.passes)(&mut graph);
        let outputs = values::execute(trace, graph, vars, batch)?;
        if let Some(earlier) = outputs.last().and_then(|output| differs(inner, output)) {
            first = earlier;
            break;
        }
    }
    Ok(values::producer(&trace.graph, first.0).map(|node| {
        let name = node.op.name();
        let cause = format!("The first op that differs is `{name}`, once it is fused: {}", first.1);
        (cause, trace.origins[node.tag as usize].clone())
    }))
}

/// The first op that the closure no longer applies as it did when it was captured.
fn stale(trace: &Trace, captured: &Values, eager: &[Applied]) -> Option<(String, Origin)> {
    const ADVICE: &str = "A replay does not run the closure: pass what changes as an input, \
                          keep it in `Vars`, or use `cx.scheduled`";
    trace.graph.nodes().iter().zip(eager).find_map(|(node, now)| {
        let name = now.op.name();
        let how = if node.op != now.op {
            format!("the trace has another op here, `{}`", node.op.name())
        } else {
            node.operands.iter().zip(&now.operands).find_map(|(value, operand)| {
                let difference = difference::in_bits(&captured[value], operand)?;
                let input = trace.graph.inputs().iter().position(|input| input == value);
                let what = match input.map(|input| &trace.sources[input]) {
                    Some(Source::Constant(_)) => "a captured value is stale",
                    _ => "the trace gives it another operand",
                };
                Some(format!("{what}: {difference}"))
            })?
        };
        Some((
            format!("The first op that differs is `{name}`: {how}. {ADVICE}"),
            now.origin.clone(),
        ))
    })
}

/// The values behind `value` that only the node that computes it ever holds, earliest first.
fn fused_into(graph: &Graph, value: Value, stored: &Values) -> Vec<Value> {
    let mut inner = HashSet::from([value]);
    for node in graph.nodes().iter().rev() {
        if node.results.iter().any(|result| inner.contains(result)) {
            inner.extend(node.operands.iter().filter(|operand| !stored.contains_key(operand)));
        }
    }
    let mut inner: Vec<Value> = inner.into_iter().filter(|&other| other != value).collect();
    inner.sort_unstable();
    inner
}
