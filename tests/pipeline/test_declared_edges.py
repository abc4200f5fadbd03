"""Every kind of export declares the names, types and shapes that its files really take and give."""

import json
import re
import shutil

import onnx
import pytest

from inlay.pipeline.export import export
from tests.support.stored_bundles import STORED

LATEST = max(STORED.glob("format-*/tasks")).parent
NETWORKS = ["onnx-staged", "onnx-two-shapes", "tasks/speech", "tasks/text-embedding", "tasks/object-detection"]


def edges_of(values):
    edges = {}
    for value in values:
        tensor = value.type.tensor_type
        shape = [size.dim_value for size in tensor.shape.dim]
        edges[value.name] = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, shape
    return edges


def assert_declares_its_edges(app):
    """Returns the edges of each model's file, by side."""
    components = json.loads((app / "inlay.json").read_text())["components"]
    found = {}
    for name, component in components.items():
        file = "model.onnx" if len(components) == 1 else f"model_{name}.onnx"
        graph = onnx.load(app / file, load_external_data=False).graph
        found[file] = {"input": edges_of(graph.input), "output": edges_of(graph.output)}
        for side, edges in found[file].items():
            assert {tensor["name"]: (tensor["dtype"], tensor["shape"]) for tensor in component[f"{side}s"]} == edges
    return found


def edges_in_the_readme(app):
    found = {}
    for file, lines in re.findall(r"```text\n(\S+)\n(.*?)```", (app / "README.md").read_text(), re.DOTALL):
        found[file] = {"input": {}, "output": {}}
        for side, name, dtype, shape in re.findall(r'(input|output) +"(.*)" (\w+) (\[.*?\])', lines):
            found[file][side][name] = dtype, json.loads(shape)
    return found


@pytest.mark.parametrize("name", NETWORKS)
def test_the_manifest_and_the_readme_have_the_files_edges(name, tmp_path):
    bundle = shutil.copytree(LATEST / name, tmp_path / "bundle")
    export(bundle, tmp_path / "cpu", "cpu")
    assert_declares_its_edges(tmp_path / "cpu")
    export(bundle, tmp_path / "device", "device")
    assert edges_in_the_readme(tmp_path / "device") == assert_declares_its_edges(tmp_path / "device")


@pytest.mark.parametrize(("name", "purpose"), [("llm-npu-8-bits", "device"), ("llm-gpu", "cpu")])
def test_a_language_models_pipeline_names_the_files_edges(name, purpose, tmp_path):
    export(shutil.copytree(LATEST / name, tmp_path / "bundle"), tmp_path / "app", purpose)
    (pipeline,) = json.loads((tmp_path / "app/genai_config.json").read_text())["model"]["decoder"]["pipeline"]
    assert len(pipeline) > 2
    for step in pipeline.values():
        graph = onnx.load(tmp_path / "app" / step["filename"], load_external_data=False).graph
        assert (set(step["inputs"]), set(step["outputs"])) == (set(edges_of(graph.input)), set(edges_of(graph.output)))


def test_a_speech_bundle_that_declares_its_keys_as_rows_is_exported_with_their_true_shape(tmp_path):
    export(shutil.copytree(STORED / "format-2/tasks/speech", tmp_path / "bundle"), tmp_path / "app", "device")
    assert "their true shape is 1 x 2 x 16 x 12, with the positions last" in (tmp_path / "app/README.md").read_text()
