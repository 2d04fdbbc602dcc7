//! Traces a network in eval mode, at one size of each axis.

mod lookups;

use std::ops::Range;
use std::panic::Location;
use std::sync::{Arc, OnceLock};

use bitgrad_autograd::internal::{self, Bytes, Execution, SizeRead, Source, StatePort, Trace};
use bitgrad_autograd::{Cx, DType, Error, ErrorKind, Result, Step, Tensor, Vars};
use bitgrad_cpu::Buffer;
use bitgrad_ir::{Type, passes};
use bitgrad_layers::Network;
use bitgrad_runtime::internal::{Input, Sizes};

use crate::axes::Axes;

/// What is traced.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub network: &'a Network<'a>,
    pub vars: &'a Vars,
    pub axes: &'a Axes,
    pub caller: &'static Location<'static>,
}

/// One trace, without the ops that no output needs.
///
/// Its outputs are the network's, and then three for each piece of state: the input that holds it,
/// its initial value or a cache's length, and what it hands on.
pub(crate) struct Capture {
    pub batch: usize,
    /// That of each open axis.
    pub sizes: Vec<usize>,
    pub trace: Trace,
    pub carried: Vec<Carried>,
    /// The sizes that the user's code has read, if an axis is open.
    pub reads: Vec<SizeRead>,
}

/// One piece of state.
#[derive(Clone)]
pub(crate) struct Carried {
    pub name: String,
    pub cache_axis: Option<usize>,
    /// The origins of the ops that may look across frames.
    pub ops: Range<usize>,
}

impl Capture {
    pub fn new(subject: Subject, batch: usize, sizes: &[usize]) -> Result<Self> {
        let Subject { network, vars, axes, caller } = subject;
        let placeholder = |input: &Input| {
            let sample = Sizes::new(batch, sizes, &[]).all(&input.shape)?;
            let ty = Type::new(input.dtype, &[&[batch], &sample[..]].concat())?;
            // A capture reads only its type.
            Ok(internal::from_storage(ty, &Arc::new(Bytes::Host(Buffer::default()))))
        };
        let inputs = axes.inputs.iter().map(placeholder).collect::<Result<Vec<_>>>()?;
        let noted = OnceLock::<(Vec<Carried>, Vec<SizeRead>)>::new();
        let step = Step::eval_variadic(|cx, inputs| {
            internal::begin_export(cx, !sizes.is_empty());
            let call = || -> Vec<Tensor> {
                internal::called_from(cx, caller, || {
                    network.call_with_softmax(cx, inputs).iter().map(readable).collect()
                })
            };
            let (mut outputs, ports) =
                if axes.time.is_some() { internal::streaming(cx, call) } else { (call(), vec![]) };
            let ports = ports.into_iter().map(|port| hand_on(cx, port, &mut outputs)).collect();
            noted.get_or_init(|| (ports, internal::size_reads(cx)));
            outputs
        });
        let finished = internal::pass(&step, vars, &inputs, Execution::Captured)
            .map_err(|error| error.context(axes.place(batch, sizes)))?;
        let (carried, reads) = noted.get().cloned().unwrap_or_default();
        let mut trace = finished.trace.expect("the pass was a capture");
        // Metrics and inspections come behind these.
        trace.graph.truncate_outputs(network.outputs().len() + 3 * carried.len());
        passes::remove_dead_code(&mut trace.graph);
        let capture = Self { batch, sizes: sizes.into(), trace, carried, reads };
        if !sizes.is_empty() {
            lookups::check(&capture, vars)
                .map_err(|error| error.context(axes.place(batch, sizes)))?;
        }
        Ok(capture)
    }

    /// Those of its inputs that are neither variables nor change from run to run.
    pub fn constant_bytes(&self) -> usize {
        let Trace { graph, sources, .. } = &self.trace;
        let inputs = graph.inputs().iter().zip(sources);
        let constants = inputs.filter(|(_, source)| matches!(source, Source::Constant(_)));
        constants.map(|(&input, _)| graph.type_of(input).bytes()).sum()
    }

    /// The value of one of the graph's inputs, unless it changes from run to run.
    pub fn data(&self, position: usize, vars: &Vars) -> Result<Option<Tensor>> {
        let ty = self.trace.graph.type_of(self.trace.graph.inputs()[position]);
        Ok(match &self.trace.sources[position] {
            Source::Batch(_) => None,
            Source::Var(var) => Some(vars.get(var)?.clone()),
            Source::Constant(bytes) => Some(internal::on_host(&internal::from_storage(ty, bytes))?),
            Source::Host(fill) => {
                let mut bytes = Buffer::zeroed(ty.bytes())?;
                fill(vars, &mut bytes);
                Some(internal::from_buffer(ty, bytes))
            }
        })
    }
}

fn hand_on(cx: &Cx, port: StatePort, outputs: &mut Vec<Tensor>) -> Carried {
    let StatePort { name, current, companion, cache_axis, next, ops } = port;
    let next = next.unwrap_or_else(|| {
        let call = if cache_axis.is_some() { "append" } else { "carry" };
        cx.fail(Error::new(ErrorKind::Usage, format!("`{name}` was never given to `Cx::{call}`")))
    });
    outputs.extend([current, companion, next]);
    Carried { name, cache_axis, ops }
}

/// In a type that the runtime returns.
fn readable(output: &Tensor) -> Tensor {
    output.cast(match output.dtype() {
        dtype @ (DType::I32 | DType::I8) => dtype,
        DType::U8 | DType::Bool => DType::U8,
        _ => DType::F32,
    })
}
