"""Calibration samples from recordings. The decoder's are the steps of the model's own transcripts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from inlay import progress
from inlay.errors import InputError
from inlay.graph.arrays import Array, Floats
from inlay.graph.cpu import CpuModel
from inlay.load.media.audio import Recording, every_track
from inlay.load.models.whisper import Whisper
from inlay.load.samples.dataset import Sample, Samples, spread
from inlay.models.whisper import interface
from inlay.models.whisper.conditioning import Channels, condition
from inlay.models.whisper.features import RATE
from inlay.models.whisper.graphs import decoder_graph, encoder_graph
from inlay.tasklib.generation.kv_cache import Cache
from inlay.tasks.speech.decoding import Graph, SpeechModel
from inlay.tasks.speech.float_model import float_settings
from inlay.tasks.speech.transcription import Transcription
from inlay.tasks.speech.windows import Windows, is_steady

MOST_RECORDINGS = 64
MOST_WINDOWS = 8  # as they were recorded, and as many again that are filled with several short recordings
_MOST_STEPS = 512


def speech_windows(files: Sequence[Path], size: int, where: str) -> list[Floats]:
    """Windows from all over the recordings, and from each of a file's sound tracks. Short ones are also joined: a long
    recording fills the window, and reaches positions of the decoder that they never do."""
    recordings: list[Recording] = []
    for file in spread(files, MOST_RECORDINGS):
        recordings += every_track(file, RATE)
    recordings = spread(recordings, MOST_RECORDINGS)
    windows_per_recording = math.ceil(MOST_WINDOWS / len(recordings))
    found: list[Floats] = []
    for recording in recordings:
        stride = math.ceil(recording.length / size / windows_per_recording)
        windows = Windows(recording.blocks(), size)
        due = 0
        while len(samples := windows.next()):
            if windows.start >= due and not is_steady(samples):
                found.append(samples.copy())
                due = windows.start + (stride - 1) * size
            windows.advance(len(samples))
    if not found:
        raise InputError(f"there is no speech in {where}, only silence or steady noise.", "give recordings of speech")
    joined = []
    short = [each for each in found if len(each) < size // 2]
    for first in spread(range(len(short)), min(MOST_WINDOWS, len(short) // 2)):
        pieces = short[first:] + short[:first]
        fitting = int(np.searchsorted(np.cumsum(list(map(len, pieces))), size, "right"))
        joined.append(np.concatenate(pieces[:fitting]))
    return spread(found, MOST_WINDOWS) + joined


def transcribed(model: SpeechModel, windows: Sequence[Floats], step: str) -> list[str]:
    language = model.settings.tokens.checked_language(None)
    texts = []
    with progress.step(step, len(windows)) as advance:
        for samples in windows:
            texts.append(Transcription(model, Recording(samples, RATE), language).finish()["text"])
            advance(1)
    return texts


def condition_on(whisper: Whisper, weights: dict[str, Floats], windows: Sequence[Floats]) -> list[str]:
    """Condition every attention for what the windows give it. Returns the float model's transcripts."""
    config = whisper.config
    seen = {f"{module}.{kind}_proj": Channels(config.d_model) for module in config.attention_modules() for kind in "kv"}
    encoder, decoder = (_watching(graph(config, weights), seen) for graph in (encoder_graph, decoder_graph))
    model = SpeechModel(float_settings(whisper), whisper.tokenizer, encoder, decoder)
    texts = transcribed(model, windows, "transcribe in float")
    for module in config.attention_modules():
        condition(weights, module, seen[f"{module}.k_proj"], seen[f"{module}.v_proj"])
    return texts


def _watching(model: ir.Model, seen: Mapping[str, Channels]) -> Graph:
    model.graph.outputs.extend([value for node in model.graph for value in node.outputs if value.name in seen])
    graph = CpuModel(model).run

    def run(inputs: Mapping[str, Array]) -> dict[str, Array]:
        made = dict(graph(inputs))
        for name in seen.keys() & made.keys():
            seen[name].add(made.pop(name))
        return made

    return run


@dataclass
class _Window:
    features: Array
    sound: Mapping[str, Array]
    steps: list[tuple[Sample, Sample]] = field(default_factory=list)  # the token and position, and the cache's new rows


def samples_of(model: SpeechModel, windows: Sequence[Floats], name: str) -> dict[str, Samples]:
    """Each graph's samples. A step's cache is made again from the rows before it, so memory holds one at a time."""
    recorded: list[_Window] = []

    def encoder(inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        recorded.append(_Window(inputs[interface.FEATURES], model.encoder(inputs)))
        return recorded[-1].sound

    def decoder(inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        made = model.decoder(inputs)
        rows = {key: array for key, array in made.items() if key != interface.LOGITS}
        recorded[-1].steps.append(({key: inputs[key] for key in (interface.TOKEN, interface.POSITION)}, rows))
        return made

    transcribed(replace(model, encoder=encoder, decoder=decoder), windows, "record the decoder's steps")
    every_step = [(window, step) for window, each in enumerate(recorded) for step in range(len(each.steps))]
    chosen = set(spread(every_step, _MOST_STEPS))
    # The tokens that open a transcript have activations far larger than any other's.
    chosen |= {(window, step) for window, step in every_step if step < 4}

    def steps() -> Iterator[Sample]:
        for number, window in enumerate(recorded):
            cache = Cache(model.settings.cache, model.settings.context_length)
            for step, (place, rows) in enumerate(window.steps):
                if (number, step) in chosen:
                    yield {**place, **{key: array.copy() for key, array in cache.tensors.items()}, **window.sound}
                cache.write(rows, int(place[interface.POSITION].item()), slice(None))

    return {
        interface.ENCODER: Samples(name, len(recorded), lambda: ({interface.FEATURES: w.features} for w in recorded)),
        interface.DECODER: Samples(name, len(chosen), steps),
    }
