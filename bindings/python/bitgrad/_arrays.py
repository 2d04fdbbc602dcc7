"""From what a user passes to the arrays that a model takes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike]

FLOAT32, INT32 = np.dtype(np.float32), np.dtype(np.int32)


class Port(NamedTuple):
    """One input or output of a model."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    """With the batch's axis, and `None` for each size that is open."""


def ports(specs: Sequence[tuple[str, str, Sequence[int | None]]]) -> list[Port]:
    return [Port(name, np.dtype(dtype), tuple(shape)) for name, dtype, shape in specs]


def is_batches(values: object) -> bool:
    """Whether it could be an iterable of batches."""
    is_array = isinstance(values, Mapping) or hasattr(values, "__array__")
    return isinstance(values, Iterable) and not is_array


def numbers(name: str, values: object) -> Array:
    """The values as an array of real numbers, without a copy if they are one."""
    if type(values) is np.ndarray and values.dtype.kind in "fiub":
        return values
    if is_batches(values) and not isinstance(values, Sequence):
        raise TypeError(
            f"{name!r} must be an array, not {type(values).__name__}; "
            "only `fit` and `evaluate` take an iterable of batches, and then no `y`"
        )
    if np.ma.is_masked(values):
        raise ValueError(f"{name!r} has masked values; fill them in first")
    array = np.asarray(values)
    if array.dtype.kind not in "fiub":
        # Such as bfloat16, which NumPy itself does not know.
        if array.dtype.kind == "V" and np.can_cast(array.dtype, FLOAT32):
            return array.astype(FLOAT32)
        raise TypeError(f"{name!r} must be real numbers, not {array.dtype}")
    return array


def converted(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """In row-major order and of this type. No number changes, but for a float's rounding."""
    if array.dtype == dtype:
        flags = array.flags
        return array if flags.c_contiguous and flags.aligned else array.copy()
    with np.errstate(invalid="ignore", over="ignore"):
        result = array.astype(dtype, order="C")
    if not np.can_cast(array.dtype, dtype):
        is_lost = (
            np.isinf(result) & np.isfinite(array)
            if dtype.kind == "f"
            else result != array
        )
        if is_lost.any():
            raise ValueError(
                f"{name!r} is {dtype}, which cannot hold {array[is_lost][0]}"
            )
    return result


def in_order(given: object, names: Sequence[str], what: str) -> Sequence[Any]:
    """One value for each name, from a dictionary or a list, or for one name from the value itself."""
    if isinstance(given, Mapping):
        if given.keys() != set(names):
            raise ValueError(f"the model's {what} are {list(names)}, not {list(given)}")
        return [given[name] for name in names]
    if len(names) == 1:
        return [given]
    if not isinstance(given, (list, tuple)) or len(given) != len(names):
        raise ValueError(
            f"the model's {what} are {list(names)}; give a list or a dictionary of them"
        )
    return given


def inputs(given: Arrays, wanted: Sequence[Port]) -> list[Array]:
    """An array for each port, of the right shape but not yet converted."""
    arrays: Sequence[Any]
    if type(given) is np.ndarray and len(wanted) == 1:
        arrays = [given]
    elif (
        isinstance(given, (list, tuple))
        and len(given) == 1 == len(wanted)
        and np.ndim(given[0]) == len(wanted[0].shape)
    ):
        arrays = given
    else:
        arrays = in_order(given, [port.name for port in wanted], "inputs")
    return same_length(
        [
            _fitted(numbers(port.name, array), port)
            for array, port in zip(arrays, wanted, strict=True)
        ]
    )


def _fitted(array: Array, port: Port) -> Array:
    if array.shape[1:] == port.shape[1:] and array.ndim > 0:
        return array
    # As in Keras, grey images need no axis for their one channel.
    fitted = (
        array[..., None]
        if array.ndim == len(port.shape) - 1 > 0 and port.shape[-1] == 1
        else array
    )
    sizes = zip(fitted.shape[1:], port.shape[1:], strict=False)
    if fitted.ndim != len(port.shape) or any(
        wanted not in (None, size) for size, wanted in sizes
    ):
        raise ValueError(
            f"{port.name!r} has the shape {port.shape}, the batch first, but was given {array.shape}"
        )
    return fitted


def same_length(arrays: list[Array]) -> list[Array]:
    if len(arrays) > 1 and len({array.shape[:1] for array in arrays}) > 1:
        raise ValueError(
            f"the arrays differ in their number of samples: {[array.shape for array in arrays]}"
        )
    return arrays


def for_ports(arrays: Sequence[Array], wanted: Sequence[Port]) -> list[Array]:
    return [
        converted(port.name, array, port.dtype)
        for array, port in zip(arrays, wanted, strict=True)
    ]


def positive(name: str, number: int | None) -> int | None:
    if number is not None and number < 1:
        raise ValueError(f"{name} must be at least 1, not {number}")
    return number
