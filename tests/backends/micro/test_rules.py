"""Neutron's rules against its spec and the published checks, and Ethos-U's against Vela."""

import pytest

import inlay
from inlay.tflite.flatbuffer import load
from tests.support import networks, rewrite_instances  # noqa: F401 - It registers the kinds of instance.
from tests.support.differential import describe
from tests.support.instances import Sketch, instance
from tests.support.micro_differential import both_verdicts, written
from tests.support.vendors import needs_micro, rules_of

OLD, NEW = "3.0.0", "3.2.0"


def neutron(version, **changes):
    return inlay.Target.load("imxrt700").model_copy(update={"converter_version": version, **changes})


def image(s, channels=8, size=8, batch=1):
    return s.input([batch, channels, size, size])


def conv(s, channels=8, **options):
    return s.op("Conv", image(s, **options), s.weight(channels, 8, 1, 1))


def pool(s, x=None, kind="MaxPool", **options):
    return s.op(kind, x or image(s), kernel_shape=[3, 3], **options)


def with_corners_aligned(s, size):
    options = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    return s.op("Resize", image(s, size=8), None, None, [1, 8, size, size], **options)


def doubled(s, factor):
    return s.op("Resize", image(s), None, [1.0, 1.0, factor, factor])


# What each form breaks in the old flow, and in the new.
FORMS = [
    (lambda s: conv(s, 5), "", ""),
    (lambda s: conv(s, batch=2), "single_batch", ""),
    (lambda s: s.op("Conv", image(s), s.weight(8, 4, 1, 1), group=2), "groups", "groups"),
    (lambda s: s.op("Conv", s.input([1, 1, 1, 5000]), s.weight(1, 1, 1, 1), strides=[1, 4097]), "", "window_size"),
    (lambda s: s.op("Conv", image(s, 1024), s.weight(1, 1024, 8, 8)), "", "taps"),
    (lambda s: s.op("ConvTranspose", image(s), s.weight(8, 8, 2, 2), strides=[2, 2]), "transposed_window", ""),
    (lambda s: s.op("ConvTranspose", image(s), s.weight(8, 8, 1, 4), strides=[1, 4]), "", "transposed_window"),
    (lambda s: s.op("MatMul", s.input([2, 8, 5]), s.input([2, 5, 8])), "matrix_sides", ""),
    (lambda s: s.op("MatMul", s.input([8, 8]), s.input([8, 8])), "batched_product", "batched_product"),
    (lambda s: s.op("Add", s.input([4, 8]), s.input([8])), "equal_shapes", ""),
    (lambda s: s.op("Sub", s.input([4, 1]), s.input([8])), "equal_shapes", "one_whole_operand"),
    (lambda s: s.op("Mul", s.input([3, 5]), s.input([3, 5])), "mul_alignment", ""),
    (lambda s: pool(s, image(s, 6)), "channels_fill_macs", ""),
    (lambda s: pool(s, strides=[3, 3]), "max_pool_window", ""),
    (lambda s: s.op("MaxPool", s.input([1, 8, 1, 5000]), kernel_shape=[1, 1], strides=[1, 4097]), "", "pool_stride"),
    (lambda s: pool(s, strides=[2, 2], ceil_mode=1), "no_ceil_mode", "no_ceil_mode"),
    (
        lambda s: s.op("AveragePool", image(s, size=7), kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
        "no_ceil_mean",
        "no_ceil_mean",
    ),
    (lambda s: s.op("ReduceMean", conv(s), [2, 3], keepdims=0), "mean_axes", ""),
    (lambda s: s.op("Concat", conv(s), conv(s), axis=0), "concat_axis", ""),
    (lambda s: s.op("Concat", conv(s, 3), conv(s, 5), axis=1), "concat_channels", ""),
    (lambda s: s.op("Concat", conv(s, 3), conv(s, 3), axis=1), "", ""),
    (lambda s: s.op("Pad", conv(s), [0, 1, 0, 0] * 2), "pad_axes", ""),
    (lambda s: s.op("Softmax", s.input([1, 10])), "softmax_classes", ""),
    (lambda s: s.op("Softmax", s.input([1, 2048])), "softmax_size", "softmax_size"),
    (lambda s: s.op("Transpose", s.input([8, 16])), "transposes", ""),
    (lambda s: s.op("Slice", conv(s), [0], [3], [1]), "slice_alignment", ""),
    (lambda s: s.op("Slice", conv(s, 16), [0], [16], [1], [2]), "unit_steps", "unit_steps"),
    (lambda s: doubled(s, 8.0), "resize_factors", ""),
    (lambda s: doubled(s, 3.0), "resize_factors", "resize_factors"),
    (lambda s: with_corners_aligned(s, 15), "", ""),
    (lambda s: with_corners_aligned(s, 16), "resize_factors", "resize_factors"),
    (lambda s: s.op("SpaceToDepth", image(s), blocksize=2), "no_blocks", "no_blocks"),
    (lambda s: s.op("PRelu", conv(s, size=65), s.weight(8, 1, 1)), "prelu_size", ""),
    (lambda s: s.op("Reshape", s.input([256]), [2] * 8), "reshape_axes", "reshape_axes"),
    (lambda s: s.op("Relu", s.input([1, 5])), "lone_clamp", ""),
    (lambda s: s.op("Clip", conv(s), -2.0, 3.0), "clip_limits", ""),
    (lambda s: s.op("Exp", s.input([8])), "neutron_operator", ""),
    (lambda s: s.op("Gather", s.input([4, 8]), [-1]), "no_gather", "no_gather"),
]


@pytest.mark.parametrize(("make", "old", "new"), FORMS)
def test_each_published_limit(make, old, new):
    sketch = Sketch(0)
    node = sketch.model(make(sketch)).graph[-1]
    for version, expected in ((OLD, old), (NEW, new)):
        assert [each.rule.name for each in rules_of(neutron(version)).objections(node, "w8a8")] == expected.split()


def test_every_neutron_rule_has_a_form():
    for flow, column in ((OLD, 1), (NEW, 2)):
        names = {rule.name for rule in rules_of(neutron(flow)).rules}
        assert names - {form[column] for form in FORMS} <= {"centred_sides", "neutron_operator"}


@pytest.mark.parametrize(
    ("version", "is_new"), [("SDK_25_09", False), ("3.1.1", False), ("3.1.2", True), ("4.0", True)]
)
def test_the_converters_version_chooses_the_flow(version, is_new):
    assert neutron(version).has_new_flow == is_new


def built_for(make, target, folder):
    model = networks.saved(make, folder)
    places = [node.place for node in inlay.check(model, target=target).nodes]
    built = networks.build(model, target=target, precision=None)
    assert not built.placement.fallbacks
    assert built.sample.outputs[0].sqnr_db > 25
    return places, built, load(folder / "bundle/portable/model.tflite").operators


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@needs_micro
@pytest.mark.parametrize(("macs", "place", "channels"), [(4, "npu", 12), (8, "cpu", 16), (32, "cpu", 32)])
def test_num_macs_alone_changes_placement_and_padding_in_the_old_flow(macs, place, channels, tmp_path):
    def make(s):
        return s.op("Conv", pool(s, s.op("Relu", conv(s, 12))), s.weight(4, 12, 1, 1))

    places, built, operators = built_for(make, neutron(OLD, num_macs=macs), tmp_path)
    assert places == ["npu", "npu", place, "npu"]
    assert [(each.code, each.outputs[0].shape[-1]) for each in operators] == [
        ("CONV_2D", channels),
        ("MAX_POOL_2D", channels),
        ("CONV_2D", 4),
    ]
    added = channels - 12
    costs = {name: (cost.multiply_adds, cost.weights) for name, cost in built.repair_costs.items()}
    assert costs == ({"pad_channels": (added * (64 * 8 + 36 * 4), added * (8 + 4))} if added else {})


@pytest.mark.slow
@needs_micro
@pytest.mark.parametrize(("macs", "place", "layers"), [(8, "npu", 1), (16, "cpu", 2)])
def test_num_macs_alone_changes_placement_in_the_new_flow_which_pads_by_itself(macs, place, layers, tmp_path):
    """64 taps on 1,010 channels, rounded up to 1,016 or to 1,024, are either side of the limit."""

    def make(s):
        return s.op("Conv", image(s, 1010), s.weight(6, 1010, 8, 8))

    places, _, operators = built_for(make, neutron(NEW, num_macs=macs), tmp_path)
    assert (places, [each.code for each in operators].count("CONV_2D")) == ([place], layers)


@pytest.mark.slow
@needs_micro
@pytest.mark.parametrize("version", [OLD, NEW])
def test_the_repairs_leave_only_what_the_chip_runs(version, tmp_path):
    def make(s):
        y = s.op("Conv", s.input([1, 16, 20]), s.weight(16, 8, 3), group=2)
        y = s.op("BatchNormalization", y, s.weight(16, mean=1), s.weight(16), s.weight(16), s.weight(16) ** 2 + 1)
        y = s.op("Clip", s.op("Conv", y, s.weight(8, 16, 1)), 0.0, 6.0)
        return s.op("Div", s.op("Sigmoid", y), s.weight(8, 1, mean=3))

    places, _, operators = built_for(make, neutron(version), tmp_path)
    assert places == ["cpu", "cpu", "cpu", "npu", "npu", "cpu"]
    codes = [each.code for each in operators if each.code not in ("RESHAPE", "SLICE")]
    assert codes == ["CONV_2D", "CONV_2D", "CONCATENATION", "CONV_2D", "LOGISTIC", "MUL"]


@pytest.mark.slow
@needs_micro
def test_a_product_of_activations_gets_zero_points_of_0_on_neutron(tmp_path):
    def make(s):
        return s.op("MatMul", s.op("Softmax", s.input([2, 8, 8])), s.input([2, 8, 8], low=0, high=1))

    *_, operators = built_for(make, neutron(NEW), tmp_path)
    assert [tensor.zero_point.item() for tensor in operators[-1].inputs] == [0, 0]
    for_arm = networks.build(tmp_path / "model.onnx", target="imx93", precision=None).output
    verdict = inlay.check(f"{for_arm}/portable/model.tflite", target="imxrt700").nodes[-1]
    assert (verdict.place, verdict.rule) == ("cpu", "centred_sides")


@needs_micro
@pytest.mark.parametrize(("chip", "seed"), [("ethos-u55-128", 0), ("ethos-u85-256", 2)])
@pytest.mark.slow
def test_the_ethos_u_rules_agree_with_vela(chip, seed, tmp_path):
    """`scripts/vela_rules.py` does the same at length."""
    kinds = "ArgMax AveragePool Conv ConvTranspose DepthToSpace Div Gather MaxPool ReduceMean Resize Slice Sqrt pair"
    kinds += " SpaceToDepth"
    target, outcomes = inlay.Target.load(chip), []
    for model, samples in (instance(kind, seed + more) for kind in kinds.split() for more in (0, 1)):
        if file := written(model, samples, target, tmp_path, repaired=False):
            rules, vela = both_verdicts(file, target)
            assert set(rules) == set(vela), (describe(model), rules, vela)
            outcomes.append(bool(vela))
    assert min(outcomes.count(True), outcomes.count(False)) >= 3
