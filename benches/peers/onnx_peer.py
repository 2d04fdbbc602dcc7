"""ONNX Runtime in int8, on networks without signs or BatchNorm: the cheapest form for it."""

import logging
import os
import tempfile
from pathlib import Path

# Or importing onnxruntime reports home.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from worker import THREADS, Case, Measure, serve, slope, timed

Feed = dict[str, np.ndarray]


class OneSample(quantization.CalibrationDataReader):
    def __init__(self, feed: Feed) -> None:
        self.rest = iter([feed])

    def get_next(self) -> Feed | None:
        return next(self.rest, None)


class Network:
    def __init__(self, case: Case, channels: int) -> None:
        self.shape = [case.batch, channels, case.side, case.side]
        self.channels = channels
        self.top = "x"
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.random = np.random.default_rng(0)

    def op(self, kind: str, *others: str, **attributes: int | list[int]) -> "Network":
        name = f"t{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(kind, [self.top, *others], [name], **attributes)
        )
        self.top = name
        return self

    def conv(
        self, outputs: int, size: int, stride: int = 1, group: int = 1
    ) -> "Network":
        name, depth = f"w{len(self.weights)}", self.channels // group
        values = (
            self.random.standard_normal((outputs, depth, size, size))
            / size
            / np.sqrt(depth)
        )
        self.weights.append(numpy_helper.from_array(values.astype(np.float32), name))
        self.channels = outputs
        return self.op(
            "Conv", name, pads=[size // 2] * 4, strides=[stride] * 2, group=group
        )

    def in_int8(self) -> Measure:
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)]
        outputs = [helper.make_tensor_value_info(self.top, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self.nodes, "network", inputs, outputs, self.weights)
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9
        )
        feed = {"x": self.random.standard_normal(self.shape).astype(np.float32)}
        options = ort.SessionOptions()
        options.intra_op_num_threads = THREADS
        with tempfile.TemporaryDirectory() as folder:
            floats, integers = Path(folder, "f32.onnx"), Path(folder, "int8.onnx")
            onnx.save(model, floats)
            quantization.quantize_static(
                floats,
                integers,
                OneSample(feed),
                quantization.QuantFormat.QOperator,
                activation_type=quantization.QuantType.QUInt8,
                weight_type=quantization.QuantType.QInt8,
            )
            session = ort.InferenceSession(integers, options)
        return timed(lambda: session.run(None, feed))


def chain(case: Case, depth: int) -> Network:
    network = Network(case, case.channels)
    for _ in range(depth):
        network.conv(case.channels, 3)
    return network


def quicknet(case: Case) -> Network:
    network = Network(case, 3).conv(16, 3, 2).op("Relu").conv(16, 3, 2, 16).conv(64, 1)
    for width in (64, 128, 256, 512):
        if (narrow := network.channels) != width:
            network.op("Relu").op("MaxPool", kernel_shape=[2, 2]).conv(
                narrow, 3, 2, narrow
            )
            network.conv(width, 1).op("Relu")
        for _ in range(4):
            shortcut = network.top
            network.conv(width, 3).op("Relu").op("Add", shortcut)
    return network.op("Relu").op("GlobalAveragePool").conv(1000, 1)


def prepare(case: Case) -> dict[str, Measure]:
    if case.kind == "conv":
        measure = slope(chain(case, 2).in_int8(), chain(case, 10).in_int8(), 8)
    else:
        measure = {"QuickNet": quicknet}[case.model](case).in_int8()
    return {"ONNX Runtime int8": measure}


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    ort.disable_telemetry_events()
    ort.set_default_logger_severity(3)
    serve(prepare)
