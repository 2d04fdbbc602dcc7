//! Finds a NaN of a graph's inputs that a sign would hide.
//!
//! A bit cannot hold NaN, so the kernels take its sign as +1. Callers scan their inputs, which
//! costs next to nothing, and come here only if one is not finite. The ops that such values reach
//! then run one by one, with signs as floats that keep their NaNs, as in Larq. A model that masks
//! its NaNs is followed as far as the mask. A cast to integers hides NaN as a sign does, and is
//! followed in the same way if a sign or a lookup depends on it.

use alloc::vec;
use alloc::vec::Vec;
use core::fmt;

use bitgrad_ir::{
    Binary, DType, Error, ErrorKind, Fill, Graph, Instruction, Node, Op, Output, Program, Repr,
    Type, Value,
};

use crate::{Buffer, Cpu, Kernel};

/// Whether a buffer of this dtype has neither NaN nor an infinity.
pub fn is_finite(dtype: DType, bytes: &[u8]) -> bool {
    // A finite sum proves it with one instruction for each vector.
    if let (DType::F32, Ok(values)) = (dtype, bytemuck::try_cast_slice::<_, f32>(bytes)) {
        let (chunks, rest) = values.as_chunks::<32>();
        let mut sums = [0.0; 32];
        for chunk in chunks {
            sums.iter_mut().zip(chunk).for_each(|(sum, value)| *sum += value);
        }
        if sums.iter().chain(rest).fold(true, |all, value| all & value.is_finite()) {
            return true;
        }
    }
    !has(Odd::NanOrInfinity, dtype, bytes)
}

/// The first position along the first axis that holds NaN or an infinity.
pub fn first_non_finite_sample(ty: Type, bytes: &[u8]) -> Option<usize> {
    samples(ty, bytes).position(|sample| has(Odd::NanOrInfinity, ty.dtype, sample))
}

/// The positions of the float inputs on which a sign or a lookup depends. The graph must be unfused.
pub fn inputs_of_signs(graph: &Graph) -> Vec<usize> {
    let leads = leads_to_sign(graph);
    let matters = |input: Value| leads[input.index()] && graph.type_of(input).dtype.is_float();
    (0..graph.inputs().len()).filter(|&position| matters(graph.inputs()[position])).collect()
}

/// A NaN that would have changed a result without showing in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HiddenNan {
    /// The position of the graph's input that it came from.
    pub input: usize,
    /// Its position along that input's first axis, if there is one.
    pub sample: Option<usize>,
}

impl HiddenNan {
    /// The error, given what the user calls the input.
    pub fn error(self, input: impl fmt::Display) -> Error {
        let message = format_args!(
            "{input} holds an infinity or NaN, which a binary layer or a lookup would hide; \
             mask it in the model, or leave the sample out"
        );
        self.sample.into_iter().fold(Error::new(ErrorKind::NonFinite, message), Error::in_sample)
    }
}

/// Follows the inputs at the positions `suspects`, which are not finite, through an unfused graph.
/// `input` gives the bytes of any input, and `admit` may refuse an op's results for their size.
pub fn find_hidden_nan<'a>(
    cpu: Cpu,
    graph: &'a Graph,
    input: &'a dyn Fn(usize) -> Result<&'a [u8], Error>,
    suspects: &[usize],
    admit: &'a mut dyn FnMut(usize) -> Result<(), Error>,
) -> Result<Option<HiddenNan>, Error> {
    let mut slots: Vec<Slot> = (0..graph.value_count()).map(|_| Slot::default()).collect();
    for (position, &value) in graph.inputs().iter().enumerate() {
        slots[value.index()].source = position;
        slots[value.index()].held = Some((graph.type_of(value), None));
    }
    for (position, node) in graph.nodes().iter().enumerate() {
        node.results.iter().for_each(|result| slots[result.index()].source = position);
    }
    for &position in suspects {
        slots[graph.inputs()[position].index()].taint = Some((Taint::Open, position));
    }
    let readers = graph.use_counts();
    let mut search = Search { cpu, graph, input, admit, slots, readers, first_hidden: None };
    // Once a NaN is hidden, whatever keeps it from being followed cannot clear it.
    search.run().or_else(|error| search.first_hidden.map(Some).ok_or(error))
}

/// What has become of a suspect input in one value, from the least to the most harmful.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Taint {
    /// The real run has the same infinities and NaNs.
    Open,
    /// The real run has numbers where this value has NaN.
    Hidden,
    /// It follows from hidden NaNs, but no longer shows where.
    Lost,
}

