"""From a language model to a bundle."""

from __future__ import annotations

import hashlib
from pathlib import Path

from inlay import progress
from inlay.backends.qnn import provider
from inlay.bundle.manifest import Calibration, Manifest, Origin
from inlay.errors import InputError
from inlay.files import sha256
from inlay.llm.corpus import calibration_sequences
from inlay.load.llm import LlmSource, open_llm
from inlay.load.recipe import Recipe
from inlay.pipeline import cache
from inlay.pipeline.compile import compile_counting
from inlay.pipeline.finish import Built
from inlay.pipeline.llm import needs
from inlay.pipeline.llm.plan import checked_backend, make_plan
from inlay.pipeline.llm.quantization import Quantization
from inlay.pipeline.llm.write_graphs import write_graphs
from inlay.targets import Hexagon
from inlay.version import __version__

_FEW_CALIBRATION_TOKENS, _FEW_ROUNDING_TOKENS = 1000, 4000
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
    plan, config = make_plan(source, backend, recipe), source.config
    calibration_file = Path(recipe.calibration[0]).expanduser() if recipe.calibration else None
    sequences = calibration_sequences(
        calibration_file, source.tokenizer, plan.context_length, for_rounding=plan.compensates
    )
    needs.require_memory(config, plan, sum(map(len, sequences)))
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
    weights = source.weights()
    with progress.step("hash the model"):
        content = [sha256(path) for path in source.model_files()]
    # The chip, the prefill length, the shorter contexts and the budget play no part until the steps are assembled.
    with cache.entry(content, backend, plan.precision, plan.context_length, manifest.calibration.sha256) as kept:
        needs.require_disk(config, plan, folder, Path(recipe.output or ""), kept)
        quantization = Quantization(weights, plan, sequences, kept)
        quantization.finish_steps()
        write_graphs(folder, quantization.assemble(folder), plan, manifest.llm)
    llm, reused = manifest.llm.model_copy(update={"bits_per_weight": quantization.bits_per_weight}), 0
    manifest = manifest.model_copy(update={"held_llm": llm})
    for name, text in source.tokenizer.files().items():
        (folder / name).write_bytes(text)
    if backend == "npu":
        manifest, reused = compile_counting(folder, manifest)
    settled = recipe.overridden(
        precision=plan.precision,
        bits_per_weight=plan.budget,
        context_length=plan.context_lengths,
        prefill_length=plan.prefill_length,
    )
    return Built(
        manifest,
        _warnings(source, manifest),
        genai_config=source.genai_config,
        recipe=settled,
        reused_steps=quantization.reused_steps + reused,
    )


def _warnings(source: LlmSource, manifest: Manifest) -> list[str]:
    config, tokens, warnings = source.config, manifest.calibration.tokens, []
    if config.unread_settings:
        warnings.append(f"config.json has settings that Inlay does not read: {', '.join(config.unread_settings)}.")
    if config.rope.uses_long_factors(manifest.llm.context_length):
        warnings.append("This context is beyond the model's original one, so LongRoPE's long factors always apply.")
    if tokens < _FEW_CALIBRATION_TOKENS:
        warnings.append(f"Calibration saw only {tokens} tokens; other text may fall outside its ranges.")
    elif manifest.precision == "w4a16" and manifest.calibration.file and tokens < _FEW_ROUNDING_TOKENS:
        warnings.append(f"Rounding to 4 bits saw only {tokens:,} tokens; the built-in text may give a better bundle.")
    if source.tokenizer.template is None:
        warnings.append("The model has no chat template, so a prompt is continued as plain text.")
    if source.is_quantized and manifest.backend == "npu":
        warnings.append(
            "The NPU rounds the export's weights again; the float model gives a better bundle of that size."
        )
    return warnings
