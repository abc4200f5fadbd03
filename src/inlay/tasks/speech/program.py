"""From a Whisper checkpoint to a program of two components."""

from collections.abc import Mapping, Sequence
from typing import Literal

import onnx_ir as ir

from inlay import progress, resources
from inlay.backends.loader import Loader
from inlay.backends.toolchain import Toolchain
from inlay.bundle.manifest import Origin
from inlay.component import Component, Reference
from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.graph.cpu import CpuModel
from inlay.graph.values import origin, original_operators
from inlay.load.models.pretrained import Pretrained
from inlay.load.models.whisper import Whisper, open_whisper
from inlay.load.recipe import Recipe
from inlay.load.samples.survey import Survey
from inlay.models.whisper import interface
from inlay.models.whisper.features import features
from inlay.models.whisper.graphs import decoder_graph, encoder_graph
from inlay.results import Precision
from inlay.rewrite.normalize import normalize
from inlay.tasklib.modalities.sound.reader import find_recordings
from inlay.tasklib.networks.components import spec_of
from inlay.tasklib.networks.model import Network
from inlay.tasklib.networks.samples import calibration_record
from inlay.tasklib.program import Program
from inlay.tasks.speech.calibration import condition_on, samples_of, speech_windows, transcribed
from inlay.tasks.speech.decoding import SpeechModel
from inlay.tasks.speech.edges import narrow_edges, with_its_encoding
from inlay.tasks.speech.float_model import speech_settings
from inlay.tasks.speech.hum import hum_in_syllables
from inlay.tasks.speech.library_check import SpeechComparison
from inlay.tasks.speech.runner import loaded_model
from inlay.tasks.speech.word_errors import Errors, judge_words
from inlay.verdicts import Judgement

_PRECISIONS = ("fp16", "w8a16")
# The NPU's fp16 GELU keeps the keys and values about 30 dB from float. At 8 bits they are no closer.
_ENCODER_CLOSE_DB = 18.0
# This is the build's peak, by the difference between the tiny and the base model.
_BYTES_A_WEIGHT = 20


class WhisperNetwork(Network):
    """The encoder and the decoder, which are judged together by the words that they hear."""

    def __init__(self, components: Sequence[Component], windows: Sequence[Floats], transcripts: Sequence[str]) -> None:
        """The `transcripts` are the float model's, of the calibration's `windows` of sound."""
        super().__init__(components)
        self._windows = windows
        self._transcripts = transcripts

    def judge_answers(self, loader: Loader) -> Judgement | None:
        if not self._windows:
            return None
        model = loaded_model(loader.bundle, loader.load("cpu"))
        ours = transcribed(model, self._windows, "transcribe with the bundle")
        return judge_words(Errors.of(zip(ours, self._transcripts, strict=True)), "cpu")

    def close_enough_db(self) -> Mapping[str, float]:
        return {interface.ENCODER: _ENCODER_CLOSE_DB}


def speech_program(model: Pretrained, recipe: Recipe, toolchain: Toolchain) -> Program:
    recipe = _settled(recipe, toolchain)
    whisper = open_whisper(model)
    found = [find_recordings(place) for place in recipe.calibration]
    data_name = ", ".join(recordings.name for recordings in found)
    files = []
    warnings = []
    for recordings in found:
        files += recordings.sources
        warnings += recordings.notes
    windows = []
    with progress.step("read the recordings"):
        if files:
            windows = speech_windows(files, speech_settings(whisper).window, data_name)

    resources.require_memory(_BYTES_A_WEIGHT * whisper.config.weight_count, "the build", "a smaller model")
    with progress.step("read the weights"):
        weights = whisper.weights()
        source = Origin(name=model.name, revision=model.source.revision, sha256=whisper.sha256())
    transcripts = []
    if windows:
        transcripts = condition_on(whisper, weights, windows)

    as_integers = recipe.precision != "fp16"
    settings = speech_settings(whisper, "uint8" if as_integers else "float16")
    encoder, decoder = _components(whisper, weights, source, recipe, as_integers=as_integers)
    network = WhisperNetwork([encoder, decoder], windows, transcripts)
    program = Program([network], [source], recipe, settings.model_dump(mode="json"), whisper.tokenizer.files())
    program.comparison = SpeechComparison(whisper)
    program.warnings += warnings
    if windows:
        run_encoder = CpuModel(encoder.model.clone()).run
        run_decoder = CpuModel(decoder.model.clone()).run
        samples = samples_of(SpeechModel(settings, whisper.tokenizer, run_encoder, run_decoder), windows, data_name)
        for component in network.components:
            component.samples = samples[component.name]
            component.survey = Survey.of(component.samples)
        program.calibration = calibration_record(network.components).changed(samples=len(windows))
    return program


def _settled(recipe: Recipe, toolchain: Toolchain) -> Recipe:
    """Refuse a chip or a precision that cannot serve, and choose one for `auto`."""
    if not toolchain.supports("encoder-decoders"):
        raise InputError(f"{toolchain.chip.name} is too small for Whisper.", "choose a Snapdragon from `inlay targets`")
    if recipe.precision == "auto":
        recipe = recipe.overridden(precision="w8a16" if recipe.calibration else "fp16")
    if recipe.precision not in _PRECISIONS:
        raise InputError(f'a speech model cannot have the precision "{recipe.precision}".', "use fp16 or w8a16")
    give_data = "add --calibration with a folder of recordings"
    if recipe.precision != "fp16" and not recipe.calibration:
        raise InputError(f"{recipe.precision} needs calibration data, and none was given.", give_data)
    try:
        toolchain.policy.precisions(recipe, has_ranges=True)
    except InputError as error:
        raise InputError(error.cause, f"use w8a16, and {give_data}") from None
    return recipe


def _components(
    whisper: Whisper, weights: Mapping[str, Floats], source: Origin, recipe: Recipe, *, as_integers: bool
) -> tuple[Component, Component]:
    config = whisper.config
    encoder_model = normalize(encoder_graph(config, weights), {})
    decoder_model = normalize(decoder_graph(config, weights, for_fp16=not as_integers), {})
    nodes = [*encoder_model.graph, *decoder_model.graph]
    for choice in recipe.nodes:
        if not any(choice.covers(origin(node), node.op_type) for node in nodes):
            raise InputError(
                f'no node matches "{choice.match}" of the recipe.', "see the names in `inlay bench --layers`"
            )
    encoder = _component(encoder_model, source, recipe, as_integers=as_integers)
    decoder = _component(decoder_model, source, recipe, as_integers=as_integers)
    window = speech_settings(whisper).window
    encoder.typical_input = {interface.FEATURES: features(hum_in_syllables(window), config.num_mel_bins, window)}
    return encoder, decoder


def _component(model: ir.Model, source: Origin, recipe: Recipe, *, as_integers: bool) -> Component:
    graph = model.graph
    operators = original_operators(graph)
    encodings = narrow_edges(model, as_integers=as_integers)
    choices: dict[str, Precision | Literal["cpu"]] = {}
    for choice in recipe.nodes:
        for node in graph:
            if choice.covers(origin(node), node.op_type):
                choices[origin(node)] = choice.precision or "cpu"
    return Component(
        name=str(graph.name),
        model=model,
        source=source,
        inputs=tuple(with_its_encoding(spec_of(value)) for value in graph.inputs),
        outputs=tuple(with_its_encoding(spec_of(value)) for value in graph.outputs),
        encodings=encodings,
        choices=choices,
        operators=operators,
        reference=Reference(model.clone()),
    )
