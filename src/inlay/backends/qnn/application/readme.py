"""An export's README, for the developer who puts it into an application."""

import json
import re
from collections.abc import Mapping
from importlib import resources

import jinja2
import onnx_ir as ir

from inlay.backends.handover import Handover
from inlay.backends.qnn import provider
from inlay.backends.qnn.application.models import session_settings
from inlay.backends.qnn.application.self_test import Proof
from inlay.backends.qnn.spec import Hexagon
from inlay.backends.toolchain import Provider
from inlay.bundle.draft import Draft
from inlay.bundle.manifest import Manifest
from inlay.graph.tensors import spelled

README = "README.md"
_GENAI = "0.18.0"  # the release that the tests drive a decoder's export with


def write_readme(
    draft: Draft,
    manifest: Manifest,
    models: Mapping[str, str],
    asked: Provider,
    handover: Handover,
    proof: Proof,
    chip: Hexagon,
) -> None:
    templates = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    templates.filters |= {"quoted": json.dumps, "as_text": _as_text}
    template = templates.from_string(resources.files(__package__).joinpath("README.md.jinja").read_text("utf-8"))
    text = template.render(
        manifest=manifest,
        chip=chip,
        processor=manifest.backend.upper(),
        versions=manifest.compiled.tools if manifest.compiled else provider.tool_versions(),
        genai=_GENAI,
        graphs={file: _edges(draft, manifest, name, file) for name, file in models.items()},
        first=next(iter(models.values()), None),
        options={**asked.default_options, **asked.options},
        settings=session_settings(draft.folder, models.values()),
        is_shared=bool(manifest.compiled and manifest.compiled.bytes_saved_by_sharing != 0),
        handover=handover,
        proof=proof,
    )
    draft.add(README, "application").write_bytes(text.encode(errors="replace"))


def _edges(draft: Draft, manifest: Manifest, component: str, file: str) -> list[str]:
    graph = ir.load(draft.folder / file).graph
    stored = manifest.components[component]
    sides = ("input ", stored.inputs, graph.inputs), ("output", stored.outputs, graph.outputs)
    lines = []
    for side, tensors, values in sides:
        held = {value.name: value.shape for value in values}
        for tensor in (tensor for tensor in tensors if tensor.name in held):
            line = f"{side} {json.dumps(tensor.name)} {tensor.dtype} {spelled(tensor.shape)}"
            if (shape := held[tensor.name]) and tensor.shape and len(shape) < len(tensor.shape):
                line += f", held as {spelled(list(map(str, shape)))} with the same bytes"
            if tensor.integers and tensor.integers.dtype == tensor.dtype:
                line += f", scale {tensor.integers.scale:.9g}, zero point {tensor.integers.zero_point}"
            if tensor.calibrated and tensor.dtype.startswith("float"):
                line += ", calibrated from {:.4g} to {:.4g}".format(*tensor.calibrated)
            lines.append(line)
    return lines + [f"fixed  {json.dumps(name)} at {values[:8]}; leave it out" for name, values in stored.fixed.items()]


def _as_text(text: str) -> str:
    """One line, in which no name from a model can become a link, an image or HTML."""
    return re.sub(r"([\\*<\[]|(?<!\w)_)", r"\\\1", " ".join(text.split()))
