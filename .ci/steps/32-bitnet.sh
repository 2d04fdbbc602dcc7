# `bitnet_text` learns its own sentences. On Shakespeare it ends within 2% of the loss that
# benches/peers/torch_bitnet_text.py reaches from the same start.
text() { cargo run --quiet --release -p bitgrad --example bitnet_text -- "$@" | tail -n 1; }
text --steps 200 | awk '{ print } /^final loss: [0-9.]+$/ && $3 < 0.5 { met = 1 } END { exit !met }'
[[ -d ../shared ]] || return 0
text --data ../shared/data/shakespeare.txt |
    awk -v theirs=2.0339 '{ print } /^final loss: [0-9.]+$/ && ($3 / theirs - 1) ^ 2 < 0.02 ^ 2 { met = 1 } END { exit !met }'

# The command gives transformers' logits for larger models than the fixtures.
need_python numpy numpy
cargo build --quiet --workspace --bins
out=$(mktemp -d)
trap 'rm -r "$out"' EXIT
for case in ../shared/imports/bitnet_*; do
    target/debug/bitgrad run "$case/model" "$case/input.npy" -o "$out/logits.npy"
    "$TOOLS/numpy/bin/python" -c '
import sys, numpy
got, want = map(numpy.load, sys.argv[1:])
assert got.shape == want.shape and abs(got - want).max() <= 1e-4 * abs(want).max()' "$out/logits.npy" "$case/output.npy"
done
