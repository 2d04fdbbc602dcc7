"""Runs a bundle's script on the mock driver, with stand-ins for compute-sanitizer and PyTorch.

`.ci/steps/51-gpu-bundle.sh` sets the mock up. The argument is the path of run.py.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# It insists on exact allocations, runs memcheck's program, and hangs or fails on demand.
SANITIZER = """#!/bin/sh
[ "$BITGRAD_CUDA_EXACT" = 1 ] || exit 9
[ -z "$SANITIZER_DOES" ] || eval "$SANITIZER_DOES"
[ "$2" = memcheck ] || { echo "a planted race"; exit 1; }
shift 6
exec "$@"
"""

# Takes the place of the peer, with a speed that the environment gives.
TORCH = """
import json, os, sys
for request in sys.stdin.read().splitlines():
    figure = float(os.environ["TORCH_FIGURE"])
    figures = dict.fromkeys(("seconds", "bytes", "from_pinned", "from_pageable"), figure)
    if "--compile" not in sys.argv:
        print(json.dumps({"request": request, "device": os.environ["TORCH_CARD"], "version": "0", **figures}))
sys.exit()
"""


def run(*arguments: str, status: int, **variables: str) -> str:
    # Without site packages, it has no PyTorch.
    command = [sys.executable, "-S", sys.argv[1], "--small", *arguments]
    done = subprocess.run(
        command,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    print("run.py", *arguments, flush=True)
    assert done.returncode == status, f"{done.stdout}\nstatus {done.returncode}"
    return done.stdout


def results() -> dict[str, Any]:
    return json.loads(Path("results/results.json").read_text())


def verdict(step: str) -> str:
    return results()["steps"][step]["verdict"]


def main() -> None:
    tools = Path("tools").absolute()
    tools.mkdir()
    for program in ("tar", "gzip", "g++", "as", "ld", "sleep"):
        (tools / program).symlink_to(shutil.which(program) or program)
    os.environ.update(PATH=str(tools), CUDA_HOME=str(tools))

    assert "memcheck-larq" in run("--list", status=0)
    assert "no step or group speedy" in run("speedy", status=1)
    said = run("plans", status=1, MOCK_COUNT="0")
    assert "there is no GPU 0" in said and "plans" not in results()["steps"]

    said = run("plans", "speed", "memcheck-plans", status=0)
    assert said.endswith(Path("results/table.md").read_text())
    assert [verdict(it) for it in ("plans", "forward", "gradients")] == ["passed"] * 3
    assert verdict("memcheck-plans") == verdict("torch-forward") == "skipped"
    for row in results()["table"]:
        assert row["bitgrad"] > 0 and row["result"] == "not measured", row
    assert sorted(os.listdir("results")) == ["logs.txt", "results.json", "table.md"]

    # Later runs add to the table.
    (tools / "torch.py").write_text(TORCH)
    ours = results()["table"][0]["bitgrad"]
    for ratio, card, result in (
        (4.4, "Mock Card", "MISSED"),
        (4.6, "Mock Card", "reached"),
        (9.1, "Mock Card", "goal reached"),
        (9.1, "Card", "on different GPUs"),
    ):
        torch = {"PYTHONPATH": str(tools), "TORCH_CARD": card}
        steps = ("torch-forward", "torch-train-mnisttutorial-2")
        run(*steps, status=0, TORCH_FIGURE=str(ratio * ours), **torch)
        assert results()["table"][0]["result"] == result
    assert verdict("compile-train-mnisttutorial-2") == "passed"

    (tools / "compute-sanitizer").write_text(SANITIZER)
    (tools / "compute-sanitizer").chmod(0o755)
    said = run("racecheck-ops", "memcheck-plans", status=1)
    assert "a planted race" in said and verdict("memcheck-plans") == "passed"
    run("memcheck-ops", status=0, SANITIZER_DOES="echo Device not supported; exit 1")
    assert verdict("memcheck-ops") == "skipped"
    said = run("memcheck-steps", status=1, SANITIZER_DOES="kill $PPID; sleep 600")
    assert verdict("memcheck-steps") == "unfinished" and "| Work |" in said
    said = run("forward", "--seconds", "0", status=1)
    assert "unfinished: forward" in said and verdict("forward") == "passed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
