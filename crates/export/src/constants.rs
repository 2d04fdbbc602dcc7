//! Which constants the file stores, and in how few bits.

use std::collections::HashMap;

use bitgrad_autograd::internal::Trace;
use bitgrad_autograd::{DType, Tensor, internal};
use bitgrad_ir::Op;
use bitgrad_runtime::internal::{Constant, Encoding};

use crate::data::Data;
use crate::lowered::{Id, Lowered};
use crate::products::products;

/// What a constant must save, in bytes, to be computed at load and not stored.
const WORTH_COMPUTING: usize = 1024;

/// How the file provides a value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Provision {
    Unused,
    Stored(Encoding),
    /// An input, or the result of a node that the file holds.
    Computed,
}

/// Stores each constant that the inputs meet, so that latent weights become bits and BatchNorm
/// becomes two vectors. One that is far smaller as the ops that make it, such as the border of a
/// padded convolution, is left for the loader to compute.
pub(crate) fn provisions(lowered: &Lowered, trace: &Trace) -> Vec<Provision> {
    let values = &lowered.values;
    let mut provisions = vec![Provision::Unused; values.len()];
    // Such as the ones that a zero point is multiplied by. They are no weights, and cost nothing.
    let is_uniform = lowered.uniform_values();
    let live = lowered.nodes.iter().filter(|node| values[node.results[0]].data.is_none());
    for product in live.flat_map(|node| products(node, lowered, trace)) {
        let Some(weights) = product.right.filter(|_| product.has_weights) else { continue };
        let Some(data) = &values[weights].data else { continue };
        // Float weights stay as they are, however few values they happen to have.
        let is_float = values[weights].var.as_ref().is_some_and(|var| var.bits().is_none());
        let bits = product.factors.map(|factors| factors.weights.bits);
        provisions[weights] = match bits {
            None if is_uniform[weights] => Provision::Computed,
            _ if is_float => Provision::Stored(Encoding::Plain),
            _ => Provision::Stored(smallest_encoding(data, bits)),
        };
    }

    // The bytes that each constant adds to those of the weights, and whether computing it is cheaper.
    let as_stored = |(id, value): (Id, &crate::lowered::LoweredValue)| match provisions[id] {
        Provision::Stored(_) => (0, false),
        Provision::Unused | Provision::Computed => (Encoding::Plain.bytes(value.ty), false),
    };
    let mut costs: Vec<(usize, bool)> = values.iter().enumerate().map(as_stored).collect();
    for node in &lowered.nodes {
        let computed =
            node.operands.iter().fold(0usize, |sum, &operand| sum.saturating_add(costs[operand].0));
        // Summing weights at load would widen them all on a microcontroller's heap.
        let outgrows = |result: Id, &operand: &Id| {
            costs[operand].1 && values[operand].ty.bytes() > 2 * values[result].ty.bytes()
        };
        if let [result] = node.results[..]
            && !node.operands.iter().any(|operand| outgrows(result, operand))
            && computed.saturating_add(WORTH_COMPUTING) < costs[result].0
        {
            costs[result] = (computed, true);
        }
    }

    let need = |provisions: &mut [Provision], id: Id| {
        if provisions[id] == Provision::Unused {
            let stored = values[id].data.is_some() && !costs[id].1;
            provisions[id] =
                if stored { Provision::Stored(Encoding::Plain) } else { Provision::Computed };
        }
    };
    lowered.results().for_each(|output| need(&mut provisions, output));
    for node in lowered.nodes.iter().rev() {
        // Nothing reads an assertion. One on constants has been run already.
        if matches!(node.op, Op::Assert(_)) && values[node.results[0]].data.is_none() {
            need(&mut provisions, node.results[0]);
        }
        if node.results.iter().any(|&result| provisions[result] == Provision::Computed) {
            node.operands.iter().for_each(|&operand| need(&mut provisions, operand));
        }
    }
    provisions
}

