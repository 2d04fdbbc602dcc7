"""The loops of `fit` and `evaluate`. Each step is one call, so Ctrl-C falls between two of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from bitgrad import _arrays, _native, optimizers
from bitgrad._batches import Batches
from bitgrad._progress import Progress

Losses: TypeAlias = str | Sequence[str] | Mapping[str, str]
LossWeights: TypeAlias = Sequence[float] | Mapping[str, float]


@dataclass
class History:
    """What `Model.fit` returns."""

    history: dict[str, list[float]] = field(default_factory=dict)
    """Each metric's value in each epoch. Those of the validation data start with `val_`."""
    epoch: list[int] = field(default_factory=list)
    """The epochs, counted from 0."""


@dataclass(frozen=True)
class Objective:
    losses: tuple[tuple[str | None, float], ...]
    metrics: tuple[str, ...] | None = None

    def updated(
        self,
        outputs: Sequence[str],
        loss: Losses | None,
        weights: LossWeights | None,
        metrics: Sequence[str] | None,
    ) -> "Objective":
        """With the settings that are given."""
        names, factors = (
            [name for name, _ in self.losses],
            [factor for _, factor in self.losses],
        )
        if loss is not None:
            names = _for_outputs(loss, outputs)
        if not all(name is None or isinstance(name, str) for name in names):
            raise TypeError(
                "a loss is one of Keras's names, such as 'sparse_categorical_crossentropy'"
            )
        if weights is not None:
            factors = [float(factor) for factor in _for_outputs(weights, outputs)]
        if metrics is not None:
            metrics = tuple(
                dict.fromkeys([metrics] if isinstance(metrics, str) else metrics)
            )
        return Objective(
            tuple(zip(names, factors, strict=True)),
            self.metrics if metrics is None else metrics,
        )


def _for_outputs(given: object, outputs: Sequence[str]) -> list[Any]:
    """From a list or a dictionary, or else one value for all."""
    if isinstance(given, (list, tuple)) and len(given) == len(outputs):
        return list(given)
    if isinstance(given, (list, tuple, Mapping)):
        return list(_arrays.in_order(given, outputs, "outputs"))
    return [given] * len(outputs)


class Trainer:
    """A network's optimizer and compiled steps, which last from one call to the next."""

    def __init__(self, network: _native.Network) -> None:
        self._network = network
        self.objective = Objective(((None, 1.0),) * len(network.output_names()))
        self.optimizer: optimizers.Optimizer | None = None
        self._schedules: list[optimizers.Schedule] = []
        self._steppers: dict[tuple[Objective, bool], _native.Stepper] = {}

    def use_device(self, device: str | None) -> None:
        match = re.fullmatch(r"cpu|(cuda)(?::(\d+))?", device or "cpu")
        if not match:
            raise ValueError(f"a device is 'cpu', 'cuda' or 'cuda:N', not {device!r}")
        self._network.set_device(
            device is None, int(match[2] or 0) if match[1] else None
        )

    def use_optimizer(self, optimizer: optimizers.Optimizer) -> None:
        """One that equals the last goes on with its state."""
        if optimizer == self.optimizer:
            return
        parts = optimizers._parts(optimizer)
        self.optimizer = None
        self._steppers.clear()
        self._network.set_optimizer([(kind, list(values)) for kind, values in parts])
        self._schedules = [
            schedule for _, values in parts for schedule in values.values()
        ]
        self.optimizer = optimizer

    def run(
        self,
        objective: Objective,
        batches: Batches,
        is_training: bool,
        threads: int | None,
        progress: Progress | None,
    ) -> dict[str, float]:
        """One epoch, and the means of its metrics."""
        if (objective, is_training) not in self._steppers:
            self._steppers[objective, is_training] = self._network.stepper(
                objective.losses, objective.metrics, is_training
            )
        stepper, means = self._steppers[objective, is_training], _native.Means()
        for done, batch in enumerate(batches.epoch(), 1):
            schedules = self._schedules if is_training else []
            step = self._network.steps()
            values = [optimizers._at(value, step) for value in schedules]
            try:
                stepper.run(batch, values, threads, means)
            except (ValueError, FloatingPointError) as error:
                raise type(error)(f"batch {done}: {error}") from None
            if progress:
                progress.advance(done, _by_name(means))
        return _by_name(means)


def _by_name(means: _native.Means) -> dict[str, float]:
    """With the loss first."""
    return {"loss": 0.0} | dict(means.items())
