"""Add the C files that firmware links to a device's export."""

from __future__ import annotations

from pathlib import Path

from inlay.bundle.layout import graph_name
from inlay.bundle.manifest import Manifest
from inlay.tflite import firmware
from inlay.tflite.flatbuffer import load


def write_firmware(folder: Path, manifest: Manifest) -> tuple[list[str], list[str]]:
    """The operators to register, and warnings."""
    symbols: list[str] = []
    operators: set[str] = set()
    for graph in manifest.network.graphs:
        path = folder / manifest.device_file(graph.npu_stages[0])
        symbols.append(graph_name(firmware.identifier(graph.name), symbols))
        symbol, file = symbols[-1].replace("-", "_"), load(path)
        (folder / f"{symbol}.c").write_bytes(firmware.source(symbol, path.read_bytes()).encode())
        (folder / f"{symbol}.h").write_bytes(firmware.header(symbol, file).encode())
        operators.update(firmware.operator_codes(file))
    warnings = [
        f"TensorFlow Lite Micro has no kernel for {code}; the firmware must bring one."
        for code in sorted(operators & firmware.NOT_IN_MICRO)
    ]
    if manifest.compiled is None:
        warnings.append("The bundle is not compiled, so firmware would run all of it on the CPU; see `inlay compile`.")
    return sorted(operators), warnings
