//! A max pool together with the depthwise convolution behind it, and their gradients: `cu/blur_pool.cu`.

use bitgrad_ir::{Axis, Conv, ConvDims, DType, Op, Product, Program, Shape, Type, Window};

use super::program::Code;
use super::{Request, check_size, fits_epilogue, names};
use crate::launch::RUN;
use crate::{Launch, Routine, Slot, Source};

const FILES: &[&str] = &[
    include_str!("../../cu/window.cu"),
    include_str!("../../cu/tile.cu"),
    include_str!("../../cu/blur_pool.cu"),
];

/// A thread takes many registers, and small blocks leave few of a multiprocessor's unused.
const BLOCK_THREADS: usize = 64;

/// Of the pool's window, and of a tile of the gradient. More would not fit the registers.
const MAX_CELLS: usize = 4;

/// Each window of the blur pools its own cells. If more than so many share a cell, that costs more than
/// to store it.
const MAX_REPEATS: usize = 3;

/// The sizes of a pair that the kernels take.
struct BlurPool {
    pool: ConvDims,
    blur: ConvDims,
}

impl BlurPool {
    /// `input` is the pool's, and `pooled` the convolution's.
    fn new(window: &Window, input: Type, pooled: &Shape, product: &Product) -> Option<Self> {
        let pool = Conv { window: *window, ..Conv::DENSE }.dims(&input.shape, pooled);
        let blur = product.dims;
        let cells: usize = blur.axes.iter().map(|axis| axis.stride.min(MAX_CELLS + 1)).product();
        // Each pooled cell needs one window to record its tap.
        let covers = |i: usize| {
            let Axis { size, stride, dilation, before, .. } = blur.axes[i];
            dilation == 1
                && before + stride <= size
                && (stride..=stride * blur.output[i]).contains(&blur.input[i])
        };
        let types = [input, product.factors[0], product.factors[1], product.sums];
        let suits = types.iter().all(|ty| ty.bytes() > 0 && check_size(ty).is_ok())
            && types[..2].iter().all(|ty| ty.dtype.is_float() && ty.dtype != DType::F64)
            && product.sums.dtype == DType::F32
            && blur.group_channels() == [1, 1]
            && blur.in_channels.is_multiple_of(RUN)
            && pool.axes.iter().all(|axis| *axis == Axis { size: axis.size, ..Axis::UNIT })
            && pool.taps().max(cells) <= MAX_CELLS
            && blur.taps() <= MAX_REPEATS * cells
            && (0..3).all(covers);
        suits.then_some(Self { pool, blur })
    }

    /// The kernel's arguments up to the pool's taps.
    fn launch(&self, name: &'static str, kernel: &str, code: &Code, rows: usize) -> Launch {
        let source = Source { threads: BLOCK_THREADS, ..Source::new(name, FILES, kernel) };
        let channels = self.blur.in_channels;
        let launch = Launch::for_runs(code.define_in(source), rows, channels).runs(rows, channels);
        launch.reads(Slot::Operand(0)).reads(Slot::Operand(1))
    }

    /// Appends the kernel's `Sizes`, which may have more windows.
    fn pass_sizes(&self, launch: Launch, more: &[ConvDims]) -> Launch {
        launch.sizes(true, |launch| {
            let windows = [&self.pool, &self.blur].into_iter().chain(more);
            windows.fold(launch, Launch::window_of).numbers([self.blur.in_channels])
        })
    }
}

/// The convolution `op` of a max pool of `x`, if one kernel can do both. `x` takes the place of the
/// first operand. If it `records` the pool's taps, they are the last result.
pub(crate) fn plan_blur_pool(
    architecture: u32,
    (window, x, records): (&Window, Type, bool),
    op: &Op,
    operands: &[Type],
) -> Option<Routine> {
    let results = &op.infer(operands).ok()?;
    let product = Product::new(op, operands, results[0].shape)?;
    let pair = BlurPool::new(window, x, &operands[0].shape, &product)?;
    let code =
        Code::epilogue(&product, &Request { architecture, op, operands, results, follower: None });
    let [x, weights] = product.dtypes().map(names::dtype);
    let (pool_taps, taps) = (pair.pool.taps(), pair.blur.taps());
    let kernel =
        format!("BlurPool<{x}, {weights}, {pool_taps}, {taps}, {records}, Known, Program>");
    let launch = pair.launch("blur_pool", &kernel, &code, pair.blur.output_rows());
    let launch = if records { launch.writes(Slot::Result(results.len())) } else { launch.null() };
    Some(code.pass_to(pair.pass_sizes(launch, &[])).into())
}

/// The gradient `op` of a max pool, of an input gradient that is rounded to its first operand's type, if
/// one kernel can do both. The routine's operands are the product's factors, the follower's others, and
/// the pool's taps.
pub(crate) fn plan_blur_pool_grad(
    architecture: u32,
    product: &Product,
    op: &Op,
    operands: &[Type],
    follower: Option<(&Program, &[Type])>,
) -> Option<Routine> {
    let (Op::PoolGrad { window, .. }, [pooled, _taps]) = (op, operands) else { return None };
    let results = &op.infer(operands).ok()?;
    let pair @ BlurPool { pool, blur } =
        &BlurPool::new(window, results[0], &pooled.shape, product)?;
    let fits = |(program, others): (&Program, &[Type])| {
        !program.has_sums() && fits_epilogue(program, &[results, others].concat())
    };
    if !follower.is_none_or(fits) {
        return None;
    }
    let tiles = [0, 1, 2].map(|i| pool.input[i].div_ceil(blur.axes[i].stride));
    let over_tiles = |input, margins: [usize; 3]| {
        let axes = [0, 1, 2].map(|i| {
            let (stride, before) = (blur.axes[i].stride, margins[i]);
            Axis { size: before + stride, stride, before, ..Axis::UNIT }
        });
        ConvDims { input, output: tiles, axes, ..*blur }
    };
    let cells = over_tiles(pool.input, [0; 3]);
    let reach = over_tiles(pool.output, pool.axes.map(|axis| axis.size - 1));

    let code = Code::behind(&Request { architecture, op, operands, results, follower });
    let (dx, [dy, weights]) = (names::dtype(pooled.dtype), product.dtypes().map(names::dtype));
    let [taps, tile, reached] = [blur, &cells, &reach].map(ConvDims::taps);
    let kernel =
        format!("BlurPoolGrad<{dx}, {dy}, {weights}, {taps}, {tile}, {reached}, Known, Program>");
    let launch = pair
        .launch("blur_pool_grad", &kernel, &code, cells.output_rows())
        .reads(Slot::Operand(2 + follower.map_or(0, |(_, others)| others.len())));
    Some(code.pass_to(pair.pass_sizes(launch, &[cells, reach])).into())
}
