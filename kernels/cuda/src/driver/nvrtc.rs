//! Finds NVRTC and compiles with it. cudarc's own binding cannot be given a path.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::{env, ptr};

use bitgrad_ir::{Error, ErrorKind, Result};
use libloading::Library;

use crate::{Compiler, library_folders};

const PRELUDE: &str =
    concat!(include_str!("../../cu/hardware.cu"), include_str!("../../cu/matrix_hardware.cu"));

/// The major versions of NVRTC that the kernels are written for, newest first.
const MAJORS: [u32; 2] = [13, 12];

/// Where pip puts it. PyTorch for Windows has its own.
const PACKAGES: &[&str] = &["nvidia/cu13", "nvidia/cuda_nvrtc", "torch"];

/// Tegra's compute capabilities. Machine code does not carry over between these and any other.
const TEGRA: [u32; 4] = [87, 88, 101, 110];

/// Without contraction, flushing or approximation, floats get the bits that they get on the CPU.
const OPTIONS: [&str; 6] = [
    "--std=c++17",
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
    "--device-as-default-execution-space",
];

type Program = *mut c_void;
type Texts = *const *const c_char;

/// NVIDIA's run-time compiler, set up for one architecture.
pub struct Nvrtc {
    library: &'static Library,
    version: (c_int, c_int),
    /// `sm_90` for machine code, or `compute_90` for PTX that the driver takes to a newer card.
    target: String,
}

impl Nvrtc {
    /// Finds one whose code runs on a driver for CUDA `cuda_major`, and on this compute capability.
    pub fn find(cuda_major: u32, architecture: u32) -> Result<Self> {
        let majors = || MAJORS.into_iter().filter(move |&major| major <= cuda_major);
        let in_folder = |folder: PathBuf| majors().map(move |major| folder.join(file_name(major)));
        let open = |path: PathBuf| Self::open(&path, architecture).ok();
        let chosen = env::var_os("BITGRAD_NVRTC").filter(|folder| !folder.is_empty());
        let found = match &chosen {
            Some(folder) => in_folder(folder.into()).find_map(open),
            None => library_folders(PACKAGES).flat_map(in_folder).find_map(open),
        };
        found.ok_or_else(|| {
            let (major, package) = if cuda_major >= 13 {
                (13, "'nvidia-cuda-nvrtc==13.*'")
            } else {
                (12, "nvidia-cuda-nvrtc-cu12")
            };
            let place =
                chosen.map_or_else(String::new, |folder| format!(" in {}", folder.display()));
            let message = format!(
                "NVRTC ({}) was not found{place}; run `pip install {package}`, install the CUDA \
                 toolkit, or set BITGRAD_NVRTC to the folder that holds it",
                file_name(major)
            );
            Error::new(ErrorKind::Device, message)
        })
    }

    fn open(path: &Path, architecture: u32) -> Result<Self> {
        // SAFETY: NVRTC's initializers have no preconditions.
        let library = unsafe { Library::new(path) }.map_err(failed)?;
        let mut nvrtc =
            Self { library: Box::leak(Box::new(library)), version: (0, 0), target: String::new() };
        let (mut version, mut count) = ((0, 0), 0);
        type Writes = unsafe extern "C" fn(*mut c_int) -> c_int;
        // SAFETY: the signatures are those of `nvrtc.h`, and the list has the length asked for.
        let supported = unsafe {
            nvrtc.call(
                "nvrtcVersion",
                |f: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int| {
                    f(&mut version.0, &mut version.1)
                },
            )?;
            nvrtc.call("nvrtcGetNumSupportedArchs", |f: Writes| f(&mut count))?;
            let mut supported = vec![0; count.cast_unsigned() as usize];
            nvrtc.call("nvrtcGetSupportedArchs", |f: Writes| f(supported.as_mut_ptr()))?;
            supported
        };
        nvrtc.version = version;
        nvrtc.target =
            target(&supported, architecture).ok_or_else(|| failed("it does not know the card"))?;

        // NVRTC opens its built-ins by name, which fails outside the search path unless they are
        // loaded already.
        let (major, minor) = version;
        let builtins = if cfg!(windows) {
            format!("nvrtc-builtins64_{major}{minor}.dll")
        } else {
            format!("libnvrtc-builtins.so.{major}.{minor}")
        };
        // SAFETY: that library holds only data.
        std::mem::forget(unsafe { Library::new(path.with_file_name(builtins)) });
        Ok(nvrtc)
    }

    /// # Safety
    /// `F` is the type of the function called `name`.
    unsafe fn call<F: Copy>(&self, name: &str, call: impl FnOnce(F) -> c_int) -> Result<()> {
        // SAFETY: the caller knows the type.
        match call(*unsafe { self.library.get::<F>(name) }.map_err(failed)?) {
            0 => Ok(()),
            code => Err(failed(format_args!("{name} returned {code}"))),
        }
    }

