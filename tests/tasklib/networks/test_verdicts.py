"""The verdict: what earns it, what must not raise an alarm, and that the bundle remembers it."""

import json
import shutil
import warnings

import numpy as np
import onnx_ir as ir
import pytest

import inlay
from inlay.graph.closeness import sqnr_db
from inlay.pipeline.compile import compile_bundle
from inlay.pipeline.export import export
from inlay.quantize.compare import unmasked_values
from inlay.tasklib.networks import closing
from inlay.tasklib.networks.inputs import RangeWarning
from inlay.tasks.object_detection.queries import Queries
from tests.support import networks, tiny
from tests.support.commands import cli, cli_json
from tests.support.networks import (
    BEST_PLACE,
    build,
    first_sample,
    perceptron,
    saved,
    with_cpu_middle,
    with_dynamic_axes,
)
from tests.support.vendors import needs_emulator


def two_convs(s):
    y = s.op("Conv", s.input([1, 3, 16, 16], low=0, high=1), s.weight(8, 3, 3, 3), s.weight(8), pads=[1] * 4)
    return s.op("Conv", s.op("Relu", y), s.weight(4, 8, 1, 1))


def loudness(s):
    x = s.input([1, 64], low=-20_000, high=20_000)
    return s.op("Sqrt", s.op("ReduceMean", s.op("Mul", x, x), [1]))


def changed_samples(model, name, change):
    np.savez(path := model.with_name(f"{name}.npz"), x0=change(np.load(model.with_suffix(".npz"))["x0"]))
    return path


