"""The names that a new bundle gives its files. Readers take them from the manifest."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection

from inlay.bundle.manifest import Graph, Part, Role

MANIFEST = "inlay.json"
GENAI_CONFIG = "genai_config.json"
RECIPE = "recipe.toml"
NETWORK_BINARY = "npu_qnn.bin"
CPU_DATA = "cpu.data"
PREPARE = "prepare.onnx"
PREPARE_DATA = "prepare.data"
WRITE = "write.onnx"
_PORTABLE = "portable/"
PORTABLE_DATA = f"{_PORTABLE}weights.data"
WINDOW_HEAD = f"{_PORTABLE}window_head.onnx"


def part_files(index: int, context: int | None, *, single_graph: bool) -> Part:
    """`context` is None for the longest."""

    def graph(kind: str) -> Graph:
        name = f"part{index}_{kind}{f'_{context}' if context else ''}.onnx"
        return Graph(portable=_PORTABLE + name, compiled=name)

    return Part(
        binary=f"part{index}_qnn.bin", prefill=graph("decode" if single_graph else "prefill"), decode=graph("decode")
    )


def graph_name(wanted: str, taken: Collection[str]) -> str:
    """One that any file system can hold, and that differs from the others even where case is ignored."""
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", wanted)[:60] or "model"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name.lower() not in map(str.lower, taken))


def stage_files(graph: str, index: int | None, *, on_npu: bool) -> Graph | str:
    """`index` is None for a graph that is one stage."""
    name = f"{graph}.onnx" if index is None else f"{graph}.{index}.onnx"
    return Graph(portable=f"{_PORTABLE}npu_{name}", compiled=f"npu_{name}") if on_npu else f"cpu_{name}"


def tflite_files(graph: str) -> Graph:
    return Graph(portable=f"{_PORTABLE}{graph}.tflite", compiled=f"npu_{graph}.tflite")


def role_of(name: str) -> Role:
    if name.endswith((".c", ".h")):
        return "firmware"
    if name in (GENAI_CONFIG, RECIPE):
        return "config"
    if name.startswith(_PORTABLE):
        return "portable"
    return "compiled" if name.startswith(("part", "npu_")) else "host"
