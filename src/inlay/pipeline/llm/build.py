"""From a language model to a bundle."""

from __future__ import annotations

import hashlib
from pathlib import Path

from inlay.backends.qnn import provider
from inlay.bundle.manifest import Calibration, Manifest, Origin
from inlay.bundle.staging import require_space
from inlay.errors import InputError
from inlay.llm.corpus import calibration_sequences
from inlay.load.llm import LlmSource, open_llm
from inlay.load.recipe import Recipe
from inlay.pipeline.compile import compile_graphs
from inlay.pipeline.finish import Built
from inlay.pipeline.llm.plan import checked_backend, make_plan
from inlay.pipeline.llm.write_graphs import write_graphs
from inlay.targets import Hexagon
from inlay.version import __version__

_FEW_CALIBRATION_TOKENS = 1000
_ONLY_FOR_ONNX = {"cut", "images", "min_sqnr", "nodes", "shape"}


def build_llm(recipe: Recipe, target: Hexagon, folder: Path) -> Built:
    backend = checked_backend(recipe.backend, recipe.precision)
    if backend == "npu":
        provider.require_compiler(backend)
    source = open_llm(recipe.model[0], recipe.revision_of(0))
    if others := recipe.model_dump(include=_ONLY_FOR_ONNX, exclude_defaults=True):
        raise InputError(f"a language model does not take {', '.join(others)}.", "leave it out; it is for ONNX models")
    if len(recipe.calibration) > 1:
        raise InputError("a language model is calibrated on one file.", "join the texts")
    plan = make_plan(source, backend, recipe.precision, recipe.context_length, recipe.prefill_length)
    calibration_file = Path(recipe.calibration[0]).expanduser() if recipe.calibration else None
    sequences = calibration_sequences(calibration_file, source.tokenizer, plan.context_length)
    require_space(folder, plan.least_bundle_bytes(source.config), Path(recipe.output or ""))
    manifest = Manifest(
        tools={"inlay": __version__},
        source=Origin(name=source.source.name, revision=source.source.revision),
        target=target,
        backend=backend,
        precision=plan.precision,
        calibration=Calibration(
            file=calibration_file.name if calibration_file else None,
            tokens=sum(map(len, sequences)),
            sha256=hashlib.sha256(repr(sequences).encode()).hexdigest(),
        ),
        llm=plan.describe(source),
    )
    write_graphs(folder, source, plan, manifest.llm, sequences)
    for name, content in source.tokenizer.files().items():
        (folder / name).write_bytes(content)
    if backend == "npu":
        manifest = compile_graphs(folder, manifest)
    settled = recipe.overridden(
        precision=plan.precision, context_length=plan.context_length, prefill_length=plan.prefill_length
    )
    return Built(manifest, _warnings(source, manifest), genai_config=source.genai_config, recipe=settled)


def _warnings(source: LlmSource, manifest: Manifest) -> list[str]:
    config, tokens, warnings = source.config, manifest.calibration.tokens, []
    if config.unread_settings:
        warnings.append(f"config.json has settings that Inlay does not read: {', '.join(config.unread_settings)}.")
    if config.rope.uses_long_factors(manifest.llm.context_length):
        warnings.append("This context is beyond the model's original one, so LongRoPE's long factors always apply.")
    if tokens < _FEW_CALIBRATION_TOKENS:
        warnings.append(f"Calibration saw only {tokens} tokens; other text may fall outside its ranges.")
    if source.tokenizer.template is None:
        warnings.append("The model has no chat template, so a prompt is continued as plain text.")
    if source.is_quantized and manifest.backend == "npu":
        warnings.append(
            "The NPU holds the export's weights at 8 bits; the float model gives a better bundle of that size."
        )
    return warnings
