"""The rules against the real compiler and emulator. `scripts/qnn_rules.py` does the same at length."""

import runpy

import numpy as np
import pytest

import inlay
from inlay.backends.qnn.rules.operators import SUPPORTED
from tests.support.chain_instances import chain
from tests.support.differential import ask_the_rules, ask_the_vendor, compare, describe, repaired
from tests.support.instances import Sketch, instance
from tests.support.operator_instances import KINDS
from tests.support.places import ROOT
from tests.support.vendors import needs_emulator, rules_of

OLD, NEW = inlay.Target.load("8cx-gen-3"), inlay.Target.load("8-elite-gen-5")


def pool(s, **options):
    return s.op("AveragePool", s.input([1, 4, 12, 12]), kernel_shape=[3, 3], **options)


def silu(s, x):
    return s.op("Mul", x, s.op("Sigmoid", x))


# Each is accepted by the compiler, and computed wrongly.
WRONG = {
    "pad_at_the_ends": ("w8a16", lambda s: s.op("Pad", s.input([1, 3, 14, 14]), [0, 0, 0, 0, 0, 0, 1, 1])),
    "overhanging_window": ("w8a16", lambda s: pool(s, strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1)),
    "uneven_padding": ("w8a16", lambda s: pool(s, pads=[1, 0, 1, 0])),
    "resize_positions": (
        "w8a16",
        lambda s: s.op("Resize", s.input([1, 3, 9, 9]), None, [1.0, 1.0, 0.7, 0.7], mode="linear"),
    ),
    "reduced_unit_axis": ("w8a16", lambda s: s.op("ReduceMax", s.input([8, 3, 1]), [1, 2], keepdims=0)),
    "transpose_in_3d": (
        "w8a16",
        lambda s: s.op("ConvTranspose", s.input([1, 4, 5, 5, 5]), s.weight(4, 2, 5, 2, 2), pads=[2, 0, 0, 2, 0, 1]),
    ),
    "silu_on_few_rows": ("w8a16", lambda s: silu(s, s.op("Conv", s.input([1, 8, 11, 20]), s.weight(16, 8, 1, 1)))),
    "rms_rows": ("w8a8", lambda s: s.op("RMSNormalization", s.input([9, 14, 32]), s.weight(32, mean=1))),
    "edge_in_half": ("fp16", lambda s: s.op("Pad", s.input([5, 7, 13]), [1, 0, 1, 1, 0, 1], mode="edge")),
}


@needs_emulator
@pytest.mark.parametrize(("target", "precision", "seed"), [(OLD, "w8a16", 0), (NEW, "w8a8", 1)], ids=["v68", "v81"])
@pytest.mark.slow
def test_the_rules_agree_with_the_compiler(target, precision, seed, tmp_path):
    cases = [(*instance(kind, seed), precision) for kind in KINDS]
    findings = list(ask_the_vendor(cases, target, tmp_path))
    differing = [
        (describe(model), vendor)
        for (model, _, _), vendor in zip(cases, findings, strict=True)
        if compare(ask_the_rules(model, precision, target).verdict, vendor.verdict) == "differ"
    ]
    assert differing == []
    assert {"right", "refused", "fails"} <= {vendor.verdict for vendor in findings}


@needs_emulator
@pytest.mark.parametrize(("precision", "seeds"), [("w8a16", range(60)), ("w8a8", range(15)), ("fp16", range(15))])
@pytest.mark.slow
def test_the_rules_agree_on_chains_of_real_size(precision, seeds, tmp_path):
    cases = [(sketch.model(output), sketch.samples, precision) for sketch, output in map(chain, seeds)]
    findings = list(ask_the_vendor(cases, NEW, tmp_path))
    verdicts = [ask_the_rules(model, precision, NEW).verdict for model, _, _ in cases]
    assert [finding.verdict for finding in findings] == verdicts
    assert ("wrong" in verdicts) == (precision == "w8a16")


@pytest.mark.slow
@needs_emulator
def test_each_wrong_form_is_wrong_and_its_repair_is_right(tmp_path):
    target, cases = inlay.Target.load("x-elite"), []
    for name, (precision, make) in WRONG.items():
        sketch = Sketch(0)
        model = sketch.model(make(sketch))
        assert name in ask_the_rules(model, precision, target).detail
        cases += [(model, sketch.samples, precision), (repaired(model, precision, target), sketch.samples, precision)]
    verdicts = [finding.verdict for finding in ask_the_vendor(cases, target, tmp_path)]
    assert dict(zip(WRONG, zip(verdicts[::2], verdicts[1::2], strict=True), strict=True)) == dict.fromkeys(
        WRONG, ("wrong", "right")
    )


@pytest.mark.compiler
@needs_emulator
def test_the_quantizer_avoids_encodings_that_the_htp_gets_wrong(tmp_path):
    faint = np.where(np.arange(16) == 3, np.float32(1e-6), np.float32(1))
    makers = [
        lambda s: s.op("Log", s.input([40], low=0.5, high=1)),
        lambda s: s.op("PRelu", s.input([1, 4, 8, 8]), s.weight(4, 1, 1)),
        lambda s: s.op("MatMul", s.input([9, 32]), s.weight(32, 16) * faint),
        lambda s: s.op("Gemm", s.input([9, 32]), s.weight(32, 16, spread=0.01), 3e4 * (faint == 1).astype(np.float32)),
    ]
    sketches = [Sketch(0) for _ in makers]
    cases = [(s.model(make(s)), s.samples, "w8a16") for s, make in zip(sketches, makers, strict=True)]
    assert [finding.verdict for finding in ask_the_vendor(cases, NEW, tmp_path)] == ["right"] * 4


def test_a_rule_reads_the_spec_and_gives_the_real_numbers():
    sketch = Sketch(0)
    node = sketch.op("PRelu", sketch.input([1, 7, 8, 8]), sketch.weight(7, 1, 1)).producer()
    assert not rules_of(NEW).objections(node, "w8a16")
    (objection,) = rules_of(NEW.model_copy(update={"fp16": False, "name": "mine"})).objections(node, "w8a16")
    assert "there are 7, and mine has no fp16" in str(objection)


def test_every_supported_operator_is_drawn():
    assert SUPPORTED - set(KINDS) == {"QuantizeLinear", "DequantizeLinear"}


def test_the_operators_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/operators.py"))
    for path, text in script["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run scripts/operators.py"
