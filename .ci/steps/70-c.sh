# The C binding: its header, a program under AddressSanitizer, the CMake example, the manual's code, and a Cortex-M4.
need_debian cmake make g++ nodejs gcc-arm-none-eabi qemu-system-arm
export CARGO_TARGET_DIR=$PWD/target
root=$PWD models=$PWD/tests/fixtures/models scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd bindings/c

cargo fmt --check -p bitgrad-c -p bitgrad-header
cargo clippy --quiet --locked -p bitgrad-c -p bitgrad-header -- -D warnings
cargo run --quiet --locked -p bitgrad-header | diff -u include/bitgrad.h -

cmake --log-level=WARNING -S example -B "$scratch/example" -DBITGRAD_PROFILE=dev -DBITGRAD_TARGET_DIR="$CARGO_TARGET_DIR"
cmake --build "$scratch/example"
"$scratch/example/classify" "$models"/fashion.{bnn,images} >"$scratch/host.txt"

strict=(-Wall -Wextra -Werror -pedantic -Iinclude)
shared=(-L"$CARGO_TARGET_DIR/debug" -Wl,-rpath,"$CARGO_TARGET_DIR/debug" -lbitgrad -lpthread)
gcc -std=c99 "${strict[@]}" -fsanitize=address,undefined tests/api.c "$CARGO_TARGET_DIR/debug/libbitgrad.a" -lpthread -ldl -lm -o "$scratch/c"
g++ -std=c++11 "${strict[@]}" -x c++ tests/api.c "${shared[@]}" -o "$scratch/c++"
for block in 1 2; do
    awk -v block=$block '/^```/ { on = /^```c$/ && ++seen == block; next } on' "$root/docs/c.md" |
        gcc -std=c99 "${strict[@]}" -x c - "${shared[@]}" -o "$scratch/manual$block"
done
(cd "$models" && "$scratch/c" && "$scratch/c++" && "$scratch/manual1")
(cd tests/keywords && "$scratch/manual2" <frames.f32 | diff -u scores.txt -)

# conda-forge has no standard library for this target, so it is built from source.
cd "$root" && use_oldest_rust && CARGO_TARGET_DIR=$root/$CARGO_TARGET_DIR && cd bindings/c
RUSTC_BOOTSTRAP=1 cargo rustc --quiet --locked --crate-type staticlib --profile firmware --no-default-features \
    --target thumbv7em-none-eabihf -Zbuild-std=core,alloc -- -Dwarnings
for program in cortex-m/main.c tests/allocator.c; do
    arm-none-eabi-gcc -std=gnu99 -Wall -Werror -Os -mcpu=cortex-m4 -mfloat-abi=hard -ffreestanding -nostdlib -Iinclude -Wa,-I"$models" \
        -Wl,--gc-sections,-z,noexecstack -T cortex-m/link.ld cortex-m/board.c "$program" \
        "$CARGO_TARGET_DIR/thumbv7em-none-eabihf/firmware/libbitgrad.a" -o "$scratch/firmware"
    arm-none-eabi-size "$scratch/firmware"
    timeout 300 qemu-system-arm -machine netduinoplus2 -display none -semihosting -kernel "$scratch/firmware" 2>"$scratch/cortex-m.txt" ||
        { cat "$scratch/cortex-m.txt" && false; }
    node "$root/embed/compare.mjs" "$scratch/host.txt" "$scratch/cortex-m.txt"
done
