//! Looks at the values within a scan that runs eagerly.

use std::collections::HashMap;

use bitgrad_cpu::nan;
use bitgrad_ir::{Graph, Op, Origin, Type, passes};

use crate::internal::run_op;
use crate::session::{Session, stray_tensor};
use crate::step::is_within;
use crate::storage::Storage;
use crate::{DType, Device, Result, Tensor};

/// A graph of one op.
fn alone(op: &Op, operands: &[Type]) -> Result<Graph> {
    let mut graph = Graph::default();
    let inputs: Vec<_> = operands.iter().map(|&ty| graph.input(ty)).collect();
    graph.push(op.clone(), &inputs, 0)?.into_iter().for_each(|result| graph.output(result));
    Ok(graph)
}

/// Runs a scan with the probes of a compiled step, since no one sees what its body casts.
pub(crate) fn run_watching_for_nan(
    session: &Session,
    op: &Op,
    operands: &[&Tensor],
) -> Result<Vec<Storage>> {
    let types: Vec<Type> = operands.iter().map(|operand| operand.ty).collect();
    let mut graph = alone(op, &types)?;
    let (reaches, count) = (passes::reaches_cast_without_nan(&graph), graph.outputs().len());
    passes::probe_for_nan(&mut graph, &[]);
    let stored = operands.iter().map(|operand| operand.storage().ok_or_else(stray_tensor));
    let stored = stored.collect::<Result<Vec<_>>>()?;
    let mut results = session.device.run(&graph.nodes()[0].op, &types, &stored)?;
    let mut has_doubt = false;
    for probe in results.split_off(count) {
        has_doubt |= !nan::is_finite(DType::F32, probe.host()?);
    }
    for (operand, input) in operands.iter().zip(graph.inputs()) {
        has_doubt |= reaches[input.index()] && !is_within(nan::MODERATE, operand, session.device)?;
    }
    session.state().may_hide_nan |= has_doubt;
    Ok(results)
}

/// Sees one op of a scan: its origin if that is known, its position in the sequence if it is the body's,
/// its operands and its results.
type Look<'a> = &'a mut dyn FnMut(Option<&Origin>, Option<usize>, &Op, &[Tensor], &[Tensor]);

/// A scan's results, from its ops one by one.
pub fn run_step_by_step(
    device: Device,
    op: &Op,
    operands: &[Tensor],
    look: Look,
) -> Result<Vec<Tensor>> {
    let scan = alone(op, &operands.iter().map(|operand| operand.ty).collect::<Vec<_>>())?;
    let (graph, sites) = passes::unroll_scans(&scan)?;
    let mut values: HashMap<_, _> = graph.inputs().iter().copied().zip(operands.to_vec()).collect();
    let mut uses = graph.use_counts();
    for (node, site) in graph.nodes().iter().zip(sites) {
        let operands: Vec<Tensor> = node.operands.iter().map(|it| values[it].clone()).collect();
        let results = run_op(device, &node.op, &operands)?;
        let position = site.inside.map(|(position, _)| position);
        look(site.op(&scan).1, position, &node.op, &operands, &results);
        values.extend(node.results.iter().copied().zip(results));
        for operand in &node.operands {
            uses[operand.index()] -= 1;
            if uses[operand.index()] == 0 {
                values.remove(operand);
            }
        }
    }
    Ok(graph.outputs().iter().map(|output| values[output].clone()).collect())
}
