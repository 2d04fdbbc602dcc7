import multiprocessing
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import bitgrad
import numpy as np
import pytest
from conftest import CASES, MODELS, agree, arrays, recorded


@pytest.mark.parametrize(
    "file",
    sorted([*CASES.glob("*/model.h5"), *CASES.glob("*/model.keras")]),
    ids=lambda file: f"{file.parent.name}{file.suffix}",
)
def test_larqs_cases_give_larqs_outputs(file):
    model, inputs, want = (
        bitgrad.load(file),
        arrays(file.parent, "input"),
        arrays(file.parent, "output"),
    )
    agree(model.predict(inputs), want)
    named = {port.name: array for port, array in zip(model.inputs, inputs, strict=True)}
    agree(model.predict(dict(reversed(named.items())), batch_size=3), want)


def test_any_real_dtype_and_any_strides_do(dense, x):
    want = np.load(CASES / "dense/output.npy")
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    unaligned[:] = x
    frozen = np.frombuffer(x.tobytes(), np.float32).reshape(x.shape)
    reversed_rows = x[::-1].copy()[::-1]
    strided = np.repeat(x, 2, axis=1)[:, ::2]
    for same in [
        x.astype(">f4"),
        x.astype(float),
        np.asfortranarray(x),
        reversed_rows,
        strided,
        unaligned,
        frozen,
        x.tolist(),
    ]:
        agree(dense.predict(same), want)
    for dtype in [bool, np.int8, np.uint64, np.float16]:
        agree(
            dense.predict((x > 0).astype(dtype)),
            dense.predict((x > 0).astype(np.float32)),
        )


def test_an_array_that_is_fit_to_run_is_not_copied(dense):
    x = np.zeros((4096, 21), np.float32)

    def peak(array):
        tracemalloc.start()
        dense.predict(array, batch_size=len(x))
        bytes_held = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return bytes_held

    assert peak(x) < x.nbytes / 10 < x.nbytes < peak(np.asfortranarray(x))


def test_bad_input_is_an_ordinary_exception(dense, x, tmp_path):
    with pytest.raises(ValueError, match=r"shape \(None, 21\).*\(21,\)"):
        dense.predict(x[0])
    with pytest.raises(ValueError, match="not one sample"):
        dense.predict(x[:0])
    with pytest.raises(ValueError, match="inputs are"):
        dense.predict({"other": x})
    with pytest.raises(TypeError, match="complex"):
        dense.predict(x * 1j)
    with pytest.raises(ValueError, match="masked"):
        dense.predict(np.ma.masked_less(x, 0))
    with pytest.raises(ValueError, match="cannot hold 1e"):
        dense.predict(np.full(x.shape, 1e300))
    x[5, 0] = np.nan
    with pytest.raises(FloatingPointError, match="sample 5"):
        dense.predict(x, batch_size=2)
    with pytest.raises(FileNotFoundError, match="none.h5"):
        bitgrad.load(tmp_path / "none.h5")
    (tmp_path / "cut.h5").write_bytes((CASES / "dense/model.h5").read_bytes()[:3000])
    with pytest.raises(ValueError, match="cut.h5"):
        bitgrad.load(tmp_path / "cut.h5")


def test_a_packed_model_takes_pixels_that_fit_its_type():
    model, case = bitgrad.load(MODELS / "fashion.bnn"), recorded("fashion")
    pixels = np.reshape(case["inputs"]["image"], (2, 28, 28))
    assert model.inputs == [("image", np.uint8, (None, 28, 28, 1))]
    assert model.metadata["classes"].startswith("T-shirt")
    classes, probabilities = model.predict(pixels)
    assert classes.dtype == np.int32 and classes.tolist() == case["outputs"]["class"]
    agree(probabilities, np.reshape(case["outputs"]["probabilities"], (2, 10)))
    for wrong in [pixels / 255, pixels - 128]:
        with pytest.raises(ValueError, match="uint8, which cannot hold"):
            model.predict(wrong)
    with pytest.raises(ValueError, match="latent weights"):
        model.fit(pixels, classes)


