//! Runs a graph's ops one by one, with signs and integers as floats that keep their NaNs, as in
//! Larq. A model that masks its NaNs is followed as far as the mask.

use alloc::vec::Vec;
use alloc::{format, vec};
use core::fmt;

use bitgrad_ir::passes::{Site, cast_without_nan, reaches_cast_without_nan, unroll_scans};
use bitgrad_ir::{
    Binary, DType, Error, ErrorKind, Fill, Graph, HAS_SCANS, Instruction, Node, Op, Output,
    Program, Type, Value,
};

use super::scan::{first_non_finite_sample, has_nan, is_finite, samples};
use crate::{Buffer, Cpu, Kernel};

/// About what the search keeps for each node of a scan that it has unrolled.
const NODE_BYTES: usize = 1024;

/// Where an infinity or NaN first appears.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Culprit {
    /// The op at this site makes it from finite operands.
    Node(Site),
    /// The graph's input at this position holds it.
    Input(usize),
}

/// A NaN that would have changed a result without showing in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HiddenNan {
    /// Where it came from.
    pub culprit: Culprit,
    /// The sample of the batch that has it.
    pub sample: Option<usize>,
}

impl HiddenNan {
    /// The error, given what the user calls the culprit.
    pub fn error(self, culprit: impl fmt::Display) -> Error {
        let (verb, position) = match self.culprit {
            Culprit::Node(site) => ("gives", site.inside.filter(|_| HAS_SCANS)),
            Culprit::Input(_) => ("holds", None),
        };
        let when = position.map(|(position, _)| format!(" at position {position} of a scan"));
        let when = when.unwrap_or_default();
        let advice = if self.sample.is_some() { ", or leave the sample out" } else { "" };
        let message = format_args!(
            "{culprit} {verb} an infinity or NaN{when}, which a quantized layer or a cast to integers \
             would hide; mask it in the model{advice}"
        );
        self.sample.into_iter().fold(Error::new(ErrorKind::NonFinite, message), Error::in_sample)
    }
}

/// Follows all that is not finite through an unfused graph. `batch` lists the inputs that hold
/// samples, `input` gives the bytes of any input, and `admit` may refuse an op's results for their
/// size.
pub fn find_hidden_nan<'a>(
    cpu: Cpu,
    graph: &Graph,
    batch: &[usize],
    input: &dyn Fn(usize) -> Result<&'a [u8], Error>,
    admit: &mut dyn FnMut(usize) -> Result<(), Error>,
) -> Result<Option<HiddenNan>, Error> {
    for node in graph.nodes().iter().filter(|_| HAS_SCANS) {
        if let Op::Scan(scan) = &node.op {
            let each = scan.body().nodes().len() + 2 * (node.operands.len() + node.results.len());
            let length = scan.length(&graph.types_of(&node.operands));
            admit(length.saturating_mul(each).saturating_mul(NODE_BYTES))?;
        }
    }
    let unrolled = if HAS_SCANS { Some(unroll_scans(graph)?) } else { None };
    let (graph, sites) =
        unrolled.as_ref().map_or((graph, &[][..]), |(graph, sites)| (graph, sites));
    let reaches = reaches_cast_without_nan(graph);
    let mut slots: Vec<Slot> = (0..graph.value_count()).map(|_| Slot::default()).collect();
    for (position, &value) in graph.inputs().iter().enumerate() {
        let (ty, slot) = (graph.type_of(value), &mut slots[value.index()]);
        (slot.source, slot.held) = (position, Some((ty, None)));
        slot.samples = ty.shape.first().copied().filter(|_| batch.contains(&position));
        if reaches[value.index()] {
            let taint = Taint::of_open(ty.dtype, input(position)?);
            slot.taint = taint.map(|taint| (taint, Culprit::Input(position)));
        }
    }
    for (position, node) in graph.nodes().iter().enumerate() {
        let samples = node.operands.iter().find_map(|operand| slots[operand.index()].samples);
        for result in &node.results {
            (slots[result.index()].source, slots[result.index()].samples) = (position, samples);
        }
    }
    let readers = graph.use_counts();
    let mut search = Search { cpu, graph, sites, input, admit, slots, readers, first_hidden: None };
    // Once a NaN is hidden, whatever keeps it from being followed cannot clear it.
    search.run(&reaches).or_else(|error| search.first_hidden.map(Some).ok_or(error))
}

/// What has become of an infinity or NaN in one value, from the least to the most harmful.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Taint {
    /// The real run has the same infinities.
    Infinite,
    /// The real run has the same NaNs.
    Open,
    /// The real run has numbers where this value has NaN.
    Hidden,
    /// It follows from hidden NaNs, but no longer shows where.
    Lost,
}

