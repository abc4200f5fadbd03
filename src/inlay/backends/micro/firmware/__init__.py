"""The firmware kit: a TFLite file as C, a header with all that firmware must know of it, and a test for the board.

No name from the model goes into it but as letters and digits.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2

from inlay.backends.handover import Handover
from inlay.backends.loader import Loader
from inlay.backends.micro.firmware.header import HeaderEdge, edges_of, registrations, safe_in_a_comment
from inlay.backends.micro.firmware.vector import BoardVector, vector_for
from inlay.backends.micro.linked_file import load_for_the_cpu
from inlay.backends.tflite_runtimes.session import TFLM, MissingKernelError, RunError
from inlay.bundle import layout
from inlay.bundle.manifest import Manifest, StoredComponent
from inlay.bundle.pending import PendingBundle
from inlay.load.samples.dataset import Sample
from inlay.tflite.arena import estimated_arena
from inlay.tflite.flatbuffer import load
from inlay.tflite.objects import Flatbuffer
from inlay.tflite.schema import ALIGNMENT
from inlay.tflite.state import count_variables
from inlay.tflite.tflm_kernels import what_is_lacking

_BYTES_A_LINE = 16
_KIBIBYTE = 1024
# A driver cleans and invalidates the data cache from the arena's start, which must therefore begin a line of it.
_ARENA_ALIGNMENT = 32


@dataclass(frozen=True)
class KitModel:
    symbol: str
    device_file: str
    edges: list[HeaderEdge]
    has_state: bool
    fast_memory_bytes: int
    # This is None if nothing here can run the model.
    vector: BoardVector | None


@dataclass(frozen=True)
class Kit:
    models: list[KitModel]
    # The firmware must register these operators.
    operators: list[str]
    warnings: list[str]


def write_kit(
    pending: PendingBundle,
    manifest: Manifest,
    handover: Handover,
    source: Loader,
    npu_registration: Mapping[str, str],
    fast_memory_bytes: Callable[[Flatbuffer], int],
) -> Kit:
    """Add each component's files."""
    samples = {}
    for trial in handover.trials():
        for name in trial.components:
            samples[name] = trial.inputs

    taken_names: list[str] = []
    models = []
    operators: set[str] = set()
    warnings = []
    for name, component in manifest.components.items():
        device_file = manifest.device_file(component.stages[0])
        path = pending.folder / device_file
        if manifest.compiled:
            file = load(path)
            content = path.read_bytes()
        else:
            file, content = load_for_the_cpu(path)
        unique_name = layout.graph_name(_identifier(name), taken_names)
        taken_names.append(unique_name)
        symbol = unique_name.replace("-", "_")

        templates = {f"{symbol}.c": "model.c.jinja", f"{symbol}.h": "model.h.jinja"}
        vector = None
        try:
            vector = _test_vector(source, name, samples)
            templates[f"{symbol}_test.cc"] = "test.cc.jinja"
        except (MissingKernelError, RunError) as error:
            warnings.append(f"The kit has no test of {name}: {error.cause}")
        edges = edges_of(file, component, handover.photos)
        model = KitModel(symbol, device_file, edges, bool(component.state), fast_memory_bytes(file), vector)
        models.append(model)

        calls, own_operators = registrations(file, npu_registration)
        values = {
            **vars(model),
            "macro": symbol.upper(),
            "content": content,
            "alignment": ALIGNMENT,
            "arena": _arena_bytes(component, file),
            "arena_alignment": _ARENA_ALIGNMENT,
            "is_measured": bool(component.estimate and component.estimate.arena_measured),
            "variables": count_variables(file),
            "calls": calls,
            "own_operators": own_operators,
        }
        for file_name, template in templates.items():
            pending.add(file_name, "firmware").write_bytes(render(__name__, template, values))

        for kernel in _missing_kernels(file, own_operators):
            warnings.append(f"{TFLM} has no kernel for {kernel}; the firmware must bring one.")
        for operator in file.all_operators():
            operators.add(operator.code)
    return Kit(models, sorted(operators), warnings)


def _identifier(name: str) -> str:
    """A name for C, which starts with a letter."""
    identifier = re.sub(r"[^A-Za-z0-9]", "_", name)
    if re.match(r"[^A-Za-z]", identifier):
        identifier = f"m{identifier}"
    return f"{identifier}_model"


def _arena_bytes(component: StoredComponent, file: Flatbuffer) -> int:
    """The arena's size in whole kibibytes, with room to align its start."""
    if component.estimate and component.estimate.arena_bytes:
        needed = component.estimate.arena_bytes
    else:
        needed = estimated_arena(file)
    return math.ceil((needed + ALIGNMENT) / _KIBIBYTE) * _KIBIBYTE


def _test_vector(source: Loader, name: str, samples: Mapping[str, Sample]) -> BoardVector:
    if not source.manifest.size("portable"):
        raise MissingKernelError("the bundle has no int8 file to take its outputs from.", "")
    return vector_for(source.bundle, name, samples[name])


def _missing_kernels(file: Flatbuffer, own_operators: list[str]) -> list[str]:
    missing = list(own_operators)
    for operator in file.all_operators():
        if lacking := what_is_lacking(operator):
            missing.append(safe_in_a_comment(lacking))
    return list(dict.fromkeys(missing))


def render(package: str, template: str, values: Mapping[str, Any]) -> bytes:
    """A file of an export, from one of the package's templates."""
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["c_bytes"] = _c_bytes
    text = resources.files(package).joinpath(template).read_text(encoding="utf-8")
    return environment.from_string(text).render(values).encode()


def _c_bytes(content: bytes) -> str:
    """The lines of a C array that holds the bytes."""
    lines = []
    for start in range(0, len(content), _BYTES_A_LINE):
        # A file has millions of bytes, so `hex` spells a whole line at once.
        digits = content[start : start + _BYTES_A_LINE].hex(",")
        lines.append(f"    0x{digits.replace(',', ', 0x')},")
    return "\n".join(lines)
