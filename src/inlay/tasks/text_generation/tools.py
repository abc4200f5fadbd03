"""The commands, for text generation."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from inlay import resources
from inlay.backends.handover import Handover, TrialInputs
from inlay.backends.loader import Loaded, Loader
from inlay.backends.toolchain import Estimates, Provider, Toolchain
from inlay.bundle import layout
from inlay.bundle.draft import Draft
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest, Verification
from inlay.errors import InputError
from inlay.files import json_bytes, read_json_object
from inlay.graph.values import dims
from inlay.load.models.source import GENAI_CONFIG
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample
from inlay.models import interface
from inlay.models.tokenizer import Tokenizer
from inlay.program import Program
from inlay.results import BenchResult, BuildResult, Estimate, GraphEstimate, Place, Placement, Timing, VerifyResult
from inlay.tasklib.decoders.corpus import read_plain_text, read_prompts
from inlay.tasklib.decoders.verify import verify_predictions
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.settings import PREPARE, DecoderSettings, settings_of
from inlay.tasklib.generation.state_buffers import States
from inlay.tasklib.task import Task
from inlay.tasklib.tools import RunOptions, Sealed, TaskTools, VerifyOptions
from inlay.tasks.text_generation.draft_count import StepCount, count_steps
from inlay.tasks.text_generation.genai import genai_config
from inlay.tasks.text_generation.program import decoder_program
from inlay.tasks.text_generation.timing import time_answers

_HOST_STAGES = ("embedding lookup", "attention mask", "cache write")


class TextTools(TaskTools):
    no_check = "a language model needs no check, as `inlay build` writes its graphs for the NPU"
    opened_by = "onnxruntime-genai"
    timed_runs = 3

    def __init__(self, task: Task) -> None:
        self._task = task

    def find(self, recipe: Recipe) -> Sequence[str]:
        return recipe.model

    def program(self, found: Sequence[str], recipe: Recipe, toolchain: Toolchain) -> Program:
        return decoder_program(recipe, toolchain)

    def verify(self, loader: Loader, place: Place, options: VerifyOptions) -> tuple[VerifyResult, Verification]:
        return verify_predictions(loader, place, options)

    def run(self, loader: Loader, place: Place, options: RunOptions) -> object:
        raise self._task.misused()

    def write_config(
        self, draft: Draft, manifest: Manifest, provider: Provider | None, earlier: Path | None, *, for_cpu: bool
    ) -> None:
        if provider and DecoderSettings.of_manifest(manifest).genai_can_drive:
            users = read_json_object(earlier / GENAI_CONFIG) if earlier and (earlier / GENAI_CONFIG).is_file() else {}
            config = genai_config(draft.folder, manifest, provider, users, for_cpu=for_cpu)
            draft.add(GENAI_CONFIG, "config").write_bytes(json_bytes(config))

    def build_result(self, sealed: Sealed) -> BuildResult:
        manifest = sealed.manifest
        settings = DecoderSettings.of_manifest(manifest)
        fields = sealed.common_fields()
        if manifest.compiled is None:
            copies_saved = len(next(iter(manifest.binaries.values()))) - 1
            fields["bytes"] = replace(
                fields["bytes"], saved_by_sharing=copies_saved * manifest.files[layout.PORTABLE_DATA].bytes
            )
        return BuildResult(
            **fields,
            context_length=settings.context_length,
            prefill_length=settings.prefill_length,
            parts=len(manifest.binaries),
            calibration_tokens=manifest.calibration.tokens,
            placement=manifest.compiled.placement.to(Placement) if manifest.compiled else None,
            cpu_stages=_HOST_STAGES,
            context_lengths=tuple(sorted(settings.contexts)),
            bits_per_weight=manifest.model_of(PREPARE).bits_per_weight,
            reused_steps=sealed.reused_steps,
            draft_length=settings.draft_length,
            kl=manifest.judgement.value,
            repairs=manifest.changes.repairs,
        )

    def handover(self, bundle: Bundle, sample: Path | None) -> Handover:
        handover = super().handover(bundle, sample)
        if settings_of(bundle).genai_can_drive:
            return handover
        return replace(handover, opened_by="inlay.Session")

    def usage_notes(self, bundle: Bundle) -> list[str]:
        settings = settings_of(bundle)
        if not settings.genai_can_drive:
            return [
                "Stock onnxruntime-genai cannot drive this model, as it holds only keys and values of one shape, and "
                "these layers have other states. Run it with `inlay.Session`.",
                f"The context holds {settings.context_length:,} tokens. inlay.json lists the layers' states under "
                '"task" and "states".',
            ]
        return [
            "This is a pipeline for onnxruntime-genai, which takes text and gives text. For a chat, apply the "
            "tokenizer's chat template to the messages first.",
            f"The context holds {settings.context_length:,} tokens. A prompt is padded to a multiple of "
            f"{settings.prefill_length} after its length is checked, so check that the padded length fits. "
            "A pipeline cannot rewind: make a new generator.",
        ]

    def trials(self, bundle: Bundle, given: Mapping[str, Sample]) -> list[TrialInputs]:
        """The start of the built-in text, as a prompt and as a single step."""
        settings = settings_of(bundle)
        graphs = settings.contexts[settings.context_length]
        text = Tokenizer.from_bundle(bundle.folder, settings.vocab_size).encode(read_plain_text(None))
        start = np.zeros(1, np.int64)
        empty = {
            interface.START: start,
            interface.SHIFTS: start,
            interface.FIRST_ROPE_ROW: start,
            **States(settings.states, settings.context_length).tensors,
        }
        return [
            TrialInputs(
                [PREPARE, *parts], {interface.INPUT_IDS: np.resize(np.array(text, np.int64), (1, window)), **empty}
            )
            for parts, window in {graphs.prefill: settings.prefill_length, graphs.decode: 1}.items()
        ]

    def cache_bytes(self, bundle: Bundle) -> int:
        settings = settings_of(bundle)
        return settings.cache_bytes(settings.context_length)

    def accuracy(self, result: VerifyResult) -> tuple[str, float | None]:
        return "KL", round(result.kl, 6) if math.isfinite(result.kl) else None

    def bench_result(self, bundle: Bundle, estimates: Estimates) -> BenchResult:
        settings = settings_of(bundle)
        by_length = {length: _estimate(bundle, settings, length, estimates) for length in sorted(settings.contexts)}
        return BenchResult(
            ran_on="not run",
            target=bundle.manifest.target.name,
            context_length=settings.context_length,
            prefill_length=settings.prefill_length,
            files=estimates.files,
            estimate=by_length.pop(settings.context_length),
            note=estimates.note,
            shorter_contexts=by_length,
            draft_length=settings.draft_length,
        )

    def headline_cycles(self, bundle: Bundle, estimates: Estimates) -> int | None:
        return self.bench_result(bundle, estimates).estimate.decode_cycles

    def bench_prompts(self, loader: Loader, prompts: Path, estimate: Callable[[], Estimates]) -> BenchResult:
        if loader.manifest.backend != "npu":
            raise InputError("there is no estimate for a GPU bundle.", "time `inlay run --drafts --json` on the device")
        counts = count_steps(loader, read_prompts(prompts))
        resources.release_memory()
        result = self.bench_result(loader.bundle, estimate())
        costs = {**result.shorter_contexts, result.context_length: result.estimate}
        groups = {name: count.priced(costs, {}) for name, count in counts.items() if name}
        return replace(result, drafting=sum(counts.values(), StepCount()).priced(costs, groups))

    def time(self, bundle: Bundle, loaded: Loaded, mode: str, runs: int) -> tuple[list[Timing], str]:
        return time_answers(static_model(settings_of(bundle), loaded), mode, runs)


def _estimate(bundle: Bundle, settings: DecoderSettings, length: int, estimates: Estimates) -> Estimate:
    graphs = settings.contexts[length]
    kinds = {"prefill": graphs.prefill, "decode": graphs.decode} | ({"draft": graphs.draft} if graphs.draft else {})
    costs = {
        kind: functools.reduce(GraphEstimate.__add__, (estimates.components[name] for name in names))
        for kind, names in kinds.items()
    }
    draft = costs.get("draft", GraphEstimate(None, None, None, None))
    return Estimate(
        stand_in=costs["prefill"].stand_in,
        prefill_cycles=costs["prefill"].cycles,
        decode_cycles=costs["decode"].cycles,
        prefill_ms=costs["prefill"].ms,
        decode_ms=costs["decode"].ms,
        prefill_bytes_read=costs["prefill"].bytes_read or 0,
        decode_bytes_read=costs["decode"].bytes_read or 0,
        draft_cycles=draft.cycles,
        draft_ms=draft.ms,
        draft_bytes_read=draft.bytes_read,
        bytes_crossing={kind: sum(_bytes_in_and_out(bundle, name) for name in names) for kind, names in kinds.items()},
        cache_bytes=settings.cache_bytes(length),
    )


def _bytes_in_and_out(bundle: Bundle, component: str) -> int:
    (stage,) = bundle.manifest.components[component].stages
    graph = ir.load(bundle.folder / stage.portable).graph
    edges = (*graph.inputs, *graph.outputs)
    return sum(math.prod(dims(value)) * int(value.dtype.itemsize) for value in edges if value.dtype)
