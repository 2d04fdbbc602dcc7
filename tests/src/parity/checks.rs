//! What every case must pass.

use std::sync::LazyLock;

use bitgrad::prelude::*;
use bitgrad::{Error, ErrorKind};
use bitgrad_autograd::internal::{self, Execution};
use bitgrad_ir::{Op, Type};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::case::{Case, Sample, Trial};
use super::packed;
use crate::support::test_devices;

/// The precisions that each check runs in, unless it needs `f64`.
pub const PRECISIONS: [Precision; 3] = [Precision::F32, Precision::F16, Precision::BF16];

/// Steps in a row, so that state and replays count.
const STEPS: usize = 2;

/// Odd, so that work does not split evenly.
const THREADS: usize = 3;

/// Runs `work` where kernels find several threads, however few cores there are.
pub fn in_pool<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    static POOL: LazyLock<ThreadPool> = LazyLock::new(|| {
        ThreadPoolBuilder::new().num_threads(THREADS).build().expect("threads can be started")
    });
    POOL.install(work)
}

/// One column of the suite's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// The result is the one that the row expects, on every instruction set.
    Values,
    /// Each op, forward and backward, agrees with the reference on every instruction set.
    Devices,
    /// Gradients agree with `f64` finite differences.
    Gradients,
    /// Compiled runs have the bits of eager ones, on every instruction set.
    Modes,
    /// Several threads give the bits of one, eager and compiled.
    Threads,
    /// Exported and run by the runtime, it gives the bits of eval mode.
    Export,
}

/// Each op that a case applies to its first sample, with the types of its operands.
pub fn applied_ops(case: &Case) -> Result<Vec<(Op, Vec<Type>)>> {
    let Trial { step, vars, batch } =
        case.trial(&case.samples[0], Precision::F32, case.differentiable);
    let graph =
        internal::pass(&step, &vars, &batch, Execution::Captured)?.trace.unwrap_or_default().graph;
    let mut optimized = graph.clone();
    bitgrad_ir::passes::optimize(&mut optimized);
    let nodes = graph.nodes().iter().chain(optimized.nodes());
    Ok(nodes.map(|node| (node.op.clone(), graph.types_of(&node.operands))).collect())
}

impl Check {
    /// Every check.
    pub const ALL: [Self; 6] =
        [Self::Values, Self::Devices, Self::Gradients, Self::Modes, Self::Threads, Self::Export];

    /// Checks each of a case's samples that it applies to, and returns how many runs that took.
    ///
    /// # Errors
    /// The first failure, with the case, sample, precision and device.
    pub fn run(self, case: &Case) -> Result<usize> {
        let only_f32 = matches!(self, Self::Gradients | Self::Export);
        let precisions = if only_f32 { &PRECISIONS[..1] } else { &PRECISIONS[..] };
        self.run_on(case, precisions, |sample| self.devices(sample))
    }

    /// [`run`](Self::run) on one device, without the samples that would take an emulator too long.
    pub fn run_small(self, case: &Case, precisions: &[Precision], device: Device) -> Result<usize> {
        let applies = |sample: &Sample| !sample.large && !self.devices(sample).is_empty();
        self.run_on(case, precisions, |sample| Vec::from_iter(applies(sample).then_some(device)))
    }

    fn run_on(
        self,
        case: &Case,
        precisions: &[Precision],
        devices: impl Fn(&Sample) -> Vec<Device>,
    ) -> Result<usize> {
        let mut runs = 0;
        for (position, sample) in case.samples.iter().enumerate() {
            let devices = devices(sample);
            for &precision in precisions.iter().filter(|_| !devices.is_empty()) {
                let gradients = case.differentiable || self == Self::Gradients;
                let trial = case.trial(sample, precision, gradients);
                for &device in &devices {
                    let name = &case.name;
                    self.run_once(case, sample, &trial, precision, device).map_err(|error| {
                        error.context(format!("{name}, sample {position}, {precision:?}, {device}"))
                    })?;
                    runs += 1;
                }
            }
        }
        Ok(runs)
    }

