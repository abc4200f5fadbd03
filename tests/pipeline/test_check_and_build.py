"""What `check` forecasts is what `build` does."""

import json

import numpy as np
import onnx_ir as ir
import pytest

import inlay
from inlay.pipeline.recipes import gather
from inlay.tasklib.choice import match_task
from tests.support import networks
from tests.support.networks import build, saved, with_dynamic_axes
from tests.support.places import CASES_FOLDER
from tests.support.vendors import needs_emulator, needs_micro

DATA = CASES_FOLDER.parent / "data"
FILES = [
    *(path for folder in ("", "more", "third", "verdicts") for path in sorted((CASES_FOLDER / folder).glob("*.*"))),
    *sorted(CASES_FOLDER.glob("third/*/*.tflite")),
    *(path for folder in ("field", "mlperf-tiny", "published") for path in sorted((DATA / folder).glob("*.*"))),
]
MODELS = [path for path in FILES if path.suffix in (".onnx", ".tflite")]


def on_the_cpu(placement):
    return sorted((node.name, node.rule) for node in placement.fallbacks)


def log_spectrum(floor):
    def make(s):
        audio = s.input([1, 1, 256])
        s.samples[audio.name] *= np.logspace(-4, 0, len(s.samples[audio.name]), dtype=np.float32)[:, None, None, None]
        parts = [s.op("Conv", audio, s.weight(8, 1, 32), strides=[16], pads=[0, 16]) for _ in range(2)]
        power = s.op("Add", *(s.op("Mul", part, part) for part in parts))
        return s.op("Conv", s.op("Log", s.op("Add", power, floor)), s.weight(8, 8, 3), s.weight(8))

    return make


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", ["qcs6490", "x-elite", pytest.param("ethos-u55-128", marks=needs_micro)])
def test_a_logarithm_s_front_end_stays_in_float_where_its_floor_is_tiny(target, tmp_path):
    model = saved(log_spectrum(1e-10), tmp_path)
    forecast = inlay.check(model, target=target).after_build
    built = build(model, target=target, precision="auto")
    assert on_the_cpu(forecast) == on_the_cpu(built.placement)
    assert [node.rule for node in built.placement.fallbacks] == ["log_range"] * 7
    assert (built.placement.partitions, forecast.depends_on_samples) == (1, ())
    assert networks.worst_sqnr(built, on="cpu") > 30


@pytest.mark.parametrize(("floor", "count"), [(1e-5, 7), (1.0, 0)])
def test_check_says_what_depends_on_samples_and_settles_it_with_them(floor, count, tmp_path):
    model = saved(log_spectrum(floor), tmp_path)
    without = inlay.check(model, target="qcs6490")
    assert (without.after_build.fallbacks, len(without.after_build.depends_on_samples)) == ((), 7)
    assert "depends on the samples" in without.warnings[0]
    settled = inlay.check(model, target="qcs6490", calibration=model.with_suffix(".npz"), require_npu=True)
    assert (len(settled.after_build.fallbacks), settled.after_build.depends_on_samples) == (count, ())
    assert (settled.passed, settled.warnings) == (not count, ())


def test_a_model_that_build_refuses_has_not_passed(tmp_path):
    model = saved(lambda s: s.op("Mystery", s.input([4]), domain="example.com"), tmp_path)
    declared = ir.load(model)
    declared.graph.outputs[0].dtype = ir.DataType.FLOAT
    ir.save(declared, model)
    result = inlay.check(model, target="x-elite", require_npu=True)
    with pytest.raises(inlay.InputError) as refused:
        build(model)
    assert (result.passed, result.after_build.refusal) == (False, refused.value.cause)


@needs_micro
@pytest.mark.compiler
def test_a_model_that_is_too_large_has_not_passed(tmp_path):
    small = inlay.Target.load("ethos-u55-128").model_copy(update={"flash_kb": 1})
    result = inlay.check(saved(networks.perceptron, tmp_path), target=small, require_npu=True)
    assert (result.passed, result.after_build.fallbacks) == (False, ())
    assert "`build` will refuse the model: It is too large" in result.warnings[0]


