use std::fmt;
use std::sync::LazyLock;

use bitgrad_cpu::{Buffer, Cpu, Kernel};
use bitgrad_ir::{Op, Type};

use crate::storage::{Bytes, Storage};
use crate::{Error, ErrorKind, Result, fusion};

#[cfg(feature = "cuda")]
type Gpu = &'static bitgrad_cuda::Gpu;
#[cfg(not(feature = "cuda"))]
type Gpu = std::convert::Infallible;

/// Where tensors live and ops run.
///
/// On one device, results are the same bit for bit, eager or compiled, at any thread count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Device {
    cpu: Cpu,
    /// `None` for all threads of the rayon pool that is current when an op runs.
    threads: Option<usize>,
    /// If there is one, all ops run on it.
    pub(crate) gpu: Option<Gpu>,
}

impl Device {
    /// The fastest device present: the first GPU, or else the CPU. To learn why it is not a GPU,
    /// see the error of [`Device::cuda(0)`](Self::cuda).
    pub fn best() -> Self {
        Self::cuda(0).unwrap_or_else(|_| Self::cpu())
    }

    /// The NVIDIA GPU with this number, counted from 0.
    ///
    /// # Errors
    /// [`ErrorKind::Device`], with what to install or change, if bitgrad was built without its
    /// `cuda` feature, the driver, NVRTC or the GPU is missing, or the GPU is older than Turing.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        #[cfg(feature = "cuda")]
        let gpu = bitgrad_cuda::Gpu::open(ordinal);
        #[cfg(not(feature = "cuda"))]
        let gpu = Err(Error::new(
            ErrorKind::Device,
            format!("to use GPU {ordinal}, build bitgrad with its `cuda` feature"),
        ));
        gpu.map(Self::of_gpu)
    }

    /// Whether it is a GPU.
    pub fn is_gpu(self) -> bool {
        self.gpu.is_some()
    }

    /// The CPU, with its fastest instruction set, on all threads of the current rayon pool.
    ///
    /// The environment variable `BITGRAD_ISA` overrides the instruction set, if it names one that
    /// the processor has.
    pub fn cpu() -> Self {
        static BEST: LazyLock<Cpu> = LazyLock::new(Cpu::best);
        Self { cpu: *BEST, threads: None, gpu: None }
    }

    /// The CPU with one instruction set: `reference`, `portable`, `avx2`, `avx512`, `neon` or
    /// `simd128`. With `-vbmi`, `-vpopcntdq`, `-vnni` or `-dotprod` behind the name, it does without
    /// that extension.
    ///
    /// # Errors
    /// If this processor lacks it.
    pub fn cpu_with(instruction_set: &str) -> Result<Self> {
        let named = Cpu::named(instruction_set).map(|cpu| Self { cpu, threads: None, gpu: None });
        named.ok_or_else(|| {
            let present: Vec<_> = Cpu::all().map(|cpu| cpu.isa().name()).collect();
            let message =
                format!("this processor has no `{instruction_set}`; it has {}", present.join(", "));
            Error::new(ErrorKind::Device, message)
        })
    }

    /// Every device present, the CPU once for each instruction set, slowest first.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::cpus().chain((0..).map_while(|ordinal| Self::cuda(ordinal).ok()))
    }

    /// Uses at most this many threads of the current rayon pool. With 1, ops stay on the caller's.
    /// A GPU takes no notice.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads.max(1)), ..self }
    }

    fn cpus() -> impl Iterator<Item = Self> {
        Cpu::all().map(|cpu| Self { cpu, threads: None, gpu: None })
    }

    pub(crate) fn of_gpu(gpu: Gpu) -> Self {
        Self { gpu: Some(gpu), ..Self::cpu() }
    }

    /// Where an op outside a step runs: on a GPU if any operand is, so that nothing is silently
    /// brought to the host, and otherwise where the first one is.
    pub(crate) fn among(mut operands: impl Iterator<Item = Self> + Clone) -> Self {
        let first = operands.clone().next();
        operands.find(|device| device.is_gpu()).or(first).unwrap_or_else(Self::cpu)
    }

    /// The CPU that reads its results.
    pub(crate) fn host(self) -> Self {
        Self { gpu: None, ..self }
    }

    pub(crate) fn kernels(self) -> Cpu {
        self.cpu.with_threads(self.threads.unwrap_or_else(rayon::current_num_threads))
    }

    pub(crate) fn run(
        self,
        op: &Op,
        types: &[Type],
        operands: &[&Storage],
    ) -> Result<Vec<Storage>> {
        if types.first().is_some_and(|first| op.is_view_of(first)) {
            return Ok(vec![operands[0].clone()]);
        }
        #[cfg(feature = "cuda")]
        if let Some(gpu) = self.gpu {
            let inputs =
                operands.iter().map(|storage| storage.input(gpu)).collect::<Result<Vec<_>>>()?;
            return Ok(gpu.evaluate(op, types, &inputs)?.into_iter().map(Bytes::on_gpu).collect());
        }
        let cpu = self.kernels();
        if let Some(promise) = fusion::defer(cpu, op, types, operands) {
            return Ok(vec![promise]);
        }
        let bytes = operands.iter().map(|storage| storage.host()).collect::<Result<Vec<_>>>()?;
        let results = Kernel::new(cpu, op, types, &[])?.evaluate_in(&bytes, Buffer::recycled)?;
        Ok(results.into_iter().map(Bytes::on_host).collect())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gpu {
            Some(gpu) => gpu.fmt(f),
            None => write!(f, "cpu ({})", self.cpu.isa().name()),
        }
    }
}
