//! Refuses inputs whose NaN a sign would hide. The method is that of [`bitgrad_cpu::nan`].

use alloc::vec::Vec;

use bitgrad_cpu::{Cpu, nan};
use bitgrad_ir::Graph;

use crate::{Error, Model, compiled};

pub(crate) struct NanGuard {
    /// The model's float inputs on which a sign depends.
    watched: Vec<usize>,
    batch: usize,
    cpu: Cpu,
}

impl NanGuard {
    /// `plain` is the model's unfused graph.
    pub fn new(model: &Model, plain: &Graph, batch: usize, cpu: Cpu) -> Self {
        let mut watched = nan::inputs_of_signs(plain);
        watched.retain(|&position| position < model.inputs().len());
        Self { watched, batch, cpu }
    }

    pub fn check<'a>(&self, model: &Model, given: &dyn Fn(usize) -> &'a [u8]) -> Result<(), Error> {
        let ports = model.inputs();
        let is_suspect = |&port: &usize| !nan::is_finite(ports[port].dtype(), given(port));
        let suspects: Vec<usize> = self.watched.iter().copied().filter(is_suspect).collect();
        if suspects.is_empty() {
            return Ok(());
        }
        // Built again, so that a runner need not keep it.
        let plain = compiled::graph(&model.0.description, self.batch)?;
        let input = |position: usize| match position.checked_sub(ports.len()) {
            Some(constant) => Ok(model.constant(constant)),
            None => Ok(given(position)),
        };
        let mut memory = model.0.limits.memory(compiled::samples(model, self.batch));
        let admit = &mut |bytes: usize| memory.spend(bytes as u64);
        match nan::find_hidden_nan(self.cpu, &plain, &input, &suspects, admit)? {
            Some(found) => Err(found.error(format_args!("input {:?}", ports[found.input].name()))),
            None => Ok(()),
        }
    }
}
