"""The reference CPU computes a decoder from its integer weights, with the results of the graphs as they are written."""

from pathlib import Path

import numpy as np
import pytest

from inlay.backends.cpu import shared_weights
from inlay.backends.cpu.integer_form import UnsignedMatrix
from inlay.backends.cpu.onnx_session import open_on_cpu
from tests.support.language_models import CONTEXT, build, load_model, random_tokens
from tests.support.logits import mixed_logits, worst_sqnr


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("precision", ["w8a16", "w4a16"])
def test_it_reads_each_matrix_once_and_equals_float_arithmetic(model, precision, tmp_path, monkeypatch):
    folder = Path(build(model, tmp_path / "bundle", precision=precision, context_length=[32, CONTEXT]).output)
    read = []
    original = UnsignedMatrix.read
    monkeypatch.setattr(UnsignedMatrix, "read", lambda tensor: read.append(tensor.name) or original(tensor))
    in_integers = mixed_logits(load_model(folder), random_tokens(CONTEXT))
    assert len(read) == len(set(read)) == 2 * 7 + 1

    monkeypatch.setattr(shared_weights, "open_sharing_weights", lambda paths: list(map(open_on_cpu, paths)))
    in_floats = mixed_logits(load_model(folder), random_tokens(CONTEXT))
    # A value that lies between two steps of the 8-bit cache may round either way, and later tokens read it.
    assert worst_sqnr(in_integers, in_floats) > 45
    assert worst_sqnr(in_integers[:1], in_floats[:1]) > 70
    assert np.mean(in_integers.argmax(axis=1) == in_floats.argmax(axis=1)) > 0.95
