"""The batches of `fit` and `evaluate`, from arrays or from an iterable."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np

from bitgrad import _arrays
from bitgrad._arrays import FLOAT32, INT32, Array, Arrays, Port

Ports: TypeAlias = tuple[Sequence[Port], Sequence[str]]
"""The inputs, and the names of the outputs."""
Data: TypeAlias = tuple[Any, Arrays | None, Any]
"""`x`, `y` and `sample_weight`."""

# What `tf.data.Dataset.cardinality` gives after `repeat`.
_INFINITE = -1


class ClassWeights:
    def __init__(self, weights: Mapping[int, float], outputs: Sequence[Port]) -> None:
        if len(outputs) > 1:
            raise ValueError("class_weight needs a model with one output")
        if not isinstance(weights, Mapping):
            raise TypeError(
                "class_weight is a dictionary from each class to its weight"
            )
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


def split(ports: Ports, data: Data, share: float) -> tuple[Data, Data]:
    """Holds out the last samples, as Keras's `validation_split` does."""
    (inputs, outputs), (x, y, weights) = ports, data
    if not 0 < share < 1:
        raise ValueError(f"validation_split must be from 0 up to 1, not {share}")
    if y is None:
        raise ValueError(
            "validation_split needs the arrays `x` and `y`; beside an iterable, give `validation_data`"
        )
    xs = _arrays.inputs(x, inputs)
    ys = list(map(_arrays.numbers, outputs, _arrays.in_order(y, outputs, "outputs")))
    factors = [] if weights is None else [_weights("sample_weight", weights)]
    samples = len(_arrays.same_length(xs + ys + factors)[0])
    kept = math.floor(samples * (1.0 - share))
    if not 0 < kept < samples:
        raise ValueError(
            f"a validation_split of {share} leaves {kept} of {samples} samples to train on"
        )

    def part(rows: slice) -> Data:
        targets = {name: array[rows] for name, array in zip(outputs, ys, strict=True)}
        return (
            [array[rows] for array in xs],
            targets,
            factors[0][rows] if factors else None,
        )

    return part(slice(kept)), part(slice(kept, None))


def validation(data: Any, batch_size: int | None) -> tuple[Data, int | None]:
    """Tells what `validation_data` holds. Only arrays take the batch size."""
    # A batch is no array, so a list with one behind the inputs is `[x, y]`.
    is_list = isinstance(data, list) and any(hasattr(y, "__array__") for y in data[1:2])
    if (is_list or isinstance(data, tuple)) and len(data) in (2, 3):
        return (data[0], data[1], data[2] if len(data) == 3 else None), batch_size
    return (data, None, None), None


class Batches:
    """Each has the inputs, a target for each output, and perhaps weights."""

    def __init__(
        self,
        ports: Ports,
        data: Data,
        batch_size: int | None,
        steps: int | None,
        class_weight: ClassWeights | None = None,
        permutation: Callable[[int], Array] | None = None,
    ) -> None:
        (self._inputs, self._outputs), (x, y, weights) = ports, data
        self._steps, self._class_weight, self._permutation = (
            steps,
            class_weight,
            permutation,
        )
        self._arrays: list[Array] | None = None
        self._rest: Iterator[list[Array]] = iter(())
        if y is not None:
            self._arrays = self._checked(x, y, weights)
            samples = len(self._arrays[0])
            if samples == 0:
                raise ValueError("there is not one sample")
            # As in Keras, a count of steps by itself shares the samples out among them.
            usual = self._inputs[0].shape[0] or (-(-samples // steps) if steps else 32)
            self._size = _arrays.positive("batch_size", batch_size) or usual
            total: int | None = -(-samples // self._size)
        elif not _arrays.is_batches(x):
            raise ValueError("give the targets `y`, or an iterable of batches `(x, y)`")
        elif batch_size is not None or weights is not None:
            raise ValueError(
                "an iterable makes its own batches; leave out `batch_size` and `sample_weight`"
            )
        elif not steps and hasattr(x, "cardinality") and x.cardinality() == _INFINITE:
            raise ValueError(
                "the dataset has no end; give `steps_per_epoch`, `validation_steps` or `steps`"
            )
        else:
            self._iterable, total = x, _length(x)
        self.total = steps or total

    def epoch(self, is_training: bool) -> Iterator[list[Array]]:
        """With a count of steps, training goes on in the data, and each evaluation begins it anew."""
        goes_on = is_training and self._steps
        return itertools.islice(
            self._endless() if goes_on else self._one_pass(), self._steps
        )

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
                "there is not one batch; a generator lasts one epoch, unless `steps_per_epoch` or `validation_steps` cuts it up"
            )

    def _from_arrays(self, arrays: list[Array]) -> Iterator[list[Array]]:
        order = self._permutation(len(arrays[0])) if self._permutation else None
        for start in range(0, len(arrays[0]), self._size):
            rows = slice(start, start + self._size)
            yield [array[rows if order is None else order[rows]] for array in arrays]

    def _from_iterable(self) -> Iterator[list[Array]]:
        for batch in _in_turn(self._iterable, self._permutation):
            if not isinstance(batch, (tuple, list)) or len(batch) not in (2, 3):
                raise ValueError(
                    "each batch must be `(x, y)` or `(x, y, sample_weight)`"
                )
            yield self._checked(
                batch[0], batch[1], batch[2] if len(batch) == 3 else None
            )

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


def _in_turn(batches: Any, permutation: Callable[[int], Array] | None) -> Iterator[Any]:
    """Keras's `Sequence` is read by index: some never end if they are iterated."""
    if not all(
        hasattr(batches, name) for name in ("__getitem__", "__len__", "on_epoch_end")
    ):
        # A `yield from` would close the user's generator with this one.
        for batch in batches:  # noqa: UP028
            yield batch
        return
    for index in (
        permutation(len(batches)).tolist() if permutation else range(len(batches))
    ):
        yield batches[index]
    batches.on_epoch_end()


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
