# The GPU bundle's script, from another folder, on the mock driver. It uses what the CUDA step has built.
need_debian g++
need_nvrtc
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cargo xtask gpu-bundle --emulated "$scratch/bundle"
g++ -std=c++17 -shared -fPIC -isystem "$BITGRAD_NVRTC/../include" kernels/cuda/emulator/mock_driver.cpp -o "$scratch/libcuda.so"
BITGRAD_CUDA_EMULATE=driver BITGRAD_CACHE=$PWD/target/kernel-cache LD_LIBRARY_PATH=$scratch \
    python3 xtask/gpu_bundle/rehearse.py "$scratch/bundle/run.py"
