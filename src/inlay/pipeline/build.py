"""`inlay build`: from a model and a chip to a bundle."""

from __future__ import annotations

import hashlib
import os
import time
from pathlib import Path

from inlay import progress
from inlay.backends.qnn import provider
from inlay.bundle import layout
from inlay.bundle.folder import Bundle, list_files, write_manifest
from inlay.bundle.manifest import Calibration, Llm, Manifest, Origin
from inlay.bundle.staging import require_space, staged
from inlay.errors import InputError
from inlay.llm.config import DecoderConfig
from inlay.llm.corpus import calibration_sequences
from inlay.llm.decoder import split_into_parts
from inlay.load.llm import LlmSource, open_llm
from inlay.logs import vendor_log
from inlay.pipeline.compile import compile_parts
from inlay.pipeline.genai_config import write_genai_config
from inlay.pipeline.write_graphs import write_graphs
from inlay.results import BuildResult, Placement, Sizes
from inlay.targets import Target
from inlay.version import __version__

DEFAULT_CONTEXT_LENGTH = 1024
DEFAULT_PREFILL_LENGTH = 64
MAX_CONTEXT_LENGTH = 32768
MAX_PREFILL_LENGTH = 1024
# The compiler's memory grows with the part, and an HTP session maps less than 4 GiB.
MOST_WEIGHTS_IN_A_PART = 512 * 2**20

_CPU_STAGES = ("embedding lookup", "attention mask", "cache write")
_FEW_CALIBRATION_TOKENS = 1000


def build(
    model: str | os.PathLike[str],
    *,
    target: str | os.PathLike[str] | Target,
    output: str | os.PathLike[str],
    precision: str = "auto",
    calibration: str | os.PathLike[str] | None = None,
    context_length: int | None = None,
    prefill_length: int | None = None,
) -> BuildResult:
    """Quantize and compile `model`, a hub name or a folder. A bundle at `output` is replaced only at the end."""
    started = time.perf_counter()
    chip = target if isinstance(target, Target) else Target.load(target)
    if precision not in ("auto", "w8a16"):
        raise InputError(f'Inlay cannot build a language model at precision "{precision}".', "use w8a16, or auto")
    tools = {"inlay": __version__, **provider.tool_versions()}
    with progress.timed() as seconds, staged(Path(output)) as folder:
        source = open_llm(model)
        config = source.config
        parts = split_into_parts(config, MOST_WEIGHTS_IN_A_PART)
        llm = _describe(source, len(parts), *_lengths(config, context_length, prefill_length))
        calibration_file = None if calibration is None else Path(calibration)
        sequences = calibration_sequences(calibration_file, source.tokenizer, llm.context_length)
        calibrated = Calibration(
            file=calibration_file.name if calibration_file else None,
            tokens=sum(map(len, sequences)),
            sha256=hashlib.sha256(repr(sequences).encode()).hexdigest(),
        )
        require_space(folder, _least_bundle_bytes(config), Path(output))

        write_graphs(folder, llm, parts, source.weights(), sequences)
        compiled = compile_parts(folder, llm, chip)

        with progress.step("write the bundle"):
            for name, content in source.tokenizer.files().items():
                (folder / name).write_bytes(content)
            write_genai_config(folder, llm, chip)
            manifest = Manifest(
                tools=tools,
                source=Origin(name=source.source.name, revision=source.source.revision),
                target=chip,
                backend="npu",
                precision="w8a16",
                calibration=calibrated,
                placement=Placement(
                    npu_nodes=sum(part.placement.npu_nodes for part in compiled),
                    cpu_nodes=sum(part.placement.cpu_nodes for part in compiled),
                ),
                llm=llm,
                files=list_files(folder),
            )
            write_manifest(folder, manifest)
    bundle = Bundle(Path(output), manifest)
    return BuildResult(
        output=os.fspath(output),
        model=manifest.source.name,
        revision=manifest.source.revision,
        target=chip.name,
        backend=manifest.backend,
        precision=manifest.precision,
        context_length=llm.context_length,
        prefill_length=llm.prefill_length,
        parts=len(parts),
        calibration_tokens=calibrated.tokens,
        placement=manifest.placement,
        cpu_stages=_CPU_STAGES,
        bytes=Sizes(
            device=bundle.size("host", "compiled"),
            binaries=sum(manifest.files[part.binary].bytes for part in llm.parts),
            portable=bundle.size("portable"),
            saved_by_sharing=sum(part.bytes_saved_by_sharing for part in compiled),
        ),
        seconds={**seconds, "total": round(time.perf_counter() - started, 2)},
        log=str(vendor_log()),
        warnings=_warnings(source, llm, calibrated),
    )


def _lengths(config: DecoderConfig, context: int | None, prefill: int | None) -> tuple[int, int]:
    longest = min(config.rope.max_positions, MAX_CONTEXT_LENGTH)
    context = min(DEFAULT_CONTEXT_LENGTH, longest) if context is None else context
    if not isinstance(context, int) or not 2 <= context <= longest:
        limit = "Inlay's limit" if longest == MAX_CONTEXT_LENGTH else 'the model\'s "max_position_embeddings"'
        raise InputError(f"the context length is {context!r}.", f"choose one from 2 to {longest:,}, which is {limit}")
    widest = min(context, MAX_PREFILL_LENGTH)
    prefill = min(DEFAULT_PREFILL_LENGTH, context) if prefill is None else prefill
    if not isinstance(prefill, int) or not 1 <= prefill <= widest:
        raise InputError(
            f"the prefill length is {prefill!r}, with a context of {context:,}.", f"choose one from 1 to {widest:,}"
        )
    config.attention_window(context)  # refuses windows that differ by layer
    return context, prefill


def _describe(source: LlmSource, parts: int, context_length: int, prefill_length: int) -> Llm:
    config = source.config
    return Llm(
        family=config.family.model_type,
        vocab_size=config.vocab_size,
        layers=config.layers,
        kv_heads=config.kv_heads,
        head_size=config.head_size,
        context_length=context_length,
        prefill_length=prefill_length,
        cache_dtype="uint8",
        end_tokens=source.end_tokens,
        prepare=layout.PREPARE,
        write=layout.WRITE,
        parts=tuple(layout.part_files(index) for index in range(parts)),
    )


def _least_bundle_bytes(config: DecoderConfig) -> int:
    """A byte a weight: the decoder's twice, portable and compiled, and the embedding's once."""
    table = config.vocab_size * config.hidden_size
    return 2 * (config.layers * config.weights_in_a_layer + table) + table


def _warnings(source: LlmSource, llm: Llm, calibration: Calibration) -> tuple[str, ...]:
    config, warnings = source.config, []
    if config.unread_settings:
        warnings.append(f"config.json has settings that Inlay does not read: {', '.join(config.unread_settings)}.")
    if config.rope.uses_long_factors(llm.context_length):
        warnings.append("This context is beyond the model's original one, so LongRoPE's long factors always apply.")
    if calibration.tokens < _FEW_CALIBRATION_TOKENS:
        warnings.append(f"Calibration saw only {calibration.tokens} tokens; other text may fall outside its ranges.")
    if source.tokenizer.template is None:
        warnings.append("The model has no chat template, so a prompt is continued as plain text.")
    return tuple(warnings)
