"""What the bundle runs, in which order, and for how long at most. The limits are guesses."""

import os
import sys
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Step:
    name: str
    group: str
    seconds: int
    command: tuple[str, ...]
    # For a test program. Each must match a test.
    filters: tuple[str, ...] = ()
    # For a benchmark, which reads them as lines and answers each with a line of JSON.
    requests: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    # The tool of compute-sanitizer that it runs under.
    sanitizer: str = ""
    # A step that runs whenever this one does.
    prelude: str = ""

    @property
    def is_pytorch(self) -> bool:
        return self.command[0] == sys.executable


@dataclass(frozen=True)
class Workloads:
    """The requests to the benchmarks."""

    batch: int = 256
    # The side and the channels of each 3x3 convolution.
    shapes: tuple[tuple[int, int], ...] = ((56, 64), (28, 128), (14, 256), (7, 512))
    repeats: int = 100
    millis: int = 300
    # The targets are about the first two.
    models: tuple[str, ...] = (
        "train QuickNet 256 224",
        "infer QuickNet 256 224",
        "infer QuickNet 1 224",
        "train BinaryNet 256 32",
    )

    def convolutions(self, kind: str, batch: int) -> tuple[str, ...]:
        return tuple(
            f"{kind} {batch} {side} {channels} {self.repeats}"
            for side, channels in self.shapes
        )

    def model(self, model: str) -> str:
        return f"{model} {self.millis}"


# Few enough for an emulator.
SMALL = Workloads(
    batch=2,
    shapes=((4, 64), (2, 128)),
    repeats=2,
    millis=1,
    models=("train MnistTutorial 2 28", "infer MnistTutorial 2 28"),
)

GRADIENTS = [
    f"{dtype}-{operand}-gradient"
    for dtype in ("bf16", "f32")
    for operand in ("input", "weight")
]

# The example takes the best device, which would silently be the CPU.
PRESENT = Step(
    "gpu-present", "", 30, ("bin/gpu",), ("training::the_best_device_is_the_gpu",)
)


def rounds(work: Workloads) -> list[list[Step]]:
    """The steps of a round run side by side. What is timed has a round to itself."""
    device, gpu, suite = ("bin/device", "--ignored"), ("bin/gpu",), ("bin/suite",)
    steps = ("training::", "packed::", "odd_values::", "scan::", "passes::a_step")
    data = (
        os.path.abspath(os.environ["FASHION_MNIST"])
        if "FASHION_MNIST" in os.environ
        else "crates/bitgrad/data/fashion-mnist"
    )
    tests = [
        Step("ops", "tests", 190, device, ("table::", "instructions::")),
        Step("plans", "tests", 190, device, ("plans::", "fusion::")),
        Step("steps", "tests", 190, gpu, steps),
        Step(
            "parity",
            "tests",
            190,
            (*suite, "--skip", "gradients_agree"),
            ("parity_tables::", "half_gradients::"),
        ),
        Step(
            "larq-cases", "tests", 190, suite, ("keras::cases::", "optimizer_traces::")
        ),
        Step("larq-layers", "tests", 190, ("bin/layers",), ("larq::",)),
        Step(
            "fashion-mnist",
            "tests",
            190,
            ("bin/fashion_mnist", "--data", data, "--output", "fashion.bnn"),
        ),
    ]

    def checked(
        name: str, command: tuple[str, ...], *filters: str, **variables: str
    ) -> Step:
        variables["BITGRAD_CUDA_EXACT"] = "1"
        tool = name.split("-")[0]
        return Step(name, "sanitizer", 180, command, filters, (), variables, tool)

    sanitizers = [
        checked("memcheck-ops", device, "table::"),
        checked("memcheck-plans", (*device, "--skip", "a_full_gpu"), "plans::"),
        checked("memcheck-steps", gpu, *steps),
        checked("memcheck-parity", gpu, "parity::", BITGRAD_WHOLE_PARITY="1"),
        checked("memcheck-larq", suite, "keras::cases::"),
        checked("racecheck-ops", device, "table::", "fusion::"),
    ]

    peer = (sys.executable, "benches/peers/torch_gpu.py")
    threads = str(min(os.cpu_count() or 1, 16))
    kernels = (
        "bin/bench-kernels",
        "--gpu",
        "--threads",
        threads,
        "--millis",
        str(work.millis),
    )

    def convolutions(name: str, requests: tuple[str, ...]) -> list[Step]:
        return [
            Step(name, "speed", 90, kernels, requests=requests),
            Step(f"torch-{name}", "speed", 90, peer, requests=requests),
        ]

    forward = work.convolutions("forward", work.batch) + work.convolutions("forward", 1)
    timed, compiles = convolutions("forward", forward), []
    for model in work.models:
        name, requests = "-".join(model.lower().split()[:3]), (work.model(model),)
        prelude = f"compile-{name}"
        compiles.append(
            Step(prelude, "speed", 300, (*peer, "--compile"), requests=requests)
        )
        timed += [
            Step(name, "speed", 90, ("bin/bench-models", "--gpu"), requests=requests),
            Step(
                f"torch-{name}", "speed", 120, peer, requests=requests, prelude=prelude
            ),
        ]
    backward = (it for kind in GRADIENTS for it in work.convolutions(kind, work.batch))
    timed += convolutions("gradients", tuple(backward))
    return [tests + compiles, *([step] for step in timed), sanitizers]
