"""The batches of `fit` and `evaluate`, from arrays or from an iterable."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from bitgrad import _arrays
from bitgrad._arrays import FLOAT32, INT32, Array, Arrays, Port


class ClassWeights:
    def __init__(self, weights: Mapping[int, float], outputs: Sequence[Port]) -> None:
        if len(outputs) > 1:
            raise ValueError("class_weight needs a model with one output")
        self._weights, self._rank = weights, len(outputs[0].shape)

    def of(self, target: Array) -> Array:
        """The weight of each label. Only the output's rank tells a row of labels from a one-hot one."""
        is_one_hot = target.ndim == self._rank > 1 and target.shape[-1] > 1
        labels = target.argmax(-1) if is_one_hot else target
        classes, places = np.unique(labels, return_inverse=True)
        try:
            weights = [self._weights[label] for label in classes.tolist()]
        except KeyError as missing:
            raise ValueError(
                f"class_weight has no weight for the class {missing}"
            ) from None
        return _weights("class_weight", weights)[places].reshape(labels.shape)


class Batches:
    """Each has the inputs, a target for each output, and perhaps weights."""

    def __init__(
        self,
        ports: tuple[Sequence[Port], Sequence[str]],
        data: tuple[Any, Arrays | None, Any],
        batch_size: int | None,
        class_weight: ClassWeights | None = None,
        steps: int | None = None,
        order: np.random.Generator | None = None,
    ) -> None:
        (self._inputs, self._outputs), (x, y, weights) = ports, data
        self._class_weight, self._steps, self._order = (
            class_weight,
            _arrays.positive("steps_per_epoch", steps),
            order,
        )
        self._size = (
            _arrays.positive("batch_size", batch_size) or self._inputs[0].shape[0] or 32
        )
        self._arrays: list[Array] | None = None
        self._rest: Iterator[list[Array]] = iter(())
        if y is not None:
            self._arrays = self._checked(x, y, weights)
            total: int | None = -(-len(self._arrays[0]) // self._size)
        elif (
            not isinstance(x, Iterable)
            or isinstance(x, Mapping)
            or hasattr(x, "__array__")
        ):
            raise ValueError("give the targets `y`, or an iterable of batches `(x, y)`")
        elif batch_size is not None or weights is not None:
            raise ValueError(
                "an iterable makes its own batches; leave out `batch_size` and `sample_weight`"
            )
        else:
            self._iterable, total = x, _length(x)
        self.total = steps or total

    def epoch(self) -> Iterator[list[Array]]:
        if self._steps is None:
            return self._one_pass()
        return itertools.islice(self._endless(), self._steps)

    def _endless(self) -> Iterator[list[Array]]:
        """Goes on where the last epoch stopped. A `yield from` would close the pass with this generator."""
        while True:
            batch = next(self._rest, None)
            if batch is None:
                self._rest = self._one_pass()
            else:
                yield batch

    def _one_pass(self) -> Iterator[list[Array]]:
        is_empty = True
        for batch in (
            self._from_iterable()
            if self._arrays is None
            else self._from_arrays(self._arrays)
        ):
            is_empty = False
            inputs = len(self._inputs)
            yield _arrays.for_ports(batch[:inputs], self._inputs) + [
                _as_taken(array) for array in batch[inputs:]
            ]
        if is_empty:
            raise ValueError(
                "there is not one batch; a generator lasts one epoch, unless `steps_per_epoch` cuts it up"
            )

    def _from_arrays(self, arrays: list[Array]) -> Iterator[list[Array]]:
        order = None if self._order is None else self._order.permutation(len(arrays[0]))
        for start in range(0, len(arrays[0]), self._size):
            rows = slice(start, start + self._size)
            yield [array[rows if order is None else order[rows]] for array in arrays]

    def _from_iterable(self) -> Iterator[list[Array]]:
        for batch in self._iterable:
            if not isinstance(batch, (tuple, list)) or len(batch) not in (2, 3):
                raise ValueError(
                    "each batch must be `(x, y)` or `(x, y, sample_weight)`"
                )
            yield self._checked(
                batch[0], batch[1], batch[2] if len(batch) == 3 else None
            )
        # Keras's `Sequence` shuffles here.
        getattr(self._iterable, "on_epoch_end", lambda: None)()

    def _checked(self, x: Arrays, y: Arrays, weights: Any) -> list[Array]:
        given = _arrays.in_order(y, self._outputs, "outputs")
        targets = [
            _target(name, array)
            for name, array in zip(self._outputs, given, strict=True)
        ]
        factors = [] if weights is None else [_weights("sample_weight", weights)]
        if self._class_weight is not None:
            factors.append(self._class_weight.of(targets[0]))
        return _arrays.same_length(_arrays.inputs(x, self._inputs) + targets + factors)


def _length(batches: object) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:
        # A `tf.data.Dataset` of unknown length.
        return None


def _target(name: str, values: object) -> Array:
    """Whole floats may be class numbers, as Keras allows. A loss that takes floats turns them back."""
    array = _arrays.numbers(name, values)
    if (
        array.dtype.kind == "f"
        and float(np.abs(array).max(initial=0)) < 2**24
        and np.all(array == np.floor(array))
    ):
        return array.astype(INT32)
    return array


def _as_taken(array: Array) -> Array:
    return _arrays.converted("y", array, FLOAT32 if array.dtype.kind == "f" else INT32)


def _weights(name: str, values: object) -> Array:
    weights = _arrays.converted(name, _arrays.numbers(name, values), FLOAT32)
    if not np.all(np.isfinite(weights) & (weights >= 0)):
        raise ValueError(f"each number in {name} must be finite and at least 0")
    return weights