@pytest.mark.parametrize("layout", ["stacked", "batch", "files"])
def test_the_samples_give_an_open_input_its_shape(layout, tmp_path):
    model = with_dynamic_axes(saved(networks.small_cnn, tmp_path), "batch", 3, "height", "width")
    samples = np.ones((8, 1, 3, 10, 14), np.float32)
    data = tmp_path / "samples"
    data.mkdir()
    if layout == "files":
        for number, sample in enumerate(samples):
            np.save(data / f"{number}.npy", sample)
    else:
        data /= "all.npz"
        np.savez(data, x0=samples if layout == "stacked" else samples[:, 0])
    assert (
        "The samples gave the shapes x0=1,3,10,14,"
        in inlay.check(model, target="x-elite", calibration=data).warnings[0]
    )


def test_samples_of_several_shapes_give_none(tmp_path):
    model = with_dynamic_axes(saved(networks.small_cnn, tmp_path), 1, 3, "height", "width")
    (tmp_path / "samples").mkdir()
    for size in (10, 12):
        np.save(tmp_path / f"samples/{size}.npy", np.ones((1, 3, size, size), np.float32))
    with pytest.raises(inlay.InputError, match="needs fixed sizes"):
        inlay.check(model, target="x-elite", calibration=tmp_path / "samples")


@pytest.mark.compiler
def test_a_bundle_whose_samples_gave_its_shapes_is_verified_without_them(tmp_path):
    model = with_dynamic_axes(saved(networks.small_cnn, tmp_path), "batch", 3, "height", "width")
    built = build(model)
    moved = model.with_suffix(".npz").rename(tmp_path / "moved.npz")
    assert inlay.verify(built.output, input=moved, on="cpu").verdict == "good"


def options_for(model, folder):
    """What its README gives a file. One that has no samples gets made-up ones, which are as good for a placement."""
    cases = model.with_name("cases.json")
    case = json.loads(cases.read_text()).get(model.stem, {}) if cases.exists() else {}
    options = {"shape": case.get("shape"), "task": "tensors"}
    if model.stem.startswith("silero"):
        options["shape"] = {"input": (1, 576), "state": (2, 1, 128)}
    if model.parent.name == "two_signatures":
        options["signature"] = "decode"
    own = [path for path in (model.with_suffix(".npz"), model.with_name("samples.npz")) if path.exists()]
    if own:
        return options | {"calibration": own[0]}

    match = match_task(gather(None, model=model, **options))
    (component,) = match.task.tools().read(match.found, match.recipe).components
    random = np.random.default_rng(0)
    arrays = {}
    for spec in component.inputs:
        high = 256 if spec.dtype == "uint8" else 1
        arrays[spec.name] = (high * random.random((2, *spec.shape))).astype(spec.dtype)
    np.savez(folder / "samples.npz", **arrays)
    return options | {"calibration": folder / "samples.npz"}


@needs_emulator
@needs_micro
@pytest.mark.slow
@pytest.mark.skipif(not CASES_FOLDER.is_dir(), reason="there is no folder of cases; INLAY_CASES names one")
@pytest.mark.parametrize(("target", "precision"), [("qcs6490", "w8a16"), ("ethos-u55-128", "w8a8")])
@pytest.mark.parametrize("model", MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_over_every_case_and_published_file(model, target, precision, monkeypatch, tmp_path):
    monkeypatch.undo()  # In a deep recurrence, the two runtimes' rounding drifts further apart than other tests allow.
    options = options_for(model, tmp_path) | {"target": target, "precision": precision}
    forecast = inlay.check(model, **options).after_build
    try:
        built = inlay.build(model, output=tmp_path / "bundle", **options)
    except inlay.InputError as error:
        assert forecast.refusal, error.cause  # noqa: PT017
        return
    assert forecast.refusal is None
    assert (on_the_cpu(forecast), forecast.partitions) == (on_the_cpu(built.placement), built.placement.partitions)

    # With no samples, `check` may be wrong only where it has said so. A switch is fixed only by samples.
    if not any("chooses a branch" in warning or "gave the shapes" in warning for warning in built.warnings):
        blind = inlay.check(model, **options | {"calibration": None}).after_build
        assert blind.refusal is None
        if not blind.depends_on_samples:
            assert on_the_cpu(blind) == on_the_cpu(built.placement)
