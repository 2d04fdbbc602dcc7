//! From an op and its types to launches.

mod attention;
mod map;
mod movement;
mod names;
mod pool;
mod products;
mod program;
mod reduce;
mod scan;
mod sort;

use bitgrad_ir::{Error, ErrorKind, Op, Result, Type, WORD_BITS};

use crate::{Launch, Routine, Slot, Source};

/// Kernels index in 32 bits, and a size may still be rounded up.
const MAX_ELEMENTS: usize = (1 << 31) - 1;

/// An op whose shape rule has passed.
pub(crate) struct Request<'a> {
    /// The compute capability, as in `sm_90`.
    pub architecture: u32,
    pub op: &'a Op,
    pub operands: &'a [Type],
    pub results: &'a [Type],
}

impl Request<'_> {
    /// The C++ type that a pool or a scatter adds in.
    fn accumulator(&self) -> &'static str {
        names::number(self.op.accumulator(self.operands, self.results[0].dtype))
    }
}

/// The launches that compute `op` on a GPU of this compute capability, as in `sm_90`.
pub fn plan(architecture: u32, op: &Op, operands: &[Type]) -> Result<Routine> {
    let results = op.infer(operands)?;
    operands.iter().chain(&results).try_for_each(check_size)?;
    let request = &Request { architecture, op, operands, results: &results };
    Ok(match *op {
        Op::Map { shape, ref program } => map::map(shape, program, request),
        Op::Reduce { kind, start, end } => reduce::reduce(kind, start..end, operands[0]),
        Op::ArgSort { descending, count } => sort::argsort(descending, count, operands[0]),
        Op::Moments => reduce::moments(operands[0]),
        Op::Gather { axis, batch } => movement::gather(axis, batch, request),
        Op::ScatterAdd { axis, batch, .. } => movement::scatter_add(axis, batch, request),
        Op::Reshape(_) => movement::reshape(request),
        Op::Permute(ref order) => movement::permute(order, request),
        Op::Slice { axis, start, step, .. } => movement::slice(axis, start, step, request),
        Op::Pad { axis, start, step, .. } => movement::pad(axis, start, step, request),
        Op::Concat(axis) => movement::concat(axis, request),
        Op::Matmul { .. } | Op::Conv { .. } | Op::ConvInputGrad { .. } | Op::ConvWeightGrad(_) => {
            products::plan(request)
        }
        Op::Attention { .. } => attention::attention(request),
        Op::AttentionGrad { .. } => attention::attention_grad(request),
        Op::Pool(kind, ref window) => pool::pool(kind, window, request),
        Op::PoolGrad { ref window, .. } => pool::pool_grad(window, request),
        Op::Assert(requirement) => movement::assert(requirement, request),
        Op::Scan(ref own) => scan::scan(own, request)?,
        // It launches no kernel of ours.
        Op::AllReduce(_) => Routine::default(),
        Op::Random { shape, stream } => random(shape.elements(), stream),
    })
}

fn check_size(ty: &Type) -> Result<()> {
    let span: usize = ty.shape.iter().map(|&size| size.max(1)).product();
    if span <= MAX_ELEMENTS && (!ty.is_packed() || ty.bytes() + WORD_BITS <= MAX_ELEMENTS) {
        return Ok(());
    }
    let message =
        format!("{ty} has 2^31 elements or more, too many for a GPU; use smaller batches");
    Err(Error::new(ErrorKind::Unsupported, message))
}

fn random(elements: usize, stream: u32) -> Routine {
    let source = Source::new("uniform", &[include_str!("../../cu/random.cu")], "Random");
    Launch::for_threads(source, elements.div_ceil(4))
        .reads(Slot::Operand(0))
        .writes(Slot::Result(0))
        .numbers([elements, stream as usize])
        .into()
}
