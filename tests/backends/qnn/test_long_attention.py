"""A text encoder's attention over many tokens has a branch for each head, and still hides the padding."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from inlay.backends.qnn.evaluator import HtpEvaluator
from inlay.backends.qnn.rules import algebra
from inlay.rewrite.lower.masked_heads import padded_attention
from inlay.rewrite.normalize import normalize
from tests.support.commands import cli_json
from tests.support.instances import Sketch
from tests.support.networks import build, saved, worst_sqnr
from tests.support.rewrite_instances import additive_mask, attention_layer


def encoder(form, tokens=32, heads=2, size=16, **options):
    """Two layers, whose samples have no padding."""

    def make(s):
        x = s.input([1, tokens, heads * size])
        mask = additive_mask(s, s.input([1, tokens], np.int64, low=1, high=2), form)
        for _ in range(2):
            x = s.op("Add", x, attention_layer(s, x, mask, heads, **options))
        return x

    return make


def operators(built):
    (graph,) = Path(built.output, "portable").glob("*.onnx")
    return [node.op_type for node in ir.load(graph).graph]


@pytest.fixture
def branches_from_32_tokens(monkeypatch):
    monkeypatch.setattr(algebra, "LEAST_TOKENS_FOR_BRANCHES", 32)
    monkeypatch.setattr(algebra, "LEAST_VALUES_FOR_BRANCHES", 0)


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.usefixtures("branches_from_32_tokens")
@pytest.mark.parametrize(
    ("form", "guards_nan", "target"),
    [("choice", True, "x-elite"), ("product", False, "qcs6490"), ("fill", False, "8-elite")],
)
def test_padding_is_hidden_though_calibration_saw_none(form, guards_nan, target, tmp_path):
    model = saved(encoder(form, guards_nan=guards_nan), tmp_path)
    built = build(model, target=target)
    assert (built.verdict, built.placement.cpu_nodes) == ("good", 0)
    assert (operators(built).count("Softmax"), operators(built).count("Equal")) == (4, 1)

    padded = dict(np.load(model.with_suffix(".npz")))
    padded["x1"][..., 9:] = 0
    np.savez(tmp_path / "padded.npz", **padded)
    assert worst_sqnr(built, tmp_path / "padded.npz") > 40


def test_a_mask_that_differs_among_the_queries_is_left_alone():
    s = Sketch(0, 23, 2)
    is_open = s.op("Cast", s.input([1, 1, 4, 4], np.int64), to=ir.DataType.BOOL)
    output = attention_layer(s, s.input([1, 4, 8]), s.op("Where", is_open, 0.0, -1e4), 2)
    assert not any(padded_attention(node) for node in normalize(s.model(output), {}).graph)


@pytest.mark.slow
def test_the_branches_take_fewer_cycles(tmp_path, monkeypatch):
    model = saved(encoder("product", tokens=512, heads=12, size=32), tmp_path, samples=2)
    with_branches = cli_json("bench", build(model).output)["estimate"]["cycles"]
    monkeypatch.setattr(algebra, "LEAST_TOKENS_FOR_BRANCHES", 2**20)
    assert with_branches < 0.95 * cli_json("bench", build(model).output)["estimate"]["cycles"]


@pytest.mark.slow
@pytest.mark.usefixtures("branches_from_32_tokens")
def test_the_branches_get_the_precision_that_auto_chose_on_a_shorter_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(HtpEvaluator, "cycles", lambda _, models: list(range(len(models), 0, -1)))
    model = ir.load(saved(encoder("product"), tmp_path))
    for node in model.graph:
        node.outputs[0].shape = None
        if node.op_type == "Reshape":
            sizes = node.inputs[1].const_value.numpy().copy()
            sizes[list(sizes).index(32)] = -1
            node.inputs[1].const_value = ir.tensor(sizes)
    for value in model.graph.inputs:
        value.shape = ir.Shape([1, "tokens", *value.shape[2:]])
    ir.save(model, tmp_path / "model.onnx")
    samples = np.load(tmp_path / "model.npz")
    np.savez(tmp_path / "short.npz", **{name: array[:, :, :16] for name, array in samples.items()})

    calibration = [tmp_path / "short.npz", tmp_path / "model.npz"]
    shapes = ["tokens=16", "tokens=32"]
    built = build(tmp_path / "model.onnx", precision="auto", min_sqnr=10, shape=shapes, calibration=calibration)
    assert built.precision == "fp16"
