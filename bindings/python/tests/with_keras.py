"""Tests beside the real Keras and Larq. CI names this file, since it needs them installed."""

import json
import re

import bitgrad
import h5py
import larq
import numpy as np
import pytest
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
        x,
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
