#!/usr/bin/env python3
"""Tests and times bitgrad on this machine's first GPU.

It needs NVIDIA's driver and NVRTC, but no Rust and no network. Steps that need
compute-sanitizer or PyTorch are skipped without them. FASHION_MNIST may name a folder with
the whole data set; the default is the bundled sample.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import report
from steps import PRESENT, SMALL, Step, Workloads, rounds

# A step is not begun with less time than this.
LEAST_SECONDS = 10
# So much of each end of a log is kept.
LOG_BYTES = 128 << 10
# The status of a check that was skipped, as in Automake.
SKIPPED = 77

Record = dict[str, Any]


def find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    return shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path=toolkit
    )


def count_tests(step: Step, programs: Path) -> int:
    """0 if any filter matches none, since a test that does not run is no pass."""
    counts = [
        subprocess.check_output(
            [*step.command, "--list", pattern], cwd=programs, text=True
        ).count(": test\n")
        for pattern in step.filters
    ]
    return sum(counts) if all(counts) else 0


def answers_in(log: str) -> report.Answers:
    answers = {}
    for line in log.splitlines():
        if line.startswith('{"request"'):
            # A step that is stopped may leave half a line.
            with contextlib.suppress(ValueError):
                answer = json.loads(line)
                answers[answer.pop("request")] = answer
    return answers


class Session:
    """One run of the script. It adds to what earlier ones have left in the same folder."""

    def __init__(
        self, programs: Path, output: Path, work: Workloads, deadline: float
    ) -> None:
        self.programs, self.output, self.work = programs, output, work
        self.deadline = deadline
        self.lock = threading.Lock()
        output.mkdir(parents=True, exist_ok=True)
        earlier = output / "results.json"
        self.records: dict[str, Record] = (
            json.loads(earlier.read_text())["steps"] if earlier.exists() else {}
        )

    def stop(self, *_: object) -> None:
        self.deadline = 0

    def execute(self, step: Step) -> tuple[str, str, str]:
        """The verdict, a note on it, and the log."""
        command = [*step.command, *step.filters]
        if step.sanitizer:
            if not (sanitizer := find_sanitizer()):
                return "skipped", "compute-sanitizer was not found", ""
            # Without padding, an overrun may land in the next allocation.
            padding = ["--padding", "256"] if step.sanitizer == "memcheck" else []
            tool = ["--tool", step.sanitizer, "--error-exitcode", "1", *padding]
            command = [sanitizer, *tool, *command]
        if step.is_pytorch and not importlib.util.find_spec("torch"):
            return "skipped", f"{sys.executable} has no PyTorch", ""
        if self.deadline - time.monotonic() < LEAST_SECONDS:
            return "unfinished", "no time was left", ""
        if step.filters and not count_tests(step, self.programs):
            return "failed", "a filter matches no test", ""

        status, log = self.watch(step, command)
        if status is None and time.monotonic() >= self.deadline:
            return "unfinished", "time ran out", log
        if status is None:
            return "failed", f"it took more than {step.seconds} s", log
        if step.is_pytorch and status == SKIPPED:
            return "skipped", log.splitlines()[-1], log
        if step.sanitizer and status and "Device not supported" in log:
            return "skipped", "compute-sanitizer does not support this GPU here", log
        return ("failed", f"status {status}", log) if status else ("passed", "", log)

    def watch(self, step: Step, command: list[str]) -> tuple[int | None, str]:
        """The status, or None if it had to be stopped, and the log."""
        limit = time.monotonic() + step.seconds
        variables = {
            **os.environ,
            "BITGRAD_TEST_GPU": "1",
            # The programs are stripped, and the end of a log should hold the reason.
            "RUST_BACKTRACE": "0",
            "BENCH_THREADS": str(os.cpu_count() or 1),
            "BENCH_CACHE": str(self.programs),
            **step.variables,
        }
        requests, log = (self.programs / f"{step.name}.{it}" for it in ("in", "log"))
        requests.write_text("".join(f"{request}\n" for request in step.requests))
        with requests.open() as source, log.open("w") as sink:
            process = subprocess.Popen(
                command,
                cwd=self.programs,
                env=variables,
                stdin=source,
                stdout=sink,
                stderr=sink,
                start_new_session=True,
            )
        while process.poll() is None and time.monotonic() < min(limit, self.deadline):
            time.sleep(0.05)
        status = process.poll()
        if status is None:
            # Its children too, which would disturb what is timed next.
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return status, log.read_text(errors="replace")

    def run(self, step: Step) -> str:
        start = time.monotonic()
        try:
            verdict, note, log = self.execute(step)
        except (OSError, subprocess.CalledProcessError) as error:
            verdict, note, log = "failed", str(error), ""
        seconds = round(time.monotonic() - start, 1)
        line = f"{step.name}: {verdict} in {seconds} s" + (f" ({note})" if note else "")
        with self.lock:
            print(line, flush=True)
            if verdict == "failed":
                for last in [it for it in log.splitlines() if it.strip()][-8:]:
                    print(f"    {last[:200]}", flush=True)
            record: Record = {"verdict": verdict, "note": note, "seconds": seconds}
            if answers := answers_in(log):
                record["pytorch" if step.is_pytorch else "bitgrad"] = answers
            # What did not run takes nothing away from what did.
            if (
                answers
                or verdict in ("passed", "failed")
                or step.name not in self.records
            ):
                self.records[step.name] = record
            if len(log) > 2 * LOG_BYTES:
                log = f"{log[:LOG_BYTES]}\n[...]\n{log[-LOG_BYTES:]}"
            with (self.output / "logs.txt").open("a", encoding="utf-8") as logs:
                logs.write(f"==> {line}\n{log}\n")
            self.save()
        return verdict

    def save(self) -> str:
        """Writes the results so far, and returns the table under its heading."""
        ours, theirs = (
            {
                request: answer
                for record in self.records.values()
                for request, answer in record.get(side, {}).items()
            }
            for side in ("bitgrad", "pytorch")
        )
        table = [report.judged(row, ours, theirs) for row in report.rows(self.work)]
        heading = sorted({answer["device"] for answer in ours.values()})
        heading += sorted({f"PyTorch {it['version']}" for it in theirs.values()})
        if self.work == SMALL:
            heading.append("small sizes, which say nothing about the targets")
        text = f"{', '.join(heading)}\n\n{report.markdown(table)}\n"
        results = json.dumps({"table": table, "steps": self.records}, indent=1)
        for name, content in (("results.json", results), ("table.md", text)):
            draft = self.output / f"{name}.draft"
            draft.write_text(content)
            draft.replace(self.output / name)
        return text


def chosen(every: list[list[Step]], names: list[str]) -> list[list[Step]]:
    steps = [step for together in every for step in together]
    known = {name for step in steps for name in (step.name, step.group)}
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"there is no step or group {unknown[0]}; --list shows them")
    wanted = {
        name
        for step in steps
        if not names or step.name in names or step.group in names
        for name in (step.name, step.prelude)
    }
    return [[step for step in together if step.name in wanted] for together in every]


def show(steps: list[Step], programs: Path) -> bool:
    is_whole = True
    for step in steps:
        tests = count_tests(step, programs)
        is_whole &= bool(tests or not step.filters)
        what = f", {tests or 'a filter that matches no'} tests" if step.filters else ""
        print(f"{step.name:32}{step.group:11}at most {step.seconds} s{what}")
    return is_whole


def run_all(session: Session, plan: list[list[Step]]) -> bool:
    if session.run(PRESENT) == "failed":
        print("No GPU can be used, so nothing was tested.")
        return False
    verdicts: dict[str, list[str]] = {}
    for together in filter(None, plan):
        with ThreadPoolExecutor(len(together)) as pool:
            for step, verdict in zip(
                together, pool.map(session.run, together), strict=True
            ):
                verdicts.setdefault(verdict, []).append(step.name)
    print()
    for verdict, names in sorted(verdicts.items()):
        print(f"{verdict}: {' '.join(names)}")
    print(f"\n{session.save()}", end="")
    return set(verdicts) <= {"passed", "skipped"}


def main() -> bool:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("steps", nargs="*", help="steps or groups; the default is all")
    add("--list", action="store_true", help="show the steps, and run none")
    add(
        "--output",
        type=Path,
        default=Path("results"),
        help="the folder for the results",
    )
    add("--seconds", type=int, default=570, help="stop after so long (570)")
    add("--small", action="store_true", help="time sizes that an emulator can run")
    options = parser.parse_intermixed_args()
    work = SMALL if options.small else Workloads()
    plan = chosen(rounds(work), options.steps)
    with tempfile.TemporaryDirectory() as folder:
        programs, archive = (
            Path(folder),
            Path(__file__).resolve().with_name("programs.tar.gz"),
        )
        subprocess.run(["tar", "-xzf", archive, "-C", programs], check=True)
        if options.list:
            return show([step for together in plan for step in together], programs)
        session = Session(programs, options.output, work, start + options.seconds)
        for interruption in (signal.SIGINT, signal.SIGTERM):
            signal.signal(interruption, session.stop)
        return run_all(session, plan)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
