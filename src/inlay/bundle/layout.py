"""The names that a new bundle gives its files. Readers take them from the manifest."""

import fnmatch
import itertools
import re
from collections.abc import Collection

MANIFEST = "inlay.json"
RECIPE = "recipe.toml"
PORTABLE = "portable/"
PORTABLE_DATA = f"{PORTABLE}weights.data"
QUANTIZATION = f"{PORTABLE}quantization.json"  # a decoder's encodings, by which `verify` traces its loss
CPU_DATA = "cpu.data"  # the weights of stages that stay on the CPU
TABLES_DATA = "prepare.data"  # a decoder's embedding and RoPE tables
PREDICTIONS = "predictions.npz"  # the built-in text and a decoder's predictions on it, from which drafts start

_OTHER_NAMES = (
    *(PORTABLE + "*.onnx", PORTABLE + "*.tflite", "npu_*.onnx", "npu_*.tflite", "cpu_*.onnx", "part*_*.onnx"),
    *("*_qnn.bin", "prepare.onnx", "write.onnx", "genai_config.json", "dense.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)


def is_bundles_name(name: str) -> bool:
    """Whether a build gives a file this name, for a folder whose manifest can no longer say."""
    patterns = (MANIFEST, RECIPE, PORTABLE_DATA, QUANTIZATION, CPU_DATA, TABLES_DATA, PREDICTIONS, *_OTHER_NAMES)
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def graph_name(wanted: str, taken: Collection[str]) -> str:
    """A name like `wanted` that any file system can hold, and that is not `taken` even where case is ignored."""
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", wanted)[:60] or "model"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name.lower() not in map(str.lower, taken))
