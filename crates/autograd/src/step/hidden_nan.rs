//! Refuses a batch whose NaN a sign would hide. The method is that of [`bitgrad_cpu::nan`].

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bitgrad_cpu::{Buffer, nan};
use bitgrad_ir::{Binary, Instruction, Op, Output, Program, Type, Value};

use crate::session::{Observer, Source, Trace, stray_tensor};
use crate::storage::Bytes;
use crate::{DType, Device, Result, Tensor, Vars};

/// Those of the positions whose tensors hold an infinity or NaN.
pub(super) fn suspects(
    batch: &[Tensor],
    positions: impl IntoIterator<Item = usize>,
    device: Device,
) -> Result<Vec<usize>> {
    let mut suspects = Vec::new();
    for position in positions {
        if !is_finite(&batch[position], device)? {
            suspects.push(position);
        }
    }
    Ok(suspects)
}

fn is_finite(tensor: &Tensor, device: Device) -> Result<bool> {
    let Some(storage) = tensor.storage().filter(|_| tensor.dtype().is_float()) else {
        return Ok(true);
    };
    if matches!(**storage, Bytes::Host(_)) || !device.is_gpu() {
        return Ok(nan::is_finite(tensor.dtype(), storage.host()?));
    }
    // Only the column sums of `x - x` leave the GPU.
    let instructions =
        vec![Instruction::Binary(Binary::Sub, 0, 0), Instruction::Cast(DType::F32, 1)];
    let program = Program { inputs: 1, instructions, outputs: vec![Output::ColumnSum(2)] };
    let sums =
        device.run(&Op::Map { shape: tensor.ty.shape, program }, &[tensor.ty], &[storage])?;
    Ok(nan::is_finite(DType::F32, sums[0].host()?))
}

impl Trace {
    /// The positions in the batch of the float tensors on which a sign depends.
    pub(super) fn batch_of_signs(&self) -> Vec<usize> {
        let in_batch = |input: usize| match self.sources[input] {
            Source::Batch(position) => Some(position),
            _ => None,
        };
        nan::inputs_of_signs(&self.graph).into_iter().filter_map(in_batch).collect()
    }

    /// Follows the `suspects` of the batch through the graph, on the host.
    pub(super) fn refuse_hidden_nan(
        &self,
        vars: &Vars,
        batch: &[Tensor],
        suspects: &[usize],
        name: impl Fn(usize) -> String,
    ) -> Result<()> {
        if suspects.is_empty() {
            return Ok(());
        }
        let mut feeds = HashMap::new();
        let mut inputs = Vec::new();
        for (input, (source, &value)) in self.sources.iter().zip(self.graph.inputs()).enumerate() {
            match source {
                Source::Host(fill) => {
                    let mut feed = Buffer::zeroed(self.graph.type_of(value).bytes())?;
                    fill(vars, &mut feed);
                    feeds.insert(input, feed);
                }
                Source::Batch(position) if suspects.contains(position) => inputs.push(input),
                _ => {}
            }
        }
        let bytes = |input: usize| match &self.sources[input] {
            Source::Batch(position) => batch[*position].storage().ok_or_else(stray_tensor)?.host(),
            Source::Var(var) => vars.get(var)?.storage().ok_or_else(stray_tensor)?.host(),
            Source::Constant(storage) => storage.host(),
            Source::Host(_) => Ok(&*feeds[&input]),
        };
        let cpu = vars.device().kernels();
        let found = nan::find_hidden_nan(cpu, &self.graph, &bytes, &inputs, &mut |_| Ok(()))?;
        match found.map(|found| (found, &self.sources[found.input])) {
            Some((found, Source::Batch(position))) => Err(found.error(name(*position))),
            _ => Ok(()),
        }
    }
}

/// Builds the graph of an eager pass while it runs.
#[derive(Clone, Default)]
pub(super) struct Recorder(Arc<Mutex<Recording>>);

#[derive(Default)]
struct Recording {
    trace: Trace,
    /// By the address of their bytes, which the weak reference keeps from being used again.
    values: HashMap<(usize, Type), (Weak<Bytes>, Value)>,
}

impl Recorder {
    pub fn new(batch: &[Tensor]) -> Self {
        let mut recording = Recording::default();
        for (position, input) in batch.iter().enumerate() {
            let value = recording.trace.input(input.ty, Source::Batch(position));
            recording.define(input, value);
        }
        Self(Arc::new(Mutex::new(recording)))
    }

    pub fn observer(&self) -> Observer {
        let recorder = self.clone();
        Arc::new(move |_, op, operands, results| {
            let mut recording = recorder.lock();
            let operands: Vec<_> =
                operands.iter().map(|operand| recording.value(operand)).collect();
            let values = recording.trace.graph.push(op.clone(), &operands, 0).expect("it has run");
            results.iter().zip(values).for_each(|(result, value)| recording.define(result, value));
        })
    }

    pub fn finish(self, results: &[Tensor]) -> Trace {
        let mut recording = std::mem::take(&mut *self.lock());
        for result in results {
            let value = recording.value(result);
            recording.trace.graph.output(value);
        }
        recording.trace
    }

    fn lock(&self) -> MutexGuard<'_, Recording> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Recording {
    fn define(&mut self, tensor: &Tensor, value: Value) {
        let storage = tensor.storage().expect("the pass is eager");
        self.values
            .insert((Arc::as_ptr(storage).addr(), tensor.ty), (Arc::downgrade(storage), value));
    }

    /// What no op of the pass has made becomes a constant.
    fn value(&mut self, tensor: &Tensor) -> Value {
        let storage = tensor.storage().expect("the pass is eager");
        if let Some(&(_, value)) = self.values.get(&(Arc::as_ptr(storage).addr(), tensor.ty)) {
            return value;
        }
        let value = self.trace.input(tensor.ty, Source::Constant(storage.clone()));
        self.define(tensor, value);
        value
    }
}
