"""Trains and runs binarized and low-bit neural networks.

`load` opens a model from Keras or Larq, ONNX, TFLite or Hugging Face, or a packed `.bnn` file.
"""

from bitgrad import optimizers
from bitgrad._arrays import Port
from bitgrad._model import Model, load
from bitgrad._native import VERSION as __version__
from bitgrad._stream import Stream
from bitgrad._training import History

__all__ = ["History", "Model", "Port", "Stream", "__version__", "load", "optimizers"]
