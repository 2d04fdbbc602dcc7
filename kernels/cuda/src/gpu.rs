//! One GPU: its driver, its kernels and its memory.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, OnceLock};

use bitgrad_ir::Result;

use crate::driver::card::{self, Card, Uuid};
use crate::driver::real::Real;
use crate::driver::{Driver, Function};
use crate::memory::Pool;
use crate::pinned::PinnedBlocks;
use crate::{Compiler, DeviceSum, Nvrtc, Source, lock};

/// What has crossed between the host and a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Bytes sent to the GPU.
    pub uploaded: usize,
    /// Those of them that did not wait for the kernels queued before.
    pub overlapped: usize,
    /// Those of them that the host first copied into pinned memory.
    pub staged: usize,
    /// Bytes brought back.
    pub downloaded: usize,
    /// The copies that brought them back, each of which waits for the GPU.
    pub downloads: usize,
}

/// A GPU. It is opened once, and stays open until the process ends.
pub struct Gpu {
    ordinal: usize,
    name: String,
    architecture: u32,
    pub(crate) driver: Box<dyn Driver>,
    pub(crate) device_sum: OnceLock<Box<dyn DeviceSum>>,
    compiler: Box<dyn Compiler>,
    functions: Mutex<HashMap<Source, Function>>,
    pub(crate) pool: Mutex<Pool>,
    pub(crate) pinned: Mutex<PinnedBlocks>,
    /// Whether each buffer is an allocation of its very size, whose ends a memory checker can see.
    pub(crate) is_exact: bool,
    pub(crate) traffic: Mutex<Traffic>,
    /// How many pieces of work have been queued, and how many of them are known to have ended.
    pub(crate) queued: AtomicU64,
    pub(crate) finished: AtomicU64,
}

