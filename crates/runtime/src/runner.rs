use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

use bitgrad_cpu::{Buffer, Cpu, Executable, NodeFault};

use crate::carried::{Carried, Layout};
use crate::compiled::Compiled;
use crate::error::blame_the_file;
use crate::format::checksum_of;
use crate::{DType, Element, Error, ErrorKind, HAS_OPEN_SIZES, Model, Port, Values};

/// A [`Model`] with the memory to run one batch. A run allocates nothing, unless the model
/// computes in `f64`, or has an empty tensor or a pool with enormous windows, or a quantized layer
/// depends on a value that is not finite.
///
/// If the model [has state](Model::has_state), each run goes on where the last one ended. A run
/// that fails leaves the state as it was.
pub struct Runner {
    pub(crate) model: Model,
    pub(crate) compiled: Arc<Compiled>,
    pub(crate) outputs: Vec<Buffer>,
    pub(crate) workspace: Buffer,
    pub(crate) carried: Carried,
    batch: usize,
}

/// Runs an executable on inputs, into outputs, with a workspace.
type Run<'r> = dyn for<'a> FnMut(
        &Executable,
        &(dyn Fn(usize) -> &'a [u8] + Sync),
        &mut [Buffer],
        &mut Buffer,
    ) -> Result<(), NodeFault>
    + 'r;

impl Runner {
    /// Runs a model that has one input and one `f32` output. `input` is the whole batch, in
    /// row-major order, and so is the result.
    ///
    /// # Errors
    /// If the input has another type or length, or a NaN that a binary layer would hide, or the
    /// model has other inputs or outputs.
    pub fn run<T: Element>(&mut self, input: &[T]) -> Result<&[f32], Error> {
        let (inputs, outputs) = (self.model.inputs(), self.model.outputs());
        require!(
            Usage: inputs.len() == 1 && outputs.len() == 1,
            "the model takes {} and returns {}; use `run_named`", Names(inputs), Names(outputs)
        );
        let input = Values::new(input);
        self.check(&inputs[0], input)?;
        self.execute(|_| input.bytes)?.at(0)
    }

    /// Runs any model, given each input by name.
    ///
    /// ```no_run
    /// # use bitgrad_runtime::*;
    /// # fn main() -> Result<(), Error> {
    /// # let (image, age) = ([0u8; 784], [0.5f32]);
    /// let mut runner = Model::load("two_heads.bnn")?.runner(1)?;
    /// let outputs = runner.run_named(&[("image", Values::new(&image)), ("age", Values::new(&age))])?;
    /// let logits: &[f32] = outputs.get("logits")?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If an input is missing or unknown, or has another type or length, or a NaN that a binary
    /// layer would hide.
    pub fn run_named(&mut self, inputs: &[(&str, Values<'_>)]) -> Result<Outputs<'_>, Error> {
        let model = self.model.clone();
        let ports = model.inputs();
        // Inputs that come in the model's order need no search.
        let given = |position: usize| {
            let mut candidates = inputs.get(position).into_iter().chain(inputs);
            candidates.find(|(name, _)| *name == ports[position].name()).map(|&(_, values)| values)
        };
        for (position, port) in ports.iter().enumerate() {
            let missing = || {
                Error::new(
                    ErrorKind::Usage,
                    format_args!(
                        "the input {:?} is missing; the model takes {}",
                        port.name(),
                        Names(ports)
                    ),
                )
            };
            self.check(port, given(position).ok_or_else(missing)?)?;
        }
        require!(Usage: inputs.len() == ports.len(), "the model takes {}, but was given {} inputs", Names(ports), inputs.len());
        self.execute(|position| given(position).map_or(&[], |values| values.bytes))
    }

    /// Runs any model, given its inputs in the order of [`Model::inputs`].
    ///
    /// # Errors
    /// As [`Runner::run_named`].
    pub fn run_values(&mut self, inputs: &[Values<'_>]) -> Result<Outputs<'_>, Error> {
        let ports = self.model.inputs();
        require!(Usage: inputs.len() == ports.len(), "the model takes {}, but was given {} inputs", Names(ports), inputs.len());
        ports.iter().zip(inputs).try_for_each(|(port, &values)| self.check(port, values))?;
        self.execute(|position| inputs[position].bytes)
    }

    /// Begins a new stream: each state has its initial value again, and each cache is empty.
    pub fn reset(&mut self) {
        let Self { model, compiled, carried, .. } = self;
        carried.reset(compiled.initial.iter().filter_map(|&at| compiled.constants.get(model, at)));
    }

    /// A copy of the state. Any runner of this model with the same batch size can
    /// [restore](Runner::restore_state) it, on any machine.
    pub fn save_state(&self) -> Vec<u8> {
        self.carried.save(&self.model)
    }

    /// Goes on from where [`Runner::save_state`] was called.
    ///
    /// # Errors
    /// If the bytes are damaged, or of another model or batch size. The state is then as it was.
    pub fn restore_state(&mut self, saved: &[u8]) -> Result<(), Error> {
        self.carried.restore(&self.model, saved)
    }

    /// Trades states with another runner of this model, and copies nothing. So a stream can go on
    /// in chunks of another length.
    ///
    /// ```no_run
    /// # fn main() -> Result<(), bitgrad_runtime::Error> {
    /// let model = bitgrad_runtime::Model::load("text.bnn")?;
    /// let mut prompt = model.with_sizes(&[("length", 3)])?.runner(1)?;
    /// let mut step = model.with_sizes(&[("length", 1)])?.runner(1)?;
    /// prompt.run(&[7, 21, 4])?;
    /// step.swap_state(&mut prompt)?;
    /// let logits = step.run(&[19])?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If the other runner has another model, or a state of another size.
    pub fn swap_state(&mut self, other: &mut Self) -> Result<(), Error> {
        let [own, others] = [&self.model, &other.model].map(|model| checksum_of(model.as_bytes()));
        require!(Usage: own == others, "the two runners have different models");
        self.carried.swap(&mut other.carried)
    }

    /// The number of samples in each run.
    pub fn batch_size(&self) -> usize {
        self.batch
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// A runner for another thread, which shares this one's prepared weights. Its state is the
    /// initial one.
    ///
    /// # Errors
    /// If there is not enough memory.
    pub fn try_clone(&self) -> Result<Self, Error> {
        Self::with(self.model.clone(), self.compiled.clone(), self.batch)
    }

    pub(crate) fn new(model: &Model, batch: usize, cpu: Cpu) -> Result<Self, Error> {
        model.check_batch(batch)?;
        Self::with(
            model.clone(),
            Arc::new(Compiled::new(model, batch, cpu).map_err(blame_the_file)?),
            batch,
        )
    }

    fn with(model: Model, compiled: Arc<Compiled>, batch: usize) -> Result<Self, Error> {
        let graph = compiled.executable.plan().graph();
        let outputs =
            graph.outputs().iter().map(|&output| Buffer::zeroed(graph.type_of(output).bytes()));
        let outputs = outputs.collect::<Result<_, _>>()?;
        let mut runner = Self {
            carried: Carried::zeroed(compiled.layout.clone(), compiled.cpu)?,
            workspace: Buffer::zeroed(compiled.executable.workspace_bytes())?,
            outputs,
            model,
            compiled,
            batch,
        };
        if HAS_OPEN_SIZES {
            runner.reset();
        }
        Ok(runner)
    }

    fn check(&self, port: &Port, values: Values<'_>) -> Result<(), Error> {
        check_type(port, values.dtype)?;
        let (batch, wanted) = (self.batch, self.batch * port.size());
        require!(
            Shape: values.len == wanted,
            "{:?} takes {wanted} values, for a batch of {batch} with the shape {:?}, but was given {}",
            port.name(), port.shape(), values.len
        );
        Ok(())
    }

    pub(crate) fn execute<'a>(
        &mut self,
        given: impl Fn(usize) -> &'a [u8] + Sync,
    ) -> Result<Outputs<'_>, Error> {
        self.execute_by(&given, &mut |executable, input, outputs, workspace| {
            executable.run(input, outputs, workspace)
        })
    }

    pub(crate) fn execute_by<'a>(
        &mut self,
        given: &(dyn Fn(usize) -> &'a [u8] + Sync),
        run: &mut Run,
    ) -> Result<Outputs<'_>, Error> {
        let Self { model, compiled, outputs, workspace, carried, .. } = self;
        if HAS_OPEN_SIZES {
            carried.check_room(model)?;
        }
        let given = |position: usize| match position.checked_sub(model.inputs().len()) {
            Some(port) => &carried.buffers[port],
            None => given(position),
        };
        let input = |position| compiled.input(model, position, given);
        run(&compiled.executable, &input, outputs, workspace).map_err(
            |NodeFault { node, fault }| {
                let layer =
                    node.map(|node| compiled.executable.plan().graph().nodes()[node].tag as usize);
                let layer = layer.and_then(|layer| model.loaded.description.layers.get(layer));
                layer.into_iter().fold(fault.into(), |error: Error, layer| {
                    error.context(format_args!("in {:?}", layer.name))
                })
            },
        )?;
        let (buffers, rest) = outputs.split_at_mut(model.outputs().len());
        let Layout { states, caches } = &compiled.layout;
        let (next, probes) = rest.split_at_mut(states.len() + caches.len());
        compiled.nan_guard.check(
            model,
            &compiled.constants,
            &given,
            probes,
            carried.is_doubtful,
        )?;
        if HAS_OPEN_SIZES {
            carried.advance(next);
        }
        Ok(Outputs { ports: model.outputs(), buffers })
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").field("model", &self.model).field("batch", &self.batch).finish()
    }
}

/// The results of [`Runner::run_named`], which live until the next run.
#[derive(Clone, Copy, Debug)]
pub struct Outputs<'a> {
    ports: &'a [Port],
    buffers: &'a [Buffer],
}

impl<'a> Outputs<'a> {
    /// One output for the whole batch, in row-major order.
    ///
    /// # Errors
    /// If there is none of this name and type.
    pub fn get<T: Element>(&self, name: &str) -> Result<&'a [T], Error> {
        let unknown = || {
            Error::new(
                ErrorKind::Usage,
                format_args!(
                    "there is no output {name:?}; the model returns {}",
                    Names(self.ports)
                ),
            )
        };
        self.at(self.ports.iter().position(|port| port.name() == name).ok_or_else(unknown)?)
    }

    /// Each output, whatever its type, in the order of [`Model::outputs`].
    pub fn iter(&self) -> impl Iterator<Item = (&'a Port, Values<'a>)> + use<'a> {
        self.ports.iter().zip(self.buffers).map(|(port, bytes)| {
            let (dtype, len) = (port.dtype(), bytes.len() / (port.dtype().bits() / 8));
            (port, Values { dtype, len, bytes })
        })
    }

    fn at<T: Element>(&self, position: usize) -> Result<&'a [T], Error> {
        check_type(&self.ports[position], T::DTYPE)?;
        Ok(bytemuck::try_cast_slice(&self.buffers[position]).unwrap_or(&[]))
    }
}

fn check_type(port: &Port, given: DType) -> Result<(), Error> {
    require!(DType: port.dtype() == given, "{:?} is {}, not {given}", port.name(), port.dtype());
    Ok(())
}

struct Names<'a>(&'a [Port]);

impl fmt::Display for Names<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(Port::name)).finish()
    }
}
