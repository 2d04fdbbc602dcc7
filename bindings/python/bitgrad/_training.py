"""The loops of `fit` and `evaluate`. Each step is one call, so Ctrl-C falls between two of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from bitgrad import _arrays, _native, optimizers
from bitgrad._batches import Batches
from bitgrad._callbacks import Callbacks
from bitgrad._compiled import Compiled
from bitgrad._progress import Progress

Losses: TypeAlias = str | Sequence[str] | Mapping[str, str]
LossWeights: TypeAlias = Sequence[float] | Mapping[str, float]


@dataclass
class History:
    """What `Model.fit` returns."""

    history: dict[str, list[float]] = field(default_factory=dict)
    """Each metric's value in each epoch. Those of the validation data start with `val_`."""
    epoch: list[int] = field(default_factory=list)
    """The epochs, counted from `initial_epoch`."""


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
            if not all(isinstance(name, str) for name in metrics):
                raise TypeError("a metric is one of Keras's names, such as 'accuracy'")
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
        self._network, self._outputs = network, network.output_names()
        self._compiled = Compiled(network.compile_config, self._outputs)
        # Those of the last training step.
        self._objective: Objective | None = None
        self._optimizer: optimizers.Optimizer | None = None
        # Those of the native optimizer, or `None` if that has to be made.
        self._schedules: list[optimizers.Schedule] | None = None
        self._steppers: dict[tuple[Objective, bool], _native.Stepper] = {}

    def objective(
        self,
        loss: Losses | None,
        weights: LossWeights | None,
        metrics: Sequence[str] | None,
    ) -> Objective:
        """What is not given is as in the last training step, or before that as in the file."""
        if self._objective:
            return self._objective.updated(self._outputs, loss, weights, metrics)
        return Objective(((None, 1.0),) * len(self._outputs)).updated(
            self._outputs,
            self._compiled.loss() if loss is None else loss,
            self._compiled.loss_weights() if weights is None else weights,
            self._compiled.metrics() if metrics is None else metrics,
        )

    def use_device(self, device: str | None) -> None:
        match = re.fullmatch(r"cpu|(cuda)(?::(\d+))?", device or "cpu")
        if not match:
            raise ValueError(f"a device is 'cpu', 'cuda' or 'cuda:N', not {device!r}")
        self._network.set_device(
            device is None, int(match[2] or 0) if match[1] else None
        )

    def use_optimizer(
        self,
        optimizer: str | optimizers.Optimizer | None,
        learning_rate: optimizers.Schedule | None,
    ) -> None:
        """One that equals the last goes on with its state."""
        chosen = optimizers._chosen(
            optimizer
            or self._optimizer
            or self._compiled.optimizer(learning_rate)
            or "adam",
            learning_rate,
        )
        if chosen == self._optimizer and self._schedules is not None:
            return
        parts = optimizers._parts(chosen)
        self.drop_optimizer()
        self._network.set_optimizer([(kind, list(values)) for kind, values in parts])
        self._optimizer = chosen
        self._schedules = [
            schedule for _, values in parts for schedule in values.values()
        ]

    def drop_optimizer(self) -> None:
        """The next step makes it again."""
        self._schedules = None
        self._steppers.clear()

    def run(
        self,
        objective: Objective,
        batches: Batches,
        threads: int | None,
        callbacks: Callbacks,
        progress: Progress | None = None,
        *,
        is_training: bool,
    ) -> dict[str, float]:
        """One epoch, and the means of its metrics."""
        mode, means = "train" if is_training else "test", _native.Means()
        for at, batch in enumerate(batches.epoch(is_training)):
            callbacks.call(f"on_{mode}_batch_begin", at, {})
            values = self._hyperparameters() if is_training else []
            stepper = self._stepper(objective, is_training)
            try:
                stepper.run(batch, values, threads, means)
            except (ValueError, FloatingPointError) as error:
                raise type(error)(f"batch {at + 1}: {error}") from None
            if is_training:
                self._objective = objective
            logs = self._by_name(means)
            if progress:
                progress.advance(at + 1, logs)
            callbacks.call(f"on_{mode}_batch_end", at, logs)
            if is_training and callbacks.have_stopped():
                break
        return self._by_name(means)

    def _hyperparameters(self) -> list[float]:
        # A callback may have restored a checkpoint.
        if self._schedules is None:
            self.use_optimizer(None, None)
        step = self._network.steps()
        return [optimizers._at(value, step) for value in self._schedules or ()]

    def _stepper(self, objective: Objective, is_training: bool) -> _native.Stepper:
        if (objective, is_training) not in self._steppers:
            self._steppers[objective, is_training] = self._network.stepper(
                objective.losses, objective.metrics, is_training
            )
        return self._steppers[objective, is_training]

    def _by_name(self, means: _native.Means) -> dict[str, float]:
        """In Keras's order: the loss, those of several outputs, and the metrics."""
        parts = self._outputs if len(self._outputs) > 1 else []
        losses = ["loss", *(f"{name}_loss" for name in parts)]
        return dict.fromkeys(losses, 0.0) | dict(means.items())
