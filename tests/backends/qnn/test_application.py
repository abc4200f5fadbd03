"""An export for a Snapdragon: one model for stock ONNX Runtime, a README whose lines run, and a self-test."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import inlay
from inlay.pipeline.export import export
from tests.support import published_models, tiny_whisper
from tests.support.applications import build_cpp, needs_cpp, readme_lines, run_cpp, stock_answers, stock_python
from tests.support.commands import cli, cli_json
from tests.support.folders import snapshot
from tests.support.hub import fetched
from tests.support.language_models import build as build_decoder
from tests.support.networks import build, first_sample, perceptron, saved, with_cpu_middle, with_dynamic_axes
from tests.support.places import CASES_FOLDER
from tests.support.task_graphs import assert_same_answer
from tests.support.vendors import needs_emulator

pytestmark = needs_emulator
LANGUAGES = ("python", "cpp", "csharp", "kotlin")


def exported(bundle, **options):
    return Path(export(bundle, Path(bundle).with_name("app"), "device", **options).output)


def assert_same_in_stock_python(app, bundle, inputs, scratch):
    with inlay.Session(bundle, on="emulator") as session:
        expected = list(session.run(inputs).values())
    inputs = {name: each.reshape(-1, each.shape[-1]) if each.ndim > 5 else each for name, each in inputs.items()}
    for ours, theirs in zip(stock_python(app, inputs, scratch / "stock"), expected, strict=True):
        np.testing.assert_array_equal(ours.reshape(theirs.shape), theirs)


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    """NPU, CPU and NPU stages, from a model with an exporter's remarks and a name that would be HTML."""
    model = saved(with_cpu_middle, tmp_path_factory.mktemp("private"), name="<img src=x>[a](b)")
    proto = onnx.load(model)
    for node in proto.graph.node:
        node.doc_string = f'File "{model.parent}/net.py", line 1'
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=node.doc_string)
    onnx.save(proto, model)
    bundle = Path(build(model).output)
    inlay.verify(bundle, input=model.with_suffix(".npz"))
    return model, bundle, exported(bundle)


@pytest.mark.compiler
def test_stock_onnx_runtime_opens_all_stages_in_one_call(staged, tmp_path):
    model, bundle, app = staged
    assert [node.op_type for node in onnx.load(app / "model.onnx").graph.node] == ["EPContext", "Asinh", "EPContext"]
    assert_same_in_stock_python(shutil.copytree(app, tmp_path / "moved"), bundle, first_sample(model), tmp_path)


@pytest.mark.compiler
def test_an_export_for_the_cpu_is_one_model_too(staged, tmp_path):
    model, bundle, _ = staged
    export(bundle, tmp_path / "cpu", "cpu")
    (ours,) = ort.InferenceSession(tmp_path / "cpu/model.onnx").run(None, first_sample(model))
    (original,) = ort.InferenceSession(model).run(None, first_sample(model))
    np.testing.assert_allclose(ours, original, atol=0.05 * np.abs(original).max())


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("purpose", ["device", "cpu"])
def test_an_export_holds_no_path_even_once_it_is_verified(staged, purpose, tmp_path):
    model, bundle, _ = staged
    app = Path(export(bundle, tmp_path / "app", purpose).output)
    place = "emulator" if purpose == "device" else "cpu"
    with pytest.raises(inlay.InputError, match="--reference"):
        inlay.verify(app, on=place)
    assert inlay.verify(app, reference=model, input=model.with_suffix(".npz"), on=place).verdict == "good"
    for folder in (model.parent, tmp_path):
        assert [name for name in snapshot(app) if folder.name.encode() in (app / name).read_bytes()] == []


@pytest.mark.compiler
def test_the_readme_has_the_edges_and_keeps_a_name_as_text(staged):
    readme = (staged[2] / "README.md").read_text()
    assert readme.startswith(r"# \<img src=x>\[a](b).onnx, for the NPU of snapdragon-x-elite")
    assert "float32 [4, 16], calibrated from" in readme
    assert "float32 [4, 8]" in readme
    assert all('"soc_model"' in readme_lines(staged[2], each) for each in LANGUAGES)
    assert "There is no task.onnx, as nothing says what the model's outputs mean." in readme


