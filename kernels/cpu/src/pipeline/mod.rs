//! Runs neighbouring convolutions and pools depth first: a band of rows goes through all of them
//! before the next band starts, so the images between them never leave the second-level cache.
//!
//! Each band runs the ordinary kernels, whose results do not depend on how many rows they are given.
//! `docs/kernels/README.md` has a picture.

mod chains;
mod schedule;
#[cfg(test)]
mod tests;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;

use bitgrad_ir::{Axis, Graph, MAX_OPERANDS, Node, Op, Type, Value, Window};

pub(crate) use self::chains::find_chains;
use self::schedule::Band;
use crate::parallel::Disjoint;
use crate::routine::Routine;
use crate::scratch::Carver;
use crate::{Cpu, Fault, Kernel};

/// One chain of nodes. Its operands are theirs, less those that they pass to each other.
struct Pipeline {
    cpu: Cpu,
    images: usize,
    stages: Vec<Stage>,
    /// What each task does to an image. Several tasks share one only if there are few.
    segments: Vec<Vec<Band>>,
}

struct Stage {
    /// The position of its first operand among the chain's, not counting what the last stage gives.
    first_operand: usize,
    operands: Vec<Rows>,
    results: Vec<Rows>,
    /// One for each shape of band.
    kernels: Vec<(BandShape, Kernel)>,
    /// The bytes of the line buffer that it writes. The last stage has none.
    buffer_bytes: usize,
}

/// The rows of a band's input, and the padding above and below them.
type BandShape = [usize; 3];

/// How a value divides into rows.
#[derive(Clone, Copy)]
enum Rows {
    /// Every band reads all of it.
    Shared,
    Of {
        height: usize,
        row_bytes: usize,
    },
}

impl Rows {
    fn of(ty: Type) -> Self {
        Self::Of { height: ty.shape[1], row_bytes: row_bytes(ty) }
    }

    fn bytes(self, image: usize, rows: &Range<usize>) -> Option<Range<usize>> {
        let Self::Of { height, row_bytes } = self else { return None };
        Some((image * height + rows.start) * row_bytes..(image * height + rows.end) * row_bytes)
    }
}

/// Of one row of one image.
fn row_bytes(ty: Type) -> usize {
    ty.shape[2] * ty.row_bytes()
}

fn window_of(op: &Op) -> Option<&Window> {
    if let Op::Conv { conv, .. } = op {
        return Some(&conv.window);
    }
    if let Op::Pool(_, window) = op { Some(window) } else { None }
}

/// The operands of a chain that [`find_chains`] gave.
pub(crate) fn operands(chain: &[Node]) -> Vec<Value> {
    let own = chain.iter().enumerate().flat_map(|(stage, node)| &node.operands[stage.min(1)..]);
    own.copied().collect()
}

