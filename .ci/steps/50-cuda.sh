# The CUDA path without a GPU: NVIDIA's compiler for four architectures, the emulator, and a mock driver.
need_debian g++
need_nvrtc
cargo xtask cuda-check
cargo clippy --workspace --all-targets --features bitgrad-tests/emulator -- -D warnings
