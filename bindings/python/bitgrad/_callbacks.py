"""Calls Keras's callbacks, or any objects with some of their methods."""

from collections.abc import Mapping, Sequence
from typing import Any

_HOOKS = [
    f"on_{span}_{edge}"
    for span in ("train", "epoch", "train_batch", "test", "test_batch")
    for edge in ("begin", "end")
]

_CHECKPOINT = "call `save_checkpoint` in a callback of your own"
_SCHEDULE = "give the optimizer a function of the step"
# These reach into a model of Keras's own, and most would fail only after an epoch's work.
_WAYS_ROUND = {
    "BackupAndRestore": _CHECKPOINT,
    "HyperparameterScheduler": _SCHEDULE,
    "LearningRateScheduler": _SCHEDULE,
    "ModelCheckpoint": _CHECKPOINT,
    "ReduceLROnPlateau": _SCHEDULE,
    "TensorBoard": "write the logs with `tf.summary` in a callback of your own",
}


class Callbacks:
    def __init__(
        self, callbacks: Sequence[Any] | None, model: Any, params: Mapping[str, Any]
    ) -> None:
        self._model = model
        self._methods: dict[str, list[Any]] = {hook: [] for hook in _HOOKS}
        # Keras also takes one by itself.
        for callback in (
            callbacks if isinstance(callbacks, Sequence) else filter(None, [callbacks])
        ):
            for hook, method in _methods(callback).items():
                self._methods[hook].append(method)
            if hasattr(callback, "set_model"):
                callback.set_model(model)
            if hasattr(callback, "set_params"):
                callback.set_params(params)

    def call(self, hook: str, *arguments: object) -> None:
        for method in self._methods[hook]:
            method(*arguments)

    def have_stopped(self) -> bool:
        return bool(self._model.stop_training)


def _methods(callback: object) -> dict[str, Any]:
    for kind in type(callback).__mro__:
        is_theirs = kind.__module__.split(".")[0] in (
            "keras",
            "tf_keras",
            "tensorflow",
            "larq",
        )
        if is_theirs and kind.__name__ in _WAYS_ROUND:
            raise NotImplementedError(
                f"{kind.__name__} needs a Keras model; {_WAYS_ROUND[kind.__name__]}"
            )
    found = {
        # `on_batch_end` is the older name.
        hook: getattr(
            callback,
            hook,
            getattr(callback, hook.replace("train_batch", "batch"), None),
        )
        for hook in _HOOKS
    }
    if not any(found.values()):
        raise TypeError(
            f"a callback is an object with a method such as `on_epoch_end`, not {type(callback)}"
        )
    return {hook: method for hook, method in found.items() if method}
