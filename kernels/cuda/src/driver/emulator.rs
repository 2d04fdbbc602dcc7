//! A driver for tests. g++ compiles the kernels' own text for the host, and `emulator/runtime.cpp`
//! runs it, checking every access.

use std::alloc::{self, Layout};
use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::process::Command;
use std::sync::{LazyLock, Mutex};
use std::{fs, ptr};

use bitgrad_ir::{Error, ErrorKind, Result};

use super::emulated_graph::EmulatedGraph;
use super::{Address, Call, Driver, Extent, Function, Recording};
use crate::{Compiler, DeviceSum, lock};

const MACHINE: &str = include_str!("../../emulator/machine.h");
const COMMON_OPTIONS: &str =
    "-std=c++17 -shared -fPIC -pipe -fno-exceptions -fno-rtti -ffp-contract=off";
/// The runtime defines the sanitizers' hooks, so their libraries are left out.
const KERNEL_OPTIONS: &str = "-O1 -fno-strict-aliasing -fvisibility=hidden -fno-math-errno \
    -Werror=return-type -fsanitize=thread,alignment,shift-exponent,bounds -fno-sanitize-recover=all \
    --param=tsan-instrument-func-entry-exit=0 -nostdlib -lgcc -lm";

/// Reads as NaN in every float type. Fresh memory holds it, and so do the guards around that.
const GARBAGE: u8 = 0xFF;
const GUARD_BYTES: usize = 256;

fn failed(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Device, format!("emulator: {why}"))
}

/// g++, with options and what goes in front of the text.
pub(crate) struct HostCompiler {
    options: &'static str,
    prelude: String,
}

impl HostCompiler {
    pub fn for_kernels(architecture: u32) -> Self {
        let hardware = concat!(
            include_str!("../../emulator/hardware.h"),
            include_str!("../../emulator/matrix.h")
        );
        let prelude = format!("#define __CUDA_ARCH__ {architecture}0\n{MACHINE}{hardware}");
        Self { options: KERNEL_OPTIONS, prelude }
    }
}

impl Compiler for HostCompiler {
    fn identity(&self) -> String {
        static VERSION: LazyLock<Vec<u8>> = LazyLock::new(|| {
            Command::new("g++").arg("--version").output().map_or(Vec::new(), |output| output.stdout)
        });
        format!(
            "{}{COMMON_OPTIONS} {}\n{}",
            String::from_utf8_lossy(&VERSION),
            self.options,
            self.prelude
        )
    }

    fn compile(&self, text: &str) -> Result<Vec<u8>> {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("kernel.cpp"), [&self.prelude, text].concat())?;
        let output = Command::new("g++")
            .current_dir(folder.path())
            .args(["kernel.cpp", "-o", "kernel.so"])
            .args(COMMON_OPTIONS.split_whitespace().chain(self.options.split_whitespace()))
            .output()
            .map_err(|error| failed(format_args!("cannot start g++: {error}")))?;
        if !output.status.success() {
            return Err(failed(String::from_utf8_lossy(&output.stderr)));
        }
        Ok(fs::read(folder.path().join("kernel.so"))?)
    }
}

/// The address of a function in a library that stays loaded.
///
/// # Safety
/// The image comes from [`HostCompiler`].
#[cfg(unix)]
unsafe fn load(image: &[u8], name: &str, is_global: bool) -> Result<usize> {
    use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};

    let scope = if is_global { RTLD_GLOBAL } else { RTLD_LOCAL };
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, image)?;
    // SAFETY: the library has no initializers but the sanitizer's, which does nothing.
    let library = unsafe { Library::open(Some(file.path()), RTLD_NOW | scope) };
    let library = library.map_err(|error| failed(format_args!("{error:?}")))?;
    // SAFETY: the symbol is only taken as an address.
    let address = unsafe { library.get::<*const ()>(name) }.map_err(failed)?.expose_provenance();
    std::mem::forget(library);
    Ok(address)
}

#[cfg(not(unix))]
unsafe fn load(_: &[u8], _: &str, _: bool) -> Result<usize> {
    Err(failed("it needs Linux"))
}

/// `Launch` in `emulator/launch.h`.
#[repr(C)]
struct HostLaunch {
    kernel: usize,
    arguments: *const u64,
    argument_bytes: usize,
    extents: *const Extent,
    extent_count: usize,
    grid: [u32; 3],
    threads: u32,
    shared_bytes: u32,
}

type Runtime = unsafe extern "C" fn(&HostLaunch) -> *const c_char;

/// It has one set of fibers, so it runs one launch at a time.
static RUNTIME: LazyLock<Result<Mutex<Runtime>>> = LazyLock::new(|| {
    let compiler = HostCompiler { options: "-O2 -Wl,-Bsymbolic", prelude: MACHINE.into() };
    let image = compiler.compile_cached(concat!(
        include_str!("../../emulator/launch.h"),
        include_str!("../../emulator/runtime.cpp"),
        include_str!("../../emulator/matrix.cpp")
    ))?;
    // SAFETY: that is the function's type in the text just compiled.
    Ok(Mutex::new(unsafe {
        std::mem::transmute::<usize, Runtime>(load(&image, "emulated_launch", true)?)
    }))
});

/// Kernels, and the mock driver, find its functions among the process's own.
pub(crate) fn load_runtime() -> Result<()> {
    RUNTIME.as_ref().map(drop).map_err(Error::clone)
}

pub(crate) struct Emulator {
    most_shared_bytes: u32,
    capacity: usize,
    /// By the address that was handed out, with the size asked for.
    blocks: Mutex<HashMap<Address, (Vec<u8>, usize)>>,
}

