"""PyTorch on the first GPU, answering the requests of `bench-kernels --gpu` or `bench-models --gpu`.

Both sides take the median wall time of starting the work and waiting for it.
"""

import argparse
import json
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch._inductor import config
from torch.nn import functional
from torch_peer import MODELS, BinaryConv, BinaryDense
from worker import timed

DEVICE = "cuda"
KERNEL_MILLIS = 300
WARM_UPS = 4
# The status of a check that was skipped, as in Automake.
SKIPPED = 77

Work = Callable[[], object]
Figures = dict[str, float]


def signs(x: Tensor) -> Tensor:
    return torch.where(x >= 0, 1.0, -1.0).to(x.dtype)


class FrozenConv(nn.Conv2d):
    """A binary convolution whose weights are signs already."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(signs(x))


class FrozenDense(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(signs(x))


def images(dtype: torch.dtype, *shape: int) -> Tensor:
    values = torch.randn(shape, device=DEVICE, dtype=dtype)
    return values.contiguous(memory_format=torch.channels_last)


def seconds(work: Work, millis: int) -> float:
    def finish() -> None:
        work()
        torch.cuda.synchronize()

    for _ in range(WARM_UPS):
        finish()
    return timed(finish)(millis / 1000)


def captured(work: Work, repeats: int) -> Work:
    """One CUDA graph that does the work so many times."""
    for _ in range(WARM_UPS):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            work()
    return graph.replay


def convolution(kind: str, batch: int, side: int, channels: int) -> Work:
    """Through cuDNN: forward in f16, and gradients in bf16 whatever type bitgrad takes."""
    dtype = torch.float16 if kind == "forward" else torch.bfloat16
    x, dy = (images(dtype, batch, channels, side, side) for _ in range(2))
    weights = images(dtype, channels, channels, 3, 3).sign_()
    x.sign_()
    if kind == "forward":
        return lambda: functional.conv2d(x, weights, padding=1)
    wanted = [kind.endswith("input-gradient"), kind.endswith("weight-gradient")]
    ones = [1, 1]
    return lambda: torch.ops.aten.convolution_backward(
        dy, x, weights, None, ones, ones, ones, False, [0, 0], 1, [*wanted, False]
    )


def inference(name: str, batch: int, side: int, millis: int) -> Figures:
    make, channels = MODELS[name]
    model = make().to(DEVICE, torch.float16, memory_format=torch.channels_last)
    for layer in model.eval().requires_grad_(False).modules():
        if isinstance(layer, BinaryConv | BinaryDense):
            layer.weight.sign_()
            frozen = FrozenConv if isinstance(layer, BinaryConv) else FrozenDense
            layer.__class__ = frozen  # type: ignore[assignment]
    forward = torch.compile(model, dynamic=False)
    arrived = images(torch.float32, batch, channels, side, side)
    x = arrived.half()
    replay = captured(lambda: forward(x), 1)

    def with_upload(host: Tensor) -> float:
        """Of f32 images, as for bitgrad."""

        def work() -> None:
            x.copy_(arrived.copy_(host, non_blocking=True))
            replay()

        return seconds(work, millis)

    return {
        "seconds": seconds(replay, millis),
        "from_pinned": with_upload(arrived.cpu().pin_memory()),
        "from_pageable": with_upload(arrived.cpu()),
    }


def training(name: str, batch: int, side: int, millis: int) -> Figures:
    make, channels = MODELS[name]
    model = make().to(DEVICE, memory_format=torch.channels_last)
    forward = torch.compile(model, mode="reduce-overhead", dynamic=False)
    trained = [p for p in model.parameters() if p.requires_grad]
    adam = torch.optim.Adam(trained, fused=True)
    x = images(torch.float32, batch, channels, side, side)
    labels = torch.randint(10, (batch,), device=DEVICE)

    def step() -> None:
        adam.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = functional.cross_entropy(forward(x), labels)
        loss.backward()
        adam.step()

    # In the first step cuDNN and Triton try kernels out, in memory that no later one needs.
    step()
    torch.cuda.reset_peak_memory_stats()
    time = seconds(step, millis)
    return {"seconds": time, "bytes": torch.cuda.max_memory_allocated()}


def answer(request: str) -> Figures:
    kind, *words = request.split()
    if kind in ("infer", "train"):
        measure = inference if kind == "infer" else training
        return measure(words[0], *map(int, words[1:]))
    batch, side, channels, repeats = map(int, words)
    # The graph points at the operands, and only `work` keeps them alive.
    work = convolution(kind, batch, side, channels)
    return {"seconds": seconds(captured(work, repeats), KERNEL_MILLIS) / repeats}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--compile", action="store_true", help="only fill torch.compile's cache"
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print(f"PyTorch {torch.__version__} sees no GPU")
        sys.exit(SKIPPED)
    torch.backends.cudnn.benchmark = True
    # Compiling shares the GPU with other work, so the tuning that it does is not kept.
    config.autotune_local_cache = False
    origin = {"device": torch.cuda.get_device_name(), "version": torch.__version__}
    for request in sys.stdin.read().splitlines():
        figures = answer(request)
        if not options.compile:
            print(json.dumps({"request": request, **origin, **figures}), flush=True)


if __name__ == "__main__":
    main()
