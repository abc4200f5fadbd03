"""The child process that loads NXP's converter. A bad name crashes that, and a failure exits the process.

python -m inlay.backends.neutron.worker PACKAGE spec OUT.json NAME...
python -m inlay.backends.neutron.worker PACKAGE compile|fetch OUT.tflite NAME IN.tflite
"""

import importlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# NXP's own back end for ExecuTorch never runs the converter with these, and its checks are the rules here.
_EXCLUDED_PASSES = "HoistSliceAboveTranspose,MergeTranspose"


def _module(package: str, name: str) -> Any:
    """A part of the converter, which is an attribute of its package or else a module in it."""
    attribute = getattr(importlib.import_module(package), name, None)
    if attribute is not None:
        return attribute
    return importlib.import_module(f"{package}.{name}")


def _converter(package: str) -> tuple[Any, Any]:
    """The converter's module and its function that compiles, which have other names after 3.2.2."""
    try:
        module = _module(package, "neutron_compiler")
        return module, module.compileModel
    except ImportError:
        module = _module(package, "neutron_converter")
        return module, module.convertModel


def _spec(name: str, target: Any) -> dict[str, object]:
    npu = getattr(target, "npu", target)
    return {
        "name": name,
        "variant": "Neutron-S" if npu.subsystem else "Neutron-C",
        "hw_version": {1: "N1", 2: "N3"}.get(int(npu.hwVersion), "N0"),
        "num_units": int(npu.numUnits),
        "num_pipes": int(npu.numPipes),
        "num_macs": int(npu.numMacs),
    }


def _first_known_spec(converter: Any, library: Any, names: Sequence[str]) -> dict[str, object] | None:
    for name in names:
        if library.isNeutronTarget(name):
            return _spec(name, converter.getNeutronTarget(name))
    return None


def main(package: str, action: str, output: str, *arguments: str) -> None:
    module, convert = _converter(package)
    library = _module(package, "neutron_library_utils")
    if action == "spec":
        spec = _first_known_spec(module, library, arguments)
        Path(output).write_text(json.dumps(spec), encoding="utf-8")
        return

    name, source = arguments
    context = module.CompilationContext()
    context.targetOpts = module.getNeutronTarget(name)
    context.compilationOpts.minNumOpsPerGraph = 1
    context.compilationOpts.excludeGraphPasses = _EXCLUDED_PASSES
    if action == "fetch":
        context.compilationOpts.fetchConstantsToSRAM = True
    # The converter takes and gives a file as a list of its bytes.
    compiled = convert(list(Path(source).read_bytes()), context)
    Path(output).write_bytes(bytes(compiled))


if __name__ == "__main__":
    main(*sys.argv[1:])