@pytest.mark.compiler
@pytest.mark.parametrize("language", LANGUAGES)
def test_each_language_turns_telemetry_off_and_shows_the_npu_its_libraries(staged, language):
    lines = readme_lines(staged[2], language)
    assert ("ORT_DISABLE_TELEMETRY" in lines, "ADSP_LIBRARY_PATH" in lines) == (True, True)


@pytest.mark.slow
def test_the_self_test_holds_the_users_data_only_if_they_ask(staged, tmp_path):
    model, bundle, app = staged
    (private,) = first_sample(model).values()

    def holds_it(folder):
        return any(path.read_bytes() == private.tobytes() for path in (folder / "selftest/data").iterdir())

    cli_json("export", bundle, "-o", tmp_path / "own", "--for", "device", "--sample", model.with_suffix(".npz"))
    assert (holds_it(app), holds_it(tmp_path / "own")) == (False, True)
    np.savez(tmp_path / "misfit.npz", x=np.zeros((1, 3, 5), np.float32))
    refused = cli("export", bundle, "-o", tmp_path / "none", "--for", "device", "--sample", tmp_path / "misfit.npz")
    assert (refused.returncode, "misfit.npz" in refused.stderr, (tmp_path / "none").exists()) == (2, True, False)


def six_axes_for_both(s):
    """An input and an output that the NPU holds as matrices, and that the CPU reads as they are."""
    x = s.input([2, 1, 2, 2, 4, 8])
    y = s.op("Relu", s.op("MatMul", x, s.weight(8, 8)))
    return [y, s.op("Asinh", y), s.op("Asinh", x)]


def with_a_branch(s):
    y = s.op("MatMul", s.input([4, 16]), s.weight(16, 16))
    return [y, s.op("NonZero", s.op("Greater", y, np.float32(0)))]


@pytest.mark.slow
@pytest.mark.parametrize("make", [six_axes_for_both, with_a_branch])
def test_awkward_edges_are_joined(make, tmp_path):
    model = saved(make, tmp_path)
    bundle = build(model).output
    assert_same_in_stock_python(exported(bundle), bundle, first_sample(model), tmp_path)


@pytest.mark.slow
def test_each_shape_has_its_model_and_the_self_test_leaves_shared_weights_to_a_device(tmp_path):
    model = with_dynamic_axes(saved(perceptron, tmp_path), "rows", 64)
    app = exported(build(model, shape=["rows=4", "rows=2"]).output)
    assert len(list(app.glob("model_*.onnx"))) == 2
    assert "shared_weights" in (app / "selftest/cases.txt").read_text()
    assert "ep.share_ep_contexts" in (app / "README.md").read_text()


@pytest.fixture(scope="module")
def self_test(staged, tmp_path_factory):
    return build_cpp(staged[2] / "selftest", tmp_path_factory.mktemp("cpp"))


@needs_cpp
@pytest.mark.slow
def test_the_readmes_cpp_opens_the_model(staged, tmp_path):
    app = staged[2]
    (tmp_path / "source").mkdir()
    shutil.copy(app / "selftest/CMakeLists.txt", tmp_path / "source")
    (tmp_path / "source/selftest.cpp").write_text(
        "#include <onnxruntime_cxx_api.h>\n#include <filesystem>\n"
        "int main(int, char** given) {\nstd::filesystem::path folder = given[1], provider = given[2];\n"
        f"{readme_lines(app, 'cpp')}return 40 + session.GetOutputCount();\n}}\n"
    )
    assert run_cpp(build_cpp(tmp_path / "source", tmp_path / "build"), app)[0] == 41