/// A palette for weights that are quantized to fewer `bits` than their type has. Codes that fill
/// their type are stored as they are, so that kernels can read them in place.
fn smallest_encoding(weights: &Tensor, bits: Option<u32>) -> Encoding {
    let ty = internal::type_of(weights);
    let least = match bits {
        _ if !ty.dtype.is_code() => 1,
        // No fewer entries than make a position that wide, so that the file tells their width.
        Some(bits) if (bits as usize) < ty.dtype.bits() => (1 << (bits - 1)) + 1,
        _ => return Encoding::Plain,
    };
    let coded = Palette::of(weights).map(|it| Encoding::Palette(it.entries.len().max(least)));
    coded.filter(|coded| coded.bytes(ty) < Encoding::Plain.bytes(ty)).unwrap_or(Encoding::Plain)
}

/// Appends a constant to the file's data.
pub(crate) fn store(tensor: &Tensor, encoding: Encoding, data: &mut Data) -> Constant {
    let part = encoded(tensor, encoding).map_or_else(
        || tensor.clone(),
        |bytes| Tensor::new(&bytes, [bytes.len()]).expect("the lengths agree"),
    );
    let (dtype, shape) = (tensor.dtype(), tensor.shape().into());
    Constant { dtype, shape, encoding, offset: data.push(part) }
}

/// The bytes that a file holds, unless they are the tensor's own.
fn encoded(tensor: &Tensor, encoding: Encoding) -> Option<Vec<u8>> {
    let (ty, mut data) = (internal::type_of(tensor), Vec::new());
    if let Encoding::Palette(count) = encoding {
        let Palette { mut entries, codes } =
            Palette::of(tensor).expect("the encoding was chosen for this tensor");
        entries.resize(count, 0);
        let width = ty.dtype.bits().div_ceil(8);
        data.extend(entries.iter().flat_map(|entry| entry.to_le_bytes().into_iter().take(width)));
        append_fields(
            codes.into_iter().map(|code| (code.into(), encoding.bits(ty.dtype))),
            &mut data,
        );
    } else if ty.has_spare_bits() {
        let row = ty.shape.columns() * ty.dtype.bits();
        let widths = (0..row).step_by(32).map(|start| (row - start).min(32));
        let words = internal::bytes(tensor).unwrap_or(&[]).as_chunks().0.iter();
        append_fields(words.map(|&word| u32::from_le_bytes(word)).zip(widths.cycle()), &mut data);
    } else {
        return None;
    }
    Some(data)
}

/// The distinct bit patterns of a tensor of `f32` or of codes, and each element's position among them.
struct Palette {
    entries: Vec<u32>,
    codes: Vec<u16>,
}

impl Palette {
    fn of(tensor: &Tensor) -> Option<Self> {
        let (ty, bytes) = (internal::type_of(tensor), internal::bytes(tensor)?);
        if bytes.is_empty() || !(ty.dtype == DType::F32 || ty.dtype.is_code()) {
            return None;
        }
        let columns = ty.shape.columns();
        let mut palette = Self { entries: Vec::new(), codes: Vec::new() };
        let mut positions = HashMap::new();
        for index in 0..ty.shape.elements() {
            let pattern = match ty.dtype {
                DType::F32 => u32::from_le_bytes(bytes.as_chunks().0[index]),
                dtype => dtype.encode(ty.code_at(bytes, index / columns, index % columns)),
            };
            // Most palettes have a few entries, among which a search beats a hash.
            let early = palette.entries.iter().take(16).position(|&entry| entry == pattern);
            let position =
                early.unwrap_or_else(|| *positions.entry(pattern).or_insert(palette.entries.len()));
            if position == palette.entries.len() {
                palette.entries.push(pattern);
            }
            palette.codes.push(position.try_into().ok()?);
        }
        Some(palette)
    }
}

/// Appends values of a few bits each, lowest bit first.
fn append_fields(fields: impl Iterator<Item = (u32, usize)>, data: &mut Vec<u8>) {
    let (mut pending, mut count) = (0u64, 0);
    for (value, bits) in fields {
        (pending, count) = (pending | u64::from(value) << count, count + bits);
        while count >= 8 {
            data.push(pending as u8);
            (pending, count) = (pending >> 8, count - 8);
        }
    }
    data.extend((count > 0).then_some(pending as u8));
}
