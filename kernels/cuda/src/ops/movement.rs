//! Ops that move elements about, in the largest units that stay together.

use bitgrad_ir::{MAX_OPERANDS, MAX_RANK, Repr, Requirement, Type, WORD_BITS};

use super::Request;
use crate::launch::THREADS;
use crate::schedule::{BAD_INDEX, FIRST_REQUIREMENT};
use crate::{Launch, Routine, Slot, Source};

const MOVEMENT: &str = include_str!("../../cu/movement.cu");

/// What a kernel moves at once.
struct Unit {
    /// The C++ type that reads them.
    array: &'static str,
    elements: usize,
    /// What one thread writes.
    bytes: usize,
}

impl Unit {
    /// The largest for an op that keeps aligned stretches of `together` elements together.
    fn of(request: &Request, together: usize) -> Self {
        let result = request.results[0];
        let bits = result.dtype.bits();
        let arrays = [
            (16, "Units<Chunk>"),
            (8, "Units<u64>"),
            (4, "Units<u32>"),
            (2, "Units<u16>"),
            (1, "Units<u8>"),
        ];
        let fitting =
            arrays.into_iter().find(|(bytes, _)| (together * bits).is_multiple_of(bytes * 8));
        match fitting
            .filter(|_| !request.operands.iter().chain([&result]).any(Type::has_spare_bits))
        {
            Some((bytes, array)) => Self { array, elements: bytes * 8 / bits, bytes },
            None => {
                let array = ["Packed<1>", "Packed<2>", "Packed<4>"][bits.ilog2() as usize];
                Self { array, elements: 1, bytes: WORD_BITS / 8 }
            }
        }
    }

    /// A launch that fills the result by `rule`, whose fields the caller adds.
    fn launch(&self, name: &'static str, rule: &str, request: &Request) -> Launch {
        self.launch_with(name, &format!("{rule}<{}>", self.array), request)
    }

    /// [`launch`](Self::launch), for a rule with its template arguments.
    fn launch_with(&self, name: &'static str, rule: &str, request: &Request) -> Launch {
        let (result, array) = (request.results[0], self.array);
        let (units, columns) = (result.bytes() / self.bytes, result.shape.columns());
        let source = Source::new(name, &[MOVEMENT], &format!("Move<{array}, {rule}>"));
        Launch::for_threads(source, units)
            .writes(Slot::Result(0))
            .numbers([units, columns])
            .divisors([result.row_bytes().div_ceil(WORD_BITS / 8)])
    }
}

/// Appends an operand as a `Units` or `Packed`. The last word is the struct's padding.
fn array(launch: Launch, request: &Request, operand: usize) -> Launch {
    let columns = request.operands[operand].shape.columns();
    launch.reads(Slot::Operand(operand)).divisors([columns]).numbers([0])
}

fn behind(ty: Type, axis: usize) -> usize {
    ty.shape[axis + 1..].iter().product()
}

pub(super) fn reshape(request: &Request) -> Routine {
    strided(0, [(request.results[0].shape.elements(), 1)], request)
}

pub(super) fn permute(order: &[usize], request: &Request) -> Routine {
    let x = request.operands[0];
    strided(0, order.iter().map(|&axis| (x.shape[axis], behind(x, axis))), request)
}

pub(super) fn slice(axis: usize, start: usize, step: usize, request: &Request) -> Routine {
    let (x, result) = (request.operands[0], request.results[0]);
    let stride = |own: usize| behind(x, own) * if own == axis { step } else { 1 };
    let axes = result.shape.iter().enumerate().map(|(own, &size)| (size, stride(own)));
    strided(start * behind(x, axis), axes, request)
}

/// From the size of each axis of the result, and its stride in the operand.
fn strided(
    start: usize,
    given: impl IntoIterator<Item = (usize, usize), IntoIter: DoubleEndedIterator>,
    request: &Request,
) -> Routine {
    // Last first, and joined where they are contiguous. The first is the stretch that stays whole.
    let mut axes = vec![(1, 1)];
    for (size, stride) in given.into_iter().rev().filter(|&(size, _)| size != 1) {
        match axes.last_mut() {
            Some(inner) if inner.0 * inner.1 == stride => inner.0 *= size,
            _ => axes.push((size, stride)),
        }
    }
    // Units are powers of two, so only the lowest set bit of all these matters.
    let together = axes[1..].iter().fold(axes[0].0 | start, |all, &(_, stride)| all | stride);
    let unit = Unit::of(request, together);
    axes[0].0 /= unit.elements;
    axes[1..].iter_mut().for_each(|(_, stride)| *stride /= unit.elements);

    let launch = array(unit.launch("copy_strided", "Strided", request), request, 0)
        .touches(Slot::Operand(0), request.results[0].bytes())
        .numbers([start / unit.elements, axes.len()]);
    axes.resize(MAX_RANK + 1, (1, 0));
    axes.into_iter()
        .fold(launch, |launch, (size, stride)| launch.divisors([size]).numbers([stride]))
        .into()
}

