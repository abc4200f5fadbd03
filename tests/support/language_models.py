"""Build and load tiny language models, at the lengths that most tests use."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir

import inlay
from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.tasklib.decoders.verify import load_for_scoring
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.settings import settings_of
from tests.support.folders import edit_json

CONTEXT, PREFILL = 64, 8


def build(model, output, **options):
    defaults = {"target": "snapdragon-x-elite", "context_length": CONTEXT, "prefill_length": PREFILL, "draft_length": 0}
    return inlay.build(model, output=output, **{**defaults, **options})


def random_tokens(count, seed=1):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def load_model(folder, on="cpu"):
    bundle = Bundle.open(folder)
    return static_model(settings_of(bundle), load_for_scoring(loader_for(bundle), on))


def with_weights_changed(built, folder, graph, change):
    """A copy of a GPU bundle, after `change` has had the stored fp16 weights of one graph, by name."""
    bundle = shutil.copytree(built.output, folder)
    weights = {}
    for name, value in ir.load(bundle / graph).graph.initializers.items():
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor) and tensor.dtype == ir.DataType.FLOAT16:
            path = Path(tensor.path)
            weights[name] = np.memmap(path, np.float16, "r+", tensor.offset, tuple(tensor.shape))
    change(weights)
    for array in weights.values():
        array.flush()
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    file = path.relative_to(bundle).as_posix()
    edit_json(bundle / "inlay.json", lambda manifest: manifest["files"][file].update(sha256=digest))
    return bundle