impl Emulator {
    pub fn new(architecture: u32, capacity: usize) -> Result<Self> {
        load_runtime()?;
        let most_shared_kib = match architecture {
            75 => 64,
            80 => 163,
            90 | 100 => 227,
            _ => 99,
        };
        Ok(Self { most_shared_bytes: most_shared_kib << 10, capacity, blocks: Mutex::default() })
    }

    /// Kernels and graphs need some of the device's memory too.
    fn check_room(&self) -> Result<()> {
        if lock(&self.blocks).values().map(|(_, size)| size).sum::<usize>() < self.capacity {
            return Ok(());
        }
        Err(Error::new(ErrorKind::OutOfMemory, "emulator: no memory is left for the driver"))
    }

    /// Fails unless the range lies in one block whose guards are whole.
    fn check(&self, address: Address, bytes: usize) -> Result<*mut u8> {
        let blocks = lock(&self.blocks);
        let holds = |(start, (_, size)): &(&Address, &(Vec<u8>, usize))| {
            **start <= address && address + bytes as u64 <= **start + *size as u64
        };
        let (&start, &(_, size)) =
            blocks.iter().find(holds).ok_or_else(|| failed("memory is not allocated"))?;
        for guard in [start as usize - GUARD_BYTES, start as usize + size] {
            // SAFETY: the guards lie in the block, which the lock keeps alive.
            if unsafe { *ptr::with_exposed_provenance::<[u8; GUARD_BYTES]>(guard) }
                != [GARBAGE; GUARD_BYTES]
            {
                return Err(failed("guard bytes were overwritten"));
            }
        }
        Ok(ptr::with_exposed_provenance_mut(address as usize))
    }
}

impl Driver for Emulator {
    fn allocate(&self, bytes: usize) -> Result<Option<Address>> {
        let mut blocks = lock(&self.blocks);
        if bytes > self.capacity - blocks.values().map(|(_, size)| size).sum::<usize>() {
            return Ok(None);
        }
        let mut block = vec![GARBAGE; bytes + 3 * GUARD_BYTES];
        let address =
            (block.as_mut_ptr().expose_provenance() + GUARD_BYTES).next_multiple_of(GUARD_BYTES);
        blocks.insert(address as Address, (block, bytes));
        Ok(Some(address as Address))
    }

    unsafe fn free(&self, address: Address) -> Result<()> {
        self.check(address, 1)?;
        lock(&self.blocks)
            .remove(&address)
            .map(drop)
            .ok_or_else(|| failed("a bad address was freed"))
    }

    fn allocate_pinned(&self, bytes: usize) -> Option<usize> {
        // SAFETY: the layout is not empty.
        let buffer = unsafe { alloc::alloc(pinned_layout(bytes)) };
        (!buffer.is_null()).then(|| buffer.expose_provenance())
    }

    unsafe fn free_pinned(&self, address: usize, bytes: usize) {
        // SAFETY: it was allocated with that layout.
        unsafe { alloc::dealloc(ptr::with_exposed_provenance_mut(address), pinned_layout(bytes)) }
    }

    unsafe fn upload(&self, address: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the target is allocated, and the caller's.
        unsafe { ptr::copy(bytes.as_ptr(), self.check(address, bytes.len())?, bytes.len()) };
        Ok(())
    }

    unsafe fn upload_beside(&self, address: Address, bytes: &[u8], _: bool) -> Result<()> {
        // SAFETY: it asks no more of the caller.
        unsafe { self.upload(address, bytes) }
    }

    unsafe fn download(&self, address: Address, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the source is allocated, and the caller's.
        unsafe { ptr::copy(self.check(address, bytes.len())?, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    fn queue(&self) -> Result<*mut std::ffi::c_void> {
        Ok(ptr::null_mut())
    }

    fn fork(&self) -> Result<*mut std::ffi::c_void> {
        self.queue()
    }

    fn join(&self) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn wait_through(&self, _: &'static dyn DeviceSum) {}

    unsafe fn load(&self, image: &[u8], name: &str) -> Result<Function> {
        self.check_room()?;
        // SAFETY: the image comes from this driver's compiler.
        unsafe { load(image, name, false).map(Function) }
    }

    unsafe fn launch(&self, call: &Call) -> Result<()> {
        let fails = |why: &str| Err(failed(why).context(call.name));
        let fits_grid = call
            .grid
            .iter()
            .zip([i32::MAX as u32, 65_535, 65_535])
            .all(|(size, most)| (1..=most).contains(size));
        let fits_block = (32..=1024).contains(&call.threads) && call.threads.is_multiple_of(32);
        let argument_bytes = size_of_val(&call.arguments[..]);
        if !fits_grid
            || !fits_block
            || call.shared_bytes > self.most_shared_bytes
            || argument_bytes > 4096
        {
            return fails("the launch is beyond the card's limits");
        }
        let launch = HostLaunch {
            kernel: call.function.0,
            arguments: call.arguments.as_ptr(),
            argument_bytes,
            extents: call.extents.as_ptr(),
            extent_count: call.extents.len(),
            grid: call.grid,
            threads: call.threads,
            shared_bytes: call.shared_bytes,
        };
        let runtime = lock(RUNTIME.as_ref().map_err(Error::clone)?);
        // SAFETY: the runtime keeps the kernel inside the extents, and returns null or a string
        // that lasts while the lock is held.
        unsafe {
            let failure = runtime(&launch);
            if failure.is_null() {
                Ok(())
            } else {
                fails(&CStr::from_ptr(failure).to_string_lossy())
            }
        }
    }

    unsafe fn record(
        &'static self,
        calls: &[Call],
        dependencies: &[Vec<usize>],
    ) -> Result<Box<dyn Recording>> {
        self.check_room()?;
        Ok(Box::new(EmulatedGraph::new(self, calls, dependencies)))
    }
}

fn pinned_layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes.max(1), 256).expect("pinned memory has a limit")
}
