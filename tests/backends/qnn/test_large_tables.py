"""A large embedding table takes a byte a weight, however its rows differ in size."""

import numpy as np
import pytest

from inlay.backends.qnn.rules import movement
from tests.support.networks import build, saved, worst_sqnr

ROWS, WIDTH = 4096, 64


def embedding(s):
    table = s.weight(ROWS, WIDTH)
    # One scale for all would leave the other rows three bits.
    table[0] *= 30
    vectors = s.op("Gather", table, s.input([1, 16], np.int64, low=1, high=ROWS))
    return s.op("LayerNormalization", vectors, s.weight(WIDTH, mean=1, spread=0.1), s.weight(WIDTH))


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", ["x-elite", "qcs6490", "8-elite"])
def test_a_large_table_takes_a_byte_a_weight(target, tmp_path, monkeypatch):
    monkeypatch.setattr(movement, "LARGE_TABLE", ROWS * WIDTH)
    built = build(saved(embedding, tmp_path), target=target)
    assert (built.verdict, built.placement.cpu_nodes) == ("good", 0)
    assert built.bytes.binaries < 1.4 * ROWS * WIDTH
    assert worst_sqnr(built) > 38


@pytest.mark.slow
def test_a_smaller_table_keeps_16_bits(tmp_path):
    built = build(saved(embedding, tmp_path))
    assert built.bytes.binaries > 2 * ROWS * WIDTH
    assert worst_sqnr(built) > 50
