"""Forms of operators and opsets that ONNX's own node tests found wrong. `benchmarks/onnx_node_tests.py` runs them."""

import numpy as np
import onnx
import pytest

import inlay
from tests.support.networks import BEST_PLACE, build, first_sample, perceptron, saved, worst_sqnr


def last_state_only(kind, gates):
    def make(s):
        weights = s.weight(1, gates * 4, 5), s.weight(1, gates * 4, 4)
        sequence, state = s.op(kind, s.input([3, 1, 5]), *weights, hidden_size=4, outputs=2)
        sequence.name = ""
        sequence.shape = sequence.type = None
        return state

    return make


def attention(s, *others, outputs=1, **options):
    return s.op("Attention", *(s.input([1, 2, 6, 8]) for _ in range(3)), *others, outputs=outputs, **options)


def attention_with_scores(s):
    context, *cache, scores = attention(s, outputs=4, qk_matmul_output_mode=3, is_causal=1)
    for value in cache:
        value.name = ""
    return [context, scores]


FORMS = {
    "RNN": last_state_only("RNN", 1),
    "GRU": last_state_only("GRU", 3),
    "LSTM": last_state_only("LSTM", 4),
    "output shape": lambda s: s.op(
        "ConvTranspose", s.input([1, 1, 3, 3]), s.weight(1, 2, 3, 3), strides=[3, 2], output_shape=[10, 8]
    ),
    "masked row": lambda s: attention(s, np.tri(6, k=-1, dtype=bool)),
    "computed mask": lambda s: attention(s, s.op("And", s.input([6, 6], np.bool_), np.arange(6)[:, None] > 1)),
    "window": lambda s: attention(s, left_window_size=2, right_window_size=1),
    "cache length": lambda s: attention(s, None, None, None, [4], is_causal=1),
    "scores": attention_with_scores,
}


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_right_on_the_npu_with_no_help_from_the_emulator(name, tmp_path):
    built = build(saved(FORMS[name], tmp_path, opset=25), precision="fp16")
    assert (built.verdict, built.warnings, built.placement.fallbacks) == ("good", (), ())
    assert worst_sqnr(built) > 45


@pytest.mark.slow
def test_a_loss_with_one_output(tmp_path):
    model = saved(lambda s: s.op("SoftmaxCrossEntropyLoss", s.input([6, 5]), np.arange(6) % 5), tmp_path)
    assert worst_sqnr(build(model, precision="fp16")) > 40


@pytest.mark.slow
@pytest.mark.parametrize("opset", [28, onnx.defs.onnx_opset_version()])
def test_a_model_of_the_newest_opsets_is_quantized(opset, tmp_path):
    assert worst_sqnr(build(saved(perceptron, tmp_path, opset=opset))) > 35


@pytest.mark.slow
def test_what_only_a_newer_opset_has_is_left_to_the_cpu_or_refused(tmp_path):
    model = saved(lambda s: s.op("SpaceToDepth", s.input([1, 2, 4, 4]), blocksize=2, mode="CRD"), tmp_path, opset=28)
    assert [node.rule for node in build(model, precision="fp16").placement.fallbacks] == ["newer_form"]
    with pytest.raises(inlay.InputError, match="needs a later opset than 27, as mode is CRD"):
        build(model)


@pytest.mark.compiler
def test_a_model_that_folds_away_entirely(tmp_path):
    model = saved(lambda s: s.op("Shape", s.input([3, 4])), tmp_path)
    with inlay.Session(build(model).output, on=BEST_PLACE) as session:
        assert session.run(first_sample(model))["Shape0_0"].tolist() == [3, 4]


@pytest.mark.slow
def test_scraps_of_work_between_stages_of_the_cpu_stay_there(tmp_path):
    def make(s):
        y = s.op("MatMul", s.input([4, 16]), s.weight(16, 16))
        for _ in range(3):
            y = s.op("Neg", s.op("Asinh", y))
        return s.op("MatMul", y, s.weight(16, 8))

    placement = build(saved(make, tmp_path)).placement
    assert (placement.partitions, [node.op for node in placement.fallbacks if node.rule == "island"]) == (
        2,
        ["Neg"] * 2,
    )
