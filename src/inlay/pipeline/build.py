"""`inlay build`: from a model and a chip to a bundle."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from inlay import progress
from inlay.backends.qnn import provider
from inlay.bundle.manifest import Calibration, Manifest, Origin
from inlay.bundle.staging import require_space, staged
from inlay.llm.corpus import calibration_sequences
from inlay.load.llm import LlmSource, open_llm
from inlay.pipeline.compile import compile_graphs
from inlay.pipeline.finish import seal, summarize
from inlay.pipeline.plan import check_precision, make_plan
from inlay.pipeline.write_graphs import write_graphs
from inlay.results import Backend, BuildResult
from inlay.targets import Target
from inlay.version import __version__

_FEW_CALIBRATION_TOKENS = 1000


def build(
    model: str | os.PathLike[str],
    *,
    target: str | os.PathLike[str] | Target,
    output: str | os.PathLike[str],
    backend: Backend = "npu",
    precision: str = "auto",
    calibration: str | os.PathLike[str] | None = None,
    context_length: int | None = None,
    prefill_length: int | None = None,
) -> BuildResult:
    """Quantize and compile `model`, a hub name or a folder. A bundle at `output` is replaced only at the end.

    The GPU's compiler needs the GPU, so a GPU bundle is finished on the device by `inlay compile`.
    """
    chip = target if isinstance(target, Target) else Target.load(target)
    check_precision(backend, precision)
    if backend == "npu":
        provider.require_compiler(backend)
    with progress.timed() as seconds, staged(Path(output)) as folder:
        source = open_llm(model)
        plan = make_plan(source, backend, precision, context_length, prefill_length)
        calibration_file = None if calibration is None else Path(calibration)
        sequences = calibration_sequences(calibration_file, source.tokenizer, plan.context_length)
        require_space(folder, plan.least_bundle_bytes(source.config), Path(output))
        manifest = Manifest(
            tools={"inlay": __version__},
            source=Origin(name=source.source.name, revision=source.source.revision),
            target=chip,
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
        manifest = seal(folder, manifest, source.genai_config)
    return summarize(output, manifest, seconds, _warnings(source, manifest))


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
