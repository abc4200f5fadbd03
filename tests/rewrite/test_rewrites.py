"""Each rewrite computes what the node did, on drawn instances, with ONNX Runtime as the judge."""

import pkgutil

import numpy as np
import pytest

import inlay
from inlay.backends.registry import built_in_targets
from inlay.graph.values import name_of
from inlay.rewrite import fuse, lower
from inlay.rewrite.channels import CHANNEL_MULTIPLE, PLACES
from inlay.rewrite.driver import FUSIONS, History, fuse_and_repair, fusion, repair
from inlay.rewrite.editor import apply
from inlay.rewrite.normalize import normalize
from tests.support import rewrite_instances  # noqa: F401
from tests.support.differential import describe, sqnr
from tests.support.instances import Sketch, instance, run
from tests.support.vendors import rules_of

DRAWS = 12
REPAIRS = {
    "activations": "rare_activation Elu Erf HardSigmoid HardSwish LeakyRelu PRelu Reciprocal Selu Softplus Tan Clip "
    "quotient",
    "arg_max_axis": "inner_arg_max",
    "as_2d": "window_1d window_3d",
    "attention": "Attention cached_attention packed_attention MultiHeadAttention",
    "average_pool": "AveragePool LpPool",
    "batch_norm": "BatchNormalization",
    "col2im": "Col2Im",
    "conv_transpose": "ConvTranspose",
    "cumsum": "CumSum",
    "definition": "composite",
    "dilation": "Conv ConvTranspose",
    "einsum": "Einsum any_einsum",
    "expand_constant": "broadcast_constant",
    "explicit_pads": "Conv MaxPool",
    "fold_rows": "conv_1d",
    "fused": "fused_activation fused_product fused_norm other_contrib EmbedLayerNormalization",
    "gather": "constant_picks",
    "gather_nd": "constant_coordinates",
    "gemm": "Gemm",
    "keep_axes": "dropped_axes",
    "masked_heads": "padded_attention",
    "max_pool": "MaxPool",
    "moved_norm": "near_norm",
    "norm_axes": "LayerNormalization RMSNormalization GroupNormalization InstanceNormalization",
    "pad": "Pad",
    "pad_channels": "odd_channels",
    "pixel_shuffle": "shuffled_pixels",
    "rank": "many_axes",
    "recurrence": "RNN GRU LSTM",
    "reductions": "composite_reduction LogSoftmax LpNormalization ReduceProd GlobalMaxPool",
    "resize": "Resize",
    "rotary": "fused_rotary",
    "scatter": "constant_places assigned_box",
    "softmax_axis": "Softmax",
    "spelled_norm": "LayerNormalization RMSNormalization",
    "split_groups": "grouped_conv",
    "split_inputs": "wide_conv",
    "spread_mask": "key_mask",
    "stft": "STFT",
    "three_axes": "batched_product",
    "trilu": "Trilu",
    "unit_rows": "embedding_lookup",
    "variadic": "Sum Mean",
}
FUSED = {
    "affine": "scaled_layer",
    "clamp_upstream": "late_clamp",
    "colours_into_conv": "mixed_colours",
    "equalize": "outlier_channel",
    "flat_softmax": "flattened_softmax",
    "gelu": "spelled_gelu",
    "no_ops": "no_op",
    "norms": "spelled_norm",
    "pad_into_conv": "padded_conv",
    "saturated_constants": "saturated_sigmoid",
    "scale_upstream": "scaled_scores",
}


def rewritten(model, rewrite):
    """None if the rewrite applies nowhere."""
    copy = model.clone()
    copy.graph.meta[CHANNEL_MULTIPLE] = 4
    changes = [apply(rewrite, node) for node in list(copy.graph) if node.graph is not None]
    return copy if any(changes) else None


def applies_and_is_equivalent(kind, seed, rewrite):
    """False if the rewrite does not apply to this instance. It fails the test if it applies and changes the result."""
    model, samples = instance(kind, seed)
    copy = rewritten(model, rewrite)
    if copy is None:
        return False
    ours, expected = run(copy, samples), run(model, samples)
    assert [array.shape for array in ours] == [array.shape for array in expected], describe(model)
    assert list(map(name_of, copy.graph.outputs)) == list(map(name_of, model.graph.outputs))
    assert sqnr(ours, expected) > 75, f"seed {seed}: {describe(model)}"
    return True


