"""`inlay doctor`: what is installed, and what this machine can do. Each ability is tried, not assumed."""

import platform
import shutil
import sys
from pathlib import Path
from typing import Any

from inlay import progress, resources
from inlay.files import scratch_folder
from inlay.logs import vendor_log
from inlay.results import Ability, DoctorResult
from inlay.version import __version__

_PACKAGES = ("numpy", "onnx", "onnx-ir", "onnxruntime", "onnxruntime-genai", "tokenizers")
# These come with the `torch` and `heic` extras. Each backend names its own.
_EXTRAS = ("torch", "transformers", "timm", "sentence-transformers", "pillow-heif")


def examine() -> DoctorResult:
    system = f"{platform.system()} {platform.machine()}"
    libc = " ".join(platform.libc_ver()).strip()
    if libc:
        system += f", {libc}"
    machine = {
        "system": system,
        "python": f"{platform.python_version()} at {sys.executable}",
        "cores": str(resources.cores()),
        "free disk": f"{shutil.disk_usage(Path.cwd()).free / 1e9:,.1f} GB here",
    }
    names = [*_PACKAGES, *_EXTRAS]
    abilities: list[Ability] = []
    try:
        from inlay.backends.registry import backends

        for backend in backends():
            names += backend.packages
        abilities.append(_try_the_cpu())
        for backend in backends():
            abilities.extend(backend.toolchain(backend.chips[0]).abilities(_build_tiny))
    except ImportError as error:  # A broken installation is what this command is for, so it imports its work late.
        abilities.append(Ability("run anything", False, f"{error}; reinstall Inlay"))
    packages: dict[str, str | None] = {"inlay": __version__}
    for name in names:
        packages[name] = resources.installed_version(name)
    return DoctorResult(machine, packages, tuple(abilities), str(vendor_log()))


def _try_the_cpu() -> Ability:
    from inlay.graph.builder import tiny_model
    from inlay.graph.cpu import CpuModel

    model, x = tiny_model()
    is_right = (CpuModel(model).run({"x": x})["y"] == abs(x)).all()
    return Ability("run on the reference CPU", bool(is_right), "tried with a tiny model")


def _build_tiny(chip: Any) -> Any:
    import numpy as np
    import onnx_ir as ir

    from inlay.graph.builder import tiny_model
    from inlay.pipeline.build import build

    model, x = tiny_model()
    with scratch_folder() as folder, progress.silenced():
        ir.save(model, folder / "tiny.onnx")
        np.save(folder / "x.npy", x)
        return build(folder / "tiny.onnx", target=chip, calibration=folder / "x.npy", output=folder / "bundle")
