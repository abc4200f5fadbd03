"""NXP's converter, where it is installed: a chip's spec, and a compiled file."""

import json
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inlay import resources
from inlay.backends.neutron.spec import Neutron
from inlay.errors import InputError, VendorError
from inlay.files import scratch_folder
from inlay.tool import run_module

PACKAGE = "eiq_neutron_sdk"
INSTALL = f"install {PACKAGE} from NXP's own package index"
# The name of each earlier package is this, and then its version, such as SDK_25_09.
_EARLIER = "neutron_converter_"
_TOOL = "NXP's converter"


def _package() -> str | None:
    """The name of the newest converter that is installed."""
    names = {module.name for module in pkgutil.iter_modules()}
    if PACKAGE in names:
        return PACKAGE
    earlier = [name for name in names if name.startswith(_EARLIER)]
    return max(earlier, default=None)


def version() -> str | None:
    package = _package()
    if package is None:
        return None
    if package != PACKAGE:
        return package.removeprefix(_EARLIER)
    installed = resources.installed_version(PACKAGE)
    if installed is None:
        raise VendorError(f"{PACKAGE} is there, and does not say its version.", INSTALL)
    return installed


def _run(action: str, *arguments: object) -> bytes:
    package = _package()
    if package is None:
        raise VendorError(f"{_TOOL} is not installed.", INSTALL)
    with scratch_folder() as scratch:
        output = scratch / "output"
        run_module(_TOOL, "inlay.backends.neutron.worker", [package, action, output, *arguments], output.parent)
        if not output.is_file():
            raise VendorError(f"{_TOOL} stopped with no result.", "see its output in the log")
        return output.read_bytes()


def read_spec(names: Sequence[str]) -> dict[str, Any] | None:
    """The fields that the converter has for the first of these names that it knows."""
    spec: dict[str, Any] | None = json.loads(_run("spec", *names))
    if spec is None:
        return None
    return spec | {"converter_version": version()}


def compile_file(source: Path, destination: Path, target: Neutron, *, fetches_weights: bool) -> None:
    """Compile one int8 file. `fetches_weights` is for a model whose weights do not fit in SRAM."""
    spec = read_spec([target.name, *target.aliases])
    if spec is None:
        raise InputError(f'{_TOOL} has no chip "{target.name}".', 'add its name there to "aliases" in the target file')
    action = "fetch" if fetches_weights else "compile"
    destination.write_bytes(_run(action, spec["name"], source.absolute()))
