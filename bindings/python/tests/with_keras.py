"""Tests beside the real Keras and Larq. CI names this file, since it needs them installed."""

import json
import re

import bitgrad
import h5py
import larq
import numpy as np
import pytest
import tensorflow as tf
from bitgrad import optimizers
from conftest import CASES, ROOT, agree, arrays
from tensorflow import keras

# Keras reads a layer that a nested model shares as two layers, so that case comes back as another model.
TRAINED = sorted(
    {path.parent for path in CASES.glob("*/train.safetensors")}
    - {CASES / "shared_layers"}
)


def in_keras(file):
    """Keras 2.15 cannot read its own record of Larq's activations, so those become plain names."""
    with h5py.File(file) as opened:
        is_function = lambda entry: entry.get("class_name") == "function"
        config = json.loads(
            opened.attrs["model_config"],
            object_hook=lambda entry: entry["config"] if is_function(entry) else entry,
        )
    model = keras.models.model_from_config(config)
    model.load_weights(file)
    return model


@pytest.mark.parametrize("case", TRAINED, ids=lambda case: case.name)
def test_a_model_trained_here_predicts_the_same_in_keras(case):
    theirs, ours = in_keras(case / "model.h5"), bitgrad.load(case / "model.h5")
    for got, want in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_array_equal(got, want)
    x, labels = arrays(case, "input"), np.load(case / "labels.npy")
    y = labels if len(ours.outputs) == 1 else [labels] * len(ours.outputs)
    ours.fit(
        # Without padding, which could leave a masked loss no sample to learn from.
        [np.where(array == 0, 1, array) for array in x],
        y,
        epochs=3,
        learning_rate=0.01,
        loss="sparse_categorical_crossentropy",
        verbose=False,
    )
    assert any(
        not np.array_equal(*pair)
        for pair in zip(ours.get_weights(), theirs.get_weights(), strict=True)
    )
    theirs.set_weights(ours.get_weights())
    outputs = theirs(x if len(x) > 1 else x[0])
    agree(
        ours.predict(x),
        [
            output.numpy()
            for output in (outputs if isinstance(outputs, list) else [outputs])
        ],
    )


RANDOM = np.random.default_rng(0)
X, CLASSES, WEIGHTS = (
    RANDOM.standard_normal((12, 5), np.float32),
    np.arange(12) % 3,
    RANDOM.random(12, np.float32),
)
SETTINGS = [
    ("softmax", 3, "sparse_categorical_crossentropy", CLASSES, "Adam", {}),
    (
        "softmax",
        3,
        "categorical_crossentropy",
        np.eye(3)[CLASSES],
        "AdamW",
        {"weight_decay": 0.1},
    ),
    (
        "sigmoid",
        1,
        "binary_crossentropy",
        CLASSES % 2,
        "RMSprop",
        {"momentum": 0.5, "centered": True},
    ),
    ("sigmoid", 1, "mse", WEIGHTS, "SGD", {"momentum": 0.9, "nesterov": True}),
    (None, 3, "mae", X[:, :3], "SGD", {"clipnorm": 0.1}),
    (None, 3, "squared_hinge", np.eye(3)[CLASSES], "RMSprop", {}),
]


@pytest.mark.parametrize(
    ("activation", "units", "loss", "y", "optimizer", "options"), SETTINGS
)
def test_losses_and_optimizers_are_kerass(
    activation, units, loss, y, optimizer, options, tmp_path
):
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(4, "tanh", input_shape=[5], kernel_regularizer="l2")
    theirs = keras.Sequential([hidden, keras.layers.Dense(units, activation)])
    theirs.save(tmp_path / "model.h5")
    ours = bitgrad.load(tmp_path / "model.h5")
    schedule = keras.optimizers.schedules.CosineDecay(0.05, 6)
    theirs.compile(
        getattr(keras.optimizers, optimizer)(schedule, **options),
        loss,
        run_eagerly=True,
    )
    shared = {
        "epochs": 2,
        "batch_size": 5,
        "shuffle": False,
        "sample_weight": WEIGHTS,
        "verbose": False,
    }
    want = theirs.fit(X, y, **shared)
    got = ours.fit(
        X,
        y,
        loss=loss,
        optimizer=getattr(optimizers, optimizer)(schedule, **options),
        **shared,
    )
    assert got.history["loss"] == pytest.approx(want.history["loss"], rel=1e-4)
    agree(ours.get_weights(), theirs.get_weights())


