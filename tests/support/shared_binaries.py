"""Bundles whose three graphs lie in one binary that x86 can load, and a seeded walk of opening and closing them.

x86 crashes on shared weights, but loads the partitions of one model from one binary. With a wrapper for each, the
provider's real sharing code runs. Every such bundle has the same graph names, as those of earlier releases have.
"""

import contextlib
import json
import random
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import inlay
from inlay.backends.qnn import execute, provider
from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.files import sha256

GRAPHS = "g0", "g1", "g2"
CHIP = inlay.Target.load("x-elite")
X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(4, 16)


def weights(seed):
    return np.random.default_rng(seed).normal(0, 0.3, (len(GRAPHS), 16, 16)).astype(np.float32)


def _model(nodes, first, last, initializers=()):
    edges = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, X.shape)] for name in (first, last)]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(helper.make_graph(nodes, "g", *edges, initializers), ir_version=10, opset_imports=opsets)


def make_bundle(folder, seed):
    folder.mkdir()
    constants = [numpy_helper.from_array(each, f"w{i}") for i, each in enumerate(weights(seed))]
    products = [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"y{i}"]) for i in range(3)]
    for i, name in enumerate(GRAPHS):
        onnx.save(_model([products[i]], f"x{i}", f"y{i}", [constants[i]]), folder / f"{name}.onnx")
    bundle = folder / "bundle"
    inlay.build([folder / f"{name}.onnx" for name in GRAPHS], target="x-elite", precision="fp16", output=bundle)

    on_cpu = [helper.make_node("Asinh", [f"y{i}"], [f"x{i + 1}"]) for i in range(2)]
    chain = [products[0], on_cpu[0], products[1], on_cpu[1], products[2]]
    onnx.save(_model(chain, "x0", "y2", constants), folder / "chain.onnx")
    settings = {"ep.context_enable": "1", "ep.context_embed_mode": "0", "ep.context_file_path": "npu.onnx"}
    options = provider.qnn_session_options(
        provider.provider_options("npu", CHIP), settings | dict.fromkeys(provider.NO_CPU_FALLBACK, "0")
    )
    with contextlib.chdir(folder):
        ort.InferenceSession("chain.onnx", options)

    for binary in bundle.glob("*.bin"):
        binary.unlink()
    (folder / "npu_qnn.bin").rename(bundle / "npu_qnn.bin")
    manifest = json.loads((bundle / "inlay.json").read_text())
    contexts = [node for node in onnx.load(folder / "npu.onnx").graph.node if node.op_type == "EPContext"]
    for name, node in zip(GRAPHS, contexts, strict=True):
        fields = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        fields |= {"main_context": 1, "ep_cache_context": "npu_qnn.bin"}
        own = helper.make_node("EPContext", node.input, node.output, node.name, domain=node.domain, **fields)
        onnx.save(_model([own], *node.input, *node.output), bundle / f"npu_{name}.onnx")
        manifest["components"][name]["stages"][0]["binary"] = "npu_qnn.bin"
    manifest["files"] = {
        name: file | {"bytes": (bundle / name).stat().st_size, "sha256": sha256(bundle / name)}
        for name, file in manifest["files"].items()
        if (bundle / name).exists()
    }
    del manifest["compiled"]["memory"]
    (bundle / "inlay.json").write_text(json.dumps(manifest))
    return bundle


def _whole(bundle, _random):
    session = inlay.Session(bundle, on="emulator")
    return dict.fromkeys(GRAPHS, session.run), session.close


def _some_graphs(bundle, random):
    loaded = loader_for(Bundle.open(bundle)).load("emulator", random.sample(GRAPHS, random.choice([1, 2])))
    in_any_order = random.sample(loaded.sessions, len(loaded.sessions))
    return {name: each.run for name, each in loaded.components.items()}, lambda: [each.close() for each in in_any_order]


def _failing_half_way(bundle, random):
    real, left = execute.HtpSession, random.choice([1, 2])

    def short_of_memory(*arguments, **options):
        nonlocal left
        left -= 1
        if left < 0:
            raise inlay.VendorError("no memory", "none")
        return real(*arguments, **options)

    with mock.patch.object(execute, "HtpSession", short_of_memory), contextlib.suppress(inlay.VendorError):
        inlay.Session(bundle, on="emulator")
    assert left < 0
    return {}, lambda: None


def _by_another_library(bundle, random):
    """It claims one graph, leaves the others parked, and may fail on what it left there before."""
    options = provider.qnn_session_options(provider.provider_options("npu", CHIP), provider.SHARE_CONTEXTS)
    options.log_severity_level = 4
    held = []
    with contextlib.suppress(Exception):
        held.append(ort.InferenceSession(bundle / f"npu_{random.choice(GRAPHS)}.onnx", options, enable_fallback=False))
    return {}, held.clear


def walk(bundles, seed, steps):
    """After each step, every open graph must give its own bundle's result. Bundle N was made with seed N."""
    chance = random.Random(seed)
    opened = []
    for _ in range(steps):
        if opened and chance.random() < 0.45:
            opened.pop(chance.randrange(len(opened)))[2]()
        else:
            which = chance.randrange(len(bundles))
            way = chance.choice([_whole, _some_graphs, _failing_half_way, _by_another_library])
            opened.append((which, *way(bundles[which], chance)))
        for which, runs, _ in opened:
            for name, run in runs.items():
                i = GRAPHS.index(name)
                np.testing.assert_allclose(run({f"x{i}": X})[f"y{i}"], X @ weights(which)[i], atol=0.02)


if __name__ == "__main__":
    if "--unguarded" in sys.argv:
        execute.Opener._discard_parked = lambda *_: None
    walk([Path(each) for each in sys.argv[1:3]], seed=0, steps=120)
