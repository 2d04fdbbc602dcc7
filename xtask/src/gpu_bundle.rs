//! `cargo xtask gpu-bundle`: a folder that tests and times bitgrad where there is a GPU.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::{Result, shell};

const MOST_BYTES: u64 = 45 << 20;

/// What is built, as cargo's option and the target's name. `xtask/gpu_bundle/steps.py` runs them.
const PROGRAMS: &[[&str; 2]] = &[
    ["--test", "suite"],
    ["--test", "layers"],
    ["--example", "fashion_mnist"],
    ["--test", "device"],
    ["--test", "gpu"],
    ["--bin", "bench-kernels"],
    ["--bin", "bench-models"],
];

/// The first so many would take the emulator hours.
const TOO_SLOW_TO_EMULATE: usize = 3;

/// Folders that keep their path in the archive.
const DATA: [&str; 3] = ["crates/bitgrad/data/fashion-mnist", "tests/fixtures", "benches/peers"];

const SCRIPTS: [&str; 3] = ["run.py", "steps.py", "report.py"];

#[derive(clap::Args)]
pub struct Options {
    /// The folder to write. The default is target/gpu-bundle.
    folder: Option<PathBuf>,
    /// For trying the script out on the mock driver: takes the debug builds of `cuda-check` and `cargo test`.
    #[arg(long)]
    emulated: bool,
}

pub fn run(options: &Options) -> Result {
    let folder = options.folder.clone().unwrap_or_else(|| shell::root().join("target/gpu-bundle"));
    fs::create_dir_all(&folder)?;
    let mut bytes = 0;
    for script in SCRIPTS {
        bytes +=
            fs::copy(shell::root().join("xtask/gpu_bundle").join(script), folder.join(script))?;
    }

    let sysroot = shell::output(Command::new("rustc").args(["--print", "sysroot"]))?;
    let programs = if options.emulated { build_emulated() } else { build_release(sysroot.trim()) };
    let stage = shell::root().join("target/gpu-bundle-stage");
    fs::create_dir_all(stage.join("bin"))?;
    for (name, built) in programs? {
        let target = stage.join("bin").join(name);
        shell::run(Command::new("strip").arg("-o").arg(&target).arg(built))?;
        if !options.emulated {
            check_no_local_path(&target, sysroot.trim())?;
        }
    }
    let archive = std::path::absolute(folder.join("programs.tar.gz"))?;
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "--exclude=__pycache__", "--use-compress-program"]);
    tar.arg(if options.emulated { "gzip -1" } else { "gzip -9" }).arg("-cf").arg(&archive);
    shell::run(tar.arg("-C").arg(&stage).arg("bin").arg("-C").arg(shell::root()).args(DATA))?;
    fs::remove_dir_all(stage)?;

    bytes += archive.metadata()?.len();
    println!("{}: {:.1} MiB", folder.display(), bytes as f64 / f64::from(1 << 20));
    if bytes >= MOST_BYTES && !options.emulated {
        return Err(format!("the bundle has grown beyond {} MiB", MOST_BYTES >> 20).into());
    }
    Ok(())
}

/// A test that looked for its data here would fail there.
fn check_no_local_path(program: &Path, sysroot: &str) -> Result {
    let own = ["benches", "crates", "kernels", "target", "tests"]
        .map(|folder| shell::root().join(folder).display().to_string());
    let text = String::from_utf8_lossy(&fs::read(program)?).into_owned();
    let mut paths = own.into_iter().chain([format!("{sysroot}/lib"), "/registry/src/".into()]);
    match paths.find(|path| text.contains(path)) {
        Some(path) => Err(format!("{} holds the path {path}", program.display()).into()),
        None => Ok(()),
    }
}

/// Each program's name, and where cargo has put it.
type Built = Vec<(&'static str, PathBuf)>;

fn build_release(sysroot: &str) -> Result<Built> {
    let mut cargo = shell::cargo();
    cargo
        .env("RUSTC_WRAPPER", shell::root().join("xtask/src/gpu_bundle_rustc.sh"))
        .env("BUNDLE_ROOT", shell::root())
        .env("BUNDLE_SYSROOT", sysroot)
        // Cargo cannot tell what the wrapper has built from what it has not.
        .env("CARGO_TARGET_DIR", shell::root().join("target/gpu-bundle-build"));
    build(cargo, &["--release", "--features", "bitgrad-tests/cuda,bitgrad-benches/cuda"], PROGRAMS)
}

/// The programs that the emulator cannot run are built without it, and only list their tests.
fn build_emulated() -> Result<Built> {
    let (listed, emulated) = PROGRAMS.split_at(TOO_SLOW_TO_EMULATE);
    let features = ["--features", "bitgrad-tests/emulator,bitgrad-benches/cuda"];
    Ok([build(shell::cargo(), &[], listed)?, build(shell::cargo(), &features, emulated)?].concat())
}

fn build(mut cargo: Command, options: &[&str], programs: &[[&'static str; 2]]) -> Result<Built> {
    let output = cargo
        .args(["build", "--workspace", "--message-format", "json-render-diagnostics"])
        .args(options)
        .args(programs.as_flattened())
        .stderr(Stdio::inherit())
        .output()?;
    if !output.status.success() {
        return Err("the build failed".into());
    }
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let messages = messages.collect::<std::result::Result<Vec<_>, _>>()?;
    let locate = |&[_, name]: &[&'static str; 2]| {
        let mut own = messages.iter().filter(|message| message["target"]["name"] == name);
        let path = own.find_map(|message| message["executable"].as_str());
        Ok((name, path.ok_or(format!("cargo did not build {name}"))?.into()))
    };
    programs.iter().map(locate).collect()
}
