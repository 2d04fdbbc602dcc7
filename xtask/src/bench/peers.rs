//! The peers' scripts in `benches/peers/`, and the virtual environments that they run in.

use std::env::var_os;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::{Result, shell};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Peer {
    Larq,
    Onnx,
    OpenVino,
    OpenVinoInt8,
    Torch,
    TorchOps,
}

/// What keeps OpenVINO, PyTorch and TensorFlow off AVX-512. Larq Compute Engine is left free.
const ONLY_AVX2: [(&str, &str); 3] = [
    ("ATEN_CPU_CAPABILITY", "avx2"),
    ("MKL_ENABLE_INSTRUCTIONS", "AVX2"),
    ("ONEDNN_MAX_CPU_ISA", "AVX2"),
];

impl Peer {
    /// Its worker, to be compared with bitgrad on `isa`. Installs it if need be.
    pub fn command(self, isa: &str) -> Result<Command> {
        let (environment, script) = match self {
            Self::Larq => ("larq", "larq_peer.py"),
            Self::Onnx => ("torch", "onnx_peer.py"),
            Self::OpenVino => ("openvino", "openvino_peer.py"),
            Self::OpenVinoInt8 => ("openvino", "openvino_int8.py"),
            Self::Torch => ("torch", "torch_peer.py"),
            Self::TorchOps => ("torch", "torch_ops.py"),
        };
        let folder = install(environment)?;
        let mut python = Command::new(folder.join("bin/python"));
        python
            .args(["-W", "ignore"])
            .arg(scripts().join(script))
            .envs(ONLY_AVX2.into_iter().filter(|_| isa == "avx2"))
            .env("BENCH_CACHE", &folder)
            .env("TORCHINDUCTOR_CACHE_DIR", folder.join(format!("inductor-{isa}")))
            .env("PYTHONPYCACHEPREFIX", folder.join("bytecode"))
            .env("TF_CPP_MIN_LOG_LEVEL", "3")
            .env("TF_ENABLE_ONEDNN_OPTS", "1");
        if self == Self::Onnx && isa == "avx2" && cfg!(target_os = "linux") {
            python.env("LD_PRELOAD", cpuid_mask(&folder)?);
        }
        Ok(python)
    }
}

fn scripts() -> PathBuf {
    shell::root().join("benches/peers")
}

/// The library built from `only_avx2.c`.
fn cpuid_mask(folder: &Path) -> Result<PathBuf> {
    let library = folder.join("only_avx2.so");
    let mut compiler = Command::new("cc");
    compiler.args(["-O2", "-shared", "-fPIC", "-o"]).arg(&library);
    shell::run(compiler.arg(scripts().join("only_avx2.c"))).map(|()| library)
}

/// The folder of the environment that `NAME.txt` describes.
fn install(name: &str) -> Result<PathBuf> {
    let home = || Some(PathBuf::from(var_os("HOME")?).join(".cache"));
    let cache = var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(home);
    let folder = cache.ok_or("set HOME or XDG_CACHE_HOME")?.join("bitgrad-peers").join(name);
    let (requirements, stamp) = (scripts().join(format!("{name}.txt")), folder.join(".holds"));
    if fs::read(&stamp).ok() != Some(fs::read(&requirements)?) {
        eprintln!("installing {} into {}", requirements.display(), folder.display());
        let python = var_os("PYTHON").unwrap_or_else(|| "python3".into());
        shell::run(Command::new(python).args(["-m", "venv", "--clear"]).arg(&folder))?;
        let mut pip = Command::new(folder.join("bin/pip"));
        pip.args(["install", "--quiet", "--no-compile", "--requirement"]).arg(&requirements);
        // OpenVINO's only other dependency is the package that reports home.
        pip.args((name == "openvino").then_some("--no-deps"));
        shell::output(pip.stdin(Stdio::null())).map_err(|error| {
            format!("{error}. Larq needs Python 3.10 or 3.11, which the variable PYTHON can name")
        })?;
        fs::copy(&requirements, &stamp)?;
    }
    Ok(folder)
}