def assert_equivalent(kind, rewrite, least_applied, draws=DRAWS):
    applied = sum(applies_and_is_equivalent(kind, seed, rewrite) for seed in range(draws))
    assert applied >= least_applied * draws


@pytest.mark.parametrize("name", [*REPAIRS, *FUSED])
def test_each_rewrite_is_equivalent_on_the_first_instance_that_it_changes(name):
    if name in REPAIRS:
        rewrite, kinds = repair(name), REPAIRS[name]
    else:
        rewrite, kinds = fusion(name), FUSED[name]
    for kind in kinds.split():
        assert any(applies_and_is_equivalent(kind, seed, rewrite) for seed in range(DRAWS)), kind


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name, kinds in REPAIRS.items() for kind in kinds.split()])
def test_a_repair_is_equivalent(name, kind):
    assert_equivalent(kind, repair(name), 0.5, DRAWS * (1 if kind[0].isupper() else 4))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), FUSED.items())
def test_a_fusion_is_equivalent(name, kind):
    assert_equivalent(kind, fusion(name), 0.75, 4 * DRAWS)


@pytest.mark.parametrize("kind", ["near_gelu", "near_norm"])
def test_what_only_resembles_a_pattern_is_left_alone(kind):
    for seed in range(DRAWS):
        model, _ = instance(kind, seed)
        assert rewritten(model, fusion("gelu" if kind == "near_gelu" else "norms")) is None


def test_a_softmax_over_several_flattened_axes_is_left_alone():
    s = Sketch(0, 23, 2)
    flat = s.op("Softmax", s.op("Reshape", s.input([2, 3, 4]), [2, 12]), axis=1)
    model = normalize(s.model(s.op("Reshape", flat, [2, 3, 4])), {})
    assert rewritten(model, fusion("flat_softmax")) is None


def test_the_layers_share_one_spread_mask():
    graph = rewritten(instance("key_mask", 0)[0], repair("spread_mask")).graph
    assert [node.op_type for node in graph].count("Expand") == 1


def test_lowered_ranks_are_within_the_limit():
    for seed in range(4 * DRAWS):
        graph = rewritten(instance("many_axes", seed)[0], repair("rank")).graph
        working = [node for node in graph if node.op_type not in ("Reshape", "Identity")]
        assert max((len(value.shape) for node in working for value in node.outputs), default=0) <= 4


def test_equalizing_narrows_the_tensor_between_the_layers():
    model, samples = instance("outlier_channel", 0)
    peaks = []
    for each in (model.clone(), rewritten(model, fusion("equalize"))):
        each.graph.outputs[:] = [each.graph[-1].inputs[0]]
        peaks.append(np.abs(run(each, samples)[0]).max())
    assert peaks[1] < peaks[0] / 5


def test_padded_channels_are_dropped_exactly_further_down():
    for seed in range(4 * DRAWS):
        model, samples = instance("odd_channels", seed)
        copy = normalize(model, {})
        old_flow = inlay.Target.load("imxrt700").model_copy(update={"converter_version": "3.0.0"})
        fuse_and_repair(copy.graph, rules_of(old_flow), lambda _: ["w8a8"], History())
        assert sqnr(run(copy, samples), run(model, samples)) > 75, describe(model)
        assert not any(PLACES in node.meta for node in copy.graph), describe(model)


def test_mostly_dead_channels_do_not_set_the_level_for_equalizing():
    s, gains = Sketch(0), np.where(np.arange(8) < 3, np.float32(1), np.float32(1e-30))[:, None, None, None]
    y = s.op("Relu", s.op("Conv", s.input([1, 4, 6, 6]), s.weight(8, 4, 1, 1) * gains))
    assert rewritten(s.model(s.op("Conv", y, s.weight(8, 1, 3, 3), group=8)), fusion("equalize")) is None


def test_every_rewrite_has_a_test_and_a_use():
    files = {package: {module.name for module in pkgutil.iter_modules(package.__path__)} for package in (fuse, lower)}
    assert files[fuse] == {*FUSED, "narrowing"} == set(FUSIONS)
    old_flow = inlay.Target.load("imxrt700").model_copy(update={"converter_version": "3.0.0"})
    rule_sets = map(rules_of, (*built_in_targets(), old_flow))
    used = {rule.repair for each in rule_sets for rule in (*each.gates, *each.rules)}
    assert files[lower] == set(REPAIRS) == used - {None}
