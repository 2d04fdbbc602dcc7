# What can be shown of Windows without it.
use_oldest_rust
need_conda windows-std --no-deps rust-std-x86_64-pc-windows-msvc=1.94.0
CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS="--sysroot $TOOLS/windows-std" \
    cargo check --target x86_64-pc-windows-msvc --package bitgrad-cuda --features emulator --all-targets

# Git for Windows turns LF into CRLF on checkout, unless the repository forbids that.
need_debian git
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
fixture=kernels/cuda/tests/device/warp_instructions.json
cp --parents .gitattributes "$fixture" "$scratch"
git -C "$scratch" init --quiet
git -C "$scratch" add .
rm "$scratch/$fixture"
git -C "$scratch" -c core.autocrlf=true checkout-index "$fixture"
cmp "$fixture" "$scratch/$fixture"
