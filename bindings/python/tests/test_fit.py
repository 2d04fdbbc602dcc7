import io
import itertools
import signal
import sys
from types import SimpleNamespace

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
    assert dense.evaluate(x, y, batch_size=3)[0] == pytest.approx(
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
        assert history["val_loss"] == pytest.approx([dense.evaluate(x, y)[0]])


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
        (ValueError, "not one sample", {"x": x[:0], "y": y[:0]}),
        (ValueError, "at least 0", {"x": x, "y": y, "epochs": -1}),
        (ValueError, "from 0 up to 1", {"x": x, "y": y, "validation_split": 20}),
        (ValueError, "leaves 0 of", {"x": x, "y": y, "validation_split": 0.99}),
        (ValueError, "needs the arrays", {"x": [(x, y)], "validation_split": 0.5}),
        (
            ValueError,
            "number of samples",
            {"x": x, "y": y[1:], "validation_split": 0.5},
        ),
        (
            ValueError,
            "not both",
            {"x": x, "y": y, "validation_split": 0.5, "validation_data": (x, y)},
        ),
        (ValueError, "goes with", {"x": x, "y": y, "validation_steps": 1}),
        (TypeError, "must be an array, not list_iterator", {"x": iter([x]), "y": y}),
        (TypeError, "a metric is", {"x": x, "y": y, "metrics": [np.mean]}),
        (TypeError, "a dictionary", {"x": x, "y": y, "class_weight": [1.0] * 10}),
        (TypeError, "a callback is", {"x": x, "y": y, "callbacks": [print]}),
        (ValueError, "must be in", {"x": x, "y": y, "learning_rate": -1}),
    ]
    for kind, text, arguments in mistakes:
        with pytest.raises(kind, match=text or None):
            dense.fit(**arguments, verbose=False)
    assert_same(dense, fresh())
    with pytest.raises(AttributeError):
        dense.trainable = False
    with pytest.raises(ValueError, match="only one of"):
        optimizers.SGD(clipvalue=1, clipnorm=1)
    with pytest.raises(ValueError, match="a generator lasts one epoch"):
        dense.fit(iter([(x, y)]), epochs=2, optimizer="adam", verbose=False)


def test_evaluate_gives_what_keras_users_unpack(dense, x, y):
    loss, accuracy = dense.evaluate(x, y)
    assert dense.evaluate(x, y, return_dict=True) == {
        "loss": loss,
        "accuracy": accuracy,
    }
    assert dense.evaluate(x, y, metrics=[]) == loss
    assert dense.evaluate(itertools.repeat((x, y)), steps=2) == [loss, accuracy]


def test_a_generator_goes_on_from_one_validation_to_the_next(dense, x, y):
    batches = iter([(x, y)] * 5)
    dense.fit(x, y, epochs=2, validation_data=batches, validation_steps=2, verbose=0)
    assert len(list(batches)) == 1


def test_the_loss_is_kept_after_ctrl_c_in_the_first_epoch(dense, x, y):
    def interrupted():
        yield x, y
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dense.fit(interrupted(), loss_weights=[3.0], verbose=0)
    plain, tripled = (dense.evaluate(x, y, loss_weights=[factor]) for factor in (1, 3))
    assert dense.evaluate(x, y) == tripled != plain


def test_a_sequence_is_read_by_index_and_shuffled(dense, x, y):
    class Endless:
        def __iter__(self):
            return itertools.repeat((x, y))

        def __len__(self):
            return 6

        def __getitem__(self, index):
            seen.append(index)
            return x, y

        def on_epoch_end(self):
            seen.append("end")

    seen = []
    dense.fit(Endless(), shuffle=False, verbose=0)
    assert seen == [*range(6), "end"]
    seen.clear()
    dense.fit(Endless(), epochs=2, verbose=0)
    assert sorted(seen[:6]) == sorted(seen[7:13]) == [*range(6)]
    assert seen[:6] != seen[7:13]


@pytest.mark.parametrize("optimizer", ["adam", "bop"])
def test_a_resumed_run_is_an_unbroken_one(optimizer, x, y, tmp_path):
    path, want, resumed = tmp_path / "run.safetensors", fresh(), fresh()
    settings = {
        "batch_size": 3,
        "epochs": 4,
        "optimizer": optimizer,
        "learning_rate": lambda step: 0.05 / (1 + step),
        "verbose": 0,
    }
    saving = SimpleNamespace(
        on_epoch_end=lambda epoch, logs: epoch == 1 and want.save_checkpoint(path)
    )
    whole = want.fit(x, y, callbacks=[saving], **settings)
    # First in a new model, and then in one that has gone past the checkpoint.
    for _ in range(2):
        resumed.predict(x)
        resumed.restore_checkpoint(path)
        rest = resumed.fit(x, y, initial_epoch=2, **settings)
        assert (
            rest.epoch == [2, 3] and rest.history["loss"] == whole.history["loss"][2:]
        )
        assert_same(resumed, want)


def test_a_checkpoints_optimizer_is_dropped_only_on_request(dense, x, y, tmp_path):
    path, other = tmp_path / "run.safetensors", fresh()
    dense.fit(x, y, optimizer="rmsprop", verbose=0)
    dense.save_checkpoint(path)
    other.predict(x)
    other.restore_checkpoint(path)
    np.testing.assert_array_equal(other.predict(x), dense.predict(x))
    with pytest.raises(ValueError, match="another optimizer's state"):
        other.fit(x, y, verbose=0)
    with pytest.raises(ValueError, match="would be lost"):
        other.save_checkpoint(path)
    other.restore_checkpoint(path, include_optimizer=False)
    for model in (dense, other):
        model.fit(x, y, optimizer="adam", verbose=0)
    assert_same(other, dense)
    with pytest.raises(ValueError):
        bitgrad.load(CASES / "shared_layers/model.h5").restore_checkpoint(path)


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
