"""OpenVINO's BinaryConvolution, into which it fuses the threshold of the next layer."""

import sys

# Importing openvino reports to an analytics host if this package can be found.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import numpy as np
import openvino as ov
import openvino.opset1 as ops
from worker import THREADS, Case, Measure, serve, slope, timed

OPTIONS = {
    "INFERENCE_NUM_THREADS": THREADS,
    "NUM_STREAMS": 1,
    "INFERENCE_PRECISION_HINT": "f32",
    "ENABLE_CPU_PINNING": False,
}


class Network:
    def __init__(self, case: Case, channels: int) -> None:
        self.input = ops.parameter(
            [case.batch, channels, case.side, case.side], np.float32
        )
        self.top = self.input
        self.channels = channels
        self.random = np.random.default_rng(0)

    def per_channel(self, values: np.ndarray) -> ov.Node:
        return ops.constant(values.astype(np.float32).reshape(1, -1, 1, 1))

    def weights(self, *shape: int) -> ov.Node:
        return ops.constant(self.random.normal(0, 0.1, shape).astype(np.float32))

    def binary_conv(self) -> "Network":
        """A threshold, and a 3x3 convolution that pads with +1."""
        count = self.channels
        threshold = self.per_channel(self.random.integers(-4, 4, count) + 0.5)
        low, high = self.per_channel(np.zeros(count)), self.per_channel(np.ones(count))
        signs = ops.fake_quantize(self.top, threshold, threshold, low, high, 2)
        bits = ov.Tensor(ov.Type.u1, [count, count, 3, 3])
        bits.data[:] = self.random.integers(0, 256, bits.byte_size, dtype=np.uint8)
        ones = [1, 1]
        self.top = ops.binary_convolution(
            signs, ov.op.Constant(bits), ones, ones, ones, ones, "xnor-popcount", 1.0
        )
        return self

    def conv(self, outputs: int, size: int, stride: int = 1) -> "Network":
        weights = self.weights(outputs, self.channels, size, size)
        self.top = ops.convolution(
            self.top, weights, [stride] * 2, [0, 0], [size // 2] * 2, [1, 1]
        )
        self.channels = outputs
        return self

    def depthwise(self) -> "Network":
        weights = self.weights(self.channels, 1, 1, 3, 3)
        self.top = ops.group_convolution(
            self.top, weights, [2, 2], [1, 1], [1, 1], [1, 1]
        )
        return self

    def norm(self) -> "Network":
        scale = self.per_channel(self.random.uniform(0.01, 0.1, self.channels))
        shift = self.per_channel(self.random.normal(0, 1, self.channels))
        self.top = ops.add(ops.multiply(self.top, scale), shift)
        return self

    def relu(self) -> "Network":
        self.top = ops.relu(self.top)
        return self

    def compiled(self) -> Measure:
        model = ov.Model([self.top], [self.input])
        request = ov.Core().compile_model(model, "CPU", OPTIONS).create_infer_request()
        pixels = self.random.normal(0, 4, list(self.input.shape)).astype(np.float32)
        request.set_input_tensor(ov.Tensor(pixels))
        return timed(lambda: request.infer(share_outputs=True))


def chain(case: Case, depth: int) -> Network:
    network = Network(case, case.channels)
    for _ in range(depth):
        network.binary_conv()
    return network


def quicknet(case: Case) -> Network:
    network = Network(case, 3).conv(16, 3, 2).norm().relu()
    network.depthwise().norm().conv(64, 1).norm()
    for width in (64, 128, 256, 512):
        if network.channels != width:
            network.top = ops.max_pool(
                network.relu().top, [1, 1], [0, 0], [0, 0], [2, 2]
            )
            network.depthwise().conv(width, 1).relu().norm()
        for _ in range(4):
            shortcut = network.top
            network.top = ops.add(network.binary_conv().relu().norm().top, shortcut)
    network.top = ops.reduce_mean(network.relu().top, ops.constant([2, 3]), True)
    return network.conv(1000, 1)


def prepare(case: Case) -> dict[str, Measure]:
    if case.kind == "conv":
        return {
            "OpenVINO": slope(chain(case, 2).compiled(), chain(case, 10).compiled(), 8)
        }
    return {"OpenVINO": {"QuickNet": quicknet}[case.model](case).compiled()}


if __name__ == "__main__":
    serve(prepare)