L = keras.layers
TOKENS = RANDOM.integers(1, 7, (12, 5)) * (np.arange(5) <= np.arange(12)[:, None] % 5)
TAGS, STEP_WEIGHTS = RANDOM.integers(0, 3, (12, 5)), RANDOM.random((12, 5), np.float32)
BY_CLASS = {0: 0.5, 1: 2.0, 2: 3.0}


def tagger(units, activation, mask_zero=True):
    recurrent = L.SimpleRNN(4, return_sequences=True)
    embedding = L.Embedding(7, 4, mask_zero=mask_zero)
    return lambda x: L.Dense(units, activation)(recurrent(embedding(x)))


def attending(x):
    embedding = L.Embedding(7, 1, mask_zero=True)
    scores = L.Flatten()(embedding(x))
    shares = L.Softmax()(scores, mask=embedding.compute_mask(x))
    return L.Dense(3, "softmax")(L.Concatenate()([shares, scores]))


def ensemble(x):
    return L.Average()([L.Dense(3, "softmax")(x), L.Dense(3, "softmax")(x)])


SPARSE = "sparse_categorical_crossentropy"
# The model, its inputs and targets, the loss, the metrics, and the weights.
OBJECTIVES = {
    "masked": (tagger(3, "softmax"), TOKENS, TAGS, SPARSE, ["accuracy"], {}),
    "masked, step by step": (
        lambda x: L.TimeDistributed(L.Dense(3, "softmax"))(tagger(4, None)(x)),
        TOKENS,
        TAGS,
        SPARSE,
        ["accuracy"],
        {},
    ),
    "behind a masked softmax": (attending, TOKENS[:10], CLASSES[:10], SPARSE, [], {}),
    "masked with weights": (
        tagger(1, None),
        TOKENS,
        STEP_WEIGHTS[..., None],
        "mse",
        ["mae"],
        {"sample_weight": STEP_WEIGHTS[::-1]},
    ),
    "classes of steps": (
        tagger(3, "softmax", mask_zero=False),
        TOKENS,
        np.eye(3)[TAGS],
        "categorical_crossentropy",
        ["acc"],
        {"class_weight": BY_CLASS},
    ),
    "a column of weights": (
        L.Dense(8, "softmax"),
        X,
        CLASSES[:, None],
        SPARSE,
        ["sparse_top_k_categorical_accuracy"],
        {"sample_weight": WEIGHTS[:, None]},
    ),
    "averaged softmaxes": (ensemble, X, CLASSES, SPARSE, ["accuracy"], {}),
    "a reshaped sigmoid": (
        lambda x: L.Flatten()(tagger(1, "sigmoid", mask_zero=False)(x)),
        TOKENS,
        TAGS % 2,
        "binary_crossentropy",
        ["binary_accuracy"],
        {},
    ),
    "a hard sigmoid": (
        L.Dense(1, "hard_sigmoid"),
        X,
        CLASSES % 2,
        "binary_crossentropy",
        ["accuracy"],
        {},
    ),
    "several sigmoids": (
        L.Dense(3, "sigmoid"),
        X,
        np.eye(3)[CLASSES],
        "binary_crossentropy",
        ["accuracy", "binary_accuracy", "categorical_accuracy"],
        {},
    ),
    "a regression on classes": (L.Dense(1), X, CLASSES % 2, "mse", ["accuracy"], {}),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_masks_weights_and_metrics_are_kerass(name, tmp_path):
    body, x, y, loss, metrics, weights = OBJECTIVES[name]
    keras.utils.set_random_seed(0)
    source = keras.Input([5])
    theirs = keras.Model(source, body(source))
    theirs.save(tmp_path / "model.h5")
    ours = bitgrad.load(tmp_path / "model.h5")
    objective = {"optimizer": "sgd", "loss": loss, "metrics": metrics}
    theirs.compile(**objective, weighted_metrics=[], run_eagerly=True)
    shared = {"batch_size": 5, "shuffle": False, "verbose": False, **weights}
    want = theirs.fit(x, y, validation_data=(x, y), **shared).history
    got = ours.fit(x, y, validation_data=(x, y), **objective, **shared).history
    assert got == {key: pytest.approx(want[key], rel=1e-4) for key in want}
    agree(ours.get_weights(), theirs.get_weights())


def test_class_weights_tell_a_row_of_labels_from_a_one_hot_one(tmp_path):
    source = keras.Input([5])
    theirs = keras.Model(source, tagger(3, "softmax")(source))
    theirs.save(tmp_path / "model.h5")
    ours = bitgrad.load(tmp_path / "model.h5")
    theirs.compile("sgd", SPARSE, run_eagerly=True)
    shared = {"class_weight": BY_CLASS, "shuffle": False, "verbose": False}
    # Keras needs the labels in a column for that.
    theirs.fit(TOKENS, TAGS[..., None], **shared)
    ours.fit(TOKENS, TAGS, optimizer="sgd", **shared)
    agree(ours.get_weights(), theirs.get_weights())


def test_bop_is_larqs(tmp_path):
    keras.utils.set_random_seed(0)
    binary = larq.layers.QuantDense(
        8, kernel_quantizer=larq.quantizers.NoOp(precision=1), input_shape=[5]
    )
    theirs = keras.Sequential([binary, keras.layers.Dense(3, "softmax")])
    binary.kernel.assign(np.sign(binary.kernel.numpy()))
    theirs.save(tmp_path / "model.h5")
    ours, before = bitgrad.load(tmp_path / "model.h5"), binary.kernel.numpy()
    bop = (larq.optimizers.Bop.is_binary_variable, larq.optimizers.Bop(gamma=0.1))
    theirs.compile(
        larq.optimizers.CaseOptimizer(
            bop, default_optimizer=keras.optimizers.legacy.Adam()
        ),
        SETTINGS[0][2],
    )
    theirs.fit(X, CLASSES, epochs=3, shuffle=False, verbose=False)
    ours.fit(
        X,
        CLASSES,
        epochs=3,
        shuffle=False,
        optimizer=optimizers.Bop(gamma=0.1),
        verbose=False,
    )
    assert (ours.get_weights()[0] != before).any()
    agree(ours.get_weights(), theirs.get_weights())


def twins(path, heads=1, **compiled):
    """A Keras model that is compiled so, and what bitgrad makes of its file."""
    keras.utils.set_random_seed(0)
    source = keras.Input([5])
    theirs = keras.Model(
        source, [L.Dense(3, "softmax", name=name)(source) for name in "ab"[:heads]]
    )
    compiled = {"optimizer": "sgd", "loss": SPARSE, "run_eagerly": True, **compiled}
    theirs.compile(**compiled)
    theirs.save(path)
    # Saving has made Keras take "accuracy" for that of one-hot labels.
    theirs.compile(**compiled)
    return theirs, bitgrad.load(path)


def fit_alike(theirs, ours, *data, **settings):
    want, got = (
        model.fit(*data, shuffle=False, verbose=0, **settings)
        for model in (theirs, ours)
    )
    assert got.epoch == want.epoch and list(got.history) == list(want.history)
    assert got.history == {
        key: pytest.approx(values, rel=1e-4) for key, values in want.history.items()
    }
    agree(ours.get_weights(), theirs.get_weights())


@pytest.mark.parametrize(
    "settings",
    [
        {"validation_split": 0.3, "batch_size": 5, "sample_weight": WEIGHTS},
        {"validation_split": 0.25, "class_weight": BY_CLASS},
        {"validation_data": (X, CLASSES), "batch_size": 5, "validation_steps": 2},
        {"steps_per_epoch": 3},
        {"steps_per_epoch": 2, "batch_size": 2},
        {"initial_epoch": 1},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_the_arguments_of_fit_are_kerass(settings, tmp_path):
    theirs, ours = twins(
        tmp_path / "model.h5", metrics=["accuracy"], weighted_metrics=[]
    )
    fit_alike(theirs, ours, X, CLASSES, epochs=3, **settings)


COMPILED = {
    "names": (
        1,
        lambda: {"optimizer": "rmsprop", "loss": "mse", "metrics": ["mae", "acc"]},
    ),
    "objects": (
        1,
        lambda: {
            "optimizer": keras.optimizers.SGD(0.2, momentum=0.5, clipnorm=0.1),
            "loss": keras.losses.MeanSquaredError(),
            "metrics": [keras.metrics.CategoricalAccuracy()],
        },
    ),
    "legacy": (
        1,
        lambda: {
            "optimizer": keras.optimizers.legacy.Adam(0.1),
            "loss": keras.losses.mean_absolute_error,
        },
    ),
    "two outputs": (
        2,
        lambda: {
            "loss": {"b": "mse", "a": "categorical_crossentropy"},
            "loss_weights": {"b": 2.0},
            "metrics": ["accuracy"],
        },
    ),
}


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *((name, file) for name in COMPILED for file in ("model.h5", "model.keras")),
        ("objects", "folder"),
    ],
)
def test_what_compile_was_given_comes_with_the_file(name, file, tmp_path):
    heads, compiled = COMPILED[name]
    theirs, ours = twins(tmp_path / file, heads, **compiled())
    y = np.eye(3)[CLASSES] if heads == 1 else [np.eye(3)[CLASSES]] * heads
    fit_alike(theirs, ours, X, y, epochs=2, validation_split=0.25)
    assert ours.evaluate(X, y) == pytest.approx(
        theirs.evaluate(X, y, verbose=0), rel=1e-4
    )


def test_a_compiled_setting_that_would_differ_must_be_given_again(tmp_path):
    legacy, cosine = (
        keras.optimizers.legacy,
        keras.optimizers.schedules.CosineDecay(0.1, 9),
    )
    bop = (larq.optimizers.Bop.is_binary_variable, larq.optimizers.Bop())
    settings = [
        (
            "optimizer",
            larq.optimizers.CaseOptimizer(bop, default_optimizer=legacy.Adam()),
            {"optimizer": "adam"},
        ),
        ("optimizer", keras.optimizers.Adam(amsgrad=True), {"optimizer": "adam"}),
        ("optimizer", keras.optimizers.SGD(weight_decay=0.1), {"optimizer": "sgd"}),
        ("optimizer", legacy.RMSprop(), {"optimizer": "rmsprop"}),
        ("optimizer", keras.optimizers.SGD(cosine), {"learning_rate": cosine}),
        (
            "loss",
            keras.losses.SparseCategoricalCrossentropy(ignore_class=0),
            {"loss": SPARSE},
        ),
        ("metrics", [keras.metrics.SparseTopKCategoricalAccuracy(2)], {"metrics": []}),
        ("weighted_metrics", ["accuracy"], {"metrics": []}),
    ]
    for name, value, given in settings:
        _, ours = twins(tmp_path / "model.h5", **{name: value})
        with pytest.raises(NotImplementedError, match="was compiled with"):
            ours.fit(X, CLASSES, verbose=0)
        assert ours.fit(X, CLASSES, verbose=0, **given).epoch == [0]
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        file.attrs["training_config"] = "[1"
    with pytest.raises(ValueError, match="cannot be read; give `loss`"):
        bitgrad.load(tmp_path / "model.h5").fit(X, CLASSES)


def test_callbacks_are_called_as_in_keras(tmp_path):
    class Recorder(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.calls = []
            for hook in dir(self):
                if hook.startswith(("on_train", "on_epoch", "on_test")):
                    setattr(self, hook, self.recording(hook))

        def recording(self, hook):
            return lambda *arguments: self.calls.append(
                (hook, *arguments[:-1], list(arguments[-1] or ()))
            )

    def run(model):
        # No epoch gains that much, so the first is the best.
        stopping = keras.callbacks.EarlyStopping(
            min_delta=9, patience=2, restore_best_weights=True
        )
        recorder = Recorder()
        settings = {
            "epochs": 9,
            "batch_size": 5,
            "validation_split": 0.25,
            "shuffle": False,
        }
        history = model.fit(
            X, CLASSES, callbacks=[stopping, recorder], verbose=0, **settings
        )
        return history.epoch, recorder.calls

    theirs, ours = twins(tmp_path / "model.h5", metrics=["accuracy"])
    epochs, calls = run(ours)
    assert epochs == [0, 1, 2] and (epochs, calls) == run(theirs)
    agree(ours.get_weights(), theirs.get_weights())

    halting = keras.callbacks.LambdaCallback(
        on_batch_end=lambda batch, logs: setattr(halting.model, "stop_training", True)
    )
    log = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    fit_alike(
        theirs, ours, X, CLASSES, epochs=2, batch_size=5, callbacks=[halting, log]
    )
    assert (tmp_path / "log.csv").read_text().splitlines()[-1].startswith("0,")
    for callback in (
        keras.callbacks.ReduceLROnPlateau(),
        keras.callbacks.ModelCheckpoint("best.h5"),
    ):
        with pytest.raises(NotImplementedError, match="needs a Keras model"):
            ours.fit(X, CLASSES, callbacks=[callback])


def test_a_dataset_without_end_needs_a_count_of_steps(tmp_path):
    theirs, ours = twins(tmp_path / "model.h5")
    data = tf.data.Dataset.from_tensor_slices((X, CLASSES)).batch(5).repeat()
    with pytest.raises(ValueError, match="no end"):
        ours.fit(data, steps_per_epoch=2, validation_data=data)
    fit_alike(
        theirs,
        ours,
        data,
        epochs=2,
        steps_per_epoch=2,
        validation_data=data,
        validation_steps=2,
    )


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = (
        re.findall(
            r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL
        ),
        {},
    )
    assert blocks
    for block in blocks:
        exec(block, names)  # noqa: S102
