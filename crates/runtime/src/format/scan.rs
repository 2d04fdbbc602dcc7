//! A scan's attributes: its layout, and then its body's nodes, each as a file's own would be.

use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;

use bitgrad_ir::{Enumeration, Graph, HAS_SCANS, Op, Scan, ScanLayout, Shape, Type, Value};

use super::ops::{self, Tag, misfit};
use crate::Error;

/// `None` if the body has an op that no file can hold.
pub(super) fn encode(scan: &Scan) -> Option<Vec<usize>> {
    let (body, ScanLayout { carried, sequences, stacked, reverse }) = (scan.body(), scan.layout());
    let mut numbers = vec![0; body.value_count()];
    let results = body.nodes().iter().flat_map(|node| &node.results);
    body.inputs().iter().chain(results).zip(0..).for_each(|(it, at)| numbers[it.index()] = at);
    let numbered = |values: &[Value]| values.iter().map(|it| numbers[it.index()]).collect();
    let list = |items: Vec<usize>| [items.len()].into_iter().chain(items);

    let mut attributes = vec![usize::from(*reverse), *carried];
    attributes.extend(list(sequences.clone()).chain(list(stacked.clone())));
    attributes.extend(list(numbered(body.outputs())));
    for node in body.nodes() {
        let (tag, own) = ops::encode(&node.op)?;
        attributes.extend([tag].into_iter().chain(list(own)).chain(list(numbered(&node.operands))));
    }
    Some(attributes)
}

pub(super) fn decode(attributes: &[usize], operands: &[Type]) -> Result<Op, Error> {
    if !HAS_SCANS {
        return Err(bitgrad_cpu::Fault::MissingFeature("scan").into());
    }
    let &[reverse @ (0 | 1), carried, ref rest @ ..] = attributes else { return Err(misfit()) };
    let mut rest = rest;
    let (sequences, stacked, outputs) = (list(&mut rest)?, list(&mut rest)?, list(&mut rest)?);

    let (mut body, mut values) = (Graph::default(), Vec::new());
    for (position, &(mut ty)) in operands.iter().enumerate() {
        if let Some(&axis) = position.checked_sub(carried).and_then(|it| sequences.get(it)) {
            let (front, [_, back @ ..]) = ty.shape.split_at(axis.min(ty.shape.rank())) else {
                return Err(misfit());
            };
            ty.shape = Shape::join(&[front, back])?;
        }
        values.push(body.input(ty));
    }
    let named = |values: &[Value], numbers: &[usize]| -> Result<Vec<Value>, Error> {
        numbers.iter().map(|&number| values.get(number).copied().ok_or_else(misfit)).collect()
    };
    while let Some(&tag) = rest.split_off_first() {
        // Refused here, since a file could otherwise nest scans until the stack is full.
        require!(Format: tag != Tag::Scan.code(), "the model is damaged: a scan holds another");
        let (own, operands) = (list(&mut rest)?, named(&values, list(&mut rest)?)?);
        let op = ops::decode(tag, own, &body.types_of(&operands))?;
        values.extend(body.push(op, &operands, 0)?);
    }
    named(&values, outputs)?.into_iter().for_each(|output| body.output(output));
    let (sequences, stacked) = (sequences.to_vec(), stacked.to_vec());
    let layout = ScanLayout { carried, sequences, stacked, reverse: reverse == 1 };
    Ok(Op::Scan(Arc::new(Scan::new(body, layout, Vec::new())?)))
}

/// Takes a count, and that many numbers.
fn list<'a>(numbers: &mut &'a [usize]) -> Result<&'a [usize], Error> {
    let &count = numbers.split_off_first().ok_or_else(misfit)?;
    numbers.split_off(..count).ok_or_else(misfit)
}
