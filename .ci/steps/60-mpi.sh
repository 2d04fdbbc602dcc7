# Data-parallel training on this host alone, over shared memory and over loopback.
need_debian libopenmpi-dev openmpi-bin libclang-14-dev g++

# One set of features, so that there is one build. Without BITGRAD_CUDA_EMULATE it runs on the CPU.
build=(-p bitgrad -p bitgrad-tests -p bitgrad-benches --features bitgrad-benches/mpi,bitgrad-tests/emulator
    --bin ranks --bin bench-ranks --example data_parallel)
cargo build --quiet "${build[@]}"
cargo clippy --quiet "${build[@]}" -- -D warnings

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
ranks=target/debug/ranks
log=$scratch/log

# launch COUNT memory|loopback PROGRAM...: a hang ends with status 124.
launch() {
    local count=$1 btl=(--mca btl self,vader)
    [[ $2 == memory ]] || btl=(--mca btl self,tcp --mca btl_tcp_if_include lo)
    shift 2
    timeout 300 mpirun --allow-run-as-root --oversubscribe -np "$count" --host "localhost:$count" \
        --mca pml ob1 --mca oob_tcp_if_include lo "${btl[@]}" "$@" >"$log" 2>&1 </dev/null
}

fail() {
    cat "$log"
    echo "$*" >&2
    exit 1
}

# said COUNT PATTERN: so many lines of the last job match.
said() {
    [[ $(grep -cE "$2" "$log") == "$1" ]] || fail "expected $1 lines like: $2"
}

# ends PATTERN...: the last job has failed, and said each of these.
ends() {
    ((status != 0 && status != 124)) || fail "the job gave status $status"
    for pattern in "$@"; do
        grep -qE "$pattern" "$log" || fail "expected a line like: $pattern"
    done
}

for count in 2 3; do
    for transport in memory loopback; do
        launch "$count" "$transport" "$ranks" checks || fail "$count ranks over $transport"
        said "$count" "^rank [0-9] of $count passed [1-9][0-9]+ checks"
    done
done

# The last rank fails while rank 0 saves. The job ends, says why, and leaves a whole checkpoint.
for ending in 'error:the planted error' 'panic:the planted panic' 'exit:rank 2 has left' 'abort:signal 6'; do
    rm -f "$scratch/latest"
    status=0
    launch 3 loopback "$ranks" fail "${ending%%:*}" "$scratch/latest" || status=$?
    ends "${ending#*:}"
    [[ $("$ranks" inspect "$scratch/latest") == 4 ]] || fail "$ending lost the checkpoint"
done

# A rank that is alive and stuck.
status=0
launch 2 memory env BITGRAD_RANK_TIMEOUT=3 "$ranks" fail hang "$scratch/stuck" || status=$?
ends 'waited 3 s for the other ranks'

mpicc -shared -fPIC -Wall -Werror kernels/collective/mock/main_thread.c -o "$scratch/main_thread.so"
launch 2 memory env LD_PRELOAD="$scratch/main_thread.so" "$ranks" fail exit-on-thread "$scratch/left" || true
said 0 'MPI ends on another thread'
grep -q 'MPI ends on its own thread' "$log" || fail "MPI was not finalized"

# Two cards of the mock driver, and a mock of NCCL where pip would put it.
need_nvrtc
g++ -std=c++17 -shared -fPIC -isystem "$BITGRAD_NVRTC/../include" kernels/cuda/emulator/mock_driver.cpp -o "$scratch/libcuda.so"
mkdir -p "$scratch/nvidia/nccl/lib"
mpicc -shared -fPIC -Wall -Werror kernels/collective/mock/nccl.c -o "$scratch/nvidia/nccl/lib/libnccl.so.2"

# [check=NAME] on_gpus VARIABLE=VALUE... [PROGRAM...]
on_gpus() {
    status=0
    launch 2 memory env BITGRAD_CUDA_EMULATE=driver BITGRAD_CACHE="$PWD/target/kernel-cache" MOCK_COUNT=2 \
        LD_LIBRARY_PATH="$scratch" PYTHONPATH="$scratch" "$@" "$ranks" checks "${check:-overflow}" || status=$?
}

on_gpus
said 2 'the mock NCCL is adding'
said 2 'passed 1 checks'
check=backward_pass on_gpus
said 2 'the mock NCCL has a second stream'
said 2 'passed 1 checks'
check=backward_pass on_gpus MOCK_NCCL=refuses
said 2 'passed 1 checks'
# Each rank is shown one card, as in a container of its own.
on_gpus MOCK_COUNT=1 sh -c 'MOCK_FIRST_CARD=$OMPI_COMM_WORLD_RANK exec "$@"' sh
said 2 'the mock NCCL is adding'
on_gpus MOCK_NCCL=refuses
said 1 'through the hosts.*invalid usage'
said 2 'passed 1 checks'
on_gpus MOCK_COUNT=1
said 1 'through the hosts.*share a GPU'
said 2 'passed 1 checks'
on_gpus MOCK_BUSY_CARD=1
ends 'other ranks have a GPU.*another program has the GPU'
on_gpus MOCK_NCCL=fails
ends 'ending the job.*NCCL: remote error' 'the mock NCCL is aborted'
on_gpus MOCK_NCCL=stalls MOCK_STALLED=700
ends 'ending the job.*cuStreamQuery: 700' 'the mock NCCL is aborted'
on_gpus MOCK_NCCL=stalls BITGRAD_RANK_TIMEOUT=5
ends 'waited 5 s for its GPU'
on_gpus MOCK_NCCL=hangs BITGRAD_RANK_TIMEOUT=5
ends 'waited 5 s for NCCL to start'

launch 2 memory target/debug/examples/data_parallel --epochs 3 --output "$scratch/model.bnn" || fail "the example"
said 1 '^packed test accuracy: [89][0-9]\.[0-9]+%$'
tail -n 1 "$log"