def stored_verdict(bundle):
    return json.loads((bundle / "inlay.json").read_text())["judgement"]["verdict"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    model = saved(two_convs, tmp_path_factory.mktemp("plain"))
    return model, build(model)


@pytest.mark.compiler
def test_plain_samples_earn_good(plain):
    model, built = plain
    assert (built.verdict, built.warnings, stored_verdict(model.with_name("bundle"))) == ("good", (), "good")
    assert inlay.verify(built.output).verdict == "good"


@pytest.mark.slow
def test_one_loud_sample_hides_no_other(tmp_path):
    model = saved(two_convs, tmp_path)
    loud = changed_samples(model, "loud", lambda x: x * np.where(np.arange(8) == 3, 255, 1).reshape(-1, 1, 1, 1, 1))
    narrow = build(model, calibration=loud, precision="w8a8")
    assert narrow.verdict == "wrong"
    assert "Sample 3 of loud.npz" in narrow.verdict_reason
    chosen = build(model, calibration=loud, precision="auto")
    assert chosen.verdict == "good"
    assert inlay.verify(chosen.output, input=loud, on=BEST_PLACE).outputs[0].worst_sample_db > 25


@pytest.mark.compiler
def test_samples_that_do_not_vary_prove_nothing(tmp_path):
    model = saved(two_convs, tmp_path)
    built = build(model, calibration=changed_samples(model, "zeros", np.zeros_like))
    assert built.verdict == "unchecked"
    assert "do not vary" in built.verdict_reason
    assert inlay.verify(built.output, input=model.with_suffix(".npz")).verdict == "wrong"


@pytest.mark.compiler
def test_an_input_beyond_its_calibration_is_named_once(plain, tmp_path):
    model, built = plain
    large = changed_samples(model, "bytes", lambda x: np.rint(x * 255))
    named = 'Input "x0" ranges from 0 to 255, and was calibrated from'
    (warning,) = cli_json("run", built.output, "--input", large, "--output", tmp_path / "out.npz")["warnings"]
    assert warning.startswith(named)
    with inlay.Session(built.output) as session, warnings.catch_warnings(record=True, action="always") as caught:
        for x in (*np.load(model.with_suffix(".npz"))["x0"] * 1.2, *np.load(large)["x0"]):
            session.run({"x0": x})
    assert [each.category for each in caught] == [RangeWarning]
    verified = inlay.verify(shutil.copytree(built.output, tmp_path / "copy"), input=large)
    assert (verified.verdict, named in verified.verdict_reason) == ("wrong", True)


@pytest.mark.slow
def test_what_the_chip_cannot_hold_is_an_error(tmp_path):
    model = saved(lambda s: [s.op("Relu", s.input([4])), s.op("Abs", s.input([4], np.int64))], tmp_path)
    with inlay.Session(build(model).output) as session:
        with pytest.raises(inlay.InputError, match='"x0" holds NaN'):
            session.run(first_sample(model) | {"x0": [0, np.nan, 0, 0]})
        with pytest.raises(inlay.InputError, match=r'"x1" reaches -4,294,967,296.*32 bits'):
            session.run(first_sample(model) | {"x1": [0, -(2**32), 0, 0]})


@pytest.mark.slow
def test_the_reference_narrows_int64(tmp_path):
    model = saved(lambda s: s.op("Mul", s.input([8], np.int64, 70_000, 90_000), 70_000), tmp_path)
    assert inlay.verify(build(model).output, on="cpu").verdict == "wrong"


@pytest.mark.slow
def test_the_reference_overflows_fp16(tmp_path):
    model = saved(loudness, tmp_path)
    built = build(model, calibration=None, precision="auto")
    assert built.verdict == "unchecked"
    for place in {"cpu", BEST_PLACE}:
        verified = inlay.verify(built.output, input=model.with_suffix(".npz"), min_sqnr=40, on=place)
        assert (verified.verdict, verified.passed) == ("wrong", False)
        assert verified.outputs[0].sqnr_db < 2
        assert min(verified.layers, key=lambda layer: layer.own_db).name == "Mul0"
    assert build(model, precision="auto").verdict == "good"


@pytest.mark.slow
def test_wrong_is_a_failure_and_is_remembered(tmp_path):
    model, bundle, app = saved(loudness, tmp_path), tmp_path / "bundle", tmp_path / "app"
    options = "--target", "x-elite", "--precision", "fp16", "--calibration", model.with_suffix(".npz")
    built = cli_json("build", model, *options, "-o", bundle, status=1)
    assert (built["verdict"], stored_verdict(bundle)) == ("wrong", "wrong")
    assert "fp16 ends at 65,504" in built["verdict_reason"]
    refused = cli("export", bundle, "-o", app, "--for", "device")
    assert (refused.returncode, "--force" in refused.stderr, app.exists()) == (2, True, False)
    assert "The verdict is wrong" in cli_json("export", bundle, "-o", app, "--for", "device", "--force")["warnings"][0]
    assert stored_verdict(app) == "wrong"
    assert export(bundle, tmp_path / "for-cpu", "cpu").files
    assert compile_bundle(bundle).verdict == "wrong"
    quiet = changed_samples(model, "one", lambda x: x[:1] / 20_000)
    assert inlay.verify(bundle, input=quiet).verdict == "wrong"


@pytest.mark.slow
@pytest.mark.parametrize("external_data", [None, "weights.bin"])
def test_a_changed_source_is_noticed(external_data, tmp_path):
    def save(seed):
        ir.save(ir.load(saved(perceptron, tmp_path, "drawn", seed)), model, external_data=external_data)

    model = tmp_path / "model.onnx"
    save(0)
    built = build(model, calibration=tmp_path / "drawn.npz")
    save(1)
    with pytest.raises(inlay.InputError, match="has changed since the bundle was built"):
        inlay.verify(built.output)


@pytest.mark.slow
def test_a_threshold_is_not_met_by_a_skipped_graph(tmp_path):
    model = with_dynamic_axes(saved(perceptron, tmp_path), "rows", 64)
    verified = inlay.verify(build(model, shape=["rows=4", "rows=5"]).output, min_sqnr=10)
    assert (verified.passed, verified.verdict) == (False, "unchecked")


def test_shapes_that_differ_are_not_equal():
    assert sqnr_db(np.ones((4, 1)), np.ones(4)) == sqnr_db(np.ones(0), np.ones(4)) == 0


@pytest.mark.slow
def test_the_models_own_outputs_are_judged_after_its_cpu_stages(tmp_path):
    def make(s):
        return s.op("Sin", s.op("Mul", s.input([64]), 3000.0))

    (tmp_path / "recipe.toml").write_text('[[nodes]]\nop = "Sin"\nplace = "cpu"')
    built = build(saved(make, tmp_path), recipe=tmp_path / "recipe.toml", precision="w8a8")
    assert (built.graphs[0].stages, built.verdict) == (("npu", "cpu"), "wrong")
    assert [score.name for score in build(saved(with_cpu_middle, tmp_path)).sample.outputs] == ["MatMul5_0"]


@pytest.mark.compiler
def test_a_near_tie_is_no_alarm(tmp_path):
    model = saved(lambda s: s.op("MatMul", s.input([1, 32]), s.weight(32, 2)), tmp_path, samples=16)
    samples = changed_samples(model, "tie", lambda x: x * np.where(np.arange(16) == 0, 1e-3, 1).reshape(-1, 1, 1))
    built = build(model, calibration=samples, precision="w8a8")
    with inlay.Session(built.output) as session:
        assert not next(iter(session.run({"x0": np.load(samples)["x0"][0]}).values())).any()  # 0 dB by itself
    assert built.verdict == "good"


@pytest.mark.slow
def test_masked_positions_are_left_out(tmp_path):
    def make(s):
        y = s.op("Sin", s.op("Mul", s.input([1, 8, 16]), s.op("Where", np.arange(8)[:, None] < 5, 0.2, 12.0)))
        mask = s.input([1, 8], np.int64)
        s.samples[name] = np.broadcast_to(np.arange(8) < 5, s.samples.pop(mask.name).shape)
        mask.name = name
        return [y, s.op("Abs", mask)]

    levels = {}
    for name in ("attention_mask", "token_types"):
        model = saved(make, tmp_path)
        built = build(model)
        padded = {**np.load(model.with_suffix(".npz"))}
        padded["x0"][:, :, 5:] *= 5  # as padding does not keep to the range of real tokens
        np.savez(tmp_path / "padded.npz", **padded)
        verified = inlay.verify(built.output, input=tmp_path / "padded.npz")
        first = verified.layers[0]
        levels[name] = verified.outputs[0].sqnr_db, first.output_db, first.own_db, first.sqnr_db
    assert min(levels["attention_mask"]) > 30 > 10 > max(levels["token_types"])


def test_only_a_few_boxes_of_idle_queries_are_noise():
    head = Queries(logits="logits", boxes="boxes", labels=("cat",), has_no_object=True)
    logits = np.tile(np.float32([0, 9]), (1, 100, 1))
    logits[0, 0] = 9, 0
    expected = {"logits": logits, "boxes": np.full((1, 100, 4), 0.5, np.float32)}

    def boxes_that_count(moved):
        boxes = expected["boxes"].copy()
        boxes[0, moved] = 0.9
        kept = head.without_noise(expected | {"boxes": boxes}, expected)["boxes"]
        return np.count_nonzero(kept[0, :, 0] != 0.5)

    assert [boxes_that_count(moved) for moved in ([3, 7], [0], range(1, 21))] == [0, 1, 15]


def test_a_mask_that_is_no_padding_hides_nothing():
    holes = np.ones((8, 8))
    holes[3:5, 3:5] = 0
    assert unmasked_values({"mask": holes}, (8, 8)).all()
    assert unmasked_values({"mask": np.tri(8)}, (8, 8)).sum() == 36


@pytest.mark.compiler
def test_the_layer_to_blame_is_found_by_the_outputs_worst_part(tmp_path):
    def make(s):
        x, y = s.input([1, 64], low=0, high=600), s.input([1, 64])
        boxes, scores = s.op("Mul", x, 1.1), s.op("Sin", s.op("Mul", y, 3.0))
        return s.op("Concat", boxes, scores, axis=1)

    model = saved(make, tmp_path)
    beyond = {**np.load(model.with_suffix(".npz"))}
    beyond["x1"] *= 2  # which only the scores read
    np.savez(tmp_path / "beyond.npz", **beyond)
    verified = inlay.verify(build(model).output, input=tmp_path / "beyond.npz")
    assert verified.layers[0].output_db == pytest.approx(verified.outputs[0].worst_sample_db, abs=3)
    assert verified.outputs[0].worst_sample_db < 10


@pytest.mark.slow
def test_a_made_up_sample_raises_no_alarm(tmp_path):
    def make(s):
        """Between 0 and 1, where made-up values lie, fp16 loses the input beside the offset."""
        return s.op("Sub", s.op("Add", s.input([64], low=500, high=900), 4096.0), 4096.0)

    model = saved(make, tmp_path)
    built = build(model, calibration=None, precision="fp16")
    assert built.sample.outputs[0].sqnr_db < 10
    assert built.verdict == "unchecked"
    assert inlay.verify(built.output, input=model.with_suffix(".npz"), on=BEST_PLACE).verdict == "good"


@pytest.mark.slow
@needs_emulator
def test_a_probability_near_zero_for_a_made_up_sample_is_no_fault_of_the_chip(tmp_path):
    model = saved(lambda s: s.op("Sigmoid", s.op("Sub", s.input([1, 4], low=0, high=16), 8.0)), tmp_path)
    built = build(model, calibration=None, precision="fp16")
    assert (built.verdict, built.warnings, built.sample.agrees) == ("unchecked", (), True)


@pytest.mark.slow
def test_noise_is_named_and_can_be_turned_off(tmp_path):
    def make(s):
        y = s.op("Relu", s.input([64]))
        return s.op("Add", y, s.op("Mul", s.op("RandomNormalLike", y), s.input([1], low=1, high=2)))

    model = saved(make, tmp_path, opset=21)
    noisy = build(model)
    assert (noisy.verdict, "random numbers" in noisy.verdict_reason) == ("unchecked", True)
    assert inlay.verify(noisy.output).verdict == "unchecked"
    quiet = build(model, set={"x1": 0}, calibration=changed_samples(model, "x", lambda x: x))
    assert (quiet.verdict, quiet.placement.fallbacks) == ("good", ())


@pytest.mark.slow
def test_a_language_model_gets_a_verdict_from_its_build_and_from_verify(built, bundle, tmp_path):
    assert built.verdict == "good"
    (tmp_path / "same.txt").write_text("a" * 200)
    assert inlay.verify(bundle, text=tmp_path / "same.txt", on="cpu").verdict == "unchecked"
    assert (inlay.verify(bundle, tokens=64, on="cpu").verdict, stored_verdict(bundle)) == ("good", "good")
    other = tiny.write_model(tmp_path / "other", seed=5)
    report = cli_json("verify", bundle, "--reference", other, "--tokens", 64, status=1)
    assert report["verdict"] == "wrong"
    assert report["verdict_reason"].endswith("Try --calibration text like your own.")  # It has 8 bits already.


@pytest.mark.slow
@needs_emulator
def test_a_model_too_large_for_the_emulator_is_judged_on_the_cpu_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(closing, "_MOST_FOR_AN_EMULATOR", 1)
    result = networks.build(networks.saved(networks.perceptron, tmp_path))
    assert (result.verdict, result.sample.ran_on) == ("good", "cpu")
    assert "emulator agrees" not in result.verdict_reason
    assert "so none ran" in result.warnings[0]
