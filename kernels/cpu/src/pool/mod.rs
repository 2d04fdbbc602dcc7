//! Pooling and its gradient.
//!
//! Each pixel of a result gathers from a box of the operand's pixels: a window from the cells that
//! it covers, and a cell's gradient from the windows that cover it. So tasks never share a pixel.

mod pixels;
mod sources;
mod tapped;
mod wide;

use alloc::boxed::Box;

use bitgrad_ir::{DType, Op, Pooling, Window};

use self::pixels::Pixels;
use self::sources::{Line, Table};
use crate::parallel::{Disjoint, TASK_ELEMENTS};
use crate::routine::{Choice, Request, Routine};
use crate::simd::{LANES, name_on};
use crate::{Cpu, Fault};

/// Wide windows that overlap can need tables far larger than the data. The reference takes those.
const MAX_ENTRIES: usize = 1 << 24;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Max,
    /// The lanes are words of `Bit`. A maximum is -1, a set bit, only if every cell is.
    MaxOfBits,
    MaxWithTap,
    Average,
    MaxGrad,
    AverageGrad,
}

pub(crate) fn choose(request: &Request) -> Choice {
    let (from, to) = (request.operands[0], request.results[0]);
    let (kind, window) = match *request.op {
        _ if to.dtype == DType::F64 => return Ok(None),
        Op::Pool(Pooling::Max, window) if to.is_packed() => (Kind::MaxOfBits, window),
        Op::Pool(Pooling::Max, window) => (Kind::Max, window),
        Op::Pool(Pooling::MaxWithTap, window) => (Kind::MaxWithTap, window),
        Op::Pool(Pooling::Average, window) => (Kind::Average, window),
        Op::PoolGrad { window, .. } if request.operands.len() == 2 => (Kind::MaxGrad, window),
        Op::PoolGrad { window, .. } => (Kind::AverageGrad, window),
        _ => return Ok(None),
    };
    let dtype = if to.is_packed() { DType::F32 } else { to.dtype };
    let channels = to.row_bytes() / bytes(dtype);
    let is_gradient = matches!(kind, Kind::MaxGrad | Kind::AverageGrad);
    let (cells, windows) =
        if is_gradient { (to.shape, from.shape) } else { (from.shape, to.shape) };
    let (axes, sizes) = (window.axes_3d(), Window::spatial_3d(&from.shape));
    let [z, y, x] = core::array::from_fn(|axis| Line {
        axis: axes[axis],
        cells: Window::spatial_3d(&cells)[axis],
        windows: Window::spatial_3d(&windows)[axis],
        is_gradient,
        index_step: channels * sizes[axis + 1..].iter().product::<usize>(),
        tap_step: axes[axis + 1..].iter().map(|axis| axis.size).product(),
    });
    if z.entries().saturating_mul(y.entries()).max(x.entries()) > MAX_ENTRIES {
        return Ok(None);
    }
    let (y, height) = (&y, y.targets());
    let down = Table::new(z.targets() * height, |line| {
        z.sources(line / height)
            .flat_map(move |z| y.sources(line % height).map(move |y| z.then(&y)))
    });
    let pixels = to.shape.rows();
    let reads = window.taps().saturating_mul(windows.rows());
    let work = reads.saturating_mul(channels.next_multiple_of(LANES));
    let taps = request.operands.get(1).or(request.results.get(1));
    Ok(Some(Box::new(Pool {
        cpu: request.cpu,
        kind,
        has_long_sums: request.op.has_long_sums(request.operands),
        dtype,
        tap_dtype: taps.map_or(DType::U8, |taps| taps.dtype),
        down,
        across: Table::new(x.targets(), |target| x.sources(target)),
        image_len: sizes[0] * z.index_step,
        channels,
        pixels,
        task_pixels: pixels.div_ceil(work.div_ceil(2 * TASK_ELEMENTS)),
        work,
    })))
}

fn bytes(dtype: DType) -> usize {
    dtype.bits() / 8
}

struct Pool {
    cpu: Cpu,
    kind: Kind,
    has_long_sums: bool,
    dtype: DType,
    tap_dtype: DType,
    /// For each line of the result's images, and for each position along a line.
    down: Table,
    across: Table,
    /// The elements in one of the operand's images.
    image_len: usize,
    channels: usize,
    pixels: usize,
    task_pixels: usize,
    /// The lanes that are read in all.
    work: usize,
}

impl Pool {
    fn has_plain_taps(&self) -> bool {
        let has_taps = matches!(self.kind, Kind::MaxWithTap | Kind::MaxGrad) && !self.has_long_sums;
        let is_plain = self.dtype == DType::F32 && self.tap_dtype == DType::U8;
        crate::TRAINS && has_taps && is_plain && self.channels.is_multiple_of(LANES)
    }

    fn is_wide(&self) -> bool {
        let is_plain = matches!(self.kind, Kind::Max | Kind::Average) && !self.has_long_sums;
        is_plain && self.dtype == DType::F32 && self.channels.is_multiple_of(wide::STRIP)
    }
}

impl Routine for Pool {
    fn name(&self) -> &'static str {
        name_on!(self.cpu, "pool")
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        _: &mut [u8],
    ) -> Result<(), Fault> {
        let (values, taps) = results.split_at_mut(1);
        let has_taps = !taps.is_empty();
        let (values, taps) = (
            Disjoint::new(values[0]),
            Disjoint::new(taps.first_mut().map_or(&mut [][..], |taps| taps)),
        );
        let tasks = self.pixels.div_ceil(self.task_pixels);
        self.cpu.for_elements(self.work).for_each(tasks, &mut [], &|task, _| {
            let pixels = task * self.task_pixels..self.pixels.min((task + 1) * self.task_pixels);
            let own =
                |width| pixels.start * self.channels * width..pixels.end * self.channels * width;
            let tap_width = if has_taps { bytes(self.tap_dtype) } else { 0 };
            // SAFETY: no other task has these pixels.
            let results =
                unsafe { [values.part(own(bytes(self.dtype))), taps.part(own(tap_width))] };
            self.cpu.vectorized(Pixels { pool: self, pixels, operands, results });
        });
        Ok(())
    }
}
