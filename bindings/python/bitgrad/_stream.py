"""Running a model with state on one chunk after another."""

from typing import Any

from bitgrad import _arrays, _native
from bitgrad._arrays import Arrays


class Stream:
    """A model that goes on where its last chunk ended. `Model.stream` makes one."""

    def __init__(self, packed: _native.Packed, threads: int | None) -> None:
        self._packed, self._threads = packed, threads
        self._inputs = _arrays.ports(packed.inputs())
        self._restored: bytes | None = None

    def predict(self, x: Arrays) -> Any:
        """The outputs for the next chunk, as in `Model.predict`. If it fails, the state is as it was.

        Chunks may differ in length, down to one frame, but not in their batch size.
        """
        inputs = _arrays.for_ports(_arrays.inputs(x, self._inputs), self._inputs)
        outputs = self._packed.advance(inputs, self._threads, self._restored)
        self._restored = None
        return outputs[0] if len(outputs) == 1 else outputs

    def reset(self) -> None:
        """Begins again from the initial state."""
        self._packed, self._restored = self._packed.copy(), None

    def save_state(self) -> bytes | None:
        """A copy of the state, or `None` before the first chunk."""
        return self._restored or self._packed.save_state()

    def restore_state(self, state: bytes | None) -> None:
        """Goes on from what `save_state` gave. The next chunk fails if that is of another model or batch size."""
        self.reset()
        self._restored = state
