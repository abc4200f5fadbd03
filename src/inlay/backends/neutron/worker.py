"""The child process that loads NXP's converter. A bad name crashes that, and a failure exits the process.

python -m inlay.backends.neutron.worker PACKAGE spec OUT.json NAME...
python -m inlay.backends.neutron.worker PACKAGE compile|fetch OUT.tflite NAME IN.tflite
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

# NXP's own back end for ExecuTorch never runs the converter with these, and its checks are the rules here.
_EXCLUDED_PASSES = "HoistSliceAboveTranspose,MergeTranspose"


def _module(package: str, name: str) -> Any:
    return getattr(importlib.import_module(package), name, None) or importlib.import_module(f"{package}.{name}")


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


def main(package: str, action: str, output: str, *others: str) -> None:
    (module, convert) = _converter(package)
    library = _module(package, "neutron_library_utils")
    if action == "spec":
        name = next(filter(library.isNeutronTarget, others), None)
        Path(output).write_text(json.dumps(name and _spec(name, module.getNeutronTarget(name))), encoding="utf-8")
        return
    name, source = others
    context = module.CompilationContext()
    context.targetOpts = module.getNeutronTarget(name)
    context.compilationOpts.minNumOpsPerGraph = 1
    context.compilationOpts.excludeGraphPasses = _EXCLUDED_PASSES
    if action == "fetch":
        context.compilationOpts.fetchConstantsToSRAM = True
    Path(output).write_bytes(bytes(convert(list(Path(source).read_bytes()), context)))


if __name__ == "__main__":
    main(*sys.argv[1:])
