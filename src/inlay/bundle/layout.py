"""The names that a new bundle gives its files. Readers take them from the manifest."""

from __future__ import annotations

from inlay.bundle.manifest import Graph, Part, Role

MANIFEST = "inlay.json"
PREPARE = "prepare.onnx"
PREPARE_DATA = "prepare.data"
WRITE = "write.onnx"
_PORTABLE = "portable/"
PORTABLE_DATA = f"{_PORTABLE}weights.data"


def part_files(index: int) -> Part:
    def graph(kind: str) -> Graph:
        return Graph(portable=f"{_PORTABLE}part{index}_{kind}.onnx", compiled=f"part{index}_{kind}.onnx")

    return Part(binary=f"part{index}_qnn.bin", prefill=graph("prefill"), decode=graph("decode"))


def role_of(name: str) -> Role:
    if name.startswith(_PORTABLE):
        return "portable"
    return "compiled" if name.startswith("part") else "host"
