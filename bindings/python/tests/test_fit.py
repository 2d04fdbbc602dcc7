import io
import signal
import sys

import bitgrad
import numpy as np
import pytest
from bitgrad import optimizers
from conftest import CASES, agree


def fresh():
    return bitgrad.load(CASES / "dense/model.h5")


def assert_same(model, other):
    for one, another in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_array_equal(one, another)


def test_fit_learns_and_reports(dense, x, y):
    before = dense.predict(x)
    history = dense.fit(
        x, y, epochs=60, learning_rate=0.02, validation_data=(x, y), verbose=False
    )
    assert list(history.history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert history.epoch == list(range(60)) and history.history["accuracy"][-1] == 1
    assert history.history["loss"][-1] < history.history["loss"][0] / 2
    assert not np.allclose(dense.predict(x), before)
    assert dense.evaluate(x, y, batch_size=3)["loss"] == pytest.approx(
        history.history["val_loss"][-1], rel=1e-5
    )


def test_the_ways_to_give_the_same_batches_agree(x, y):
    batches = [(x[:5], y[:5]), (x[5:], y[5:])]
    want, models = fresh(), [fresh() for _ in range(4)]
    want.fit(x, y, epochs=2, batch_size=5, shuffle=False, verbose=False)
    models[0].fit(batches, epochs=2, verbose=False)
    models[1].fit(iter(batches * 2), epochs=4, steps_per_epoch=1, verbose=False)
    models[2].fit(
        x.astype(float),
        y.astype(float),
        epochs=2,
        batch_size=5,
        shuffle=False,
        verbose=False,
    )
    for _ in range(2):
        models[3].fit(batches, optimizer="Adam", verbose=False)
    for model in models:
        assert_same(model, want)


def test_a_schedule_sees_each_step_and_another_starts_afresh(dense, x, y):
    seen = []
    dense.fit(
        x,
        y,
        epochs=2,
        batch_size=4,
        learning_rate=lambda step: seen.append(step) or 0.01,
        verbose=False,
    )
    dense.fit(x, y, verbose=False)
    dense.fit(
        x, y, learning_rate=lambda step: seen.append(-step - 1) or 0.01, verbose=False
    )
    assert seen == [0, 1, 2, 3, 4, -1]


def test_ctrl_c_leaves_the_weights_of_the_last_whole_step(dense, x, y):
    def interrupting():
        yield from [(x, y)] * 3
        signal.raise_signal(signal.SIGINT)
        yield x, y

    # A job in the background starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    dense.predict(x)
    with pytest.raises(KeyboardInterrupt):
        dense.fit(interrupting(), verbose=False)
    want = fresh()
    want.fit([(x, y)] * 3, verbose=False)
    assert_same(dense, want)
    agree(dense.predict(x), want.predict(x))


def test_ctrl_c_inside_a_step_loses_no_count(dense, x, y):
    seen = []

    def interrupt(frame, event, function):
        # Python acts on a signal as soon as the step returns.
        if event == "c_return" and function.__name__ == "run":
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    with pytest.raises(KeyboardInterrupt):
        dense.fit(
            x, y, learning_rate=lambda step: seen.append(step) or 0.01, verbose=False
        )
    sys.setprofile(None)
    dense.fit(x, y, verbose=False)
    assert seen == [0, 1]


def test_predict_follows_every_step(dense, x, y):
    def checking():
        for _ in range(3):
            twin = fresh()
            twin.set_weights(dense.get_weights())
            np.testing.assert_array_equal(dense.predict(x), twin.predict(x))
            yield x, y

    dense.fit(checking(), learning_rate=0.1, verbose=False)


def test_validation_data_may_be_a_list(dense, x, y):
    for given in [[x, y], [(x, y)], [(x[:4], y[:4]), (x[4:], y[4:])]]:
        history = dense.fit(x, y, validation_data=given, verbose=False).history
        assert history["val_loss"] == pytest.approx([dense.evaluate(x, y)["loss"]])


def test_mistakes_are_refused_and_change_nothing(dense, x, y):
    mistakes = [
        (ValueError, "number of samples", {"x": x, "y": y[1:]}),
        (ValueError, "give the targets", {"x": x}),
        (ValueError, "there is no loss", {"x": x, "y": y, "loss": "crossentropy"}),
        (TypeError, "a loss is", {"x": x, "y": y, "loss": np.mean}),
        (ValueError, "there is no optimizer", {"x": x, "y": y, "optimizer": "adma"}),
        (ValueError, "range", {"x": x, "y": y + 100}),
        (ValueError, "name its `loss`", {"x": x, "y": y + 0.5}),
        (
            ValueError,
            "no weight for the class",
            {"x": x, "y": y, "class_weight": {-1: 2.0}},
        ),
        (ValueError, "first axes", {"x": x, "y": y, "sample_weight": x * x}),
        (FloatingPointError, "", {"x": x * np.nan, "y": y}),
        (ValueError, "a device is", {"x": x, "y": y, "device": "gpu"}),
        (ValueError, "must be in", {"x": x, "y": y, "learning_rate": -1}),
    ]
    for kind, text, arguments in mistakes:
        with pytest.raises(kind, match=text or None):
            dense.fit(**arguments, verbose=False)
    assert_same(dense, fresh())
    with pytest.raises(ValueError, match="only one of"):
        optimizers.SGD(clipvalue=1, clipnorm=1)
    with pytest.raises(ValueError, match="a generator lasts one epoch"):
        dense.fit(iter([(x, y)]), epochs=2, optimizer="adam", verbose=False)


def test_set_weights_sets_all_or_none(dense, x):
    weights = [weight + 0.25 for weight in dense.get_weights()]
    with pytest.raises(ValueError, match="weights, not"):
        dense.set_weights(weights[1:])
    with pytest.raises(ValueError):
        dense.set_weights([*weights[:-1], np.zeros(99)])
    assert_same(dense, fresh())
    before = dense.predict(x)
    dense.set_weights(weights)
    agree(dense.get_weights(), weights)
    assert not np.allclose(dense.predict(x), before)


def test_bop_leaves_signs(dense, x, y):
    dense.fit(x, y, epochs=3, optimizer=optimizers.Bop(gamma=0.1), verbose=False)
    assert any(
        weight.ndim == 2 and np.all(np.abs(weight) == 1)
        for weight in dense.get_weights()
    )


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_is_drawn_in_a_terminal_and_a_notebook(
    dense, x, y, monkeypatch, capsys
):
    dense.fit(x, y, batch_size=4)
    assert capsys.readouterr().err.startswith("epoch 1/1 in ")
    monkeypatch.setattr(sys, "stderr", Terminal())
    dense.fit(x, y, batch_size=4)
    assert "\repoch 1/1 [==========          ] 1/2" in sys.stderr.getvalue()
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    dense.fit(x, y, batch_size=4)
    assert "] 1/2" in capsys.readouterr().out
