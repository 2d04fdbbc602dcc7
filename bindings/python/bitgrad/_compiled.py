"""What Keras's `compile` was given, from a model's file.

A setting is translated only if `fit` is not given its own. One that would train otherwise here is an error.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from bitgrad import optimizers

# The options of losses and metrics that may stand in a file, and their values. `from_logits` follows from the model.
_USUAL: dict[str, tuple[Any, ...]] = {
    "axis": (-1,),
    "dtype": ("float32",),
    "from_logits": (False, True),
    "ignore_class": (None,),
    "k": (5,),
    "label_smoothing": (0,),
    "reduction": ("auto", "sum_over_batch_size"),
    "threshold": (0.5,),
}
# These options of an optimizer change no step by themselves.
_IDLE = {
    "name",
    "jit_compile",
    "is_legacy_optimizer",
    "ema_momentum",
    "ema_overwrite_frequency",
}
_SHORT_NAMES = ("acc", "accuracy", "mae", "mse")


class _Untranslatable(Exception):
    pass


class Compiled:
    """Each method gives what `fit` takes, or `None` if the file leaves it open."""

    def __init__(self, config: str | None, outputs: Sequence[str]) -> None:
        self._config, self._outputs = config or "{}", outputs

    def loss(self) -> Any:
        with self._reading("loss") as config:
            given = config.get("loss")
            if isinstance(given, list):
                return [_name(loss) for loss in given] or None
            if isinstance(given, dict) and "class_name" not in given:
                return {output: _name(loss) for output, loss in given.items()}
            return None if given is None else _name(given)

    def loss_weights(self) -> Any:
        with self._reading("loss_weights") as config:
            given = config.get("loss_weights")
            return (
                dict.fromkeys(self._outputs, 1.0) | given
                if isinstance(given, dict)
                else given
            )

    def metrics(self) -> list[str] | None:
        with self._reading("metrics") as config:
            if not config:
                return None
            if any(_listed(config.get("weighted_metrics"))):
                raise _Untranslatable("weighted metrics")
            given = _listed(config.get("metrics"))
            if (
                len(given) == 1
                and isinstance(given[0], dict)
                and "class_name" not in given[0]
            ):
                given = [_listed(given[0].get(output)) for output in self._outputs]
            elif not any(isinstance(entry, list) for entry in given):
                given = [given] * len(self._outputs)
            first, *others = (
                [_metric(metric, output) for metric in _listed(own) if metric]
                for output, own in zip(self._outputs, given, strict=True)
            )
            if any(other != first for other in others):
                raise _Untranslatable("other metrics for each output")
            return first

    def optimizer(
        self, learning_rate: optimizers.Schedule | None
    ) -> str | optimizers.Optimizer | None:
        with self._reading("optimizer") as config:
            given = config.get("optimizer_config") or config.get("optimizer")
            if given is None or isinstance(given, str):
                return given
            name, options = given["class_name"].removeprefix("Custom>"), given["config"]
            if name not in ("Adam", "AdamW", "RMSprop", "SGD"):
                raise _Untranslatable(repr(name))
            if name == "RMSprop" and "decay" in options:
                raise _Untranslatable("the legacy RMSprop")
            if learning_rate is not None:
                options.pop("learning_rate", None)
            elif isinstance(options.get("learning_rate"), dict):
                raise _Untranslatable("a schedule for its learning rate")
            kind = getattr(optimizers, name)
            known = {field.name for field in fields(kind)} & options.keys()
            for option, value in options.items():
                if option not in _IDLE and (
                    isinstance(value, dict) if option in known else value
                ):
                    raise _Untranslatable(f"the option {option!r} of {name}")
            return kind(**{option: options[option] for option in known})

    @contextmanager
    def _reading(self, argument: str) -> Iterator[dict[str, Any]]:
        try:
            yield json.loads(self._config)
        except _Untranslatable as what:
            raise NotImplementedError(
                f"the model was compiled with {what}, which is not read from a file; give `{argument}`"
            ) from None
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise ValueError(
                f"the file's record of `compile` cannot be read; give `{argument}`"
            ) from None


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [] if given is None else [given]


def _name(given: Any) -> str:
    """Keras's name for a loss or a metric that was given as a name, a function or an object."""
    if isinstance(given, str):
        return given
    if given is None:
        raise _Untranslatable("an output that has no loss")
    kind, options = given["class_name"], given["config"]
    if kind == "function":
        return str(options)
    for option, value in options.items():
        if option not in ("name", "fn") and value not in _USUAL.get(option, ()):
            raise _Untranslatable(f"the option {option!r} of {kind!r}")
    return str(options.get("fn") or re.sub("(?<!^)(?=[A-Z])", "_", kind).lower())


def _metric(given: Any, output: str) -> str:
    name = _name(given)
    if isinstance(given, str) or given["class_name"] == "function":
        return name
    # Callbacks find a metric by the name that it is reported under.
    reported = given["config"]["name"].removeprefix(f"{output}_")
    if given["class_name"] == "MeanMetricWrapper" and reported in _SHORT_NAMES:
        return str(reported)
    # The class `Accuracy` asks for equal numbers.
    if reported != name or name == "accuracy":
        raise _Untranslatable(f"the metric {reported!r}")
    return name
