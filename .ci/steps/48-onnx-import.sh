# ONNX's own node tests pass or are refused, and other people's models run where they are at hand.
if [[ -d ../shared/imports/published ]]; then
    BITGRAD_SHARED=$(realpath ../shared) cargo test --workspace --test onnx published -- --ignored
fi

need_python onnx-node-tests onnx==1.24.0 safetensors
cases=$(mktemp -d)
trap 'rm -rf "$cases"' EXIT
"$TOOLS/onnx-node-tests/bin/python" -B tests/fixtures/onnx/node_tests.py "$cases"
BITGRAD_ONNX_NODE_TESTS=$cases cargo test --workspace --test onnx node_tests -- --ignored --nocapture
