# Installs what the steps need, once. Everything but Debian's packages goes under $TOOLS.

TOOLS=${BITGRAD_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/bitgrad-ci}
mkdir -p "$TOOLS"

# need_debian PACKAGE...
need_debian() {
    local missing=() package sudo=()
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# need_python NAME PIP-ARGUMENT...: a virtual environment in $TOOLS/NAME.
need_python() {
    local folder=$TOOLS/$1
    shift
    [[ $(cat "$folder/.holds" 2>/dev/null) != "$*" ]] || return 0
    python3 -m venv --clear "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check "$@"
    echo "$*" >"$folder/.holds"
}

# need_conda NAME PACKAGE...: packages of conda-forge in $TOOLS/NAME.
need_conda() {
    local folder=$TOOLS/$1
    shift
    [[ $(cat "$folder/.holds" 2>/dev/null) != "$*" ]] || return 0
    command -v micromamba >/dev/null || {
        echo "this step needs micromamba on the PATH, to install $*" >&2
        return 1
    }
    rm -rf "$folder"
    micromamba create --yes --quiet --prefix "$folder" --channel conda-forge "$@"
    echo "$*" >"$folder/.holds"
}

# NVIDIA's compiler and headers, whose folder BITGRAD_NVRTC then names.
need_nvrtc() {
    need_python cuda 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cuda-runtime==13.0.*' nvidia-cuda-nvdisasm==13.2.86
    BITGRAD_NVRTC=$(echo "$TOOLS"/cuda/lib/python*/site-packages/nvidia/cu13/lib)
    export BITGRAD_NVRTC
}

# Puts the oldest supported Rust, with its source and other targets' standard libraries, first on the PATH.
use_oldest_rust() {
    need_conda rust rust=1.94.0 rust-src=1.94.0 rust-std-aarch64-unknown-linux-gnu=1.94.0 \
        rust-std-wasm32-unknown-unknown=1.94.0
    export PATH="$TOOLS/rust/bin:$PATH" CARGO_TARGET_DIR=target/oldest
}

# test_under_emulation CARGO-ARGUMENT...: the op table and a short training run, which is as much
# as QEMU does in a minute.
test_under_emulation() {
    cargo test "$@" --test suite -- --exact \
        parity_tables::values_are_the_expected_ones \
        parity_tables::every_instruction_set_agrees_with_the_reference \
        replays::a_binary_network_learns_and_its_packed_model_agrees |
        awk '{ print } /ok\. 3 passed/ { all_ran = 1 } END { exit !all_ran }'
}
