"""An export's README, for the developer who puts it into an application."""

import importlib.metadata
import json
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from inlay.backends.handover import Handover, TaskProgram
from inlay.backends.qnn import provider
from inlay.backends.qnn.application.models import session_settings
from inlay.backends.qnn.application.self_test import SelfTest
from inlay.backends.qnn.application.task_models import TaskModel
from inlay.backends.qnn.application.templates import rendered
from inlay.backends.qnn.spec import Hexagon
from inlay.bundle.manifest import Manifest, StoredTensor
from inlay.bundle.pending import PendingBundle
from inlay.graph.tensors import spelled
from inlay.models.tokenizer.files import TOKENIZER

README = "README.md"
# The tests drive a decoder's export with this release of onnxruntime-genai.
_GENAI = "0.18.0"


def write_readme(
    pending: PendingBundle,
    manifest: Manifest,
    models: Mapping[str, str],
    tasks: Sequence[TaskModel],
    program: TaskProgram | None,
    options: Mapping[str, str],
    handover: Handover,
    self_test: SelfTest,
    chip: Hexagon,
) -> None:
    if manifest.compiled:
        versions = manifest.compiled.tools
        is_shared = manifest.compiled.bytes_saved_by_sharing != 0
    else:
        versions = provider.tool_versions()
        is_shared = False
    files = [*(task.file for task in tasks), *models.values()]
    has_tokenizer = TOKENIZER in manifest.files
    packages = set(program.packages if program else ())
    if has_tokenizer and handover.opened_by != "onnxruntime-genai":
        packages.add("tokenizers")
    text = rendered(
        "README.md.jinja",
        manifest=manifest,
        chip=chip,
        processor=manifest.backend.upper(),
        versions=versions,
        genai=_GENAI,
        # A decoder that onnxruntime-genai cannot drive has no lines for any other runtime.
        needs_inlay=not models and handover.opened_by == "inlay.Session",
        graphs={file: _edges(pending, manifest, name, file) for name, file in models.items()},
        first=next(iter(files), None),
        tasks=tasks,
        program=program,
        has_tokenizer=has_tokenizer,
        # Their interfaces change between releases, so each has that with which Inlay reads the same files.
        packages={name: importlib.metadata.version(name) for name in sorted(packages)},
        has_unsigned_shorts=_has_unsigned_shorts(manifest, models),
        options=options,
        settings=session_settings(pending.folder, models.values()),
        is_shared=is_shared,
        handover=handover,
        self_test=self_test,
    )
    pending.add(README, "application").write_bytes(text.encode(errors="replace"))


def _has_unsigned_shorts(manifest: Manifest, components: Iterable[str]) -> bool:
    types: set[str] = set()
    for name in components:
        types.update(tensor.dtype for tensor in manifest.components[name].outputs)
    return "uint16" in types


def _edges(pending: PendingBundle, manifest: Manifest, component: str, file: str) -> list[str]:
    """A line for each of the model's inputs and outputs, and for each input that the build fixed."""
    graph = ir.load(pending.folder / file).graph
    stored = manifest.components[component]
    lines = _tensor_lines("input ", stored.inputs, graph.inputs)
    lines += _tensor_lines("output", stored.outputs, graph.outputs)
    for name, values in stored.fixed.items():
        lines.append(f"fixed  {json.dumps(name)} at {values[:8]}; leave it out")
    return lines


def _tensor_lines(side: str, tensors: Sequence[StoredTensor], values: Sequence[ir.Value]) -> list[str]:
    held_shapes = {value.name: value.shape for value in values}
    lines = []
    for tensor in tensors:
        if tensor.name not in held_shapes:
            continue
        dtype = tensor.dtype
        if tensor.is_held_as_integers and tensor.integers:
            dtype = tensor.integers.dtype
        line = f"{side} {json.dumps(tensor.name)} {dtype} {spelled(tensor.shape)}"
        held_shape = held_shapes[tensor.name]
        if held_shape and tensor.shape and len(held_shape) < len(tensor.shape):
            sizes = [str(size) for size in held_shape]
            line += f", held as {spelled(sizes)} with the same bytes"
        if tensor.integers and tensor.integers.dtype == dtype:
            line += f", scale {tensor.integers.scale:.9g}, zero point {tensor.integers.zero_point}"
        if tensor.calibrated and dtype.startswith("float"):
            low, high = tensor.calibrated
            line += f", calibrated from {low:.4g} to {high:.4g}"
        lines.append(line)
    return lines
