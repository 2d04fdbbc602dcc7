//! Refuses a step in which a sign or an integer hides a NaN. The method is that of
//! [`bitgrad_cpu::nan`].

use std::collections::HashMap;

use bitgrad_cpu::Buffer;
use bitgrad_cpu::nan::{self, Culprit};
use bitgrad_ir::{Binary, Graph, Instruction, Op, Output, Program, passes};

use super::recorder::Recorder;
use super::{Compiled, Step};
use crate::session::{Execution, Source, Trace, stray_tensor};
use crate::storage::{Bytes, Storage};
use crate::{DType, Device, Precision, Result, Tensor, Var, Vars};

/// Larger magnitudes may round to an infinity in `f16`.
const MODERATE_IN_F16: f32 = (1 << 15) as f32;

/// What a compiled step looks at after each run.
#[derive(Default)]
pub(super) struct Watch {
    /// The tensors of the batch on which a sign or an integer depends.
    batch: Vec<usize>,
    /// The variables on which one does.
    variables: Vec<Var>,
    /// Whether one depends on a constant that holds NaN.
    doubts_every_run: bool,
}

impl Watch {
    /// Adds its probes to `graph`, a copy of the trace's, behind the step's own results.
    pub fn new(trace: &Trace, graph: &mut Graph) -> Result<Self> {
        let reaches = passes::reaches_cast_without_nan(graph);
        let (mut watch, mut known) = (Self::default(), vec![None; trace.sources.len()]);
        for (position, (source, &input)) in trace.sources.iter().zip(graph.inputs()).enumerate() {
            let dtype = graph.type_of(input).dtype;
            match source {
                _ if !(reaches[input.index()] && dtype.is_float()) => {}
                Source::Batch(position) => watch.batch.push(*position),
                Source::Var(var) => watch.variables.push(var.clone()),
                Source::Constant(bytes) => {
                    let bytes = bytes.host()?;
                    watch.doubts_every_run |= nan::has_nan(dtype, bytes);
                    known[position] = Some(bytes);
                }
                Source::Host(_) => {}
            }
        }
        passes::probe_for_nan(graph, &known);
        Ok(watch)
    }
}

impl Trace {
    /// The graph with its probes for NaN, which is what a compiled step gives to the passes.
    pub fn probed_graph(&self) -> Result<Graph> {
        let mut graph = self.graph.clone();
        Watch::new(self, &mut graph).map(|_| graph)
    }
}

impl<Mode> Step<'_, Mode> {
    /// After a replay, whose results and probes are in `memory`.
    pub(super) fn check_replay(
        &self,
        compiled: &Compiled,
        vars: &Vars,
        batch: &[Tensor],
    ) -> Result<()> {
        let Compiled { watch, layout, trace, .. } = compiled;
        let is_skipped = layout.is_skipped(&self.memory)?;
        let mut has_doubt = watch.doubts_every_run || vars.has_doubtful(&watch.variables);
        for probe in &self.memory.results[layout.uses.len()..] {
            has_doubt |= !is_skipped && !nan::is_finite(DType::F32, probe.host()?);
        }
        let is_f16 = self.settings.precision == Precision::F16;
        let limit = if is_f16 { MODERATE_IN_F16 } else { nan::MODERATE };
        for &position in &watch.batch {
            has_doubt |= !is_within(limit, &batch[position], vars.device())?;
        }
        if has_doubt { self.search(trace, vars, batch, is_skipped) } else { Ok(()) }
    }

    /// Runs an eager pass again, in which a sign or an integer met a value that was not moderate.
    pub(super) fn check_eager(
        &self,
        vars: &Vars,
        batch: &[Tensor],
        is_skipped: bool,
    ) -> Result<()> {
        let recorder = Recorder::new(vars, batch);
        let finished = self.pass(vars, batch, Execution::Observed(recorder.observer()))?;
        self.search(&recorder.finish(&finished.results), vars, batch, is_skipped)
    }

    /// Runs on the host. In a step that is skipped, an overflow does no harm, or is reported anyway.
    fn search(&self, trace: &Trace, vars: &Vars, batch: &[Tensor], is_skipped: bool) -> Result<()> {
        let Trace { graph, sources, origins, .. } = trace;
        let (mut feeds, mut of_batch) = (HashMap::new(), Vec::new());
        for (input, (source, &value)) in sources.iter().zip(graph.inputs()).enumerate() {
            match source {
                Source::Host(fill) => {
                    let mut feed = Buffer::zeroed(graph.type_of(value).bytes())?;
                    fill(vars, &mut feed);
                    feeds.insert(input, feed);
                }
                Source::Batch(_) => of_batch.push(input),
                Source::Var(_) | Source::Constant(_) => {}
            }
        }
        let bytes = |input: usize| match &sources[input] {
            Source::Batch(position) => batch[*position].storage().ok_or_else(stray_tensor)?.host(),
            Source::Var(var) => vars.get(var)?.storage().ok_or_else(stray_tensor)?.host(),
            Source::Constant(storage) => storage.host(),
            Source::Host(_) => Ok(&*feeds[&input]),
        };
        let cpu = vars.device().kernels();
        let Some(found) = nan::find_hidden_nan(cpu, graph, &of_batch, &bytes, &mut |_| Ok(()))?
        else {
            return Ok(());
        };
        Err(match found.culprit {
            Culprit::Node(_) if is_skipped => return Ok(()),
            Culprit::Node(site) => {
                let ((op, inner), tag) = (site.op(graph), graph.nodes()[site.node].tag);
                let origin = inner.unwrap_or(&origins[tag as usize]);
                origin.blame(found.error(format_args!("`{}`", op.name())))
            }
            Culprit::Input(input) => match &sources[input] {
                Source::Batch(position) => found.error(self.input_name(*position)),
                Source::Var(var) => found.error(format_args!("`{}`", var.path())),
                Source::Constant(_) | Source::Host(_) => found.error("a constant of the model"),
            },
        })
    }
}

/// Whether every magnitude is less than `limit`, a power of two, which NaN is not.
pub(crate) fn is_within(limit: f32, tensor: &Tensor, device: Device) -> Result<bool> {
    let Some(storage) = tensor.storage().filter(|_| tensor.dtype().is_float()) else {
        return Ok(true);
    };
    if matches!(**storage, Bytes::Host(_) | Bytes::Given(_)) || !device.is_gpu() {
        return Ok(nan::is_within(device.kernels(), limit, tensor.dtype(), storage.host()?));
    }
    // The factor makes an infinity of the limit. Only the column sums of `x - x` leave the GPU.
    let factor = Tensor::from((2f64.powi(f32::MAX_EXP) / f64::from(limit)) as f32);
    let instructions = vec![
        Instruction::Cast(DType::F32, 0),
        Instruction::Binary(Binary::Mul, 2, 1),
        Instruction::Binary(Binary::Sub, 3, 3),
    ];
    let program = Program { inputs: 2, instructions, outputs: vec![Output::ColumnSum(4)] };
    let operands: [&Storage; 2] = [storage, factor.storage().ok_or_else(stray_tensor)?];
    let op = Op::Map { shape: tensor.ty.shape, program };
    let sums = device.run(&op, &[tensor.ty, factor.ty], &operands)?;
    Ok(nan::is_finite(DType::F32, sums[0].host()?))
}