pub(super) fn pad(axis: usize, start: usize, step: usize, request: &Request) -> Routine {
    let (x, result) = (request.operands[0], request.results[0]);
    let launch = Unit::of(request, 1).launch("pad", "Pad", request);
    array(array(launch, request, 0), request, 1)
        .divisors([result.shape[axis], behind(x, axis)])
        .numbers([start, x.shape[axis]])
        .divisors([step])
        .into()
}

pub(super) fn concat(axis: usize, request: &Request) -> Routine {
    // The axis and those behind it count as one.
    let length = |ty: &Type| ty.shape[axis] * behind(*ty, axis);
    let unit = Unit::of(request, request.operands.iter().fold(0, |all, part| all | length(part)));
    let mut launch = unit.launch("concat", "Concat", request);
    for part in 0..MAX_OPERANDS {
        launch = match request.operands.get(part) {
            Some(ty) => array(launch, request, part).numbers([length(ty) / unit.elements, 0]),
            None => launch.null().numbers([0; 6]),
        };
    }
    launch.divisors([length(&request.results[0]) / unit.elements, 1]).into()
}

pub(super) fn gather(axis: usize, batch: usize, request: &Request) -> Routine {
    let (x, count) = (request.operands[0], picks(batch, request));
    let unit = Unit::of(request, behind(x, axis));
    let launch = array(unit.launch("gather", "Gather", request), request, 0)
        .touches(Slot::Operand(0), request.results[0].bytes())
        .reads(Slot::Operand(1))
        .divisors([count, behind(x, axis) / unit.elements, x.shape[batch..axis].iter().product()])
        .numbers([x.shape[axis]]);
    checked(launch.into(), x.shape[axis], request)
}

pub(super) fn scatter_add(axis: usize, batch: usize, request: &Request) -> Routine {
    let result = request.results[0];
    let numbers = match Repr::of(result.dtype) {
        Repr::F64 => "Units<double>",
        Repr::I32 => "Units<int>",
        Repr::F32 => "Units<float>",
        Repr::F16 | Repr::BF16 | bitgrad_ir::narrow_integers!() | Repr::Bool | Repr::Bit => {
            unreachable!("the shape rule refuses it")
        }
    };
    let unit = Unit { array: numbers, elements: 1, bytes: result.dtype.bits() / 8 };
    let (total, count) = (request.operands[1].shape.elements(), picks(batch, request));
    let with_picks = |launch: Launch, order: Option<Slot>| {
        let launch = launch.reads(Slot::Operand(1));
        if let Some(order) = order { launch.reads(order) } else { launch.null() }.divisors([count])
    };

    let (mut routine, mut order) = (Routine::default(), None);
    let buffers = [(); 2].map(|()| routine.temporary(total * size_of::<u32>()));
    for (pass, merged) in (0..count.next_power_of_two().ilog2()).zip(buffers.into_iter().cycle()) {
        let merge =
            Launch::for_threads(Source::new("merge_picks", &[MOVEMENT], "MergePicks"), total);
        routine.push(with_picks(merge.writes(merged).numbers([total, 1 << pass]), order));
        order = Some(merged);
    }
    let rule = format!("ScatterAdd<{numbers}, {}>", request.accumulator());
    let launch = array(unit.launch_with("scatter_add", &rule, request), request, 0).divisors([
        result.shape[axis],
        behind(result, axis),
        result.shape[batch..axis].iter().product(),
    ]);
    routine.push(with_picks(launch, order));
    checked(routine, result.shape[axis], request)
}

/// The indices that each position of the shared axes has.
fn picks(batch: usize, request: &Request) -> usize {
    request.operands[1].shape[batch..].iter().product()
}

fn checked(mut routine: Routine, size: usize, request: &Request) -> Routine {
    routine.push(check_words(1, request.operands[1].shape.elements(), size, BAD_INDEX));
    routine
}

pub(super) fn assert(requirement: Requirement, request: &Request) -> Routine {
    let (mut routine, words) = (reshape(request), request.operands[0].bytes() / size_of::<u32>());
    routine.push(check_words(0, words, 1, FIRST_REQUIREMENT + requirement as usize));
    routine
}

/// Reports a scalar operand that is not below `size`.
pub(super) fn check_index(operand: usize, size: usize) -> Launch {
    check_words(operand, 1, size, BAD_INDEX)
}

/// Reports the fault `code` unless each of an operand's words is below `limit`.
fn check_words(operand: usize, words: usize, limit: usize, code: usize) -> Launch {
    Launch::for_threads(Source::new("check_indices", &[MOVEMENT], "CheckIndices"), THREADS)
        .shared(THREADS * size_of::<u32>())
        .reads(Slot::Operand(operand))
        .writes(Slot::Fault)
        .numbers([words, limit, code])
}
