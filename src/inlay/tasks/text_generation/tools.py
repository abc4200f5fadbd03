"""The commands, for text generation."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from inlay import resources
from inlay.backends.handover import Handover, WholeTask, refuse_sample
from inlay.backends.loader import Loaded, Loader
from inlay.backends.speeds import DecoderWork
from inlay.backends.toolchain import Estimates, Provider, Toolchain
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest
from inlay.bundle.pending import PendingBundle
from inlay.errors import InputError
from inlay.files import json_bytes, read_json_object
from inlay.load.models.source import GENAI_CONFIG
from inlay.load.recipe import Recipe
from inlay.models.tokenizer import Tokenizer
from inlay.results import OnChip, Place, Placement, SampleRun, Timing
from inlay.task_results import DecoderBench, DecoderBuild
from inlay.tasklib.decoders.corpus import read_prompts
from inlay.tasklib.decoders.program import decoder_program, open_source
from inlay.tasklib.decoders.trials import decoder_trials
from inlay.tasklib.decoders.verify import score_predictions
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.settings import PREPARE, DecoderSettings, is_for_genai, settings_of
from inlay.tasklib.program import Program
from inlay.tasklib.scores import Score, VerifyOptions
from inlay.tasklib.tools import (
    BenchesPrompts,
    DescribesBuilds,
    DescribesCosts,
    DescribesSteps,
    HandsOver,
    TaskTools,
    TimesItself,
    WritesConfig,
)
from inlay.tasklib.vision_language.program import vision_language_program, vision_of
from inlay.tasklib.vision_language.verify import score_answers
from inlay.tasks.text_generation.costs import decoder_bench, decoder_work
from inlay.tasks.text_generation.draft_count import StepCount, count_steps
from inlay.tasks.text_generation.genai import genai_config
from inlay.tasks.text_generation.library_prompts import PromptComparison
from inlay.tasks.text_generation.timing import time_answers

_HOST_STAGES = ("embedding lookup", "attention mask", "cache write")


class TextTools(
    TaskTools, DescribesBuilds, DescribesCosts, DescribesSteps, TimesItself, BenchesPrompts, HandsOver, WritesConfig
):
    verify_options = ("text", "tokens", "max_kl", "input")
    why_no_check = "a language model needs no check, as `inlay build` writes its graphs for the NPU"
    timed_runs = 3

    def match(self, recipe: Recipe) -> Sequence[str]:
        return recipe.model

    def program(self, found: Sequence[str], recipe: Recipe, toolchain: Toolchain) -> Program:
        source = open_source(recipe, toolchain)
        vision = vision_of(source, recipe.photos)
        if vision:
            program = vision_language_program(vision, recipe, toolchain)
        else:
            program = decoder_program(source, recipe, toolchain)
        program.comparison = PromptComparison(source)
        return program

    def score(self, loader: Loader, place: Place, options: VerifyOptions) -> Score:
        if options.input:
            return score_answers(loader, place, Path(options.input), options)
        return score_predictions(loader, place, options)

    def build_details(self, manifest: Manifest, sample_run: SampleRun | None) -> DecoderBuild:
        settings = DecoderSettings.of_manifest(manifest)
        placement = None
        if manifest.compiled:
            placement = manifest.compiled.placement.to(Placement)
        return DecoderBuild(
            context_length=settings.context_length,
            context_lengths=tuple(sorted(settings.contexts)),
            prefill_length=settings.prefill_length,
            draft_length=settings.draft_length,
            parts=len(manifest.binaries),
            calibration_tokens=manifest.calibration.tokens,
            placement=placement,
            cpu_stages=_HOST_STAGES,
            bits_per_weight=manifest.model_of(PREPARE).bits_per_weight,
            kl=manifest.judgement.value,
            repairs=manifest.changes.repairs,
        )

    def bench_details(self, bundle: Bundle, estimates: Estimates, on_chip: OnChip | None) -> DecoderBench:
        return decoder_bench(bundle, estimates)

    def decoder_work(self, bundle: Bundle) -> list[DecoderWork]:
        return decoder_work(bundle)

    def headline_cycles(self, bundle: Bundle, estimates: Estimates) -> int | None:
        return decoder_bench(bundle, estimates).estimate.decode_cycles

    def state_bytes(self, bundle: Bundle) -> int:
        settings = settings_of(bundle)
        return settings.cache_bytes(settings.context_length)

    def bench_prompts(self, loader: Loader, prompts: Path, estimate: Callable[[], Estimates]) -> DecoderBench:
        if loader.manifest.backend != "npu":
            raise InputError("there is no estimate for a GPU bundle.", "time `inlay run --drafts --json` on the device")
        counts = count_steps(loader, read_prompts(prompts))
        resources.release_memory()
        bench = decoder_bench(loader.bundle, estimate())
        costs = {**bench.shorter_contexts, bench.context_length: bench.estimate}
        groups = {name: count.priced(costs, {}) for name, count in counts.items() if name}
        return replace(bench, drafting=sum(counts.values(), StepCount()).priced(costs, groups))

    def time(self, bundle: Bundle, loaded: Loaded, mode: str, runs: int) -> tuple[list[Timing], str]:
        return time_answers(static_model(settings_of(bundle), loaded), mode, runs)

    def handover(self, bundle: Bundle, sample: Path | None) -> Handover:
        refuse_sample(bundle.folder, sample)
        settings = settings_of(bundle)
        trials = functools.partial(decoder_trials, bundle)
        task = WholeTask(notes=["There is no task.onnx, as each token of an answer is chosen from those before it."])
        if is_for_genai(bundle.manifest):
            notes = _notes_for_genai(settings) + _notes_on_photos(settings)
            has_template = Tokenizer.from_bundle(bundle.folder).template is not None
            return Handover("onnxruntime-genai", notes, trials, has_chat_template=has_template, task=task)
        return Handover("inlay.Session", _notes_for_a_session(settings), trials, task=task)

    def write_config(
        self,
        pending: PendingBundle,
        manifest: Manifest,
        provider: Provider | None,
        earlier: Path | None,
        *,
        for_cpu: bool,
    ) -> None:
        if provider is None or not is_for_genai(manifest):
            return
        users_config = {}
        if earlier and (earlier / GENAI_CONFIG).is_file():
            users_config = read_json_object(earlier / GENAI_CONFIG)
        config = genai_config(pending.folder, manifest, provider, users_config, for_cpu=for_cpu)
        pending.add(GENAI_CONFIG, "config").write_bytes(json_bytes(config))


def _notes_for_a_session(settings: DecoderSettings) -> list[str]:
    return [
        "Stock onnxruntime-genai cannot drive these graphs, as the bundle has no stage that writes its caches. "
        "Run them with `inlay.Session`.",
        f"The context holds {settings.context_length:,} tokens. inlay.json lists the layers' states under "
        '"task" and "states".',
    ]


def _notes_for_genai(settings: DecoderSettings) -> list[str]:
    return [
        "This is a pipeline for onnxruntime-genai, which takes text and gives text.",
        f"The context holds {settings.context_length:,} tokens. A prompt is padded to a multiple of "
        f"{settings.prefill_length} after its length is checked, so check that the padded length fits. "
        "A pipeline cannot rewind: make a new generator.",
    ]


def _notes_on_photos(settings: DecoderSettings) -> list[str]:
    if settings.photos is None:
        return []
    return [
        "The pipeline takes no photos. For a question about one, open this folder with `inlay.Session`, and call "
        "`generate(text, images)`."
    ]