#[derive(Default)]
struct Slot {
    /// The position of the input that it is, or of the node that computes it.
    source: usize,
    /// Signs that have met a NaN are held as `f32`. An input has no buffer of its own.
    held: Option<(Type, Option<Buffer>)>,
    /// With the input that is to blame.
    taint: Option<(Taint, usize)>,
}

struct Search<'a> {
    cpu: Cpu,
    graph: &'a Graph,
    input: &'a dyn Fn(usize) -> Result<&'a [u8], Error>,
    admit: &'a mut dyn FnMut(usize) -> Result<(), Error>,
    slots: Vec<Slot>,
    /// How many uses of each value have not run.
    readers: Vec<usize>,
    first_hidden: Option<HiddenNan>,
}

impl Search<'_> {
    fn run(&mut self) -> Result<Option<HiddenNan>, Error> {
        let (graph, leads) = (self.graph, leads_to_sign(self.graph));
        let trains = graph.nodes().iter().any(|node| matches!(node.op, Op::ConvWeightGrad(_)));
        for (position, node) in graph.nodes().iter().enumerate() {
            let Some((taint, _)) = self.worst(&node.operands) else { continue };
            // No later mask keeps a NaN out of this product's weight gradient.
            if trains && taint > Taint::Open && node.op.is_product() {
                return Ok(self.first_hidden);
            }
            if taint > Taint::Open || is_sign(node) || node.results.iter().any(|v| leads[v.index()])
            {
                self.evaluate(position)?;
            }
        }
        for &output in graph.outputs() {
            if let Some((Taint::Hidden | Taint::Lost, input)) = self.slots[output.index()].taint {
                return Ok(self.locate(input, output)?.or(self.first_hidden));
            }
        }
        Ok(None)
    }

    fn worst(&self, values: &[Value]) -> Option<(Taint, usize)> {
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
            let node = &self.graph.nodes()[next];
            let mut operands = node.operands.iter().map(|value| &self.slots[value.index()]);
            if let Some(missing) = operands.find(|slot| slot.held.is_none()) {
                pending.push(missing.source);
            } else {
                pending.pop();
                self.apply(node)?;
            }
        }
        Ok(())
    }

    fn apply(&mut self, node: &Node) -> Result<(), Error> {
        for &result in &node.results {
            (self.admit)(self.graph.type_of(result).shape.elements().saturating_mul(4))?;
        }
        let (mut worst, mut op) = (self.worst(&node.operands), node.op.clone());
        if let (Some((taint, input)), Some(to)) = (&mut worst, cast_without_nan(node)) {
            let (ty, bytes) = self.held(node.operands[0])?;
            if has(Odd::Nan, ty.dtype, bytes) {
                let anywhere = HiddenNan { input: *input, sample: None };
                let found = self.locate(*input, node.operands[0])?.unwrap_or(anywhere);
                self.first_hidden.get_or_insert(found);
                *taint = Taint::Hidden.max(*taint);
                op = Op::Map { shape: ty.shape, program: cast_that_keeps_nan(to) };
            }
        }
        for (&value, (ty, buffer)) in node.results.iter().zip(self.compute(op, &node.operands)?) {
            let taint = worst.and_then(|(taint, input)| match taint {
                Taint::Open => (!is_finite(ty.dtype, &buffer)).then_some((taint, input)),
                _ if has(Odd::Nan, ty.dtype, &buffer) => Some((Taint::Hidden, input)),
                Taint::Hidden if ty.dtype.is_float() => None,
                _ => Some((Taint::Lost, input)),
            });
            let slot = &mut self.slots[value.index()];
            (slot.held, slot.taint) = (Some((ty, Some(buffer))), taint);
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
        let mut has_float_signs = false;
        for &operand in operands {
            let (ty, bytes) = self.held(operand)?;
            has_float_signs |= ty != self.graph.type_of(operand);
            held.push((ty, bytes));
        }
        match &mut op {
            // The other ranks are not here, and could not make a NaN finite.
            Op::AllReduce(_) => op = Op::Reshape(held[0].0.shape),
            // Only bits take another fill, and none moves a NaN.
            Op::Conv { conv, .. } | Op::ConvWeightGrad(conv) if has_float_signs => {
                conv.fill = Fill::Zero;
            }
            _ => {}
        }
        let mut widened = Vec::new();
        for &(ty, bytes) in &held {
            // Outside a map, integers are indices.
            let is_narrow = matches!(ty.dtype, DType::Bit | DType::F16 | DType::BF16)
                || matches!((ty.dtype, &op), (DType::I32 | DType::U8, Op::Map { .. }));
            let program = Program::single(Instruction::Cast(DType::F32, 0));
            let cast = || self.kernel(&Op::Map { shape: ty.shape, program }, &[(ty, bytes)]);
            widened.push((has_float_signs && is_narrow).then(cast).transpose()?);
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

    /// The first sample that is not finite in the input and, if `value` has the same samples, has
    /// NaN there. Others may have been masked.
    fn locate(&self, input: usize, value: Value) -> Result<Option<HiddenNan>, Error> {
        let (own, own_bytes) = self.held(self.graph.inputs()[input])?;
        let (ty, bytes) = self.held(value)?;
        if !ty.dtype.is_float() || ty.shape.rank() == 0 {
            return Ok(None);
        }
        let mut later = (ty.shape.first() == own.shape.first()).then(|| samples(ty, bytes));
        let sample = samples(own, own_bytes).position(|sample| {
            let later = later.as_mut().and_then(Iterator::next);
            has(Odd::NanOrInfinity, own.dtype, sample)
                && later.is_none_or(|later| has(Odd::Nan, ty.dtype, later))
        });
        Ok(Some(HiddenNan { input, sample: sample.or(first_non_finite_sample(own, own_bytes)) }))
    }
}

/// The dtype to which a node casts, if that has numbers but no NaN.
fn cast_without_nan(node: &Node) -> Option<DType> {
    let Op::Map { program, .. } = &node.op else { return None };
    match program.instructions[..] {
        [Instruction::Cast(to @ (DType::Bit | DType::I32 | DType::U8), 0)] => Some(to),
        _ => None,
    }
}

fn is_sign(node: &Node) -> bool {
    cast_without_nan(node) == Some(DType::Bit)
}

/// For each value, whether a sign or the index of a lookup depends on it.
fn leads_to_sign(graph: &Graph) -> Vec<bool> {
    let mut leads = vec![false; graph.value_count()];
    for node in graph.nodes().iter().rev() {
        if is_sign(node) || node.results.iter().any(|result| leads[result.index()]) {
            node.operands.iter().for_each(|operand| leads[operand.index()] = true);
        } else if let (Op::Gather { .. }, [_, indices]) = (&node.op, &node.operands[..]) {
            leads[indices.index()] = true;
        }
    }
    leads
}

fn cast_that_keeps_nan(to: DType) -> Program {
    use Instruction::{Cast, Select};
    let is_number = Instruction::Binary(Binary::Eq, 0, 0);
    let (cast, back, x) = (Cast(to, 0), Cast(DType::F32, 1), Cast(DType::F32, 0));
    let instructions = vec![cast, back, x, is_number, Select(4, 2, 3)];
    Program { inputs: 1, instructions, outputs: vec![Output::Store(5)] }
}

/// A scalar has none.
fn samples(ty: Type, bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let count = ty.shape.first().copied().unwrap_or(0);
    bytes.chunks((bytes.len() / count.max(1)).max(1)).take(count)
}

#[derive(Clone, Copy)]
enum Odd {
    Nan,
    NanOrInfinity,
}

fn has(odd: Odd, dtype: DType, bytes: &[u8]) -> bool {
    /// Without their signs, floats are ordered as their bits are, and NaNs follow infinity.
    fn any_from<const N: usize>(least: u64, bytes: &[u8]) -> bool {
        bytes.as_chunks::<N>().0.iter().fold(false, |any, element| {
            let mut bits = [0; 8];
            bits[..N].copy_from_slice(element);
            any | (u64::from_le_bytes(bits) & (u64::MAX >> (65 - 8 * N)) >= least)
        })
    }
    let skip = u64::from(matches!(odd, Odd::Nan));
    match Repr::of(dtype) {
        Repr::F16 => any_from::<2>(0x7c00 + skip, bytes),
        Repr::BF16 => any_from::<2>(0x7f80 + skip, bytes),
        Repr::F32 => any_from::<4>(u64::from(f32::INFINITY.to_bits()) + skip, bytes),
        Repr::F64 => any_from::<8>(f64::INFINITY.to_bits() + skip, bytes),
        Repr::I32 | Repr::U8 | Repr::Bool | Repr::Bit => false,
    }
}
