//! What is timed: a model of the zoo, through the runtime or in a training step.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use bitgrad_autograd::internal::{self, Compiled, Memory};
use bitgrad_autograd::{DType, Device, Step, Tensor, Vars};
use bitgrad_benches::peak_rise;
use bitgrad_cpu::{Cpu, Executable};
use bitgrad_layers::Layer;
use bitgrad_layers::losses::cross_entropy;
use bitgrad_runtime::Runner;
use bitgrad_train::optimizers::{Adam, Optimizer};
use bitgrad_zoo::{Architecture, Built};

use crate::Result;

pub trait Workload {
    fn run(&mut self) -> Result;

    /// Runs once, adding each node's time to its entry.
    fn run_timed(&mut self, times: &mut [Duration]) -> Result;

    fn executable(&self) -> &Executable;

    /// The layer behind a node's tag.
    fn layer(&self, tag: usize) -> &str;
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Infer,
    Train,
    Memory,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Case {
    kind: Kind,
    architecture: Architecture,
    batch: usize,
    side: usize,
}

impl FromStr for Case {
    type Err = Box<dyn std::error::Error + Send + Sync>;

    fn from_str(text: &str) -> Result<Self> {
        let [kind, model, batch, side] = text.split(' ').collect::<Vec<_>>()[..] else {
            return Err(format!("{text:?} is not KIND MODEL BATCH SIDE").into());
        };
        let kind = match kind {
            "infer" => Kind::Infer,
            "train" => Kind::Train,
            "memory" => Kind::Memory,
            _ => return Err(format!("{kind:?} is not infer, train or memory").into()),
        };
        let architecture = Architecture::ALL.iter().find(|known| known.to_string() == model);
        let architecture = *architecture.ok_or(format!("the zoo has no {model}"))?;
        Ok(Self { kind, architecture, batch: batch.parse()?, side: side.parse()? })
    }
}

impl Case {
    /// From a line of the protocol, with the time that it may take.
    pub fn requested(line: &str) -> Result<(Self, Duration)> {
        let (case, millis) = line.rsplit_once(' ').ok_or("the request has no duration")?;
        Ok((case.parse()?, Duration::from_millis(millis.parse()?)))
    }

    #[cfg(feature = "cuda")]
    pub fn is_inference(self) -> bool {
        self.kind == Kind::Infer
    }

    pub fn is_memory(self) -> bool {
        self.kind == Kind::Memory
    }

    pub fn warmed_up(self, cpu: Cpu) -> Result<Box<dyn Workload>> {
        let setup = self.setup(device(cpu))?;
        let mut workload: Box<dyn Workload> = match self.kind {
            Kind::Infer => Box::new(Inference::new(&setup, cpu)?),
            Kind::Train | Kind::Memory => Box::new(Training::new(setup)?),
        };
        workload.run()?;
        Ok(workload)
    }

    /// How far resident memory rises over two steps, from where it stands with a model and a batch.
    pub fn peak_growth(self, cpu: Cpu) -> Result<u64> {
        let setup = self.setup(device(cpu))?;
        peak_rise(|| {
            let mut training = Training::new(setup)?;
            training.run()?;
            training.run()
        })
    }

    pub fn setup(self, device: Device) -> Result<Setup> {
        let (channels, classes) = match self.architecture {
            Architecture::MnistTutorial => (1, 10),
            Architecture::BinaryNet => (3, 10),
            _ => (3, 1000),
        };
        let mut vars = Vars::new(device, 0);
        let Self { batch, side, .. } = self;
        let model = self.architecture.build(vars.scope("net"), [side, side, channels], classes);
        let images = Tensor::random_normal([batch, side, side, channels], 1);
        let labels = (Tensor::random_uniform([batch], 2) * 10.0).cast(DType::I32);
        Ok(Setup { vars, model, batch: [images, labels] })
    }
}

/// Like `cpu`, it follows `BITGRAD_ISA`.
fn device(cpu: Cpu) -> Device {
    Device::cpu().threads(cpu.threads())
}

pub struct Setup {
    pub vars: Vars,
    pub model: Built,
    pub batch: [Tensor; 2],
}

struct Inference {
    runner: Runner,
    images: Tensor,
    pixels: Vec<f32>,
}

impl Inference {
    fn new(Setup { vars, model, batch: [images, _] }: &Setup, cpu: Cpu) -> Result<Self> {
        let packed = bitgrad_export::export(model, vars, model.input_shape())?.to_model()?;
        let runner = bitgrad_runtime::internal::runner_on(&packed, images.dim(0), cpu)?;
        Ok(Self { runner, images: images.clone(), pixels: images.to_vec() })
    }
}

impl Workload for Inference {
    fn run(&mut self) -> Result {
        Ok(self.runner.run(&self.pixels).map(drop)?)
    }

    fn run_timed(&mut self, times: &mut [Duration]) -> Result {
        let images = internal::bytes(&self.images).ok_or("the images have no values")?;
        Ok(bitgrad_runtime::internal::run_timed(&mut self.runner, &[images], times)?)
    }

    fn executable(&self) -> &Executable {
        bitgrad_runtime::internal::executable(&self.runner)
    }

    fn layer(&self, tag: usize) -> &str {
        &bitgrad_runtime::internal::description(self.runner.model()).layers[tag].name
    }
}

pub fn training_step(vars: &mut Vars, model: Built) -> Step<'static> {
    let params = vars.params("net");
    let adam = Adam::new(vars, &params, 1e-3);
    Step::new(move |cx, [images, labels]| {
        let loss = cross_entropy(&model.forward(cx, images), labels);
        adam.update(cx, &cx.gradients(&loss, &params));
        [loss]
    })
}

struct Training {
    step: Step<'static>,
    compiled: Arc<Compiled>,
    vars: Vars,
    batch: [Tensor; 2],
    /// For timed runs, which commit nothing.
    memory: Memory,
}

impl Training {
    fn new(Setup { mut vars, model, batch }: Setup) -> Result<Self> {
        let mut step = training_step(&mut vars, model);
        let compiled = internal::compiled(&mut step, &vars, &batch)?;
        Ok(Self { step, compiled, vars, batch, memory: Memory::default() })
    }
}

impl Workload for Training {
    fn run(&mut self) -> Result {
        Ok(self.step.run(&mut self.vars, &self.batch).map(drop)?)
    }

    fn run_timed(&mut self, times: &mut [Duration]) -> Result {
        let Self { compiled, vars, batch, memory, .. } = self;
        Ok(compiled.trace.execute(&compiled.executable, vars, batch, memory, Some(times))?)
    }

    fn executable(&self) -> &Executable {
        self.compiled.executable.cpu().expect("the step runs on the CPU")
    }

    fn layer(&self, tag: usize) -> &str {
        self.compiled.trace.origins[tag].layer.as_deref().unwrap_or("")
    }
}
