"""A stand-in for NXP's converter, with the interface that ExecuTorch calls. It proves the calls, and no placement."""

import inspect
import os
from pathlib import Path
from types import SimpleNamespace

CHIPS = {"imxrt700": (False, 2, 16), "imxrt900": (False, 2, 32), "imx943": (True, 2, 16)}


def isNeutronTarget(name):  # noqa: N802
    return name in CHIPS


def getNeutronTarget(name):  # noqa: N802
    if name not in CHIPS:
        os.abort()
    subsystem, version, macs = CHIPS[name]
    return SimpleNamespace(
        npu=SimpleNamespace(subsystem=subsystem, hwVersion=version, numUnits=1, numPipes=8, numMacs=macs)
    )


def CompilationContext():  # noqa: N802
    return SimpleNamespace(compilationOpts=SimpleNamespace())


def convertModel(content, context):  # noqa: N802
    """It takes every operator but the last."""
    from inlay.tflite.flatbuffer import load, to_bytes
    from inlay.tflite.objects import Operator

    if os.environ.get("CONVERTER_CRASHES"):
        os.abort()
    assert isinstance(content, list)
    assert context.targetOpts.npu.numMacs
    assert context.compilationOpts.minNumOpsPerGraph == 1
    assert context.compilationOpts.excludeGraphPasses == "HoistSliceAboveTranspose,MergeTranspose"
    Path("in.tflite").write_bytes(bytes(content))
    file = load(Path("in.tflite"))
    file.operators[:-1] = [Operator("NeutronGraph", file.inputs, file.operators[-1].inputs[:1], is_custom=True)]
    return list(to_bytes(file))


def install(folder, monkeypatch, version="3.2.0"):
    package, metadata = folder / "eiq_neutron_sdk", folder / f"eiq_neutron_sdk-{version}.dist-info"
    for each in (package, metadata):
        each.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: eiq_neutron_sdk\nVersion: {version}\n")
    (package / "__init__.py").touch()
    for module in ("neutron_converter", "neutron_library_utils"):
        (package / f"{module}.py").write_text(Path(inspect.getfile(install)).read_text())
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