def test_a_stream_goes_on_in_chunks_of_any_length():
    model, case = bitgrad.load(MODELS / "stream.bnn"), recorded("stream")
    runs = [case, *case["later runs"]]
    chunks = [np.reshape(run["inputs"]["x"], (2, 2, 4)) for run in runs]
    wanted = [np.reshape(run["outputs"]["scan"], (2, 2, 4)) for run in runs]
    stream = model.stream()
    agree(stream.predict(chunks[0])[0], wanted[0])
    state = stream.save_state()
    agree(
        np.concatenate(
            [stream.predict(chunks[1][:, [frame]])[0] for frame in range(2)], 1
        ),
        wanted[1],
    )
    with pytest.raises(ValueError, match="full"):
        stream.predict(np.zeros((2, 4, 4)))
    with pytest.raises(ValueError):
        stream.predict(np.zeros((3, 1, 4)))
    agree(stream.predict(chunks[2])[0], wanted[2])
    stream.restore_state(state)
    agree(stream.predict(chunks[1])[0], wanted[1])
    stream.reset()
    agree(stream.predict(chunks[0])[0], wanted[0])
    # Without a stream, each call is a whole sequence.
    for _ in range(2):
        agree(
            model.predict(np.concatenate(chunks[:2], 1))[0],
            np.concatenate(wanted[:2], 1),
        )


def test_threads_predict_at_once_and_without_the_gil():
    model = bitgrad.load(CASES / "mini_quicknet/model.h5")
    x, want = (
        np.load(CASES / "mini_quicknet/input.npy"),
        np.load(CASES / "mini_quicknet/output.npy"),
    )
    with ThreadPoolExecutor(4) as pool:
        for copies, got in enumerate(
            pool.map(
                lambda copies: model.predict(np.tile(x, (copies, 1, 1, 1))),
                range(1, 30),
            ),
            1,
        ):
            agree(got, np.tile(want, (copies, 1)))

    # Python switches threads only where the GIL is released.
    many, events = np.tile(x, (1024, 1, 1, 1)), []
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker = threading.Thread(
            target=lambda: events.append(len(model.predict(many, batch_size=len(many))))
        )
        worker.start()
        events.append("meanwhile")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert events == ["meanwhile", len(many)]


def predict_many(copies):
    x = np.tile(np.load(CASES / "mini_quicknet/input.npy"), (copies, 1, 1, 1))
    return bitgrad.load(CASES / "mini_quicknet/model.h5").predict(x, threads=2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_child_of_a_fork_has_threads_of_its_own():
    want = predict_many(64)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        agree(pool.apply_async(predict_many, [64]).get(120), want)


def test_saved_files_give_the_same_outputs_and_replace_no_other(dense, x, tmp_path):
    want = np.load(CASES / "dense/output.npy")
    for name, options in [
        ("a.bnn", {}),
        ("a.onnx", {}),
        ("b.onnx", {"standard": True}),
    ]:
        assert dense.save(tmp_path / name, **options) is None
        agree(bitgrad.load(tmp_path / name).predict(x), want)
    with pytest.raises(ValueError, match="must end in"):
        dense.save(tmp_path / "a.h5")
    with pytest.raises(FileExistsError, match="was loaded from"):
        bitgrad.load(tmp_path / "a.onnx").save(tmp_path / "a.onnx")
    (tmp_path / "notes.bnn").write_text("notes")
    with pytest.raises(FileExistsError, match="not a .bnn model"):
        dense.save(tmp_path / "notes.bnn")


def test_int8_is_calibrated_and_reported(tmp_path):
    model, x = (
        bitgrad.load(CASES / "mini_quicknet/model.h5"),
        np.load(CASES / "mini_quicknet/input.npy"),
    )
    assert "%" in model.save(tmp_path / "a.bnn", int8=x)
    assert (
        "8-bit" in bitgrad.load(tmp_path / "a.bnn").summary()
        and "8-bit" not in model.summary()
    )


def test_the_package_has_the_command(dense):
    command = [sys.executable, "-m", "bitgrad", "summary"]
    assert (
        subprocess.check_output([*command, CASES / "dense/model.h5"], text=True).strip()
        == dense.summary().strip()
    )
    failed = subprocess.run(
        [*command, "none.h5"], capture_output=True, text=True, check=False
    )
    assert failed.returncode == 1 and "none.h5" in failed.stderr
