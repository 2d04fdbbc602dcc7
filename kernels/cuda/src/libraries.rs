//! Where NVIDIA's libraries are installed.

use std::path::PathBuf;
use std::process::Command;
use std::{env, iter};

/// The folders in which to look for a library: none, which stands for the system's search path,
/// then those of a toolkit, and then those of these folders among Python's packages.
pub fn library_folders(packages: &'static [&str]) -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let toolkits = named.map(PathBuf::from).chain(["/usr/local/cuda".into()]);
    let of_pip = python_path().flat_map(|folder| packages.iter().map(move |it| folder.join(it)));
    let roots = toolkits.chain(of_pip).filter(|root| root.is_absolute() && root.is_dir());
    let below =
        |root: PathBuf| ["lib64", "lib", "bin", "bin/x64", "bin/x86_64"].map(|it| root.join(it));
    iter::once(PathBuf::new()).chain(roots.flat_map(below))
}

/// That of the Python that is first on the `PATH`, which is only asked when need be.
fn python_path() -> impl Iterator<Item = PathBuf> {
    ["python3", "python"].into_iter().flat_map(|python| {
        let output =
            Command::new(python).args(["-c", "import sys; print(*sys.path, sep='\\n')"]).output();
        let paths = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
        paths.unwrap_or_default().lines().map(PathBuf::from).collect::<Vec<_>>()
    })
}
