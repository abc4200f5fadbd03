"""Patterns of real models that one scale, fp16 or a branch would get wrong, at other sizes than the shared cases'."""

import numpy as np
import onnx
import pytest

import inlay
from inlay import resources
from tests.support.commands import cli, cli_json
from tests.support.networks import (
    BEST_PLACE,
    all_samples,
    build,
    first_sample,
    saved,
    small_cnn,
    with_dynamic_axes,
    worst_sqnr,
)


def outputs(built, model):
    with inlay.Session(built.output, on=BEST_PLACE) as session:
        return np.stack([next(iter(session.run(sample).values())) for sample in all_samples(model)])


def boxes_and_scores(s):
    boxes = s.op("Mul", s.input([1, 4, 30], low=0, high=1), 640.0)
    scores = s.op("Sigmoid", s.input([1, 3, 30], low=-5, high=-2))
    return s.op("Transpose", s.op("Concat", boxes, scores, axis=1), perm=[0, 2, 1])


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("target", "on_cpu"), [("x-elite", []), ("8cx-gen-3", ["Concat", "Transpose"])])
def test_joined_parts_keep_their_own_scales(target, on_cpu, tmp_path):
    built = build(saved(boxes_and_scores, tmp_path), target=target)
    assert [node.op for node in built.placement.fallbacks] == on_cpu
    assert worst_sqnr(built) > 50


@pytest.mark.slow
def test_a_quiet_part_that_is_lost_is_named(tmp_path):
    (tmp_path / "recipe.toml").write_text('[[nodes]]\nop = "Concat"\nprecision = "w8a8"')
    built = build(saved(boxes_and_scores, tmp_path), recipe=tmp_path / "recipe.toml")
    assert built.verdict == "wrong"
    assert 'the part from "Sigmoid1_0"' in built.verdict_reason


@pytest.mark.slow
def test_parts_that_are_taken_apart_again_keep_their_scales(tmp_path):
    model = saved(lambda s: s.op("Neg", s.op("Slice", boxes_and_scores(s), [4], [7], [2])), tmp_path)
    assert worst_sqnr(build(model)) > 50


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("precision", ["w8a8", "w8a16", "fp16"])
def test_whole_numbers_come_out_exactly(precision, tmp_path):
    def make(s):
        ids = s.op("Cast", s.input([1, 9], np.int64, 0, 900), to=onnx.TensorProto.FLOAT)
        return s.op("Concat", s.op("Sigmoid", s.input([1, 5])), ids, axis=1)

    model = saved(make, tmp_path)
    built = build(model, precision=precision)
    found = outputs(built, model)
    assert built.placement.fallbacks == ()
    assert np.array_equal(found[..., 5:], np.load(model.with_suffix(".npz"))["x0"])
    assert (found[..., :5] % 1).any()


@pytest.mark.slow
def test_the_cpu_reads_whole_numbers_exactly(tmp_path):
    def make(s):
        ends = s.op("CumSum", s.op("Floor", s.op("Cast", s.input([12], np.int64, 1, 4), to=onnx.TensorProto.FLOAT)), 0)
        return s.op("Less", np.arange(40, dtype=np.float32)[:, None], ends)

    (tmp_path / "recipe.toml").write_text('[[nodes]]\nop = "Less"\nplace = "cpu"')
    assert worst_sqnr(build(saved(make, tmp_path), precision="fp16", recipe=tmp_path / "recipe.toml")) == 200


@pytest.mark.slow
def test_what_is_rounded_into_a_size_stays_in_float(tmp_path):
    def make(s):
        features = s.op("MatMul", s.input([6, 16]), s.weight(16, 16))
        frames = s.op("ReduceSum", s.op("Ceil", s.op("Exp", s.op("MatMul", features, s.weight(16, 1, spread=0.1)))))
        steps = s.op("Range", 0.0, s.op("Squeeze", frames), 1.0)
        return s.op("Mul", s.op("Reshape", steps, [-1, 1, 1]), features)

    built = build(saved(make, tmp_path), precision="w8a8")
    kept = [node.op for node in built.placement.fallbacks if node.rule == "decides_a_size"]
    assert (kept, built.graphs[0].stages) == (["MatMul", "Exp", "Ceil", "ReduceSum", "Squeeze"], ("npu", "cpu"))


@pytest.mark.slow
def test_a_norm_over_the_channels_does_not_overflow(tmp_path):
    def make(s):
        x = s.input([1, 12, 20], low=-900, high=900)
        return s.op("Div", x, s.op("Sqrt", s.op("Add", s.op("ReduceMean", s.op("Mul", x, x), [1]), 1e-6)))

    assert worst_sqnr(build(saved(make, tmp_path), precision="fp16")) > 50


@pytest.mark.slow
def test_quiet_magnitudes_survive_beside_loud_ones(tmp_path):
    def make(s):
        gains = np.geomspace(0.01, 20, 24, dtype=np.float32)
        real, imaginary = (s.op("Mul", s.input([5, 24], low=0.5, high=1), gains) for _ in range(2))
        return s.op("Log", s.op("Sqrt", s.op("Add", s.op("Mul", real, real), s.op("Pow", imaginary, 2.0))))

    assert worst_sqnr(build(saved(make, tmp_path))) > 40


