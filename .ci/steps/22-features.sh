# Each feature alone, and none. The MPI step has `mpi`.
alone() {
    cargo clippy --quiet --package "$1" --no-default-features --features "${2:-}" -- -D warnings
}

alone bitgrad-runtime
alone bitgrad-runtime std
alone bitgrad-runtime reference
alone bitgrad-runtime integer
alone bitgrad-runtime bit-planes
alone bitgrad-runtime attention
alone bitgrad-runtime scan
alone bitgrad-runtime open-sizes
cargo test --quiet --package bitgrad-runtime --no-default-features --features std --test runtime \
    --config profile.dev.package.bitgrad-cpu.opt-level=0 without_the_integer_feature | grep 'ok. 1 passed'
alone bitgrad-cli
alone bitgrad
features=$(cargo metadata --format-version 1 --no-deps | python3 -c '
import json, sys
[own] = [package for package in json.load(sys.stdin)["packages"] if package["name"] == "bitgrad"]
print(*sorted(own["features"].keys() - {"default", "mpi"}))')
for feature in $features; do
    echo "$feature"
    alone bitgrad "$feature"
done