    /// The `ProgramLog`, `CUBIN` or `PTX` of a program.
    ///
    /// # Safety
    /// The program has not been destroyed.
    unsafe fn fetch(&self, program: Program, what: &str) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the signatures are those of `nvrtc.h`, and the buffer has the size asked for.
        unsafe {
            self.call(
                &format!("nvrtcGet{what}Size"),
                |f: unsafe extern "C" fn(Program, *mut usize) -> c_int| f(program, &mut size),
            )?;
            let mut bytes = vec![0; size];
            self.call(
                &format!("nvrtcGet{what}"),
                |f: unsafe extern "C" fn(Program, *mut u8) -> c_int| f(program, bytes.as_mut_ptr()),
            )?;
            Ok(bytes)
        }
    }

    /// Whether a log reports that no function spills registers or has a stack frame.
    pub fn keeps_to_registers(log: &str) -> bool {
        let mut reports = log.lines().filter(|line| line.contains("spill stores")).peekable();
        reports.peek().is_some()
            && reports.all(|line| line.contains(" 0 bytes stack frame, 0 bytes spill stores"))
    }

    /// The image, and the log with the assembler's report of registers and spills.
    pub fn compile_with_log(&self, text: &str) -> Result<(Vec<u8>, String)> {
        let terminated = |text: &str| CString::new(text).expect("source text has no zeros");
        let text = terminated(&[PRELUDE, text].concat());
        let target = format!("--gpu-architecture={}", self.target);
        // Where there is a driver, NVRTC keeps a second cache, whose hits come without the report.
        let uncached = (self.version >= (12, 9)).then_some("--no-cache");
        let options = OPTIONS.into_iter().chain([&*target, "--ptxas-options=-v"]).chain(uncached);
        let options: Vec<_> = options.map(terminated).collect();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = ptr::null_mut();
        type Create = unsafe extern "C" fn(
            *mut Program,
            *const c_char,
            *const c_char,
            c_int,
            Texts,
            Texts,
        ) -> c_int;
        // SAFETY: the signatures are those of `nvrtc.h`, the strings outlive the calls, and the
        // program is destroyed last.
        unsafe {
            self.call("nvrtcCreateProgram", |f: Create| {
                f(&mut program, text.as_ptr(), c"kernel.cu".as_ptr(), 0, ptr::null(), ptr::null())
            })?;
            let compiled = self.call(
                "nvrtcCompileProgram",
                |f: unsafe extern "C" fn(Program, c_int, Texts) -> c_int| {
                    f(program, options.len() as c_int, options.as_ptr())
                },
            );
            let log = self.fetch(program, "ProgramLog").unwrap_or_default();
            let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
            let image = compiled
                .map_err(|error| Error::new(ErrorKind::Device, format!("{error}\n{log}")))
                .and_then(|()| {
                    self.fetch(program, if self.target.starts_with("sm") { "CUBIN" } else { "PTX" })
                });
            self.call("nvrtcDestroyProgram", |f: unsafe extern "C" fn(*mut Program) -> c_int| {
                f(&mut program)
            })?;
            Ok((image?, log))
        }
    }
}

impl Compiler for Nvrtc {
    fn identity(&self) -> String {
        format!("NVRTC {:?} {} {OPTIONS:?}\n{PRELUDE}", self.version, self.target)
    }

    fn compile(&self, text: &str) -> Result<Vec<u8>> {
        Ok(self.compile_with_log(text)?.0)
    }
}

fn failed(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Device, format!("NVRTC: {why}"))
}

/// Machine code also runs on later cards of its generation. Beyond that, only PTX does.
fn target(supported: &[c_int], architecture: u32) -> Option<String> {
    let known = supported.iter().map(|known| known.cast_unsigned());
    let suits =
        |known: &u32| *known == architecture || *known < architecture && !TEGRA.contains(known);
    let nearest = known.filter(suits).max()?;
    let carries_over = nearest / 10 == architecture / 10 && !TEGRA.contains(&architecture);
    Some(format!(
        "{}_{nearest}",
        if nearest == architecture || carries_over { "sm" } else { "compute" }
    ))
}

fn file_name(major: u32) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

#[cfg(test)]
mod tests {
    use super::target;

    #[test]
    fn a_card_that_nvrtc_does_not_know_gets_the_nearest_code_that_it_runs() {
        let of = |architecture| target(&[75, 80, 86, 90], architecture);
        assert_eq!(of(86).unwrap(), "sm_86");
        assert_eq!(of(89).unwrap(), "sm_86");
        assert_eq!(of(120).unwrap(), "compute_90");
        assert_eq!(of(70), None);
    }

    #[test]
    fn code_for_tegra_goes_to_that_very_part_alone() {
        let of = |architecture| target(&[80, 86, 87, 90, 100, 101], architecture).unwrap();
        assert_eq!([87, 88, 89].map(of), ["sm_87", "compute_86", "sm_86"]);
        assert_eq!(
            [101, 103, 110, 120].map(of),
            ["sm_101", "sm_100", "compute_100", "compute_100"]
        );
    }
}
