"""Times the installed package against the same work from Rust, in turns.

python bindings/python/examples/bench.py [MODEL_TO_RUN MODEL_TO_FIT]
"""

import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import bitgrad
import numpy as np

HERE = Path(__file__).resolve().parent
CASES = HERE.parents[2] / "tests/fixtures/larq/cases"
ROUNDS, CALLS, SAMPLES = 5, 5_000, 8_192


def in_turns(
    task: str, path: Path, count: int, python: Callable[[], float]
) -> tuple[float, float]:
    """The median seconds from Rust, and from Python."""
    command = [
        "cargo",
        "run",
        "--quiet",
        "--release",
        "--example",
        "from_rust",
        task,
        str(path),
        str(count),
    ]
    rounds = [
        (float(subprocess.check_output(command, cwd=HERE)), python())
        for _ in range(ROUNDS)
    ]
    return statistics.median(pair[0] for pair in rounds), statistics.median(
        pair[1] for pair in rounds
    )


def random_inputs(model: bitgrad.Model, samples: int) -> np.ndarray:
    shape = [size or samples for size in model.inputs[0].shape]
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def main() -> None:
    small, large = [Path(path).resolve() for path in sys.argv[1:]] or [
        CASES / "dense/model.h5",
        CASES / "mini_quicknet/model.h5",
    ]
    model = bitgrad.load(small)
    x = random_inputs(model, 1)
    rust, python = in_turns(
        "run",
        small,
        CALLS,
        lambda: (
            min(timeit.repeat(lambda: model.predict(x), number=CALLS, repeat=3)) / CALLS
        ),
    )
    print(
        f"predict: {python * 1e6:.1f} us, against the runner's {rust * 1e6:.1f}: {(python - rust) * 1e6:+.1f} us"
    )

    model = bitgrad.load(large)
    x, y = random_inputs(model, SAMPLES), np.arange(SAMPLES) % 2

    def epoch() -> None:
        model.fit(x, y, batch_size=128, device="cpu", verbose=False)

    rust, python = in_turns(
        "fit", large, SAMPLES, lambda: min(timeit.repeat(epoch, number=1, repeat=3))
    )
    print(
        f"fit: {python:.3f} s an epoch, against the trainer's {rust:.3f}: {python / rust - 1:+.1%}"
    )


if __name__ == "__main__":
    main()
