"""One epoch's progress: a line that is redrawn in a terminal or a notebook, and written once elsewhere."""

import shutil
import sys
import time
from collections.abc import Mapping

REFRESH_SECONDS = 0.1
BAR_WIDTH = 20


class Progress:
    def __init__(self, title: str, total: int | None, verbose: int) -> None:
        in_notebook = "ipykernel" in sys.modules
        # A notebook shows standard error as a warning.
        self._out = sys.stdout if in_notebook else sys.stderr
        self._verbose = bool(verbose) and self._out is not None
        self._redraws = (
            self._verbose and verbose != 2 and (in_notebook or self._out.isatty())
        )
        self._columns = 200 if in_notebook else shutil.get_terminal_size().columns - 1
        self._title, self._total = title, total
        self._start, self._drawn_at, self._width = time.monotonic(), -REFRESH_SECONDS, 0

    def advance(self, done: int, metrics: Mapping[str, float]) -> None:
        elapsed = time.monotonic() - self._start
        if not self._redraws or elapsed - self._drawn_at < REFRESH_SECONDS:
            return
        place = f"batch {done}"
        if self._total:
            bar = "=" * min(BAR_WIDTH * done // self._total, BAR_WIDTH)
            place = f"[{bar:{BAR_WIDTH}}] {done}/{self._total}, {elapsed * max(self._total - done, 0) / done:.0f} s left"
        self._drawn_at = elapsed
        self._draw(
            f"{self._title} {place}: {_listed(metrics)}"[: self._columns], end=""
        )

    def finish(self, metrics: Mapping[str, float]) -> None:
        if self._verbose:
            self._draw(
                f"{self._title} in {time.monotonic() - self._start:.1f} s: {_listed(metrics)}",
                end="\n",
            )

    def _draw(self, line: str, end: str) -> None:
        print(
            "\r" * self._redraws + line.ljust(self._width),
            end=end,
            file=self._out,
            flush=True,
        )
        self._width = len(line)


def _listed(metrics: Mapping[str, float]) -> str:
    # An output's name comes from a file, and may hold control characters.
    return ", ".join(
        f"{name if name.isprintable() else ascii(name)} {value:.4f}"
        for name, value in metrics.items()
    )
