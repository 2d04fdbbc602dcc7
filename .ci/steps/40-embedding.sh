# The programs in embed/: their sizes, the runtime's dependencies, and the same results from a
# Cortex-M4 and from WebAssembly.
need_debian nodejs qemu-system-arm
use_oldest_rust
export CARGO_TARGET_DIR=$PWD/$CARGO_TARGET_DIR
out=$CARGO_TARGET_DIR
cd embed

direct=$(for package in runtime cpu ir; do
    cargo tree --locked -p bitgrad-$package --edges normal,build --depth 1 --prefix none
done | cut -d' ' -f1 | grep -v '^bitgrad-' | sort -u | xargs)
echo "the runtime depends on: $direct"
[[ $direct == "bytemuck half" ]]

cargo build --locked --release
size=$(stat -c %s "$out/release/embed-desktop")
echo "the stripped example has $size bytes"
((size < 1000 << 10))
"$out/release/embed-desktop" >"$out/host.txt"

# conda-forge has no standard library for this target, so it is built from source.
# The linker holds it to the flash that memory.x gives it.
(cd cortex-m && RUSTC_BOOTSTRAP=1 timeout 600 cargo run --locked --profile firmware -Zbuild-std=core,alloc) >"$out/cortex-m.txt"
node compare.mjs "$out/host.txt" "$out/cortex-m.txt"

build_wasm() {
    RUSTFLAGS="-Dwarnings -Ctarget-feature=$2" cargo build --locked --release -p embed-wasm --target wasm32-unknown-unknown --features "$3"
    cp "$out/wasm32-unknown-unknown/release/embed_wasm.wasm" "$out/$1.wasm"
}
build_wasm plain +simd128 ""
build_wasm simd +simd128 all-kernels
build_wasm scalar -simd128 all-kernels
size=$(stat -c %s "$out/plain.wasm")
echo "the module has $size bytes"
((size < 625 << 10))
node wasm/check.mjs "$out"/{plain,simd,scalar}.wasm >"$out/wasm.txt"
node compare.mjs "$out/host.txt" "$out/wasm.txt"
