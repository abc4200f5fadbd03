"""16-bit activations on an Ethos-U, and outputs whose parts keep their own scales."""

import shutil

import numpy as np
import pytest

import inlay
from inlay.backends.registry import toolchain_for
from inlay.pipeline.compile import compile_bundle
from inlay.tflite.flatbuffer import load
from tests.support import networks, neutron_stand_in
from tests.support.tflite_files import DRAFTS, classifier, saved
from tests.support.vendors import needs_emulator, needs_micro

pytestmark = needs_micro
U55 = "ethos-u55-128"


def build(model, precision=None, target=U55, **options):
    return networks.build(model, target=target, precision=precision, **options)


def quiet_beside_loud(s):
    """Only the quiet channels reach the output, and 8 bits leave them a step or two."""
    x = s.op("Mul", s.input([1, 8]), np.float32([200] + [1] * 7))
    return s.op("MatMul", s.op("Slice", s.op("Abs", x), [1], [8], [1]), s.weight(7, 4))


@pytest.mark.slow
def test_auto_takes_16_bits_only_where_8_give_a_poor_verdict_or_miss_the_goal(tmp_path):
    model = networks.saved(quiet_beside_loud, tmp_path)
    assert build(model, "w8a8").verdict in ("doubtful", "wrong")
    built = build(model)
    assert (built.precision, built.verdict, built.placement.fallbacks) == ("w8a16", "good", ())
    assert 'Firmware must take "x0", "MatMul3_0" as int16' in built.warnings[0]
    assert networks.worst_sqnr(built, on="cpu") > 35
    plain = saved(classifier, tmp_path)
    assert [build(plain, min_sqnr=goal).precision for goal in (None, 50)] == ["w8a8", "w8a16"]


@pytest.mark.slow
def test_an_operator_with_no_16_bit_form_keeps_8_and_stays_on_the_npu(tmp_path):
    built = build(saved(lambda d: d.conv(DRAFTS["gelu"](d)), tmp_path), "w8a16")
    assert (built.precision, built.placement.fallbacks, built.verdict) == ("w8a8+w8a16", (), "good")
    types = [(each.code, each.outputs[0].dtype) for each in load(tmp_path / "bundle/portable/model.tflite").operators]
    assert [each for each in types if each[0] != "QUANTIZE"] == [
        ("CONV_2D", "int16"),
        ("GELU", "int8"),
        ("CONV_2D", "int16"),
    ]


@pytest.mark.compiler
def test_hard_swish_keeps_16_bits(tmp_path):
    built = build(networks.saved(lambda s: s.op("HardSwish", s.op("Mul", s.input([4, 64]), 3.0)), tmp_path), "w8a16")
    assert (built.precision, built.placement.fallbacks, built.sample.outputs[0].sqnr_db > 70) == ("w8a16", (), True)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_a_long_padded_stride_runs_on_the_npu(precision, tmp_path):
    built = build(saved(DRAFTS["long stride"], tmp_path), precision)
    assert (built.precision, built.placement.fallbacks, built.verdict) == (precision, (), "good")


@pytest.mark.slow
def test_a_16_bit_file_is_rounded_to_8_only_where_it_must_be(monkeypatch, tmp_path):
    built = build(saved(classifier, tmp_path), "w8a16")
    wide = shutil.copy(tmp_path / "bundle/portable/model.tflite", tmp_path / "model.tflite")
    (tmp_path / "recipe.toml").write_text('[cut]\noutputs = "model/fully_connected_5:0"')
    cut = build(wide, output=tmp_path / "cut", recipe=tmp_path / "recipe.toml", calibration=None)
    assert (cut.precision, networks.worst_sqnr(cut, tmp_path / "model.npz", "cpu") > 60) == ("w8a16", True)
    for precision, target in (("w8a8", U55), (None, "imxrt700")):
        narrow = build(wide, precision, target, output=tmp_path / "narrow")
        assert (narrow.precision, narrow.verdict) == ("w8a8", "good")
        assert any("had 16 bits" in warning for warning in narrow.warnings)
    neutron_stand_in.install(tmp_path / "site", monkeypatch)
    with pytest.raises(inlay.InputError, match="on imxrt700 a layer cannot have int16 activations"):
        compile_bundle(built.output, "imxrt700")


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", [U55, "imxrt700"])
def test_the_parts_of_a_joined_output_keep_their_scales(target, tmp_path):
    def head(s):
        x = s.input([1, 4, 6, 6])
        boxes = s.op("Mul", s.op("Conv", x, s.weight(4, 4, 1, 1)), 320.0)
        scores = s.op("Sigmoid", s.op("Conv", x, s.weight(3, 4, 1, 1)))
        return s.op("Reshape", s.op("Concat", boxes, scores, axis=1), [1, 7, 36])

    built = build(networks.saved(head, tmp_path), target=target)
    assert (built.precision, built.verdict) == ("w8a8", "good")
    assert built.sample.outputs[0].sqnr_db > 30  # which is that of the worse part
    assert {each.rule for each in built.placement.fallbacks} == {"unlike_parts"}
    assert built.placement.fallbacks[0].op == "Concat"


@pytest.mark.slow
@pytest.mark.parametrize("target", [U55, "imxrt700"])
def test_the_last_step_of_a_sequence_is_taken_on_the_npu(target, tmp_path):
    model = networks.saved(lambda s: s.op("Gather", s.op("Relu", s.input([1, 5, 8])), np.int64(-1), axis=1), tmp_path)
    built = build(model, target=target)
    assert (built.placement.fallbacks, built.verdict) == ((), "good")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "has_more_bits"),
    [(U55, True), ("imxrt700", False), pytest.param("snapdragon-x-elite", True, marks=needs_emulator)],
)
def test_a_higher_precision_is_advised_only_where_the_chip_has_one(target, has_more_bits, tmp_path):
    built = build(networks.saved(quiet_beside_loud, tmp_path), "w8a8", target)
    for reason in (built.verdict_reason, inlay.verify(built.output, on="cpu").verdict_reason):
        assert ("Try a higher --precision" in reason) == has_more_bits
        assert (f"{target} has no higher precision" in reason) != has_more_bits


@pytest.mark.parametrize(
    ("target", "used", "has_more_bits"),
    [
        (U55, {"w8a8", "w8a16"}, False),
        ("qcs6490", {"w8a16"}, False),
        ("qcs6490", {"w8a8", "w8a16"}, True),
        ("snapdragon-x-elite", {"w8a16", "fp16"}, True),
    ],
)
def test_the_highest_precision_follows_from_the_chip(target, used, has_more_bits):
    assert toolchain_for(inlay.Target.load(target)).policy.has_higher_precision(used) == has_more_bits
