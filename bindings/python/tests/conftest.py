import json
from pathlib import Path

import bitgrad
import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[3]
CASES = ROOT / "tests/fixtures/larq/cases"
MODELS = ROOT / "tests/fixtures/models"


def arrays(folder, stem):
    return [np.load(path) for path in sorted(folder.glob(f"{stem}*.npy"))]


def listed(outputs):
    return outputs if isinstance(outputs, list) else [outputs]


def agree(got, want):
    for one, other in zip(listed(got), listed(want), strict=True):
        assert one.shape == other.shape
        np.testing.assert_allclose(
            one, other, rtol=0, atol=1e-4 * max(np.abs(other).max(), 0.01)
        )


def recorded(name):
    return json.loads((MODELS / f"{name}.json").read_text())


@pytest.fixture
def dense():
    return bitgrad.load(CASES / "dense/model.h5")


@pytest.fixture
def x():
    return np.load(CASES / "dense/input.npy")


@pytest.fixture
def y():
    return np.load(CASES / "dense/labels.npy")