    /// The reference comes first among the devices, and then the portable kernels.
    fn devices(self, sample: &Sample) -> Vec<Device> {
        let all = test_devices().map(|device| device.threads(1));
        match self {
            Self::Values => all.filter(|_| sample.expected.is_some()).collect(),
            Self::Devices => all.skip(if sample.large { 2 } else { 1 }).collect(),
            Self::Gradients => all.take(usize::from(!sample.large)).collect(),
            Self::Modes => all.skip(1).filter(|_| !sample.large).collect(),
            Self::Threads if sample.large => all.skip(1).collect(),
            Self::Threads => all.filter(|device| !device.is_gpu()).last().into_iter().collect(),
            Self::Export if sample.large => Vec::new(),
            // The runtime takes the best instruction set, and float products depend on it.
            Self::Export => vec![Device::cpu().threads(1)],
        }
    }

    fn run_once(
        self,
        case: &Case,
        sample: &Sample,
        Trial { step, vars, batch }: &Trial,
        precision: Precision,
        device: Device,
    ) -> Result<()> {
        let vars = vars.to_device(device);
        match self {
            Self::Values => {
                let outcome = step.clone().eager(true).run(&mut vars.clone(), batch)?;
                sample.expected.iter().try_for_each(|want| is_close(&outcome[0], want, precision))
            }
            Self::Devices => {
                let standard = if sample.large { "portable" } else { "reference" };
                step.check_devices_agree(&vars, batch, Device::cpu_with(standard)?.threads(1))
            }
            Self::Gradients => match step.check_gradients(&vars, batch) {
                result if case.differentiable => result,
                Err(error) if error.kind() == ErrorKind::NoGradient => Ok(()),
                // With no float among its inputs, there is nothing to ask the gradient of.
                Err(_) if vars.params("").is_empty() => Ok(()),
                result => result.and(Err(failure("a gradient passes it"))),
            },
            Self::Modes => step.check_graph_matches_eager_over(&vars, [batch; STEPS]),
            Self::Threads => in_pool(|| {
                let alone = everything(step.clone().eager(true), vars.clone(), batch)?;
                for eager in [true, false] {
                    let vars = vars.to_device(device.threads(THREADS));
                    if everything(step.clone().eager(eager), vars.clone(), batch)? != alone {
                        step.check_graph_matches_eager(&vars, batch)?;
                        return Err(failure("several threads give other bits than one"));
                    }
                }
                Ok(())
            }),
            Self::Export if !case.exportable => match packed::both_results(case, sample, device) {
                Err(error) if error.to_string().contains("a packed model cannot hold it") => Ok(()),
                result => result.and(Err(failure("it can be exported"))),
            },
            Self::Export => {
                let [eval, packed] = packed::both_results(case, sample, device)?;
                if internal::bytes(&eval) == internal::bytes(&packed) {
                    return Ok(());
                }
                Err(failure(&format!("the runtime gives {packed:?}, and eval mode {eval:?}")))
            }
        }
    }
}

/// The bytes of a run's outputs, and of the state that it leaves.
fn everything(mut step: Step, mut vars: Vars, batch: &[Tensor]) -> Result<Vec<Vec<u8>>> {
    let outcome = step.run(&mut vars, batch)?;
    if outcome.skipped() {
        return Err(failure("the step overflows, which leaves no update to compare"));
    }
    let tensors = outcome.outputs().iter().chain(vars.iter().map(|(_, value)| value));
    Ok(tensors.filter_map(internal::bytes).map(Vec::from).collect())
}

/// Within four units of the last place of the largest expected value.
fn is_close(got: &Tensor, expected: &Tensor, precision: Precision) -> Result<()> {
    let significant_bits = match precision {
        _ if !got.dtype().is_float() => 64,
        Precision::F16 => 11,
        Precision::BF16 => 8,
        _ => 24,
    };
    let (values, wanted) = (got.to_vec::<f64>(), expected.to_vec::<f64>());
    let largest = wanted.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    let limit = 8.0 * largest * 0.5f64.powi(significant_bits);
    let close = values.iter().zip(&wanted).all(|(got, want)| (got - want).abs() <= limit);
    if close && got.shape() == expected.shape() {
        return Ok(());
    }
    Err(failure(&format!("got {got:?}, but expected {expected:?}")))
}

fn failure(message: &str) -> Error {
    Error::new(ErrorKind::Mismatch, message)
}
