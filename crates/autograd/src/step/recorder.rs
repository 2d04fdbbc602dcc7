//! Builds the graph of an eager pass while it runs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bitgrad_ir::{Type, Value};

use crate::session::{Observer, Source, Trace};
use crate::storage::Bytes;
use crate::{Tensor, Vars};

#[derive(Clone, Default)]
pub(super) struct Recorder(Arc<Mutex<Recording>>);

#[derive(Default)]
struct Recording {
    trace: Trace,
    /// By the address of their bytes, which the weak reference keeps from being used again.
    values: HashMap<(usize, Type), (Weak<Bytes>, Value)>,
}

impl Recorder {
    pub fn new(vars: &Vars, batch: &[Tensor]) -> Self {
        let mut recording = Recording::default();
        let variables = vars.iter().map(|(var, value)| (Source::Var(var.clone()), value));
        for (source, input) in variables.chain((0..).map(Source::Batch).zip(batch)) {
            let value = recording.trace.input(input.ty, source);
            recording.define(input, value);
        }
        Self(Arc::new(Mutex::new(recording)))
    }

    pub fn observer(&self) -> Observer {
        let recorder = self.clone();
        Arc::new(move |origin, op, operands, results| {
            let mut recording = recorder.lock();
            let operands: Vec<_> =
                operands.iter().map(|operand| recording.value(operand)).collect();
            let Trace { graph, origins, .. } = &mut recording.trace;
            let values = graph.push(op.clone(), &operands, origins.len() as u32);
            origins.push(origin.clone());
            let values = values.expect("it has run");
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
