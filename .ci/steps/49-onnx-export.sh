# Larq's cases, the zoo and every row of the parity tables, exported and run by ONNX Runtime and qonnx.
export ORT_DISABLE_TELEMETRY=1
need_python qonnx onnx==1.24.0 onnxruntime==1.32.0 qonnx==1.0.0
BITGRAD_ONNX=$TOOLS/qonnx/bin/python cargo test --workspace --test suite onnx_export:: -- --ignored