impl Taint {
    /// That of a value which the real run has too.
    fn of_open(dtype: DType, bytes: &[u8]) -> Option<Self> {
        let worst = || if has_nan(dtype, bytes) { Self::Open } else { Self::Infinite };
        (!is_finite(dtype, bytes)).then(worst)
    }
}

#[derive(Default)]
struct Slot {
    /// The position of the input that it is, or of the node that computes it.
    source: usize,
    /// The size of the batch, if it follows from that.
    samples: Option<usize>,
    /// Signs that have met a NaN are held as `f32`. An input has no buffer of its own.
    held: Option<(Type, Option<Buffer>)>,
    taint: Option<(Taint, Culprit)>,
}

struct Search<'a, 'i> {
    cpu: Cpu,
    graph: &'a Graph,
    sites: &'a [Site],
    input: &'a dyn Fn(usize) -> Result<&'i [u8], Error>,
    admit: &'a mut dyn FnMut(usize) -> Result<(), Error>,
    slots: Vec<Slot>,
    /// How many uses of each value have not run.
    readers: Vec<usize>,
    first_hidden: Option<HiddenNan>,
}

impl Search<'_, '_> {
    fn run(&mut self, reaches: &[bool]) -> Result<Option<HiddenNan>, Error> {
        let graph = self.graph;
        let trains = graph.nodes().iter().any(|node| matches!(node.op, Op::ConvWeightGrad(_)));
        for (position, node) in graph.nodes().iter().enumerate() {
            let taint = self.worst(&node.operands).map(|(taint, _)| taint);
            let is_hidden = taint > Some(Taint::Open);
            // No later mask keeps a NaN out of this product's weight gradient.
            if trains && is_hidden && node.op.is_product() {
                return Ok(self.first_hidden);
            }
            if is_hidden
                || (taint.is_some() && self.cast_without_nan(node).is_some())
                || node.results.iter().any(|result| reaches[result.index()])
            {
                self.evaluate(position)?;
            }
        }
        for &output in graph.outputs() {
            if let Some((Taint::Hidden | Taint::Lost, culprit)) = self.slots[output.index()].taint {
                let sample = self.locate(culprit, output)?;
                return Ok(sample.map(|_| HiddenNan { culprit, sample }).or(self.first_hidden));
            }
        }
        Ok(None)
    }

    fn cast_without_nan(&self, node: &Node) -> Option<DType> {
        cast_without_nan(&node.op, self.graph.type_of(node.operands[0]).dtype)
    }

    fn worst(&self, values: &[Value]) -> Option<(Taint, Culprit)> {
        values.iter().filter_map(|value| self.slots[value.index()].taint).max()
    }

    fn held(&self, value: Value) -> Result<(Type, &[u8]), Error> {
        let Slot { source, held, .. } = &self.slots[value.index()];
        let (ty, buffer) = held.as_ref().expect("operands are computed first");
        Ok((*ty, buffer.as_deref().map_or_else(|| (self.input)(*source), Ok)?))
    }

    /// Runs a node, after all that it needs.
    fn evaluate(&mut self, node: usize) -> Result<(), Error> {
        let mut pending = vec![node];
        while let Some(&next) = pending.last() {
            let operands = self.graph.nodes()[next].operands.iter();
            match operands.map(|value| &self.slots[value.index()]).find(|it| it.held.is_none()) {
                Some(missing) => pending.push(missing.source),
                None => {
                    pending.pop();
                    self.apply(next)?;
                }
            }
        }
        Ok(())
    }

    fn apply(&mut self, position: usize) -> Result<(), Error> {
        let node = &self.graph.nodes()[position];
        for &result in &node.results {
            (self.admit)(self.graph.type_of(result).shape.elements().saturating_mul(4))?;
        }
        let (mut worst, mut op) = (self.worst(&node.operands), node.op.clone());
        if let (Some((taint, culprit)), Some(to)) = (&mut worst, self.cast_without_nan(node)) {
            let (ty, bytes) = self.held(node.operands[0])?;
            if has_nan(ty.dtype, bytes) {
                let sample = self.locate(*culprit, node.operands[0])?;
                self.first_hidden.get_or_insert(HiddenNan { culprit: *culprit, sample });
                *taint = Taint::Hidden.max(*taint);
                let shape = self.graph.type_of(node.results[0]).shape;
                op = Op::Map { shape, program: cast_that_keeps_nan(to) };
            }
        }
        let site =
            if HAS_SCANS { self.sites[position] } else { Site { node: position, inside: None } };
        let (before, culprit) = worst.unwrap_or((Taint::Infinite, Culprit::Node(site)));
        for (&value, (ty, buffer)) in node.results.iter().zip(self.compute(op, &node.operands)?) {
            let taint = match before {
                Taint::Infinite | Taint::Open => Taint::of_open(ty.dtype, &buffer),
                _ if has_nan(ty.dtype, &buffer) => Some(Taint::Hidden),
                Taint::Hidden if ty.dtype.is_float() => None,
                _ => Some(Taint::Lost),
            };
            let slot = &mut self.slots[value.index()];
            (slot.held, slot.taint) = (Some((ty, Some(buffer))), taint.zip(Some(culprit)));
        }
        for operand in &node.operands {
            self.readers[operand.index()] -= 1;
            if let (0, Some((_, buffer))) =
                (self.readers[operand.index()], &mut self.slots[operand.index()].held)
            {
                *buffer = buffer.as_ref().map(|_| Buffer::default());
            }
        }
        Ok(())
    }

