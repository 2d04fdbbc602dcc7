"""Optimizers, with Keras's and Larq's names and defaults.

Each number may instead be a schedule: a function from the count of steps so far to a number, as Keras's
`LearningRateSchedule`s are.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import SupportsFloat, TypeAlias

__all__ = ["SGD", "Adam", "AdamW", "Bop", "Optimizer", "RMSprop", "Schedule"]

Schedule: TypeAlias = float | Callable[[int], SupportsFloat]


@dataclass(frozen=True)
class _Descent:
    learning_rate: Schedule = 0.001
    _: KW_ONLY
    clipvalue: Schedule | None = None
    clipnorm: Schedule | None = None
    global_clipnorm: Schedule | None = None

    def __post_init__(self) -> None:
        # Of several, Keras's legacy optimizers apply all, and the others only one.
        if (self.clipvalue, self.clipnorm, self.global_clipnorm).count(None) < 2:
            raise ValueError(
                "give only one of `clipvalue`, `clipnorm` and `global_clipnorm`"
            )


@dataclass(frozen=True)
class Adam(_Descent):
    """Adam."""

    beta_1: Schedule = 0.9
    beta_2: Schedule = 0.999
    epsilon: Schedule = 1e-7


@dataclass(frozen=True)
class AdamW(_Descent):
    """Adam with decoupled weight decay."""

    weight_decay: Schedule = 0.004
    beta_1: Schedule = 0.9
    beta_2: Schedule = 0.999
    epsilon: Schedule = 1e-7


@dataclass(frozen=True)
class SGD(_Descent):
    """Gradient descent, with momentum if that is not 0."""

    learning_rate: Schedule = 0.01
    momentum: Schedule = 0.0
    nesterov: bool = False


@dataclass(frozen=True)
class RMSprop(_Descent):
    """RMSprop."""

    rho: Schedule = 0.9
    momentum: Schedule = 0.0
    epsilon: Schedule = 1e-7
    centered: bool = False


@dataclass(frozen=True)
class Bop:
    """Flips the binary weights, which need no latent values. `default_optimizer` trains the other weights."""

    threshold: Schedule = 1e-8
    gamma: Schedule = 1e-4
    default_optimizer: Adam | AdamW | SGD | RMSprop = field(default_factory=Adam)


Optimizer: TypeAlias = Adam | AdamW | SGD | RMSprop | Bop

_BY_NAME: dict[str, Callable[[], Optimizer]] = {
    kind.__name__.lower(): kind for kind in (Adam, AdamW, SGD, RMSprop, Bop)
}


def _chosen(optimizer: str | Optimizer, learning_rate: Schedule | None) -> Optimizer:
    if isinstance(optimizer, str):
        if optimizer.lower() not in _BY_NAME:
            raise ValueError(
                f"there is no optimizer {optimizer!r}; the choices are {list(_BY_NAME)}"
            )
        optimizer = _BY_NAME[optimizer.lower()]()
    if type(optimizer) not in _BY_NAME.values():
        raise TypeError(
            f"an optimizer is a name, or one of bitgrad.optimizers, not {type(optimizer)}"
        )
    if learning_rate is None:
        return optimizer
    if isinstance(optimizer, Bop):
        return replace(
            optimizer,
            default_optimizer=replace(
                optimizer.default_optimizer, learning_rate=learning_rate
            ),
        )
    return replace(optimizer, learning_rate=learning_rate)


def _at(schedule: Schedule, step: int) -> float:
    return float(schedule(step) if callable(schedule) else schedule)


def _parts(optimizer: Optimizer) -> list[tuple[str, dict[str, Schedule]]]:
    """Each class in it, with the hyperparameters that are in use."""
    values = {entry.name: getattr(optimizer, entry.name) for entry in fields(optimizer)}
    if isinstance(optimizer, AdamW):
        # bitgrad's AdamW is PyTorch's, which adds epsilon after the correction for bias. Keras adds it before.
        values["epsilon"] = lambda step: (
            _at(optimizer.epsilon, step)
            / math.sqrt(1 - _at(optimizer.beta_2, step) ** (step + 1))
        )
    other = values.pop("default_optimizer", None)
    unused = {
        name
        for name in ("momentum", "nesterov", "centered")
        if not callable(values.get(name)) and not values.get(name)
    }
    used = {
        name: value
        for name, value in values.items()
        if value is not None and name not in unused
    }
    return [
        (type(optimizer).__name__, used),
        *(_parts(_chosen(other, None)) if other else []),
    ]
