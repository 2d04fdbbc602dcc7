"""OpenVINO's int8 convolution, into which it fuses the quantizer of the next layer."""

import sys

# Importing openvino reports to an analytics host if this package can be found.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import numpy as np
import openvino as ov
import openvino.opset1 as ops
from openvino_peer import OPTIONS
from worker import Case, Measure, serve, slope, timed


def quantized(x: ov.Node, low: float, high: float, levels: int) -> ov.Node:
    limits = [ops.constant(np.float32(limit)) for limit in (low, high)]
    return ops.fake_quantize(x, *limits, *limits, levels)


def chain(case: Case, depth: int) -> Measure:
    """Unsigned activations by signed weights, which is its fastest pair."""
    random, count, ones = np.random.default_rng(0), case.channels, [1, 1]
    shape = [case.batch, count, case.side, case.side]
    top = pixels = ops.parameter(shape, np.float32)
    for _ in range(depth):
        values = random.normal(0, 0.03, (count, count, 3, 3)).astype(np.float32)
        weights = quantized(ops.constant(values), -0.127, 0.127, 255)
        top = ops.convolution(
            quantized(top, 0, 2.55, 256), weights, ones, ones, ones, ones
        )
    model = ov.Core().compile_model(ov.Model([top], [pixels]), "CPU", OPTIONS)
    layers = [node.get_rt_info() for node in model.get_runtime_model().get_ops()]
    precisions = [
        layer["runtimePrecision"].astype(str)
        for layer in layers
        if layer["layerType"].astype(str) == "Convolution"
    ]
    if precisions != ["u8"] * depth:
        raise RuntimeError(f"OpenVINO runs its convolutions in {precisions}")
    request = model.create_infer_request()
    request.set_input_tensor(ov.Tensor(random.uniform(0, 2, shape).astype(np.float32)))
    return timed(lambda: request.infer(share_outputs=True))


def prepare(case: Case) -> dict[str, Measure]:
    return {"OpenVINO int8": slope(chain(case, 2), chain(case, 10), 8)}


if __name__ == "__main__":
    serve(prepare)
