"""PyTorch's side of `cargo xtask bench-ops`: the ops of benches/src/bin/bench-ops.

Results are made dense, as bitgrad's are. Images are channels-last on both sides.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from worker import THREADS, Case, Measure, serve, timed

CHANNELS = 64


def numbers(shape: tuple[int, ...], salt: int, dtype: torch.dtype) -> Tensor:
    """The numbers that bitgrad's side has. Four axes are laid out channels-last."""
    word = 0xFFFF_FFFF
    mixed = (torch.arange(math.prod(shape)) + salt * 1_000_003) * 0x2545_F491 & word
    mixed = (mixed ^ mixed >> 15) * 0x2C1B_3C6D & word
    values = (((mixed >> 9).float() + 0.5) / 2**21 - 2).to(dtype)
    if len(shape) == 4:
        batch, channels, height, width = shape
        return values.view(batch, height, width, channels).permute(0, 3, 1, 2)
    return values.view(shape)


def lookup(name: str, side: int) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """An op and its inputs."""
    dtype = torch.float64 if name.endswith("-f64") else torch.float32
    x, y = (numbers((side, side), salt, dtype) for salt in range(2))
    pixels = side // math.isqrt(CHANNELS)
    image = numbers((1, CHANNELS, pixels, pixels), 0, dtype)
    taps = numbers((9, CHANNELS, CHANNELS), 1, dtype).unflatten(0, (3, 3))
    weights = taps.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    labels = torch.arange(side) * 7 % side
    gamma, beta = torch.ones(side), torch.zeros(side)
    ops: dict[str, tuple[Callable[..., Tensor], list[Tensor]]] = {
        "add": (torch.add, [x, y]),
        "multiply": (torch.mul, [x, y]),
        "divide": (torch.div, [x, y.abs() + 1]),
        "scale": (lambda x: x * 0.5, [x]),
        "add-row": (torch.add, [x, numbers((side,), 1, dtype)]),
        "multiply-column": (torch.mul, [x, numbers((side, 1), 1, dtype)]),
        "select": (lambda x, y: torch.where(x > 0, x, y), [x, y]),
        "sqrt": (torch.sqrt, [x.abs()]),
        "exp": (torch.exp, [x]),
        "log": (torch.log, [x.abs()]),
        "relu": (torch.relu, [x]),
        "sigmoid": (torch.sigmoid, [x]),
        "tanh": (torch.tanh, [x]),
        "sum": (torch.sum, [x]),
        "sum-axis-0": (lambda x: x.sum(0), [x]),
        "sum-axis-1": (lambda x: x.sum(1), [x]),
        "max-axis-0": (lambda x: x.amax(0), [x]),
        "max-axis-1": (lambda x: x.amax(1), [x]),
        "variance": (lambda x: x.var(1, correction=0), [x]),
        "argmax": (lambda x: x.argmax(1), [x]),
        "softmax": (lambda x: x.softmax(1), [x]),
        "log-softmax": (lambda x: x.log_softmax(1), [x]),
        "layer-norm": (
            lambda x: functional.layer_norm(x, (side,), gamma, beta, 1e-3),
            [x],
        ),
        "cross-entropy": (lambda x: functional.cross_entropy(x, labels), [x]),
        "transpose": (lambda x: x.t().contiguous(), [x]),
        "concat": (lambda x, y: torch.cat([x, y], 1), [x, y]),
        "gather": (lambda x: x.index_select(0, labels), [x]),
        "cast-f16": (Tensor.half, [x]),
        "cast-i32": (Tensor.int, [x]),
        "cast-f32": (Tensor.float, [x]),
        "matmul": (torch.matmul, [x, y]),
        "convolution": (
            lambda x, w: functional.conv2d(x, w, padding=1),
            [image, weights],
        ),
        "max-pool": (lambda x: functional.max_pool2d(x, 2), [image]),
        "average-pool": (lambda x: functional.avg_pool2d(x, 2), [image]),
        "upsample": (
            lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"),
            [image],
        ),
        "random-uniform": (lambda: torch.rand(side, side), []),
        "random-normal": (lambda: torch.randn(side, side), []),
        # bitgrad's call takes a seed, so this one does too.
        "random-normal-one": (
            lambda: torch.randn(1, generator=torch.default_generator.manual_seed(1)),
            [],
        ),
    }
    return ops[name.removesuffix("-f64")]


def dense(x: Tensor) -> Tensor:
    return x if x.dim() == 4 else x.contiguous()


def checksum(results: list[Tensor], name: str) -> float:
    """The sum of magnitudes, weighted by their positions in bitgrad's layout."""
    total = 0.0
    for position, result in enumerate(results):
        if result.dim() == 4:
            is_weights = name.startswith("convolution") and position == 1
            result = result.permute((2, 3, 1, 0) if is_weights else (0, 2, 3, 1))
        values = result.flatten().double().abs()
        total += float((values * (1 + torch.arange(len(values)) % 7)).sum())
    return total


def prepare(case: Case) -> dict[str, Measure]:
    op, inputs = lookup(case.model, case.side)
    y = op(*inputs)
    dy = numbers(tuple(y.shape), 3, y.dtype)

    def forward() -> list[Tensor]:
        return [op(*inputs)]

    def gradient() -> list[Tensor]:
        return [dense(dx) for dx in torch.autograd.grad(op(*inputs), inputs, dy)]

    run = forward
    if case.kind.startswith("gradient"):
        run, inputs = gradient, [x.requires_grad_() for x in inputs]
    if case.kind.endswith("-check"):
        return {"PyTorch": lambda _: checksum(run(), case.model)}
    return {"PyTorch": timed(run)}


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    serve(prepare)
