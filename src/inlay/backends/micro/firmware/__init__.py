"""The firmware kit: a TFLite file as C, a header with all that firmware must know of it, and a test for the board.

No name from the model goes into it but as letters and digits.
"""

import re
from collections.abc import Mapping
from importlib import resources

import jinja2

from inlay.backends.handover import Handover
from inlay.backends.loader import Loader
from inlay.backends.micro.firmware.header import edges_of, plain, registrations
from inlay.backends.micro.firmware.vector import vector_for
from inlay.backends.micro.linked_file import load_for_the_cpu
from inlay.backends.tflite_runtimes.session import TFLM, MissingKernelError, RunError
from inlay.bundle import layout
from inlay.bundle.draft import Draft
from inlay.bundle.manifest import Manifest
from inlay.tflite.arena import estimated_arena
from inlay.tflite.flatbuffer import load
from inlay.tflite.schema import ALIGNMENT
from inlay.tflite.state import count_variables
from inlay.tflite.tflm_kernels import what_is_lacking

_BYTES_A_LINE = 16
_KIBIBYTE = 1024


def write_kit(
    draft: Draft, manifest: Manifest, npu_registration: Mapping[str, str], handover: Handover, source: Loader
) -> tuple[list[str], list[str]]:
    """Add each component's files. Returns the operators that the firmware must register, and warnings."""
    templates = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["c_bytes"] = _c_bytes
    samples = {name: trial.inputs for trial in handover.trials() for name in trial.components}
    taken: list[str] = []
    operators: set[str] = set()
    warnings = []
    for name, component in manifest.components.items():
        path = draft.folder / manifest.device_file(component.stages[0])
        file, content = (load(path), path.read_bytes()) if manifest.compiled else load_for_the_cpu(path)
        taken.append(layout.graph_name(_identifier(name), taken))
        symbol = taken[-1].replace("-", "_")
        stored = component.estimate
        arena = (stored and stored.arena_bytes) or estimated_arena(file)
        calls, own = registrations(file, npu_registration)
        values = {
            "symbol": symbol,
            "macro": symbol.upper(),
            "content": content,
            "alignment": ALIGNMENT,
            "arena": -(-(arena + ALIGNMENT) // _KIBIBYTE) * _KIBIBYTE,
            "is_measured": bool(stored and stored.arena_measured),
            "variables": count_variables(file),
            "has_state": bool(component.state),
            "edges": edges_of(file, component, handover.photos),
            "calls": calls,
            "own_operators": own,
        }
        files = {".c": "model.c", ".h": "model.h"}
        try:
            if not source.manifest.size("portable"):
                raise MissingKernelError("the bundle has no int8 file to take its outputs from.", "")
            values["vector"] = vector_for(source.bundle, name, samples[name])
            files["_test.cc"] = "test.cc"
        except (MissingKernelError, RunError) as error:
            warnings.append(f"The kit has no test of {name}: {error.cause}")
        for suffix, template in files.items():
            text = resources.files(__name__).joinpath(f"{template}.jinja").read_text(encoding="utf-8")
            draft.add(symbol + suffix, "firmware").write_bytes(templates.from_string(text).render(values).encode())
        lacking = dict.fromkeys((*own, *map(plain, filter(None, map(what_is_lacking, file.all_operators())))))
        warnings += [f"{TFLM} has no kernel for {each}; the firmware must bring one." for each in lacking]
        operators.update(operator.code for operator in file.all_operators())
    return sorted(operators), warnings


def _identifier(name: str) -> str:
    return re.sub(r"^(?=[^A-Za-z])", "m", re.sub(r"[^A-Za-z0-9]", "_", name)) + "_model"


def _c_bytes(content: bytes) -> str:
    lines = (content[start : start + _BYTES_A_LINE] for start in range(0, len(content), _BYTES_A_LINE))
    return "\n".join(f"    0x{line.hex(',').replace(',', ', 0x')}," for line in lines)
