"""The names that a new bundle gives its files. Readers take them from the manifest."""

from __future__ import annotations

from inlay.bundle.manifest import Graph, Part, Role

MANIFEST = "inlay.json"
GENAI_CONFIG = "genai_config.json"
PREPARE = "prepare.onnx"
PREPARE_DATA = "prepare.data"
WRITE = "write.onnx"
_PORTABLE = "portable/"
PORTABLE_DATA = f"{_PORTABLE}weights.data"


def part_files(index: int, *, single_graph: bool) -> Part:
    def graph(kind: str) -> Graph:
        return Graph(portable=f"{_PORTABLE}part{index}_{kind}.onnx", compiled=f"part{index}_{kind}.onnx")

    return Part(
        binary=f"part{index}_qnn.bin", prefill=graph("decode" if single_graph else "prefill"), decode=graph("decode")
    )


def role_of(name: str) -> Role:
    if name == GENAI_CONFIG:
        return "config"
    if name.startswith(_PORTABLE):
        return "portable"
    return "compiled" if name.startswith("part") else "host"
