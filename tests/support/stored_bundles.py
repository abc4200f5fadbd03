"""Tiny bundles of each kind, as a release wrote them, and what they computed then.

    python -m tests.support.stored_bundles    writes tests/stored/format-N, for the format that this checkout writes

Run it once, when a format is released. The bundles of an earlier format are never written again.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import inlay
from tests.support import networks, tflite_files, tiny
from tests.support.commands import cli_json
from tests.support.language_models import build
from tests.support.places import ROOT

STORED = ROOT / "tests/stored"
SMALL_LLM = tiny.config(hidden_size=32, intermediate_size=32, num_attention_heads=2, num_key_value_heads=1)
# The source of each bundle that holds a network. Its samples lie beside it.
NETWORKS = {
    "onnx-staged": "staged.onnx",
    "onnx-two-shapes": "rows.onnx",
    "onnx-for-device": "dense.onnx",
    "ethos-u": "classifier.tflite",
    "ethos-u-for-device": "classifier.tflite",
    "neutron": "classifier.tflite",
}
LANGUAGE_MODELS = ("llm-npu-8-bits", "llm-npu-4-bits", "llm-gpu", "llm-for-cpu")
# These exports have no portable graphs. One runs on the emulator, and the other only on a board.
PLACES = {"onnx-for-device": "emulator", "ethos-u-for-device": None}


def results(folder, name):
    """What the stored bundle `name` computes: greedy tokens, or its outputs for the first sample."""
    has_drafts = (folder / name / "predictions.npz").exists()
    with inlay.Session(folder / name, on=PLACES.get(name, "cpu"), drafts=has_drafts) as session:
        if name in LANGUAGE_MODELS:
            answer = session.generate("Hello there, how are you?", max_tokens=8)
            "".join(answer)
            return {name: np.array(answer.tokens)}
        outputs = session.run(networks.first_sample(folder / "sources" / NETWORKS[name]))
    return {f"{name} {output}": array for output, array in outputs.items()}


def _write_bundles(folder):
    sources = folder / "sources"
    llm = tiny.write_model(sources / "llm", SMALL_LLM)
    build(llm, folder / "llm-npu-8-bits", context_length=[32, 64], draft_length=4)
    build(llm, folder / "llm-npu-4-bits", precision="w4a16", prefill_length=1)
    build(llm, folder / "llm-gpu", backend="gpu", precision="w4a16")
    inlay.verify(folder / "llm-npu-8-bits", tokens=40, on="cpu")
    cli_json("export", folder / "llm-gpu", "-o", folder / "llm-for-cpu", "--for", "cpu")

    networks.build(networks.saved(networks.with_cpu_middle, sources, "staged"), output=folder / "onnx-staged")
    inlay.verify(folder / "onnx-staged", on="cpu")
    rows = networks.with_dynamic_axes(networks.saved(networks.perceptron, sources, "rows"), "rows", 64)
    inlay.build(rows, target="x-elite", shape=["rows=4", "rows=1"], output=folder / "onnx-two-shapes")
    dense = networks.build(networks.saved(networks.perceptron, sources, "dense"), output=folder / "unexported")
    cli_json("export", dense.output, "-o", folder / "onnx-for-device", "--for", "device")
    shutil.rmtree(dense.output)

    classifier = tflite_files.saved(tflite_files.classifier, sources, "classifier")
    for name, target in (("ethos-u", "ethos-u55-128"), ("neutron", "imxrt700")):
        networks.build(classifier, target=target, precision=None, output=folder / name)
    cli_json("export", folder / "ethos-u", "-o", folder / "ethos-u-for-device", "--for", "device")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        _write_bundles(folder)
        runnable = [name for name in (*LANGUAGE_MODELS, *NETWORKS) if PLACES.get(name, "cpu")]
        np.savez(folder / "expected.npz", **{k: v for name in runnable for k, v in results(folder, name).items()})
        for path in (*folder.glob("*/inlay.json"), *folder.glob("*/recipe.toml")):
            path.write_text(path.read_text().replace(str(folder / "sources"), "/models"))
        version = json.loads((folder / "neutron/inlay.json").read_text())["format"]
        shutil.copytree(folder, STORED / f"format-{version}")


if __name__ == "__main__":
    main()
