"""The names that a new bundle gives its files. Readers take them from the manifest."""

import fnmatch
import re
from collections.abc import Collection
from typing import NamedTuple

MANIFEST = "inlay.json"
RECIPE = "recipe.toml"
PORTABLE = "portable/"
PORTABLE_DATA = f"{PORTABLE}weights.data"
# This holds a decoder's encodings, by which `verify` traces its loss.
QUANTIZATION = f"{PORTABLE}quantization.json"
# This holds the weights of the stages that stay on the CPU.
CPU_DATA = "cpu.data"
# This holds a decoder's embedding and RoPE tables.
TABLES_DATA = "prepare.data"
# This holds the built-in text and a decoder's predictions on it, from which speculative drafts start.
PREDICTIONS = "predictions.npz"

# A bundle's model has this name if there is no other.
ONLY_MODEL = "model"

_OTHER_NAMES = (
    f"{PORTABLE}*.onnx",
    f"{PORTABLE}*.tflite",
    f"{PORTABLE}*.weights.data",
    "*.cpu.data",
    "npu_*.onnx",
    "npu_*.tflite",
    "cpu_*.onnx",
    "part*_*.onnx",
    "*_qnn.bin",
    "prepare.onnx",
    "write.onnx",
    "genai_config.json",
    "dense.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_LONGEST_GRAPH_NAME = 60


class DataFiles(NamedTuple):
    """The files that hold a network's weights."""

    portable: str
    host: str


def data_files(model: str) -> DataFiles:
    """Each model has files of its own, so that one can be written again without the others."""
    if model == ONLY_MODEL:
        return DataFiles(PORTABLE_DATA, CPU_DATA)
    return DataFiles(f"{PORTABLE}{model}.weights.data", f"{model}.{CPU_DATA}")


def is_bundles_name(name: str) -> bool:
    """Whether a build gives a file this name, for a folder whose manifest is too damaged to say."""
    patterns = (MANIFEST, RECIPE, PORTABLE_DATA, QUANTIZATION, CPU_DATA, TABLES_DATA, PREDICTIONS, *_OTHER_NAMES)
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def graph_name(wanted: str, taken: Collection[str]) -> str:
    """A name like `wanted` that any file system can hold, and that is not `taken` even where case is ignored."""
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", wanted)[:_LONGEST_GRAPH_NAME] or "model"
    taken_in_lower_case = {name.lower() for name in taken}
    name = stem
    number = 1
    while name.lower() in taken_in_lower_case:
        number += 1
        name = f"{stem}-{number}"
    return name
