//! What a user is told when the GPU cannot be had. Each case is a new process with a mock driver.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use bitgrad_cuda::Gpu;

const CHILD: &str = "mock_driver::each_obstacle_has_its_own_error";

/// What opening GPU 0 gives with these variables, and with libraries from `folder`.
fn outcome(folder: &Path, variables: &[(&str, &str)]) -> String {
    let output = Command::new(env::current_exe().unwrap())
        .args(["--ignored", "--exact", "--nocapture", CHILD])
        .env_remove("BITGRAD_CUDA_EMULATE")
        .env("MOCK_CHILD", "1")
        .env("LD_LIBRARY_PATH", folder)
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
#[ignore = "needs g++ and NVRTC"]
fn each_obstacle_has_its_own_error() {
    if env::var_os("MOCK_CHILD").is_some() {
        return eprint!("{:?}", Gpu::open(0).map_err(|error| (error.kind(), error)));
    }
    let folder = tempfile::tempdir().unwrap();
    let (folder, name) = (folder.path(), folder.path().to_str().unwrap());
    // A machine with a driver of its own cannot be shown to have none.
    let without = outcome(folder, &[]);
    let has_own_driver = Path::new("/proc/driver/nvidia").exists();
    assert!(
        has_own_driver
            || without.contains("(Device, NVIDIA's driver (libcuda) was not found; install"),
        "{without}"
    );

    let empty = ["-shared", "-xc++", "/dev/null", "-o", "libcuda.so"];
    assert!(Command::new("g++").current_dir(folder).args(empty).status().unwrap().success());
    let hollow = outcome(folder, &[]);
    assert!(hollow.contains("(Device, NVIDIA's driver has no cuDriverGetVersion"), "{hollow}");

    let mock = env::var("BITGRAD_MOCK_DRIVER").expect("`cargo xtask cuda-check` builds the mock");
    fs::copy(mock, folder.join("libcuda.so")).unwrap();

    // Where pip puts it, for a Python that finds packages in `folder`.
    let nvrtc = env::var("BITGRAD_NVRTC").expect("BITGRAD_NVRTC names NVRTC's folder");
    fs::create_dir_all(folder.join("nvidia/cu13")).unwrap();
    std::os::unix::fs::symlink(&nvrtc, folder.join("nvidia/cu13/lib")).unwrap();
    // And where PyTorch for Windows has it.
    fs::create_dir_all(folder.join("other/torch")).unwrap();
    std::os::unix::fs::symlink(&nvrtc, folder.join("other/torch/lib")).unwrap();
    let other = format!("{name}/other");

    let cases: [(&[_], _); 12] = [
        (&[], "Ok(cuda:0 (Mock Card))"),
        (&[("BITGRAD_NVRTC", ""), ("PYTHONPATH", name)], "Ok(cuda:0 (Mock Card))"),
        (&[("BITGRAD_NVRTC", ""), ("PYTHONPATH", &other)], "Ok(cuda:0 (Mock Card))"),
        (
            &[("MOCK_VERSION", "11080")],
            "(Device, NVIDIA's driver runs CUDA 11.8, and bitgrad needs 12.0; update",
        ),
        (
            &[("MOCK_INIT", "100")],
            "(Device, CUDA: a mock's error (cuInit: 100); check `nvidia-smi`",
        ),
        (&[("MOCK_COUNT", "0")], "(Device, there is no GPU 0"),
        (
            &[("MOCK_CARD", "70")],
            "(Device, the Mock Card has compute capability 7.0; bitgrad needs a card with 7.5",
        ),
        (&[("MOCK_CONTEXT", "2")], "(OutOfMemory, "),
        // A code from a driver that is newer than these bindings.
        (
            &[("MOCK_CONTEXT", "4242")],
            "(Device, CUDA: a mock's error (cuDevicePrimaryCtxRetain: 4242)",
        ),
        (&[("BITGRAD_NVRTC", name)], "run `pip install 'nvidia-cuda-nvrtc==13.*'`"),
        // Falling back to the CPU leaves no context on the card: none is asked for.
        (&[("BITGRAD_NVRTC", name), ("MOCK_CONTEXT", "2")], "(Device, NVRTC"),
        // NVRTC 13 makes code that this driver could not load.
        (&[("MOCK_VERSION", "12040")], "run `pip install nvidia-cuda-nvrtc-cu12`"),
    ];
    for (variables, wanted) in cases {
        let got = outcome(folder, variables);
        assert!(got.contains(wanted), "{variables:?}: {got}");
    }
    for sticky in ["226", "700", "714", "715", "717", "718"] {
        let got = outcome(folder, &[("MOCK_CONTEXT", sticky)]);
        assert!(got.contains("until the program is restarted"), "{sticky}: {got}");
    }
}
