"""Records a keyword model for a stream, and the scores that Keras gives the whole sequence.

Run it in this folder, with Larq and the bitgrad package installed.
"""

import tempfile

import bitgrad
import larq
import numpy as np
from tensorflow import keras

keras.utils.set_random_seed(0)
binary = {"input_quantizer": "ste_sign", "kernel_quantizer": "ste_sign"}
model = keras.Sequential(
    [
        keras.layers.Conv1D(8, 3, padding="causal", input_shape=[None, 10]),
        larq.layers.QuantConv1D(8, 3, padding="causal", dilation_rate=2, **binary),
        keras.layers.GRU(6, return_sequences=True),
        keras.layers.Dense(4, "softmax"),
    ]
)
frames = np.random.default_rng(0).standard_normal((1, 12, 10), np.float32)
scores = model(frames).numpy()[0]
# No score is so near a tie that its last digits decide how it is printed.
assert np.abs(scores * 100 % 1 - 0.5).min() > 1e-3

frames.astype("<f4").tofile("frames.f32")
np.savetxt("scores.txt", scores, "%.2f")
with tempfile.TemporaryDirectory() as folder:
    model.save(f"{folder}/keywords.h5")
    bitgrad.load(f"{folder}/keywords.h5").save("keywords.bnn", streaming=True)
