"""Loading a model, and all that can be done with it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from bitgrad import _arrays, _batches, _native, optimizers
from bitgrad._arrays import Array, Arrays, Port
from bitgrad._batches import Batches, ClassWeights, Data, Ports
from bitgrad._callbacks import Callbacks
from bitgrad._progress import Progress
from bitgrad._stream import Stream
from bitgrad._training import History, Losses, LossWeights, Trainer

StrPath: TypeAlias = str | os.PathLike[str]

# `predict` cuts its input into batches of at most so many samples, and so many of their elements.
_MOST_SAMPLES, _MOST_ELEMENTS = 256, 1 << 20


def load(
    path: StrPath,
    *,
    weights: StrPath | None = None,
    input_shapes: Sequence[Sequence[int]] = (),
    output_layers: Sequence[str] = (),
    seed: int = 0,
) -> "Model":
    """Opens a model in any format that the `bitgrad` command takes. Nothing in the file is executed.

    Args:
        path: A Keras 2 file or SavedModel folder, an ONNX or TFLite file, a Hugging Face folder, or a packed `.bnn` file.
        weights: A file from Keras's `save_weights`. `path` may then be the JSON of `to_json`.
        input_shapes: The shape of one sample of each input, to fix sizes that the file leaves open.
        output_layers: The layers at which to end the model.
        seed: For dropout, and for the order of the samples in `fit`.
    """
    return Model(
        _native.load(path, weights, input_shapes, output_layers, seed), path, seed
    )


class _Packing(NamedTuple):
    packed: _native.Packed
    changes: int
    """How often the weights had changed before it was made."""
    shapes: list[tuple[int, ...]] | None
    """Those of the inputs, if the model cannot be packed for all sizes."""


class Model:
    """A model that `load` has opened. Several threads may predict with it at once."""

    # So that setting one of Keras's attributes, such as `trainable`, is an error.
    __slots__ = (
        "__weakref__",
        "_inputs",
        "_last_packed",
        "_loaded",
        "_path",
        "_seed",
        "_trainer",
        "stop_training",
    )

    stop_training: bool
    """A callback sets this to end `fit`."""

    def __init__(
        self, loaded: _native.Network | _native.Packed, path: StrPath, seed: int
    ) -> None:
        self._loaded, self._path = loaded, os.path.abspath(path)
        self._inputs = _arrays.ports(loaded.inputs())
        self._trainer: Trainer | None = None
        self._seed, self.stop_training = seed, False
        self._last_packed: _Packing | None = None

    @property
    def inputs(self) -> list[Port]:
        """What the model takes."""
        return list(self._inputs)

    @property
    def outputs(self) -> list[Port]:
        """What it gives."""
        return _arrays.ports(self._described().outputs())

    @property
    def metadata(self) -> dict[str, str]:
        """What was stored with a packed model, such as class names."""
        return (
            dict(self._loaded.metadata())
            if isinstance(self._loaded, _native.Packed)
            else {}
        )

    @property
    def weight_names(self) -> list[str]:
        """The file's name for each of the arrays of `get_weights`."""
        return self._network("weight_names").weight_names()

    def summary(self) -> str:
        """A table of the layers, with their sizes, work and kernels."""
        return self._described().summary()

    def predict(
        self, x: Arrays, *, batch_size: int | None = None, threads: int | None = None
    ) -> Any:
        """The model's output, or a list of them if it has several. It runs packed, and releases the GIL.

        Args:
            x: An array, or for several inputs a list or a dictionary by name. Any real dtype and any strides do,
                and an array that is in row-major order and has the input's dtype is not copied.
            batch_size: How many samples run at once. The default follows from their size.
            threads: The most threads to use. The default is one for each core.
        """
        inputs, ports = _arrays.inputs(x, self._inputs), self._inputs
        samples, threads = len(inputs[0]), _arrays.positive("threads", threads)
        size = (
            _arrays.positive("batch_size", batch_size)
            or ports[0].shape[0]
            or (samples == 1)
            or self._batch_size(inputs)
        )
        if samples == 0:
            raise ValueError("there is not one sample to predict for")
        if samples <= size:
            inputs = _arrays.for_ports(inputs, ports)
            packed = self._packed_at([array.shape for array in inputs])
            outputs = packed.run(inputs, threads, 0)
        else:
            outputs = self._in_batches(inputs, size, threads)
        return outputs[0] if len(outputs) == 1 else outputs

    def stream(self, *, threads: int | None = None) -> Stream:
        """A stream of its own for a recurrent model, or one with causal convolutions or attention. Time is axis 1."""
        packed = self._pack(streaming=True)[0].copy()
        if not packed.has_state():
            raise ValueError(
                "the model carries no state from one chunk to the next; use `predict`"
            )
        return Stream(packed, _arrays.positive("threads", threads))

    def fit(
        self,
        x: Arrays | Iterable[Any],
        y: Arrays | None = None,
        *,
        epochs: int = 1,
        batch_size: int | None = None,
        loss: Losses | None = None,
        loss_weights: LossWeights | None = None,
        optimizer: str | optimizers.Optimizer | None = None,
        learning_rate: optimizers.Schedule | None = None,
        metrics: Sequence[str] | None = None,
        validation_data: tuple[Any, ...] | Iterable[Any] | None = None,
        validation_split: float = 0.0,
        validation_steps: int | None = None,
        sample_weight: ArrayLike | None = None,
        class_weight: Mapping[int, float] | None = None,
        shuffle: bool = True,
        steps_per_epoch: int | None = None,
        initial_epoch: int = 0,
        callbacks: Sequence[Any] | None = None,
        device: str | None = None,
        threads: int | None = None,
        verbose: int = 1,
    ) -> History:
        """Trains the model. After Ctrl-C or an error, it has the weights of the last whole step.

        The loss, the metrics and the optimizer stay for later calls, and so does the optimizer's state. Another
        optimizer or learning rate starts afresh. If a Keras model was compiled before it was saved, those settings
        come before the defaults below.

        Args:
            x: The inputs, as in `predict`. Without `y`, an iterable of batches `(x, y)` or `(x, y, sample_weight)`.
            y: The targets: an array, or for several outputs a list or a dictionary by name.
            epochs: The epoch before which to stop. From an `initial_epoch` of 0, that is the number of passes over the data.
            batch_size: The samples in each step. The default is 32, or with `steps_per_epoch` an equal share of the arrays.
            loss: Keras's name for a loss, or one for each output. The default is the cross-entropy that goes with a
                final softmax or sigmoid. A cross-entropy takes an output that may leave 0 to 1 as logits.
            loss_weights: A factor for each output's loss.
            optimizer: A name, or one of `bitgrad.optimizers`. The default is Adam.
            learning_rate: A number, or a function from the count of steps so far to one.
            metrics: Keras's names for them. The default is a classifier's accuracy.
            validation_data: A tuple `(x, y)` or `(x, y, sample_weight)`, or an iterable of batches.
            validation_split: The share of the arrays to validate on instead: their last samples, before any shuffling.
            validation_steps: The most batches in each validation.
            sample_weight: A factor for each sample's loss, or for that of each of its steps or pixels.
            class_weight: A factor for the loss wherever the label is that class.
            shuffle: Whether each epoch takes arrays, or the batches of a Keras `Sequence`, in a new order.
            steps_per_epoch: The batches in an epoch, if that is not one pass over the data.
            initial_epoch: The number of the first epoch, counted from 0, for a run that is resumed.
            callbacks: Keras's, such as `EarlyStopping`, or any objects with some of their methods, such as
                `on_epoch_end(epoch, logs)`. Their model is this one.
            device: `"cpu"`, `"cuda"` or `"cuda:N"`. The default is the first GPU, or else the CPU.
            threads: The most threads to use. The default is one for each core.
            verbose: 0 shows nothing, 1 the progress, and 2 a line for each epoch.
        """
        trainer, ports = self._training("fit", device)
        threads = _arrays.positive("threads", threads)
        if min(epochs, initial_epoch) < 0:
            raise ValueError("`epochs` and `initial_epoch` must be at least 0")
        data: Data = (x, y, sample_weight)
        if validation_split:
            if validation_data is not None:
                raise ValueError(
                    "give `validation_data` or `validation_split`, not both"
                )
            data, validation_data = _batches.split(ports, data, validation_split)
        batches = Batches(
            ports,
            data,
            batch_size,
            _arrays.positive("steps_per_epoch", steps_per_epoch),
            None if class_weight is None else ClassWeights(class_weight, self.outputs),
            self._permutation if shuffle else None,
        )
        held_out = None
        if validation_data is not None:
            steps = _arrays.positive("validation_steps", validation_steps)
            held_out = Batches(
                ports, *_batches.validation(validation_data, batch_size), steps
            )
        elif validation_steps is not None:
            raise ValueError("`validation_steps` goes with `validation_data`")
        objective = trainer.objective(loss, loss_weights, metrics)
        params = {"epochs": epochs, "steps": batches.total, "verbose": verbose}
        hooks = Callbacks(callbacks, self, params)
        trainer.use_optimizer(optimizer, learning_rate)

        history, self.stop_training = History(), False
        logs: dict[str, float] = {}
        hooks.call("on_train_begin", {})
        for epoch in range(initial_epoch, epochs):
            hooks.call("on_epoch_begin", epoch, {})
            progress = Progress(f"epoch {epoch + 1}/{epochs}", batches.total, verbose)
            logs = trainer.run(
                objective, batches, threads, hooks, progress, is_training=True
            )
            if held_out:
                hooks.call("on_test_begin", {})
                validated = trainer.run(
                    objective, held_out, threads, hooks, is_training=False
                )
                hooks.call("on_test_end", validated)
                logs |= {f"val_{name}": value for name, value in validated.items()}
            progress.finish(logs)
            hooks.call("on_epoch_end", epoch, logs)
            history.epoch.append(epoch)
            for name, value in logs.items():
                history.history.setdefault(name, []).append(value)
            if self.stop_training:
                break
        hooks.call("on_train_end", logs)
        return history

    def evaluate(
        self,
        x: Arrays | Iterable[Any],
        y: Arrays | None = None,
        *,
        batch_size: int | None = None,
        loss: Losses | None = None,
        loss_weights: LossWeights | None = None,
        metrics: Sequence[str] | None = None,
        sample_weight: ArrayLike | None = None,
        steps: int | None = None,
        return_dict: bool = False,
        device: str | None = None,
        threads: int | None = None,
    ) -> Any:
        """A list of the loss and the metrics, or the loss by itself if there are none, as in Keras.

        Args:
            steps: The most batches to take.
            return_dict: Whether to give a dictionary by name instead.

        The other arguments are those of `fit`, whose last ones are the defaults.
        """
        trainer, ports = self._training("evaluate", device)
        logs = trainer.run(
            trainer.objective(loss, loss_weights, metrics),
            Batches(
                ports,
                (x, y, sample_weight),
                batch_size,
                _arrays.positive("steps", steps),
            ),
            _arrays.positive("threads", threads),
            Callbacks(None, self, {}),
            is_training=False,
        )
        if return_dict:
            return logs
        return list(logs.values()) if len(logs) > 1 else logs["loss"]

    def get_weights(self) -> list[Array]:
        """A copy of each weight. For a Keras model they have the order and the layouts of Keras's `get_weights`."""
        return self._network("get_weights").get_weights()

    def set_weights(self, weights: Sequence[ArrayLike]) -> None:
        """Sets all the weights from arrays like those of `get_weights`. If one does not fit, none is set."""
        names = self._network("set_weights").weight_names()
        if len(weights) != len(names):
            raise ValueError(f"the model has {len(names)} weights, not {len(weights)}")
        pairs = zip(names, weights, strict=True)
        arrays = [
            _arrays.converted(name, _arrays.numbers(name, array), _arrays.FLOAT32)
            for name, array in pairs
        ]
        self._network("set_weights").set_weights(arrays)

    def save_checkpoint(self, path: StrPath) -> None:
        """Writes the latent weights and the optimizer's state to a safetensors file, whole or not at all."""
        self._network("save_checkpoint").save_checkpoint(path)

    def restore_checkpoint(
        self, path: StrPath, *, include_optimizer: bool = True
    ) -> None:
        """Goes on from a checkpoint of this model. It has no settings, so give `fit` those of the first run.

        Args:
            path: What `save_checkpoint` wrote.
            include_optimizer: Whether the optimizer goes on from its state and its count of steps, or starts afresh.
        """
        self._network("restore_checkpoint").restore_checkpoint(path, include_optimizer)
        if self._trainer:
            self._trainer.drop_optimizer()

    def save(
        self,
        path: StrPath,
        *,
        int8: Arrays | None = None,
        keep_float: Sequence[str] = (),
        standard: bool = False,
        streaming: bool = False,
    ) -> str | None:
        """Writes a packed `.bnn` file, or an `.onnx` file. Neither keeps the latent weights that training needs.

        Args:
            path: Its ending chooses the format. A file of another format is never replaced.
            int8: Inputs like the real ones, a few hundred, on which to calibrate int8 for the float layers.
            keep_float: The layers that `int8` leaves in float.
            standard: Whether an `.onnx` file has standard ops alone, for ONNX Runtime. The default is QONNX.
            streaming: Whether a `.bnn` file carries its state from one run to the next.

        Returns:
            With `int8`, a table of the error that it adds to each layer.
        """
        ending = Path(path).suffix.lower()
        if ending not in (".bnn", ".onnx"):
            raise ValueError(
                f"{os.fspath(path)} must end in .bnn or .onnx; to train on, use `save_checkpoint`, or hand Keras `get_weights()`"
            )
        if (
            os.path.exists(path)
            and os.path.exists(self._path)
            and os.path.samefile(path, self._path)
        ):
            raise FileExistsError(
                f"the model was loaded from {os.fspath(path)}; choose another file"
            )
        if (standard and ending != ".onnx") or (keep_float and int8 is None):
            raise ValueError(
                "`standard` goes with an .onnx file, and `keep_float` with `int8`"
            )
        samples = (
            None
            if int8 is None
            else _arrays.for_ports(_arrays.inputs(int8, self._inputs), self._inputs)
        )
        if samples is None:
            packed, report = self._pack(streaming)
        else:
            packed, report = self._network("int8").pack(
                None, streaming, [samples], keep_float
            )
        packed.save_onnx(path, standard) if ending == ".onnx" else packed.save(path)
        return report

    def _network(self, task: str) -> _native.Network:
        if isinstance(self._loaded, _native.Network):
            return self._loaded
        raise ValueError(
            f"{task} needs the latent weights, which a packed model does not have"
        )

    def _training(self, task: str, device: str | None) -> tuple[Trainer, Ports]:
        network = self._network(task)
        self._trainer = self._trainer or Trainer(network)
        self._trainer.use_device(device)
        return self._trainer, (self._inputs, network.output_names())

    def _permutation(self, count: int) -> Array:
        """It follows from the count of steps, so a run that is resumed has the orders of an unbroken one."""
        steps = self._network("fit").steps()
        return np.random.default_rng([self._seed, steps]).permutation(count)

    def _pack(self, streaming: bool) -> tuple[_native.Packed, str | None]:
        if isinstance(self._loaded, _native.Network):
            return self._loaded.pack(None, streaming, None, ())
        if streaming and not self._loaded.has_state():
            raise ValueError(
                "this packed model carries no state; save the original with `streaming=True`"
            )
        return self._loaded, None

    def _packed_at(self, shapes: list[tuple[int, ...]]) -> _native.Packed:
        if isinstance(self._loaded, _native.Packed):
            return self._loaded
        changes, last = self._loaded.changes(), self._last_packed
        if last and last.changes == changes and last.shapes in (None, shapes):
            return last.packed
        fixed = shapes if last and last.shapes else None
        try:
            packed = self._loaded.pack(fixed, False, None, ())[0]
        except NotImplementedError:
            if fixed:
                raise
            fixed, packed = shapes, self._loaded.pack(shapes, False, None, ())[0]
        self._last_packed = _Packing(packed, changes, fixed)
        return packed

    def _described(self) -> _native.Packed:
        return self._packed_at(
            [tuple(size or 1 for size in port.shape) for port in self._inputs]
        )

    def _batch_size(self, inputs: Sequence[Array]) -> int:
        elements = sum(array.size for array in inputs)
        return max(
            1, min(_MOST_SAMPLES, _MOST_ELEMENTS * len(inputs[0]) // max(elements, 1))
        )

    def _in_batches(
        self, inputs: Sequence[Array], size: int, threads: int | None
    ) -> list[Array]:
        samples, outputs = len(inputs[0]), []
        for start in range(0, samples, size):
            batch = _arrays.for_ports(
                [array[start : start + size] for array in inputs], self._inputs
            )
            packed = self._packed_at([array.shape for array in batch])
            parts = packed.run(batch, threads, start)
            if start == 0:
                outputs = [
                    np.empty((samples, *part.shape[1:]), part.dtype) for part in parts
                ]
            for output, part in zip(outputs, parts, strict=True):
                output[start : start + size] = part
        return outputs