    fn compute(&self, mut op: Op, operands: &[Value]) -> Result<Vec<(Type, Buffer)>, Error> {
        let mut held = Vec::new();
        let mut has_float_codes = false;
        for &operand in operands {
            let (ty, bytes) = self.held(operand)?;
            has_float_codes |= ty != self.graph.type_of(operand);
            held.push((ty, bytes));
        }
        match &mut op {
            // The other ranks are not here, and could not make a NaN finite.
            Op::AllReduce(_) => op = Op::Reshape(held[0].0.shape),
            // Only codes take another fill, and none moves a NaN.
            Op::Conv { conv, .. } | Op::ConvWeightGrad(conv) if has_float_codes => {
                conv.fill = Fill::Zero;
            }
            _ => {}
        }
        let has_indices =
            matches!(op, Op::Gather { .. } | Op::ScatterAdd { .. } | Op::PoolGrad { .. });
        let mut widened = Vec::new();
        for (position, &(ty, bytes)) in held.iter().enumerate() {
            let stays = matches!(ty.dtype, DType::F32 | DType::F64 | DType::Bool)
                || (has_indices && position == 1);
            let program = Program::single(Instruction::Cast(DType::F32, 0));
            let cast = || self.kernel(&Op::Map { shape: ty.shape, program }, &[(ty, bytes)]);
            widened.push((has_float_codes && !stays).then(cast).transpose()?);
        }
        for (held, wide) in held.iter_mut().zip(&widened) {
            wide.iter().flatten().for_each(|(ty, buffer)| *held = (*ty, buffer));
        }
        self.kernel(&op, &held)
    }

    fn kernel(&self, op: &Op, operands: &[(Type, &[u8])]) -> Result<Vec<(Type, Buffer)>, Error> {
        let (types, bytes): (Vec<_>, Vec<_>) = operands.iter().copied().unzip();
        let results = Kernel::new(self.cpu, op, &types, &[])?.evaluate(&bytes)?;
        Ok(op.infer(&types)?.into_iter().zip(results).collect())
    }

    /// The first sample in which `value` has NaN. If the culprit is in the batch, the sample must
    /// not be finite there either, since an op such as BatchNorm spreads a NaN to all samples.
    fn locate(&self, culprit: Culprit, value: Value) -> Result<Option<usize>, Error> {
        let (ty, bytes) = self.held(value)?;
        let Some(count) = self.slots[value.index()].samples.filter(|_| ty.dtype.is_float()) else {
            return Ok(None);
        };
        let mut with_nan = (ty.shape.first() == Some(&count))
            .then(|| samples(ty, bytes).map(|sample| has_nan(ty.dtype, sample)));
        let Culprit::Input(input) = culprit else {
            return Ok(with_nan.and_then(|mut with_nan| with_nan.position(|has| has)));
        };
        let input = self.graph.inputs()[input];
        if self.slots[input.index()].samples.is_none() {
            // A weight spoils every sample, but a mask only those that it is applied to.
            let with_nan: Vec<bool> = with_nan.into_iter().flatten().collect();
            return Ok(with_nan.iter().position(|&has| has).filter(|_| with_nan.contains(&false)));
        }
        let (own, own_bytes) = self.held(input)?;
        let sample = samples(own, own_bytes).position(|sample| {
            let has_nan = with_nan.as_mut().and_then(Iterator::next);
            !is_finite(own.dtype, sample) && has_nan != Some(false)
        });
        Ok(sample.or(first_non_finite_sample(own, own_bytes)))
    }
}

fn cast_that_keeps_nan(to: DType) -> Program {
    use Instruction::{Cast, Select};
    let is_number = Instruction::Binary(Binary::Eq, 0, 0);
    let (cast, back, x) = (Cast(to, 0), Cast(DType::F32, 1), Cast(DType::F32, 0));
    let instructions = vec![cast, back, x, is_number, Select(4, 2, 3)];
    Program { inputs: 1, instructions, outputs: vec![Output::Store(5)] }
}
