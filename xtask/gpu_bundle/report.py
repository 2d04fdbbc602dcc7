"""From the benchmarks' answers to the table."""

import statistics
from dataclasses import dataclass
from typing import Any

from steps import GRADIENTS, Workloads

# By request.
Answers = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Row:
    work: str
    requests: tuple[str, ...]
    figure: str = "seconds"
    # The ratios of PyTorch's figure to bitgrad's that it must reach, and that are its goal.
    target: tuple[float, float] | None = None


def rows(work: Workloads) -> list[Row]:
    def convolutions(
        kind: str, batch: int, target: tuple[float, float] | None = None
    ) -> Row:
        title = f"Packed convolution, {kind.replace('-', ' ')}, batch {batch}"
        return Row(title, work.convolutions(kind, batch), target=target)

    targets = [convolutions("forward", work.batch, (4.5, 9))]
    others = [convolutions("forward", 1)]
    others += [convolutions(kind, work.batch) for kind in GRADIENTS]
    for position, model in enumerate(work.models):
        (kind, name, batch, _), requests = model.split(), (work.model(model),)
        has_target = position < 2
        if kind == "infer":
            title = f"{name} inference, batch {batch}"
            own = [Row(title, requests, "seconds", (2.5, 4.5) if has_target else None)]
            for memory in ("pinned", "pageable"):
                upload = f"{title}, with its upload from {memory} memory"
                own.append(Row(upload, requests, f"from_{memory}"))
        else:
            title = f"{name} training step in bf16, batch {batch}"
            own = [
                Row(title, requests, "seconds", (1, 2) if has_target else None),
                Row(
                    f"{title}, peak memory",
                    requests,
                    "bytes",
                    (2, 4) if has_target else None,
                ),
            ]
        for row in own:
            (targets if row.target else others).append(row)
    return targets + others


def mean(row: Row, answers: Answers) -> float | None:
    """The geometric one, and only of all its requests."""
    if not all(request in answers for request in row.requests):
        return None
    return statistics.geometric_mean(answers[it][row.figure] for it in row.requests)


def judged(row: Row, ours: Answers, theirs: Answers) -> dict[str, Any]:
    own, peer, ratio = mean(row, ours), mean(row, theirs), None
    must_reach, goal = row.target or (None, None)
    if own is None or peer is None:
        result = "not measured"
    elif not all(
        f"({theirs[it]['device']})" in ours[it]["device"] for it in row.requests
    ):
        result = "on different GPUs"
    elif ratio := peer / own:
        reached = sum(ratio >= least for least in row.target or ())
        result = ("MISSED", "reached", "goal reached")[reached] if row.target else ""
    return {
        "work": row.work,
        "unit": "bytes" if row.figure == "bytes" else "seconds",
        "bitgrad": own,
        "pytorch": peer,
        "ratio": ratio,
        "must_reach": must_reach,
        "goal": goal,
        "result": result,
    }


def amount(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    if unit == "bytes":
        return f"{value / 2**20:.0f} MiB"
    return f"{value * 1e6:.1f} us" if value < 1e-3 else f"{value * 1e3:.2f} ms"


def markdown(table: list[dict[str, Any]]) -> str:
    lines = [
        "| Work | bitgrad | PyTorch | PyTorch / bitgrad | Must reach | Goal | Result |",
        "|---|---|---|---|---|---|---|",
    ]
    for row in table:
        cells = [row["work"]]
        cells += [amount(row[side], row["unit"]) for side in ("bitgrad", "pytorch")]
        cells.append(f"{row['ratio']:.2f}x" if row["ratio"] else "")
        cells += [f"{row[it]}x" if row[it] else "" for it in ("must_reach", "goal")]
        lines.append(f"| {' | '.join([*cells, row['result']])} |")
    return "\n".join(lines)