@needs_cpp
@pytest.mark.slow
def test_the_self_test_passes_and_fails_with_another_models_binary(staged, self_test, tmp_path):
    app = staged[2]
    status, said = run_cpp(self_test, app)
    assert (status, said.count("pass  "), said.count("identical")) == (0, 3, 3), said
    assert "emulator" in said
    other = exported(build(saved(with_cpu_middle, tmp_path, name=staged[0].stem, seed=5)).output)

    swapped = shutil.copytree(app, tmp_path / "swapped")
    shutil.copy(other / "npu_qnn.bin", swapped)
    assert run_cpp(self_test, swapped)[0] == 1
    # With its own wrappers the other binary loads, and only the values can tell.
    for path in (*other.glob("*.onnx"), *other.glob("*.bin")):
        shutil.copy(path, swapped)
    status, said = run_cpp(self_test, swapped)
    assert (status, "and needs 30" in said) == (1, True), said

    next((swapped / "selftest/data").iterdir()).write_bytes(b"cut")
    status, said = run_cpp(self_test, swapped)
    assert (status, "missing or damaged" in said) == (2, True), said


@needs_cpp
@pytest.mark.slow
def test_the_self_test_forbids_the_cpu(staged, self_test, tmp_path):
    app = shutil.copytree(staged[2], tmp_path / "app")
    (stage,) = app.glob("cpu_*.onnx")
    cases = app / "selftest/cases.txt"
    cases.write_text(f'{cases.read_text()}stage "{stage.name}"\n')
    status, said = run_cpp(self_test, app)
    assert (status, "fallback" in said) == (1, True), said


@needs_cpp
@pytest.mark.slow
def test_a_speech_models_self_test(self_test, tmp_path):
    tiny_whisper.write_model(tmp_path / "model")
    app = exported(inlay.build(tmp_path / "model", target="x-elite", output=tmp_path / "bundle").output)
    status, said = run_cpp(self_test, app)
    assert (status, "pass  model_encoder.onnx" in said, "pass  model_decoder.onnx" in said) == (0, True, True), said


@needs_cpp
@pytest.mark.slow
def test_a_decoders_self_test_and_readme(model, self_test, tmp_path):
    """At a prefill length of 1 the binary has one graph, so the emulator can load it."""
    app = exported(build_decoder(model, tmp_path / "bundle", prefill_length=1).output)
    status, said = run_cpp(self_test, app)
    assert (status, "pass  part0_decode.onnx" in said) == (0, True), said
    prompt, text = stock_python(app, {}, tmp_path / "stock", after="np.savez('outputs.npz', prompt, text)")
    assert str(prompt) == "<s>u:Hello there</s><s>a:"
    assert str(text)


@needs_cpp
@pytest.mark.slow
def test_a_detector_with_suppression(self_test, tmp_path):
    if not (model := CASES_FOLDER / "detector_nms.onnx").is_file():
        pytest.skip("there is no folder of cases; INLAY_CASES names one")
    bundle = build(model, output=tmp_path / "bundle").output
    app = exported(bundle)
    assert_same_in_stock_python(app, bundle, first_sample(model), tmp_path)
    status, said = run_cpp(self_test, app)
    assert (status, "pass  model.onnx" in said) == (0, True), said


@needs_cpp
@pytest.mark.slow
def test_a_hub_classifier_from_its_readme_alone(self_test, tmp_path):
    name = "timm/resnet18.a1_in1k"
    fetched(name, "config.json")
    photos = published_models.photos(tmp_path / "photos", 8)
    bundle = inlay.build(name, target="x-elite", calibration=photos, precision="w8a16", output=tmp_path / "b").output
    app = exported(bundle, force=True)
    readme = (app / "README.md").read_text()
    assert "shorter side of 235 with a bicubic filter; crop the centre to 224x224" in readme
    assert "multiply by 0.0039215686; subtract (0.485, 0.456, 0.406); divide by (0.229, 0.224, 0.225)" in readme

    photo = min(photos.iterdir())
    (outputs,) = stock_answers(app, [photo], tmp_path / "stock")
    (ran,) = cli_json("run", bundle, "--input", photo, "--on", "emulator")["results"]
    assert_same_answer(outputs, ran)
    status, said = run_cpp(self_test, app)
    assert (status, "pass  model.onnx" in said, "pass  task.onnx" in said) == (0, True, True), said
