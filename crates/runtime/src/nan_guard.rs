//! Refuses a run in which a sign or an integer hides a NaN. The method is that of [`bitgrad_cpu::nan`].

use alloc::vec::Vec;
use core::cell::OnceCell;

use bitgrad_cpu::nan::{self, Culprit};
use bitgrad_cpu::{Buffer, Cpu};
use bitgrad_ir::{DType, Graph, passes};

use crate::folded::Constants;
use crate::{Error, Model, compiled};

pub(crate) struct NanGuard {
    /// The model's inputs on which a sign or an integer depends, and such states, and their dtypes.
    watched: Vec<(usize, DType)>,
    /// Whether one depends on a constant that holds NaN.
    doubts_every_run: bool,
    batch: usize,
    cpu: Cpu,
}

impl NanGuard {
    /// Adds its probes to the model's unfused graph, behind the model's own outputs.
    pub fn new(
        model: &Model,
        constants: &Constants,
        plain: &mut Graph,
        batch: usize,
        cpu: Cpu,
    ) -> Self {
        let reaches = passes::reaches_cast_without_nan(plain);
        let (mut watched, mut doubts_every_run, mut known) = (Vec::new(), false, Vec::new());
        let first_cache = model.inputs().len() + model.loaded.description.states.len();
        for (position, &input) in plain.inputs().iter().enumerate() {
            let constant = constants.get(model, position);
            // Encoded floats have all their values in a palette.
            let palette = constants.encoded(position).map(|encoded| encoded.palette_bytes);
            let constant = constant.map(|bytes| &bytes[..palette.unwrap_or(bytes.len())]);
            match constant {
                _ if !reaches[input.index()] => {}
                Some(bytes) => doubts_every_run |= nan::has_nan(plain.type_of(input).dtype, bytes),
                // A cache's rows are scanned once, as they join it.
                None if position >= first_cache => {}
                None => watched.push((position, plain.type_of(input).dtype)),
            }
            known.push(constant);
        }
        passes::probe_for_nan(plain, &known);
        Self { watched, doubts_every_run, batch, cpu }
    }

    /// `probes` are the results of the run that follow those of the model and its state.
    pub fn check<'a>(
        &self,
        model: &Model,
        constants: &Constants,
        given: &dyn Fn(usize) -> &'a [u8],
        probes: &[Buffer],
        doubts_caches: bool,
    ) -> Result<(), Error> {
        let ports = model.inputs();
        let is_moderate = |&(position, dtype): &(usize, DType)| {
            nan::is_within(self.cpu, nan::MODERATE, dtype, given(position))
        };
        if !(self.doubts_every_run || doubts_caches)
            && self.watched.iter().all(is_moderate)
            && probes.iter().all(|probe| nan::is_finite(DType::F32, probe))
        {
            return Ok(());
        }
        // Built again, so that a runner need not keep it.
        let description = &model.loaded.description;
        let plain = compiled::graph(description, &model.sizes(self.batch)?)?;
        let expanded: Vec<_> = plain.inputs().iter().map(|_| OnceCell::new()).collect();
        let input = |position: usize| {
            let Some(bytes) = constants.get(model, position) else { return Ok(given(position)) };
            if constants.encoded(position).is_none() {
                return Ok(bytes);
            }
            let constant = &description.constants[position - description.varying()];
            let expand = || constant.expand(bytes, &mut model.loaded.limits.memory(1));
            expanded[position].get_or_init(expand).as_deref().map_err(Error::clone)
        };
        let mut memory = model.loaded.limits.memory(compiled::samples(model, self.batch));
        let admit = &mut |bytes: usize| memory.spend(bytes as u64);
        let batch: Vec<_> = (0..ports.len()).collect();
        let Some(found) = nan::find_hidden_nan(self.cpu, &plain, &batch, &input, admit)? else {
            return Ok(());
        };
        Err(match found.culprit {
            Culprit::Input(port) if port < ports.len() => {
                found.error(format_args!("input {:?}", ports[port].name()))
            }
            Culprit::Input(port) if port < description.varying() => {
                found.error("the runner's state")
            }
            Culprit::Input(_) => found.error("a constant of the model"),
            Culprit::Node(site) => {
                let layer = &description.layers[plain.nodes()[site.node].tag as usize].name;
                found.error(format_args!("`{}` in {layer:?}", site.op(&plain).0.name()))
            }
        })
    }
}