impl Gpu {
    /// The GPU with this number, or what to install or change to have it.
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<(usize, Result<&'static Gpu>)>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        if let Some((_, known)) = open.iter().find(|(own, _)| *own == ordinal) {
            return known.clone();
        }
        let gpu = Self::connect(ordinal);
        // Memory that another process holds may come free.
        if !gpu.as_ref().is_err_and(|error| error.kind() == bitgrad_ir::ErrorKind::OutOfMemory) {
            open.push((ordinal, gpu.clone()));
        }
        gpu
    }

    /// The GPUs that this process sees, in the order of their numbers. None of them is opened.
    pub fn visible() -> Result<Vec<Uuid>> {
        #[cfg(feature = "emulator")]
        if std::env::var("BITGRAD_CUDA_EMULATE").is_ok_and(|emulated| emulated != "driver") {
            return Ok(vec![u128::from(std::process::id()).to_le_bytes()]);
        }
        card::uuids()
    }

    fn connect(ordinal: usize) -> Result<&'static Self> {
        #[cfg(feature = "emulator")]
        match std::env::var("BITGRAD_CUDA_EMULATE").map(|emulated| emulated.parse()) {
            Ok(Ok(architecture)) if ordinal == 0 => return Self::emulated(architecture, 1 << 30),
            Ok(Err(_)) => return Self::behind_mock_driver(ordinal),
            _ => {}
        }
        let card = Card::find(ordinal)?;
        // A context takes memory on the card, so it is made only once all else is there.
        let compiler = Box::new(Nvrtc::find(card.cuda_major, card.architecture)?);
        let driver = Box::new(Real::open(&card)?);
        Ok(Self::new(ordinal, card.name, card.architecture, driver, compiler))
    }

    /// The real driver's calls, for a `libcuda.so` that passes launches on to the emulator.
    #[cfg(feature = "emulator")]
    fn behind_mock_driver(ordinal: usize) -> Result<&'static Self> {
        crate::driver::emulator::load_runtime()?;
        let card = Card::find(ordinal)?;
        let compiler = crate::driver::emulator::HostCompiler::for_kernels(card.architecture);
        let driver = Box::new(Real::open(&card)?);
        Ok(Self::new(ordinal, card.name, card.architecture, driver, Box::new(compiler)))
    }

    /// A new emulated GPU with this compute capability, as in `sm_90`, and this much memory.
    #[cfg(feature = "emulator")]
    pub fn emulated(architecture: u32, bytes: usize) -> Result<&'static Self> {
        use crate::driver::emulator::{Emulator, HostCompiler};
        let driver = Box::new(Emulator::new(architecture, bytes)?);
        let compiler = Box::new(HostCompiler::for_kernels(architecture));
        Ok(Self::new(0, format!("emulated sm_{architecture}"), architecture, driver, compiler))
    }

    fn new(
        ordinal: usize,
        name: String,
        architecture: u32,
        driver: Box<dyn Driver>,
        compiler: Box<dyn Compiler>,
    ) -> &'static Self {
        let (functions, pool, pinned, traffic, queued, finished) = Default::default();
        Box::leak(Box::new(Self {
            ordinal,
            name,
            architecture,
            driver,
            device_sum: OnceLock::new(),
            compiler,
            functions,
            pool,
            pinned,
            is_exact: std::env::var_os("BITGRAD_CUDA_EXACT").is_some_and(|value| value == "1"),
            traffic,
            queued,
            finished,
        }))
    }

    /// Its compute capability, as in `sm_90`.
    pub fn architecture(&self) -> u32 {
        self.architecture
    }

    /// Every kernel that it has loaded.
    pub fn sources(&self) -> Vec<Source> {
        lock(&self.functions).keys().cloned().collect()
    }

    /// The copies since the last call.
    pub fn take_traffic(&self) -> Traffic {
        std::mem::take(&mut lock(&self.traffic))
    }

    /// Waits for all work queued so far.
    pub fn synchronize(&self) -> Result<()> {
        self.wait(|| self.driver.synchronize())
    }

    /// Runs something that queues work. It counts even if it fails part of the way.
    pub(crate) fn enqueue(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let result = work();
        self.queued.fetch_add(1, SeqCst);
        result
    }

    /// Runs something that waits for the queue.
    pub(crate) fn wait(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let queued = self.queued.load(SeqCst);
        work()?;
        self.finished.fetch_max(queued, SeqCst);
        Ok(())
    }

    /// Loads the kernels, first compiling on all cores those that no cache has.
    pub(crate) fn functions(&self, sources: &[&Source]) -> Result<Vec<Function>> {
        let known = lock(&self.functions);
        let missing: HashSet<&Source> =
            sources.iter().copied().filter(|source| !known.contains_key(source)).collect();
        drop(known);
        if !missing.is_empty() {
            let workers =
                std::thread::available_parallelism().map_or(1, usize::from).min(missing.len());
            let missing = Mutex::new(missing.into_iter());
            let work = || {
                std::iter::from_fn(|| lock(&missing).next())
                    .try_for_each(|source| self.load(source))
            };
            std::thread::scope(|scope| {
                // NVRTC recurses deeply, and the caller's stack may be small.
                let start =
                    |_| std::thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work);
                let workers: Vec<_> = (0..workers).map(start).collect::<Result<_, _>>()?;
                workers
                    .into_iter()
                    .try_for_each(|worker| worker.join().expect("compiling does not panic"))
            })?;
        }
        let known = lock(&self.functions);
        Ok(sources.iter().map(|&source| known[source]).collect())
    }

    fn load(&self, source: &Source) -> Result<()> {
        let image = self
            .compiler
            .compile_cached(&source.text())
            .map_err(|error| error.context(source.name))?;
        // SAFETY: the image comes from this driver's compiler.
        let function = self.with_room(|| unsafe { self.driver.load(&image, source.name) })?;
        lock(&self.functions).entry(source.clone()).or_insert(function);
        Ok(())
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Gpu {}

impl Hash for Gpu {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.ordinal.hash(state);
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{} ({})", self.ordinal, self.name)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