SWITCHED = """
<ir_version: 8, opset_import: ["": 17]>
switched (float[1, length] x, int64 rate) => (float[1, 8] y) {
    wide = Constant<value = int64 {16000}>()
    is_wide = Equal(rate, wide)
    y = If(is_wide) <
        then_branch = wide () => (float[1, 8] a) { a = Tanh(x) },
        else_branch = narrow () => (float[1, 8] b) { b = Concat<axis = 1>(x, x) }
    >
}
"""


def switched(folder, rates):
    onnx.save(onnx.parser.parse_model(SWITCHED), folder / "model.onnx")
    np.savez(folder / "model.npz", x=np.random.default_rng(0).normal(size=(8, 1, 8)), rate=np.resize(rates, 8))
    return folder / "model.onnx"


@pytest.mark.compiler
def test_an_input_that_only_chooses_a_branch_is_fixed(tmp_path):
    model = switched(tmp_path, [16000])
    built = build(model, shape="x=1,8")
    assert (built.verdict, built.placement.fallbacks, list(built.graphs[0].inputs)) == ("good", (), ["x"])
    assert '"rate" at 16000' in built.warnings[0]
    assert inlay.verify(built.output).layers[0].op == "Tanh"
    assert inlay.build(recipe=tmp_path / "bundle/recipe.toml", output=tmp_path / "again").warnings == ()
    sample = first_sample(model)
    with inlay.Session(built.output) as session:
        assert np.array_equal(session.run(sample)["y"], session.run({"x": sample["x"]})["y"])
        with pytest.raises(inlay.InputError, match=r'"rate".*\[8000\].*fixed at \[16000\]'):
            session.run(sample | {"rate": 8000})


@pytest.mark.slow
def test_set_fixes_an_input_with_no_samples(tmp_path):
    options = switched(tmp_path, [0]), "--target", "x-elite", "--shape", "x=1,4"
    assert "--set rate=VALUE" in cli_json("check", *options)["warnings"][0]
    assert cli_json("check", *options, "--set", "rate=8000")["after_build"]["fallbacks"] == []
    assert cli_json("build", *options, "--set", "rate=8000", "-o", tmp_path / "bundle")["placement"]["cpu_nodes"] == 0


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["rate"], "does not set an input"),
        (["rate=fast"], "does not set an input"),
        (["rate=nan"], "does not set an input"),
        (["speed=1"], r'"speed", which is no input.\n.*"x", "rate"'),
        (["rate=0.5"], "cannot hold 0.5"),
        (["rate=1,2"], "gives it 2 numbers"),
        (["rate=1", "x=0"], "leaves nothing to run"),
    ],
)
def test_a_bad_value_for_set(texts, message, tmp_path):
    with pytest.raises(inlay.InputError, match=message):
        inlay.check(switched(tmp_path, [0]), target="x-elite", shape="x=1,8", set=texts)


def of_varying_length(s):
    rows = s.op("MatMul", s.input([6, 8]), s.weight(8, 8))
    kept = s.op("Compress", rows, s.input([6], np.bool_), axis=0)
    return s.op("MatMul", s.op("Tanh", kept), s.weight(8, 4))


@pytest.mark.slow
def test_a_share_that_leaves_out_nodes_says_so(tmp_path):
    model = saved(of_varying_length, tmp_path)
    result = inlay.check(model, target="x-elite")
    assert (result.unsized_nodes, result.after_build.unsized_nodes) == (1, 1)
    assert result.after_build.npu_share < 1
    assert "at most: the work of 1 node on the CPU is unknown" in cli("check", model, "--target", "x-elite").stdout


@pytest.mark.slow
def test_a_cut_gives_a_shape_to_a_tensor_that_has_none(tmp_path):
    def built(shapes):
        (tmp_path / "recipe.toml").write_text(f'[cut]\ninputs = "Compress1_0"\n{shapes}')
        return build(model, recipe=tmp_path / "recipe.toml", calibration=None, precision="fp16")

    model = saved(of_varying_length, tmp_path)
    with pytest.raises(inlay.InputError, match=r"has no fixed shape.*\n.*shapes ="):
        built("")
    with pytest.raises(inlay.InputError, match=r"which \[3, 9\] does not fit"):
        built("shapes = { Compress1_0 = [3, 9] }")
    tail = built("shapes = { Compress1_0 = [3, 8] }")
    assert (tail.graphs[0].inputs, tail.graphs[0].stages) == ({"Compress1_0": (3, 8)}, ("npu",))
    assert worst_sqnr(tail) > 50


@pytest.mark.slow
def test_a_build_that_cannot_fit_in_memory_says_so_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "free_memory", lambda **_: 2**30)
    model = with_dynamic_axes(saved(small_cnn, tmp_path), "batch", 3, 16, 16)
    with pytest.raises(inlay.InputError, match=r"needs about .* GiB of memory.*\n.*smaller --shape"):
        build(model, shape="batch=100000")
