"""Two inputs, values for them, and a short way to read a file of samples."""

import numpy as np

from inlay.graph.tensors import TensorSpec
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.samples.dataset import open_samples

X, IDS = TensorSpec("x", "float32", (1, 3, 4)), TensorSpec("ids", "int64", (1, 5))
VALUES = np.random.default_rng(0).normal(size=(12, 1, 3, 4)).astype(np.float32)
NUMBERS = np.arange(-5, 55).reshape(12, 1, 5)


def read(path, *inputs, fixed=None):
    """Each input's samples, stacked, and all the notes as one text."""
    samples = open_samples(path, inputs or [X], Preprocessing(), fixed)
    listed = list(samples)
    assert len(listed) == samples.count
    return {name: np.stack([sample[name] for sample in listed]) for name in listed[0]}, " ".join(samples.notes)
