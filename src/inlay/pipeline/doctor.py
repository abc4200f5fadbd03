"""`inlay doctor`: what is installed, and what this machine can do. Each ability is tried, not assumed."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from inlay.errors import InlayError
from inlay.logs import vendor_log
from inlay.results import Ability, DoctorResult
from inlay.version import __version__

_PACKAGES = ("numpy", "onnx", "onnx-ir", "onnxruntime", "onnxruntime-qnn", "onnxruntime-genai", "tokenizers")
_MICRO_PACKAGES = ("ai-edge-litert", "ethos-u-vela")


def examine() -> DoctorResult:
    libc = " ".join(platform.libc_ver()).strip()
    machine = {
        "system": ", ".join(filter(None, (f"{platform.system()} {platform.machine()}", libc))),
        "python": f"{platform.python_version()} at {sys.executable}",
        "cores": str(os.cpu_count()),
        "free disk": f"{shutil.disk_usage(Path.cwd()).free / 1e9:,.1f} GB here",
    }
    packages = {"inlay": __version__, **{name: _version(name) for name in (*_PACKAGES, *_MICRO_PACKAGES)}}
    abilities: list[Ability] = []
    try:
        abilities.extend(_try_qualcomm())
        abilities.extend(_try_microcontrollers())
    except ImportError as error:  # A broken installation is what this command is for.
        abilities.append(Ability("run anything", False, f"{error}; reinstall Inlay"))
    return DoctorResult(machine, packages, tuple(abilities), str(vendor_log()))


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _try_qualcomm() -> Iterator[Ability]:
    import numpy as np
    import onnx_ir as ir

    from inlay.backends.onnx_session import open_on_cpu
    from inlay.backends.qnn import machine, provider
    from inlay.backends.qnn.compile import compiler_options
    from inlay.backends.qnn.jobs import Trial
    from inlay.backends.qnn.trial import try_graphs
    from inlay.graph.builder import GraphBuilder
    from inlay.targets import Hexagon, built_in_targets

    any_chip = next(each for each in built_in_targets() if isinstance(each, Hexagon))
    builder, x = GraphBuilder("doctor"), np.arange(-4, 4, dtype=np.float32)[None]
    encoding = builder.constant("scale", np.float32(1)), builder.constant("zero", np.uint8(128))

    def rounded(value: ir.Value) -> ir.Value:
        integers = builder.op("QuantizeLinear", f"{value.name}/integers", value, *encoding)
        return builder.op("DequantizeLinear", f"{value.name}/rounded", integers, *encoding)

    builder.output(rounded(builder.op("Abs", "y", rounded(builder.input("x", x.shape)))), x.shape)
    with tempfile.TemporaryDirectory(prefix="inlay-") as scratch:
        folder = Path(scratch)
        ir.save(builder.model(), folder / "tiny.onnx")
        np.savez(folder / "in.npz", x[None])
        (on_cpu,) = open_on_cpu(folder / "tiny.onnx").run({"x": x}).values()
        yield Ability("run on the reference CPU", np.array_equal(on_cpu, abs(x)), "tried with a tiny model")
        try:
            has_npu, has_gpu, chip = provider.has_hardware("npu"), provider.has_hardware("gpu"), machine.this_chip()
            can_run = has_npu or provider.has_emulator()
            trial = Trial(graph="tiny.onnx", inputs="in.npz" if can_run else None, outputs="out.npz")
            (outcome,) = try_graphs([trial], compiler_options("npu", chip or any_chip), folder)
        except InlayError as error:
            yield Ability("compile for Hexagon", False, f"{error.cause} Next: {error.next_step}")
            return
        compiles = not outcome.error and not outcome.refused
        tried = f"tried with a tiny model, QNN {provider.tool_versions()['qnn']}"
        yield Ability(
            "compile for Hexagon", compiles, tried if compiles else outcome.error or "a tiny model was refused"
        )
        is_right = compiles and can_run and np.allclose(dict(np.load(folder / "out.npz"))["arr_0"][0], abs(x))
    failed = "a tiny model failed; the log has the cause"
    if provider.has_emulator():
        yield Ability("emulate Hexagon", is_right, tried if is_right else failed)
    else:
        yield Ability("emulate Hexagon", False, "Qualcomm's emulator needs x86-64 Linux")
    name = chip.name if chip else machine.processor_name() or "this Snapdragon"
    yield Ability(
        "run on a Hexagon NPU",
        has_npu and is_right,
        (f"{tried}, on {name}" if is_right else failed) if has_npu else "there is none here",
    )
    yield Ability(
        "compile and run for an Adreno GPU", has_gpu, "found, and not tried" if has_gpu else "there is none here"
    )


def _try_microcontrollers() -> Iterator[Ability]:
    import numpy as np
    import onnx_ir as ir

    from inlay import progress
    from inlay.graph.builder import GraphBuilder
    from inlay.pipeline.build import build
    from inlay.targets import built_in_targets

    builder, x = GraphBuilder("doctor"), np.arange(-4, 4, dtype=np.float32)[None]
    builder.output(builder.op("Abs", "y", builder.input("x", x.shape)), x.shape)
    with tempfile.TemporaryDirectory(prefix="inlay-") as scratch, progress.silenced():
        model, samples = Path(scratch, "tiny.onnx"), Path(scratch, "x.npy")
        ir.save(builder.model(), model)
        np.save(samples, x)
        for family, name in (("ethos-u", "compile for Ethos-U"), ("neutron", "compile for Neutron")):
            chip = next(each for each in built_in_targets() if each.family == family)
            try:
                result = build(model, target=chip, calibration=samples, output=Path(scratch, family))
            except InlayError as error:
                yield Ability(name, False, f"{error.cause} Next: {error.next_step}")
            else:
                missing = "NXP's converter is not installed; the int8 file can still be written and run"
                yield Ability(name, result.compiled, "tried with a tiny model" if result.compiled else missing)