/// The routine of a chain that [`find_chains`] gave. Writes the name of each node's kernel.
pub(crate) fn prepare(
    cpu: Cpu,
    graph: &Graph,
    chain: &[Node],
    constants: &[Option<&[u8]>],
    names: &mut [&'static str],
) -> Result<Box<dyn Routine>, Fault> {
    let images = graph.type_of(chain[0].operands[0]).shape[0];
    let mut segments = schedule::segments(graph, chain, cpu.threads().div_ceil(images));
    let (mut stages, mut first_operand) = (Vec::new(), 0);
    for (position, node) in chain.iter().enumerate() {
        let (types, results) = (graph.types_of(&node.operands), graph.types_of(&node.results));
        let rows = |(operand, &ty): (usize, &Type)| match operand {
            0 => Rows::of(ty),
            2.. if ty.shape == results[0].shape => Rows::of(ty),
            _ => Rows::Shared,
        };
        let mut stage = Stage {
            first_operand,
            operands: types.iter().enumerate().map(rows).collect(),
            results: results.iter().copied().map(Rows::of).collect(),
            kernels: Vec::new(),
            buffer_bytes: 0,
        };
        for band in segments.iter_mut().flatten().filter(|band| band.stage == position) {
            let shape = [band.input.len(), band.padding[0], band.padding[1]];
            band.kernel = stage.kernels.iter().take_while(|(known, _)| *known != shape).count();
            if band.kernel == stage.kernels.len() {
                let weights = node.operands.get(1).and_then(|weights| constants[weights.index()]);
                let (op, types) = stage.for_band(&node.op, &types, band)?;
                stage.kernels.push((
                    shape,
                    Kernel::new(cpu.with_threads(1), &op, &types, &[None, weights])?,
                ));
            }
            if position + 1 < chain.len() {
                let bytes = (band.kept.len() + band.output.len()) * row_bytes(results[0]);
                stage.buffer_bytes = stage.buffer_bytes.max(bytes);
            }
        }
        first_operand += types.len() - position.min(1);
        names[position] = stage.kernels[0].1.name();
        stages.push(stage);
    }
    let cpu = cpu.for_tasks(images * segments.len());
    Ok(Box::new(Pipeline { cpu, images, stages, segments }))
}

impl Stage {
    /// The op and the operand types of one band of one image.
    fn for_band(&self, op: &Op, types: &[Type], band: &Band) -> Result<(Op, Vec<Type>), Fault> {
        let (mut op, mut types) = (op.clone(), types.to_vec());
        if let Op::Conv { conv: bitgrad_ir::Conv { window, .. }, .. } | Op::Pool(_, window) =
            &mut op
        {
            let ([before, after], axes) = (band.padding, window.axes());
            *window = Window::new(&[Axis { before, after, ..axes[0] }, axes[1]])?;
        }
        for (operand, (ty, rows)) in types.iter_mut().zip(&self.operands).enumerate() {
            if let Rows::Of { .. } = rows {
                let rows = if operand == 0 { &band.input } else { &band.output };
                *ty = Type::new(ty.dtype, &[1, rows.len(), ty.shape[2], ty.shape[3]])?;
            }
        }
        Ok((op, types))
    }
}

impl Pipeline {
    /// The line buffers, and the kernels' scratch.
    fn carve<'a>(
        &self,
        carver: &mut Carver<'a>,
    ) -> ([&'a mut [u8]; chains::MAX_STAGES], &'a mut [u8]) {
        let buffers = core::array::from_fn(|stage| {
            carver.take(self.stages.get(stage).map_or(0, |it| it.buffer_bytes))
        });
        let kernels = self.stages.iter().flat_map(|stage| &stage.kernels);
        (buffers, carver.take(kernels.map(|(_, kernel)| kernel.scratch_bytes()).max().unwrap_or(0)))
    }

    /// # Safety
    /// No other thread uses these rows of the results.
    unsafe fn run_segment(
        &self,
        (image, bands): (usize, &[Band]),
        operands: &[&[u8]],
        results: &[Disjoint<u8>],
        scratch: &mut [u8],
    ) {
        let (mut buffers, scratch) = self.carve(&mut Carver::new(scratch));
        for band in bands {
            let stage = &self.stages[band.stage];
            let (earlier, later) = buffers.split_at_mut(band.stage);
            let mut own: [&[u8]; MAX_OPERANDS] = [&[]; MAX_OPERANDS];
            let mut given = operands[stage.first_operand..].iter();
            for (operand, (own, rows)) in own.iter_mut().zip(&stage.operands).enumerate() {
                let wanted = if operand == 0 { &band.input } else { &band.output };
                let (whole, bytes) = match earlier.last().filter(|_| operand == 0) {
                    Some(buffer) => (&**buffer, rows.bytes(0, &(0..wanted.len()))),
                    None => (
                        *given.next().expect("the chain has its operands"),
                        rows.bytes(image, wanted),
                    ),
                };
                *own = bytes.map_or(whole, |bytes| &whole[bytes]);
            }
            let mut written: [&mut [u8]; MAX_OPERANDS] = Default::default();
            let bytes =
                |rows: Rows, image, range| rows.bytes(image, range).expect("results have rows");
            if band.stage + 1 < self.stages.len() {
                let (rows, fresh) =
                    (stage.results[0], band.kept.len()..band.kept.len() + band.output.len());
                later[0].copy_within(bytes(rows, 0, &band.kept), 0);
                written[0] = &mut later[0][bytes(rows, 0, &fresh)];
            } else {
                for ((written, &rows), result) in
                    written.iter_mut().zip(&stage.results).zip(results)
                {
                    // SAFETY: the caller's promise.
                    *written = unsafe { result.part(bytes(rows, image, &band.output)) };
                }
            }
            let (own, written) =
                (&own[..stage.operands.len()], &mut written[..stage.results.len()]);
            stage.kernels[band.kernel]
                .1
                .run(own, written, scratch)
                .expect("the band fits its kernel");
        }
    }
}

impl Routine for Pipeline {
    fn name(&self) -> &'static str {
        "pipeline"
    }

    fn scratch_bytes(&self) -> usize {
        self.cpu.scratch_for_threads(Carver::measure(|carver| self.carve(carver)))
    }

    fn heap_bytes(&self) -> u64 {
        let kernels = self.stages.iter().flat_map(|stage| &stage.kernels);
        let most = kernels.map(|(_, kernel)| kernel.heap_bytes()).max().unwrap_or(0);
        most.saturating_mul(self.cpu.threads() as u64)
    }

    fn run(
        &self,
        operands: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let mut shared = [Disjoint::new(&mut []); MAX_OPERANDS];
        shared.iter_mut().zip(results).for_each(|(shared, result)| *shared = Disjoint::new(result));
        let segments = self.segments.len();
        self.cpu.for_each(self.images * segments, scratch, &|task, scratch| {
            let segment = (task / segments, &*self.segments[task % segments]);
            // SAFETY: each row of each image is in one segment.
            unsafe { self.run_segment(segment, operands, &shared, scratch) }
        });
        Ok(())
    }
}
