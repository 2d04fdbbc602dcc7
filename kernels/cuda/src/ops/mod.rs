//! From an op and its types to launches.

mod attention;
mod blur_pool;
mod map;
mod movement;
mod names;
mod pool;
mod products;
mod program;
mod reduce;
mod scan;
mod sort;
mod sums;

use bitgrad_ir::{Error, ErrorKind, Op, Output, Program, Result, Type, WORD_BITS};

use crate::{Launch, Routine, Slot, Source};
pub(crate) use blur_pool::{plan_blur_pool, plan_blur_pool_grad};

/// Kernels index in 32 bits, and a size may still be rounded up.
const MAX_ELEMENTS: usize = (1 << 31) - 1;

/// An epilogue holds its sums, and four rows of each operand, in registers beside a product's own.
const MAX_EPILOGUE_SUMS: usize = 3;
const MAX_EPILOGUE_LOADS: usize = 4;

/// An op whose shape rule has passed.
pub(crate) struct Request<'a> {
    /// The compute capability, as in `sm_90`.
    pub architecture: u32,
    pub op: &'a Op,
    pub operands: &'a [Type],
    pub results: &'a [Type],
    /// A map that is to run on the op's result, and the types of its inputs from the second on. Its
    /// operands follow the op's, and its results take the place of the op's.
    pub follower: Option<(&'a Program, &'a [Type])>,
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
    routine(&Request { architecture, op, operands, results: &results, follower: None })
}

/// The launches that compute `op` and a map of its result, and give the map's results. `None` if
/// the op's kernel cannot run the map.
pub(crate) fn plan_with_epilogue(
    architecture: u32,
    op: &Op,
    operands: &[Type],
    program: &Program,
    others: &[Type],
) -> Option<Routine> {
    let own = op.infer(operands).ok()?;
    let (shape, inputs) = (own[0].shape, [&own, others].concat());
    let results = Op::Map { shape, program: program.clone() }.infer(&inputs).ok()?;
    operands.iter().chain(&inputs).chain(&results).try_for_each(check_size).ok()?;
    if !fits_epilogue(program, &inputs) {
        return None;
    }
    let follower = Some((program, others));
    let routine = routine(&Request { architecture, op, operands, results: &own, follower }).ok()?;
    let last = routine.launches.last().filter(|launch| launch.has_program)?;
    if !program.has_sums() {
        return Some(routine);
    }
    last.summed_tile.is_some().then(|| sums::add_slabs(routine, program, shape, &results))
}

/// Whether a kernel can run this program on its result, which is the first of the inputs.
fn fits_epilogue(program: &Program, inputs: &[Type]) -> bool {
    let sums = program.outputs.iter().filter(|it| matches!(it, Output::ColumnSum(_))).count();
    let loads = inputs[1..].iter().filter(|ty| ty.shape.rows() > 1).count();
    !program.uses_f64(inputs) && sums <= MAX_EPILOGUE_SUMS && loads <= MAX_EPILOGUE_LOADS
}

fn routine(request @ &Request { op, operands, .. }: &Request) -> Result<Routine> {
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
